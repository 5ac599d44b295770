#pragma once

#include <algorithm>
#include <iterator>
#include <map>

#include <spillway/core/detail/lazy.hpp>
#include <spillway/store/detail/entry.hpp>
#include <spillway/swap/detail/swap_space.hpp>

namespace spillway::detail {

/// Where the current copy of each byte of a tensor is. It keeps the entries' `owned_bytes`.
template <class = Lazy>
class BasicContentMap {
 public:
  /// The first of these that is set, or else zeros.
  struct Source {
    Entry* owner = nullptr;
    SwapSpace::ValuePtr value{};
    std::uint64_t value_start = 0;  ///< Where in the tensor the value begins.
    bool attached = false;
  };

  BasicContentMap(std::uint64_t bytes, bool attached) : bytes_(bytes) {
    pieces_.emplace(0, Source{.attached = attached});
  }

  /// Calls `visit(extent, source)` for each piece of `range`, in order.
  template <class Visit>
  void for_each(Extent range, Visit visit) const {
    auto piece = std::prev(pieces_.upper_bound(range.offset));
    for (std::uint64_t at = range.offset; at < range.end(); ++piece) {
      const std::uint64_t end = std::min(end_of(piece), range.end());
      visit(Extent{at, end - at}, piece->second);
      at = end;
    }
  }

  void assign(Extent range, Source source) {
    if (range.bytes == 0) return;
    const auto [first, last] = hand_over(range, source.owner);
    pieces_.erase(std::next(first), last);
    first->second = std::move(source);
  }

  /// Makes `entry` the owner of its range. The outdated values stay until the next `assign`,
  /// because freeing them can allocate, which a lease must not.
  void claim(Entry& entry) {
    if (entry.owned_bytes != entry.range.bytes) hand_over(entry.range, &entry);
  }

 private:
  using Pieces = std::map<std::uint64_t, Source>;

  std::uint64_t end_of(typename Pieces::const_iterator piece) const {
    return ++piece == pieces_.end() ? bytes_ : piece->first;
  }

  std::pair<typename Pieces::iterator, typename Pieces::iterator> hand_over(Extent range,
                                                                            Entry* owner) {
    const auto first = split(range.offset);
    const auto last = split(range.end());
    for (auto piece = first; piece != last; ++piece) {
      if (Entry* earlier = std::exchange(piece->second.owner, owner))
        earlier->owned_bytes -= end_of(piece) - piece->first;
    }
    if (owner != nullptr) owner->owned_bytes += range.bytes;
    return {first, last};
  }

  /// The piece that begins at `offset`.
  typename Pieces::iterator split(std::uint64_t offset) {
    if (offset == bytes_) return pieces_.end();
    const auto piece = std::prev(pieces_.upper_bound(offset));
    return piece->first == offset ? piece
                                  : pieces_.emplace_hint(std::next(piece), offset, piece->second);
  }

  std::uint64_t bytes_;
  Pieces pieces_;
};
using ContentMap = BasicContentMap<>;

}  // namespace spillway::detail
