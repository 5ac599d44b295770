#pragma once

#include <bit>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <spillway/store/detail/tier/extent_map.hpp>

namespace spillway::detail {

/// What is known of a tensor that grows, from the last step that used it.
struct Growth {
  static constexpr std::uint64_t most_bytes = std::uint64_t{1} << 62;

  std::uint64_t written_end = 0;
  std::uint64_t step = 0;
  Extent read{};
  bool read_to_end = false;
  TensorId next{};  ///< The growing tensor that came after it.
};

/// A tensor's state: where each byte is, and the blocks on either side that hold some.
struct Tensor {
  Tensor(std::shared_ptr<const TensorSpec> described, std::uint64_t number, std::uint32_t place)
      : serial(number),
        bytes(described->bytes()),
        slot(place),
        spec(std::move(described)),
        contents(spec->grows ? Growth::most_bytes : bytes),
        growth(spec->grows ? std::make_unique<Growth>() : nullptr) {}

  std::uint64_t serial;  ///< 0 once it is erased.
  std::uint64_t bytes;
  std::uint64_t write_count = 0;
  int leases = 0;
  int writers = 0;
  int filling = 0;
  std::uint32_t slot;
  std::uint32_t tag = 0;
  std::uint8_t alignment = lease_alignment;
  bool attached : 1 = false;
  bool pending : 1 = false;       ///< An optimizer's step has yet to reach it.
  bool may_be_lost : 1 = false;   ///< An overwrite of it has been abandoned.
  bool hidden : 1 = false;        ///< It is the store's own, and not listed.
  bool made_in_step : 1 = false;  ///< So the next step is likely to want its memory again.
  bool lease_copy : 1 = false;    ///< It ends with its one lease.

 private:
  /// Blocks are sorted by size class first, so that a search for overlaps knows how far back to
  /// look in each, however large the largest is.
  struct Key {
    int group;
    std::uint64_t offset;
    std::uint64_t bytes;

    friend auto operator<=>(const Key&, const Key&) = default;
  };
  static constexpr int groups_per_side = 64;
  static Key key_of(Side side, Extent range) {
    const auto size_class = static_cast<int>(std::bit_width(range.bytes));
    return {static_cast<int>(side) * groups_per_side + size_class, range.offset, range.bytes};
  }
  std::map<Key, Block> blocks_;

 public:
  std::shared_ptr<const TensorSpec> spec;
  ExtentMap contents;
  std::weak_ptr<const void> owner;
  std::unique_ptr<Growth> growth;
  /// Where each attached extent begins in the tensor, and in its file.
  std::vector<std::pair<std::uint64_t, std::uint64_t>> file_offsets;

  /// How far a byte lies past an aligned place in the file that it was attached to.
  std::size_t head_of(std::uint64_t offset) const {
    const auto after = std::partition_point(file_offsets.begin(), file_offsets.end(),
                                            [&](const auto& one) { return one.first <= offset; });
    if (after == file_offsets.begin()) return offset % store_alignment;
    return (after[-1].second + offset - after[-1].first) % store_alignment;
  }
  /// The bytes of a block for `range`. Those of a growing tensor keep one size for a while.
  std::uint64_t room_for(Extent range) const {
    if (!growth || range.bytes < 64) return range.bytes;
    return round_up(range.bytes, std::bit_floor(range.bytes) / 16);
  }

  Block* find(Side side, Extent range) {
    const auto found = blocks_.find(key_of(side, range));
    return found == blocks_.end() ? nullptr : &found->second;
  }
  Block& add(Side side, Extent range) {
    return blocks_.try_emplace(key_of(side, range), *this, side, range).first->second;
  }
  void remove(const Block& block) { blocks_.erase(key_of(block.side, block.range)); }
  bool has_blocks() const { return !blocks_.empty(); }

  template <class Visit>
  void for_each_block(Visit visit) {
    for (auto& [key, block] : blocks_) visit(block);
  }

  /// Visits the blocks on one side that share a byte with `range`, the smaller ones first.
  template <class Visit>
  void for_each_overlap(Side side, Extent range, Visit visit) {
    if (range.bytes == 0) return;
    const int first_group = static_cast<int>(side) * groups_per_side;
    auto next = blocks_.lower_bound({first_group + 1, 0, 0});
    while (next != blocks_.end() && next->first.group < first_group + groups_per_side) {
      const int group = next->first.group;
      const std::uint64_t longest = std::uint64_t{1} << (group - first_group);
      if (next->first.offset + longest <= range.offset) {
        next = blocks_.lower_bound({group, range.offset - longest, 0});
      }
      for (; next != blocks_.end() && next->first.group == group; ++next) {
        if (next->first.offset >= range.end()) {
          next = blocks_.lower_bound({group + 1, 0, 0});
          break;
        }
        if (next->second.range.end() > range.offset) visit(next->second);
      }
    }
  }

  /// A leased block, on either side, that stands in the way of `mode`.
  const Block* rival(Extent range, Mode mode) {
    const Block* found = nullptr;
    if ((mode == Mode::read ? writers : leases) == 0) return found;
    for (const Side side : {Side::host, Side::device}) {
      for_each_overlap(side, range, [&](const Block& other) {
        if (other.leased() && (mode != Mode::read || other.writer)) found = &other;
      });
    }
    return found;
  }

  /// Calls `visit(piece, block, contents)` for each piece of `range`, in order. The block has the
  /// piece now, is on `side` and is not `target`'s copy, or else it is null.
  template <class Visit>
  void for_each_source(Side side, Extent range, const Block* target, Visit visit) {
    std::vector<Block*> copies;
    for_each_overlap(side, range, [&](Block& other) {
      if (&other != target && other.current() && other.filling == 0) copies.push_back(&other);
    });
    std::sort(copies.begin(), copies.end(),
              [](const Block* a, const Block* b) { return a->range.offset < b->range.offset; });
    auto copy = copies.begin();
    contents.for_each(range, [&](Extent piece, const ExtentMap::Contents& found) {
      if (found.changed != nullptr && found.changed->side == side) {
        return visit(piece, found.changed, found);
      }
      for (std::uint64_t at = piece.offset; at < piece.end();) {
        while (copy != copies.end() && (*copy)->range.end() <= at) ++copy;
        Block* const next = copy == copies.end() ? nullptr : *copy;
        const bool here = next != nullptr && next->range.offset <= at;
        std::uint64_t end = piece.end();
        if (next != nullptr) end = std::min(end, here ? next->range.end() : next->range.offset);
        visit(Extent{at, end - at}, here ? next : nullptr, found);
        at = end;
      }
    });
  }

  bool is_lost(Extent range) const {
    return may_be_lost && contents.any_of(range, [](const ExtentMap::Contents& piece) {
      return piece.changed == nullptr && piece.home.kind == Home::Kind::lost;
    });
  }

  /// Throws unless `mode` may begin now. With `updating`, the access is an optimizer's own.
  void check_free(Extent range, Mode mode, bool updating, const char* operation) {
    const auto refuse = [&](Errc code, const auto&... why) {
      fail(code, operation, " '", spec->label(range), "': ", why...);
    };
    if (const Block* other = rival(range, mode)) {
      refuse(Errc::busy, '\'', spec->label(other->range), "' is leased for ",
             other->writer ? "writing" : "reading", "; release that lease first");
    }
    if (pending && !updating) {
      refuse(Errc::busy,
             "an optimizer step has begun and has not reached it; call update or finish_step");
    }
    if (mode != Mode::overwrite && is_lost(range)) {
      refuse(Errc::invalid_argument,
             "an exception ended an overwrite of it, so its contents are unknown; overwrite it "
             "again, or discard it");
    }
  }
};

inline std::string label_of(const Block& block) { return block.tensor->spec->label(block.range); }

/// What an id names. It is valid until its tensor is erased.
struct Range {
  Tensor* tensor = nullptr;
  Slice slice{};

  const TensorSpec& spec() const { return *tensor->spec; }
  Extent bytes() const { return slice.bytes(); }
  Shape shape() const { return slice.shape(spec()); }
  std::int64_t first_row() const { return slice.first_row(spec()); }
  std::uint64_t key() const { return spec().key_of(bytes()); }
  std::string label() const { return spec().label(bytes()); }

  Range rows(std::int64_t begin, std::int64_t end) const {
    return {tensor, slice.rows(spec(), begin, end)};
  }
  Range elements(std::int64_t begin, std::int64_t end) const {
    return {tensor, slice.elements(spec(), begin, end)};
  }
  static Range whole(Tensor& tensor) { return {&tensor, {Cut::whole, {0, tensor.bytes}}}; }
};

}  // namespace spillway::detail
