// The flags of the commands. main.cpp describes each. An empty path was not given.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace gpt2 {

struct CommonOptions {
  std::string model;
  std::size_t budget_bytes = 0;
  std::string swap_dir;
  bool allow_swap_in_memory = false;
  std::string backend = "auto";
  std::string timeline;
  bool json = false;
};

struct GenerateOptions : CommonOptions {
  std::optional<std::string> prompt;
  std::vector<int> ids;
  int new_tokens = 0;
  std::string logits;
};

struct TrainOptions : CommonOptions {
  std::string text;
  std::string batches;
  std::uint32_t steps = 0;
  std::optional<int> batch;
  std::optional<int> tokens;
  std::optional<double> learning_rate;
  std::vector<double> betas;
  std::optional<double> epsilon;
  std::optional<double> weight_decay;
  std::optional<double> clip;
  std::string save;
  std::uint32_t save_every = 100;
  double timeout_seconds = 600;
  std::string resume;
  std::string sweep = "overlapped";
  bool on_demand = false;
};

}  // namespace gpt2
