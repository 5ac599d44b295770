#pragma once

#include <filesystem>
#include <memory>
#include <string_view>

#include <spillway/accel/cpu_accelerator.hpp>
#include <spillway/core/detail/stamped_ptr.hpp>
#include <spillway/io/auto_io.hpp>
#include <spillway/io/detail/transfer_engine.hpp>
#include <spillway/plan/prefetch_scheduler.hpp>
#include <spillway/store/detail/device/device_store.hpp>
#include <spillway/store/detail/host/stream_lease.hpp>
#include <spillway/store/detail/tier/tiles.hpp>
#include <spillway/store/sharding.hpp>

namespace spillway {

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
  using Core = std::conditional_t<Acc::is_discrete, detail::DeviceStore<Acc>, detail::HostStore>;
  using Layer = typename Sharding::template Layer<Core>;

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
  /// The same again, but `resize` can change how many rows it has, as a KV cache needs.
  TensorId create_growing(std::string_view name, DType dtype, Shape shape) {
    return core().create(name, dtype, shape, true);
  }
  /// Keeps the first rows of a growing tensor, and adds zeros. Ids of rows that remain stay valid.
  void resize(TensorId id, std::int64_t rows) { core().resize(id, rows); }

  /// A tensor whose first contents lie in a file, which is never written. If the file's size or
  /// time changes, reads from it throw.
  TensorId attach(std::string_view name, DType dtype, Shape shape,
                  const std::filesystem::path& path, std::uint64_t offset,
                  const AttachOptions& options = {}) {
    const FileExtent all{path, offset, Core::describe("attach", name, dtype, shape).bytes()};
    return layer().attach(name, dtype, shape, {&all, 1}, options);
  }
  /// The same for one whose bytes are those of several extents, end to end.
  TensorId attach(std::string_view name, DType dtype, Shape shape,
                  const std::vector<FileExtent>& extents, const AttachOptions& options = {}) {
    const std::uint64_t bytes = Core::describe("attach", name, dtype, shape).bytes();
    try {
      detail::check_extents(extents, bytes);
    } catch (const Error& error) {
      throw detail::with_context(error, detail::concat("attach '", name, '\''));
    }
    return layer().attach(name, dtype, shape, extents, options);
  }
  /// Keeps the attached files at or under `path` readable when they are replaced or removed. Only a
  /// store with very many files has closed any.
  void keep_open(const std::filesystem::path& path) { core().keep_open(path); }

  /// Throws `unknown_tensor` if there is none.
  TensorId find(std::string_view name) const {
    return core().with_catalog([&](const Catalog& catalog) {
      if (detail::Tensor* tensor = catalog.try_find(name))
        return Catalog::id_of(Range::whole(*tensor));
      detail::fail(Errc::unknown_tensor, "find: the store has no tensor named '", name, '\'');
    });
  }
  bool contains(std::string_view name) const {
    return core().with_catalog([&](auto& catalog) { return catalog.try_find(name) != nullptr; });
  }
  /// Every name and alias, sorted.
  std::vector<std::string> names() const {
    auto all = core().with_catalog([](const Catalog& catalog) { return catalog.names(); });
    std::sort(all.begin(), all.end());
    return all;
  }
  TensorInfo info(TensorId id) const {
    return core().with_range(id, "info", [](const Range& range) {
      return TensorInfo{range.spec().name, range.spec().dtype, range.shape(), range.first_row()};
    });
  }

  bool is_growing(TensorId id) const {
    return core().with_range(id, "is_growing",
                             [](const Range& range) { return range.spec().form->grows; });
  }

  /// Rows `begin` up to `end` of dim 0, as an id like any other. The same rows give the same id.
  TensorId rows(TensorId id, std::int64_t begin, std::int64_t end) const {
    return core().with_range(id, "rows",
                             [&](auto range) { return Catalog::id_of(range.rows(begin, end)); });
  }
  /// The same for elements in row-major order, which may cut a row. Its shape has one dim.
  TensorId elements(TensorId id, std::int64_t begin, std::int64_t end) const {
    return core().with_range(
        id, "elements", [&](auto range) { return Catalog::id_of(range.elements(begin, end)); });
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
    core().with_catalog([&](Catalog& catalog) {
      catalog.alias(name,
                    catalog.get_whole(id, "alias", "alias the tensor, and take rows of that"));
    });
  }
  /// Removes a tensor, with its ranges and aliases.
  void erase(TensorId id) { layer().erase(id); }
  /// Removes each tensor and alias whose name begins with `prefix`, or none if any is in use.
  void erase_all(std::string_view prefix) {
    std::vector<std::string> found =
        core().with_catalog([&](const Catalog& catalog) { return catalog.names(prefix); });
    for (const std::string& name : found) {
      const TensorId id = find(name);
      if (info(id).name != name) continue;
      // A lease on no bytes overlaps nothing, but needs its tensor too.
      const auto in_use = [](const Range& own) {
        return own.tensor->leases != 0 || own.tensor->pending;
      };
      if (!is_leased(id) && !with_own(id, "erase_all", in_use)) continue;
      detail::fail(Errc::busy, "erase_all '", prefix, "': '", name,
                   "' is in use; release that first");
    }
    core().with_catalog([&](Catalog& catalog) {
      std::erase_if(found, [&](const std::string& name) { return catalog.remove_alias(name); });
    });
    for (const std::string& name : found) erase(find(name));
  }
  /// Declares the contents dead, so that they are never written out. They then read as zeros.
  void discard(TensorId id, const Access& access = {}) { layer().discard(id, access); }

  // What an optimizer or a saver needs to know. All are of this rank's part. ----------------------

  /// Rises whenever any of the tensor may have changed, so equal counts mean equal contents.
  std::uint64_t write_count(TensorId id) const {
    return with_own(id, "write_count",
                    [](const Range& range) { return range.tensor->write_count; });
  }
  /// Whether no byte of the range has been written since it was created or discarded.
  bool is_zero(TensorId id) const {
    return with_own(id, "is_zero",
                    [](const Range& range) { return range.tensor->is_zero(range.bytes()); });
  }
  /// Whether an exception has ended an overwrite of some of it, which is still unwritten.
  bool is_lost(TensorId id) const {
    return with_own(id, "is_lost",
                    [](const Range& range) { return range.tensor->is_lost(range.bytes()); });
  }
  bool is_leased(TensorId id) const {
    return layer().has_leased_copy(id) || with_own(id, "is_leased", [](const Range& range) {
             return range.tensor->rival(range.bytes(), detail::Mode::update) != nullptr;
           });
  }
  /// While a tensor is marked, only accesses with `{.pending = true}` may use it. Others are
  /// `busy`.
  void set_pending(TensorId id, bool pending) {
    for (const TensorId each : {id, layer().own(id, "set_pending")}) {
      core().with_range(each, "set_pending",
                        [&](const Range& range) { range.tensor->pending = pending; });
    }
  }
  bool is_pending(TensorId id) const {
    return with_own(id, "is_pending",
                    [](const Range& range) -> bool { return range.tensor->pending; });
  }
  /// A number that is kept with a tensor for its owner, and is 0 at first.
  void set_tag(TensorId id, std::uint32_t tag) {
    with_own(id, "set_tag", [&](const Range& range) { range.tensor->tag = tag; });
  }
  std::uint32_t tag(TensorId id) const {
    return with_own(id, "tag", [](const Range& range) { return range.tensor->tag; });
  }

  /// Notes who answers for a tensor. It has an owner for as long as that object lives.
  void set_owner(TensorId id, const std::weak_ptr<const void>& owner) {
    with_own(id, "set_owner", [&](const Range& range) { range.tensor->extras().owner = owner; });
  }
  bool has_owner(TensorId id) const {
    return with_own(id, "has_owner", [](const Range& range) { return range.tensor->has_owner(); });
  }

  /// Calls `queue()`, which must not call the store, while the memory of `queued` leases is pinned.
  template <class Queue>
  void while_pinned(std::span<const std::span<std::byte>> memory, Queue queue)
    requires(Acc::is_discrete)
  {
    core().while_pinned(memory, queue);
  }

  // Leases --------------------------------------------------------------------------------------

  [[nodiscard]] ReadLease read(TensorId id, const Access& access = {}) {
    return lease<ReadLease>(id, detail::Mode::read, access);
  }
  [[nodiscard]] WriteLease update(TensorId id, const Access& access = {}) {
    return lease<WriteLease>(id, detail::Mode::update, access);
  }
  /// Fetches nothing. The contents are unspecified, so write every byte.
  [[nodiscard]] WriteLease overwrite(TensorId id, const Access& access = {}) {
    return lease<WriteLease>(id, detail::Mode::overwrite, access);
  }
  /// A hint, for access that depends on the data. It never waits, and is dropped for lack of room.
  void prefetch(TensorId id, const Access& access = {}) { layer().prefetch(id, access); }

  /// Whether a read would find the range in memory now. For a sharded id it is always false.
  bool is_ready(TensorId id, const Access& access = {}) { return layer().is_ready(id, access); }
  /// Loads this rank's part of a range, and keeps its memory as a lease would, but stands in
  /// nobody's way.
  void set_resident(TensorId id, bool resident, const Access& access = {}) {
    core().set_resident(layer().own(id, "set_resident"), resident, access);
  }

  /// Copies rows, in the order given, to memory of the caller's on the host or the device. They are
  /// read together, and are not cached. Collective for a sharded id, where each rank names its own.
  void gather_rows(TensorId id, std::span<const std::int64_t> rows, TensorView to,
                   const Access& access = {}) {
    if constexpr (queues_host_work) state_->accelerator.synchronize(access.stream);
    layer().gather_rows(id, rows, to, access);
  }

  /// Copies this rank's part of a range to host memory of the caller's. It takes none of the
  /// budget, so it works when memory and swap are both full.
  void copy_out(TensorId id, std::span<std::byte> to) {
    core().copy_out(layer().own(id, "copy_out"), to);
  }

  /// Reduces `full` over the ranks, and adds this rank's part of the result to `grad`. A
  /// `full` in device memory is read in the order of the access's stream. Only for a sharded `grad`
  /// does the call wait for that.
  void accumulate(TensorId grad, ConstTensorView full, ReduceOp op, const Access& access = {}) {
    if constexpr (queues_host_work) state_->accelerator.synchronize(access.stream);
    layer().accumulate(grad, full, op, access);
  }

  /// The sum of every rank's `own`, with the same bits on each. Collective.
  double sum_over_ranks(double own) { return layer().sum_over_ranks(own); }

  /// Returns what `work()` gave on each rank. If it throws on any, every rank throws. Collective.
  template <class Work>
  std::vector<std::string> over_ranks(std::string_view label, Work work) {
    return layer().over_ranks(label, work);
  }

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
  /// With its recorded accesses `declared`, in order, this one is planned too.
  [[nodiscard]] Step step(std::string_view phase = {}, std::span<const StepAccess> declared = {}) {
    return layer().step(phase, declared, state_->scheduler);
  }

  /// Gives back at once what no longer fits and is not leased, and the rest as its leases end.
  /// Staging keeps the size that it had at the start.
  void set_budget(std::size_t bytes) {
    core().set_budget(bytes);
    layer().fit_budget();
  }
  void set_device_budget(std::size_t bytes)
    requires(Acc::is_discrete)
  {
    core().set_device_budget(bytes);
    layer().fit_budget();
  }

  /// Writes every changed tensor that is not leased for writing to swap, if there is a swap folder.
  void flush() { core().flush(); }

  /// The most that a lease can cost, with padding and all that it keeps from others.
  std::size_t footprint(TensorId id, const Access& access = {}) const {
    return layer().footprint(id, access);
  }
  /// The part of the budget that is set aside for staging.
  std::size_t reserved_bytes() const {
    return core().budget().set_aside_bytes + Sharding::reserved_bytes;
  }
  std::size_t budget_bytes() const { return core().budget().total_bytes; }
  /// What further host leases can take now: the budget less staging, reservations and leases.
  std::size_t leasable_bytes() const {
    const detail::Budget budget = core().budget();
    const std::size_t room = detail::saturating_sum(budget.tensor_bytes(), layer().spare_bytes());
    return room - std::min(room, budget.leased_bytes);
  }
  /// The same two for the device.
  std::size_t device_budget_bytes() const
    requires(Acc::is_discrete)
  {
    return core().device_budget().total_bytes;
  }
  std::size_t device_leasable_bytes() const
    requires(Acc::is_discrete)
  {
    return detail::saturating_sum(core().device_budget().leasable_bytes(),
                                  layer().spare_device_bytes());
  }
  /// `disk_quota_bytes`, or 0 with no swap folder.
  std::uint64_t swap_quota_bytes() const { return state_->swap_quota_bytes; }
  /// The smallest budget under which leases and reservations of `bytes` in all succeed.
  static constexpr std::size_t budget_for(std::size_t bytes) {
    return detail::Budget::least_for(
        std::min(bytes, unlimited - Sharding::reserved_bytes) + Sharding::reserved_bytes,
        budget_kind);
  }
  StoreStats stats() const { return core().stats(); }
  /// For each step name that is remembered, sorted.
  std::vector<StepStats> step_stats() const { return core().step_stats(); }
  /// What the latest step of a phase would take under another budget. Unrecorded accesses count as
  /// they were. Throws `over_budget`, naming the least that would do, if it is too small.
  StepEstimate estimate(std::string_view phase, std::size_t budget) const {
    return core().estimate(phase, budget, state_->scheduler);
  }
  StepEstimate device_estimate(std::string_view phase, std::size_t device_budget) const
    requires(Acc::is_discrete)
  {
    return core().device_estimate(phase, device_budget, state_->scheduler);
  }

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
    core().with_stats([](auto& stats) { stats.start_timeline(); });
  }
  Timeline stop_timeline() {
    return core().with_stats([](auto& stats) { return stats.stop_timeline(); });
  }

  const Acc& accelerator() const { return state_->accelerator; }

 private:
  using Catalog = detail::Catalog;
  using Range = detail::Range;

  static constexpr bool queues_host_work = !Acc::is_discrete && !Acc::is_synchronized;
  static constexpr auto budget_kind =
      Acc::is_discrete ? detail::Budget::Kind::host_under_device : detail::Budget::Kind::host;

  /// Handles may keep the core for longer, but not the engine and the policies.
  struct OpenCore {
    std::shared_ptr<Core> shared;
    ~OpenCore() { shared->close(); }
  };

  struct State {
    State(const StoreOptions& options, const Acc& acc, Backend backend, Sharding sharding,
          Scheduler planner)
        : swap_quota_bytes(options.swap_dirs.empty() ? 0 : options.disk_quota_bytes),
          accelerator(acc),
          scheduler(std::move(planner)),
          staging(io_staging_bytes(options, sharding)),
          engine(std::move(backend), options.io, detail::store_alignment,
                 detail::chunk_bytes_for(staging.bytes().size(), detail::store_alignment)),
          core{make_core(options, engine.queue(), acc)},
          layer(*core.shared, std::move(sharding)) {
      staging.keep_from_children();
      engine.queue().add_staging(staging.bytes(), staging.bytes().size() / 4, false);
    }

    std::uint64_t swap_quota_bytes;
    Acc accelerator;
    Scheduler scheduler;
    detail::Pages staging;
    detail::TransferEngine<Backend> engine;
    OpenCore core;
    Layer layer;
  };

  static std::shared_ptr<Core> make_core(const StoreOptions& options, detail::TransferQueue& queue,
                                         [[maybe_unused]] const Acc& acc) {
    if constexpr (Acc::is_discrete) {
      return detail::make_shared_store<Core>(options, queue, acc);
    } else {
      return detail::make_shared_store<Core>(options, queue);
    }
  }

  template <class Lease>
  Lease lease(TensorId id, detail::Mode mode, const Access& access) {
    State& state = *state_;
    if constexpr (queues_host_work) {
      const auto ender = std::make_shared<detail::StreamLease<Acc>>(
          *state.core.shared, state.accelerator, access.stream);
      return {*ender, state.layer.acquire(id, mode, access)};
    } else {
      return {*state.core.shared, state.layer.acquire(id, mode, access)};
    }
  }

  template <class Use>
  auto with_own(TensorId id, const char* operation, Use use) const {
    return core().with_range(layer().own(id, operation), operation, use);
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

  Core& core() const { return *state_->core.shared; }
  Layer& layer() const { return state_->layer; }

  detail::StampedPtr<State> state_;
};

}  // namespace spillway
