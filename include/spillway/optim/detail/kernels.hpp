// The arithmetic of each rule. An element's result never depends on where a range begins or ends.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>

#include <spillway/optim/detail/lanes.hpp>
#include <spillway/optim/rules.hpp>

namespace spillway::detail {

inline constexpr std::size_t max_states = 2;

/// Throws unless 0 <= value < limit.
inline void check_setting(const char* rule, const char* name, double value,
                          double limit = std::numeric_limits<double>::infinity()) {
  if (value >= 0 && value < limit) return;
  fail(Errc::invalid_argument, rule, ": ", name, " is ", value, ", but must be at least 0 and ",
       std::isinf(limit) ? "finite" : concat("below ", limit));
}

/// A rule's factors for one step, counted from 1, in which gradients are multiplied by `scale`.
template <class Rule>
class Kernel;

template <>
class Kernel<AdamW> {
 public:
  static constexpr std::array state_names{"exp_avg", "exp_avg_sq"};

  static void check(const AdamW& rule) {
    check_setting("AdamW", "learning_rate", rule.learning_rate);
    check_setting("AdamW", "beta1", rule.beta1, 1);
    check_setting("AdamW", "beta2", rule.beta2, 1);
    check_setting("AdamW", "epsilon", rule.epsilon);
    check_setting("AdamW", "weight_decay", rule.weight_decay);
  }

  Kernel(const AdamW& rule, std::uint64_t step, double scale)
      : scale_(static_cast<float>(scale)),
        decay_(static_cast<float>(1 - rule.learning_rate * rule.weight_decay)),
        mean_gain_(static_cast<float>(1 - rule.beta1)),
        square_gain_(static_cast<float>(1 - rule.beta2)),
        beta2_(static_cast<float>(rule.beta2)),
        epsilon_(static_cast<float>(rule.epsilon)),
        rate_(static_cast<float>(rule.learning_rate / bias(rule.beta1, step))),
        unbias_root_(static_cast<float>(1 / std::sqrt(bias(rule.beta2, step)))) {}

  static constexpr std::size_t states() { return 2; }

  template <class Lanes, class Floats>
  [[gnu::always_inline]] void apply(Floats& weight, Floats& gradient, Floats& mean,
                                    Floats& square) const {
    gradient *= scale_;
    mean += (gradient - mean) * mean_gain_;
    square = square * beta2_ + gradient * square_gain_ * gradient;
    Floats root = square;
    Lanes::take_root(root);
    weight = weight * decay_ - mean * rate_ / (root * unbias_root_ + epsilon_);
  }

 private:
  static double bias(double beta, std::uint64_t step) {
    return 1 - std::pow(beta, static_cast<double>(step));
  }

  float scale_, decay_, mean_gain_, square_gain_, beta2_, epsilon_, rate_, unbias_root_;
};

template <>
class Kernel<Sgd> {
 public:
  static constexpr std::array state_names{"momentum_buffer"};

  static void check(const Sgd& rule) {
    check_setting("Sgd", "learning_rate", rule.learning_rate);
    check_setting("Sgd", "momentum", rule.momentum);
    check_setting("Sgd", "dampening", rule.dampening);
    check_setting("Sgd", "weight_decay", rule.weight_decay);
    if (rule.nesterov && (rule.momentum == 0 || rule.dampening != 0)) {
      fail(Errc::invalid_argument, "Sgd: nesterov needs a momentum above 0 and no dampening");
    }
  }

  Kernel(const Sgd& rule, std::uint64_t step, double scale)
      : scale_(static_cast<float>(scale)),
        penalty_(static_cast<float>(rule.weight_decay)),
        momentum_(static_cast<float>(rule.momentum)),
        gain_(step == 1 || rule.momentum == 0 ? 1 : static_cast<float>(1 - rule.dampening)),
        rate_(static_cast<float>(rule.learning_rate)),
        nesterov_(rule.nesterov) {}

  std::size_t states() const { return momentum_ == 0 ? 0 : 1; }

  template <class Lanes, class Floats>
  [[gnu::always_inline]] void apply(Floats& weight, Floats& gradient, Floats& velocity,
                                    Floats&) const {
    gradient = gradient * scale_ + weight * penalty_;
    velocity = velocity * momentum_ + gradient * gain_;
    if (nesterov_) {
      weight -= (gradient + velocity * momentum_) * rate_;
    } else {
      weight -= velocity * rate_;
    }
  }

 private:
  float scale_, penalty_, momentum_, gain_, rate_;
  bool nesterov_;
};

/// Arrays of one length. Only the first `states()` of the states are used.
struct Streams {
  float* weights = nullptr;
  const float* gradients = nullptr;
  std::array<float*, max_states> states{};
};

/// Updates `count` elements, which fill whole vectors.
template <class Lanes, class Rule>
[[gnu::always_inline]] inline void update_vectors(const Kernel<Rule>& shared,
                                                  const Streams& streams, std::size_t count) {
  using Floats = typename Lanes::Floats;
  const Kernel<Rule> kernel = shared;  // Copies, which the stores below cannot alias.
  const auto [weights, gradients, states] = streams;
  for (std::size_t at = 0; at < count; at += sizeof(Floats) / sizeof(float)) {
    Floats weight, gradient, first{}, second{};
    std::memcpy(&weight, weights + at, sizeof weight);
    std::memcpy(&gradient, gradients + at, sizeof gradient);
    if (kernel.states() > 0) std::memcpy(&first, states[0] + at, sizeof first);
    if (kernel.states() > 1) std::memcpy(&second, states[1] + at, sizeof second);
    kernel.template apply<Lanes>(weight, gradient, first, second);
    std::memcpy(weights + at, &weight, sizeof weight);
    if (kernel.states() > 0) std::memcpy(states[0] + at, &first, sizeof first);
    if (kernel.states() > 1) std::memcpy(states[1] + at, &second, sizeof second);
  }
}

/// Updates any number of elements. The last few are padded, and go through the same instructions.
template <class Rule>
void update_floats(const Kernel<Rule>& kernel, const Streams& streams, std::size_t count) {
  const auto run = [&](const Streams& some, std::size_t length) {
    run_widest([&]<class Lanes>(Lanes) { update_vectors<Lanes>(kernel, some, length); });
  };
  constexpr std::size_t widest = 8;
  const std::size_t rest = count % widest;
  const std::size_t whole = count - rest;
  run(streams, whole);
  if (rest == 0) return;

  std::array<float, widest> weights{}, gradients{};
  std::array<std::array<float, widest>, max_states> states{};
  std::copy_n(streams.weights + whole, rest, weights.data());
  std::copy_n(streams.gradients + whole, rest, gradients.data());
  for (std::size_t i = 0; i < kernel.states(); ++i) {
    std::copy_n(streams.states[i] + whole, rest, states[i].data());
  }
  run({weights.data(), gradients.data(), {states[0].data(), states[1].data()}}, widest);
  std::copy_n(weights.data(), rest, streams.weights + whole);
  for (std::size_t i = 0; i < kernel.states(); ++i) {
    std::copy_n(states[i].data(), rest, streams.states[i] + whole);
  }
}

/// One tile's memory.
struct TileMemory {
  float* weights = nullptr;  ///< The master copy, if the parameter is 16-bit.
  FloatArray<const std::byte> gradients{};
  std::array<float*, max_states> states{};
  FloatArray<std::byte> halves{};  ///< A 16-bit parameter, or null.
  bool fill_master = false;        ///< The master starts from the parameter.
};

/// Updates the elements from `first` up to `end`.
template <class Rule>
void update_elements(const Kernel<Rule>& kernel, const TileMemory& tile, std::size_t first,
                     std::size_t end) {
  std::array<float, 2048> spare;  // Conversions go by pieces that stay in the nearest cache.
  const bool converts = tile.halves.data != nullptr || tile.gradients.dtype != DType::f32;
  const std::size_t piece = converts ? spare.size() : end - first;
  for (std::size_t at = first; at < end; at += piece) {
    const std::size_t count = std::min(piece, end - at);
    const std::span weights(tile.weights + at, count);
    if (tile.fill_master) tile.halves.widened(at, weights);
    Streams streams{weights.data(),
                    tile.gradients.widened(at, {spare.data(), std::min(count, spare.size())})};
    for (std::size_t i = 0; i < kernel.states(); ++i) streams.states[i] = tile.states[i] + at;
    update_floats(kernel, streams, count);
    if (tile.halves.data != nullptr) tile.halves.narrow(at, weights);
  }
}

}  // namespace spillway::detail
