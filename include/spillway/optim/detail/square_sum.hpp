// A sum of squares whose bits do not depend on tiles, threads or order. A tensor is cut into groups
// of rows by its shape alone; each group is summed in a fixed order, and groups are added exactly.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

#include <spillway/optim/detail/lanes.hpp>

namespace spillway::detail {

/// The rows in a group: a power of two, so that engines' tiles tend to hold whole groups.
constexpr std::int64_t group_rows(std::int64_t row_elements) {
  std::int64_t rows = 1;
  while (row_elements != 0 && rows * row_elements < 256) rows *= 2;
  return rows;
}

class SquareSum {
 public:
  /// A group is summed in stretches of this many elements, so it may be cut at their ends.
  static constexpr std::size_t stretch = 2048;

  /// Adds the squares of one group. This and `value` need a FloatMode that keeps subnormals.
  void add_group(const FloatArray<const std::byte>& values, std::size_t first, std::size_t count) {
    std::array<float, stretch> spare;
    for (std::size_t at = 0; at < count; at += spare.size()) {
      const std::size_t size = std::min(spare.size(), count - at);
      add(sum_squares(values.widened(first + at, {spare.data(), size}), size));
    }
  }

  /// Takes the sum of one stretch.
  void add(double sum) {
    if (!is_finite(sum)) not_finite_ += sum;
    if (!is_finite(sum) || sum == 0) return;
    const auto bits = std::bit_cast<std::uint64_t>(sum);
    constexpr std::uint64_t leading_one = std::uint64_t{1} << 52;
    const std::uint64_t mantissa = bits % leading_one + leading_one;
    const std::uint64_t place = (bits >> 52) - (1023 + least_exponent);
    const std::uint64_t shift = place % digit_bits;
    const std::uint64_t upper = mantissa >> (digit_bits - shift);
    digits_[place / digit_bits] += (mantissa << shift) & digit_mask;
    digits_[place / digit_bits + 1] += upper & digit_mask;
    digits_[place / digit_bits + 2] += upper >> digit_bits;
  }

  void merge(const SquareSum& other) {
    merge_non_finite(other);
    std::uint64_t carry = 0;
    for (std::size_t i = 0; i < digits_.size(); ++i) {
      carry += digits_[i] + other.digits_[i];
      digits_[i] = carry & digit_mask;
      carry >>= digit_bits;
    }
  }

  void merge_non_finite(const SquareSum& other) { not_finite_ += other.not_finite_; }

  /// Doubles have room for any sum of squared floats, so this is false only if a value was not
  /// finite.
  bool finite() const { return is_finite(not_finite_); }

  double value() const {
    SquareSum carried;
    carried.merge(*this);
    ExactDouble total = not_finite_;
    for (std::size_t i = 0; i < digits_.size(); ++i) {
      total = total + std::ldexp(static_cast<double>(carried.digits_[i]),
                                 static_cast<int>(i * digit_bits) + least_exponent - 52);
    }
    return total.value;
  }

 private:
  static constexpr int least_exponent = -298;  // That of the smallest float, squared.
  static constexpr unsigned digit_bits = 32;
  static constexpr std::uint64_t digit_mask = 0xFFFFFFFF;

  /// The CPU does not see past the end of a group by itself. The address may lie outside the array.
  static void fetch_ahead_of(const float* value) {
    const std::uintptr_t ahead = reinterpret_cast<std::uintptr_t>(value) + 4096;
    __builtin_prefetch(reinterpret_cast<const void*>(ahead));  // NOLINT(performance-no-int-to-ptr)
  }

  /// A float's square is exact in a double, so a fused multiply-add changes nothing. SumSquares
  /// has the same order, for a device.
  static double sum_squares(const float* values, std::size_t count) {
    double total = 0;
    run_widest([values, count, &total]<class Lanes>(Lanes) {
      using Doubles = typename Lanes::Doubles;
      constexpr std::size_t run = 16, width = sizeof(Doubles) / sizeof(double);
      Doubles sums[run / width]{};
      std::size_t at = 0;
      for (; at + run <= count; at += run) {
        fetch_ahead_of(values + at);
#ifndef __CUDACC__
#pragma GCC unroll 8
#endif
        for (std::size_t i = 0; i < run / width; ++i) {
          Doubles wide;
          Lanes::widen(wide, values + at + i * width);
          Lanes::hide(sums[i] += wide * wide);
        }
      }
      constexpr std::size_t next = 4 / width;  // Any width folds into the same four sums.
      Doubles folded[next];
      for (std::size_t i = 0; i < next; ++i) {
        Lanes::hide(sums[i] += sums[i + next]);
        Lanes::hide(sums[i + 2 * next] += sums[i + 3 * next]);
        Lanes::hide(folded[i] = sums[i] + sums[i + 2 * next]);
      }
      const auto lane = [&](std::size_t i) { return ExactDouble(folded[i / width][i % width]); };
      ExactDouble sum = (lane(0) + lane(1)) + (lane(2) + lane(3));
      for (; at < count; ++at) sum = sum + double(values[at]) * double(values[at]);
      total = sum.value;
    });
    return total;
  }

  /// A fixed-point number, lowest digit first. Carries wait in the upper halves until a merge.
  std::array<std::uint64_t, 22> digits_{};
  double not_finite_ = 0;
};

}  // namespace spillway::detail
