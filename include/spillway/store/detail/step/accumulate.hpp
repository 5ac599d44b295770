#pragma once

#include <spillway/store/detail/tier/budget.hpp>
#include <spillway/store/detail/tier/catalog.hpp>
#include <spillway/store/detail/tier/check_accumulate.hpp>

namespace spillway::detail {

/// Adds a term to a range of this process's own, on the host. `update(id, access)` gives a lease.
/// Under a device it goes by pieces if the range would take much of the host's memory.
template <class Store, class Update>
void accumulate(Store& store, TensorId id, const ConstTensorView& term, ReduceOp op,
                typename Store::Access access, Update update) {
  const std::size_t budget = store.budget().total_bytes;
  [[maybe_unused]] const auto piece_elements =
      store.with_range(id, "accumulate", [&](const Range& total) {
        check_accumulate(total, term, op);
        if constexpr (Store::is_discrete) {
          if (term.device().kind != DeviceKind::cpu && term.device() != store.device()) {
            fail(Errc::invalid_argument, "accumulate: the view is on device ", term.device().index,
                 ", but the store on device ", store.device().index);
          }
        }
        total.tensor->check_free(total.bytes(), Mode::update, access.pending, "accumulate");
        if (total.bytes().bytes <= budget / 5) return std::int64_t{0};
        // Whole rows where they fit, since those are what the engine and the optimizer lease.
        const std::int64_t most = total.spec().elements_in(Budget::staging_for(budget));
        const std::int64_t width = term.shape().elements(1);
        return width <= most ? most / width * width : most;
      });
  if constexpr (!Store::is_discrete) {
    const std::byte* const values = term.bytes().data();
    const auto total = update(id, access);
    add_term(total.view().dtype(), total.bytes(), term.dtype(), values);
  } else {
    const bool on_host = term.device().kind == DeviceKind::cpu;
    const std::int64_t count = term.shape().elements();
    const std::int64_t step = piece_elements == 0 ? count : piece_elements;
    access.host = true;
    std::int64_t done = 0;
    do {
      const std::int64_t end = std::min(count, done + step);
      bool begun = done != 0;
      try {
        const auto total = update(
            step == count ? id
                          : store.with_range(id, "accumulate",
                                             [&](const Range& all) {
                                               return Catalog::id_of(all.elements(done, end));
                                             }),
            access);
        const std::byte* const values = term.data() + term.dtype().bytes(done);
        begun = true;
        if (on_host) add_term(total.view().dtype(), total.bytes(), term.dtype(), values);
        if (!on_host) store.add_from_device(total.view(), term.dtype(), values, access.stream);
      } catch (const Error& error) {
        if (!begun) throw;
        throw with_context(error, "accumulate may have added a part; discard the gradient");
      }
      done = end;
    } while (done != count);
  }
}

}  // namespace spillway::detail
