// The loops that apply a rule on the CPU. An element's result never depends on where a range begins
// or ends.
#pragma once

#include <algorithm>
#include <array>

#include <spillway/optim/detail/arithmetic.hpp>
#include <spillway/optim/detail/lanes.hpp>

namespace spillway::detail {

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
  constexpr std::size_t bytes = sizeof(typename Lanes::Value);
  const Kernel<Rule> kernel = shared;  // Copies, which the stores below cannot alias.
  const auto [weights, gradients, states] = streams;
  for (std::size_t at = 0; at < count; at += bytes / sizeof(float)) {
    Exact<Lanes> weight, gradient, first, second;
    std::memcpy(&weight.value, weights + at, bytes);
    std::memcpy(&gradient.value, gradients + at, bytes);
    if (kernel.states() > 0) std::memcpy(&first.value, states[0] + at, bytes);
    if (kernel.states() > 1) std::memcpy(&second.value, states[1] + at, bytes);
    kernel.apply(weight, gradient, first, second);
    std::memcpy(weights + at, &weight.value, bytes);
    if (kernel.states() > 0) std::memcpy(states[0] + at, &first.value, bytes);
    if (kernel.states() > 1) std::memcpy(states[1] + at, &second.value, bytes);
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
  bool refresh_master = false;     ///< The parameter may have been written since the master was.
};

/// Updates the elements from `first` up to `end`.
template <class Rule>
void update_elements(const Kernel<Rule>& kernel, const TileMemory& tile, std::size_t first,
                     std::size_t end) {
  const FloatMode mode(FloatMode::Subnormals::zero);
  std::array<float, 2048> spare;  // Conversions go by pieces that stay in the nearest cache.
  const bool converts = tile.halves.data != nullptr || tile.gradients.dtype != DType::f32;
  const std::size_t piece = converts ? spare.size() : end - first;
  for (std::size_t at = first; at < end; at += piece) {
    const std::size_t count = std::min(piece, end - at);
    const std::span weights(tile.weights + at, count);
    if (tile.refresh_master) tile.halves.refresh(at, weights);
    Streams streams{weights.data(),
                    tile.gradients.widened(at, {spare.data(), std::min(count, spare.size())})};
    for (std::size_t i = 0; i < kernel.states(); ++i) streams.states[i] = tile.states[i] + at;
    update_floats(kernel, streams, count);
    if (tile.halves.data != nullptr) tile.halves.narrow(at, weights);
  }
}

}  // namespace spillway::detail
