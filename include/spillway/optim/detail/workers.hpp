#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <mutex>
#include <thread>
#include <vector>

#include <spillway/core/timer.hpp>
#include <spillway/io/detail/thread.hpp>

namespace spillway::detail {

/// Threads that share the pieces of one job at a time with their caller.
class Workers {
 public:
  /// `threads` counts the caller's.
  explicit Workers(std::size_t threads) {
    try {
      threads_.reserve(threads);
      while (threads_.size() + 1 < threads) {
        threads_.push_back(start_thread([this] { serve(); }));
        ::pthread_setname_np(threads_.back().native_handle(), "spillway-optim");
      }
    } catch (...) {
      stop();
      throw;
    }
  }
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;
  ~Workers() { stop(); }

  /// Calls `work(first, end)`, which must not throw, on pieces that cover 0 up to `count`.
  template <class Work>
  void run(std::size_t count, std::size_t piece, const Work& work) {
    if (threads_.empty() || count <= piece) return work(0, count);
    {
      const std::lock_guard lock(mutex_);
      job_ = {[](const void* erased, std::size_t first, std::size_t end) {
                (*static_cast<const Work*>(erased))(first, end);
              },
              &work, count, piece};
      next_ = 0;
      open_ = true;
      ++generation_;
    }
    posted_.notify_all();
    take_pieces();
    {
      const std::lock_guard lock(mutex_);
      open_ = false;
    }
    while (helping_ != 0) std::this_thread::yield();  // For one piece at most.
  }

 private:
  struct Job {
    void (*call)(const void* work, std::size_t first, std::size_t end) = nullptr;
    const void* work = nullptr;
    std::size_t count = 0;
    std::size_t piece = 0;
  };

  /// Tiles in memory follow each other faster than a sleeping thread wakes.
  static constexpr double spin_seconds = 100e-6;

  void take_pieces() {
    for (std::size_t first = 0; (first = next_.fetch_add(job_.piece)) < job_.count;) {
      job_.call(job_.work, first, std::min(job_.count, first + job_.piece));
    }
  }

  void serve() {
    for (std::size_t seen = 0;;) {
      for (const Timer idle; generation_ == seen && idle.seconds() < spin_seconds;) {
        std::this_thread::yield();
      }
      std::unique_lock lock(mutex_);
      posted_.wait(lock, [&] { return stopping_ || generation_ != seen; });
      if (stopping_) return;
      seen = generation_;
      if (!open_) continue;
      ++helping_;
      lock.unlock();
      take_pieces();
      --helping_;
    }
  }

  void stop() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    posted_.notify_all();
    for (std::thread& thread : threads_) thread.join();
  }

  std::mutex mutex_;
  std::condition_variable posted_;
  Job job_;
  bool open_ = false;  ///< Threads may still join the job.
  bool stopping_ = false;
  std::atomic<std::size_t> generation_ = 0;
  std::atomic<std::size_t> next_ = 0;
  std::atomic<std::size_t> helping_ = 0;
  std::vector<std::thread> threads_;
};

}  // namespace spillway::detail
