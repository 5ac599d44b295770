// Stands in for train.cpp in the demo's build, which it would make twice as long.
#include <stdexcept>

#include "gpt2/train.hpp"

void gpt2::train_command(const std::function<TrainOptions()>&) {
  throw std::runtime_error("this is the demo's build, which cannot train; run ./dev build first");
}
