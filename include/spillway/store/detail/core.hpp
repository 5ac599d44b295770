#pragma once

#include <sys/stat.h>

#include <map>
#include <mutex>

#include <spillway/core/detail/lazy.hpp>
#include <spillway/store/detail/host_pool.hpp>
#include <spillway/store/detail/mover.hpp>
#include <spillway/store/detail/tier.hpp>

namespace spillway::detail {

using HostTier = Tier<HostPool, Mover>;

/// A store without its policies: the lock, the host's tier and the drive.
template <class = Lazy>
class BasicCore {
 public:
  using Hold = detail::Hold;

  /// Plans leave room to keep the drive's queue full.
  BasicCore(const StoreOptions& options, TransferQueue& queue,
            Budget::Kind kind = Budget::Kind::host)
      : queue_(queue),
        space_(queue, options.swap_dirs, options.disk_quota_bytes),
        host_({options.budget, kind}, page_bytes(), pool_, mover_, meter_,
              options.io.in_flight_bytes) {}
  BasicCore(const BasicCore&) = delete;
  BasicCore& operator=(const BasicCore&) = delete;
  ~BasicCore() { queue_.drain(); }

  // Tensors -----------------------------------------------------------------------------------

  TensorId create(std::string_view name, DType dtype, const Shape& shape) {
    size_of("create", name, dtype, shape);
    const Lock lock(mutex_);
    return host_.catalog.add(name, dtype, shape, nullptr, 0).id;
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
    return host_.catalog.add(name, dtype, shape, std::move(file), offset).id;
  }

  TensorId find(std::string_view name) {
    const Lock lock(mutex_);
    if (const Entry* entry = host_.catalog.try_find(name)) return entry->id;
    fail(Errc::unknown_tensor, "find: the store has no tensor named '", name, '\'');
  }

  /// Runs `use(catalog)` under the lock.
  template <class Use>
  auto with_catalog(Use use) {
    const Lock lock(mutex_);
    return use(host_.catalog);
  }

  void discard(TensorId id) {
    const Lock lock(mutex_);
    host_.discard(host_.catalog.get(id, "discard"), "discard");
  }

  void erase(TensorId id) {
    Lock lock(mutex_);
    Waiter{*this, lock}("erase", [&] { return host_.erasable(tensor_to_erase(id)); });
    erase(tensor_to_erase(id));
  }

  // Leases ------------------------------------------------------------------------------------

  Hold acquire(TensorId id, Mode mode, bool record) {
    Lock lock(mutex_);
    host_.residency.collect();
    Entry& entry = host_.catalog.get(id, name_of(mode));
    return host_.acquire(entry, mode, record,
                         [&](Hold) { host_.make_ready(entry, mode, Waiter{*this, lock}); });
  }

  void release(Hold hold) noexcept {
    const Lock lock(mutex_);
    host_.release(hold);
  }

  /// See Tier::acquire_blank.
  Hold acquire_blank(TensorId id) {
    Lock lock(mutex_);
    host_.residency.collect();
    return host_.acquire_blank(host_.catalog.get(id, "read"), Waiter{*this, lock});
  }

  void release_blank(Hold hold) noexcept {
    const Lock lock(mutex_);
    host_.release_blank(hold);
  }

  void prefetch(TensorId id) {
    const Lock lock(mutex_);
    host_.residency.collect();
    host_.hint(host_.catalog.get(id, "prefetch"));
  }

  void reserve(std::size_t bytes) {
    Lock lock(mutex_);
    host_.reserve(bytes, Waiter{*this, lock});
  }

  // NOLINTNEXTLINE(bugprone-exception-escape): it raises the pool's limit, so it unmaps nothing.
  void unreserve(std::size_t bytes) noexcept {
    const Lock lock(mutex_);
    host_.residency.remove_reservation(bytes, true);
  }

  void flush() {
    Lock lock(mutex_);
    const std::optional<Error> failure = host_.flush(Waiter{*this, lock});
    space_.trim();
    if (failure) throw *failure;
  }

  // Steps and figures -------------------------------------------------------------------------

  template <class Scheduler>
  void begin_step(std::string_view phase, Scheduler& scheduler) {
    const Lock lock(mutex_);
    measure_link();
    host_.director.begin_step(phase, scheduler);
  }

  void end_step(bool completed) {
    const Lock lock(mutex_);
    host_.residency.collect();
    host_.director.end_step(completed);
  }

  Trace trace(std::string_view phase) {
    const Lock lock(mutex_);
    measure_link();
    return host_.director.trace(phase);
  }

  StoreStats stats() {
    const Lock lock(mutex_);
    host_.residency.collect();
    StoreStats stats = meter_.totals;
    stats.remapped_bytes = pool_.remapped_bytes();
    stats.disk_bytes = space_.disk_bytes();
    stats.io = queue_.stats();
    return stats;
  }

  /// Runs `use(meter)` under the lock.
  template <class Use>
  auto with_meter(Use use) {
    const Lock lock(mutex_);
    host_.residency.collect();
    return use(meter_);
  }

  std::size_t budget_bytes() const { return host_.residency.budget().total_bytes; }
  /// What staging and reservations leave of it.
  std::size_t tensor_bytes() {
    const Lock lock(mutex_);
    return host_.residency.budget().tensor_bytes();
  }
  bool on_step_thread() {
    const Lock lock(mutex_);
    return host_.director.on_step_thread();
  }

 private:
  template <class Acc>
  friend class DeviceCore;

  using Lock = std::unique_lock<std::mutex>;

  /// A Tier's `wait`. `done` may return false only while a transfer is running.
  struct Waiter {
    BasicCore& core;
    Lock& lock;

    template <class Done>
    void operator()(const std::string& what, Done done) const {
      for (;;) {
        const std::uint64_t seen = core.queue_.finished_jobs();
        core.host_.residency.collect();
        if (done()) return;
        core.stall(lock, what, [&] { core.queue_.wait_past(seen); });
      }
    }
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

  /// Look it up anew after each wait.
  Tensor& tensor_to_erase(TensorId id) {
    return Catalog::whole_tensor(host_.catalog.get(id, "erase"), "erase", "discard frees a range");
  }

  void erase(Tensor& tensor) {
    host_.remove(tensor);
    pool_.trim();
    // The next step would claim the room again.
    if (!host_.director.on_step_thread()) space_.trim();
  }

  void measure_link() {
    host_.residency.collect();
    const auto [read_seconds, write_seconds] = queue_.busy_seconds();
    // A drive's queue hides latency. Plans that expected it would spend memory on fusing fetches.
    constexpr double latency_share = 1.0 / 32;
    meter_.reads.update(read_seconds, latency_share);
    meter_.writes.update(write_seconds, latency_share);
  }

  /// Calls `block` without the lock, and counts the time.
  template <class Block>
  void stall(Lock& lock, const std::string& what, Block block) {
    if (host_.director.on_step_thread()) host_.director.recorder().pause();
    const Clock::time_point from = Clock::now();
    lock.unlock();
    try {
      block();
    } catch (...) {
      lock.lock();
      throw;
    }
    lock.lock();
    const Clock::time_point to = Clock::now();
    meter_.totals.stall_seconds += seconds_between(from, to);
    if (meter_.drawing()) meter_.draw(SpanKind::stall, what, from, to);
    if (host_.director.on_step_thread()) host_.director.recorder().resume();
  }

  std::mutex mutex_;
  TransferQueue& queue_;
  SwapSpace space_;
  Meter meter_;
  HostPool pool_{0};
  Mover mover_{queue_, space_, meter_};
  HostTier host_;
  std::map<std::pair<dev_t, ino_t>, std::weak_ptr<File>> files_;
};
using Core = BasicCore<>;

}  // namespace spillway::detail
