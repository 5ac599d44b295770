#pragma once

#include <optional>
#include <string>
#include <vector>

#include <spillway/optim/tiling.hpp>

namespace spillway {

struct SaveOptions {
  /// How many checkpoints to leave, this one among them. Older ones go once it is durable.
  std::size_t keep = unlimited;
  /// Saved too: buffers and frozen weights, say.
  std::vector<TiledTensor> extra_tensors{};
};

struct LoadOptions {
  std::vector<TiledTensor> extra_tensors{};
  /// Lets the checkpoint hold more than is loaded, as to take only the weights of a training run.
  bool subset = false;
  /// Whose TrainingState to take, where the ranks that saved had different ones. By default each
  /// rank gets its own, and so there must be as many as there were.
  std::optional<std::size_t> state_of_rank{};
  /// As for `list_safetensors`.
  std::string variant{};
};

}  // namespace spillway
