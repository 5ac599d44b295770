#pragma once

// liburing.h defines BLOCK_SIZE, a name that kernels use.
#pragma push_macro("BLOCK_SIZE")
#undef BLOCK_SIZE
#include <liburing.h>
#undef BLOCK_SIZE
#pragma pop_macro("BLOCK_SIZE")

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <array>
#include <memory>
#include <vector>

#include <spillway/core/error.hpp>
#include <spillway/io/detail/blocking_io.hpp>
#include <spillway/io/detail/descriptor.hpp>

namespace spillway {

/// Linux's io_uring. Buffers are not registered: that gains nothing on huge pages, and fails past
/// the locked-memory limit.
class IoUring {
 public:
  /// Throws `io` where the kernel or a container's seccomp profile refuses io_uring.
  IoUring() : ring_(std::make_unique<Ring>()) {
    unsent_.reserve(max_io_requests);
    const detail::StandardStreamGuard guard;
    ring_->wake = detail::new_descriptor([] { return ::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); });
    if (!ring_->wake) throw detail::os_failure(errno, "eventfd");
    const int set_up = io_uring_queue_init(max_io_requests, &ring_->uring, 0);
    if (set_up < 0) throw detail::os_failure(-set_up, "io_uring_setup");
    ring_->open = true;
    // A filter can allow the setup and refuse its use.
    io_uring_prep_nop(io_uring_get_sqe(&ring_->uring));
    const int entered = io_uring_submit(&ring_->uring);
    if (entered < 0) throw detail::os_failure(-entered, "io_uring_enter");
    io_uring_cqe* cqe = nullptr;
    while (io_uring_wait_cqe(&ring_->uring, &cqe) == -EINTR) {
    }
    io_uring_cqe_seen(&ring_->uring, cqe);
  }

  void submit(std::span<const IoRequest> requests) {
    for (const IoRequest& request : requests) {
      unsent_.push_back(request.tag);
      if (broken_ != 0) continue;
      ring_->requests[request.tag] = request;
      io_uring_sqe* sqe = io_uring_get_sqe(&ring_->uring);
      const auto count = static_cast<unsigned>(request.memory.size());
      if (request.direction == Direction::read) {
        io_uring_prep_readv(sqe, request.fd, request.memory.data(), count, request.offset);
      } else {
        io_uring_prep_writev(sqe, request.fd, request.memory.data(), count, request.offset);
      }
      sqe->user_data = request.tag;
    }
    send();
  }

  std::size_t reap(std::span<IoCompletion> out) {
    send();
    if (const std::size_t count = collect(out); count != 0) return count;
    std::array<pollfd, 2> watched{
        {{ring_->wake.get(), POLLIN, 0}, {ring_->uring.ring_fd, POLLIN, 0}}};
    ::poll(watched.data(), watched.size(), unsent_.empty() ? -1 : 1);
    eventfd_t wakes = 0;
    if (watched[0].revents != 0) ::eventfd_read(ring_->wake.get(), &wakes);
    return collect(out);
  }

  void wake() { ::eventfd_write(ring_->wake.get(), 1); }

  IoBackendInfo info() const { return {.name = "io_uring"}; }

 private:
  struct Ring {
    io_uring uring{};
    bool open = false;
    detail::Descriptor wake;
    std::array<IoRequest, max_io_requests> requests{};  ///< By tag.
    int in_flight = 0;

    ~Ring() {
      for (io_uring_cqe* cqe = nullptr; in_flight > 0;) {
        const int result = io_uring_wait_cqe(&uring, &cqe);
        if (result == -EINTR) continue;
        if (result != 0) break;
        io_uring_cqe_seen(&uring, cqe);
        --in_flight;
      }
      if (open) io_uring_queue_exit(&uring);
    }
  };

  /// Hands the kernel as many prepared requests as it will take now.
  void send() {
    if (unsent_.empty() || broken_ != 0) return;
    const int result = io_uring_submit(&ring_->uring);
    if (result > 0) ring_->in_flight += result;
    if (result < 0 && result != -EINTR && result != -EAGAIN && result != -EBUSY) broken_ = result;
    unsent_.erase(unsent_.begin(), unsent_.end() - io_uring_sq_ready(&ring_->uring));
  }

  std::size_t collect(std::span<IoCompletion> out) {
    std::size_t count = 0;
    io_uring_cqe* cqe = nullptr;
    while (count < out.size() && io_uring_cq_ready(&ring_->uring) != 0 &&
           io_uring_peek_cqe(&ring_->uring, &cqe) == 0) {
      const IoCompletion completion{static_cast<std::uint32_t>(cqe->user_data), cqe->res};
      io_uring_cqe_seen(&ring_->uring, cqe);
      --ring_->in_flight;
      // The kernel cancels what needs a worker thread when the process may start no more.
      const bool canceled = completion.result == -ECANCELED;
      out[count++] = canceled ? detail::perform(ring_->requests[completion.tag]) : completion;
    }
    for (; broken_ != 0 && count < out.size() && !unsent_.empty(); unsent_.pop_back()) {
      out[count++] = {unsent_.back(), broken_};
    }
    return count;
  }

  std::unique_ptr<Ring> ring_;
  std::vector<std::uint32_t> unsent_;
  int broken_ = 0;  ///< The negated errno that ended the ring's use. It is never entered again.
};

static_assert(IoBackend<IoUring>);

}  // namespace spillway
