#pragma once

#include <concepts>

#include <spillway/store/detail/addable.hpp>
#include <spillway/store/lease.hpp>

namespace spillway {

/// Says how a store's tensors are spread over ranks. Its `Layer` stands between the store's calls
/// and this rank's memory. A store on a discrete accelerator uses its `DeviceLayer<Core>` instead.
/// The models are `Unsharded` and `FullyShard`.
template <class Policy>
concept ShardingPolicy = std::move_constructible<Policy> &&
                         std::constructible_from<typename Policy::Layer, detail::Core&, Policy>;

/// Every tensor is whole, and this process's own.
struct Unsharded {
  /// What a policy takes of the budget: this much beside the staging, and a share of that.
  static constexpr std::size_t reserved_bytes = 0;
  static constexpr std::size_t staging_share(std::size_t) { return 0; }

  template <class Core>
  class HostLayer;
  using Layer = HostLayer<detail::Core>;
  template <class Core>
  class DeviceLayer;
};

namespace detail {

/// What `Unsharded` does on any accelerator.
template <class Core>
class WholeTensors {
 public:
  WholeTensors(Core& core, Unsharded) : core_(core) {}

  TensorId create(std::string_view name, DType dtype, const Shape& shape) {
    return core_.create(name, dtype, shape);
  }
  TensorId attach(std::string_view name, DType dtype, const Shape& shape,
                  const std::filesystem::path& path, std::uint64_t offset) {
    return core_.attach(name, dtype, shape, path, offset);
  }
  TensorId create_local(std::string_view name, DType dtype, const Shape& shape) {
    return core_.create(name, dtype, shape);
  }
  LocalPart local_part(TensorId id) {
    return core_.with_catalog(
        [&](auto& catalog) { return LocalPart{id, catalog.get(id, "local").first_row}; });
  }
  void erase(TensorId id) { core_.erase(id); }
  void discard(TensorId id) { core_.discard(id); }

  static double sum_over_ranks(double own) { return own; }
  Reservation reserve(std::size_t bytes) { return {core_, bytes}; }

  template <class Scheduler>
  Step step(std::string_view phase, Scheduler& scheduler) {
    core_.begin_step(phase, scheduler);
    return Step(core_);
  }

 protected:
  Core& core_;
};

}  // namespace detail

template <class Core>
class Unsharded::HostLayer : public detail::WholeTensors<Core> {
  using detail::WholeTensors<Core>::core_;

 public:
  HostLayer(Core& core, Unsharded policy) : detail::WholeTensors<Core>(core, policy) {}

  std::size_t footprint(TensorId id) {
    return core_.with_catalog(
        [&](auto& catalog) { return catalog.get(id, "footprint").footprint; });
  }
  detail::Hold acquire(TensorId id, detail::Mode mode, bool record) {
    return core_.acquire(id, mode, record);
  }
  void prefetch(TensorId id) { core_.prefetch(id); }

  /// Over one rank, every reduction leaves `full` as it is.
  void accumulate(TensorId grad, const ConstTensorView& full, ReduceOp op, bool record) {
    detail::check_addable(core_, grad, full, op);
    const auto term = full.bytes();
    const WriteLease total(core_, core_.acquire(grad, detail::Mode::update, record));
    detail::add_elements(full.dtype(), total.bytes(), term);
  }
};

template <class Core>
class Unsharded::DeviceLayer : public detail::WholeTensors<Core> {
  using Access = typename Core::Access;
  using detail::WholeTensors<Core>::core_;

 public:
  DeviceLayer(Core& core, Unsharded policy) : detail::WholeTensors<Core>(core, policy) {}

  std::size_t footprint(TensorId id, const Access& access) { return core_.footprint(id, access); }
  detail::Hold acquire(TensorId id, detail::Mode mode, const Access& access) {
    return core_.acquire(id, mode, access);
  }
  void prefetch(TensorId id, const Access& access) { core_.prefetch(id, access); }
  void accumulate(TensorId grad, const ConstTensorView& full, ReduceOp op, const Access& access) {
    detail::check_addable(core_, grad, full, op);
    core_.accumulate(grad, full, access);
  }
  Reservation reserve_device(std::size_t bytes) { return {core_.device_memory(), bytes}; }
};

static_assert(ShardingPolicy<Unsharded>);

}  // namespace spillway
