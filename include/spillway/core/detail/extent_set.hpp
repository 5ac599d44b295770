#pragma once

#include <cstdint>
#include <iterator>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include <spillway/version.hpp>

namespace spillway::detail {

struct Extent {
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;

  constexpr std::uint64_t end() const { return offset + bytes; }
  friend constexpr bool operator==(const Extent&, const Extent&) = default;
};

/// Disjoint stretches of a file or of memory. Neighbours merge. A query that finds nothing returns
/// an empty extent.
template <class Number = std::uint64_t>
class BasicExtentSet {
  using Nodes = std::pair<typename std::map<Number, Number>::node_type,
                          typename std::set<std::pair<Number, Number>>::node_type>;

 public:
  std::uint64_t total_bytes() const { return total_bytes_; }
  std::size_t size() const { return by_offset_.size(); }

  /// Changes nothing if it throws.
  void insert(Extent extent, Nodes* spare = nullptr) {
    if (extent.bytes == 0) return;
    const auto next = by_offset_.lower_bound(extent.offset);
    const auto before = next == by_offset_.begin() ? by_offset_.end() : std::prev(next);
    const bool joins_next = next != by_offset_.end() && next->first == extent.end();
    if (before != by_offset_.end() && before->first + before->second == extent.offset) {
      const std::uint64_t more = joins_next ? next->second : 0;
      if (joins_next) drop({next->first, next->second});
      replace({before->first, before->second},
              {before->first, before->second + extent.bytes + more});
    } else if (joins_next) {
      replace({next->first, next->second}, {extent.offset, extent.bytes + next->second});
    } else if (spare != nullptr) {
      enter(std::move(*spare), extent);
    } else {
      add(extent);
    }
    total_bytes_ += extent.bytes;
  }

  /// Allocates now what one later `put_back` will need.
  void promise_put_back() {
    std::map<Number, Number> by_offset{{0, 0}};
    std::set<std::pair<Number, Number>> by_size{{0, 0}};
    promised_.emplace_back(by_offset.extract(by_offset.begin()), by_size.extract(by_size.begin()));
  }
  void put_back(Extent extent) noexcept {  // NOLINT(bugprone-exception-escape): it has its nodes.
    Nodes nodes = std::move(promised_.back());
    promised_.pop_back();
    insert(extent, &nodes);
  }

  /// Removes and returns the first `bytes` of `extent`, which a query has just returned.
  Extent take(Extent extent, std::uint64_t bytes) {
    if (bytes < extent.bytes) {
      replace(extent, {extent.offset + bytes, extent.bytes - bytes});
    } else {
      drop(extent);
    }
    total_bytes_ -= bytes;
    return {extent.offset, bytes};
  }
  Extent take(Extent extent) { return extent.bytes == 0 ? extent : take(extent, extent.bytes); }

  /// Removes a part of one extent. Changes nothing if it throws.
  void erase(Extent part) {
    const Extent whole = around(part.offset);
    if (part.offset == whole.offset) return void(take(whole, part.bytes));
    if (part.end() != whole.end()) add({part.end(), whole.end() - part.end()});
    replace(whole, {whole.offset, part.offset - whole.offset});
    total_bytes_ -= part.bytes;
  }

  /// The extent that holds `offset`, which one must.
  Extent around(std::uint64_t offset) const {
    const auto found = std::prev(by_offset_.upper_bound(offset));
    return {found->first, found->second};
  }
  /// What `extent`, which is not in the set, would become a part of.
  Extent joined_with(Extent extent) const {
    const auto next = by_offset_.lower_bound(extent.offset);
    if (next != by_offset_.end() && next->first == extent.end()) extent.bytes += next->second;
    if (next == by_offset_.begin()) return extent;
    const auto& [offset, bytes] = *std::prev(next);
    return offset + bytes == extent.offset ? Extent{offset, bytes + extent.bytes} : extent;
  }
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
  void add(Extent extent) {
    const auto placed = by_offset_.emplace(extent.offset, extent.bytes).first;
    try {
      by_size_.emplace(extent.bytes, extent.offset);
    } catch (...) {
      by_offset_.erase(placed);
      throw;
    }
  }

  void drop(Extent extent) {
    by_offset_.erase(extent.offset);
    by_size_.erase({extent.bytes, extent.offset});
  }

  /// Allocates nothing.
  void replace(Extent old, Extent extent) {
    enter({by_offset_.extract(old.offset), by_size_.extract({old.bytes, old.offset})}, extent);
  }

  void enter(Nodes nodes, Extent extent) {
    auto& [placed, sized] = nodes;
    placed.key() = extent.offset;
    placed.mapped() = extent.bytes;
    sized.value() = {extent.bytes, extent.offset};
    by_offset_.insert(std::move(placed));
    by_size_.insert(std::move(sized));
  }

  std::map<Number, Number> by_offset_;
  std::set<std::pair<Number, Number>> by_size_;
  std::vector<Nodes> promised_;
  Number total_bytes_ = 0;
};
using ExtentSet = BasicExtentSet<>;

}  // namespace spillway::detail
