#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include <spillway/store/detail/tier/block.hpp>

namespace spillway::detail {

/// A piece of memory that is cut into slots of one size.
struct Slab : ListHook<Slab> {
  std::byte* memory = nullptr;
  std::size_t bytes = 0;  ///< What it costs.
  std::size_t slot_bytes = 0;
  std::vector<Block*> slots;
  std::size_t used = 0;
};

/// Which block has which slot of which slab. The memory is the caller's.
class Slabs {
 public:
  /// The slabs with one size of slot. Those that are full are in neither list.
  struct Size {
    IntrusiveList<Slab> partial;
    IntrusiveList<Slab> empty;  ///< The one that has been empty longest comes first.
    std::size_t slots = 0;
    std::size_t most_in_a_slab = 1;

    Slab* with_room() const {
      return !partial.empty() ? &partial.front() : !empty.empty() ? &empty.front() : nullptr;
    }
  };

  const std::map<std::size_t, Size>& sizes() const { return sizes_; }
  Slab& slab_of(const Block& block) { return std::prev(slabs_.upper_bound(block.memory))->second; }

  Slab* with_room(std::size_t slot_bytes) const {
    const auto size = sizes_.find(slot_bytes);
    return size == sizes_.end() ? nullptr : size->second.with_room();
  }
  std::size_t slots_of(std::size_t slot_bytes) const {
    const auto size = sizes_.find(slot_bytes);
    return size == sizes_.end() ? 0 : size->second.slots;
  }

  /// Adds no slab if it throws.
  Slab& add(std::byte* memory, std::size_t bytes, std::size_t slot_bytes, std::size_t count) {
    std::vector<Block*> slots(count);
    Size& size = sizes_[slot_bytes];
    Slab& slab = slabs_[memory];
    slab.memory = memory;
    slab.bytes = bytes;
    slab.slot_bytes = slot_bytes;
    slab.slots = std::move(slots);
    size.slots += count;
    size.most_in_a_slab = std::max(size.most_in_a_slab, count);
    size.empty.push_back(slab);
    return slab;
  }
  /// Of an empty one.
  void remove(const Slab& slab) noexcept {
    const auto size = sizes_.find(slab.slot_bytes);
    const std::size_t count = slab.slots.size();
    slabs_.erase(slabs_.find(slab.memory));
    if ((size->second.slots -= count) == 0) sizes_.erase(size);
  }

  /// Gives `block` a slot of a slab that has room.
  void take(Slab& slab, Block& block) noexcept {
    const auto slot = std::find(slab.slots.begin(), slab.slots.end(), nullptr);
    *slot = &block;
    block.memory =
        slab.memory + static_cast<std::size_t>(slot - slab.slots.begin()) * slab.slot_bytes;
    if (++slab.used == slab.slots.size()) {
      slab.unlink();
    } else if (slab.used == 1) {
      size_of(slab).partial.push_back(slab);
    }
  }
  Slab& give_back(const Block& block) noexcept {
    Slab& slab = slab_of(block);
    slab.slots[static_cast<std::size_t>(block.memory - slab.memory) / slab.slot_bytes] = nullptr;
    if (--slab.used == 0) {
      size_of(slab).empty.push_back(slab);
    } else if (!slab.linked()) {
      size_of(slab).partial.push_back(slab);
    }
    return slab;
  }

 private:
  Size& size_of(const Slab& slab) { return sizes_.find(slab.slot_bytes)->second; }

  std::map<std::size_t, Size> sizes_;
  std::map<const std::byte*, Slab> slabs_;
};

/// How well the memory that one block would free suits another.
enum class Fit : std::uint8_t { none, loose, tight };

}  // namespace spillway::detail
