#pragma once

#include <array>
#include <atomic>
#include <thread>
#include <vector>

#include <spillway/io/backend.hpp>
#include <spillway/io/detail/page_cache.hpp>
#include <spillway/io/detail/thread.hpp>
#include <spillway/io/detail/transfer_queue.hpp>

namespace spillway::detail {

/// The I/O thread's work, apart from the backend: requests from the queue to their ends.
class RequestTable {
 public:
  RequestTable(TransferQueue& queue, std::size_t in_flight_bytes)
      : queue_(queue), limit_bytes_(std::max(in_flight_bytes, queue.limits().direct_bytes)) {
    for (std::uint32_t tag = 0; tag < max_io_requests; ++tag) free_.push_back(tag);
    // The I/O thread allocates none of these.
    again_.reserve(max_io_requests);
    ended_.reserve(max_io_requests);
    calls_.reserve(max_io_requests);
    finished_.reserve(Request::max_members);
    out_of_memory();
  }

  /// The calls to submit now: those to repeat, and new ones while there is room in flight.
  std::span<const IoRequest> next_calls() {
    calls_.clear();
    for (const std::uint32_t tag : again_) calls_.push_back(requests_[tag].next_call(tag));
    again_.clear();
    while (!free_.empty() &&
           read_bytes_ + write_bytes_ + queue_.limits().direct_bytes <= limit_bytes_ &&
           queue_.take(requests_[free_.back()])) {
      start(free_.back());
      free_.pop_back();
    }
    return calls_;
  }

  void take_results(std::span<const IoCompletion> completions) {
    tick();
    bool pause = false;
    for (const auto& [tag, result] : completions) {
      Request& request = requests_[tag];
      const bool was_direct = request.file().direct();
      const auto outcome = request.take_result(result, queue_.limits().alignment);
      if (was_direct && !request.file().direct()) queue_.note_buffered(request.file());
      if (outcome == Request::Outcome::finished) {
        in_flight(request) -= request.extent().bytes;
        ended_.push_back(tag);
      } else {
        ++totals_.retries;
        again_.push_back(tag);
        pause = pause || outcome == Request::Outcome::again_later;
      }
    }
    if (pause) std::this_thread::sleep_for(std::chrono::microseconds(500));
  }

  /// Checks and hands over one request that has ended. Returns false if there is none.
  bool deliver_one() {
    if (ended_.empty()) return false;
    Request& request = requests_[ended_.front()];
    if (request.moved_bytes() != 0) {
      const bool read = request.direction() == Direction::read;
      (read ? totals_.bytes_read : totals_.bytes_written) += request.moved_bytes();
      if (!request.file().direct()) {
        cache_.add(request.file().shared_from_this(), request.direction(), request.extent());
      }
    }
    const std::span<Request::Member> members = request.members();
    for (std::size_t i = 0; i < members.size(); ++i) {
      fetch_ahead(members.subspan(i));
      auto& [job, part] = members[i];
      if (part != nullptr) deliver(*job, *part, request.failure_of(*part));
      if (part != nullptr && --job->parts_left != 0) continue;
      finish(*job);
      finished_.push_back(std::move(job));
    }
    queue_.retire(request, finished_, std::exchange(totals_, {}));
    finished_.clear();
    request.clear();
    free_.push_back(ended_.front());
    ended_.erase(ended_.begin());
    // Staged writes end quickly, and a writer that woke among them would fight for their locks.
    if (ended_.empty() || !requests_[ended_.front()].members().front().job->staged)
      queue_.announce();
    return true;
  }

 private:
  std::uint64_t& in_flight(const Request& request) {
    return request.direction() == Direction::read ? read_bytes_ : write_bytes_;
  }

  /// Charges the time since the last call to what has been in flight.
  void tick() {
    const Clock::time_point before = std::exchange(now_, Clock::now());
    if (read_bytes_ + write_bytes_ == 0) return;
    const double seconds_per_byte = std::chrono::duration<double>(now_ - before).count() /
                                    static_cast<double>(read_bytes_ + write_bytes_);
    totals_.read_seconds += seconds_per_byte * static_cast<double>(read_bytes_);
    totals_.write_seconds += seconds_per_byte * static_cast<double>(write_bytes_);
  }

  void start(std::uint32_t tag) {
    Request& request = requests_[tag];
    tick();
    for (const auto& [job, part] : request.members()) {
      if (job->started_at == Clock::time_point{}) job->started_at = now_;
      if (request.needs_io() && job->direction == Direction::write && !job->staged &&
          part->staging != nullptr) {
        part->copy_to_staging();
      }
    }
    if (!request.needs_io()) return ended_.push_back(tag);
    in_flight(request) += request.extent().bytes;
    ++totals_.requests;
    calls_.push_back(request.next_call(tag));
  }

  /// With small tensors, waiting for each one's records in turn would cost as much as its copy.
  static void fetch_ahead(std::span<const Request::Member> rest) {
    if (rest.size() > 8) prefetch_record(rest[8].job.get(), sizeof(Job));
    if (rest.size() <= 4) return;
    for (const void* record : rest[4].job->records) prefetch_record(record, Job::record_bytes);
  }

  static void deliver(Job& job, const Part& part, const Error* failure) {
    if (failure != nullptr) job.set_error(*failure);
    if (job.error || job.staged) return;
    if (job.inspect) job.attempt([&] { job.inspect(part); });
    if (!job.error && job.direction == Direction::read && part.staging != nullptr) {
      std::memcpy(part.data.data(), part.memory + part.skip, part.data.size());
    }
  }

  void finish(Job& job) const {
    job.finished_at = now_;
    if (job.finish) job.attempt([&] { job.finish(job); });
    job.parts = {};
    job.inspect = nullptr;
    job.finish = nullptr;
    job.owner.reset();
  }

  TransferQueue& queue_;
  std::size_t limit_bytes_;
  std::array<Request, max_io_requests> requests_;
  std::vector<std::uint32_t> free_;
  std::vector<std::uint32_t> again_;
  std::vector<std::uint32_t> ended_;
  std::vector<IoRequest> calls_;
  std::vector<JobPtr> finished_;
  std::uint64_t read_bytes_ = 0;  ///< In flight, as is the next.
  std::uint64_t write_bytes_ = 0;
  Clock::time_point now_{};
  IoStats totals_;  ///< Since the last `retire`.
  PageCacheTrail cache_;
};

/// A backend with the thread that drives it, so that transfers go on while callers compute.
template <IoBackend Backend>
class TransferEngine {
 public:
  TransferEngine(Backend backend, const IoOptions& options, std::size_t alignment,
                 std::size_t staged_part_bytes)
      : backend_(std::move(backend)),
        queue_(options, alignment, staged_part_bytes, [this] { backend_.wake(); }),
        table_(queue_, options.in_flight_bytes) {
    queue_.set_backend(backend_.info());
    thread_ = start_thread([this] { run(); });
  }
  TransferEngine(const TransferEngine&) = delete;
  TransferEngine& operator=(const TransferEngine&) = delete;

  /// Finishes every job first.
  ~TransferEngine() {  // NOLINT(bugprone-exception-escape): `wake` does not throw.
    queue_.drain();
    stopping_ = true;
    backend_.wake();
    thread_.join();
  }

  TransferQueue& queue() { return queue_; }

 private:
  void run() {
    std::array<IoCompletion, max_io_requests> completions;
    while (!stopping_) {
      // The drive gets its next work before the last is checked.
      if (const auto calls = table_.next_calls(); !calls.empty()) backend_.submit(calls);
      if (table_.deliver_one()) continue;
      table_.take_results(std::span(completions).first(backend_.reap(completions)));
    }
  }

  Backend backend_;
  TransferQueue queue_;
  RequestTable table_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace spillway::detail
