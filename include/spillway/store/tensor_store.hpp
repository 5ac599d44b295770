#pragma once

#include <filesystem>
#include <memory>
#include <string_view>

#include <spillway/accel/cpu_accelerator.hpp>
#include <spillway/core/detail/stamped_ptr.hpp>
#include <spillway/io/auto_io.hpp>
#include <spillway/io/detail/transfer_engine.hpp>
#include <spillway/plan/prefetch_scheduler.hpp>
#include <spillway/store/detail/device_core.hpp>
#include <spillway/store/detail/tiles.hpp>
#include <spillway/store/sharding.hpp>

namespace spillway {

namespace detail {

template <class Acc, class Sharding>
struct StoreParts {
  using Core = detail::Core;
  using Layer = typename Sharding::Layer;
};
template <class Acc, class Sharding>
  requires(Acc::is_discrete)
struct StoreParts<Acc, Sharding> {
  using Core = DeviceCore<Acc>;
  static_assert(
      requires { typename Sharding::template DeviceLayer<Core>; },
      "spillway: this sharding policy does not support a discrete accelerator");
  using Layer = typename Sharding::template DeviceLayer<Core>;
};

}  // namespace detail

/// Named tensors that need not fit in memory. A lease has one there for as long as it is held.
///
/// The budget, the backend and the plan never change what a lease shows. Calls are thread-safe.
/// They wait for the drive but never for another lease: a tensor has many readers or one writer,
/// overlapping rows included, and a conflict throws `busy`.
///
/// With a discrete accelerator, leases are in its memory unless they ask for the host's, and the
/// host's is a cache between it and the drive. The rule about conflicts covers both.
template <Accelerator Acc = CpuAccelerator, IoBackend Backend = AutoIo,
          ShardingPolicy Sharding = Unsharded, SchedulerPolicy Scheduler = PrefetchScheduler<>>
class TensorStore {
  using Core = typename detail::StoreParts<Acc, Sharding>::Core;
  using Layer = typename detail::StoreParts<Acc, Sharding>::Layer;

 public:
  using Access = AccessOptions<typename Acc::Stream>;

  /// After the options come any of the policy objects, in any order. The rest are default ones.
  template <class... Policies>
  explicit TensorStore(StoreOptions options, Policies... policies)
      : state_(std::make_unique<State>(checked(std::move(options)), pick<Acc>(policies...),
                                       pick<Backend>(policies...), pick<Sharding>(policies...),
                                       pick<Scheduler>(policies...))) {
    static_assert(((std::same_as<Policies, Acc> || std::same_as<Policies, Backend> ||
                    std::same_as<Policies, Sharding> || std::same_as<Policies, Scheduler>) &&
                   ...),
                  "spillway: an argument is none of this store's policies; a cost model goes in a "
                  "scheduler, as in PrefetchScheduler(model)");
  }

  /// A tensor that reads as zeros. It takes no memory or disk until it is used.
  TensorId create(std::string_view name, DType dtype, Shape shape) {
    return layer().create(name, dtype, shape);
  }
  /// The same, but never sharded: each rank has its own, as for activations.
  TensorId create_local(std::string_view name, DType dtype, Shape shape) {
    return layer().create_local(name, dtype, shape);
  }
  /// A tensor whose first contents lie in a file, which is never written and must not change.
  TensorId attach(std::string_view name, DType dtype, Shape shape,
                  const std::filesystem::path& path, std::uint64_t offset) {
    return layer().attach(name, dtype, shape, path, offset);
  }
  /// Throws `unknown_tensor` if there is none.
  TensorId find(std::string_view name) const { return core().find(name); }
  bool contains(std::string_view name) const {
    return core().with_catalog([&](auto& catalog) { return catalog.try_find(name) != nullptr; });
  }
  /// Every name and alias, sorted.
  std::vector<std::string> names() const {
    return core().with_catalog([](auto& catalog) { return catalog.names(); });
  }
  TensorInfo info(TensorId id) const {
    return core().with_catalog([&](auto& catalog) {
      const detail::Entry& entry = catalog.get(id, "info");
      return TensorInfo{*entry.tensor->name, entry.tensor->dtype, entry.shape, entry.first_row};
    });
  }

  /// Rows `begin` up to `end` of dim 0, as an id like any other. The same rows give the same id.
  TensorId rows(TensorId id, std::int64_t begin, std::int64_t end) {
    return core().with_catalog(
        [&](auto& catalog) { return catalog.rows(catalog.get(id, "rows"), begin, end).id; });
  }
  /// The ranges that cut `id` into pieces of at most `tile_bytes`, or else of one row. A scalar is
  /// one, and a tensor with no elements has none.
  std::vector<TensorId> tiles(TensorId id, std::size_t tile_bytes) {
    const TensorInfo whole = info(id);
    return detail::tiles_of(*this, id, detail::rows_in(tile_bytes, whole.dtype, whole.shape));
  }
  /// This rank's part. Never collective.
  TensorId local(TensorId id) { return local_part(id).id; }
  LocalPart local_part(TensorId id) { return layer().local_part(id); }
  /// Another name for the same tensor, for tied weights.
  void alias(std::string_view name, TensorId id) {
    core().with_catalog([&](auto& catalog) { catalog.alias(name, catalog.get(id, "alias")); });
  }
  /// Removes a tensor, with its ranges and aliases.
  void erase(TensorId id) { layer().erase(id); }
  /// Declares the contents dead, so that they are never written out. They then read as zeros.
  void discard(TensorId id) { layer().discard(id); }

  [[nodiscard]] ReadLease read(TensorId id, const Access& access = {}) {
    return {core(), layer().acquire(id, detail::Mode::read, for_layer(access))};
  }
  [[nodiscard]] WriteLease update(TensorId id, const Access& access = {}) {
    return {core(), layer().acquire(id, detail::Mode::update, for_layer(access))};
  }
  /// Fetches nothing. The contents are unspecified, so write every byte.
  [[nodiscard]] WriteLease overwrite(TensorId id, const Access& access = {}) {
    return {core(), layer().acquire(id, detail::Mode::overwrite, for_layer(access))};
  }
  /// A hint, for access that depends on the data. It never waits, and is dropped for lack of room.
  void prefetch(TensorId id, [[maybe_unused]] const Access& access = {}) {
    if constexpr (Acc::is_discrete) {
      layer().prefetch(id, access);
    } else {
      layer().prefetch(id);
    }
  }

  /// Reduces `full` over the ranks, and adds this rank's part of the result to `grad`. A
  /// `full` in device memory is read in the order of the access's stream, which the call waits for.
  void accumulate(TensorId grad, ConstTensorView full, ReduceOp op, const Access& access = {}) {
    layer().accumulate(grad, full, op, for_layer(access));
  }

  /// The sum of every rank's `own`, with the same bits on each. Collective.
  double sum_over_ranks(double own) { return layer().sum_over_ranks(own); }

  /// Charges memory that the engine allocates itself to the budget.
  [[nodiscard]] Reservation reserve(std::size_t bytes) { return layer().reserve(bytes); }
  /// The same for the memory that the accelerator computes in, which on the CPU is the host's.
  [[nodiscard]] Reservation reserve_device(std::size_t bytes) {
    if constexpr (Acc::is_discrete) {
      return layer().reserve_device(bytes);
    } else {
      return reserve(bytes);
    }
  }

  /// Opens a step, which records this thread's accesses. Later steps of the same name are planned.
  [[nodiscard]] Step step(std::string_view phase = {}) {
    return layer().step(phase, state_->scheduler);
  }

  /// Writes every changed tensor that is not leased for writing to swap, if there is a swap folder.
  void flush() { core().flush(); }

  /// What a lease costs, padding included.
  std::size_t footprint(TensorId id, [[maybe_unused]] const Access& access = {}) const {
    if constexpr (Acc::is_discrete) {
      return state_->layer.footprint(id, access);
    } else {
      return state_->layer.footprint(id);
    }
  }
  /// The part of the budget that is set aside for staging.
  std::size_t reserved_bytes() const {
    return detail::Budget::set_aside_for(budget_bytes(), budget_kind) + Sharding::reserved_bytes;
  }
  std::size_t budget_bytes() const { return core().budget_bytes(); }
  /// The smallest budget under which leases and reservations of `bytes` in all succeed.
  static constexpr std::size_t budget_for(std::size_t bytes) {
    return detail::Budget::least_for(
        std::min(bytes, unlimited - Sharding::reserved_bytes) + Sharding::reserved_bytes,
        budget_kind);
  }
  StoreStats stats() const { return core().stats(); }

  /// The latest step of a phase, with the link as the store has measured it.
  Trace trace(std::string_view phase = {}) const { return core().trace(phase); }
  /// The same for the device's memory and its link to the host.
  Trace device_trace(std::string_view phase = {}) const
    requires(Acc::is_discrete)
  {
    return core().device_trace(phase);
  }
  /// Keeps every transfer, stall and op from now until `stop_timeline`.
  void start_timeline() {
    core().with_meter([](auto& meter) { meter.start_timeline(); });
  }
  Timeline stop_timeline() {
    return core().with_meter([](auto& meter) { return meter.stop_timeline(); });
  }

  const Acc& accelerator() const { return state_->accelerator; }

 private:
  static constexpr auto budget_kind =
      Acc::is_discrete ? detail::Budget::Kind::host_under_device : detail::Budget::Kind::host;

  struct State {
    State(const StoreOptions& options, const Acc& acc, Backend backend, Sharding sharding,
          Scheduler planner)
        : accelerator(acc),
          scheduler(std::move(planner)),
          staging(io_staging_bytes(options, sharding)),
          engine(std::move(backend), options.io, detail::store_alignment,
                 detail::chunk_bytes_for(staging.bytes().size(), detail::store_alignment)),
          core(make_core(options, engine.queue(), acc)),
          layer(core, std::move(sharding)) {
      engine.queue().add_staging(staging.bytes(), staging.bytes().size() / 4, false);
    }

    Acc accelerator;
    Scheduler scheduler;
    detail::Pages staging;
    detail::TransferEngine<Backend> engine;
    Core core;
    Layer layer;
  };

  static Core make_core(const StoreOptions& options, detail::TransferQueue& queue,
                        [[maybe_unused]] const Acc& acc) {
    if constexpr (Acc::is_discrete) {
      return Core(options, queue, acc);
    } else {
      return Core(options, queue);
    }
  }

  /// With only host memory, the rest of an access means nothing.
  static decltype(auto) for_layer(const Access& access) {
    if constexpr (Acc::is_discrete) {
      return (access);
    } else {
      return access.record;
    }
  }

  static std::size_t io_staging_bytes(const StoreOptions& options, const Sharding& sharding) {
    const std::size_t all = detail::Budget::staging_for(options.budget);
    return detail::round_down(all - sharding.staging_share(all), detail::store_alignment);
  }

  template <class Wanted>
  static Wanted pick() {
    static_assert(std::default_initializable<Wanted>,
                  "spillway: a policy, or the scheduler's cost model, has no default; pass the "
                  "policy after the store's options, as in PrefetchScheduler(model)");
    if constexpr (std::default_initializable<Wanted>) return Wanted();
  }
  template <class Wanted, class First, class... Rest>
  static Wanted pick(First& first, Rest&... rest) {
    if constexpr (std::same_as<Wanted, First>) {
      return std::move(first);
    } else {
      return pick<Wanted>(rest...);
    }
  }

  static StoreOptions checked(StoreOptions options) {
    if (options.budget < budget_for(0)) {
      detail::fail(Errc::invalid_argument, "TensorStore: the budget is ", options.budget,
                   " bytes; set it to at least ", budget_for(0),
                   " (256_MiB, say), or to spillway::unlimited");
    }
    if (Acc::is_discrete && options.device_budget == 0) {
      detail::fail(Errc::invalid_argument,
                   "TensorStore: a discrete accelerator needs a device_budget; set it to the "
                   "device memory that the store may use (4_GiB, say), or to spillway::unlimited");
    }
    options.io = detail::with_default_depth(options.io, StoreOptions().io);
    return options;
  }

  Core& core() const { return state_->core; }
  Layer& layer() { return state_->layer; }

  detail::StampedPtr<State> state_;
};

}  // namespace spillway
