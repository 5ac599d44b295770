// What the driver charges for device memory, and which buffers make the most of that.
#pragma once

#include <algorithm>

#include <spillway/core/bytes.hpp>

namespace spillway::detail {

/// The driver gives a buffer of over half of this whole pages, and packs smaller ones into pages.
inline constexpr std::size_t device_page_bytes = 2_MiB;

/// One buffer, for so many blocks of one size.
struct SlabShape {
  std::size_t bytes = 0;  ///< What it is charged.
  std::size_t slots = 1;

  /// Whether it is a part of a page.
  bool loose() const { return bytes <= device_page_bytes / 2; }
};

/// The arithmetic of one device budget.
struct SlabShapes {
  std::size_t budget_bytes = 0;

  /// A budget of a few pages cannot pay for a whole one for its small buffers.
  bool counts_pages() const { return budget_bytes >= 8 * device_page_bytes; }

  SlabShape single(std::size_t size) const {
    if (size > device_page_bytes / 2) return {round_up(size, device_page_bytes)};
    return {counts_pages() ? device_page_bytes / (device_page_bytes / round_up(size, 512)) : size};
  }

  /// The smallest that wastes at most a 32nd, or else the one that wastes least.
  SlabShape best(std::size_t size, std::size_t most_slots, std::size_t room_bytes) const {
    SlabShape found = single(size);
    if (!counts_pages() || size <= device_page_bytes / 32) return found;
    const std::size_t most_bytes = std::min({budget_bytes / 4, room_bytes, size + 64_MiB});
    for (std::size_t bytes = round_up(size, device_page_bytes);
         bytes <= most_bytes && found.bytes - found.slots * size > found.bytes / 32;
         bytes += device_page_bytes) {
      const std::size_t slots = std::min(bytes / size, most_slots);
      if (bytes * found.slots < found.bytes * slots) found = {bytes, slots};
    }
    return found;
  }

  /// For `count` blocks of one size.
  std::size_t bytes_for(std::size_t size, std::size_t count) const {
    std::size_t total = 0;
    while (size != 0 && count != 0) {
      const SlabShape shape = best(size, count, unlimited);
      total += count / shape.slots * shape.bytes;
      count %= shape.slots;
    }
    return total;
  }

  /// The most that a lease can keep from others: the largest buffer that its block may lie in.
  std::size_t footprint(std::size_t size) const {
    if (size == 0) return 0;
    std::size_t bytes = best(size, unlimited, unlimited).bytes;
    // It may borrow a slot of up to twice its size, in a buffer that is small beside the budget.
    if (size > 4_KiB) bytes = std::max(bytes, std::min(single(2 * size).bytes, budget_bytes / 8));
    return counts_pages() ? std::max(bytes, device_page_bytes) : bytes;
  }
};

}  // namespace spillway::detail
