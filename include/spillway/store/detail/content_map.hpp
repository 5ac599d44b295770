#pragma once

#include <algorithm>
#include <iterator>
#include <map>

#include <spillway/store/detail/entry.hpp>
#include <spillway/swap/detail/swap_space.hpp>

namespace spillway::detail {

/// Where the current copy of each byte of a tensor is. It keeps the entries' `owned_bytes`.
class ContentMap {
 public:
  /// The first of these that is set, or else zeros.
  struct Source {
    Entry* owner = nullptr;
    SwapSpace::ValuePtr value{};
    std::uint64_t value_start = 0;  ///< Where in the tensor the value begins.
    bool attached = false;
  };

  ContentMap(std::uint64_t bytes, bool attached) : bytes_(bytes) {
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
    const auto first = split(range.offset);
    const auto last = split(range.end());
    for (auto piece = first; piece != last; ++piece) {
      if (Entry* owner = piece->second.owner) owner->owned_bytes -= end_of(piece) - piece->first;
    }
    if (source.owner != nullptr) {
      source.owner->owned_bytes += range.bytes;
      // Freeing the outdated value can allocate, which a lease must not. The next write frees it.
      if (std::next(first) == last) source.value = std::move(first->second.value);
    }
    pieces_.erase(std::next(first), last);
    first->second = std::move(source);
  }

  /// Frees the outdated value under a piece that an entry owns.
  void forget_value(Extent piece) { pieces_.at(piece.offset).value.reset(); }

 private:
  using Pieces = std::map<std::uint64_t, Source>;

  std::uint64_t end_of(Pieces::const_iterator piece) const {
    return ++piece == pieces_.end() ? bytes_ : piece->first;
  }

  /// The piece that begins at `offset`.
  Pieces::iterator split(std::uint64_t offset) {
    if (offset == bytes_) return pieces_.end();
    const auto piece = std::prev(pieces_.upper_bound(offset));
    return piece->first == offset ? piece
                                  : pieces_.emplace_hint(std::next(piece), offset, piece->second);
  }

  std::uint64_t bytes_;
  Pieces pieces_;
};

}  // namespace spillway::detail
