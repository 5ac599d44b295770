#pragma once

#include <condition_variable>
#include <thread>

#include <spillway/accel/detail/kernel_jobs.hpp>
#include <spillway/store/detail/device/device_staging.hpp>
#include <spillway/store/detail/device/device_steps.hpp>
#include <spillway/store/detail/device/lease_streams.hpp>

namespace spillway::detail {

/// A HostStore with a second tier above it, in a discrete accelerator's memory, under the same lock
/// and with the same catalog. A write on either tier outdates the other's copies. Each call moves
/// the copies on, and between calls a thread does.
template <class Acc>
class DeviceStore : public HostStore {
  using Call = StoreCall<DeviceStore>;
  using Transfers = DeviceTransfers<Acc>;
  friend Call;
  friend HostStore;

 public:
  using Stream = typename Acc::Stream;
  using Access = AccessOptions<Stream>;
  static constexpr bool is_discrete = true;
  static constexpr bool runs_kernels = RunsKernels<Acc>;

  DeviceStore(const StoreOptions& options, TransferQueue& queue, const Acc& acc)
      : HostStore(options, queue, Budget::Kind::host_under_device),
        acc_(acc),
        device_pool_(acc_, order_, catalog_, options.device_budget),
        device_({options.device_budget, Budget::Kind::device}, catalog_, device_pool_, transfers_,
                device_stats_, std::min<std::size_t>(options.device_budget / 16, 64_MiB)),
        thread_(start_thread([this] { keep_moving(); })) {}
  ~DeviceStore() { stop_thread(); }

  void close() noexcept {
    stop_thread();
    with_catalog([&](auto&) { release_held(); });
    HostStore::close();
  }

  const Acc& accelerator() const { return acc_; }
  Device device() const { return device_tag_; }

  // Tensors -----------------------------------------------------------------------------------

  template <class Use>
  auto with_range(TensorId id, const char* operation, Use use) {
    const Lock lock(mutex_);
    release_held();
    return use(catalog_.get(id, operation));
  }

  std::size_t block_size(const Range& range, const Access& access) const {
    return access.host ? HostStore::block_size(range, access)
                       : device_pool_.size_for(*range.tensor, range.bytes());
  }
  std::size_t footprint(TensorId id, const Access& access) {
    if (access.host) return HostStore::footprint(id, access);
    return with_range(id, "footprint", [&](const Range& range) {
      return device_pool_.shapes().footprint(block_size(range, access));
    });
  }

  void discard(TensorId id, HostAccess access) {
    const Call call(*this);
    const Range range = catalog_.get(id, "discard");
    range.tensor->check_free(range.bytes(), Mode::overwrite, access.pending, "discard");
    set_contents(*range.tensor, range.bytes(), Home::Kind::zeros);
    device_.forget(*range.tensor, range.bytes());
  }

  void erase(TensorId id) {
    Call call(*this);
    Tensor& tensor = wait_to_erase(id, call);
    const std::size_t used = device_pool_.used_bytes();
    device_.end_residence(tensor);
    tensor.contents.assign({0, tensor.bytes}, {});
    device_.forget(tensor, {0, tensor.bytes});
    device_.evict_all(tensor);
    if (!comes_again(tensor)) {
      on_failure([&] { device_pool_.note_unwanted(used - device_pool_.used_bytes()); },
                 [](auto&) {});
    }
    HostStore::erase(tensor, call);
  }

  void resize(TensorId id, std::int64_t rows) {
    const Call call(*this);
    HostStore::resize(id, rows,
                      [&](Tensor& tensor, Extent range) { device_.forget(tensor, range); });
  }

  bool is_ready(TensorId id, const Access& access) {
    const Call call(*this);
    const Range range = catalog_.get(id, "is_ready");
    return access.host ? host_.has_at_hand(range) : device_.has_at_hand(range);
  }

  void set_resident(TensorId id, bool resident, const Access& access) {
    access.host ? HostStore::set_resident(*this, host_, id, resident, access)
                : HostStore::set_resident(*this, device_, id, resident, access);
  }

  // Leases ------------------------------------------------------------------------------------

  Hold acquire(TensorId id, Mode mode, const Access& access) {
    Call call(*this);
    return acquire(catalog_.get(id, name_of(mode)), mode, access, call);
  }
  Hold acquire_total(TensorId id, const Access& access) {
    Call call(*this);
    const Range range = catalog_.get(id, "accumulate");
    return acquire(range, mode_to_add(range), access, call);
  }

  void release(const Hold& hold, bool abandoned) noexcept {
    Lock lock(mutex_);
    if (hold.device == device_tag_ && streams_.hold_if_capturing(hold, abandoned)) return;
    end_lease(hold, abandoned);
    device_.keep_shrinking();
    device_.sweep();
    HostStore::finish_call(lock);
  }

  Hold copy(const Hold& hold) {
    Access access{.record = false, .host = hold.block->side == Side::host};
    if (!access.host) access.stream = with_catalog([&](auto&) { return streams_.of(hold); });
    const Hold made =
        copy_target(hold, [&](TensorId id) { return acquire(id, Mode::overwrite, access); });
    try {
      const CopyRequest request{made.block->data, hold.block->data, hold.block->range.bytes};
      access.host ? void(std::copy_n(hold.block->data, request.bytes, made.block->data))
                  : acc_.copy(request, access.stream);
    } catch (...) {
      release(made, true);
      throw;
    }
    return made;
  }

  /// On the device, it is filled between `begin_fill` and `end_fill`.
  Hold acquire_blank(TensorId id, const Access& access) {
    Call call(*this);
    const Range range = catalog_.get(id, "read");
    return access.host ? host_.acquire_blank(range, call) : device_.acquire_blank(range, call);
  }
  void begin_fill(const Hold& hold, const Stream& stream) {
    const Lock lock(mutex_);
    order_.begin_use(*hold.block, true, stream, StreamRole::engine);
  }
  void end_fill(const Hold& hold, const Stream& stream) noexcept {
    const Lock lock(mutex_);
    order_.end_use(*hold.block, true, fences_.mark(stream, StreamRole::engine));
  }
  void release_blank(const Hold& hold) noexcept {
    const Call call(*this);
    hold.block->side == Side::host ? host_.release_blank(hold) : device_.release_blank(hold);
  }

  void prefetch(TensorId id, const Access& access) {
    const Call call(*this);
    const Range range = catalog_.get(id, "prefetch");
    if (!access.host) return device_.steps.hint(range, access.pending);
    with_memory([&] {
      if (bring_down(range, false)) host_.steps.hint(range, access.pending);
    });
  }

  void copy_out(TensorId id, std::span<std::byte> to) {
    Call call(*this);
    const Range range = range_to_copy(id, to);
    copy_out(*range.tensor, {{range.bytes()}}, to.data(), call);
  }

  void gather_rows(TensorId id, std::span<const std::int64_t> rows, const TensorView& to,
                   const Access& access) {
    const RowList list = row_list(id, rows, to);
    fill(to, access, [&](std::size_t at, std::span<std::byte> piece) {
      HostStore::gather_rows(*this, id, list, at, piece);
    });
  }
  /// Gives `to`, in either kind of memory, what `produce(offset, bytes)` puts in each piece of it.
  template <class Produce>
  void fill(const TensorView& to, const Access& access, Produce produce) {
    if (to.device().kind == DeviceKind::cpu) return produce(0, to.bytes());
    if (to.device() != device_tag_) {
      fail(Errc::invalid_argument, "gather_rows: the view is on device ", to.device().index,
           ", but the store on device ", device_tag_.index);
    }
    if (is_capturing(acc_, access.stream)) fail_capturing("gather_rows");
    staging_.upload(to, access.stream, produce);
  }

  void set_budget(std::size_t bytes) {
    Call call(*this);
    host_.set_budget(bytes, call);
  }
  void set_device_budget(std::size_t bytes) {
    Call call(*this);
    device_.set_budget(bytes, call);
  }

  /// Queues the adding of a term in device memory to a lease that was taken with `access`.
  void queue_add(const TensorView& total, const DType& dtype, const std::byte* term, bool first,
                 const Access& access) {
    auto* const values = const_cast<std::byte*>(term);
    const std::span sums(total.data(), total.size_bytes());
    const bool copies = first && dtype == total.dtype();
    if (access.host) {
      if (!copies) return staging_.add(total, dtype, term, first, access.stream);
      while_pinned({{sums}}, [&] { copies_.copy_pinned(sums, values, true, access.stream); });
    } else if constexpr (runs_kernels) {
      if (copies) return acc_.copy({sums.data(), term, sums.size()}, access.stream);
      const std::int64_t count = total.shape().elements();
      acc_.launch(AddTerm{FloatFormat(total.dtype()), FloatFormat(dtype), first},
                  static_cast<std::size_t>(count),
                  {{{sums.data(), sums.size(), true}, {values, dtype.bytes(count)}}},
                  access.stream);
    }
  }
  bool device_has_room(std::size_t bytes) {
    const Lock lock(mutex_);
    const auto footprint = [&](std::size_t size) { return device_pool_.shapes().footprint(size); };
    return device_.budget.fits(2 * footprint(round_up(bytes, device_alignment)));
  }

  /// Calls `queue()` while the memory of some host leases is pinned. What it queues has run before
  /// that memory is unpinned.
  template <class Queue>
  void while_pinned(std::span<const std::span<std::byte>> memory, Queue queue) {
    Call call(*this);
    call.wait([] { return "pinning"; },
              [&] {
                return std::all_of(memory.begin(), memory.end(),
                                   [&](auto one) { return copies_.pinned().pin(one); });
              });
    queue();
  }

  void reserve(std::size_t bytes) {
    Call call(*this);
    host_.reserve(bytes, call);
  }
  void reserve_device(std::size_t bytes) {
    Call call(*this);
    device_.reserve(bytes, call);
  }
  // NOLINTNEXTLINE(bugprone-exception-escape): a limit that grows frees nothing.
  void unreserve_device(std::size_t bytes) noexcept {
    const Lock lock(mutex_);
    device_.remove_reservation(bytes, true);
  }

  void flush() {
    Call call(*this);
    if (!disk_.can_write()) return;
    const std::optional<Error> above = device_.flush(call);
    const std::optional<Error> below = host_.flush(call);
    finish_flush(above ? above : below, call);
  }

  // Steps and figures -------------------------------------------------------------------------

  template <class Scheduler>
  OpenStep& begin_step(std::string_view name, std::span<const StepAccess> declared,
                       Scheduler& scheduler) {
    Call call(*this);
    measure_link();
    // The host's step is made of the device's chunks too, which only the device's plan can tell.
    const bool all_host =
        std::all_of(declared.begin(), declared.end(), [](auto& one) { return one.host; });
    OpenStep& step = host_.steps.begin_step(name, declared.first(all_host ? declared.size() : 0),
                                            planning_with(scheduler), call);
    try {
      step.above = &steps_.begin(
          name, declared, scheduler, [&](auto& fitter) { return planning_with(fitter); }, call);
    } catch (...) {
      host_.steps.end_step(step, false, call);
      throw;
    }
    step.next_device_op = 0;
    step.host_at_work = false;
    return step;
  }

  void join_step(OpenStep& step) {
    const Lock lock(mutex_);
    device_.steps.join(*step.above);
    host_.steps.join(step);
  }

  /// The device's step ends first, because what it then fetches belongs to the host's.
  void end_step(OpenStep& step, bool completed) noexcept {
    Call call(*this);
    if (closed_) return;
    steps_.time_host_work(&step, false);
    if (OpTimer<Acc>* timer = steps_.timer_of(step.above)) timer->end_step(completed);
    step.above->timed = false;
    device_.steps.end_step(*step.above, completed, call);
    advance();
    host_.steps.end_step(step, completed, call);
  }

  Trace device_trace(std::string_view name) {
    Call call(*this);
    steps_.measure(name);
    return device_.steps.planner.trace(name, call);
  }
  template <class Scheduler>
  StepEstimate device_estimate(std::string_view name, std::size_t budget_bytes,
                               Scheduler& scheduler) {
    Call call(*this);
    steps_.measure(name);
    return device_.steps.planner.estimate(name, budget_bytes, planning_with(scheduler), call);
  }
  std::vector<StepStats> step_stats() {
    std::vector<StepStats> all = HostStore::step_stats();
    const Lock lock(mutex_);
    for (StepStats& step : all) {
      const StepHistory* const above = device_.steps.planner.names.find(step.name);
      if (above == nullptr) continue;
      step.bytes_to_device = above->stats.bytes_read;
      step.bytes_to_host = above->stats.bytes_written;
    }
    return all;
  }

  StoreStats stats() {
    StoreStats stats = HostStore::stats();
    const Lock lock(mutex_);
    const StoreStats& own = device_stats_.totals;
    stats.device = {.used_bytes = own.used_bytes,
                    .peak_bytes = own.peak_bytes,
                    .bytes_to_device = own.bytes_read,
                    .bytes_to_host = own.bytes_written,
                    .demand_fetches = own.demand_fetches,
                    .prefetches = own.prefetches,
                    .failed_transfers = own.failed_transfers,
                    .plans = own.plans,
                    .off_plan_accesses = own.off_plan_accesses,
                    .predicted_step_seconds = own.predicted_step_seconds,
                    .remapped_bytes = device_pool_.remapped_bytes()};
    return stats;
  }

  Budget device_budget() {
    const Lock lock(mutex_);
    return device_.budget;
  }

 private:
  /// Nothing can wait for the drive and the device at once, so then both are asked in turn.
  static constexpr std::chrono::microseconds poll_interval{100};

  // For StoreCall -----------------------------------------------------------------------------

  struct Events {
    std::uint64_t drive;
    std::uint64_t pinnings;
  };
  Events events() { return {HostStore::events(), copies_.pinned().progress().first}; }

  /// Takes in what has ended, and starts what that allows. Returns whether anything changed. A
  /// failure is left to the calls that wait, which meet it again if it lasts.
  bool advance() noexcept {
    if (closed_) return false;
    release_held();
    const std::size_t used = pool_.used_bytes();
    bool changed = host_.collect();
    device_failing_ = true;
    on_failure([&] { changed |= copies_.retire(), device_failing_ = false; }, [](const Error&) {});
    changed |= device_.collect();
    host_.steps.fetch_ahead();
    return changed || used != pool_.used_bytes();
  }

  bool run_work(Lock& lock) noexcept {
    device_.keep_shrinking();
    device_.sweep();
    return HostStore::run_work(lock);
  }

  void finish_call(Lock& lock) noexcept {
    do {
      if (transfers_.running()) advance();
    } while (run_work(lock));
    if (needs_moving()) wake_.notify_one();
  }

  /// Lets go of the lock until something may have ended.
  template <class What>
  void block(Lock& lock, What what, Events seen) {
    fences_.recover();
    const auto [pinnings, pinning] = copies_.pinned().progress();
    if (pinnings != seen.pinnings) return;
    const bool drive = disk_.running();
    const auto copy = copies_.busy() && !drive && !pinning ? copies_.next_end() : nullptr;
    const bool only_drive = drive && !copies_.busy() && !pinning;
    const bool failing = device_failing_;
    stall(lock, what, [&] {
      if (only_drive) return queue_.wait_past(seen.drive);
      if (!copy) return std::this_thread::sleep_for(poll_interval);
      acc_.synchronize(copy->event);
    });
    if (failing) copies_.retire();
  }

  bool needs_moving() const {
    if (device_failing_) return false;
    return transfers_.running() || (copies_.busy() && host_.steps.plans_move_data());
  }

  void keep_moving() {
    // If this fails, the copies will too, and say so.
    on_failure([&] { acc_.set_device(acc_.current_device()); }, [](const Error&) {});
    Lock lock(mutex_);
    while (!stopping_) {
      wake_.wait(lock, [&] { return stopping_ || needs_moving(); });
      lock.unlock();
      std::this_thread::sleep_for(poll_interval);
      lock.lock();
      advance();
      finish_call(lock);
    }
  }

  void stop_thread() noexcept {
    if (!thread_.joinable()) return;
    with_catalog([&](auto&) { return stopping_ = true; });
    wake_.notify_one();
    thread_.join();
  }

  // Leases ------------------------------------------------------------------------------------

  void copy_out(Tensor& tensor, std::span<const Extent> ranges, std::byte* to, Call& call) {
    try_to_bring_down(tensor, ranges, call);
    copies_.settle_host(tensor);
    for (std::byte* next = to; const Extent range : ranges) {
      for (const auto& piece : Transfers::changes_in(tensor, range)) {
        if (piece.block == nullptr) continue;
        copies_.copy_out(*piece.block, piece.range, next + (piece.range.offset - range.offset));
      }
      next += range.bytes;
    }
    HostStore::copy_out(tensor, ranges, to, call);
  }

  /// Where the host has no room, the caller's memory gets a slow copy under the lock instead.
  void try_to_bring_down(Tensor& tensor, std::span<const Extent> ranges, Call& call) noexcept {
    ++tensor.leases;  // So that it is not erased meanwhile.
    bool tried = false;
    const auto landed = [&] {
      bool all = true;
      for (const Extent range : ranges)
        all = bring_down({&tensor, {Cut::elements, range}}, tried) && all;
      tried = true;
      return all && tensor.filling == 0;
    };
    on_failure([&] { call.wait([&] { return tensor.spec->name; }, landed); }, [](const Error&) {});
    --tensor.leases;
  }

  /// Starts to give the host what the device has changed of a range. True if there is nothing.
  bool bring_down(const Range& range, bool tried) {
    bool clean = true;
    const auto on_device = [](const ExtentMap::Contents& piece) {
      return piece.changed != nullptr && piece.changed->side == Side::device;
    };
    if (!range.tensor->contents.any_of(range.bytes(), on_device)) return clean;
    for (const auto& piece : Transfers::changes_in(*range.tensor, range.bytes())) {
      Block* const block = piece.block;
      if (block == nullptr) continue;
      if (!(tried && block->failed(Direction::write))) device_.write_back(*block);
      if (tried && block->failed(Direction::write) && block->transfers == 0)
        throw Error(*block->error);
      clean = false;
    }
    return clean;
  }

  /// Whether a queued chunk stands in the way of `mode` on the host. It is then due.
  bool has_chunks(const Range& range, Mode mode) {
    bool found = false;
    range.tensor->for_each_overlap(Side::device, range.bytes(), [&](Block& other) {
      if (other.transfers == 0 || (mode == Mode::read && other.loading())) return;
      transfers_.hasten(other);
      found = true;
    });
    return found;
  }

  Hold acquire(const Range& range, Mode mode, const Access& access, Call& call) {
    const bool at_once = access.host && !access.queued;
    steps_.time_host_work(host_.steps.current(), at_once);
    if (at_once) return acquire_on_host(range, mode, access, call);
    if (is_capturing(acc_, access.stream))
      fail_capturing(concat(name_of(mode), " '", range.label(), '\''));
    Hold hold = access.host ? acquire_on_host(range, mode, access, call)
                            : acquire_on_device(range, mode, access, call);
    hold.device = device_tag_;
    streams_.add(hold, access.stream);
    return hold;
  }

  Hold acquire_on_host(const Range& range, Mode mode, const Access& access, Call& call) {
    const Hold hold = host_.acquire(range, mode, access, [&](const Hold& leased) {
      Block& block = *leased.block;
      bool tried = false;
      const auto current = [&] {
        return (mode == Mode::overwrite || bring_down(range, std::exchange(tried, true))) &&
               !has_chunks(range, mode);
      };
      const auto only_copies_left = [&] {
        return block.placed() && block.transfers == 0 && block.lent == 0 &&
               (block.current() || mode == Mode::overwrite);
      };
      do {  // Other threads may queue chunks meanwhile.
        call.wait([&] { return range.label(); }, current);
        if (!access.queued || !only_copies_left()) host_.make_ready(block, mode, call);
      } while (!current());
      if (!access.queued) return;
      copies_.follow_copies(block, mode != Mode::read, access.stream, StreamRole::engine);
      streams_.prepare();
    });
    if (mode == Mode::read) return hold;
    range.tensor->for_each_overlap(Side::device, range.bytes(),
                                   [&](Block&) { device_.steps.note_loss(); });
    device_.outdate(*range.tensor, range.bytes());
    return hold;
  }

  Hold acquire_on_device(const Range& range, Mode mode, const Access& access, Call& call) {
    bool takes_over = false;
    const Hold hold = device_.acquire(range, mode, access, [&](const Hold& leased) {
      Block& block = *leased.block;
      const std::uint32_t op = leased.mark ? leased.mark.recorder->current_op() : 0;
      const auto timer = [&] {
        return leased.mark ? steps_.timer_of(device_.steps.current()) : nullptr;
      };
      if (timer() != nullptr) timer()->pause(access.stream);
      device_.make_ready(block, mode, call);
      order_.begin_use(block, mode != Mode::read, access.stream, StreamRole::engine);
      if (timer() != nullptr) timer()->resume(access.stream, op);
      if (leased.mark) steps_.add_device_seconds(op);
      takes_over = mode != Mode::read && block.changed_bytes != block.range.bytes;
      streams_.prepare();
    });
    if (takes_over) host_.forget(*range.tensor, range.bytes());
    if (mode != Mode::read && range.tensor->growth) host_.outdate(*range.tensor, range.bytes());
    return hold;
  }

  void release_held() noexcept {
    streams_.release_held([&](const Hold& hold, bool abandoned) { end_lease(hold, abandoned); });
  }

  void end_lease(const Hold& hold, bool abandoned) noexcept {
    Tensor& tensor = *hold.block->tensor;
    if (abandoned || tensor.lease_copy) {
      lose(hold);
      device_.forget(tensor, hold.block->range);
    }
    if (hold.block->side == Side::device) {
      release_on_device(hold, streams_.remove(hold));
    } else {
      if (hold.device == device_tag_) {
        copies_.end_engine_use(*hold.block, hold.mode != Mode::read, streams_.remove(hold));
      }
      host_.release(hold);
    }
    if (tensor.lease_copy) catalog_.erase(tensor);
  }

  /// A model that fits the device is not kept on the host too, until it turns out to be read again.
  bool passes_through(std::uint64_t bytes) {
    if (attached_bytes_ > device_.budget.tensor_bytes()) return false;
    if (passed_bytes_ + bytes > ever_attached_bytes_) return false;
    passed_bytes_ += bytes;
    return true;
  }

  void release_on_device(const Hold& hold, const Stream& stream) noexcept {
    OpTimer<Acc>* const timer =
        hold.mark ? steps_.timer_of(device_.steps.recording_with(hold.mark)) : nullptr;
    if (timer != nullptr) timer->note_release(stream);
    order_.end_use(*hold.block, hold.mode != Mode::read, fences_.mark(stream, StreamRole::engine));
    device_.release(hold);
  }

  Acc acc_;
  Device device_tag_ = acc_.device();
  Fences<Acc> fences_{acc_};
  BlockOrder<Acc> order_{acc_, fences_};
  TierStats device_stats_;
  DevicePool<Acc> device_pool_;
  DeviceStaging<Acc> staging_{acc_, host_.budget.chunk_bytes()};
  CopyStreams<Acc> copies_{acc_, fences_, order_, device_stats_, host_};
  Transfers transfers_{copies_, device_stats_, host_,
                       [this](std::uint64_t bytes) { return passes_through(bytes); }};
  DeviceTier<Acc> device_;
  DeviceSteps<Acc> steps_{acc_, host_, device_, copies_};

  LeaseStreams<Acc> streams_{acc_};
  std::uint64_t passed_bytes_ = 0;
  bool device_failing_ = false;  ///< It could not say whether a copy has run.
  bool stopping_ = false;
  std::condition_variable wake_;
  std::thread thread_;
};

}  // namespace spillway::detail
