// The arithmetic of each rule, for one element. `apply` takes any type of number that has + - * /
// and sqrt, and mixes with float. It is constexpr so that nvcc compiles it for the device too.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

#include <spillway/core/error.hpp>
#include <spillway/optim/detail/exact.hpp>
#include <spillway/optim/rules.hpp>

namespace spillway::detail {

inline constexpr std::size_t max_states = 2;

inline void check_setting(const char* rule, const char* name, double value,
                          bool below_one = false) {
  if (is_finite(value) && value >= 0 && (!below_one || value < 1)) return;
  fail(Errc::invalid_argument, rule, ": ", name, " is ", value, ", but must be at least 0 and ",
       below_one ? "below 1" : "finite");
}

/// A rule's factors for one update of one parameter, in which gradients are multiplied by `scale`.
/// `count` is how many updates its state has had, this one included. Make it under a FloatMode.
///
/// A count is stored in the form that `to_stored` gives it after `steps` steps. That is 0 in the
/// usual case, which so takes no memory and no write, and is what a checkpoint without counts
/// means.
template <class Rule>
class Kernel;

template <>
class Kernel<AdamW> {
 public:
  static constexpr std::array state_names{"exp_avg", "exp_avg_sq"};
  static constexpr const char* count_name = "missed_steps";

  static void check(const AdamW& rule) {
    check_setting("AdamW", "learning_rate", rule.learning_rate);
    check_setting("AdamW", "beta1", rule.beta1, true);
    check_setting("AdamW", "beta2", rule.beta2, true);
    check_setting("AdamW", "epsilon", rule.epsilon);
    check_setting("AdamW", "weight_decay", rule.weight_decay);
  }

  static constexpr std::size_t states(const AdamW& = {}) { return 2; }

  static std::uint64_t to_stored(std::uint64_t count, std::uint64_t steps) { return steps - count; }
  template <class StateIsZero>
  static std::uint64_t from_stored(std::uint64_t missed, std::uint64_t steps, StateIsZero) {
    return steps - std::min(steps, missed);
  }

  Kernel(const AdamW& rule, std::uint64_t count, double scale)
      : scale_(to_float(scale)),
        decay_(to_float(1 - ExactDouble(rule.learning_rate) * rule.weight_decay)),
        mean_gain_(to_float(1 - ExactDouble(rule.beta1))),
        square_gain_(to_float(1 - ExactDouble(rule.beta2))),
        beta2_(to_float(rule.beta2)),
        epsilon_(to_float(rule.epsilon)),
        rate_(to_float(rule.learning_rate / bias(rule.beta1, count))),
        unbias_root_(to_float(1 / sqrt(bias(rule.beta2, count)))) {}

  template <class Number>
  [[gnu::always_inline]] constexpr void apply(Number& weight, Number& gradient, Number& mean,
                                              Number& square) const {
    gradient = gradient * scale_;
    mean = mean + (gradient - mean) * mean_gain_;
    square = square * beta2_ + gradient * square_gain_ * gradient;
    weight = weight * decay_ - mean * rate_ / (sqrt(square) * unbias_root_ + epsilon_);
  }

 private:
  static ExactDouble bias(const ExactDouble& beta, std::uint64_t count) {
    return 1 - ExactDouble(std::pow(beta.value, ExactDouble(static_cast<double>(count)).value));
  }

  float scale_, decay_, mean_gain_, square_gain_, beta2_, epsilon_, rate_, unbias_root_;
};

template <>
class Kernel<Sgd> {
 public:
  static constexpr std::array state_names{"momentum_buffer"};
  static constexpr const char* count_name = "has_momentum";

  static void check(const Sgd& rule) {
    check_setting("Sgd", "learning_rate", rule.learning_rate);
    check_setting("Sgd", "momentum", rule.momentum);
    check_setting("Sgd", "dampening", rule.dampening);
    check_setting("Sgd", "weight_decay", rule.weight_decay);
    if (rule.nesterov && (rule.momentum == 0 || rule.dampening != 0)) {
      fail(Errc::invalid_argument, "Sgd: nesterov needs a momentum above 0 and no dampening");
    }
  }

  static std::size_t states(const Sgd& rule) { return rule.momentum == 0 ? 0 : 1; }
  constexpr std::size_t states() const { return states_; }

  /// Only the first update differs from the rest.
  static std::uint64_t to_stored(std::uint64_t count, std::uint64_t) { return count == 0 ? 0 : 1; }
  template <class StateIsZero>
  static std::uint64_t from_stored(std::uint64_t started, std::uint64_t, StateIsZero is_zero) {
    return started == 0 && is_zero() ? 0 : 1;
  }

  Kernel(const Sgd& rule, std::uint64_t count, double scale)
      : scale_(to_float(scale)),
        penalty_(to_float(rule.weight_decay)),
        momentum_(to_float(rule.momentum)),
        gain_(to_float(1 - ExactDouble(rule.dampening))),
        rate_(to_float(rule.learning_rate)),
        states_(states(rule)),
        decays_(rule.weight_decay != 0),
        continues_(states_ != 0 && count > 1),
        nesterov_(rule.nesterov) {}

  template <class Number>
  [[gnu::always_inline]] constexpr void apply(Number& weight, Number& gradient, Number& velocity,
                                              Number&) const {
    gradient = gradient * scale_;
    if (decays_) gradient = gradient + weight * penalty_;  // An infinite weight times 0 is NaN.
    velocity = continues_ ? velocity * momentum_ + gradient * gain_ : gradient;
    weight = weight - (nesterov_ ? gradient + velocity * momentum_ : velocity) * rate_;
  }

 private:
  float scale_, penalty_, momentum_, gain_, rate_;
  std::size_t states_;
  bool decays_, continues_, nesterov_;
};

}  // namespace spillway::detail
