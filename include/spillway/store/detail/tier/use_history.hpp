#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>
#include <vector>

#include <spillway/version.hpp>

namespace spillway::detail {

/// The scores of ranges that have been evicted, so that one which comes back often is known for it.
/// It has a fixed size, and forgets the lowest scores first.
class UseHistory {
 public:
  /// Sizes it for a cache of so many blocks.
  void reserve_for(std::size_t blocks) {
    if (buckets_.size() >= std::min(4 * blocks, most_buckets)) return;
    std::vector<Bucket> old(std::max<std::size_t>(1024, 2 * buckets_.size()));
    old.swap(buckets_);
    for (const Bucket& bucket : old) {
      for (const Entry& entry : bucket) remember(entry.key, entry.score);
    }
  }

  void remember(std::uint64_t key, double score) noexcept {
    if (buckets_.empty()) return;
    Bucket& bucket = bucket_of(key);
    Entry& lowest = *std::min_element(bucket.begin(), bucket.end(),
                                      [](auto& a, auto& b) { return a.score < b.score; });
    if (score > lowest.score) lowest = {key, score};
  }

  /// Takes out the key's score, which is 0 if it has none.
  double recall(std::uint64_t key) noexcept {
    if (buckets_.empty()) return 0;
    for (Entry& entry : bucket_of(key)) {
      if (entry.key == key) return std::exchange(entry, {}).score;
    }
    return 0;
  }

  void scale(double factor) noexcept {
    for (Bucket& bucket : buckets_) {
      for (Entry& entry : bucket) entry.score *= factor;
    }
  }

 private:
  struct Entry {
    std::uint64_t key = 0;
    double score = 0;
  };
  using Bucket = std::array<Entry, 4>;
  static constexpr std::size_t most_buckets = std::size_t{1} << 15;

  Bucket& bucket_of(std::uint64_t key) { return buckets_[(key >> 32) & (buckets_.size() - 1)]; }

  std::vector<Bucket> buckets_;
};

}  // namespace spillway::detail
