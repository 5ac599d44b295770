#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>

#include <spillway/shard/layout.hpp>

namespace spillway {

/// Placements as a policy: `StaticPlacements<Shard{0}, Replicate{}>`. The compiler checks their
/// count and dims against those of the mesh and the tensor.
template <auto... Each>
class StaticPlacements {
  static_assert((std::is_constructible_v<Placement, decltype(Each)> && ...),
                "spillway: a placement is Replicate, Shard, StridedShard, FusedShard or Partial");

  template <std::size_t TensorDims, class One>
  static constexpr bool fits(const One& placement) {
    if constexpr (requires { placement.dim; }) {
      constexpr auto dims = static_cast<int>(TensorDims);
      return placement.dim >= -dims && placement.dim < dims;
    } else {
      return true;
    }
  }

 public:
  /// For a tensor and a mesh whose sizes are known only at run time.
  template <std::size_t TensorDims, std::size_t MeshDims>
  static constexpr Placements checked() {
    static_assert(sizeof...(Each) == MeshDims,
                  "spillway: give one placement for each dim of the mesh");
    static_assert((fits<TensorDims>(Each) && ...),
                  "spillway: a placement cuts a dim that the tensor does not have");
    return {Each...};
  }

  /// `layout(DType::f32, {768, 3072}, {4, 2})`
  template <std::size_t TensorDims, std::size_t MeshDims>
  static constexpr Layout layout(DType dtype, const std::int64_t (&shape)[TensorDims],
                                 const std::int64_t (&mesh)[MeshDims]) {
    using Sizes = std::span<const std::int64_t>;
    return {dtype, Shape(Sizes(shape)), Shape(Sizes(mesh)), checked<TensorDims, MeshDims>()};
  }
};

}  // namespace spillway
