#pragma once

#include <cstdint>
#include <iterator>
#include <map>
#include <set>
#include <utility>

namespace spillway::detail {

struct Extent {
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;

  constexpr std::uint64_t end() const { return offset + bytes; }
  friend constexpr bool operator==(const Extent&, const Extent&) = default;
};

/// Disjoint stretches of a file or of memory. Neighbours merge. A query that finds nothing returns
/// an empty extent.
class ExtentSet {
 public:
  std::uint64_t total_bytes() const { return total_bytes_; }

  void insert(Extent extent) {
    if (extent.bytes == 0) return;
    total_bytes_ += extent.bytes;
    auto next = by_offset_.lower_bound(extent.offset);
    if (next != by_offset_.end() && next->first == extent.end()) {
      extent.bytes += next->second;
      by_size_.erase({next->second, next->first});
      next = by_offset_.erase(next);
    }
    if (next != by_offset_.begin()) {
      auto& [offset, bytes] = *std::prev(next);
      if (offset + bytes == extent.offset) {
        auto node = by_size_.extract({bytes, offset});
        node.value().first = bytes += extent.bytes;
        by_size_.insert(std::move(node));
        return;
      }
    }
    by_offset_.emplace_hint(next, extent.offset, extent.bytes);
    by_size_.emplace(extent.bytes, extent.offset);
  }

  /// Removes and returns the first `bytes` of `extent`, which a query has just returned.
  Extent take(Extent extent, std::uint64_t bytes) {
    auto placed = by_offset_.extract(extent.offset);
    auto sized = by_size_.extract({extent.bytes, extent.offset});
    if (bytes < extent.bytes) {
      sized.value() = {extent.bytes - bytes, extent.offset + bytes};
      placed.key() = extent.offset + bytes;
      placed.mapped() = extent.bytes - bytes;
      by_offset_.insert(std::move(placed));
      by_size_.insert(std::move(sized));
    }
    total_bytes_ -= bytes;
    return {extent.offset, bytes};
  }
  Extent take(Extent extent) { return extent.bytes == 0 ? extent : take(extent, extent.bytes); }

  /// The smallest extent of at least `bytes`.
  Extent best_fit(std::uint64_t bytes) const {
    const auto found = by_size_.lower_bound({bytes, 0});
    return found == by_size_.end() ? Extent{} : Extent{found->second, found->first};
  }
  Extent smallest() const { return best_fit(1); }
  Extent largest() const {
    return by_size_.empty() ? Extent{} : best_fit(by_size_.rbegin()->first);
  }

 private:
  std::map<std::uint64_t, std::uint64_t> by_offset_;
  std::set<std::pair<std::uint64_t, std::uint64_t>> by_size_;
  std::uint64_t total_bytes_ = 0;
};

}  // namespace spillway::detail
