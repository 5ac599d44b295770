#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <list>
#include <mutex>

#include <spillway/core/timer.hpp>
#include <spillway/io/detail/request.hpp>
#include <spillway/io/detail/thread.hpp>

namespace spillway::detail {

/// Where callers and the I/O thread meet. It decides what goes to the drive next: demand, then
/// staged writes, then the background, each in order and merged with its neighbours in the file.
class TransferQueue {
 public:
  /// `wake` rouses the I/O thread. `staged_part_bytes` is the least that a staging buffer holds.
  TransferQueue(const IoOptions& options, std::size_t alignment, std::size_t staged_part_bytes,
                std::function<void()> wake)
      : options_(options), wake_(std::move(wake)) {
    if (options.request_bytes == 0 || options.request_bytes > 1_GiB) {
      fail(Errc::invalid_argument, "IoOptions: request_bytes (", options.request_bytes,
           ") must lie between 1 and 1 GiB");
    }
    const std::size_t request_bytes = std::min(options.request_bytes, options.in_flight_bytes);
    limits_ = {alignment, std::max(alignment, round_down(request_bytes, alignment)),
               staged_part_bytes};
  }

  const PartLimits& limits() const { return limits_; }
  DirectIo policy() const { return options_.direct; }

  // Callers ---------------------------------------------------------------------------------

  std::shared_ptr<File> open(const std::filesystem::path& path, File::Mode mode) {
    auto file = std::make_shared<File>(path, mode, options_.direct);
    if (!file->direct()) note_buffered(*file);
    if (file->is_swap() && lies_in_memory(file->fd())) {
      if (!options_.allow_swap_in_memory) {
        fail(Errc::invalid_argument, "the swap folder '", path,
             "' is itself in memory (tmpfs or a RAM disk), so swapping there frees none; use a "
             "folder on a drive, or set io.allow_swap_in_memory if this is meant");
      }
      const std::lock_guard lock(mutex_);
      stats_.swap_in_memory = true;
      note(concat(file->name(), " is itself in memory (tmpfs), so swapping there frees none"));
    }
    return file;
  }

  /// Makes `drain` wait for a job that is submitted later.
  void admit(Job& job) {
    const std::lock_guard lock(mutex_);
    count_in(job);
  }

  /// Does not throw, so a job's `finish` may call it.
  void submit(const JobPtr& job, Urgency urgency) {
    Lock lock = lock_briefly(mutex_);
    count_in(*job);
    auto& runs = urgency == Urgency::demand ? demand_ : background_;
    if (!with_memory([&] { runs.push_back({job, 0, job->parts.size()}); })) refuse(job);
    rouse(lock);
  }

  /// Submits a write after `copy(part)` has filled its staging on this thread, blocking while that
  /// is full. Small writes are held to share a request, until their buffer is full or someone
  /// waits. Like `submit`, it does not throw.
  template <class Copy>
  void submit_staged(const JobPtr& job, Copy copy) {
    if (job->parts.empty()) return submit(job, Urgency::background);
    job->staged = true;
    const std::size_t count = job->parts.size();
    JobPtr spent;
    Lock lock = lock_briefly(mutex_);
    with_memory([this] { spent_.reserve(max_spent_jobs); });
    count_in(*job);
    spent = take_spent();
    for (std::size_t i = 0; i < count; ++i) {
      Part& part = job->parts[i];
      if (!find_staging(part, lock)) {  // The I/O thread fails what has no memory.
        if (!hold({job, i, count})) return refuse_from(job, part, lock);
        return send_held(lock);
      }
      lock.unlock();
      copy(part);
      lock = lock_briefly(mutex_);
      if (!hold({job, i, i + 1})) return refuse_from(job, part, lock);
      const bool ends_large_write = i + 1 == count && count > 1;
      if (ends_large_write || staging_.filling() != part.staging ||
          !part.staging->fits(part.window.bytes) || starved_ || waiters_ != 0) {
        send_held(lock);
      }
    }
  }

  /// Moves what is left of a background job ahead of the others.
  void hasten(const Job& job) {
    std::unique_lock lock(mutex_);
    const auto among = [&](const Run& run) { return run.job.get() == &job; };
    const auto first = std::find_if(background_.begin(), background_.end(), among);
    const auto last = std::find_if_not(first, background_.end(), among);
    if (first == last) return;
    auto moved = first;
    with_memory([&] {
      for (; moved != last; ++moved) demand_.push_back(std::move(*moved));
    });
    background_.erase(first, moved);
    rouse(lock);
  }

  void send_held() {
    std::unique_lock lock(mutex_);
    send_held(lock);
  }

  void wait(const Job& job) {
    if (job.done) return;
    std::unique_lock lock(mutex_);
    wait_until(lock, [&] { return job.done.load(); });
  }

  /// Rises when a job has finished, and at each `notify`.
  std::uint64_t events() const { return finished_jobs_ + notices_; }
  void wait_past(std::uint64_t seen_events) {
    std::unique_lock lock(mutex_);
    wait_until(lock, [&] { return events() != seen_events; });
  }
  /// Wakes those in `wait_past`, for something that has ended without a job.
  void notify() {
    ++notices_;
    const Lock lock = lock_briefly(mutex_);
    if (waiters_ != 0) progress_.notify_all();
  }

  /// Waits for every job admitted so far, but not for what other threads add meanwhile.
  /// Destructors call it, so it does not throw: with no memory, it waits for those too.
  void drain() {
    std::unique_lock lock(mutex_);
    if (!with_memory(
            [this] { drains_.push_front({last_serial_, last_serial_ - finished_jobs_}); })) {
      return wait_until(lock, [this] { return finished_jobs_ == last_serial_; });
    }
    const auto drain = drains_.begin();
    wait_until(lock, [&] { return drain->jobs_left == 0; });
    drains_.erase(drain);
  }

  void add_staging(std::span<std::byte> memory, std::size_t buffer_bytes, bool supplied) {
    std::unique_lock lock(mutex_);
    staging_.add(memory, std::max(buffer_bytes, limits_.staged_bytes), limits_.alignment, supplied);
    progress_.notify_all();
    rouse(lock);
  }
  void remove_supplied_staging() {
    std::unique_lock lock(mutex_);
    wait_until(lock, [&] { return staging_.remove_supplied(); });
    progress_.notify_all();
    rouse(lock);
  }
  std::size_t staging_bytes() const {
    const std::lock_guard lock(mutex_);
    return staging_.total_bytes();
  }

  IoStats stats() const {
    const std::lock_guard lock(mutex_);
    return stats_;
  }
  /// How long reads have been in flight, and writes.
  std::pair<double, double> busy_seconds() const {
    const std::lock_guard lock(mutex_);
    return {stats_.read_seconds, stats_.write_seconds};
  }
  /// How long callers have waited for jobs, and for staging.
  std::pair<double, double> waited_seconds() const {
    const std::lock_guard lock(mutex_);
    return {wait_seconds_, staging_wait_seconds_};
  }

  // The I/O thread --------------------------------------------------------------------------

  void set_backend(const IoBackendInfo& info) {
    stats_.backend = info.name;
    if (!info.fallback.empty()) note(info.fallback);
  }

  void note_buffered(const File& file) {
    const std::lock_guard lock(mutex_);
    stats_.buffered = true;
    if (options_.direct == DirectIo::never) return;
    with_memory(
        [&] { note(concat("direct I/O is refused on ", file.name(), "; using the page cache")); });
  }

  /// Fills `request` with the next work. If there is none, new work will call `wake`.
  bool take(Request& request) {
    const Lock lock = lock_briefly(mutex_);
    while (refused_) {
      const JobPtr job = std::exchange(refused_, std::move(refused_->next_refused));
      job->set_error(out_of_memory());
      // Its parts that hold staging were queued, and then the last of them ends it.
      for (const Part& part : job->parts) job->parts_left -= part.staging == nullptr ? 1 : 0;
      if (job->parts_left != 0) continue;
      request.add(job, nullptr);
      return true;
    }
    const bool was_starved = std::exchange(starved_, false);
    listening_ = !take_from(demand_, request) && !take_from(staged_, request, held_runs_) &&
                 !take_from(background_, request) &&
                 !(starved_ && release_held() && take_from(staged_, request));
    if (was_starved && !starved_) progress_.notify_all();
    return !listening_;
  }

  /// Frees the staging of a request that has ended, marks `finished` as done, and adds to totals.
  void retire(const Request& request, std::span<JobPtr> finished, const IoStats& added) {
    const Lock lock = lock_briefly(mutex_);
    for (StagingBuffer* buffer : request.staging()) staging_.return_slice(*buffer);
    for (JobPtr& job : finished) {
      for (Drain& drain : drains_) drain.jobs_left -= job->serial <= drain.last_serial ? 1U : 0U;
      job->done = true;
      if (job->staged && spent_.size() < spent_.capacity()) spent_.push_back(std::move(job));
    }
    finished_jobs_ += finished.size();
    stats_.bytes_read += added.bytes_read;
    stats_.bytes_written += added.bytes_written;
    stats_.requests += added.requests;
    stats_.retries += added.retries;
    stats_.read_seconds += added.read_seconds;
    stats_.write_seconds += added.write_seconds;
    unannounced_ = unannounced_ || !finished.empty() || !request.staging().empty();
  }
  /// Wakes those who wait for what has been retired.
  void announce() {
    if (std::exchange(unannounced_, false)) progress_.notify_all();
  }

 private:
  struct Run {
    JobPtr job;
    std::size_t next_part;
    std::size_t end_part;
  };
  struct Drain {
    std::uint64_t last_serial;
    std::uint64_t jobs_left;
  };
  using Lock = std::unique_lock<std::mutex>;

  static constexpr std::size_t max_spent_jobs = 4096;

  void note(const std::string& fallback) {
    auto& notes = stats_.fallbacks;
    if (notes.size() < 64 && std::find(notes.begin(), notes.end(), fallback) == notes.end()) {
      notes.push_back(fallback);
    }
  }

  void count_in(Job& job) {
    if (job.serial == 0) job.serial = ++last_serial_;
    job.parts_left = job.parts.size();
  }

  void rouse(Lock& lock) {
    if (!std::exchange(listening_, false)) return;
    lock.unlock();
    wake_();
    lock.lock();
  }

  JobPtr take_spent() {
    if (spent_.empty()) return nullptr;
    JobPtr job = std::move(spent_.back());
    spent_.pop_back();
    prefetch_record(job->records.front(), Job::record_bytes);
    if (!spent_.empty()) prefetch_record(spent_.back().get(), sizeof(Job));
    if (spent_.size() > 8) prefetch_record(&spent_[spent_.size() - 8], sizeof(JobPtr));
    return job;
  }

  /// Leaves it to the I/O thread to fail a job that there is no memory to queue.
  void refuse(const JobPtr& job) { job->next_refused = std::exchange(refused_, job); }
  /// The same for a staged write, whose parts before `part` are queued.
  void refuse_from(const JobPtr& job, Part& part, Lock& lock) {
    if (part.staging != nullptr) staging_.return_slice(*std::exchange(part.staging, nullptr));
    refuse(job);
    release_held();
    progress_.notify_all();
    rouse(lock);
  }

  /// Returns false if there is no memory for it.
  bool hold(Run run) {
    return with_memory([&] {
      staged_.push_back(std::move(run));
      ++held_runs_;
    });
  }
  bool release_held() { return std::exchange(held_runs_, 0) != 0; }
  void send_held(Lock& lock) {
    if (release_held()) rouse(lock);
  }

  template <class Condition>
  void wait_until(Lock& lock, Condition condition) {
    wait_seconds_ += sleep_until(lock, condition);
  }

  /// Returns the seconds that it took. No write is held back while anyone sleeps.
  template <class Condition>
  double sleep_until(Lock& lock, Condition condition) {
    const Timer timer;
    ++waiters_;
    send_held(lock);
    progress_.wait(lock, condition);
    --waiters_;
    return timer.seconds();
  }

  /// Gives `part` a slice of the filling buffer. Fails only if there are no buffers at all.
  bool find_staging(Part& part, Lock& lock) {
    const auto has_room = [&] {
      if (staging_.filling() != nullptr && staging_.filling()->fits(part.window.bytes)) return true;
      staging_.set_filling(starved_ ? nullptr : staging_.take());
      return staging_.filling() != nullptr || staging_.empty();
    };
    if (staging_.filling() == nullptr || !staging_.filling()->fits(part.window.bytes)) {
      send_held(lock);
    }
    if (!has_room()) staging_wait_seconds_ += sleep_until(lock, has_room);
    if (staging_.empty()) return false;
    part.staging = staging_.filling();
    part.memory = part.staging->slice(part.window.bytes);
    return true;
  }

  /// Leaves the last `held` runs.
  bool take_from(std::deque<Run>& runs, Request& request, std::size_t held = 0) {
    while (runs.size() > held) {
      if (runs.size() > 8) prefetch_record(runs[8].job.get(), sizeof(Job));
      Run& run = runs.front();
      const bool first = request.members().empty();
      if (run.job->parts.empty()) {
        if (first) request.add(std::move(run.job), nullptr);
        if (first) runs.pop_front();
        break;
      }
      Part& part = run.job->parts[run.next_part];
      if (!first && (!request.continues_with(*run.job, part) ||
                     request.extent().bytes + part.window.bytes > limits_.direct_bytes)) {
        break;
      }
      if (part.memory == nullptr && (staging_.empty() || run.job->staged)) {
        if (!first) break;
        request.fail(no_staging_);
      } else if (part.memory == nullptr) {
        StagingBuffer* const bounce = staging_.with_room(part.window.bytes);
        starved_ = starved_ || (bounce == nullptr && first);
        if (bounce == nullptr) break;
        part.staging = bounce;
        part.memory = bounce->slice(part.window.bytes);
      }
      const bool last = ++run.next_part == run.end_part;
      request.add(last ? std::move(run.job) : JobPtr(run.job), &part);
      if (last) runs.pop_front();
      if (!request.needs_io()) break;
    }
    return !request.members().empty();
  }

  IoOptions options_;
  PartLimits limits_;
  std::function<void()> wake_;
  Error no_staging_{Errc::invalid_argument,
                    "there is no staging memory; set staging_bytes or call add_buffers"};

  mutable std::mutex mutex_;
  std::condition_variable progress_;
  std::deque<Run> demand_;
  /// Apart from the others, so that what holds staging never waits behind what needs it.
  std::deque<Run> staged_;
  std::deque<Run> background_;
  std::size_t held_runs_ = 0;  ///< At the end of `staged_`, not yet to be sent.
  JobPtr refused_;
  /// Staged jobs that are done. A writer lets go of one with each write, because memory that the
  /// same thread has just freed is far cheaper to allocate than what the I/O thread has.
  std::vector<JobPtr> spent_;
  StagingPool staging_;
  std::list<Drain> drains_;
  std::uint64_t last_serial_ = 0;
  std::atomic<std::uint64_t> finished_jobs_ = 0;
  std::atomic<std::uint64_t> notices_ = 0;
  std::size_t waiters_ = 0;
  bool listening_ = false;    ///< The I/O thread has room for more, and must be told of it.
  bool starved_ = false;      ///< The I/O thread needs a staging buffer, and gets the next one.
  bool unannounced_ = false;  ///< The I/O thread's own.
  IoStats stats_;
  double wait_seconds_ = 0;
  double staging_wait_seconds_ = 0;
};

}  // namespace spillway::detail
