#pragma once

#include <filesystem>

#include <spillway/io/detail/file_lock.hpp>

namespace spillway {

/// Claims a folder for a whole run, so that a second run is refused before either has saved. It
/// ends with this object or its process. Among ranks, one holds it.
class RunLock {
 public:
  /// Creates the folder if need be. Throws `busy` if another run has it.
  explicit RunLock(const std::filesystem::path& dir)
      : lock_((detail::make_folders(dir), dir / ".run-lock"),
              detail::concat("another run is saving in '", dir,
                             "'; wait for it, or save elsewhere")) {}

 private:
  detail::FileLock lock_;
};

}  // namespace spillway
