#include "support/system_calls.hpp"

#include <sys/types.h>
#include <sys/uio.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <mutex>

namespace spillway::test {
namespace {

std::function<int(const SystemCall&)> call_hook;
std::atomic<bool> watching_calls = false;
std::atomic<bool> inside_hook = false;
std::mutex hook_mutex;

std::filesystem::path path_behind(const char* path) { return path; }
std::filesystem::path path_behind(int fd) {
  std::error_code closed;
  return std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(fd), closed);
}

template <class Target>
bool call_fails(const char* name, Target target, int flags = 0) {
  if (!watching_calls || inside_hook) return false;
  const std::lock_guard lock(hook_mutex);
  inside_hook = true;
  const int number = call_hook({name, path_behind(target), flags});
  inside_hook = false;
  errno = number;
  return number != 0;
}

}  // namespace

WatchedCalls::WatchedCalls(std::function<int(const SystemCall&)> hook) {
  call_hook = std::move(hook);
  watching_calls = true;
}
WatchedCalls::~WatchedCalls() { watching_calls = false; }

// tests/meson.build lists the same names.
// NOLINTBEGIN(bugprone-reserved-identifier,bugprone-macro-parentheses,readability-identifier-naming)
#define WRAP(Result, function, parameters, arguments, ...)             \
  extern "C" Result __real_##function parameters;                      \
  extern "C" Result __wrap_##function parameters {                     \
    return call_fails(__VA_ARGS__) ? -1 : __real_##function arguments; \
  }
WRAP(int, open64, (const char* path, int flags, mode_t mode), (path, flags, mode), "open", path,
     flags)
WRAP(ssize_t, preadv64, (int fd, const iovec* to, int count, off_t at), (fd, to, count, at), "read",
     fd)
WRAP(ssize_t, pwritev64, (int fd, const iovec* from, int count, off_t at), (fd, from, count, at),
     "write", fd)
WRAP(ssize_t, pwrite64, (int fd, const void* from, size_t size, off_t at), (fd, from, size, at),
     "write", fd)
WRAP(int, fsync, (int fd), (fd), "sync", fd)
WRAP(int, fdatasync, (int fd), (fd), "sync", fd)
WRAP(int, ftruncate64, (int fd, off_t size), (fd, size), "resize", fd)
WRAP(int, fallocate64, (int fd, int mode, off_t at, off_t size), (fd, mode, at, size), "allocate",
     fd)
WRAP(int, rename, (const char* from, const char* to), (from, to), "rename", to)
WRAP(int, linkat, (int a, const char* from, int b, const char* to, int flags),
     (a, from, b, to, flags), "link", to)
WRAP(int, mkdir, (const char* path, mode_t mode), (path, mode), "mkdir", path)
WRAP(int, unlink, (const char* path), (path), "remove", path)
WRAP(int, rmdir, (const char* path), (path), "remove", path)
WRAP(int, flock, (int fd, int operation), (fd, operation), "lock", fd)
#undef WRAP

#ifdef SPILLWAY_WITH_LIBURING
extern "C" int __real_io_uring_queue_init(unsigned entries, void* ring, unsigned flags);
extern "C" int __wrap_io_uring_queue_init(unsigned entries, void* ring, unsigned flags) {
  return watching_calls ? -ENOSYS : __real_io_uring_queue_init(entries, ring, flags);
}
#endif
// NOLINTEND(bugprone-reserved-identifier,bugprone-macro-parentheses,readability-identifier-naming)

}  // namespace spillway::test

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" long __real_sysconf(int name);
extern "C" long __wrap_sysconf(int name) {
  const long pretended = spillway::test::pretended_page_bytes;
  return name == _SC_PAGESIZE && pretended != 0 ? pretended : __real_sysconf(name);
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
