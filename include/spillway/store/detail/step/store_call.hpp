#pragma once

#include <cstdint>
#include <mutex>

#include <spillway/version.hpp>

namespace spillway::detail {

/// Holds a store's lock for one call, and is the only way to let go of it meanwhile.
///
/// Under the lock, transfers, copies and unmapping are only listed. The call that lists them does
/// them in `run_work`, without the lock, before it waits or ends.
template <class Store>
class StoreCall {
 public:
  explicit StoreCall(Store& store) : store_(store), lock_(store.mutex_) { store_.advance(); }
  StoreCall(const StoreCall&) = delete;
  StoreCall& operator=(const StoreCall&) = delete;
  ~StoreCall() { store_.finish_call(lock_); }

  /// `done()` may return false only while something is under way. `what()` names the stall.
  template <class What, class Done>
  void wait(What what, Done done) {
    for (;;) {
      const auto seen = store_.events();
      if (done()) return;
      const bool advanced = store_.advance();
      if (!run_work() && !advanced) store_.block(lock_, what, seen);
    }
  }

  /// Returns whether there was any.
  bool run_work() noexcept { return store_.run_work(lock_); }

  template <class Work>
  void unlocked(Work work) {
    while (run_work()) {
    }
    const Relock relock{lock_};
    lock_.unlock();
    work();
  }

 private:
  struct Relock {
    std::unique_lock<std::mutex>& lock;
    ~Relock() { lock.lock(); }  // NOLINT(bugprone-exception-escape)
  };

  Store& store_;
  std::unique_lock<std::mutex> lock_;
};

}  // namespace spillway::detail
