#pragma once

#include <memory>
#include <string>
#include <utility>

#include <spillway/io/thread_pool_io.hpp>
#ifdef SPILLWAY_WITH_LIBURING
#include <spillway/io/io_uring.hpp>
#endif

namespace spillway {

/// io_uring where it is built in and allowed, else threads. `info` says which, and why.
///
/// Only its constructors depend on SPILLWAY_WITH_LIBURING. It carries the calls of the backend that
/// was chosen, so code that is built without the macro can use and destroy it too.
class AutoIo {
 public:
  AutoIo() {
#ifdef SPILLWAY_WITH_LIBURING
    try {
      adopt(IoUring());
      return;
    } catch (const Error& error) {
      info_.fallback = detail::concat("io_uring is not available (", error.what(), ')');
    }
#else
    info_.fallback = "io_uring is not built in (SPILLWAY_WITH_LIBURING is not defined)";
#endif
    info_.fallback += "; using threads";
    adopt(ThreadPoolIo());
  }
  explicit AutoIo(ThreadPoolIo backend) { adopt(std::move(backend)); }
#ifdef SPILLWAY_WITH_LIBURING
  explicit AutoIo(IoUring backend) { adopt(std::move(backend)); }
#endif

  void submit(std::span<const IoRequest> requests) { submit_(backend_.get(), requests); }
  std::size_t reap(std::span<IoCompletion> out) { return reap_(backend_.get(), out); }
  void wake() { wake_(backend_.get()); }
  IoBackendInfo info() const { return info_; }

 private:
  template <IoBackend Backend>
  void adopt(Backend backend) {
    info_.name = backend.info().name;
    backend_ = {new Backend(std::move(backend)), [](void* b) { delete static_cast<Backend*>(b); }};
    submit_ = [](void* b, std::span<const IoRequest> all) {
      static_cast<Backend*>(b)->submit(all);
    };
    reap_ = [](void* b, std::span<IoCompletion> out) {
      return static_cast<Backend*>(b)->reap(out);
    };
    wake_ = [](void* b) { static_cast<Backend*>(b)->wake(); };
  }

  IoBackendInfo info_;
  std::unique_ptr<void, void (*)(void*)> backend_{nullptr, nullptr};
  void (*submit_)(void*, std::span<const IoRequest>) = nullptr;
  std::size_t (*reap_)(void*, std::span<IoCompletion>) = nullptr;
  void (*wake_)(void*) = nullptr;
};

static_assert(IoBackend<AutoIo>);

}  // namespace spillway
