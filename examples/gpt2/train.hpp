#pragma once

#include <span>
#include <string_view>

namespace gpt2 {

/// `spillway-gpt2 train`: a full fine-tune within a budget.
void train_command(std::span<const std::string_view> words);

}  // namespace gpt2
