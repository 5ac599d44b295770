#pragma once

#include <sys/file.h>
#include <sys/mman.h>

#include <filesystem>

#include <spillway/io/detail/descriptor.hpp>
#include <spillway/io/detail/file_system.hpp>

namespace spillway::detail {

/// Keeps other threads, processes and machines out for as long as it lives. The lock is on a
/// regular file of its own, since NFS does not share a folder's, and that file goes with it.
class FileLock {
 public:
  /// Throws `busy` with `refusal` if someone else has it.
  FileLock(std::filesystem::path path, std::string_view refusal) : path_(std::move(path)) {
    for (;;) {
      file_ = open_descriptor(path_, O_RDWR | O_CREAT | O_NOFOLLOW, 0666);
      check_call(static_cast<bool>(file_), "create", path_);
      is_real_ = ::flock(file_.get(), LOCK_EX | LOCK_NB) == 0;
      if (!is_real_ && errno == EWOULDBLOCK) fail(Errc::busy, refusal);
      // The last holder may have removed the file between this one's open and its lock.
      struct stat held{}, named{};
      check_call(::fstat(file_.get(), &held) == 0, "examine", path_);
      const bool there = ::stat(path_.c_str(), &named) == 0;
      check_call(there || errno == ENOENT || errno == ESTALE, "examine", path_);
      if (there && held.st_ino == named.st_ino) break;
    }
    // A forked child would inherit the descriptor, and with it the lock, even past this process's
    // death. Where a mapping holds the lock too, it can be kept from children.
    if (!mapping_keeps_lock(file_.get())) return;
    mapping_ = ::mmap(nullptr, 1, PROT_NONE, MAP_PRIVATE, file_.get(), 0);
    if (mapping_ != MAP_FAILED && ::madvise(mapping_, 1, MADV_DONTFORK) == 0) file_ = {};
  }
  FileLock(const FileLock&) = delete;
  FileLock& operator=(const FileLock&) = delete;
  ~FileLock() {
    if (::getpid() != holder_) return;
    ::unlink(path_.c_str());
    if (file_) ::flock(file_.get(), LOCK_UN);
    if (mapping_ != MAP_FAILED) ::munmap(mapping_, 1);
  }

  /// False on a file system that has no locks, where what others left may still be in use.
  bool is_real() const { return is_real_; }

 private:
  std::filesystem::path path_;
  Descriptor file_;
  void* mapping_ = MAP_FAILED;
  bool is_real_ = false;
  pid_t holder_ = ::getpid();
};

}  // namespace spillway::detail
