// What a rank's part under one layout shares with a rank's part under another.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include <range/v3/view/cartesian_product.hpp>

#include <spillway/shard/detail/runs.hpp>

namespace spillway::detail {

inline std::vector<Overlap> overlaps_of(const std::vector<LayoutPiece>& from,
                                        const std::vector<LayoutPiece>& to) {
  std::vector<Overlap> overlaps;
  for (const auto& [held, wanted] : ranges::views::cartesian_product(from, to)) {
    if (const auto overlap = overlap_of(held, wanted)) overlaps.push_back(*overlap);
  }
  return overlaps;
}

inline std::int64_t elements_in(const std::vector<Overlap>& overlaps) {
  std::int64_t elements = 0;
  for (const Overlap& overlap : overlaps) elements += overlap.sizes.elements();
  return elements;
}

/// Whether every rank's part under `to` lies inside its own part under `from`.
inline bool narrows(const Layout& from, const Layout& to) {
  for (int rank = 0; rank < from.ranks(); ++rank) {
    const std::int64_t held = elements_in(overlaps_of(from.pieces(rank), to.pieces(rank)));
    if (held != to.local_shape(rank).elements()) return false;
  }
  return true;
}

inline void copy_overlaps(const std::vector<Overlap>& overlaps, const ConstTensorView& from,
                          const TensorView& to) {
  for (const Overlap& overlap : overlaps) {
    copy_box(to, overlap.to_offsets, from, overlap.from_offsets, overlap.sizes);
  }
}

}  // namespace spillway::detail
