#pragma once

#include <pthread.h>

#include <csignal>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>

#include <spillway/core/error.hpp>

namespace spillway::detail {

/// Takes a lock that is held only for moments, by spinning a little before sleeping.
inline std::unique_lock<std::mutex> lock_briefly(std::mutex& mutex) {
  for (int attempt = 0; attempt < 200; ++attempt) {
    if (mutex.try_lock()) return {mutex, std::adopt_lock};
#if defined(__x86_64__) && !defined(__CUDACC__)
    __builtin_ia32_pause();
#endif
  }
  return std::unique_lock(mutex);
}

/// Starts a thread with signals blocked, so that the program's own threads get them, and a write
/// past the file-size limit gives EFBIG instead of a fatal SIGXFSZ.
template <class Body>
std::thread start_thread(Body body) {
  sigset_t blocked;
  sigset_t before;
  ::sigfillset(&blocked);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGSYS}) ::sigdelset(&blocked, fault);
  ::pthread_sigmask(SIG_SETMASK, &blocked, &before);
  std::thread thread;
  int refusal = 0;
  try {
    thread = std::thread(std::move(body));
  } catch (const std::system_error& error) {
    refusal = error.code().value();
  }
  ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (refusal != 0) {
    throw os_failure(refusal,
                     "cannot start a thread, so raise the limit on processes (ulimit -u, "
                     "RLIMIT_NPROC, or a cgroup's pids.max)");
  }
  ::pthread_setname_np(thread.native_handle(), "spillway-io");
  return thread;
}

}  // namespace spillway::detail
