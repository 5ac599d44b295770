#pragma once

#include <cstdint>
#include <filesystem>
#include <span>

#include <spillway/io/detail/replacement.hpp>

namespace spillway {

/// Writes a file of your own as spillway writes its own: after a failure or a crash, the path holds
/// the old file or the new one, whole. Without `commit` nothing changes.
class AtomicFile {
 public:
  explicit AtomicFile(const std::filesystem::path& path)
      : folder_(detail::folder_of(path)), replacement_(path, DirectIo::never) {}

  /// In any order.
  void write(std::uint64_t offset, std::span<const std::byte> bytes) {
    replacement_.file().write(offset, bytes);
  }
  /// Returns when the new file is durable.
  void commit() {
    replacement_.commit();
    detail::sync_folder(folder_);
  }

 private:
  std::filesystem::path folder_;
  detail::Replacement replacement_;
};

}  // namespace spillway
