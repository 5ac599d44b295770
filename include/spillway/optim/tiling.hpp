#pragma once

#include <cstdint>

#include <spillway/store/detail/tier/tiles.hpp>

namespace spillway {

/// A tensor, and the ranges that its owner leases it by. Ranges that overlap without being the same
/// cost a copy, so whoever sweeps over the tensor uses these too.
struct TiledTensor {
  TensorId id{};
  std::int64_t tile_rows = 0;  ///< Of each range but the last. 0 leaves the choice to the sweep.
};

}  // namespace spillway
