#pragma once

#include <sys/stat.h>

#include <map>
#include <mutex>

#include <spillway/store/detail/director.hpp>

namespace spillway::detail {

/// A store without its policies: the lock, and the calls that wait.
class Core {
 public:
  /// An entry that is pinned and ready.
  struct Hold {
    Entry* entry = nullptr;
    Recorder::Mark mark;
  };

  Core(const StoreOptions& options, TransferQueue& queue)
      : queue_(queue),
        space_(queue, options.swap_dirs, options.disk_quota_bytes),
        residency_(options.budget, catalog_, mover_, meter_),
        director_(catalog_, residency_, meter_, options.io) {}
  Core(const Core&) = delete;
  Core& operator=(const Core&) = delete;
  ~Core() { queue_.drain(); }

  // Tensors -----------------------------------------------------------------------------------

  TensorId create(std::string_view name, DType dtype, const Shape& shape) {
    size_of("create", name, dtype, shape);
    const Lock lock(mutex_);
    return catalog_.add(name, dtype, shape, nullptr, 0).id;
  }

  TensorId attach(std::string_view name, DType dtype, const Shape& shape,
                  const std::filesystem::path& path, std::uint64_t offset) {
    const std::uint64_t bytes = size_of("attach", name, dtype, shape);
    const Lock lock(mutex_);
    std::shared_ptr<File> file = open(name, path);
    if (const std::uint64_t size = file->size_bytes(); offset > size || bytes > size - offset) {
      fail(Errc::invalid_argument, "attach '", name, "': its ", bytes, " bytes at offset ", offset,
           " pass the end of ", file->name(), ", which has ", size,
           "; the file is truncated, or the shape or offset is wrong");
    }
    return catalog_.add(name, dtype, shape, std::move(file), offset).id;
  }

  TensorId find(std::string_view name) {
    const Lock lock(mutex_);
    if (const Entry* entry = catalog_.try_find(name)) return entry->id;
    fail(Errc::unknown_tensor, "find: the store has no tensor named '", name, '\'');
  }

  /// Runs `use(catalog)` under the lock.
  template <class Use>
  auto with_catalog(Use use) {
    const Lock lock(mutex_);
    return use(catalog_);
  }

  void discard(TensorId id) {
    const Lock lock(mutex_);
    discard(catalog_.get(id, "discard"), "discard");
  }

  void erase(TensorId id) {
    Lock lock(mutex_);
    const auto tensor = [&]() -> Tensor& {  // Looked up anew after each wait.
      return Catalog::whole_tensor(catalog_.get(id, "erase"), "erase", "discard frees a range");
    };
    wait_until(lock, "erase", [&] {
      bool idle = true;
      tensor().for_each_entry([&](Entry& entry) {
        residency_.check_free(entry, Mode::overwrite, "erase");
        idle = idle && entry.jobs_running == 0;
      });
      return idle;
    });
    tensor().for_each_entry([&](Entry& entry) { discard(entry, "erase"); });
    catalog_.remove(tensor());
    residency_.trim();
    if (!director_.on_step_thread()) space_.trim();  // The next step would claim the room again.
  }

  // Leases ------------------------------------------------------------------------------------

  Hold acquire(TensorId id, Mode mode, bool record) {
    const char* operation = name_of(mode);
    Lock lock(mutex_);
    residency_.collect();
    Hold hold{&catalog_.get(id, operation), {}};
    Entry& entry = *hold.entry;
    residency_.pin(entry, mode, operation);
    try {
      if (director_.on_step_thread()) director_.recorder().pause();
      hold.mark = director_.note_access(entry, mode, record);
      if (!Residency::ready(entry, mode)) wait_for_entry(lock, entry, mode);
      if (wanting_room_ == 0) director_.fetch_ahead();
      residency_.grant(entry, mode, !record);
      director_.note_memory();
    } catch (...) {
      release(hold, lock);
      throw;
    }
    return hold;
  }

  void release(Hold hold) noexcept { release(hold, Lock(mutex_)); }

  /// Pins an entry for reading, with memory that the caller fills. It is never written out, and
  /// reads show what it holds until `release_blank`.
  Hold acquire_blank(TensorId id) {
    Lock lock(mutex_);
    residency_.collect();
    const Hold hold{&catalog_.get(id, "read"), {}};
    residency_.pin(*hold.entry, Mode::read, "read");
    try {
      wait_for_entry(lock, *hold.entry, Mode::overwrite);
    } catch (...) {
      release(hold, lock);
      throw;
    }
    hold.entry->valid = true;
    director_.note_memory();
    return hold;
  }

  void release_blank(Hold hold) noexcept {
    const Lock lock(mutex_);
    release(hold, lock);
    residency_.evict(*hold.entry);
  }

  void prefetch(TensorId id) {
    const Lock lock(mutex_);
    residency_.collect();
    Entry& entry = catalog_.get(id, "prefetch");
    if (wanting_room_ == 0) director_.hint(entry);
  }

  void reserve(std::size_t bytes) {
    Lock lock(mutex_);
    residency_.add_reservation(bytes);
    const std::uint64_t failures = residency_.write_failures();
    try {
      const Counted wanting(wanting_room_);
      wait_until(lock, "reserve", [&] { return residency_.honour_reservation(bytes, failures); });
    } catch (...) {
      residency_.remove_reservation(bytes, false);
      throw;
    }
    director_.note_memory();
  }

  void unreserve(std::size_t bytes) noexcept {
    const Lock lock(mutex_);
    residency_.remove_reservation(bytes, true);
  }

  void flush() {
    Lock lock(mutex_);
    residency_.collect();
    std::vector<std::pair<TensorId, bool>> dirty;  // With whether its write has been started.
    catalog_.for_each_entry([&](const Entry& entry) {
      if (entry.dirty() && residency_.can_write()) dirty.emplace_back(entry.id, false);
    });
    std::optional<Error> failure;
    wait_until(lock, "flush", [&] {
      std::erase_if(dirty, [&](auto& item) {
        Entry* entry = catalog_.try_get(item.first);
        if (entry == nullptr || !entry->dirty() || entry->writer) return true;
        if (entry->jobs_running == 0 && !std::exchange(item.second, true))
          residency_.write_back(*entry);
        if (entry->jobs_running == 0 && entry->error) failure = entry->error;
        return entry->jobs_running == 0;
      });
      return dirty.empty();
    });
    space_.trim();
    if (failure) throw *failure;
  }

  // Steps and figures -------------------------------------------------------------------------

  template <class Scheduler>
  void begin_step(std::string_view phase, Scheduler& scheduler) {
    const Lock lock(mutex_);
    measure_link();
    director_.begin_step(phase, scheduler);
  }

  void end_step(bool completed) {
    const Lock lock(mutex_);
    residency_.collect();
    director_.end_step(completed);
  }

  Trace trace(std::string_view phase) {
    const Lock lock(mutex_);
    measure_link();
    return director_.trace(phase);
  }

  StoreStats stats() {
    const Lock lock(mutex_);
    residency_.collect();
    StoreStats stats = meter_.totals;
    stats.remapped_bytes = residency_.pool().remapped_bytes();
    stats.disk_bytes = space_.disk_bytes();
    stats.io = queue_.stats();
    return stats;
  }

  /// Runs `use(meter)` under the lock.
  template <class Use>
  auto with_meter(Use use) {
    const Lock lock(mutex_);
    residency_.collect();
    return use(meter_);
  }

  std::size_t budget_bytes() const { return residency_.budget().total_bytes; }
  /// What staging and reservations leave of it.
  std::size_t tensor_bytes() {
    const Lock lock(mutex_);
    return residency_.budget().tensor_bytes();
  }
  bool on_step_thread() {
    const Lock lock(mutex_);
    return director_.on_step_thread();
  }

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Counted {
    explicit Counted(int& counter) : count(++counter) {}
    Counted(const Counted&) = delete;
    Counted& operator=(const Counted&) = delete;
    ~Counted() { --count; }
    int& count;
  };

  static std::uint64_t size_of(const char* operation, std::string_view name, const DType& dtype,
                               const Shape& shape) {
    try {
      return dtype.bytes(shape.elements());
    } catch (const Error& error) {
      throw with_context(error, concat(operation, " '", name, '\''));
    }
  }

  /// Tensors in one file share a descriptor.
  std::shared_ptr<File> open(std::string_view name, const std::filesystem::path& path) {
    struct stat status{};
    try {
      if (::stat(path.c_str(), &status) != 0)
        throw os_failure(errno, concat("cannot open '", path, '\''));
      std::weak_ptr<File>& known = files_[{status.st_dev, status.st_ino}];
      std::shared_ptr<File> file = known.lock();
      if (!file) known = file = queue_.open(path, File::Mode::read);
      return file;
    } catch (const Error& error) {
      throw with_context(error, concat("attach '", name, '\''));
    }
  }

  void release(Hold hold, const Lock&) {
    director_.note_release(*hold.entry, hold.mark);
    residency_.unpin(*hold.entry);
  }

  void discard(Entry& entry, const char* operation) {
    residency_.check_free(entry, Mode::overwrite, operation);
    director_.note_discard(entry);
    entry.tensor->for_each_overlap(entry, [&](const Entry& other) {
      if (other.range.offset >= entry.range.offset && other.range.end() <= entry.range.end()) {
        director_.note_discard(other);
      }
    });
    residency_.discard(entry);
  }

  void measure_link() {
    residency_.collect();
    const auto [read_seconds, write_seconds] = queue_.busy_seconds();
    meter_.reads.update(read_seconds);
    meter_.writes.update(write_seconds);
  }

  void wait_for_entry(Lock& lock, Entry& entry, Mode mode) {
    const std::uint64_t failures = residency_.write_failures();
    std::optional<Counted> wanting(std::in_place, wanting_room_);
    bool hastened = false;
    wait_until(lock, meter_.drawing() ? label_of(entry) : std::string(), [&] {
      residency_.prepare(entry, mode, failures);
      if (Residency::ready(entry, mode)) return true;
      if (!entry.placed) return false;
      wanting.reset();
      if (!std::exchange(hastened, true)) {
        queue_.hasten(entry.jobs);
      }
      if (wanting_room_ == 0) director_.fetch_ahead();
      return false;
    });
  }

  /// Unlocks until a transfer ends, for as long as `done` returns false, which it may do only
  /// while one is running.
  template <class Done>
  void wait_until(Lock& lock, const std::string& what, Done done) {
    for (;;) {
      const std::uint64_t seen = queue_.finished_jobs();
      residency_.collect();
      if (done()) return;
      if (director_.on_step_thread()) director_.recorder().pause();
      const Clock::time_point from = Clock::now();
      lock.unlock();
      queue_.wait_past(seen);
      lock.lock();
      const Clock::time_point to = Clock::now();
      meter_.totals.stall_seconds += seconds_between(from, to);
      if (meter_.drawing()) meter_.draw(SpanKind::stall, what, from, to);
      if (director_.on_step_thread()) director_.recorder().resume();
    }
  }

  std::mutex mutex_;
  TransferQueue& queue_;
  SwapSpace space_;
  Meter meter_;
  Catalog catalog_;
  Mover mover_{queue_, space_};
  Residency residency_;
  Director director_;
  std::map<std::pair<dev_t, ino_t>, std::weak_ptr<File>> files_;
  int wanting_room_ = 0;  ///< Calls that wait for memory, which prefetches must leave to them.
};

}  // namespace spillway::detail
