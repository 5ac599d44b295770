// A store whose tensors are spread over ranks. docs/sharding.md is the manual.
#pragma once

#include <mutex>
#include <numeric>
#include <optional>

#include <spillway/comm/single_process.hpp>
#include <spillway/store/detail/gatherer.hpp>
#include <spillway/store/tensor_store.hpp>

namespace spillway {

struct FullyShardOptions {
  /// The most that plans and hints keep in gathered copies. They also leave the budget to this
  /// rank's own tensors first, down to an eighth of it.
  std::size_t gather_bytes = unlimited;
  double timeout_seconds = 0;  ///< 0 keeps the communicator's.
  /// If false, a group of one rank keeps its tensors as `Unsharded` does, and so copies nothing.
  bool shard_alone = true;
};

/// Each rank keeps the rows that `cut` gives it, and rank 0 keeps scalars. A read is an all-gather.
///
/// Making the store and `step` are collective. So are `read`, `prefetch` and `accumulate` of a
/// sharded id, which is written only through `local`. If one of these three fails on a rank, it
/// throws on all. A failure of the communicator is final.
template <Communicator Comm>
class FullyShard {
 public:
  explicit FullyShard(const Comm& comm, FullyShardOptions options = {})
      : comm_(comm), options_(options) {}

  /// The communicator's scratch is the larger of this and its share of the staging.
  static constexpr std::size_t reserved_bytes = 4096;
  std::size_t staging_share(std::size_t staging_bytes) const {
    return comm_.size() == 1 ? 0 : detail::round_down(std::min(1_MiB, staging_bytes / 4), 4096);
  }

  class Layer;

 private:
  Comm comm_;
  FullyShardOptions options_;
};

template <Communicator Comm>
using ShardedStore = TensorStore<CpuAccelerator, AutoIo, FullyShard<Comm>>;

template <Communicator Comm>
class FullyShard<Comm>::Layer {
 public:
  Layer(detail::Core& core, const FullyShard& policy)
      : core_(core),
        options_(policy.options_),
        scratch_(core, reserved_bytes),
        comm_(policy.comm_.split(
            {.scratch_bytes =
                 std::max(reserved_bytes,
                          policy.staging_share(detail::Budget::staging_for(core.budget_bytes()))),
             .timeout_seconds = options_.timeout_seconds})),
        shards_(options_.shard_alone || comm_.size() > 1) {}

  TensorId create(std::string_view name, DType dtype, const Shape& shape) {
    return add(name, dtype, shape, [&](std::string_view as, const Shape& part, std::uint64_t) {
      return core_.create(as, dtype, part);
    });
  }
  TensorId attach(std::string_view name, DType dtype, const Shape& shape,
                  const std::filesystem::path& path, std::uint64_t offset) {
    return add(name, dtype, shape, [&](std::string_view as, const Shape& part, std::uint64_t skip) {
      return core_.attach(as, dtype, part, path, offset + std::min(skip, UINT64_MAX - offset));
    });
  }
  TensorId create_local(std::string_view name, DType dtype, const Shape& shape) {
    const Lock lock(mutex_);
    return counted(core_.create(name, dtype, shape));
  }

  LocalPart local_part(TensorId id) {
    const Lock lock(mutex_);
    const Entry& range = table_.entry(id, "local");
    const Sharded* sharded = table_.find(range);
    if (sharded == nullptr) return {id, range.first_row, false};
    return {table_.local(*sharded, range).id, table_.rows_of(*sharded, range, comm_.rank()).begin,
            true};
  }

  /// A gather holds this rank's rows for a moment, beside the copy.
  std::size_t footprint(TensorId id) {
    const Lock lock(mutex_);
    const Entry& range = table_.entry(id, "footprint");
    const Sharded* sharded = table_.find(range);
    return range.footprint + (sharded == nullptr ? 0 : table_.local(*sharded, range).footprint);
  }

  void erase(TensorId id) {
    const Lock lock(mutex_);
    Entry& whole = table_.entry(id, "erase");
    detail::Catalog::whole_tensor(whole, "erase", "discard frees a range");
    if (table_.owner_of(whole) != nullptr) {
      detail::fail(Errc::invalid_argument, "erase '", label_of(whole),
                   "': this is one rank's part; erase the whole tensor");
    }
    const Sharded* sharded = table_.find(whole);
    const std::size_t bytes = (sharded == nullptr ? whole : *sharded->local).footprint;
    if (sharded == nullptr) {
      core_.erase(id);
    } else {
      check_not_leased(*sharded, whole.range, "erase");
      gatherer_.finish_gathers();
      outdate(*table_.find(whole), whole.range);
      table_.erase(*sharded);
    }
    own_bytes_ -= bytes;
  }

  void discard(TensorId id) {
    const TensorId local = local_part(id).id;
    changing(local, "discard", [&] { core_.discard(local); });
  }

  detail::Core::Hold acquire(TensorId id, detail::Mode mode, bool record) {
    const char* operation = detail::name_of(mode);
    Lock lock(mutex_);
    Entry& range = table_.entry(id, operation);
    const Sharded* sharded = table_.find(range);
    if (sharded != nullptr && mode != detail::Mode::read) {
      detail::fail(Errc::invalid_argument, operation, " '", label_of(range),
                   "': it is sharded; lease local(id), which is this rank's part");
    }
    if (sharded != nullptr && range.range.bytes != 0) return read(*sharded, range, record);
    lock.unlock();
    try {
      return acquire_own(id, mode, record);
    } catch (const Error& error) {
      lock.lock();
      give_up_on_io(error);
      throw;
    }
  }

  void prefetch(TensorId id) {
    const Lock lock(mutex_);
    Entry& range = table_.entry(id, "prefetch");
    if (table_.find(range) == nullptr) return core_.prefetch(id);
    if (range.range.bytes == 0) return;
    const bool room =
        copies_.find(range) != nullptr || copies_.bytes() + range.footprint <= gather_budget();
    gatherer_.claim_thread();
    gatherer_.gather({room ? &range : nullptr}, false, false, label("prefetch", range));
  }

  void accumulate(TensorId grad, const ConstTensorView& full, ReduceOp op, bool record) {
    const auto term = full.bytes();
    const LocalPart part = local_part(grad);
    if (!part.sharded) {
      const WriteLease total(core_, acquire(grad, detail::Mode::update, record));
      detail::add_elements(full.dtype(), total.bytes(), term);
      return;
    }
    WriteLease total;
    std::optional<Error> failure;
    try {
      total = WriteLease(core_, acquire_own(part.id, detail::Mode::update, record));
    } catch (const Error& error) {
      failure = error;
    }
    const Lock lock(mutex_);
    const Entry& range = table_.entry(grad, "accumulate");
    const std::string what = label("accumulate", range);
    const std::vector<std::size_t> parts = table_.part_bytes(*table_.find(range), range);
    gatherer_.claim_thread();
    gatherer_.agree_to_go_on(failure, what);
    comm_.wait(comm_.reduce_scatter({.input = term,
                                     .output = total.bytes(),
                                     .part_bytes = parts,
                                     .dtype = full.dtype(),
                                     .op = op,
                                     .accumulate = true,
                                     .label = what}));
  }

  double sum_over_ranks(double own) {
    const Lock lock(mutex_);
    gatherer_.claim_thread();
    const std::vector<double> terms = gather_values(comm_, own, "sum_over_ranks");
    return std::accumulate(terms.begin() + 1, terms.end(), terms.front());
  }

  Reservation reserve(std::size_t bytes) {
    return with_room([&] { return Reservation(core_, bytes); });
  }

  template <class Scheduler>
  Step step(std::string_view phase, Scheduler& scheduler) {
    const Lock lock(mutex_);
    core_.begin_step(phase, scheduler);
    Step opened(core_);
    if (!shards_) return opened;
    gatherer_.claim_thread();
    gatherer_.finish_gathers();
    const std::uint64_t steps = core_.with_meter([](auto& meter) { return meter.totals.steps; });
    const bool completed = std::exchange(steps_before_, steps) != steps;
    if (director_.begin_step(comm_, phase, completed, gather_budget())) {
      core_.with_meter([](auto& meter) { ++meter.totals.gather_plans; });
    }
    most_own_bytes_ = own_bytes_;
    copies_.keep_only(
        [&](const Entry& range) { return director_.script().keeps_between_steps(range.key); });
    copies_.drop_spent();
    return opened;
  }

 private:
  using Entry = detail::Entry;
  using Sharded = detail::ShardTable::Sharded;
  using Lock = std::unique_lock<std::mutex>;

  template <class AddLocal>
  TensorId add(std::string_view name, DType dtype, const Shape& shape, AddLocal add_local) {
    const Lock lock(mutex_);
    if (!shards_) return counted(add_local(name, shape, 0));
    const Sharded& added = table_.add(name, dtype, shape, add_local);
    counted(added.local->id);
    return added.whole->id;
  }

  TensorId counted(TensorId id) {
    own_bytes_ += table_.entry(id, "create").footprint;
    most_own_bytes_ = std::max(most_own_bytes_, own_bytes_);
    return id;
  }

  /// Gathering again is cheaper than reading from a drive, so this rank's tensors come first.
  std::size_t gather_budget() const {
    const std::size_t room = core_.tensor_bytes();
    return std::min(options_.gather_bytes,
                    std::max(room / 8, room - std::min(room, most_own_bytes_)));
  }

  static std::string label(const char* operation, const Entry& range) {
    return detail::concat(operation, " '", label_of(range), "' of ", range.tensor->dtype.name(),
                          to_string(range.tensor->whole.shape));
  }

  detail::Core::Hold read(const Sharded& sharded, Entry& range, bool record) {
    gatherer_.claim_thread();
    record = record && core_.on_step_thread();
    detail::GatherScript::Orders orders;
    if (record) orders = director_.note_read(range, sharded.changed_at);
    std::vector<Entry*> ranges{&range};
    for (const std::uint64_t key : orders.ahead) {
      Entry* ahead = core_.with_catalog([&](auto& catalog) { return catalog.with_key(key); });
      const bool usable = ahead != nullptr && table_.find(*ahead) != nullptr &&
                          ahead->range.bytes != 0 &&
                          std::find(ranges.begin(), ranges.end(), ahead) == ranges.end();
      ranges.push_back(usable ? ahead : nullptr);
    }
    gatherer_.gather(ranges, true, record, label(record ? "read" : "unrecorded read", range));
    copies_.set_kept(range, orders.keep);
    if (record) director_.resume();
    return core_.acquire(range.id, detail::Mode::read, false);
  }

  /// Of a tensor that is not sharded, or of this rank's rows of one that is.
  detail::Core::Hold acquire_own(TensorId id, detail::Mode mode, bool record) {
    detail::Core::Hold hold;
    const auto take = [&] { hold = with_room([&] { return core_.acquire(id, mode, record); }); };
    if (mode == detail::Mode::read) {
      take();
    } else {
      changing(id, detail::name_of(mode), take);
    }
    return hold;
  }

  /// Copies never stand in the way of the budget's promise: they go until `take` succeeds.
  template <class Take>
  auto with_room(Take take) {
    for (;;) {
      try {
        return take();
      } catch (const Error& error) {
        const Lock lock(mutex_);
        if (!gatherer_.relieve(error)) throw;
      }
    }
  }

  /// Runs `change`, which may wait for the drive, and outdates the copies that hold `id`'s rows.
  template <class Change>
  void changing(TensorId id, const char* operation, Change change) {
    Lock lock(mutex_);
    const Entry& range = table_.entry(id, operation);
    Sharded* sharded = table_.owner_of(range);
    const detail::Extent extent = sharded ? table_.extent_of(*sharded, range) : detail::Extent{};
    if (sharded != nullptr) check_not_leased(*sharded, extent, operation);
    lock.unlock();
    change();
    if (sharded == nullptr) return;
    lock.lock();
    outdate(*sharded, extent);
  }

  void check_not_leased(const Sharded& sharded, detail::Extent extent, const char* operation) {
    copies_.for_each_overlap(*sharded.whole, extent, [&](const auto& copy) {
      if (!copies_.leased(copy)) return;
      detail::fail(Errc::busy, operation, " '", label_of(*sharded.local), "': '",
                   label_of(*copy.hold.entry), "' is leased for reading; release that lease first");
    });
  }

  void outdate(Sharded& sharded, detail::Extent extent) {
    if (extent.bytes != 0) sharded.changed_at = director_.clock();
    copies_.for_each_overlap(*sharded.whole, extent, [&](auto& copy) {
      copy.fresh = false;
      copies_.set_kept(*copy.hold.entry, false);
    });
    copies_.drop_spent();
  }

  /// This rank is about to leave the others' sequence of calls, so they need not wait for it.
  void give_up_on_io(const Error& error) {
    const Errc code = error.code();
    if (code != Errc::io && code != Errc::no_space && code != Errc::corrupt) return;
    if (comm_.size() > 1 && gatherer_.on_own_thread()) comm_.abandon(error.what());
  }

  std::mutex mutex_;
  detail::Core& core_;
  FullyShardOptions options_;
  Reservation scratch_;
  Comm comm_;
  bool shards_;
  detail::ShardTable table_{core_, comm_.rank(), comm_.size()};
  detail::GatheredCopies copies_{core_};
  detail::GatherDirector director_;
  detail::Gatherer<Comm> gatherer_{core_, comm_, table_, copies_, director_};
  std::size_t own_bytes_ = 0;       ///< Of the tensors that this rank keeps, in memory or not.
  std::size_t most_own_bytes_ = 0;  ///< Since the last step began.
  std::uint64_t steps_before_ = 0;
};

static_assert(ShardingPolicy<FullyShard<SingleProcess>>);

}  // namespace spillway
