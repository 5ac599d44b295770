// Watches and fails the file system calls of a test's own code. The linker's --wrap leads them
// here.
#pragma once

#include <atomic>
#include <filesystem>
#include <functional>
#include <string>

namespace spillway::test {

struct SystemCall {
  /// open, read, write, sync, resize, allocate, rename, link, mkdir, remove or lock.
  std::string name;
  std::filesystem::path path;  ///< For rename and link, the new one.
  int flags = 0;               ///< Of open.

  /// "sync manifest.json"
  std::string label() const { return name + ' ' + path.filename().native(); }
};

/// While this lives, `hook` sees each call on any thread, and gives an errno to fail it with, or 0.
/// Calls that the hook itself causes pass unseen. io_uring, which would hide reads and writes, is
/// refused.
class WatchedCalls {
 public:
  explicit WatchedCalls(std::function<int(const SystemCall&)> hook);
  WatchedCalls(const WatchedCalls&) = delete;
  WatchedCalls& operator=(const WatchedCalls&) = delete;
  ~WatchedCalls();
};

/// What `sysconf` gives for the page size, unless it is 0.
inline std::atomic<long> pretended_page_bytes = 0;

}  // namespace spillway::test
