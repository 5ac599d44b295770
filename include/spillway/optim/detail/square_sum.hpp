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
  /// Adds the squares of one group.
  void add_group(const FloatArray<const std::byte>& values, std::size_t first, std::size_t count) {
    std::array<float, 2048> spare;
    for (std::size_t at = 0; at < count; at += spare.size()) {
      const std::size_t size = std::min(spare.size(), count - at);
      add(sum_squares(values.widened(first + at, {spare.data(), size}), size));
    }
  }

  void merge(const SquareSum& other) {
    not_finite_ += other.not_finite_;
    std::uint64_t carry = 0;
    for (std::size_t i = 0; i < digits_.size(); ++i) {
      carry += digits_[i] + other.digits_[i];
      digits_[i] = carry & digit_mask;
      carry >>= digit_bits;
    }
  }

  /// Doubles have room for any sum of squared floats, so this is false only if a value was not
  /// finite.
  bool finite() const { return not_finite_ == 0; }

  double value() const {
    SquareSum carried;
    carried.merge(*this);
    double total = not_finite_;
    for (std::size_t i = 0; i < digits_.size(); ++i) {
      total += std::ldexp(static_cast<double>(carried.digits_[i]),
                          static_cast<int>(i * digit_bits) + least_exponent - 52);
    }
    return total;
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

  /// A float's square is exact in a double, so a fused multiply-add changes nothing.
  static double sum_squares(const float* values, std::size_t count) {
    double total = 0;
    run_widest([values, count, &total](auto) {
      using Doubles = double __attribute__((vector_size(32)));
      const auto add_four = [](Doubles& sum, const float* from) {
        const Doubles wide{double(from[0]), double(from[1]), double(from[2]), double(from[3])};
        sum += wide * wide;
      };
      Doubles a{}, b{}, c{}, d{};
      std::size_t at = 0;
      for (; at + 16 <= count; at += 16) {
        fetch_ahead_of(values + at);
        add_four(a, values + at);
        add_four(b, values + at + 4);
        add_four(c, values + at + 8);
        add_four(d, values + at + 12);
      }
      a = (a + b) + (c + d);
      double sum = (a[0] + a[1]) + (a[2] + a[3]);
      for (; at < count; ++at) sum += double(values[at]) * double(values[at]);
      total = sum;
    });
    return total;
  }

  void add(double sum) {
    if (!std::isfinite(sum)) not_finite_ += sum;
    if (!std::isfinite(sum) || sum == 0) return;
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

  /// A fixed-point number, lowest digit first. Carries wait in the upper halves until a merge.
  std::array<std::uint64_t, 22> digits_{};
  double not_finite_ = 0;
};

}  // namespace spillway::detail
