// GPT-2's parameters for training: each with its gradient, and cut into the same tiles for the
// forward pass, the backward pass and the optimizer.
#pragma once

#include <algorithm>
#include <vector>

#include <spillway/optim/tiling.hpp>

#include "gpt2/weights.hpp"

namespace gpt2 {

struct Parameter {
  struct Tile {
    TensorId weights;
    TensorId gradient;
    std::int64_t first_row = 0;
    std::int64_t rows = 0;
  };

  TensorId id;
  TensorId gradient;
  std::vector<Tile> tiles;
};

/// A layer norm, or y = x W + b.
struct Affine {
  Parameter weight;
  Parameter bias;
};

struct Parameters {
  struct Block {
    Affine attention_norm, query_key_value, attention_out, mlp_norm, mlp_in, mlp_out;
  };

  Parameter token_embedding;
  Parameter position_embedding;
  std::vector<Block> blocks;
  Affine final_norm;
  Parameter head;  ///< The token embedding again, where they are tied.

  std::vector<spillway::TiledTensor> all;  ///< Each once, in the order of the forward pass.
  std::int64_t largest_tile_elements = 0;
  std::size_t largest_tile_footprint = 0;
  std::size_t footprint = 0;  ///< Of this rank's part of all the tiles.
};

/// Adds the parameters to `optimizer`. Tiles depend on shapes and `most_bytes` alone.
template <class Store, class Optimizer>
Parameters add_parameters(Store& store, Optimizer& optimizer, const Config& config,
                          std::int64_t most_bytes) {
  Parameters model;
  const auto add = [&](TensorId id) {
    const spillway::Shape shape = store.info(id).shape;
    const std::int64_t columns = shape.elements(1);
    const std::int64_t most = std::max<std::int64_t>(16, most_bytes / (4 * columns) / 16 * 16);
    const std::int64_t count = shape.rank() == 1 ? 1 : (shape[0] + most - 1) / most;
    const std::int64_t each = ((shape[0] + count - 1) / count + 15) / 16 * 16;
    Parameter parameter{id, optimizer.add(id, {.tile_rows = each}), {}};
    for (std::int64_t first = 0; first < shape[0]; first += each) {
      const std::int64_t end = std::min(shape[0], first + each);
      parameter.tiles.push_back({store.rows(id, first, end),
                                 store.rows(parameter.gradient, first, end), first, end - first});
      const std::size_t footprint = store.footprint(parameter.tiles.back().weights);
      model.footprint += store.footprint(store.local(parameter.tiles.back().weights));
      model.largest_tile_footprint = std::max(model.largest_tile_footprint, footprint);
      model.largest_tile_elements = std::max(model.largest_tile_elements, (end - first) * columns);
    }
    model.all.push_back({id, each});
    return parameter;
  };
  const auto norm = [&](const Norm& found) { return Affine{add(found.weight), add(found.bias)}; };
  const auto linear = [&](const Linear& found) {
    return Affine{add(found.weight.whole), add(found.bias)};
  };

  const Weights weights = find_weights(store, config);
  model.token_embedding = add(weights.token_embedding.whole);
  model.position_embedding = add(weights.position_embedding);
  for (const Block& block : weights.blocks) {
    model.blocks.push_back({norm(block.attention_norm), linear(block.query_key_value),
                            linear(block.attention_out), norm(block.mlp_norm), linear(block.mlp_in),
                            linear(block.mlp_out)});
  }
  model.final_norm = norm(weights.final_norm);
  model.head = config.tied ? model.token_embedding : add(weights.head.whole);
  return model;
}

}  // namespace gpt2
