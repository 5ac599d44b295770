// The update rules. Their arithmetic and their defaults are those of torch.optim.
#pragma once

#include <spillway/version.hpp>

namespace spillway {

/// Adam with decoupled weight decay. It keeps two f32 values for each weight.
struct AdamW {
  double learning_rate = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 1e-2;
};

/// Stochastic gradient descent. With momentum it keeps one f32 value for each weight.
struct Sgd {
  double learning_rate = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;  ///< Added to the gradient, as an L2 penalty.
  bool nesterov = false;
};

}  // namespace spillway
