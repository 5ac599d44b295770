// What a rank's part under one layout shares with a rank's part under another.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include <range/v3/view/cartesian_product.hpp>

#include <spillway/shard/detail/index_runs.hpp>
#include <spillway/shard/detail/runs.hpp>

namespace spillway::detail {

/// A rank's part, as the runs of indices that it holds on each dim.
using HeldRuns = std::vector<std::vector<IndexRange>>;

inline HeldRuns held_runs(const Layout& layout, int rank) {
  HeldRuns held(layout.shape().rank());
  for (std::size_t dim = 0; dim < held.size(); ++dim) held[dim] = layout.runs(rank, dim);
  return held;
}

/// None is empty.
inline std::vector<Overlap> overlaps_of(const HeldRuns& from, const HeldRuns& to) {
  constexpr std::array<std::int64_t, Shape::max_rank> zeros{};
  const Shape origin(std::span<const std::int64_t>(zeros.data(), from.size()));
  std::vector<Overlap> overlaps{{origin, origin, origin}};
  for (std::size_t dim = 0; dim < from.size(); ++dim) {
    const std::vector<Overlap> coarser = std::exchange(overlaps, {});
    const std::vector<SharedRun> shared = shared_runs(from[dim], to[dim]);
    for (const auto& [box, run] : ranges::views::cartesian_product(coarser, shared)) {
      overlaps.push_back({box.sizes.with(dim, run.size), box.from_offsets.with(dim, run.from_at),
                          box.to_offsets.with(dim, run.to_at)});
    }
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
    const std::int64_t held = elements_in(overlaps_of(held_runs(from, rank), held_runs(to, rank)));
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
