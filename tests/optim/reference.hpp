// The optimizers as published, in doubles. against_torch.py checks that this is torch.optim.
#pragma once

#include <algorithm>
#include <cmath>
#include <optional>
#include <vector>

#include <spillway/optim/rules.hpp>

namespace spillway::test::optim {

using Doubles = std::vector<double>;

template <class Rule>
struct Reference {
  struct Parameter {
    Doubles weights, first, second;
    std::size_t group = 0;
    std::optional<Doubles> gradient{};
    double count = 0;
  };

  void add(const Doubles& weights, std::size_t group) {
    parameters.push_back({weights, Doubles(weights.size()), Doubles(weights.size()), group});
  }

  /// Returns the norm. If that is not finite, it only drops the gradients.
  double step(double scale) {
    double squares = 0;
    for (const Parameter& parameter : parameters) {
      for (const double value : parameter.gradient.value_or(Doubles())) squares += value * value;
    }
    const double norm = std::sqrt(squares) * scale;
    scale *= std::min(1.0, max_norm / (norm + 1e-6));
    for (Parameter& parameter : parameters) {
      std::optional<Doubles> gradient = std::exchange(parameter.gradient, std::nullopt);
      if (!gradient || !std::isfinite(norm)) continue;
      for (double& value : *gradient) value *= scale;
      update(groups[parameter.group], parameter, *gradient);
    }
    if (std::isfinite(norm)) ++steps;
    return norm;
  }

  static void update(const AdamW& rule, Parameter& parameter, const Doubles& gradient) {
    auto& [weights, first, second, group, unused, count] = parameter;
    ++count;
    const double bias1 = 1 - std::pow(rule.beta1, count), bias2 = 1 - std::pow(rule.beta2, count);
    for (std::size_t i = 0; i < weights.size(); ++i) {
      weights[i] -= rule.learning_rate * rule.weight_decay * weights[i];
      first[i] = rule.beta1 * first[i] + (1 - rule.beta1) * gradient[i];
      second[i] = rule.beta2 * second[i] + (1 - rule.beta2) * gradient[i] * gradient[i];
      weights[i] -=
          rule.learning_rate * first[i] / bias1 / (std::sqrt(second[i] / bias2) + rule.epsilon);
    }
  }

  static void update(const Sgd& rule, Parameter& parameter, const Doubles& gradient) {
    for (std::size_t i = 0; i < gradient.size(); ++i) {
      double change = gradient[i] + rule.weight_decay * parameter.weights[i];
      if (double& buffer = parameter.first[i]; rule.momentum != 0) {
        buffer =
            parameter.count == 0 ? change : rule.momentum * buffer + (1 - rule.dampening) * change;
        change = rule.nesterov ? change + rule.momentum * buffer : buffer;
      }
      parameter.weights[i] -= rule.learning_rate * change;
    }
    if (rule.momentum != 0) ++parameter.count;
  }

  std::vector<Rule> groups;
  double max_norm = 0;
  std::vector<Parameter> parameters{};
  std::uint64_t steps = 0;
};

/// Relative where a value is above 1. A NaN counts as infinite.
inline double largest_error(const std::vector<float>& values, const Doubles& expected) {
  double largest = values.size() == expected.size() ? 0 : INFINITY;
  for (std::size_t i = 0; i < values.size() && i < expected.size(); ++i) {
    const double error = std::abs(values[i] - expected[i]) / std::max(1.0, std::abs(expected[i]));
    largest = std::max<double>(largest, std::isnan(error) ? INFINITY : error);
  }
  return largest;
}

}  // namespace spillway::test::optim
