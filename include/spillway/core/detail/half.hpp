// The two 16-bit float formats, for code that must not bring in Eigen. Rounding is to nearest even.
// There are no branches but selects, so that loops over these vectorise.
#pragma once

#include <bit>
#include <cstdint>

#include <spillway/version.hpp>

namespace spillway::detail {

struct Bf16 {
  std::uint16_t bits;

  static constexpr Bf16 from(float value) {
    const auto word = std::bit_cast<std::uint32_t>(value);
    const bool nan = (word & 0x7FFFFFFF) > 0x7F800000;
    const std::uint32_t rounded = nan ? word | 0x400000 : word + 0x7FFF + ((word >> 16) & 1);
    return {static_cast<std::uint16_t>(rounded >> 16)};
  }
  constexpr float to_float() const { return std::bit_cast<float>(std::uint32_t{bits} << 16); }
};

struct F16 {
  std::uint16_t bits;

  static constexpr F16 from(float value) {
    const auto word = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t size = word & 0x7FFFFFFF;
    // Beside 0.5, a float's last bit is worth 2^-24: the step between subnormals.
    const std::uint32_t subnormal =
        std::bit_cast<std::uint32_t>(std::bit_cast<float>(size) + 0.5F) - 0x3F000000;
    const std::uint32_t normal = (size - rebias + 0xFFF + ((size >> 13) & 1)) >> 13;
    const std::uint32_t rest = size > 0x7F800000    ? 0x7E00
                               : size >= 0x47800000 ? 0x7C00
                               : size < 0x38800000  ? subnormal
                                                    : normal;
    return {static_cast<std::uint16_t>(((word >> 16) & 0x8000) | rest)};
  }
  constexpr float to_float() const {
    const std::uint32_t size = bits & 0x7FFFU;
    const auto subnormal = std::bit_cast<std::uint32_t>(static_cast<float>(size) * 0x1p-24F);
    const std::uint32_t rest = size >= 0x7C00  ? (size << 13) | 0x7F800000
                               : size < 0x0400 ? subnormal
                                               : (size << 13) + rebias;
    return std::bit_cast<float>(((bits & 0x8000U) << 16) | rest);
  }

  static constexpr std::uint32_t rebias = (127 - 15) << 23;
};

}  // namespace spillway::detail
