#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>
#include <vector>

#include <spillway/store/detail/tier/use_forecast.hpp>

namespace spillway::detail {

/// The uses of ranges that have been evicted, so that one which comes back often is known for it.
/// Its size is bounded, and it forgets the least used first.
class UseHistory {
 public:
  explicit UseHistory(const UseForecast& forecast) : forecast_(forecast) {}

  /// Sizes it for a cache of so many blocks.
  void reserve_for(std::size_t blocks) {
    if (buckets_.size() >= std::min(4 * blocks, most_buckets)) return;
    std::vector<Bucket> old(std::max<std::size_t>(2048, 2 * buckets_.size()));
    old.swap(buckets_);
    for (const Bucket& bucket : old) {
      for (const Entry& entry : bucket) remember(entry.key, entry.uses);
    }
  }

  void remember(std::uint64_t key, const Uses& uses) noexcept {
    if (buckets_.empty() || uses.place == 0) return;
    Bucket& bucket = bucket_of(key);
    *std::min_element(bucket.begin(), bucket.end(), [&](const Entry& a, const Entry& b) {
      return forecast_.lasting_of(a.uses) < forecast_.lasting_of(b.uses);
    }) = {key, uses};
  }

  /// Takes out the key's uses, which may be none.
  Uses recall(std::uint64_t key) noexcept {
    if (buckets_.empty()) return {};
    for (Entry& entry : bucket_of(key)) {
      if (entry.key == key) return std::exchange(entry, {}).uses;
    }
    return {};
  }

 private:
  struct Entry {
    std::uint64_t key = 0;
    Uses uses{};
  };
  using Bucket = std::array<Entry, 4>;
  static constexpr std::size_t most_buckets = std::size_t{1} << 15;

  Bucket& bucket_of(std::uint64_t key) { return buckets_[(key >> 32) & (buckets_.size() - 1)]; }

  const UseForecast& forecast_;
  std::vector<Bucket> buckets_;
};

}  // namespace spillway::detail
