#pragma once

#include <concepts>

#include <spillway/store/detail/host/host_store.hpp>
#include <spillway/store/detail/step/accumulate.hpp>
#include <spillway/store/lease.hpp>

namespace spillway {

/// Says how a store's tensors are spread over ranks. Its `Layer` stands between the store's calls
/// and this rank's memory, which is a HostStore or a DeviceStore. The models are `Unsharded` and
/// `FullyShard`.
template <class Policy>
concept ShardingPolicy = std::move_constructible<Policy> && requires {
  { Policy::reserved_bytes } -> std::convertible_to<std::size_t>;
  typename Policy::template Layer<detail::HostStore>;
};

/// Every tensor is whole, and this process's own.
struct Unsharded {
  /// What a policy takes of the budget: this much beside the staging, and a share of that.
  static constexpr std::size_t reserved_bytes = 0;
  static constexpr std::size_t staging_share(std::size_t) { return 0; }

  template <class Store>
  class Layer;
};

template <class Store>
class Unsharded::Layer {
  using Access = typename Store::Access;

 public:
  Layer(Store& store, Unsharded) : store_(store) {}

  TensorId create(std::string_view name, DType dtype, const Shape& shape) {
    return store_.create(name, dtype, shape);
  }
  TensorId create_local(std::string_view name, DType dtype, const Shape& shape) {
    return store_.create(name, dtype, shape);
  }
  TensorId attach(std::string_view name, DType dtype, const Shape& shape,
                  std::span<const FileExtent> extents, const AttachOptions& options) {
    return store_.attach(name, dtype, shape, extents, options);
  }
  LocalPart local_part(TensorId id) {
    return store_.with_range(id, "local",
                             [&](const auto& range) { return LocalPart{id, range.first_row()}; });
  }
  /// The id whose tensor has the contents, marks and counts of this one.
  static TensorId own(TensorId id, const char*) { return id; }
  static bool has_leased_copy(TensorId) { return false; }
  /// Host memory that is leased for the policy itself, and would be given up for a lease.
  static std::size_t spare_bytes() { return 0; }
  static std::size_t spare_device_bytes() { return 0; }

  std::size_t footprint(TensorId id, const Access& access) { return store_.footprint(id, access); }
  void erase(TensorId id) { store_.erase(id); }
  void discard(TensorId id, const Access& access) { store_.discard(id, access); }
  detail::Hold acquire(TensorId id, detail::Mode mode, const Access& access) {
    return store_.acquire(id, mode, access);
  }
  void prefetch(TensorId id, const Access& access) { store_.prefetch(id, access); }

  bool is_ready(TensorId id, const Access& access) { return store_.is_ready(id, access); }
  void gather_rows(TensorId id, std::span<const std::int64_t> rows, const TensorView& to,
                   const Access& access) {
    store_.gather_rows(id, rows, to, access);
  }
  /// Gives up what the policy holds beyond a budget that has shrunk.
  static void fit_budget() {}

  /// Over one rank, every reduction leaves the term as it is.
  void accumulate(TensorId id, const ConstTensorView& term, ReduceOp op, const Access& access) {
    detail::accumulate(store_, id, term, op, access, [](TensorId, auto take) { return take(); });
  }
  static double sum_over_ranks(double own) { return own; }
  template <class Work>
  static std::vector<std::string> over_ranks(std::string_view, Work work) {
    return {work()};
  }

  Reservation reserve(std::size_t bytes) { return Reservation::on_host(store_, bytes); }
  Reservation reserve_device(std::size_t bytes) { return Reservation::on_device(store_, bytes); }

  template <class Scheduler>
  Step step(std::string_view name, std::span<const StepAccess> declared, Scheduler& scheduler) {
    return {store_, store_.begin_step(name, declared, scheduler)};
  }

 private:
  Store& store_;
};

static_assert(ShardingPolicy<Unsharded>);

}  // namespace spillway
