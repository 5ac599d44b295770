#pragma once

#include <algorithm>
#include <iterator>
#include <map>
#include <memory>

#include <spillway/store/detail/tier/block.hpp>

namespace spillway::detail {

/// Where bytes are when no block holds them.
struct Home {
  enum class Kind : std::uint8_t {
    zeros,
    lost,  ///< An overwrite was abandoned.
    file,
    swap
  };

  /// Runs of a file with gaps between them.
  struct Strides {
    std::uint64_t first;
    std::uint64_t run_bytes;
    std::uint64_t stride;
  };

  Kind kind = Kind::zeros;
  std::shared_ptr<void> holder{};  ///< The file or the swapped value, which only `host/` knows.
  std::uint64_t shift = 0;  ///< Takes an offset in the tensor to one in the holder, wrapping.
  /// With these, that offset is in the joined runs. The holder keeps them.
  const Strides* strides = nullptr;

  friend bool operator==(const Home&, const Home&) = default;
};

/// Where the contents of each byte of a tensor are. It keeps the blocks' `changed_bytes`. A call
/// that throws has changed nothing.
class ExtentMap {
 public:
  struct Contents {
    Block* changed = nullptr;  ///< Has the only copy, if it is set.
    Home home{};

    bool zeros() const { return changed == nullptr && home.kind == Home::Kind::zeros; }

    friend bool operator==(const Contents&, const Contents&) = default;
  };

  explicit ExtentMap(std::uint64_t bytes) : bytes_(bytes) {}

  /// Calls `visit(extent, contents)` for each piece of `range`, in order.
  template <class Visit>
  void for_each(Extent range, Visit visit) const {
    if (!pieces_) return range.bytes != 0 ? void(visit(range, whole_)) : void();
    auto piece = std::prev(pieces_->upper_bound(range.offset));
    for (std::uint64_t at = range.offset; at < range.end(); ++piece) {
      const std::uint64_t end = std::min(end_of(piece), range.end());
      visit(Extent{at, end - at}, piece->second);
      at = end;
    }
  }
  template <class Test>
  bool any_of(Extent range, Test test) const {
    bool found = false;
    for_each(range, [&](Extent, const Contents& contents) { found = found || test(contents); });
    return found;
  }

  /// It allocates nothing if a block has just claimed this range, or the range is all there is.
  void assign(Extent range, const Contents& contents) {
    change(range, [&](Contents& old) { old = contents; });
  }

  /// Makes `block` the holder of its range. The outdated homes stay until the block is saved,
  /// because freeing swap can allocate, which a lease must not.
  void claim(Block& block) {
    if (block.changed_bytes == block.range.bytes) return;
    change(block.range, [&](Contents& old) { old.changed = &block; });
  }

  /// Gives `contents` to those bytes of `range` that `block` still holds.
  void hand_over(const Block& block, Extent range, const Contents& contents) {
    change(range, [&](Contents& old) {
      if (old.changed == &block) old = contents;
    });
  }

 private:
  using Pieces = std::map<std::uint64_t, Contents>;

  std::uint64_t end_of(Pieces::const_iterator piece) const {
    return ++piece == pieces_->end() ? bytes_ : piece->first;
  }

  template <class Edit>
  void change(Extent range, Edit edit) {
    if (range.bytes == 0) return;
    const auto apply = [&](Contents& contents, std::uint64_t bytes) {
      if (contents.changed != nullptr) contents.changed->changed_bytes -= bytes;
      edit(contents);
      if (contents.changed != nullptr) contents.changed->changed_bytes += bytes;
    };
    if (!pieces_ && range.bytes == bytes_) return apply(whole_, bytes_);
    if (!pieces_) {
      pieces_ = std::make_unique<Pieces>(Pieces{{0, whole_}});
      whole_ = {};
    }
    const auto first = split(range.offset);
    const auto last = split(range.end());
    for (auto piece = first; piece != last; ++piece)
      apply(piece->second, end_of(piece) - piece->first);
    for (auto piece = first == pieces_->begin() ? std::next(first) : first;
         piece != pieces_->end() && piece->first <= range.end();) {
      piece = std::prev(piece)->second == piece->second ? pieces_->erase(piece) : std::next(piece);
    }
  }

  /// The piece that begins at `offset`.
  Pieces::iterator split(std::uint64_t offset) {
    if (offset == bytes_) return pieces_->end();
    const auto piece = std::prev(pieces_->upper_bound(offset));
    return piece->first == offset ? piece
                                  : pieces_->emplace_hint(std::next(piece), offset, piece->second);
  }

  std::uint64_t bytes_;
  Contents whole_;  ///< Until it is first cut. Most tensors never are.
  std::unique_ptr<Pieces> pieces_;
};

}  // namespace spillway::detail
