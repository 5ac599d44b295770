#pragma once

#include <array>
#include <mutex>
#include <numeric>
#include <optional>
#include <thread>

#include <spillway/store/detail/addable.hpp>
#include <spillway/store/detail/gatherer.hpp>

namespace spillway::detail {

/// The calls of a store whose policy is FullyShard.
template <class Policy, Communicator Comm, class Site>
class ShardedLayer {
  using StoreCore = typename Site::StoreCore;
  using Access = typename Site::Access;

 public:
  ShardedLayer(StoreCore& core, const Policy& policy)
      : core_(core),
        most_gather_bytes_(policy.options_.gather_bytes),
        scratch_(core, Policy::reserved_bytes),
        comm_(policy.comm_.split({.scratch_bytes = scratch_bytes(core, policy),
                                  .timeout_seconds = policy.options_.timeout_seconds})),
        shards_(policy.options_.shard_alone || comm_.size() > 1) {
    if constexpr (Site::is_discrete) {
      static_assert(StreamCommunicator<Comm, typename StoreCore::Stream>,
                    "spillway: a sharded store on a device needs a communicator that takes device "
                    "memory, such as NcclComm");
      if constexpr (requires { comm_.device_scratch_bytes(); }) {
        device_scratch_ = Reservation(core.device_memory(), comm_.device_scratch_bytes());
      }
    }
  }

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
  std::size_t footprint(TensorId id, const Access& access = {}) {
    const Lock lock(mutex_);
    const Entry& range = table_.entry(id, "footprint");
    const Sharded* sharded = table_.find(range);
    const Site& site = gatherer_for(access).site();
    return site.footprint(range) +
           (sharded == nullptr ? 0 : site.footprint(table_.local(*sharded, range)));
  }

  void erase(TensorId id) {
    const Lock lock(mutex_);
    Entry& whole = table_.entry(id, "erase");
    Catalog::whole_tensor(whole, "erase", "discard frees a range");
    if (table_.owner_of(whole) != nullptr) {
      fail(Errc::invalid_argument, "erase '", label_of(whole),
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

  Hold acquire(TensorId id, Mode mode, const Access& access) {
    const char* operation = name_of(mode);
    Lock lock(mutex_);
    Entry& range = table_.entry(id, operation);
    const Sharded* sharded = table_.find(range);
    if (sharded != nullptr && mode != Mode::read) {
      fail(Errc::invalid_argument, operation, " '", label_of(range),
           "': it is sharded; lease local(id), which is this rank's part");
    }
    if (sharded != nullptr && range.range.bytes != 0) return read(*sharded, range, access);
    lock.unlock();
    return alone([&] { return acquire_own(id, mode, access); });
  }

  void prefetch(TensorId id, const Access& access = {}) {
    const Lock lock(mutex_);
    Entry& range = table_.entry(id, "prefetch");
    if (table_.find(range) == nullptr) {
      if constexpr (Site::is_discrete) {
        return core_.prefetch(id, access);
      } else {
        return core_.prefetch(id);
      }
    }
    if (range.range.bytes == 0 || &gatherer_for(access) != &gatherer_) return;
    const bool room = copies_.find(range) != nullptr ||
                      copies_.bytes() + gatherer_.site().footprint(range) <= gather_budget();
    claim_thread();
    gatherer_.gather({room ? &range : nullptr}, false, false, label("prefetch", range));
  }

  /// The sum is made in the kind of memory that `full` is in.
  void accumulate(TensorId grad, const ConstTensorView& full, ReduceOp op, const Access& access) {
    const LocalPart part = local_part(grad);
    if (!part.sharded) {
      check_addable(core_, grad, full, op);
      return alone([&] { accumulate_own(grad, full, access); });
    }
    WriteLease total;
    std::optional<Error> failure;
    try {
      check_addable(core_, grad, full, op);
      if constexpr (!Site::is_discrete) static_cast<void>(full.bytes());  // It is the host's.
      total = WriteLease(core_, acquire_own(part.id, Mode::update, Site::beside(full, access)));
      if constexpr (Site::is_discrete) order_reduction(full, total.view(), access);
    } catch (const Error& error) {
      failure = error;
    }
    const Lock lock(mutex_);
    const Entry& range = table_.entry(grad, "accumulate");
    const std::string what = label("accumulate", range);
    const std::vector<std::size_t> parts = table_.part_bytes(*table_.find(range), range);
    claim_thread();
    gatherer_.agree_to_go_on(failure, what);
    const TensorView own = total.view();
    comm_.wait(comm_.reduce_scatter({.input = {full.data(), full.size_bytes()},
                                     .output = {own.data(), own.size_bytes()},
                                     .part_bytes = parts,
                                     .dtype = full.dtype(),
                                     .op = op,
                                     .accumulate = true,
                                     .label = what}));
  }

  double sum_over_ranks(double own) {
    const Lock lock(mutex_);
    claim_thread();
    const std::vector<double> terms = gather_values(comm_, own, "sum_over_ranks");
    return std::accumulate(terms.begin() + 1, terms.end(), terms.front());
  }

  Reservation reserve(std::size_t bytes) {
    return with_room([&] { return Reservation(core_, bytes); });
  }
  Reservation reserve_device(std::size_t bytes) {
    return with_room([&] { return Reservation(core_.device_memory(), bytes); });
  }

  template <class Scheduler>
  Step step(std::string_view phase, Scheduler& scheduler) {
    const Lock lock(mutex_);
    core_.begin_step(phase, scheduler);
    Step opened(core_);
    if (!shards_) return opened;
    claim_thread();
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
  using Sharded = typename ShardTable<StoreCore>::Sharded;
  using SiteGatherer = Gatherer<Comm, Site>;
  /// The first is where the engine computes, and only it follows plans. A second is the host.
  using Gatherers = std::array<SiteGatherer, Site::is_discrete ? 2 : 1>;
  using Lock = std::unique_lock<std::mutex>;

  static std::size_t scratch_bytes(StoreCore& core, const Policy& policy) {
    std::size_t share = policy.staging_share(Budget::staging_for(core.budget_bytes()));
    if constexpr (Site::is_discrete) share = std::min(share, core.device_budget_bytes() / 8);
    return std::max(Policy::reserved_bytes, share);
  }

  Gatherers make_gatherers() {
    if constexpr (Site::is_discrete) {
      return {{{Site(core_), comm_, table_}, {Site(core_, true), comm_, table_}}};
    } else {
      return {{{Site(core_), comm_, table_}}};
    }
  }
  SiteGatherer& gatherer_for([[maybe_unused]] const Access& access) {
    if constexpr (Site::is_discrete) {
      if (access.host) return gatherers_.back();
    }
    return gatherer_;
  }
  /// The host's copies under a device are never kept, and must not stand in the way of its rows.
  void drop_host_copies() {
    if (Site::is_discrete) gatherers_.back().copies().drop_spent();
  }

  /// Notes that this thread is the one that may use the communicator.
  void claim_thread() { thread_ = std::this_thread::get_id(); }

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

  /// Gathering again is cheaper than reading from a drive, so this rank's tensors come first. On a
  /// device they get less, since an optimizer's state never goes there.
  std::size_t gather_budget() const {
    const std::size_t room = gatherer_.site().tensor_bytes();
    return std::min(most_gather_bytes_, std::max(room / (Site::is_discrete ? 2 : 8),
                                                 room - std::min(room, most_own_bytes_)));
  }

  static std::string label(const char* operation, const Entry& range) {
    return concat(operation, " '", label_of(range), "' of ", range.tensor->dtype.name(),
                  to_string(range.tensor->whole.shape));
  }

  Hold read(const Sharded& sharded, Entry& range, const Access& access) {
    claim_thread();
    drop_host_copies();
    SiteGatherer& gatherer = gatherer_for(access);
    const bool record = Site::records(access) && core_.on_step_thread();
    GatherScript::Orders orders;
    if (record) {
      orders = director_.note_read(range.key, gatherer.site().footprint(range), sharded.changed_at);
    }
    std::vector<Entry*> ranges{&range};
    for (const std::uint64_t key : orders.ahead) {
      Entry* ahead = core_.with_catalog([&](auto& catalog) { return catalog.with_key(key); });
      const bool usable = ahead != nullptr && table_.find(*ahead) != nullptr &&
                          ahead->range.bytes != 0 &&
                          std::find(ranges.begin(), ranges.end(), ahead) == ranges.end();
      ranges.push_back(usable ? ahead : nullptr);
    }
    const char* kind = record ? "read" : &gatherer == &gatherer_ ? "unrecorded read" : "host read";
    gatherer.gather(ranges, true, record, label(kind, range));
    gatherer.copies().set_kept(range, orders.keep);
    if (record) director_.resume();
    return core_.acquire(range.id, Mode::read, Site::unrecorded(access));
  }

  /// Has the next collective wait for the term, and for the lease of the rows that it is added to.
  void order_reduction(const ConstTensorView& term, const TensorView& rows, const Access& access) {
    if (term.device() != rows.device()) {
      fail(Errc::invalid_argument, "accumulate: the term is not on the store's device, which is ",
           rows.device().index);
    }
    const Lock lock(mutex_);
    if (term.device().kind != DeviceKind::cpu) comm_.start_after(access.stream);
  }

  void accumulate_own(TensorId grad, const ConstTensorView& full, const Access& access) {
    if constexpr (Site::is_discrete) {
      Lock lock(mutex_);
      drop_host_copies();  // It may fail half-way, so it cannot be tried again with more room.
      lock.unlock();
      changing(grad, "accumulate", [&] { core_.accumulate(grad, full, access); });
    } else {
      const auto term = full.bytes();
      const WriteLease total(core_, acquire_own(grad, Mode::update, access));
      add_elements(full.dtype(), total.bytes(), term);
    }
  }

  /// Of a tensor that is not sharded, or of this rank's rows of one that is.
  Hold acquire_own(TensorId id, Mode mode, const Access& access) {
    Hold hold;
    const auto take = [&] { hold = with_room([&] { return core_.acquire(id, mode, access); }); };
    if (mode == Mode::read) {
      take();
    } else {
      changing(id, name_of(mode), take);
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
        const auto relieves = [&](SiteGatherer& gatherer) { return gatherer.relieve(error); };
        if (std::none_of(gatherers_.rbegin(), gatherers_.rend(), relieves)) throw;
      }
    }
  }

  /// Runs `change`, which may wait for the drive, and outdates the copies that hold `id`'s rows.
  template <class Change>
  void changing(TensorId id, const char* operation, Change change) {
    Lock lock(mutex_);
    const Entry& range = table_.entry(id, operation);
    Sharded* sharded = table_.owner_of(range);
    const Extent extent = sharded ? table_.extent_of(*sharded, range) : Extent{};
    if (sharded != nullptr) check_not_leased(*sharded, extent, operation);
    lock.unlock();
    change();
    if (sharded == nullptr) return;
    lock.lock();
    outdate(*sharded, extent);
  }

  void check_not_leased(const Sharded& sharded, Extent extent, const char* operation) {
    for (SiteGatherer& gatherer : gatherers_) {
      gatherer.copies().for_each_overlap(*sharded.whole, extent, [&](const auto& copy) {
        if (!gatherer.copies().leased(copy)) return;
        fail(Errc::busy, operation, " '", label_of(*sharded.local), "': '", label_of(*copy.range),
             "' is leased for reading; release that lease first");
      });
    }
  }

  void outdate(Sharded& sharded, Extent extent) {
    if (extent.bytes != 0) sharded.changed_at = director_.clock();
    for (SiteGatherer& gatherer : gatherers_) {
      gatherer.copies().for_each_overlap(*sharded.whole, extent, [&](auto& copy) {
        copy.fresh = false;
        gatherer.copies().set_kept(*copy.range, false);
      });
      gatherer.copies().drop_spent();
    }
  }

  /// Runs a call that is not collective. If the drive or the device fails it, this rank is about to
  /// leave the others' sequence of calls, so they need not wait for it.
  template <class Call>
  auto alone(Call call) {
    try {
      return call();
    } catch (const Error& error) {
      const Errc code = error.code();
      const bool fatal = code == Errc::io || code == Errc::no_space || code == Errc::corrupt ||
                         code == Errc::device;
      const Lock lock(mutex_);
      if (fatal && comm_.size() > 1 && thread_ == std::this_thread::get_id()) {
        comm_.abandon(error.what());
      }
      throw;
    }
  }

  std::mutex mutex_;
  StoreCore& core_;
  std::size_t most_gather_bytes_;
  Reservation scratch_;
  Reservation device_scratch_;
  Comm comm_;
  bool shards_;
  ShardTable<StoreCore> table_{core_, comm_.rank(), comm_.size()};
  Gatherers gatherers_ = make_gatherers();
  SiteGatherer& gatherer_ = gatherers_.front();
  GatheredCopies<Site>& copies_ = gatherer_.copies();
  GatherDirector& director_ = gatherer_.director();
  std::thread::id thread_ = std::this_thread::get_id();
  std::size_t own_bytes_ = 0;       ///< Of the tensors that this rank keeps, in memory or not.
  std::size_t most_own_bytes_ = 0;  ///< Since the last step began.
  std::uint64_t steps_before_ = 0;
};

}  // namespace spillway::detail
