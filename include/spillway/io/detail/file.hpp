#pragma once

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <string>

#include <spillway/core/detail/extent_set.hpp>
#include <spillway/io/options.hpp>

namespace spillway::detail {

/// An open regular file, direct where that is wanted and allowed.
class File : public std::enable_shared_from_this<File> {
 public:
  enum class Mode {
    read,     ///< An existing file.
    scratch,  ///< A private file with no name, in the folder given.
    replace,  ///< A new file that takes the path given at `commit`, and else vanishes.
  };

  File(const std::filesystem::path& path, Mode mode, DirectIo policy)
      : name_(mode == Mode::scratch ? concat("the swap file in '", path, '\'')
                                    : concat('\'', path, '\'')),
        path_(path),
        policy_(policy) {
    open(mode);
    try {
      struct stat status{};
      if (::fstat(fd_, &status) != 0 || !S_ISREG(status.st_mode)) {
        fail(Errc::invalid_argument, name_, " is not a regular file");
      }
      ::fcntl(fd_, F_SETFL, 0);
      direct_ = policy != DirectIo::never && ::fcntl(fd_, F_SETFL, O_DIRECT) == 0;
      if (!direct_ && policy == DirectIo::require) throw direct_refused(errno);
      if (!direct_) stop_readahead();
    } catch (...) {
      close();
      throw;
    }
  }
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() { close(); }

  int fd() const { return fd_; }
  const std::filesystem::path& path() const { return path_; }
  /// For messages: the quoted path, or a description.
  const std::string& name() const { return name_; }
  bool direct() const { return direct_; }

  std::uint64_t size_bytes() const {
    struct stat status{};
    if (::fstat(fd_, &status) != 0) throw os_failure(errno, concat("cannot examine ", name_));
    return static_cast<std::uint64_t>(status.st_size);
  }

  bool in_memory() const {
    constexpr std::uint32_t tmpfs = 0x01021994;
    constexpr std::uint32_t ramfs = 0x858458f6;
    struct statfs status{};
    if (::fstatfs(fd_, &status) != 0) return false;
    const auto type = static_cast<std::uint32_t>(status.f_type);
    return type == tmpfs || type == ramfs;
  }

  /// Goes through the page cache from now on, after a direct transfer was refused.
  void fall_back() {
    if (policy_ == DirectIo::require) throw direct_refused(EINVAL);
    ::fcntl(fd_, F_SETFL, 0);
    stop_readahead();
    direct_ = false;
  }

  /// Claims disk blocks ahead of their writes. Returns 0 or an errno, and claims none on failure.
  int allocate(Extent extent) {
    if (past_size_limit(extent.end())) return EFBIG;
    while (change_blocks(0, extent) != 0) {
      const int number = errno;
      if (number == EINTR) continue;
      if (number == EOPNOTSUPP || number == ENOSYS) return 0;  // The writes will claim them.
      deallocate(extent);
      return number;
    }
    return 0;
  }
  bool deallocate(Extent extent) {
    return change_blocks(FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, extent) == 0;
  }

  void resize(std::uint64_t bytes) {
    const bool too_large = past_size_limit(bytes);
    if (too_large || ::ftruncate(fd_, static_cast<off_t>(bytes)) != 0) {
      throw os_failure(too_large ? EFBIG : errno, concat("cannot resize ", name_));
    }
  }

  void commit() {
    if (::rename(temporary_.c_str(), path_.c_str()) != 0) {
      throw os_failure(errno, concat("cannot replace ", name_));
    }
    temporary_.clear();
  }

 private:
  void open(Mode mode) {
    if (mode == Mode::read) {
      fd_ = ::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);  // A FIFO must not block.
      if (fd_ < 0) throw os_failure(errno, concat("cannot open ", name_));
      return;
    }
    if (mode == Mode::scratch) {
      fd_ = ::open(path_.c_str(), O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600);
      if (fd_ >= 0) return;
    }
    const std::filesystem::path folder = mode == Mode::scratch ? path_ : path_.parent_path();
    for (unsigned attempt = 0; fd_ < 0; ++attempt) {
      const std::string name =
          folder / concat(".spillway-", ::getpid(), '-', reinterpret_cast<std::uintptr_t>(this),
                          '-', attempt);
      fd_ = ::open(name.c_str(), O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC,
                   mode == Mode::scratch ? 0600 : 0666);
      if (fd_ < 0 && errno != EEXIST) throw os_failure(errno, concat("cannot create ", name_));
      if (fd_ >= 0 && mode == Mode::scratch) ::unlink(name.c_str());
      if (fd_ >= 0 && mode == Mode::replace) temporary_ = name;
    }
  }

  void close() {
    if (!temporary_.empty()) ::unlink(temporary_.c_str());
    ::close(fd_);
  }

  /// Asked first, because the kernel answers with a signal that ends the process.
  static bool past_size_limit(std::uint64_t bytes) {
    rlimit limit{};
    return ::getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur;
  }

  int change_blocks(int mode, Extent extent) {
    return ::fallocate(fd_, mode, static_cast<off_t>(extent.offset),
                       static_cast<off_t>(extent.bytes));
  }

  /// Pages read ahead would stay in the cache with nothing to drop them.
  void stop_readahead() { ::posix_fadvise(fd_, 0, 0, POSIX_FADV_RANDOM); }

  Error direct_refused(int number) const {
    return {Errc::io,
            concat("direct I/O is refused on ", name_,
                   "; use DirectIo::prefer, a larger alignment or another file system"),
            number};
  }

  std::string name_;
  std::filesystem::path path_;
  std::string temporary_;
  DirectIo policy_;
  int fd_ = -1;
  std::atomic<bool> direct_ = false;
};

}  // namespace spillway::detail
