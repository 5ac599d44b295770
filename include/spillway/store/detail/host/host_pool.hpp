#pragma once

#include <spillway/store/detail/host/page_runs.hpp>
#include <spillway/store/detail/tier/slabs.hpp>
#include <spillway/store/detail/tier/tensor.hpp>

namespace spillway::detail {

/// Host memory for blocks. Small ones share a page, and the others are runs of pages.
class HostPool : public PageRuns {
 public:
  /// An attached range is read in place, from the aligned offset before it.
  std::size_t size_for(const Tensor& tensor, Extent range) const {
    if (range.bytes == 0) return 0;
    if (range.bytes > page() / 2) {
      const std::size_t head = tensor.attached ? tensor.head_of(range.offset) : 0;
      return round_up(head + tensor.room_for(range), page());
    }
    const std::size_t slots =
        page() / round_up(std::max(range.bytes, least_slot_bytes), lease_alignment);
    return round_down(page() / slots, lease_alignment);
  }
  bool is_small(std::size_t size) const { return size < page(); }
  /// The most that a lease keeps from others: a small block's whole page. This needs no lock.
  std::size_t footprint(std::size_t size, std::size_t) const { return round_up(size, page()); }

  bool take(Block& block) {
    if (!is_small(block.size)) return (block.memory = PageRuns::take(block.size)) != nullptr;
    Slab* slab = slabs_.with_room(block.size);
    if (slab == nullptr) {
      std::byte* const memory = PageRuns::take(page());
      if (memory == nullptr) return false;
      try {
        slab = &slabs_.add(memory, page(), block.size, page() / block.size);
      } catch (...) {
        PageRuns::give_back(memory, page());
        throw;
      }
    }
    slabs_.take(*slab, block);
    return true;
  }

  void give_back(const Block& block) noexcept {
    if (!is_small(block.size)) return PageRuns::give_back(block.memory, block.size);
    if (const Slab& slab = slabs_.give_back(block); slab.used == 0) {
      PageRuns::give_back(slab.memory, page());
      slabs_.remove(slab);
    }
  }

  /// What must be freed before `take` or `renew` can succeed.
  std::size_t missing_for(const Block& block) const {
    if (!is_small(block.size)) return block.size - std::min(block.size, free_bytes());
    return slabs_.with_room(block.size) != nullptr || free_bytes() >= page() ? 0 : block.size;
  }
  /// Returns false, since the block must wait for the unmapping.
  bool renew(const Block& block) {
    PageRuns::renew(footprint(block.size, 0));
    return false;
  }

  // For BlockPlacer's choice of a block to replace ------------------------------------------------

  static bool may_grow(const Block&) { return true; }
  static std::size_t replacement_candidates(std::size_t blocks) {
    return std::min<std::size_t>(64, blocks / 2);
  }
  static std::uint16_t patience() { return 512; }
  Fit fit(const Block& victim, const Block& block) const {
    if (victim.size == block.size) return Fit::tight;
    const std::size_t margin = block.size / 32;
    if (is_small(victim.size) || victim.size + margin < block.size) return Fit::none;
    if (victim.size > block.size + margin) return Fit::none;
    return hole_after(victim.memory, victim.size) >= block.size ? Fit::tight : Fit::none;
  }
  static void for_each_slab_mate(const Block&, auto) {}

 private:
  /// About the size of a block's record, so that the records cannot outgrow the budget by much.
  static constexpr std::uint64_t least_slot_bytes = 256;

  Slabs slabs_;
};

}  // namespace spillway::detail
