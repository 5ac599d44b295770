// An optimizer's work as jobs for an accelerator's kernels, with the bits that the host's loops
// give.
#pragma once

#include <bit>

#include <spillway/accel/detail/kernel_jobs.hpp>
#include <spillway/optim/detail/arithmetic.hpp>
#include <spillway/optim/detail/square_sum.hpp>

namespace spillway::detail {

/// A float whose operations treat subnormal numbers as zero, just as x86 does under a FloatMode.
template <class Ops>
struct FlushedFloat {
  float value = 0;

  constexpr FlushedFloat() = default;
  constexpr FlushedFloat(float from) : value(from) {}  // NOLINT(google-explicit-constructor)

  friend constexpr FlushedFloat operator+(FlushedFloat a, FlushedFloat b) {
    return flushed(Ops::add(flushed(a.value), flushed(b.value)));
  }
  friend constexpr FlushedFloat operator-(FlushedFloat a, FlushedFloat b) {
    return a + std::bit_cast<float>(std::bit_cast<std::uint32_t>(b.value) ^ sign);
  }
  friend constexpr FlushedFloat operator*(FlushedFloat a, FlushedFloat b) {
    return scaled<true>(flushed(a.value), flushed(b.value));
  }
  friend constexpr FlushedFloat operator/(FlushedFloat a, FlushedFloat b) {
    return scaled<false>(flushed(a.value), flushed(b.value));
  }
  friend constexpr FlushedFloat sqrt(FlushedFloat a) { return Ops::root(flushed(a.value)); }

 private:
  static constexpr std::uint32_t sign = 0x80000000;
  static constexpr std::uint32_t least_normal = 0x00800000;

  static constexpr std::uint32_t size_of(float x) {
    return std::bit_cast<std::uint32_t>(x) & ~sign;
  }
  static constexpr float zero_like(float x) {
    return std::bit_cast<float>(std::bit_cast<std::uint32_t>(x) & sign);
  }
  static constexpr float flushed(float x) { return size_of(x) < least_normal ? zero_like(x) : x; }

  /// x86 rounds to 24 bits before it looks whether a result is too small. So it flushes some that
  /// the coarser rounding of subnormal numbers takes up to the least normal one.
  template <bool Multiplies>
  static constexpr float scaled(float a, float b) {
    const float result = Multiplies ? Ops::multiply(a, b) : Ops::divide(a, b);
    if (size_of(result) != least_normal) return flushed(result);
    const float twice =
        Multiplies ? Ops::multiply(Ops::add(a, a), b) : Ops::divide(Ops::add(a, a), b);
    return size_of(twice) < 2 * least_normal ? zero_like(result) : result;
  }
};

/// What `update_elements` does, for one element.
template <class Rule>
struct UpdateElement {
  enum Array : std::uint8_t { weights, gradients, halves, states };

  Kernel<Rule> kernel;
  FloatFormat gradient_format;
  FloatFormat half_format;
  bool refresh_master;

  template <class Ops>
  constexpr void operator()(Ops, const KernelArrays& arrays, std::size_t i) const {
    const auto floats = [&](std::size_t array) { return static_cast<float*>(arrays[array].data); };
    const bool has_master = arrays[halves].data != nullptr;
    FlushedFloat<Ops> weight = floats(weights)[i];
    if (has_master && refresh_master &&
        half_format.half_of(weight.value) != static_cast<std::uint16_t*>(arrays[halves].data)[i]) {
      weight = half_format.load(arrays[halves], i);
    }
    FlushedFloat<Ops> gradient = gradient_format.load(arrays[gradients], i);
    FlushedFloat<Ops> first = kernel.states() > 0 ? floats(states)[i] : 0;
    FlushedFloat<Ops> second = kernel.states() > 1 ? floats(states + 1)[i] : 0;
    kernel.apply(weight, gradient, first, second);
    floats(weights)[i] = weight.value;
    if (kernel.states() > 0) floats(states)[i] = first.value;
    if (kernel.states() > 1) floats(states + 1)[i] = second.value;
    if (has_master) half_format.store(arrays[halves], i, weight.value);
  }
};

/// Sums the squares of one stretch of the first array into a double of the second, in the order
/// that SquareSum has.
struct SumSquares {
  FloatFormat format;
  std::size_t elements;
  std::size_t group_elements;
  std::size_t first_stretch = 0;

  constexpr std::size_t stretches_in_group() const {
    return (group_elements + SquareSum::stretch - 1) / SquareSum::stretch;
  }
  constexpr std::size_t stretches() const {
    return (elements + group_elements - 1) / group_elements * stretches_in_group();
  }

  template <class Ops>
  constexpr void operator()(Ops, const KernelArrays& arrays, std::size_t i) const {
    constexpr std::size_t run = 16;
    const std::size_t group = (first_stretch + i) / stretches_in_group() * group_elements;
    std::size_t at = group + (first_stretch + i) % stretches_in_group() * SquareSum::stretch;
    const std::size_t end =
        std::min(std::min(at + SquareSum::stretch, group + group_elements), elements);
    const auto square = [&](std::size_t index) {
      const double value = Ops::widen(format.load(arrays[0], index));
      return value * value;
    };
    std::array<double, run> sums{};
    for (; at + run <= end; at += run) {
      for (std::size_t lane = 0; lane < run; ++lane) sums[lane] += square(at + lane);
    }
    const auto fold = [&](std::size_t lane) {
      return (sums[lane] + sums[lane + 4]) + (sums[lane + 8] + sums[lane + 12]);
    };
    double sum = (fold(0) + fold(1)) + (fold(2) + fold(3));
    for (; at < end; ++at) sum += square(at);
    static_cast<double*>(arrays[1].data)[i] = sum;
  }
};

}  // namespace spillway::detail
