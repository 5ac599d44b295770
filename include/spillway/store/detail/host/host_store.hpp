#pragma once

#include <mutex>
#include <optional>

#include <spillway/core/detail/fork_guard.hpp>
#include <spillway/store/detail/host/attachment.hpp>
#include <spillway/store/detail/host/disk_transfers.hpp>
#include <spillway/store/detail/host/host_pool.hpp>
#include <spillway/store/detail/step/planned_tier.hpp>
#include <spillway/store/detail/step/store_call.hpp>
#include <spillway/store/detail/tier/row_list.hpp>

namespace spillway::detail {

using HostTier = PlannedTier<HostPool, DiskTransfers>;

/// A store without its policies: the lock, the catalog, the host's tier and the drive.
///
/// Leases, reservations and steps share its ownership. Once it is closed they can only be ended.
class HostStore : public std::enable_shared_from_this<HostStore> {
  using Call = StoreCall<HostStore>;
  friend Call;

 public:
  using Access = HostAccess;
  static constexpr bool is_discrete = false;

  /// Plans leave room to keep the drive's queue full.
  HostStore(const StoreOptions& options, TransferQueue& queue,
            Budget::Kind kind = Budget::Kind::host)
      : queue_(queue),
        space_(std::in_place, queue, options.swap_dirs, options.disk_quota_bytes),
        host_({options.budget, kind}, catalog_, pool_, disk_, stats_, options.io.in_flight_bytes) {}
  HostStore(const HostStore&) = delete;
  HostStore& operator=(const HostStore&) = delete;

  const ForkGuard& process() const { return process_; }

  /// Lets go of the queue, the files, and all memory that is not leased.
  void close() noexcept {
    queue_.drain();
    Lock lock(mutex_);
    host_.collect();
    closed_ = true;
    if (weak_from_this().use_count() == 1) return;
    catalog_.for_each_tensor([&](Tensor& tensor) {
      tensor.contents.assign({0, tensor.bytes}, {});
      host_.outdate(tensor, {0, tensor.bytes});
    });
    space_.reset();
    finish_call(lock);
  }

  // Tensors -----------------------------------------------------------------------------------

  static TensorSpec::Form describe(const char* operation, std::string_view name, const DType& dtype,
                                   const Shape& shape, bool grows = false) {
    try {
      if (grows && shape.rank() == 0)
        fail(Errc::invalid_argument, "a scalar has no rows to grow by");
      if (dtype.bytes(shape.elements()) > Growth::most_bytes && grows)
        fail(Errc::invalid_argument, "it is too large");
    } catch (const Error& error) {
      throw with_context(error, concat(operation, " '", name, '\''));
    }
    return {dtype, shape, grows};
  }

  TensorId create(std::string_view name, DType dtype, const Shape& shape, bool grows = false) {
    return add(name, describe("create", name, dtype, shape, grows), nullptr);
  }

  /// Its bytes are those of the joined extents, after the first `skip`.
  TensorId attach(std::string_view name, DType dtype, const Shape& shape,
                  std::span<const FileExtent> extents, const AttachOptions& options,
                  std::uint64_t skip = 0) {
    const TensorSpec::Form form = describe("attach", name, dtype, shape);
    try {
      const Attachment attachment(files_, extents, {skip, form.bytes()}, options);
      return add(name, form, &attachment);
    } catch (const Error& error) {
      throw with_context(error, concat("attach '", name, '\''));
    }
  }
  void keep_open(const std::filesystem::path& path) { files_.keep_open(path); }

  /// Runs `use(catalog)` under the lock.
  template <class Use>
  auto with_catalog(Use use) {
    const Lock lock(mutex_);
    return use(catalog_);
  }
  /// Runs `use(range)` under the lock.
  template <class Use>
  auto with_range(TensorId id, const char* operation, Use use) {
    const Lock lock(mutex_);
    return use(catalog_.get(id, operation));
  }

  std::size_t block_size(const Range& range, HostAccess) const {
    return pool_.size_for(*range.tensor, range.bytes());
  }
  std::size_t footprint(TensorId id, HostAccess access) {
    return with_range(id, "footprint", [&](const Range& range) {
      return pool_.footprint(block_size(range, access), 0);
    });
  }

  void discard(TensorId id, HostAccess access) {
    const Call call(*this);
    const Range range = catalog_.get(id, "discard");
    range.tensor->check_free(range.bytes(), Mode::overwrite, access.pending, "discard");
    set_contents(*range.tensor, range.bytes(), Home::Kind::zeros);
  }

  void erase(TensorId id) {
    Call call(*this);
    erase(wait_to_erase(id, call), call);
  }

  void resize(TensorId id, std::int64_t rows) {
    const Call call(*this);
    resize(id, rows, [](Tensor&, Extent) {});
  }

  bool is_ready(TensorId id, HostAccess) {
    const Call call(*this);
    return host_.has_at_hand(catalog_.get(id, "is_ready"));
  }

  void set_resident(TensorId id, bool resident, HostAccess access) {
    set_resident(*this, host_, id, resident, access);
  }

  // Leases ------------------------------------------------------------------------------------

  Hold acquire(TensorId id, Mode mode, HostAccess access) {
    Call call(*this);
    return acquire(catalog_.get(id, name_of(mode)), mode, access, call);
  }
  /// For a term: an overwrite where it is the first, and otherwise an update.
  Hold acquire_total(TensorId id, HostAccess access) {
    Call call(*this);
    const Range range = catalog_.get(id, "accumulate");
    return acquire(range, mode_to_add(range), access, call);
  }

  /// With `abandoned`, an overwrite may have left any bytes unwritten.
  void release(const Hold& hold, bool abandoned) noexcept {
    Lock lock(mutex_);
    Tensor& tensor = *hold.block->tensor;
    if (abandoned || tensor.lease_copy) lose(hold);
    host_.release(hold);
    if (tensor.lease_copy) catalog_.erase(tensor);
    finish_call(lock);
  }

  /// A write lease on a private copy of what `hold` shows.
  Hold copy(const Hold& hold) {
    const Hold made = copy_target(hold, [&](TensorId id) {
      return acquire(id, Mode::overwrite, AccessOptions<bool>{.record = false});
    });
    std::copy_n(hold.block->data, hold.block->range.bytes, made.block->data);
    return made;
  }

  /// See PlannedTier::acquire_blank.
  Hold acquire_blank(TensorId id, HostAccess) {
    Call call(*this);
    return host_.acquire_blank(catalog_.get(id, "read"), call);
  }
  void release_blank(const Hold& hold) noexcept {
    const Call call(*this);
    host_.release_blank(hold);
  }

  void prefetch(TensorId id, HostAccess access) {
    Call call(*this);
    host_.steps.hint(catalog_.get(id, "prefetch"), access.pending);
    if (!pool_.has_work()) return;
    call.run_work();  // It has its room once scraps are unmapped.
    if (const Range range = catalog_.try_get(id); range.tensor != nullptr)
      host_.steps.hint(range, access.pending);
  }

  void copy_out(TensorId id, std::span<std::byte> to) {
    Call call(*this);
    const Range range = range_to_copy(id, to);
    copy_out(*range.tensor, {{range.bytes()}}, to.data(), call);
  }

  void gather_rows(TensorId id, std::span<const std::int64_t> rows, const TensorView& to,
                   HostAccess) {
    gather_rows(*this, id, row_list(id, rows, to), 0, to.bytes());
  }

  void set_budget(std::size_t bytes) {
    Call call(*this);
    host_.set_budget(bytes, call);
  }

  void reserve(std::size_t bytes) {
    Call call(*this);
    host_.reserve(bytes, call);
  }
  // NOLINTNEXTLINE(bugprone-exception-escape): it raises the pool's limit, so it unmaps nothing.
  void unreserve(std::size_t bytes) noexcept {
    const Lock lock(mutex_);
    host_.remove_reservation(bytes, true);
  }

  void flush() {
    Call call(*this);
    finish_flush(host_.flush(call), call);
  }

  // Steps and figures -------------------------------------------------------------------------

  template <class Scheduler>
  OpenStep& begin_step(std::string_view name, std::span<const StepAccess> declared,
                       Scheduler& scheduler) {
    Call call(*this);
    measure_link();
    return host_.steps.begin_step(name, declared, planning_with(scheduler), call);
  }
  void join_step(OpenStep& step) {
    const Lock lock(mutex_);
    host_.steps.join(step);
  }
  void end_step(OpenStep& step, bool completed) noexcept {
    Call call(*this);
    if (!closed_) host_.steps.end_step(step, completed, call);
  }

  Trace trace(std::string_view name) {
    Call call(*this);
    measure_link();
    return host_.steps.planner.trace(name, call);
  }
  template <class Scheduler>
  StepEstimate estimate(std::string_view name, std::size_t budget_bytes, Scheduler& scheduler) {
    Call call(*this);
    measure_link();
    return host_.steps.planner.estimate(name, budget_bytes, planning_with(scheduler), call);
  }
  std::vector<StepStats> step_stats() {
    const Lock lock(mutex_);
    std::vector<StepStats> all;
    host_.steps.planner.names.for_each([&](const std::string& name, const StepHistory& history) {
      all.emplace_back(history.stats).name = name;
    });
    return all;
  }

  StoreStats stats() {
    const IoStats io = queue_.stats();
    const std::uint64_t disk_bytes = space_->disk_bytes();
    const Call call(*this);
    StoreStats stats = stats_.totals;
    stats.remapped_bytes = pool_.remapped_bytes();
    stats.spare_bytes = pool_.spare_bytes();
    stats.disk_bytes = disk_bytes;
    stats.io = io;
    return stats;
  }

  /// Runs `use(stats)` under the lock.
  template <class Use>
  auto with_stats(Use use) {
    const Call call(*this);
    return use(stats_);
  }

  Budget budget() {
    const Lock lock(mutex_);
    return host_.budget;
  }
  bool in_step() {
    const Lock lock(mutex_);
    return host_.steps.current() != nullptr;
  }
  std::size_t open_steps() {
    const Lock lock(mutex_);
    return host_.steps.open_steps();
  }

 protected:
  using Lock = std::unique_lock<std::mutex>;

  // For StoreCall -----------------------------------------------------------------------------

  std::uint64_t events() const { return queue_.events(); }
  bool advance() noexcept { return host_.collect(); }

  bool run_work(Lock& lock) noexcept {
    host_.keep_shrinking();
    host_.sweep();
    if (host_.placement.line_moved() && !closed_) queue_.notify();
    if (!disk_.has_work() && !pool_.has_work()) return false;
    DiskTransfers::TransferPtr transfers = disk_.take_work();
    std::vector<PageRuns::Unmapping> unmappings = pool_.take_work();
    lock.unlock();
    disk_.start(std::move(transfers));
    pool_.run_unmapping(unmappings);
    lock.lock();
    pool_.finish_unmapping(unmappings);
    host_.collect();
    if (unmappings.empty() || closed_) return true;
    queue_.notify();
    host_.steps.fetch_ahead();
    return true;
  }

  void finish_call(Lock& lock) noexcept {
    if (closed_) on_failure([&] { pool_.unmap_all_free(); }, [](const Error&) {});
    while (run_work(lock)) {
    }
  }

  template <class What>
  void block(Lock& lock, What what, std::uint64_t seen) noexcept {
    stall(lock, what, [&] { queue_.wait_past(seen); });
  }

  /// Calls `sleep` without the lock, and counts the time.
  template <class What, class Sleep>
  void stall(Lock& lock, What what, Sleep sleep) {
    if (OpenStep* step = host_.steps.current()) step->recorder.pause();
    if (host_.frees() != 0) disk_.note_stall();  // Fresh memory is in no cache.
    const Clock::time_point from = Clock::now();
    lock.unlock();
    try {
      sleep();
    } catch (...) {
      lock.lock();
      throw;
    }
    lock.lock();
    const Clock::time_point to = Clock::now();
    stats_.totals.stall_seconds += seconds_between(from, to);
    stats_.draw(SpanKind::stall, what, from, to);
    if (OpenStep* step = host_.steps.current()) {
      step->recorder.resume();
      step->history->stats.stall_seconds += seconds_between(from, to);
    }
  }

  // Parts of calls, which a DeviceStore's have too ----------------------------------------------

  static Mode mode_to_add(const Range& total) {
    return total.tensor->is_zero(total.bytes()) ? Mode::overwrite : Mode::update;
  }

  /// For the host's blocks. A device's must be outdated too.
  void set_contents(Tensor& tensor, Extent range, Home::Kind kind) {
    tensor.contents.assign(range, {.home = {kind}});
    ++tensor.write_count;
    host_.forget(tensor, range);
  }
  // NOLINTNEXTLINE(bugprone-exception-escape): the lease has claimed just this range.
  void lose(const Hold& hold) noexcept {
    if (closed_) return;
    set_contents(*hold.block->tensor, hold.block->range, Home::Kind::lost);
    hold.block->tensor->may_be_lost = true;
  }

  template <class AnyCall>
  Tensor& wait_to_erase(TensorId id, AnyCall& call) {
    Tensor* tensor = nullptr;
    call.wait([] { return "erase"; },
              [&] {
                tensor = &catalog_.get_whole(id, "erase", "discard frees a range");
                tensor->check_free({0, tensor->bytes}, Mode::overwrite, false, "erase");
                if (tensor->leases != 0) {
                  fail(Errc::busy, "erase '", tensor->spec->name,
                       "': it is leased; release that first");
                }
                bool idle = true;
                tensor->for_each_block([&](const Block& block) { idle &= block.transfers == 0; });
                return idle;
              });
    return *tensor;
  }

  bool comes_again(const Tensor& tensor) {
    return tensor.made_in_step && host_.steps.current() != nullptr;
  }

  template <class AnyCall>
  void erase(Tensor& tensor, AnyCall& call) {
    const bool keep_room = comes_again(tensor);
    const std::size_t used = pool_.used_bytes();
    if (tensor.attached) attached_bytes_ -= tensor.bytes;
    host_.end_residence(tensor);
    set_contents(tensor, {0, tensor.bytes}, Home::Kind::zeros);
    host_.evict_all(tensor);
    catalog_.erase(tensor);
    if (keep_room) return;
    on_failure([&] { pool_.note_unwanted(used - pool_.used_bytes()); }, [](const Error&) {});
    call.unlocked([&] { with_memory([&] { space_->trim(); }); });
  }

  /// `dropped(tensor, range)` is told of the bytes that go.
  template <class Dropped>
  void resize(TensorId id, std::int64_t rows, Dropped dropped) {
    Tensor& tensor = catalog_.get_whole(id, "resize", "resize the tensor");
    const auto refuse = [&](Errc code, const auto&... why) {
      fail(code, "resize '", tensor.spec->name, "': ", why...);
    };
    if (!tensor.growth)
      refuse(Errc::invalid_argument, "its size is fixed; make it with create_growing");
    if (rows < 0) refuse(Errc::invalid_argument, "it cannot have ", rows, " rows");
    if (tensor.leases != 0 || tensor.pending)
      refuse(Errc::busy, "it is leased; release that first");
    const auto form = describe("resize", tensor.spec->name, tensor.spec->dtype,
                               tensor.spec->shape.with(0, rows), true);
    if (const std::uint64_t bytes = form.bytes(); bytes < tensor.bytes) {
      set_contents(tensor, {bytes, tensor.bytes - bytes}, Home::Kind::zeros);
      dropped(tensor, Extent{bytes, tensor.bytes - bytes});
      tensor.growth->written_end = std::min(tensor.growth->written_end, bytes);
    }
    catalog_.respecify(tensor, form);
    ++tensor.write_count;
  }

  template <class Store, class Tier, class AnyAccess>
  void set_resident(Store& store, Tier& tier, TensorId id, bool resident, AnyAccess access) {
    access.record = false;
    if (resident &&
        with_range(id, "set_resident", [](auto range) { return range.spec().form->grows; })) {
      fail(Errc::invalid_argument,
           "set_resident: a growing tensor moves as it grows, so it cannot be resident");
    }
    const Hold hold = resident ? store.acquire(id, Mode::read, access) : Hold();
    {
      const StoreCall<Store> call(store);
      const Range range = catalog_.get(id, "set_resident");
      if (Block* block = tier.find(*range.tensor, range.bytes()))
        tier.set_resident(*block, resident);
    }
    if (resident) store.release(hold, false);
  }

  RowList row_list(TensorId id, std::span<const std::int64_t> rows, const TensorView& to) {
    const auto [spec, slice] = with_range(id, "gather_rows", [](const Range& range) {
      return std::pair(range.tensor->spec, range.slice);
    });
    return {rows, slice.bytes().offset, check_gather(*spec, slice, rows, to)};
  }
  /// Fills `to` with the list's bytes from `first` on.
  template <class Store>
  void gather_rows(Store& store, TensorId id, const RowList& list, std::uint64_t first,
                   std::span<std::byte> to) {
    constexpr std::uint64_t rows_at_once = 1024;
    for (std::size_t at = 0; at < to.size();) {
      const std::size_t bytes =
          std::min(to.size() - at, std::min(list.row_bytes, 1_GiB) * rows_at_once);
      const std::vector<Extent> extents = list.extents_of({first + at, bytes});
      StoreCall<Store> call(store);
      Tensor& tensor = *catalog_.get(id, "gather_rows").tensor;
      for (const Extent extent : extents)
        tensor.check_free(extent, Mode::read, false, "gather_rows");
      store.copy_out(tensor, extents, &to[std::exchange(at, at + bytes)], call);
    }
  }

  /// `lease(id)` takes the lease that the new tensor ends with.
  template <class Lease>
  Hold copy_target(const Hold& like, Lease lease) {
    const Range range = like.range();
    Lock lock(mutex_);
    if (closed_) fail(Errc::invalid_argument, "copy of '", range.label(), "': its store is gone");
    Tensor& tensor = catalog_.add(concat("a copy of ", range.label()),
                                  {range.spec().dtype, range.shape(), false}, false);
    tensor.lease_copy = true;
    lock.unlock();
    try {
      return lease(Catalog::id_of(Range::whole(tensor)));
    } catch (...) {
      lock.lock();
      catalog_.erase(tensor);
      throw;
    }
  }

  Range range_to_copy(TensorId id, std::span<std::byte> to) {
    const Range range = catalog_.get(id, "copy_out");
    range.tensor->check_free(range.bytes(), Mode::read, false, "copy_out");
    if (to.size() == range.bytes().bytes) return range;
    fail(Errc::mismatch, "copy_out '", range.label(), "': it has ", range.bytes().bytes,
         " bytes, but was given room for ", to.size());
  }
  template <class AnyCall>
  void copy_out(Tensor& tensor, std::span<const Extent> ranges, std::byte* to, AnyCall& call) {
    const auto transfer = disk_.read(tensor, ranges, to);
    if (StepStats* step = host_.payer()) step->bytes_read += transfer->drive_bytes;
    // Only the drive is waited for, which cannot throw while it still has the caller's memory.
    while (!transfer->collected) {
      const std::uint64_t seen = events();
      if (!host_.collect() && !call.run_work()) call.unlocked([&] { queue_.wait_past(seen); });
    }
    if (transfer->error) throw Error(*transfer->error);
  }

  template <class AnyCall>
  void finish_flush(const std::optional<Error>& failure, AnyCall& call) {
    call.unlocked([&] { space_->trim(); });
    if (failure) throw Error(*failure);
  }

  /// Plans are made one at a time, so a scheduler need not be thread-safe.
  template <class Scheduler>
  auto planning_with(Scheduler& scheduler) {
    return [this, &scheduler](const Trace& trace, std::uint64_t budget_bytes) {
      const std::lock_guard lock(scheduler_mutex_);
      return scheduler.plan(trace, budget_bytes);
    };
  }

  void measure_link() {
    const auto [read_seconds, write_seconds] = queue_.busy_seconds();
    // A drive's queue hides latency. Plans that expected it would spend memory on fusing fetches.
    constexpr double latency_share = 1.0 / 32;
    stats_.reads.update(read_seconds, latency_share);
    stats_.writes.update(write_seconds, latency_share);
  }

  std::mutex mutex_;
  std::mutex scheduler_mutex_;
  ForkGuard process_;
  TransferQueue& queue_;
  std::optional<SwapSpace> space_;
  AttachedFiles files_{queue_};
  Catalog catalog_;
  TierStats stats_;
  HostPool pool_;
  DiskTransfers disk_{queue_, *space_, stats_};
  HostTier host_;
  std::uint64_t attached_bytes_ = 0;
  std::uint64_t ever_attached_bytes_ = 0;
  bool closed_ = false;

 private:
  Hold acquire(const Range& range, Mode mode, HostAccess access, Call& call) {
    return host_.acquire(range, mode, access,
                         [&](const Hold& hold) { host_.make_ready(*hold.block, mode, call); });
  }

  TensorId add(std::string_view name, const TensorSpec::Form& form, const Attachment* attachment) {
    const Lock lock(mutex_);
    Tensor& tensor = catalog_.add(name, form);
    try {
      if (attachment != nullptr) attachment->apply(tensor);
    } catch (...) {
      catalog_.erase(tensor);
      throw;
    }
    if (tensor.attached) attached_bytes_ += tensor.bytes, ever_attached_bytes_ += tensor.bytes;
    tensor.made_in_step = host_.steps.current() != nullptr;
    return Catalog::id_of(Range::whole(tensor));
  }
};

/// Makes a HostStore or a DeviceStore. A forked child never destroys one, since the memory that it
/// would unmap is not there, and may be another's by now.
template <class Store, class... Arguments>
std::shared_ptr<Store> make_shared_store(Arguments&&... arguments) {
  return std::shared_ptr<Store>(new Store(std::forward<Arguments>(arguments)...), [](Store* store) {
    if (!store->process().forked()) delete store;
  });
}

}  // namespace spillway::detail
