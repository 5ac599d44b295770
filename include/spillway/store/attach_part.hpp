// Attaches one rank's part of a tensor where it lies in the file of the whole.
#pragma once

#include <algorithm>
#include <vector>

#include <spillway/shard/detail/runs.hpp>
#include <spillway/store/types.hpp>

namespace spillway {

/// The extents of `rank`'s part of a tensor that lies whole, in row-major order, at `offset`.
inline std::vector<FileExtent> extents_of_part(const Layout& layout, int rank,
                                               const std::filesystem::path& path,
                                               std::uint64_t offset) {
  for (const Placement& placement : layout.placements()) {
    if (!std::holds_alternative<Partial>(placement)) continue;
    detail::fail(Errc::invalid_argument, "a file holds no terms of ", to_string(layout),
                 "; use Replicate in place of Partial");
  }
  struct Run {
    std::size_t to, from, bytes;
  };
  std::vector<Run> all;
  for (const LayoutPiece& piece : layout.pieces(rank)) {
    detail::Runs runs(layout.dtype(), {piece.box.sizes, piece.box.offsets, piece.local_offsets},
                      layout.shape(), layout.local_shape(rank));
    for (; !runs.ended(); runs.advance(runs.bytes()))
      all.push_back({runs.to(), runs.from(), runs.bytes()});
  }
  std::sort(all.begin(), all.end(), [](const Run& a, const Run& b) { return a.to < b.to; });
  std::vector<FileExtent> extents;
  for (const Run& run : all) {
    const std::uint64_t at = offset + run.from;
    FileExtent* const last = extents.empty() ? nullptr : &extents.back();
    if (last != nullptr && last->count == 1 && at > last->offset) last->stride = at - last->offset;
    if (last != nullptr && last->bytes == run.bytes &&
        last->offset + last->count * last->stride == at) {
      ++last->count;
    } else {
      extents.push_back({path, at, run.bytes});
    }
  }
  return extents;
}

/// Attaches that part as a tensor of its own. Nothing is copied, and nothing goes to swap.
template <class Store>
TensorId attach_part(Store& store, std::string_view name, const Layout& layout, int rank,
                     const std::filesystem::path& path, std::uint64_t offset,
                     const AttachOptions& options = {}) {
  return store.attach(name, layout.dtype(), layout.local_shape(rank),
                      extents_of_part(layout, rank, path, offset), options);
}

}  // namespace spillway
