// The suite that every IoBackend passes, for you to run on your own.
#pragma once

#include <algorithm>
#include <array>
#include <condition_variable>
#include <filesystem>
#include <mutex>
#include <vector>

#include <spillway/io/backend.hpp>
#include <spillway/io/detail/file.hpp>
#include <spillway/io/detail/thread.hpp>

namespace spillway {
namespace detail {

template <IoBackend Backend>
class BackendCheck {
 public:
  BackendCheck(Backend backend, const std::filesystem::path& dir, double timeout_seconds)
      : file_(dir, File::Mode::swap, DirectIo::never),
        backend_(std::move(backend)),
        watchdog_(start_thread([this, timeout_seconds] {
          std::unique_lock lock(mutex_);
          auto pause = std::chrono::duration<double>(timeout_seconds);
          while (!ending_.wait_for(lock, pause, [this] { return ended_; })) {
            timed_out_ = true;
            pause = std::chrono::milliseconds(10);
            backend_.wake();
          }
        })) {}
  ~BackendCheck() {
    {
      const std::lock_guard lock(mutex_);
      ended_ = true;
    }
    ending_.notify_one();
    watchdog_.join();
  }

  void run() {
    expect(!backend_.info().name.empty(), "info() gives no name");
    for (const bool for_swap : {true, false}) move_data(for_swap);

    pieces_[0] = {read_.data(), request_bytes};
    const auto results = results_of({{Direction::read, -1, 0, {&pieces_[0], 1}, 0},
                                     {Direction::read, file_.fd(), 1_GiB, {&pieces_[0], 1}, 1}});
    expect(results[0] == -EBADF, "a bad descriptor does not complete with -EBADF");
    expect(results[1] == 0, "a read past the end does not complete with 0");

    std::array<IoCompletion, 1> out;
    backend_.wake();
    expect(backend_.reap(out) == 0, "reap gives a completion when nothing is in flight");
    std::thread waker = start_thread([this] { backend_.wake(); });
    const std::size_t count = backend_.reap(out);
    waker.join();
    expect(count == 0, "reap gives a completion when nothing is in flight");
    expect(!timed_out_, "wake does not end a reap");
  }

 private:
  static constexpr std::size_t piece_bytes = 4096;
  static constexpr std::size_t request_bytes = 2 * piece_bytes;

  void expect(bool holds, const char* fault) {
    if (holds) return;
    fail(Errc::io, "the backend '", backend_.info().name, "' breaks its contract: ", fault);
  }

  /// The most requests at once, each from two pieces of memory.
  void move_data(bool for_swap) {
    std::vector<std::byte> original(read_.size());
    for (std::size_t i = 0; i < original.size(); ++i) {
      original[i] = static_cast<std::byte>(i % 251 + (for_swap ? 1 : 2));
    }
    std::copy(original.begin(), original.end(), written_.begin());
    move_all(Direction::write, written_.data(), for_swap);
    expect(written_ == original, "a write changes its source");
    move_all(Direction::read, read_.data(), for_swap);
    expect(read_ == original, "a read gives other bytes than were written");
    if (for_swap) return;
    file_.read(0, read_);
    expect(std::equal(&original[0], &original[piece_bytes], &read_[piece_bytes]),
           "it changes the bytes of a request that is not for swap");
  }

  /// Resumes what moved only a part.
  void move_all(Direction direction, std::byte* memory, bool for_swap) {
    std::array<std::size_t, max_io_requests> moved{};
    for (;;) {
      std::vector<IoRequest> requests;
      for (std::uint32_t tag = 0; tag < max_io_requests; ++tag) {
        const std::size_t done = moved[tag];
        if (done == request_bytes) continue;
        std::byte* const own = memory + tag * request_bytes;
        iovec* const pieces = &pieces_[2 * std::size_t{tag}];
        const std::size_t first = done / piece_bytes;
        const std::size_t skip = done % piece_bytes;
        pieces[0] = {own + piece_bytes, piece_bytes};
        pieces[1] = {own, piece_bytes};
        pieces[first] = {static_cast<std::byte*>(pieces[first].iov_base) + skip,
                         piece_bytes - skip};
        requests.push_back({direction,
                            file_.fd(),
                            tag * request_bytes + done,
                            {pieces + first, 2 - first},
                            tag,
                            for_swap});
      }
      if (requests.empty()) return;
      const auto results = results_of(requests);
      for (const IoRequest& request : requests) {
        const std::int64_t result = results[request.tag];
        if (result == -EINTR || result == -EAGAIN) continue;
        expect(result >= 0, "a sound request fails");
        moved[request.tag] += static_cast<std::size_t>(result);
        expect(moved[request.tag] <= request_bytes, "it reports more bytes than were asked for");
      }
      expect(!timed_out_, "its requests keep moving nothing");
    }
  }

  std::array<std::int64_t, max_io_requests> results_of(const std::vector<IoRequest>& requests) {
    std::array<bool, max_io_requests> awaited{};
    std::array<std::int64_t, max_io_requests> results{};
    for (const IoRequest& request : requests) awaited[request.tag] = true;
    backend_.submit(requests);
    for (std::size_t left = requests.size(); left != 0;) {
      expect(!timed_out_, "a request never completes");
      std::array<IoCompletion, 7> out;
      const std::size_t count = backend_.reap(out);
      expect(count <= out.size(), "reap counts more completions than fit");
      for (const auto& [tag, result] : std::span(out).first(count)) {
        expect(tag < max_io_requests && std::exchange(awaited[tag], false),
               "it completes a tag that is not in flight");
        results[tag] = result;
        --left;
      }
    }
    return results;
  }

  // The backend goes before what its requests point to.
  File file_;
  std::vector<std::byte> written_ = std::vector<std::byte>(max_io_requests * request_bytes);
  std::vector<std::byte> read_ = written_;
  std::array<iovec, 2 * max_io_requests> pieces_{};
  Backend backend_;
  std::mutex mutex_;
  std::condition_variable ending_;
  bool ended_ = false;
  std::atomic<bool> timed_out_ = false;
  std::thread watchdog_;
};

}  // namespace detail

/// Tries a new backend on a scratch file in `dir`. Throws `io`, naming the rule that it breaks.
template <IoBackend Backend>
void check_backend(Backend backend, const std::filesystem::path& dir, double timeout_seconds = 60) {
  detail::BackendCheck<Backend>(std::move(backend), dir, timeout_seconds).run();
}

}  // namespace spillway
