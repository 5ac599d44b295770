#pragma once

#include <array>
#include <optional>
#include <thread>
#include <vector>

#include <spillway/io/backend.hpp>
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
    for (const std::uint32_t tag : again_) call(tag);
    again_.clear();
    while (!free_.empty() &&
           read_bytes_ + write_bytes_ + queue_.limits().direct_bytes <= limit_bytes_ &&
           queue_.take(requests_[free_.front()])) {
      start(free_.front());
      // Tags rest as long as they can, so that a second completion is not taken for a later
      // request's.
      free_.erase(free_.begin());
    }
    return calls_;
  }

  void take_results(std::span<const IoCompletion> completions) {
    tick();
    bool pause = false;
    for (const auto& [tag, result] : completions) {
      if (tag >= max_io_requests || !std::exchange(with_backend_[tag], false)) {
        fail(Errc::io, "it completed tag ", tag, ", which is unknown or was completed already");
      }
      Request& request = requests_[tag];
      const bool was_direct = request.file().direct();
      const auto outcome = request.take_result(result, queue_.limits().alignment);
      if (was_direct && !request.file().direct()) queue_.note_buffered(request.file());
      if (outcome == Request::Outcome::finished) {
        end(tag);
      } else {
        ++totals_.retries;
        again_.push_back(tag);
        pause = pause || outcome == Request::Outcome::again_later;
      }
    }
    if (pause) std::this_thread::sleep_for(std::chrono::microseconds(500));
  }

  /// Fails what is in flight and whatever comes later. The backend must be gone.
  void fail_for_good(const Error& error) {
    broken_ = error;
    for (const std::uint32_t tag : again_) with_backend_[tag] = true;
    again_.clear();
    for (std::uint32_t tag = 0; tag < max_io_requests; ++tag) {
      if (!std::exchange(with_backend_[tag], false)) continue;
      requests_[tag].lose(error);
      end(tag);
    }
  }

  /// Checks and hands over a request that has ended, or several small ones, whose successors then
  /// share a system call. Returns false if there is none.
  bool deliver_some() {
    std::uint64_t bytes = 0;
    for (; !ended_.empty() && bytes < 256_KiB; deliver_one()) {
      bytes += std::max<std::uint64_t>(8_KiB, requests_[ended_.front()].extent().bytes);
    }
    return bytes != 0;
  }

 private:
  void deliver_one() {
    Request& request = requests_[ended_.front()];
    if (request.awaits_sync()) sync(request.file());
    if (request.moved_bytes() != 0) {
      const bool read = request.direction() == Direction::read;
      (read ? totals_.bytes_read : totals_.bytes_written) += request.moved_bytes();
      if (read && !request.file().direct()) request.file().uncache(request.extent());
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
  }

  std::uint64_t& in_flight(const Request& request) {
    return request.direction() == Direction::read ? read_bytes_ : write_bytes_;
  }

  void call(std::uint32_t tag) {
    with_backend_[tag] = true;
    calls_.push_back(requests_[tag].next_call(tag));
  }
  void end(std::uint32_t tag) {
    in_flight(requests_[tag]) -= requests_[tag].extent().bytes;
    ended_.push_back(tag);
  }

  /// A buffered write has succeeded only when the disk has taken it. The kernel reports a failure
  /// once, and not whose it was, so that fails every write to the file that is under way.
  void sync(File& file) {
    const auto writes_there = [&](Request& request) {
      return request.extent().bytes != 0 && request.direction() == Direction::write &&
             &request.file() == &file;
    };
    const Timer timer;
    on_failure([&] { file.sync(); },
               [&](const Error& error) {
                 for (Request& request : requests_) {
                   if (writes_there(request)) request.lose(error);
                 }
               });
    if (write_bytes_ + read_bytes_ == 0) totals_.write_seconds += timer.seconds();
    for (const std::uint32_t tag : ended_) {
      if (writes_there(requests_[tag])) requests_[tag].set_synced();
    }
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
    if (broken_) request.lose(*broken_);
    for (const auto& [job, part] : request.members()) {
      if (job->started_at == Clock::time_point{}) job->started_at = now_;
      if (request.needs_io() && job->direction == Direction::write && !job->staged &&
          part->staging != nullptr) {
        job->gathers ? job->inspect(*part) : part->copy_to_staging();
      }
    }
    if (!request.needs_io()) return ended_.push_back(tag);
    in_flight(request) += request.extent().bytes;
    ++totals_.requests;
    call(tag);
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
    if (job.inspect && !job.gathers) job.attempt([&] { job.inspect(part); });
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
  std::array<bool, max_io_requests> with_backend_{};
  std::optional<Error> broken_;
};

}  // namespace spillway::detail
