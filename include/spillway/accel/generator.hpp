#pragma once

#include <atomic>
#include <cstdint>

#include <spillway/version.hpp>

namespace spillway {

/// All there is to a Generator, so a checkpoint stores two integers.
struct GeneratorState {
  std::uint64_t seed = 0;
  std::uint64_t offset = 0;  ///< Values drawn since seeding.

  friend constexpr bool operator==(const GeneratorState&, const GeneratorState&) = default;
};

/// SplitMix64 as a uniform random bit generator. Each value is a function of the seed and its
/// offset alone, so tiles and threads can fill a tensor in any order and get the same bits.
/// Threads may draw at once; seeding or restoring must not overlap a draw.
class Generator {
 public:
  using result_type = std::uint64_t;

  explicit Generator(std::uint64_t seed = 0) : seed_(seed) {}

  static constexpr result_type min() { return 0; }
  static constexpr result_type max() { return UINT64_MAX; }

  /// The next value of a generator in `state`.
  static constexpr result_type value_at(GeneratorState state) {
    std::uint64_t bits = state.seed + (state.offset + 1) * 0x9E3779B97F4A7C15;
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
    return bits ^ (bits >> 31);
  }

  result_type operator()() { return value_at(take(1)); }

  /// Claims the next `count` values, and returns the state of the first.
  GeneratorState take(std::uint64_t count) { return {seed_.load(), offset_.fetch_add(count)}; }

  void seed(std::uint64_t value) { set_state({.seed = value}); }
  GeneratorState state() const { return {seed_.load(), offset_.load()}; }
  void set_state(GeneratorState state) {
    seed_ = state.seed;
    offset_ = state.offset;
  }

 private:
  std::atomic<std::uint64_t> seed_;
  std::atomic<std::uint64_t> offset_ = 0;
};

}  // namespace spillway
