#pragma once

#include <array>
#include <mutex>
#include <numeric>
#include <optional>
#include <thread>

#include <spillway/comm/detail/together.hpp>
#include <spillway/store/detail/sharded/exchange_rows.hpp>
#include <spillway/store/detail/sharded/gatherer.hpp>
#include <spillway/store/detail/sharded/reduce_halves.hpp>
#include <spillway/store/detail/step/accumulate.hpp>

namespace spillway::detail {

/// The calls of a store whose policy is FullyShard. A Range is valid while this class's lock is
/// held, since `erase` takes it.
template <class Policy, Communicator Comm, class Store>
class ShardedLayer {
  using Access = typename Store::Access;
  static constexpr bool is_discrete = Store::is_discrete;

 public:
  ShardedLayer(Store& store, const Policy& policy)
      : store_(store),
        most_gather_bytes_(policy.options_.gather_bytes),
        scratch_(Reservation::on_host(store, Policy::reserved_bytes)),
        comm_(policy.comm_.split({.scratch_bytes = scratch_bytes(store, policy),
                                  .timeout_seconds = policy.options_.timeout_seconds})),
        shards_(policy.options_.shard_alone || comm_.size() > 1) {
    if constexpr (is_discrete) {
      static_assert(StreamCommunicator<Comm, typename Store::Stream>,
                    "spillway: a sharded store on a device needs a communicator that takes device "
                    "memory, such as NcclComm");
      if constexpr (requires { comm_.device_scratch_bytes(); }) {
        device_scratch_ = Reservation::on_device(store, comm_.device_scratch_bytes());
      }
    }
  }

  TensorId create(std::string_view name, DType dtype, const Shape& shape) {
    return add(name, dtype, shape, [&](std::string_view as, const Shape& part, std::uint64_t) {
      return store_.create(as, dtype, part);
    });
  }
  TensorId attach(std::string_view name, DType dtype, const Shape& shape,
                  std::span<const FileExtent> extents, const AttachOptions& options) {
    return add(name, dtype, shape, [&](std::string_view as, const Shape& part, std::uint64_t skip) {
      return store_.attach(as, dtype, part, extents, options, skip);
    });
  }
  TensorId create_local(std::string_view name, DType dtype, const Shape& shape) {
    const Lock lock(mutex_);
    return counted(store_.create(name, dtype, shape));
  }

  LocalPart local_part(TensorId id, const char* operation = "local") {
    const Lock lock(mutex_);
    const Range range = table_.range(id, operation);
    const Sharded* sharded = table_.find(range);
    if (sharded == nullptr) return {id, range.first_row(), false};
    const Range local = table_.local(*sharded, range);
    return {Catalog::id_of(local), table_.rows_of(*sharded, comm_.rank()).begin + local.first_row(),
            true};
  }
  TensorId own(TensorId id, const char* operation) { return local_part(id, operation).id; }

  bool has_leased_copy(TensorId id) {
    const Lock lock(mutex_);
    const Range range = table_.range(id, "is_leased");
    if (const Sharded* sharded = table_.find(range))
      return leased_copy(*sharded, range.bytes()).has_value();
    const Sharded* sharded = table_.owner_of(range);
    return sharded != nullptr && leased_copy(*sharded, table_.extent_of(*sharded, range));
  }
  std::size_t spare_bytes() {
    const Lock lock(mutex_);
    return gatherers_.back().copies().bytes();
  }
  std::size_t spare_device_bytes() {
    const Lock lock(mutex_);
    return gatherer_.copies().bytes();
  }

  /// A gather holds this rank's rows for a moment, beside the copy.
  std::size_t footprint(TensorId id, const Access& access) {
    const LocalPart part = local_part(id, "footprint");
    return store_.footprint(id, access) + (part.sharded ? store_.footprint(part.id, access) : 0);
  }

  void erase(TensorId id) {
    const Lock lock(mutex_);
    const Range whole = Range::whole(*store_.with_catalog([&](Catalog& catalog) {
      return &catalog.get_whole(id, "erase", "discard frees a range");
    }));
    if (table_.owner_of(whole) != nullptr) {
      fail(Errc::invalid_argument, "erase '", whole.label(),
           "': this is one rank's part; erase the whole tensor");
    }
    Sharded* sharded = table_.find(whole);
    const std::size_t bytes =
        whole.tensor->growth ? 0 : size_of(sharded == nullptr ? whole : sharded->local);
    if (sharded == nullptr) {
      store_.erase(id);
    } else {
      check_not_leased(*sharded, whole.bytes(), "erase");
      gatherer_.finish_gathers();
      outdate(*sharded, whole.bytes());
      table_.erase(*sharded);
    }
    own_bytes_ -= bytes;
  }

  void discard(TensorId id, const Access& access) {
    const TensorId local = own(id, "discard");
    changing(local, "discard", [&] { store_.discard(local, access); });
  }

  Hold acquire(TensorId id, Mode mode, const Access& access) {
    const char* operation = name_of(mode);
    Lock lock(mutex_);
    const Range range = table_.range(id, operation);
    const Sharded* sharded = table_.find(range);
    if (sharded != nullptr && mode != Mode::read) {
      fail(Errc::invalid_argument, operation, " '", range.label(),
           "': it is sharded; lease local(id), which is this rank's part");
    }
    if (sharded != nullptr && range.bytes().bytes != 0) return read(*sharded, range, access);
    lock.unlock();
    // A save can do without the lease, if swap is full.
    return alone([&] { return acquire_own(id, mode, access); },
                 mode == Mode::read && !access.record);
  }

  void prefetch(TensorId id, const Access& access) {
    const Lock lock(mutex_);
    const Range range = table_.range(id, "prefetch");
    if (table_.find(range) == nullptr) return store_.prefetch(id, access);
    if (range.bytes().bytes == 0 || &gatherer_for(access) != &gatherer_) return;
    const bool room = copies_.find(range) != nullptr ||
                      copies_.bytes() + gatherer_.memory().size_of(range) <= gather_budget();
    claim_thread();
    gatherer_.gather({room ? &range : nullptr}, false, false, label("prefetch", range));
  }

  /// The answer must not differ between ranks where it could decide the order of collectives.
  bool is_ready(TensorId id, const Access& access) {
    return !local_part(id, "is_ready").sharded && store_.is_ready(id, access);
  }

  void gather_rows(TensorId id, std::span<const std::int64_t> rows, const TensorView& to,
                   const Access& access) {
    Lock lock(mutex_);
    const Range range = table_.range(id, "gather_rows");
    const Sharded* const sharded = table_.find(range);
    if (sharded == nullptr) return lock.unlock(), store_.gather_rows(id, rows, to, access);
    std::vector<IndexRange> kept;
    for (int rank = 0; rank < comm_.size(); ++rank) kept.push_back(table_.rows_of(*sharded, rank));
    const TensorId local = Catalog::id_of(sharded->local);
    const std::string what = label("gather_rows", sharded->whole);
    lock.unlock();
    exchange_rows(comm_, *this, store_, id, local, std::move(kept), rows, to, access, what);
  }

  void fit_budget() {
    const Lock lock(mutex_);
    const auto fit = [](OneGatherer& gatherer, auto budget) {
      while (budget().leased_bytes > budget().tensor_bytes() &&
             gatherer.copies().drop_one(nullptr)) {
      }
    };
    fit(gatherers_.back(), [&] { return store_.budget(); });
    if constexpr (is_discrete) fit(gatherer_, [&] { return store_.device_budget(); });
  }

  void accumulate(TensorId id, const ConstTensorView& term, ReduceOp op, const Access& access) {
    const LocalPart part = local_part(id, "accumulate");
    if (part.sharded) return reduce(id, part.id, term, op, access);
    alone([&] {
      detail::accumulate(store_, id, term, op, access, [&](TensorId piece, auto take) {
        Hold hold;
        changing(piece, "accumulate", [&] { hold = with_room(take); });
        return hold;
      });
    });
  }

  double sum_over_ranks(double own) {
    const Lock lock(mutex_);
    claim_thread();
    const std::vector<double> terms = gather_values(comm_, own, "sum_over_ranks");
    return std::accumulate(terms.begin() + 1, terms.end(), terms.front());
  }

  template <class Work>
  std::vector<std::string> over_ranks(std::string_view label, Work work) {
    std::string text;
    std::exception_ptr failure;
    try {
      text = work();  // It may call the store, so it runs before the lock is taken.
    } catch (...) {
      failure = std::current_exception();
    }
    const Lock lock(mutex_);
    claim_thread();
    return together(comm_, label, [&] {
      if (failure) std::rethrow_exception(failure);
      return text;
    });
  }

  Reservation reserve(std::size_t bytes) {
    return with_room([&] { return Reservation::on_host(store_, bytes); });
  }
  Reservation reserve_device(std::size_t bytes) {
    return with_room([&] { return Reservation::on_device(store_, bytes); });
  }

  template <class Scheduler>
  Step step(std::string_view name, std::span<const StepAccess> declared, Scheduler& scheduler) {
    const Lock lock(mutex_);
    if (shards_ && store_.open_steps() != 0) {
      fail(Errc::busy, "step '", name,
           "': a sharded store has one step open at a time; finish the other first");
    }
    std::vector<StepAccess> own(declared.begin(), declared.end());
    const Recording gathers = split_declared(own);
    Step opened(store_, store_.begin_step(name, own, scheduler));
    if (!shards_) return opened;
    claim_thread();
    gatherer_.finish_gathers();
    const std::uint64_t steps = store_.with_stats([](auto& stats) { return stats.totals.steps; });
    const bool completed = std::exchange(steps_before_, steps) != steps;
    if (runner_.begin_step(comm_, name, completed, gather_budget(), gathers, scheduler)) {
      store_.with_stats([](auto& stats) { ++stats.totals.gather_plans; });
    }
    most_own_bytes_ = own_bytes_;
    copies_.keep_only(
        [&](const Range& range) { return runner_.cursor().keeps_between_steps(range.key()); });
    copies_.drop_spent();
    return opened;
  }

 private:
  using Sharded = typename ShardTable<Store>::Sharded;
  using OneGatherer = Gatherer<Comm, Store>;
  /// The first is where the engine computes, and only it follows plans. A second is the host.
  using Gatherers = std::array<OneGatherer, is_discrete ? 2 : 1>;
  using Lock = std::unique_lock<std::mutex>;

  static std::size_t scratch_bytes(Store& store, const Policy& policy) {
    std::size_t share = policy.staging_share(Budget::staging_for(store.budget().first_bytes));
    if constexpr (is_discrete) share = std::min(share, store.device_budget().total_bytes / 8);
    return std::max(Policy::reserved_bytes, share);
  }

  Gatherers make_gatherers() {
    if constexpr (is_discrete) {
      return {{{store_, true, comm_, table_}, {store_, false, comm_, table_}}};
    } else {
      return {{{store_, false, comm_, table_}}};
    }
  }
  OneGatherer& gatherer_for([[maybe_unused]] const Access& access) {
    if constexpr (is_discrete) {
      if (access.host) return gatherers_.back();
    }
    return gatherer_;
  }

  /// Turns each sharded access into one to this rank's rows, and returns the gathers.
  Recording split_declared(std::vector<StepAccess>& accesses) {
    std::vector<StepAccess> gathers;
    for (StepAccess& access : accesses) {
      const Range range = table_.range(access.id, "step");
      const Sharded* const sharded = table_.find(range);
      if (sharded == nullptr) continue;
      if (access.mode == Mode::read && !(is_discrete && access.host) && range.bytes().bytes != 0) {
        gathers.push_back({.id = access.id, .seconds = access.seconds});
      }
      access.id = Catalog::id_of(table_.local(*sharded, range));
      access.with_previous = false;
    }
    return store_.with_catalog([&](const Catalog& catalog) {
      return recording_of(gathers, catalog, [&](const StepAccess&, const Range& range) {
        return std::optional(gatherer_.memory().size_of(range));
      });
    });
  }

  /// Notes that this thread is the one that may use the communicator.
  void claim_thread() { thread_ = std::this_thread::get_id(); }

  template <class AddLocal>
  TensorId add(std::string_view name, DType dtype, const Shape& shape, AddLocal add_local) {
    const Lock lock(mutex_);
    if (!shards_) return counted(add_local(name, shape, 0));
    const Sharded& added = table_.add(name, dtype, shape, add_local);
    counted(Catalog::id_of(added.local));
    return Catalog::id_of(added.whole);
  }

  std::size_t size_of(const Range& range) const {
    return gatherers_.back().memory().size_of(range);
  }
  TensorId counted(TensorId id) {
    own_bytes_ += size_of(table_.range(id, "create"));
    most_own_bytes_ = std::max(most_own_bytes_, own_bytes_);
    return id;
  }

  /// Gathering again is cheaper than reading from a drive, so this rank's tensors come first. On a
  /// device they get less, since an optimizer's state never goes there.
  std::size_t gather_budget() const {
    std::size_t room = store_.budget().tensor_bytes();
    if constexpr (is_discrete) room = store_.device_budget().tensor_bytes();
    return std::min(most_gather_bytes_,
                    std::max(room / (is_discrete ? 2 : 8), room - std::min(room, most_own_bytes_)));
  }

  static std::string label(const char* operation, const Range& range) {
    return concat(operation, " '", range.label(), "' of ", range.spec().dtype.name(),
                  to_string(range.spec().shape));
  }

  Hold read(const Sharded& sharded, const Range& range, Access access) {
    claim_thread();
    // The host's copies under a device are never kept.
    if (is_discrete) gatherers_.back().copies().drop_spent();
    OneGatherer& gatherer = gatherer_for(access);
    const bool record = access.record && &gatherer == &gatherer_ && store_.in_step();
    GatherCursor::Orders orders;
    if (record)
      orders = runner_.note_read(range, gatherer.memory().size_of(range), sharded.changed_at);
    std::vector<Range> ahead;
    ahead.reserve(orders.ahead.size());
    std::vector<const Range*> ranges{&range};
    for (const std::size_t place : orders.ahead) {
      const Range& next = ahead.emplace_back(planned_range(place));
      const bool usable =
          next.tensor != nullptr && std::none_of(ranges.begin(), ranges.end(), [&](auto* one) {
            return one != nullptr && one->tensor == next.tensor && one->bytes() == next.bytes();
          });
      ranges.push_back(usable ? &next : nullptr);
    }
    const char* kind = record ? "read" : &gatherer == &gatherer_ ? "unrecorded read" : "host read";
    gatherer.gather(ranges, true, record, label(kind, range));
    gatherer.copies().set_kept(range, orders.keep);
    if (record) runner_.resume();
    access.record = false;
    return store_.acquire(Catalog::id_of(range), Mode::read, access);
  }

  /// Its tensor is null if no sharded one has that name and those bytes now.
  Range planned_range(std::size_t place) {
    const RecordedAccess& planned = runner_.planned_read(place);
    const Range range{
        store_.with_catalog([&](Catalog& all) { return all.try_find(planned.spec->name); }),
        {Cut::elements, planned.range}};
    return table_.find(range) != nullptr && planned.range.end() <= range.tensor->bytes ? range
                                                                                       : Range{};
  }

  /// The sum is made in the kind of memory that `term` is in, but a 16-bit term is widened on the
  /// host.
  void reduce(TensorId id, TensorId local, const ConstTensorView& term, ReduceOp op,
              Access access) {
    WriteLease total;
    Reservation scratch;
    bool widens = false;
    std::optional<Error> failure;
    on_failure(
        [&] {
          widens = store_.with_range(id, "accumulate", [&](const Range& range) {
            check_accumulate(range, term, op);
            return range.spec().dtype != term.dtype();
          });
          if (widens) scratch = reserve(widening_bytes);
          if constexpr (is_discrete) {
            const bool on_host = term.device().kind == DeviceKind::cpu;
            if (!on_host && term.device() != store_.accelerator().device()) {
              fail(Errc::invalid_argument,
                   "accumulate: the term is not on the store's device, which is ",
                   store_.accelerator().device().index);
            }
            access.host = on_host || widens;
          } else {
            static_cast<void>(term.bytes());  // It is the host's.
          }
          total = WriteLease(store_, acquire_own(local, Mode::update, access));
          if constexpr (is_discrete) {
            const Lock lock(mutex_);  // The collective waits for the term, and for that lease.
            if (!access.host) comm_.start_after(access.stream);
          }
        },
        [&](const Error& error) { failure = error; });
    const Lock lock(mutex_);
    const Range range = table_.range(id, "accumulate");
    const std::string what = label("accumulate", range);
    const std::vector<std::size_t> parts = table_.part_bytes(*table_.find(range), range);
    claim_thread();
    gatherer_.agree_to_go_on(failure, what);
    const TensorView own = total.view();
    if (widens) {
      const auto read = [&](std::span<std::byte> to, std::size_t at) {
        read_term(term, at, to, access);
      };
      return reduce_halves(comm_, term.dtype(), read, own.bytes(), parts, op, what);
    }
    comm_.wait(comm_.reduce_scatter({.input = {term.data(), term.size_bytes()},
                                     .output = {own.data(), own.size_bytes()},
                                     .part_bytes = parts,
                                     .dtype = term.dtype(),
                                     .op = op,
                                     .accumulate = true,
                                     .label = what}));
  }

  void read_term(const ConstTensorView& term, std::size_t offset, std::span<std::byte> to,
                 [[maybe_unused]] const Access& access) {
    if (term.device().kind == DeviceKind::cpu)
      return void(std::memcpy(to.data(), term.data() + offset, to.size()));
    if constexpr (is_discrete) {
      store_.accelerator().copy({to.data(), term.data() + offset, to.size()}, access.stream);
      store_.accelerator().synchronize(access.stream);
    }
  }

  /// Of a tensor that is not sharded, or of this rank's rows of one that is.
  Hold acquire_own(TensorId id, Mode mode, const Access& access) {
    Hold hold;
    const auto take = [&] { hold = with_room([&] { return store_.acquire(id, mode, access); }); };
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
        const auto relieves = [&](OneGatherer& gatherer) { return gatherer.relieve(error); };
        if (std::none_of(gatherers_.rbegin(), gatherers_.rend(), relieves)) throw;
      }
    }
  }

  /// Runs `change`, which may wait for the drive, and outdates the copies that hold `id`'s rows.
  template <class Change>
  void changing(TensorId id, const char* operation, Change change) {
    Lock lock(mutex_);
    const Range range = table_.range(id, operation);
    const Sharded* const owner = table_.owner_of(range);
    if (owner == nullptr) return lock.unlock(), change();
    const Extent extent = table_.extent_of(*owner, range);
    check_not_leased(*owner, extent, operation);
    lock.unlock();
    change();
    lock.lock();
    // Another thread may have erased it meanwhile.
    const Range now = store_.with_catalog([&](Catalog& catalog) { return catalog.try_get(id); });
    if (Sharded* sharded = table_.owner_of(now)) outdate(*sharded, extent);
  }

  std::optional<Range> leased_copy(const Sharded& sharded, Extent extent) {
    std::optional<Range> found;
    for (OneGatherer& gatherer : gatherers_) {
      gatherer.copies().for_each_overlap(*sharded.whole.tensor, extent, [&](const auto& copy) {
        if (gatherer.copies().leased(copy)) found = copy.hold.range();
      });
    }
    return found;
  }
  void check_not_leased(const Sharded& sharded, Extent extent, const char* operation) {
    if (const std::optional<Range> copy = leased_copy(sharded, extent)) {
      fail(Errc::busy, operation, " '", sharded.local.label(), "': '", copy->label(),
           "' is leased for reading; release that lease first");
    }
  }

  void outdate(Sharded& sharded, Extent extent) {
    if (extent.bytes != 0) sharded.changed_at = runner_.clock();
    for (OneGatherer& gatherer : gatherers_) {
      gatherer.copies().for_each_overlap(*sharded.whole.tensor, extent, [&](auto& copy) {
        copy.fresh = false;
        gatherer.copies().set_kept(copy.hold.range(), false);
      });
      gatherer.copies().drop_spent();
    }
  }

  /// Runs a call that is not collective. If the drive or the device fails it, this rank is about to
  /// leave the others' sequence of calls, so they need not wait for it.
  template <class Call>
  auto alone(Call call, bool survives_full_swap = false) {
    try {
      return call();
    } catch (const Error& error) {
      const Errc code = error.code();
      const bool fatal = code == Errc::io || (code == Errc::no_space && !survives_full_swap) ||
                         code == Errc::corrupt || code == Errc::device;
      const Lock lock(mutex_);
      if (fatal && comm_.size() > 1 && thread_ == std::this_thread::get_id()) {
        comm_.abandon(error.what());
      }
      throw;
    }
  }

  std::mutex mutex_;
  Store& store_;
  std::size_t most_gather_bytes_;
  Reservation scratch_;
  Reservation device_scratch_;
  Comm comm_;
  bool shards_;
  ShardTable<Store> table_{store_, comm_.rank(), comm_.size()};
  Gatherers gatherers_ = make_gatherers();
  OneGatherer& gatherer_ = gatherers_.front();
  GatheredCopies<Store>& copies_ = gatherer_.copies();
  GatherRunner& runner_ = gatherer_.runner();
  std::thread::id thread_ = std::this_thread::get_id();
  std::size_t own_bytes_ = 0;       ///< Of the tensors that this rank keeps, in memory or not.
  std::size_t most_own_bytes_ = 0;  ///< Since the last step began.
  std::uint64_t steps_before_ = 0;
};

}  // namespace spillway::detail
