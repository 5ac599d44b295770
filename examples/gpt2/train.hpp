#pragma once

#include <functional>

#include "gpt2/options.hpp"

namespace gpt2 {

/// `spillway-gpt2 train`: a full fine-tune within a budget. It calls `parse` once the ranks have
/// met, so that a mistake which they all make is shown once.
void train_command(const std::function<TrainOptions()>& parse);

}  // namespace gpt2
