// GPT-2's parameters, as ids in a store.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include <spillway/store/types.hpp>

#include "gpt2/config.hpp"
#include "gpt2/floats.hpp"

namespace gpt2 {

using spillway::TensorId;

/// A matrix is used a tile of rows at a time, so none has to fit in memory. Tiles depend on shapes
/// alone, never on the budget: they fix the order of each sum, and so the bits of the result.
inline constexpr std::int64_t tile_bytes = 3 << 20;

inline constexpr const char* head_name = "lm_head.weight";

struct Tile {
  TensorId id;
  std::int64_t first_row = 0;
  std::int64_t rows = 0;
};

struct Tiled {
  TensorId whole;
  std::vector<Tile> tiles;
};

/// Equal tiles, of whole multiples of 16 rows, as large as `tile_bytes` allows.
template <class Store>
Tiled cut_into_tiles(Store& store, TensorId whole, std::int64_t rows, std::int64_t columns) {
  const std::int64_t most = std::max<std::int64_t>(16, tile_bytes / (4 * columns) / 16 * 16);
  const std::int64_t count = (rows + most - 1) / most;
  const std::int64_t each = ((rows + count - 1) / count + 15) / 16 * 16;
  Tiled tiled{whole, {}};
  for (std::int64_t first = 0; first < rows; first += each) {
    const std::int64_t end = std::min(rows, first + each);
    tiled.tiles.push_back({store.rows(whole, first, end), first, end - first});
  }
  return tiled;
}

struct Norm {
  TensorId weight;
  TensorId bias;
};

/// y = x W + b, with W stored as [in, out].
struct Linear {
  Tiled weight;
  TensorId bias;
};

struct Block {
  Norm attention_norm;
  Linear query_key_value;
  Linear attention_out;
  Norm mlp_norm;
  Linear mlp_in;
  Linear mlp_out;
};

struct Weights {
  Tiled token_embedding;
  TensorId position_embedding;
  std::vector<Block> blocks;
  Norm final_norm;
  Tiled head;  ///< The token embedding again, where they are tied.
  /// The most that is leased of them at once.
  std::size_t largest_lease_bytes = 0;
  bool has_16_bits = false;
};

template <class Store>
std::string name_prefix(Store& store) {
  return store.contains("transformer.wpe.weight") || store.contains("transformer.wte.weight")
             ? "transformer."
             : "";
}

/// Finds the parameters, with or without the `transformer.` prefix, and checks them.
template <class Store>
Weights find_weights(Store& store, const Config& config) {
  using spillway::Errc;
  using spillway::Error;
  const std::string prefix = name_prefix(store);
  Weights weights;
  const auto note = [&](std::size_t bytes) {
    weights.largest_lease_bytes = std::max(weights.largest_lease_bytes, bytes);
  };
  const auto find = [&](const std::string& name, spillway::Shape shape) {
    if (!store.contains(name)) {
      throw Error(Errc::unknown_tensor,
                  "the model has no tensor '" + name + "', which its config.json implies");
    }
    const spillway::TensorInfo info = store.info(store.find(name));
    if (!is_float(info.dtype)) {
      throw Error(Errc::mismatch, "'" + name + "' is " + std::string(info.dtype.name()) +
                                      ", but this program runs only f32, bf16 and f16");
    }
    if (info.shape != shape) {
      throw Error(Errc::mismatch, "'" + name + "' is " + to_string(info.shape) +
                                      ", but config.json implies " + to_string(shape));
    }
    weights.has_16_bits = weights.has_16_bits || info.dtype != spillway::DType::f32;
    return store.find(name);
  };
  const auto matrix = [&](const std::string& name, std::int64_t rows, std::int64_t columns) {
    Tiled tiled = cut_into_tiles(store, find(name, {rows, columns}), rows, columns);
    for (const Tile& tile : tiled.tiles) note(store.footprint(tile.id));
    return tiled;
  };
  const auto norm = [&](const std::string& name) {
    const Norm found{find(name + ".weight", {config.width}), find(name + ".bias", {config.width})};
    note(store.footprint(found.weight) + store.footprint(found.bias));
    return found;
  };
  const auto linear = [&](const std::string& name, std::int64_t in, std::int64_t out) {
    return Linear{matrix(name + ".weight", in, out), find(name + ".bias", {out})};
  };

  const std::int64_t width = config.width;
  weights.token_embedding = matrix(prefix + "wte.weight", config.vocabulary, width);
  weights.position_embedding = find(prefix + "wpe.weight", {config.positions, width});
  for (std::int64_t layer = 0; layer < config.layers; ++layer) {
    const std::string at = prefix + "h." + std::to_string(layer) + ".";
    weights.blocks.push_back({norm(at + "ln_1"), linear(at + "attn.c_attn", width, 3 * width),
                              linear(at + "attn.c_proj", width, width), norm(at + "ln_2"),
                              linear(at + "mlp.c_fc", width, config.inner),
                              linear(at + "mlp.c_proj", config.inner, width)});
  }
  weights.final_norm = norm(prefix + "ln_f");
  weights.head =
      config.tied ? weights.token_embedding : matrix(head_name, config.vocabulary, width);
  return weights;
}

}  // namespace gpt2
