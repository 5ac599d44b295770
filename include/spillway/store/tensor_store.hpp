#pragma once

#include <filesystem>
#include <memory>
#include <string_view>

#include <spillway/accel/cpu_accelerator.hpp>
#include <spillway/io/auto_io.hpp>
#include <spillway/io/detail/transfer_engine.hpp>
#include <spillway/plan/prefetch_scheduler.hpp>
#include <spillway/store/sharding.hpp>

namespace spillway {

/// Named tensors that need not fit in memory. A lease has one there for as long as it is held.
///
/// The budget, the backend and the plan never change what a lease shows. Calls are thread-safe.
/// They wait for the drive but never for another lease: a tensor has many readers or one writer,
/// overlapping rows included, and a conflict throws `busy`.
template <Accelerator Acc = CpuAccelerator, IoBackend Backend = AutoIo,
          ShardingPolicy Sharding = Unsharded, class Scheduler = PrefetchScheduler<>>
class TensorStore {
  static_assert(!Acc::is_discrete, "spillway: TensorStore keeps its tensors in host memory");

 public:
  using Access = AccessOptions<typename Acc::Stream>;

  /// After the options come any of the policy objects, in any order. The rest are default ones.
  template <class... Policies>
    requires((std::same_as<Policies, Acc> || std::same_as<Policies, Backend> ||
              std::same_as<Policies, Sharding> || std::same_as<Policies, Scheduler>) &&
             ...)
  explicit TensorStore(StoreOptions options, Policies... policies)
      : state_(std::make_unique<State>(checked(std::move(options)), pick<Acc>(policies...),
                                       pick<Backend>(policies...), pick<Sharding>(policies...),
                                       pick<Scheduler>(policies...))) {}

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
    return {core(), layer().acquire(id, detail::Mode::read, access.record)};
  }
  [[nodiscard]] WriteLease update(TensorId id, const Access& access = {}) {
    return {core(), layer().acquire(id, detail::Mode::update, access.record)};
  }
  /// Fetches nothing. The contents are unspecified, so write every byte.
  [[nodiscard]] WriteLease overwrite(TensorId id, const Access& access = {}) {
    return {core(), layer().acquire(id, detail::Mode::overwrite, access.record)};
  }
  /// A hint, for access that depends on the data. It never waits, and is dropped for lack of room.
  void prefetch(TensorId id) { layer().prefetch(id); }

  /// Reduces `full` over the ranks, and adds this rank's part of the result to `grad`.
  void accumulate(TensorId grad, ConstTensorView full, ReduceOp op, const Access& access = {}) {
    check_addable(grad, full);
    layer().accumulate(grad, full, op, access.record);
  }

  /// The sum of every rank's `own`, with the same bits on each. Collective.
  double sum_over_ranks(double own) { return layer().sum_over_ranks(own); }

  /// Charges memory that the engine allocates itself to the budget.
  [[nodiscard]] Reservation reserve(std::size_t bytes) { return layer().reserve(bytes); }

  /// Opens a step, which records this thread's accesses. Later steps of the same name are planned.
  [[nodiscard]] Step step(std::string_view phase = {}) {
    return layer().step(phase, state_->scheduler);
  }

  /// Writes every changed tensor that is not leased for writing to swap, if there is a swap folder.
  void flush() { core().flush(); }

  /// What a lease costs, padding included.
  std::size_t footprint(TensorId id) const { return state_->layer.footprint(id); }
  /// The part of the budget that is set aside for staging.
  std::size_t reserved_bytes() const {
    return detail::Budget::staging_for(budget_bytes()) + Sharding::reserved_bytes;
  }
  std::size_t budget_bytes() const { return core().budget_bytes(); }
  /// The smallest budget under which leases and reservations of `bytes` in all succeed.
  static constexpr std::size_t budget_for(std::size_t bytes) {
    return detail::Budget::least_for(std::min(bytes, unlimited - Sharding::reserved_bytes) +
                                     Sharding::reserved_bytes);
  }
  StoreStats stats() const { return core().stats(); }

  /// The latest step of a phase, with the link as the store has measured it.
  Trace trace(std::string_view phase = {}) const { return core().trace(phase); }
  /// Keeps every transfer, stall and op from now until `stop_timeline`.
  void start_timeline() {
    core().with_meter([](auto& meter) { meter.start_timeline(); });
  }
  Timeline stop_timeline() {
    return core().with_meter([](auto& meter) { return meter.stop_timeline(); });
  }

  const Acc& accelerator() const { return state_->accelerator; }

 private:
  struct State {
    State(const StoreOptions& options, const Acc& acc, Backend backend, Sharding sharding,
          Scheduler planner)
        : accelerator(acc),
          scheduler(std::move(planner)),
          staging(io_staging_bytes(options, sharding)),
          engine(std::move(backend), options.io, detail::store_alignment,
                 detail::chunk_bytes_for(staging.bytes().size(), detail::store_alignment)),
          core(options, engine.queue()),
          layer(core, std::move(sharding)) {
      engine.queue().add_staging(staging.bytes(), staging.bytes().size() / 4, false);
    }

    Acc accelerator;
    Scheduler scheduler;
    detail::Pages staging;
    detail::TransferEngine<Backend> engine;
    detail::Core core;
    typename Sharding::Layer layer;
  };

  static std::size_t io_staging_bytes(const StoreOptions& options, const Sharding& sharding) {
    const std::size_t all = detail::Budget::staging_for(options.budget);
    return detail::round_down(all - sharding.staging_share(all), detail::store_alignment);
  }

  template <class Wanted>
  static Wanted pick() {
    return Wanted();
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
    return options;
  }

  void check_addable(TensorId grad, const ConstTensorView& full) const {
    core().with_catalog([&](auto& catalog) {
      const detail::Entry& entry = catalog.get(grad, "accumulate");
      const DType& dtype = entry.tensor->dtype;
      if (dtype != full.dtype() || entry.shape != full.shape()) {
        detail::fail(Errc::mismatch, "accumulate '", label_of(entry), "': it is ", dtype.name(),
                     to_string(entry.shape), ", but was given ", full.dtype().name(),
                     to_string(full.shape()));
      }
      if (!detail::visit_arithmetic(dtype, [](auto) {})) {
        detail::fail(Errc::invalid_argument, "accumulate '", label_of(entry), "': ", dtype.name(),
                     " cannot be added");
      }
    });
  }

  detail::Core& core() const { return state_->core; }
  typename Sharding::Layer& layer() { return state_->layer; }

  std::unique_ptr<State> state_;
};

}  // namespace spillway
