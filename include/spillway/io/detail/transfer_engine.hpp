#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <optional>
#include <thread>

#include <spillway/io/detail/request_table.hpp>
#include <spillway/io/detail/thread.hpp>

namespace spillway::detail {

/// A backend with the thread that drives it, so that transfers go on while callers compute.
template <IoBackend Backend>
class TransferEngine {
 public:
  TransferEngine(Backend backend, const IoOptions& options, std::size_t alignment,
                 std::size_t staged_part_bytes)
      : backend_(std::move(backend)),
        queue_(options, alignment, staged_part_bytes, [this] { wake(); }),
        table_(queue_, options.in_flight_bytes) {
    const IoBackendInfo info = backend_->info();
    name_ = info.name;
    queue_.set_backend(info);
    thread_ = start_thread([this] { run(); });
  }
  TransferEngine(const TransferEngine&) = delete;
  TransferEngine& operator=(const TransferEngine&) = delete;

  /// Finishes every job first.
  ~TransferEngine() {  // NOLINT(bugprone-exception-escape): `wake` does not throw.
    queue_.drain();
    stopping_ = true;
    wake();
    thread_.join();
  }

  TransferQueue& queue() { return queue_; }

 private:
  void wake() {
    const std::lock_guard lock(backend_mutex_);
    if (backend_) return backend_->wake();
    woken_ = true;
    woken_up_.notify_one();
  }

  void run() {
    std::array<IoCompletion, max_io_requests> completions;
    while (!stopping_) {
      // The drive gets its next work before the last is checked.
      if (const auto calls = table_.next_calls(); !calls.empty()) {
        distrusting([&] { backend_->submit(calls); });
      }
      if (table_.deliver_some()) continue;
      if (!backend_) {
        std::unique_lock lock(backend_mutex_);
        woken_up_.wait(lock, [&] { return std::exchange(woken_, false); });
        continue;
      }
      distrusting([&] {
        const std::size_t count = backend_->reap(completions);
        if (count > completions.size()) fail(Errc::io, "it reaped ", count, " completions");
        table_.take_results(std::span(completions).first(count));
      });
    }
  }

  /// After a breach of the contract, only the backend's end shows that it has let go of all memory.
  template <class Use>
  void distrusting(Use use) {
    std::optional<Error> breach;
    const auto blame = [&](const char* why) {
      on_failure(
          [&] {
            fail(Errc::io, "the backend '", name_, "' broke its contract: ", why,
                 "; try it with check_backend");
          },
          [&](const Error& error) { breach = error; });
    };
    try {
      return use();
    } catch (const std::exception& error) {
      blame(error.what());
    } catch (...) {
      blame("it threw");
    }
    const std::lock_guard lock(backend_mutex_);
    backend_.reset();
    woken_ = true;
    table_.fail_for_good(*breach);
  }

  std::optional<Backend> backend_;
  std::string name_;
  std::mutex backend_mutex_;  ///< Keeps it from going during another thread's `wake`.
  std::condition_variable woken_up_;
  bool woken_ = false;
  TransferQueue queue_;
  RequestTable table_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace spillway::detail
