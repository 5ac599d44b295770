// SHA-256 (FIPS 180-4), which the conformance data uses to record tensors.
#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace spillway::test {

/// The digest in lower-case hexadecimal.
inline std::string sha256(std::span<const std::byte> data) {
  // The standard's constants are the first 32 fraction bits of the roots of the first primes.
  const auto fraction = [](double root) {
    return static_cast<std::uint32_t>((root - std::floor(root)) * 0x1p32);
  };
  std::array<std::uint32_t, 8> hash{};
  std::array<std::uint32_t, 64> round_constants{};
  for (std::size_t found = 0, number = 2; found < round_constants.size(); ++number) {
    std::size_t divisor = 2;
    while (number % divisor != 0) ++divisor;
    if (divisor != number) continue;
    if (found < hash.size()) hash[found] = fraction(std::sqrt(static_cast<double>(number)));
    round_constants[found++] = fraction(std::cbrt(static_cast<double>(number)));
  }

  std::vector<std::byte> message(data.begin(), data.end());
  message.push_back(std::byte{0x80});
  while (message.size() % 64 != 56) message.push_back(std::byte{0});
  for (int shift = 56; shift >= 0; shift -= 8) {
    message.push_back(static_cast<std::byte>(std::uint64_t{data.size()} * 8 >> shift));
  }

  using std::rotr;
  for (std::size_t block = 0; block < message.size(); block += 64) {
    std::array<std::uint32_t, 64> words{};
    for (std::size_t i = 0; i < 64; ++i) {
      words[i / 4] = words[i / 4] << 8 | std::to_integer<std::uint32_t>(message[block + i]);
    }
    for (std::size_t i = 16; i < 64; ++i) {
      const std::uint32_t x = words[i - 15];
      const std::uint32_t y = words[i - 2];
      words[i] = words[i - 16] + (rotr(x, 7) ^ rotr(x, 18) ^ x >> 3) + words[i - 7] +
                 (rotr(y, 17) ^ rotr(y, 19) ^ y >> 10);
    }
    auto state = hash;
    for (std::size_t i = 0; i < 64; ++i) {
      const auto [a, b, c, d, e, f, g, h] = state;
      const std::uint32_t first = h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) +
                                  ((e & f) ^ (~e & g)) + round_constants[i] + words[i];
      const std::uint32_t second =
          (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
      state = {first + second, a, b, c, d + first, e, f, g};
    }
    for (std::size_t i = 0; i < hash.size(); ++i) hash[i] += state[i];
  }

  std::string hex;
  for (const std::uint32_t word : hash) {
    for (int shift = 28; shift >= 0; shift -= 4) hex += "0123456789abcdef"[word >> shift & 15];
  }
  return hex;
}

}  // namespace spillway::test
