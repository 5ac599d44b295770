// What keeps a tensor that grows by a row at a time in few pieces.
#pragma once

#include <vector>

#include <spillway/store/detail/tier/tier_blocks.hpp>

namespace spillway::detail {

/// Makes a ready block the holder of what smaller blocks within it have changed, so that those can
/// go. It also takes over many small pieces at its end, which then go to swap as one.
template <class Blocks>
void join_pieces(Blocks& blocks, Block& block) noexcept {
  constexpr std::uint64_t small_bytes = 64_KiB;
  constexpr std::size_t many = 8;
  Tensor& tensor = *block.tensor;
  with_memory([&] {
    std::vector<Extent> taken;
    Extent tail;
    std::size_t tail_pieces = 0;
    tensor.contents.for_each(block.range, [&](Extent piece, const ExtentMap::Contents& found) {
      const Block* const other = found.changed;
      const bool within = other != nullptr && other != &block && other->side == block.side &&
                          overlap_of(other->range, block.range) == other->range;
      if (within) taken.push_back(piece);
      const bool swapped = other == nullptr && found.home.kind == Home::Kind::swap;
      if (piece.bytes >= small_bytes || !(within || swapped || other == &block)) {
        tail_pieces = 0;
      } else {
        tail = tail_pieces == 0 ? piece : Extent{tail.offset, tail.bytes + piece.bytes};
        tail_pieces += swapped || tail_pieces == 0 ? 1U : 0U;
      }
    });
    if (tail_pieces >= many) taken.push_back(tail);
    for (const Extent piece : taken) tensor.contents.assign(piece, {&block});
  });
  tensor.for_each_overlap(block.side, block.range, [&](Block& other) {
    if (other.kept_by != nullptr) blocks.set_intent(other, Intent::cache);
    blocks.settle(other);
  });
  blocks.drop_smaller_copies(block);
}

}  // namespace spillway::detail
