// What a file system really does with an open file, which it does not always admit.
#pragma once

#include <fcntl.h>
#include <linux/fiemap.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <filesystem>

#include <spillway/core/error.hpp>

namespace spillway::detail {

// <linux/fs.h> has these, and macros such as BLOCK_SIZE that a program may use as names.
inline constexpr unsigned long get_flags_request = _IOR('f', 1, long);
inline constexpr unsigned long set_flags_request = _IOW('f', 2, long);
inline constexpr unsigned long map_extents_request = _IOWR('f', 11, fiemap);

/// On tmpfs, ramfs, or a RAM disk.
inline bool lies_in_memory(int fd) {
  constexpr std::uint32_t tmpfs = 0x01021994;
  constexpr std::uint32_t ramfs = 0x858458f6;
  struct statfs system{};
  struct stat file{};
  if (::fstatfs(fd, &system) != 0 || ::fstat(fd, &file) != 0) return false;
  const auto type = static_cast<std::uint32_t>(system.f_type);
  std::error_code no_device;
  const std::string device =
      std::filesystem::read_symlink(
          concat("/sys/dev/block/", major(file.st_dev), ':', minor(file.st_dev)), no_device)
          .filename();
  return type == tmpfs || type == ramfs || device.starts_with("zram") || device.starts_with("ram");
}

/// Whether O_DIRECT would be accepted and then ignored, as for ext4's `data=journal` or for what
/// btrfs has compressed.
inline bool ignores_direct_io(int fd) {
#ifdef STATX_DIOALIGN
  struct statx status{};
  if (::statx(fd, "", AT_EMPTY_PATH, STATX_DIOALIGN, &status) == 0 &&
      (status.stx_mask & STATX_DIOALIGN) != 0) {
    return status.stx_dio_offset_align == 0;
  }
#endif
  constexpr std::uint32_t at_once = 128;
  alignas(fiemap) std::array<std::byte, sizeof(fiemap) + at_once * sizeof(fiemap_extent)> memory{};
  auto* const map = reinterpret_cast<fiemap*>(memory.data());
  for (map->fm_extent_count = at_once;;) {
    map->fm_length = FIEMAP_MAX_OFFSET - map->fm_start;
    if (::ioctl(fd, map_extents_request, map) != 0 || map->fm_mapped_extents == 0) return false;
    for (std::uint32_t i = 0; i < map->fm_mapped_extents; ++i) {
      const fiemap_extent& extent = map->fm_extents[i];
      if ((extent.fe_flags & FIEMAP_EXTENT_ENCODED) != 0) return true;
      if ((extent.fe_flags & FIEMAP_EXTENT_LAST) != 0) return false;
      map->fm_start = extent.fe_logical + extent.fe_length;
    }
  }
}

/// Makes an empty file overwrite its blocks in place. On btrfs each write would else take new
/// ones, past any quota. Other file systems refuse, and need nothing.
inline void stop_copy_on_write(int fd) {
  constexpr int compressed = 0x4;
  constexpr int no_copy_on_write = 0x800000;
  int flags = 0;
  if (::ioctl(fd, get_flags_request, &flags) != 0) return;
  flags = (flags & ~compressed) | no_copy_on_write;
  ::ioctl(fd, set_flags_request, &flags);
}

}  // namespace spillway::detail
