#pragma once

#include <sys/resource.h>

#include <atomic>
#include <filesystem>
#include <memory>
#include <span>
#include <string>

#include <spillway/core/detail/extent_set.hpp>
#include <spillway/io/detail/descriptor.hpp>
#include <spillway/io/detail/file_system.hpp>
#include <spillway/io/options.hpp>

namespace spillway::detail {

/// An open regular file, direct where that is wanted and real.
class File {
 public:
  enum class Mode {
    read,    ///< An existing file.
    create,  ///< One that does not exist yet.
    swap,    ///< A private file with no name, in the folder given.
  };

  File(const std::filesystem::path& path, Mode mode, DirectIo policy)
      : File(open(path, mode), name_of(path, mode), policy, mode == Mode::swap) {}
  /// Opens a file a second time, for pages that others have in the page cache, where they stay.
  struct ThroughCache {};
  File(const File& same, ThroughCache)
      : File(open(concat("/proc/self/fd/", same.fd()), Mode::read), same.name_, DirectIo::never) {
    leaves_cache_ = true;
  }
  File(Descriptor descriptor, std::string name, DirectIo policy, bool is_swap = false)
      : name_(std::move(name)),
        policy_(policy),
        descriptor_(std::move(descriptor)),
        is_swap_(is_swap) {
    if (!S_ISREG(status().st_mode)) fail(Errc::invalid_argument, name_, " is not a regular file");
    if (is_swap) stop_copy_on_write(fd());
    direct_ = policy != DirectIo::never && !ignores_direct_io(fd()) &&
              ::fcntl(fd(), F_SETFL, O_DIRECT) == 0;
    if (!direct_) fall_back();
  }

  int fd() const { return descriptor_.get(); }
  /// For messages: the quoted path, or a description.
  const std::string& name() const { return name_; }
  bool direct() const { return direct_; }
  bool is_swap() const { return is_swap_; }
  FileVersion version() const { return FileVersion::of(status()); }
  std::uint64_t size_bytes() const { return version().bytes; }

  /// Goes through the page cache from now on, since direct I/O is refused.
  void fall_back() {
    if (policy_ == DirectIo::require) {
      throw Error(Errc::io,
                  concat("direct I/O is refused on ", name_,
                         "; use DirectIo::prefer, a larger alignment or another file system"),
                  EINVAL);
    }
    ::fcntl(fd(), F_SETFL, 0);
    ::posix_fadvise(fd(), 0, 0, POSIX_FADV_RANDOM);  // Nothing would drop what is read ahead.
    direct_ = false;
  }

  /// Takes what was moved out of the page cache, if it is clean. An empty extent is all of it.
  void uncache(Extent extent = {}) const {
    if (leaves_cache_) return;
    // The kernel drops only whole folios, and one may begin in the previous transfer.
    const std::uint64_t begin = round_down(extent.offset, 2_MiB);
    ::posix_fadvise(fd(), static_cast<off_t>(begin), static_cast<off_t>(extent.end() - begin),
                    POSIX_FADV_DONTNEED);
  }

  /// These two block, and are for a file that is not direct.
  void read(std::uint64_t offset, std::span<std::byte> to) const {
    transfer(::pread, "read", offset, to);
  }
  void write(std::uint64_t offset, std::span<const std::byte> from) {
    check(!past_size_limit(offset + from.size()), "write");
    transfer(::pwrite, "write", offset, from);
  }

  /// A failure is final. The kernel may have dropped the data, and would call a second try a
  /// success.
  void sync() {
    check(::fdatasync(fd()) == 0, "flush");
    if (!direct_) uncache();
  }
  void sync_with_metadata() {
    check(::fsync(fd()) == 0, "flush");
    uncache();
  }

  /// Claims disk blocks ahead of their writes. Returns 0 or an errno, and claims none on failure.
  int allocate(Extent extent) {
    if (past_size_limit(extent.end())) return EFBIG;
    while (extent.bytes != 0 && change_blocks(0, extent) != 0) {
      const int number = errno;
      if (number == EINTR) continue;
      if (number == EOPNOTSUPP || number == ENOSYS) return 0;  // The writes will claim them.
      deallocate(extent);
      return number;
    }
    return 0;
  }
  /// The same from the start, so that a full disk is found before anything is written.
  void claim(std::uint64_t bytes) {
    if (const int refusal = allocate({0, bytes}); refusal != 0) {
      throw os_failure(refusal, concat("cannot find ", format_bytes(bytes), " for ", name_));
    }
  }
  bool deallocate(Extent extent) {
    return change_blocks(FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, extent) == 0;
  }

  void resize(std::uint64_t bytes) {
    check(!past_size_limit(bytes) && ::ftruncate(fd(), static_cast<off_t>(bytes)) == 0, "resize");
  }

  /// Before a rename, which some file systems refuse to open files.
  void close() { descriptor_ = {}; }

 private:
  static std::string name_of(const std::filesystem::path& path, Mode mode) {
    return concat(mode == Mode::swap ? "the swap file in '" : "'", path, '\'');
  }

  static Descriptor open(const std::filesystem::path& path, Mode mode) {
    Descriptor file = mode == Mode::read ? open_descriptor(path, O_RDONLY)
                      : mode == Mode::create
                          ? open_descriptor(path, O_RDWR | O_CREAT | O_EXCL, 0666)
                          : open_nameless(path);
    if (file) return file;
    const int number = errno;
    throw os_failure(
        number, concat("cannot ", mode == Mode::read ? "open " : "create ", name_of(path, mode)));
  }

  static Descriptor open_nameless(const std::filesystem::path& folder) {
    Descriptor file = open_descriptor(folder, O_TMPFILE | O_EXCL | O_RDWR, 0600);
    if (file || !lacks_nameless_files()) return file;
    std::string name = folder / ".spillway-swap-XXXXXX";
    file = new_descriptor([&] { return ::mkostemp(name.data(), O_CLOEXEC); });
    if (file) ::unlink(name.c_str());
    return file;
  }

  void check(bool succeeded, const char* action) const {
    if (succeeded) return;
    const int number = errno;
    throw os_failure(number, concat("cannot ", action, ' ', name_));
  }

  struct stat status() const {
    struct stat found{};
    check(::fstat(fd(), &found) == 0, "examine");
    return found;
  }

  template <class Call, class Bytes>
  void transfer(Call call, const char* action, std::uint64_t offset, Bytes bytes) const {
    while (!bytes.empty()) {
      const ssize_t moved = call(fd(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
      if (moved < 0 && errno == EINTR) continue;
      check(moved >= 0, action);
      if (moved == 0) fail(Errc::io, "cannot ", action, ' ', name_, ": it ends at ", offset);
      offset += static_cast<std::size_t>(moved);
      bytes = bytes.subspan(static_cast<std::size_t>(moved));
    }
  }

  /// Asked first, because the kernel answers with a signal that ends the process. Sets errno.
  static bool past_size_limit(std::uint64_t bytes) {
    rlimit limit{};
    if (::getrlimit(RLIMIT_FSIZE, &limit) != 0 || bytes <= limit.rlim_cur) return false;
    errno = EFBIG;
    return true;
  }

  int change_blocks(int mode, Extent extent) {
    return ::fallocate(fd(), mode, static_cast<off_t>(extent.offset),
                       static_cast<off_t>(extent.bytes));
  }

  std::string name_;
  DirectIo policy_;
  Descriptor descriptor_;
  bool is_swap_;
  bool leaves_cache_ = false;
  std::atomic<bool> direct_ = false;
};

}  // namespace spillway::detail
