// What a file system really does with an open file, which it does not always admit.
#pragma once

#include <fcntl.h>
#include <linux/fiemap.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <filesystem>

#include <spillway/core/error.hpp>

namespace spillway::detail {

// <linux/fs.h> has these, and macros such as BLOCK_SIZE that a program may use as names.
inline constexpr unsigned long get_flags_request = _IOR('f', 1, long);
inline constexpr unsigned long set_flags_request = _IOW('f', 2, long);
inline constexpr unsigned long map_extents_request = _IOWR('f', 11, fiemap);

/// By the numbers of statfs(2).
enum class FileSystem : std::uint32_t {
  btrfs = 0x9123683e,
  ext4 = 0xef53,
  ramfs = 0x858458f6,
  tmpfs = 0x01021994,
  xfs = 0x58465342,
};

inline bool lies_on(int fd, std::initializer_list<FileSystem> kinds) {
  struct statfs system{};
  if (::fstatfs(fd, &system) != 0) return false;
  return std::find(kinds.begin(), kinds.end(), static_cast<FileSystem>(system.f_type)) !=
         kinds.end();
}

/// Whether a mapping is known to keep the file's lock once its descriptor is closed. On overlayfs,
/// for one, the mapping is of the file beneath, and the lock ends.
inline bool mapping_keeps_lock(int fd) {
  return lies_on(fd, {FileSystem::ext4, FileSystem::xfs, FileSystem::btrfs, FileSystem::tmpfs});
}

/// On tmpfs, ramfs, or a RAM disk.
inline bool lies_in_memory(int fd) {
  if (lies_on(fd, {FileSystem::tmpfs, FileSystem::ramfs})) return true;
  struct stat file{};
  if (::fstat(fd, &file) != 0) return false;
  std::error_code no_device;
  const std::string device =
      std::filesystem::read_symlink(
          concat("/sys/dev/block/", major(file.st_dev), ':', minor(file.st_dev)), no_device)
          .filename();
  return device.starts_with("zram") || device.starts_with("ram");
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
