#pragma once

#include <sys/xattr.h>

#include <cstdio>
#include <optional>

#include <spillway/core/detail/checksum.hpp>
#include <spillway/io/detail/file.hpp>
#include <spillway/io/detail/file_lock.hpp>

namespace spillway::detail {

/// A new file that takes a path, with the old one's permissions, in one step that outlasts a
/// crash. Without `commit` it vanishes.
///
/// It has no name until then, where the file system allows. Its temporary name follows from the
/// path, so the next replacement clears what a killed one left.
class Replacement {
 public:
  Replacement(std::filesystem::path path, DirectIo policy)
      : path_(std::move(path)), file_(create(), concat('\'', path_, '\''), policy) {}
  Replacement(const Replacement&) = delete;
  Replacement& operator=(const Replacement&) = delete;

  File& file() { return file_; }

  /// The folder is left for the caller to sync, if the new file must last and not only be whole.
  void commit() {
    file_.sync_with_metadata();
    if (!temporary_) {
      const std::string self = concat("/proc/self/fd/", file_.fd());
      check_call(::linkat(AT_FDCWD, self.c_str(), AT_FDCWD, temporary_.emplace(path_).name.c_str(),
                          AT_SYMLINK_FOLLOW) == 0,
                 "create", path_);
    }
    file_.close();
    check_call(::rename(temporary_->name.c_str(), path_.c_str()) == 0, "replace", path_);
    temporary_.reset();
  }

 private:
  /// The sole right to the temporary name, which is free at first and at last.
  struct Temporary {
    explicit Temporary(const std::filesystem::path& path)
        : name(folder_of(path) / concat(".spillway-", checksum(path.filename().native()))),
          lock(concat(name, ".lock"),
               "another save is writing it; wait for it, or save elsewhere") {
      ::unlink(name.c_str());
    }
    ~Temporary() {
      if (::getpid() == owner) ::unlink(name.c_str());
    }

    std::filesystem::path name;
    FileLock lock;
    pid_t owner = ::getpid();
  };

  Descriptor create() {
    struct stat old{};
    const bool exists = ::stat(path_.c_str(), &old) == 0;
    check_call(exists || errno != ENAMETOOLONG, "create", path_);
    if (exists && !S_ISREG(old.st_mode)) {
      fail(Errc::invalid_argument, "cannot replace '", path_, "': it is not a plain file");
    }
    const mode_t mode = exists ? 0600 : 0666;
    Descriptor file;
    if (::access("/proc/self/fd", X_OK) == 0) {
      file = open_descriptor(folder_of(path_), O_TMPFILE | O_RDWR, mode);
      check_call(file || lacks_nameless_files(), "create", path_);
    }
    if (!file)
      file = open_descriptor(temporary_.emplace(path_).name, O_RDWR | O_CREAT | O_EXCL, mode);
    check_call(static_cast<bool>(file), "create", path_);
    if (exists) copy_permissions(old, file.get());
    return file;
  }

  /// As far as this user and the file system allow. A group that cannot be kept gets no rights.
  void copy_permissions(const struct stat& old, int fd) const {
    const bool same_group = ::fchown(fd, old.st_uid, old.st_gid) == 0 ||
                            ::fchown(fd, static_cast<uid_t>(-1), old.st_gid) == 0;
    constexpr const char* acl = "system.posix_acl_access";
    std::array<char, 4096> entries{};
    const ssize_t size = ::getxattr(path_.c_str(), acl, entries.data(), entries.size());
    if (size > 0) ::fsetxattr(fd, acl, entries.data(), static_cast<std::size_t>(size), 0);
    if (size <= 0) ::fremovexattr(fd, acl);
    ::fchmod(fd, old.st_mode & (same_group ? 0777U : 0707U));
  }

  std::filesystem::path path_;
  std::optional<Temporary> temporary_;
  File file_;
};

}  // namespace spillway::detail
