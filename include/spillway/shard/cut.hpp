// The cutting rule, and where a rank lies in a mesh.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include <spillway/core/error.hpp>
#include <spillway/core/shape.hpp>

namespace spillway {

/// Half-open.
struct IndexRange {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  constexpr std::int64_t size() const { return end - begin; }
  friend constexpr bool operator==(const IndexRange&, const IndexRange&) = default;
};

/// Part `index` of `items` cut into `parts`. Each has ceil(items / parts), rounded up to a multiple
/// of `unit`, so the last ones are short or empty: 5 over 4 is 2, 2, 1, 0. An empty part lies at
/// `items`.
constexpr IndexRange cut(std::int64_t items, std::int64_t parts, std::int64_t index,
                         std::int64_t unit = 1) {
  if (items < 0 || index < 0 || index >= parts || unit < 1) {
    detail::fail(Errc::invalid_argument, "cut: there is no part ", index, " of ", items,
                 " items cut into ", parts, " parts in units of ", unit);
  }
  if (items == 0) return {};
  const std::int64_t units = (items - 1) / unit + 1;
  const std::int64_t step = (units - 1) / parts + 1;
  const auto edge = [&](std::int64_t part) {
    return part > (units - 1) / step ? items : part * step * unit;
  };
  return {edge(index), edge(index + 1)};
}

/// A rectangular region of a tensor.
struct Box {
  Shape offsets{};
  Shape sizes{};

  friend constexpr bool operator==(const Box&, const Box&) = default;
};

namespace detail {

/// Ranks fill a mesh row-major.
constexpr std::int64_t mesh_coordinate(const Shape& mesh, std::int64_t rank, std::size_t dim) {
  return rank / mesh.elements(dim + 1) % mesh[dim];
}

/// The rank that differs from `rank` only in having `coordinate` on `dim`.
constexpr int mesh_neighbour(const Shape& mesh, int rank, std::size_t dim,
                             std::int64_t coordinate) {
  const std::int64_t steps = coordinate - mesh_coordinate(mesh, rank, dim);
  return static_cast<int>(rank + steps * mesh.elements(dim + 1));
}

constexpr void check_mesh_shape(const Shape& mesh) {
  if (mesh.rank() == 0 || mesh.elements() == 0 || mesh.elements() > INT32_MAX) {
    fail(Errc::invalid_argument, "a mesh needs at least one dim, and 1 to ", INT32_MAX,
         " ranks, but this one is ", to_string(mesh));
  }
}

}  // namespace detail
}  // namespace spillway
