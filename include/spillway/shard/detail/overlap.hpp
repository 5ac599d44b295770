// What a rank's part under one layout shares with a rank's part under another.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include <range/v3/view/cartesian_product.hpp>

#include <spillway/shard/detail/copy_box.hpp>
#include <spillway/shard/layout.hpp>

namespace spillway::detail {

/// A box that two local tensors share, and where it starts in each.
struct Overlap {
  Shape sizes;
  Shape from_offsets;
  Shape to_offsets;
};

inline std::optional<Overlap> overlap_of(const LayoutPiece& from, const LayoutPiece& to) {
  Overlap overlap{from.box.sizes, from.local_offsets, to.local_offsets};
  for (std::size_t dim = 0; dim < overlap.sizes.rank(); ++dim) {
    const std::int64_t from_begin = from.box.offsets[dim];
    const std::int64_t to_begin = to.box.offsets[dim];
    const std::int64_t begin = std::max(from_begin, to_begin);
    const std::int64_t end =
        std::min(from_begin + from.box.sizes[dim], to_begin + to.box.sizes[dim]);
    if (begin >= end) return std::nullopt;
    overlap = {overlap.sizes.with(dim, end - begin),
               overlap.from_offsets.with(dim, from.local_offsets[dim] + begin - from_begin),
               overlap.to_offsets.with(dim, to.local_offsets[dim] + begin - to_begin)};
  }
  return overlap;
}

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
