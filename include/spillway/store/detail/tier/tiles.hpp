// How a tensor is cut into ranges of rows, so that it need not fit in memory.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <vector>

#include <spillway/store/types.hpp>

namespace spillway::detail {

/// Large enough for the drive's full speed, and small enough that many fit in the budget.
constexpr std::size_t default_tile_bytes(std::size_t budget_bytes) {
  return std::min(4_MiB, budget_bytes / 32);
}

/// As many rows as fit in `tile_bytes`, but at least enough to end on a whole block.
inline std::int64_t rows_in(std::size_t tile_bytes, const DType& dtype, const Shape& shape) {
  const std::int64_t width = std::max<std::int64_t>(1, shape.elements(1));
  const auto block = static_cast<std::int64_t>(dtype.block_elements());
  const std::int64_t least = block / std::gcd(block, width);
  const std::size_t groups = std::min(tile_bytes, 1024_GiB) / dtype.bytes(least * width);
  return least * std::max<std::int64_t>(1, static_cast<std::int64_t>(groups));
}

/// The ranges in order. A scalar is one, and a tensor with no elements has none.
template <class Store>
std::vector<TensorId> tiles_of(Store& store, TensorId id, std::int64_t tile_rows) {
  const Shape shape = store.info(id).shape;
  if (shape.elements() == 0) return {};
  if (shape.rank() == 0 || tile_rows >= shape[0]) return {id};
  std::vector<TensorId> tiles;
  for (std::int64_t first = 0; first < shape[0]; first += tile_rows) {
    tiles.push_back(store.rows(id, first, std::min(shape[0], first + tile_rows)));
  }
  return tiles;
}

/// This rank's part of each range, where it has one. The first is cut once more, so that all the
/// others begin on a multiple of `group_rows`, as `tile_rows` must be.
template <class Store>
std::vector<TensorId> local_tiles_of(Store& store, TensorId id, std::int64_t tile_rows,
                                     std::int64_t group_rows = 1) {
  const LocalPart part = store.local_part(id);
  const Shape shape = store.info(part.id).shape;
  if (!part.sharded || shape.elements() == 0) return tiles_of(store, part.id, tile_rows);
  std::vector<TensorId> tiles;
  for (std::int64_t first = 0, end = 0; first < shape[0]; first = end) {
    const std::int64_t row = part.first_row + first;
    const std::int64_t grid = row % group_rows == 0 ? tile_rows : group_rows;
    end = first + std::min(shape[0] - first, grid - row % grid);
    tiles.push_back(store.rows(part.id, first, end));
  }
  return tiles;
}

}  // namespace spillway::detail
