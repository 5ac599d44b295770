#pragma once

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include <spillway/io/backend.hpp>
#include <spillway/io/detail/thread.hpp>

namespace spillway {

struct ThreadPoolOptions {
  std::size_t threads = 16;  ///< Requests that the drive sees at once.
};

/// Blocking system calls on a pool of threads. It works wherever files do.
class ThreadPoolIo {
 public:
  ThreadPoolIo() : ThreadPoolIo(ThreadPoolOptions{}) {}
  explicit ThreadPoolIo(ThreadPoolOptions options) : pool_(std::make_unique<Pool>()) {
    if (options.threads == 0 || options.threads > max_io_requests) {
      detail::fail(Errc::invalid_argument, "ThreadPoolIo takes 1 to ", max_io_requests,
                   " threads, not ", options.threads);
    }
    pool_->threads.reserve(options.threads);
    while (pool_->threads.size() < options.threads) {
      pool_->threads.push_back(detail::start_thread([pool = pool_.get()] { pool->work(); }));
    }
  }

  void submit(std::span<const IoRequest> requests) {
    {
      const std::lock_guard lock(pool_->mutex);
      pool_->requests.insert(pool_->requests.end(), requests.begin(), requests.end());
    }
    for (std::size_t i = 0; i < requests.size(); ++i) pool_->has_request.notify_one();
  }

  std::size_t reap(std::span<IoCompletion> out) {
    std::unique_lock lock(pool_->mutex);
    auto& completions = pool_->completions;
    pool_->has_news.wait(lock, [&] { return pool_->woken || !completions.empty(); });
    pool_->woken = false;
    const std::size_t count = std::min(out.size(), completions.size());
    for (IoCompletion& completion : out.first(count)) {
      completion = completions.front();
      completions.pop_front();
    }
    return count;
  }

  void wake() {
    {
      const std::lock_guard lock(pool_->mutex);
      pool_->woken = true;
    }
    pool_->has_news.notify_one();
  }

  IoBackendInfo info() const { return {.name = "threads"}; }

 private:
  struct Pool {
    std::mutex mutex;
    std::condition_variable has_request;
    std::condition_variable has_news;
    std::deque<IoRequest> requests;
    std::deque<IoCompletion> completions;
    bool woken = false;
    bool stopping = false;
    std::vector<std::thread> threads;

    ~Pool() {
      {
        const std::lock_guard lock(mutex);
        stopping = true;
      }
      has_request.notify_all();
      for (std::thread& thread : threads) thread.join();
    }

    void work() {
      for (;;) {
        std::unique_lock lock(mutex);
        has_request.wait(lock, [&] { return stopping || !requests.empty(); });
        if (requests.empty()) return;
        const IoRequest request = requests.front();
        requests.pop_front();
        lock.unlock();
        const auto call = request.direction == Direction::read ? ::preadv : ::pwritev;
        const ssize_t moved =
            call(request.fd, request.memory.data(), static_cast<int>(request.memory.size()),
                 static_cast<off_t>(request.offset));
        const IoCompletion completion{request.tag, moved < 0 ? -errno : moved};
        lock.lock();
        completions.push_back(completion);
        lock.unlock();
        has_news.notify_one();
      }
    }
  };

  std::unique_ptr<Pool> pool_;
};

static_assert(IoBackend<ThreadPoolIo>);

}  // namespace spillway
