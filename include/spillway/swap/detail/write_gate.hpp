#pragma once

#include <atomic>
#include <deque>
#include <mutex>

#include <spillway/swap/detail/swap_space.hpp>

namespace spillway::detail {

/// Starts writes, and gives a borrowed one its room on disk only when the drive is nearly ready for
/// it. By then earlier overwrites have freed theirs, so a batch of them takes little more disk than
/// the data, and the caller does not wait for the file to grow. Thread-safe.
class WriteGate {
 public:
  WriteGate(TransferQueue& queue, SwapSpace& space, std::size_t window_bytes)
      : queue_(queue), space_(space), window_bytes_(window_bytes) {}

  /// Gives a copying write its room at once, or throws `no_space`. `end` must follow.
  void begin_copy(const Job& job, SwapSpace::Value& value) {
    for (bool drained = false;; drained = true) {
      try {
        space_.allocate(value);
        break;
      } catch (const Error& error) {
        if (drained) throw with_context(error, job.label());
      }
      queue_.drain();  // Overwrites under way free the room of their earlier values.
    }
    const auto lock = lock_briefly(mutex_);
    running_bytes_ += value.bytes();
  }

  /// Submits a borrowed write, now or later. Lack of room or of memory fails the job. `end` must
  /// follow.
  void begin_borrowed(JobPtr job, SwapSpace::ValuePtr value, std::span<const std::byte> source) {
    queue_.admit(*job);
    const auto lock = lock_briefly(mutex_);
    Write write{std::move(job), std::move(value), source};
    if (with_memory([&] { waiting_.push_back(std::move(write)); })) return start_waiting();
    write.job->abandon(out_of_memory());
    submit(write);
  }

  void end(std::size_t bytes) {
    const auto lock = lock_briefly(mutex_);
    running_bytes_ -= bytes;
    start_waiting();
  }

  /// A read may hold the last of an erased value, so a write that lacks room waits for it.
  void begin_read() { ++reads_; }
  void end_read() {
    --reads_;
    end(0);
  }

 private:
  struct Write {
    JobPtr job;
    SwapSpace::ValuePtr value;
    std::span<const std::byte> source;
  };

  void start_waiting() {
    for (; !waiting_.empty(); waiting_.pop_front()) {
      if (running_bytes_ >= window_bytes_) return queue_.send_held();
      const Write& write = waiting_.front();
      const bool reading = reads_ != 0;
      bool later = false;
      bool has_room = false;
      on_failure(
          [&] {
            space_.allocate(*write.value);
            has_room = true;
            space_.plan_write(*write.job, write.value, write.source);
          },
          [&](const Error& error) {
            later = !has_room && (running_bytes_ != 0 || reading);  // They may free room.
            if (!later) write.job->abandon(error);
          });
      if (later) return queue_.send_held();
      submit(write);
    }
  }

  void submit(const Write& write) {
    running_bytes_ += write.source.size();
    queue_.submit(write.job, Urgency::background);
  }

  TransferQueue& queue_;
  SwapSpace& space_;
  std::size_t window_bytes_;
  std::mutex mutex_;
  std::deque<Write> waiting_;
  std::size_t running_bytes_ = 0;
  std::atomic<std::size_t> reads_ = 0;
};

}  // namespace spillway::detail
