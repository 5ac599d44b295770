#pragma once

#include <spillway/accel/detail/kernel_jobs.hpp>
#include <spillway/store/detail/tier/budget.hpp>
#include <spillway/store/detail/tier/catalog.hpp>
#include <spillway/store/detail/tier/check_accumulate.hpp>
#include <spillway/store/lease.hpp>

namespace spillway::detail {

/// Where a store with a device adds a term. A kernel does if there is one, and the total is then
/// likely to be needed on the device. Otherwise each term crosses the bus once, and the total
/// never.
template <class Store>
typename Store::Access place_to_add(const DType& dtype, const ConstTensorView& term,
                                    typename Store::Access access) {
  const bool on_device = term.device().kind != DeviceKind::cpu;
  if constexpr (Store::runs_kernels) {
    if (on_device && !access.host && FloatFormat::covers(dtype) &&
        is_aligned(term.data(), term.dtype().block_bytes())) {
      return access;
    }
  }
  access.host = true;
  access.queued = on_device;
  return access;
}

/// The elements of each piece that a total is added in, where all of it would take much of
/// `budget`. They are whole rows where those fit, since rows are what the engine and the optimizer
/// lease.
inline std::int64_t piece_to_add(const DType& dtype, const Shape& shape, std::size_t budget) {
  if (dtype.bytes(shape.elements()) <= budget / 5) return shape.elements();
  const auto most = static_cast<std::int64_t>(Budget::staging_for(budget) / dtype.block_bytes());
  const std::int64_t width = shape.elements(1);
  return width <= most ? most / width * width : most;
}

/// Adds a term to a range of this process's own. `take(id, acquire)` returns `acquire()`, which
/// leases that id for writing.
template <class Store, class Take>
void accumulate(Store& store, TensorId id, const ConstTensorView& term, ReduceOp op,
                typename Store::Access access, Take take) {
  if constexpr (Store::is_discrete) {
    if (term.device().kind != DeviceKind::cpu && term.device() != store.device()) {
      fail(Errc::invalid_argument, "accumulate: the view is on device ", term.device().index,
           ", but the store on device ", store.device().index);
    }
  }
  const DType dtype = store.with_range(id, "accumulate", [&](const Range& total) {
    check_accumulate(total, term, op);
    total.tensor->check_free(total.bytes(), Mode::update, access.pending, "accumulate");
    return total.spec().dtype;
  });
  const auto hold = [&](TensorId piece) {
    return take(piece, [&] { return store.acquire_total(piece, access); });
  };
  if constexpr (!Store::is_discrete) {
    const std::byte* const values = term.bytes().data();
    const Hold held = hold(id);
    const WriteLease total(store, held);
    add_term(dtype, total.bytes(), term.dtype(), values, held.mode == Mode::overwrite);
  } else {
    access = place_to_add<Store>(dtype, term, access);
    const std::int64_t count = term.shape().elements();
    std::int64_t step = piece_to_add(dtype, term.shape(), store.device_budget().total_bytes);
    if (!access.host && !store.device_has_room(dtype.bytes(step))) {
      access.host = access.queued = true;
    }
    if (access.host) step = piece_to_add(dtype, term.shape(), store.budget().total_bytes);
    std::int64_t done = 0;
    do {
      const std::int64_t end = std::min(count, done + step);
      bool begun = done != 0;
      try {
        const Hold held =
            hold(step == count ? id : store.with_range(id, "accumulate", [&](const Range& all) {
              return Catalog::id_of(all.elements(done, end));
            }));
        const WriteLease total(store, held);
        const std::byte* const values = term.data() + term.dtype().bytes(done);
        const bool first = held.mode == Mode::overwrite;
        begun = true;
        if (term.device().kind == DeviceKind::cpu) {
          add_term(dtype, total.bytes(), term.dtype(), values, first);
        } else {
          store.queue_add(total.view(), term.dtype(), values, first, access);
        }
      } catch (const Error& error) {
        if (!begun) throw;
        throw with_context(error, "accumulate may have added a part; discard the gradient");
      }
      done = end;
    } while (done != count);
  }
}

}  // namespace spillway::detail
