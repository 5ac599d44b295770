// File descriptors, and the few system calls on them that need more than a check of errno.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <filesystem>
#include <span>
#include <utility>

#include <spillway/core/error.hpp>

namespace spillway::detail {

class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int fd) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor() {
    const int number = errno;
    if (fd_ >= 0) ::close(fd_);
    errno = number;
  }

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

/// While this lives, no new descriptor takes the number of a closed standard stream, where the
/// program's logging would write into it. They still act as if closed.
class StandardStreamGuard {
 public:
  StandardStreamGuard() {
    for (int fd = 0; Descriptor & plug : plugs_) {
      if (::fcntl(fd++, F_GETFD) < 0) plug = Descriptor(::open("/", O_PATH | O_CLOEXEC));
    }
  }

 private:
  std::array<Descriptor, 3> plugs_;
};

/// The descriptor that `make` returns, or an empty one with errno set.
template <class Make>
Descriptor new_descriptor(Make make) {
  const StandardStreamGuard guard;
  Descriptor made(make());
  // Another thread's guard may have ended meanwhile.
  if (!made || made.get() > STDERR_FILENO) return made;
  return Descriptor(::fcntl(made.get(), F_DUPFD_CLOEXEC, STDERR_FILENO + 1));
}

/// It never blocks on a pipe.
inline Descriptor open_descriptor(const std::filesystem::path& path, int flags, mode_t mode = 0) {
  return new_descriptor([&] { return ::open(path.c_str(), flags | O_CLOEXEC | O_NONBLOCK, mode); });
}

/// Whether an open with O_TMPFILE failed only because the file system lacks that.
inline bool lacks_nameless_files() {
  return errno == EOPNOTSUPP || errno == EISDIR || errno == EINVAL;
}

/// Throws for errno unless the call `succeeded`.
inline void check_call(bool succeeded, const char* action, const std::filesystem::path& path) {
  if (succeeded) return;
  const int number = errno;
  throw os_failure(number, concat("cannot ", action, " '", path, '\''));
}

/// Tells one version of a file from another, as far as its size and time show.
struct FileVersion {
  dev_t device = 0;
  ino_t inode = 0;
  std::uint64_t bytes = 0;
  std::int64_t changed_nanoseconds = 0;

  static FileVersion of(const struct stat& status) {
    return {status.st_dev, status.st_ino, static_cast<std::uint64_t>(status.st_size),
            static_cast<std::int64_t>(static_cast<std::uint64_t>(status.st_mtim.tv_sec) *
                                          1'000'000'000 +
                                      static_cast<std::uint64_t>(status.st_mtim.tv_nsec))};
  }
  friend bool operator==(const FileVersion&, const FileVersion&) = default;
};

inline std::filesystem::path folder_of(const std::filesystem::path& path) {
  return path.has_parent_path() ? path.parent_path() : ".";
}

/// Makes a folder's entries durable, on file systems that have such a call.
inline void sync_folder(const std::filesystem::path& path) {
  const Descriptor folder = open_descriptor(path, O_RDONLY | O_DIRECTORY);
  check_call(folder && (::fsync(folder.get()) == 0 || errno == EINVAL), "flush", path);
}

/// Makes a folder and those above it, durably.
inline void make_folders(const std::filesystem::path& path) {
  if (std::error_code reported_by_mkdir; std::filesystem::is_directory(path, reported_by_mkdir)) {
    return;
  }
  if (folder_of(path) != path) make_folders(folder_of(path));
  if (::mkdir(path.c_str(), 0777) == 0) return sync_folder(folder_of(path));
  check_call(errno == EEXIST, "create the folder", path);
}

}  // namespace spillway::detail
