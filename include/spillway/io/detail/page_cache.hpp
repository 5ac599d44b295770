#pragma once

#include <fcntl.h>

#include <deque>
#include <memory>

#include <spillway/core/direction.hpp>
#include <spillway/io/detail/file.hpp>
#include <spillway/io/detail/out_of_memory.hpp>

namespace spillway::detail {

/// Bounds the page cache that buffered transfers use, by dropping all but the latest of them.
class PageCacheTrail {
 public:
  static constexpr std::uint64_t limit_bytes = 32_MiB;

  void add(const std::shared_ptr<File>& file, Direction direction, Extent extent) {
    if (direction == Direction::write) sync(*file, extent, SYNC_FILE_RANGE_WRITE);
    const Use use{file, direction, extent};
    if (!with_memory([&] { trail_.push_back(use); })) return drop(use);
    bytes_ += extent.bytes;
    // Files that were written are kept open until they are dropped, so few may wait.
    while (bytes_ > limit_bytes || trail_.size() > 64) {
      drop(trail_.front());
      bytes_ -= trail_.front().extent.bytes;
      trail_.pop_front();
    }
  }

 private:
  struct Use {
    std::shared_ptr<File> file;
    Direction direction;
    Extent extent;
  };

  static void sync(const File& file, Extent extent, unsigned flags) {
    ::sync_file_range(file.fd(), static_cast<off_t>(extent.offset),
                      static_cast<off_t>(extent.bytes), flags);
  }

  static void drop(const Use& use) {
    const auto& [file, direction, extent] = use;
    if (direction == Direction::write) {  // Dirty pages cannot be dropped.
      sync(*file, extent,
           SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER);
    }
    // The kernel drops only whole folios, and one may begin in the previous transfer.
    const std::uint64_t begin = round_down(extent.offset, 2_MiB);
    ::posix_fadvise(file->fd(), static_cast<off_t>(begin), static_cast<off_t>(extent.end() - begin),
                    POSIX_FADV_DONTNEED);
  }

  std::deque<Use> trail_;
  std::uint64_t bytes_ = 0;
};

}  // namespace spillway::detail
