#pragma once

#include <array>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <vector>

#include <spillway/io/detail/blocking_io.hpp>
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
      for (const IoRequest& request : requests) pool_->requests.push(request);
    }
    for (std::size_t i = 0; i < requests.size(); ++i) pool_->has_request.notify_one();
  }

  std::size_t reap(std::span<IoCompletion> out) {
    std::unique_lock lock(pool_->mutex);
    auto& completions = pool_->completions;
    pool_->has_news.wait(lock, [&] { return pool_->woken || !completions.empty(); });
    pool_->woken = false;
    std::size_t count = 0;
    while (count < out.size() && !completions.empty()) out[count++] = completions.pop();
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
  template <class T>
  struct Fifo {
    std::array<T, max_io_requests> items{};
    std::size_t pushed = 0;
    std::size_t popped = 0;

    bool empty() const { return pushed == popped; }
    void push(const T& item) { items[pushed++ % items.size()] = item; }
    T pop() { return items[popped++ % items.size()]; }
  };

  struct Pool {
    std::mutex mutex;
    std::condition_variable has_request;
    std::condition_variable has_news;
    Fifo<IoRequest> requests;
    Fifo<IoCompletion> completions;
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
        const IoRequest request = requests.pop();
        lock.unlock();
        const IoCompletion completion = detail::perform(request);
        lock.lock();
        completions.push(completion);
        lock.unlock();
        has_news.notify_one();
      }
    }
  };

  std::unique_ptr<Pool> pool_;
};

static_assert(IoBackend<ThreadPoolIo>);

}  // namespace spillway
