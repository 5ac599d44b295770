#pragma once

#include <bit>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <spillway/core/detail/checksum.hpp>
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
        name_key(checksum(described->name)),
        growth(described->form->grows ? std::make_unique<Growth>() : nullptr),
        slot(place),
        spec(std::move(described)),
        contents(growth ? Growth::most_bytes : bytes) {}
  Tensor(const Tensor&) = delete;
  Tensor& operator=(const Tensor&) = delete;

  std::uint64_t serial;  ///< 0 once it is erased.
  std::uint64_t bytes;
  std::uint64_t name_key;
  std::unique_ptr<Growth> growth;
  std::uint64_t write_count = 0;
  int leases = 0;
  int writers = 0;
  int filling = 0;
  std::uint32_t slot;
  std::uint32_t tag = 0;
  std::uint16_t file_phase = 0;  ///< Its offset in its file, modulo the drive's alignment.
  std::uint8_t alignment = lease_alignment;
  bool attached : 1 = false;
  bool pending : 1 = false;       ///< An optimizer's step has yet to reach it.
  bool may_be_lost : 1 = false;   ///< An overwrite of it has been abandoned.
  bool hidden : 1 = false;        ///< It is the store's own, and not listed.
  bool made_in_step : 1 = false;  ///< So the next step is likely to want its memory again.
  bool lease_copy : 1 = false;    ///< It ends with its one lease.

  /// What few tensors have.
  struct Extras {
    std::weak_ptr<const void> owner;
    /// Where each attached extent after the first begins in the tensor, and its `file_phase`.
    std::vector<std::pair<std::uint64_t, std::uint16_t>> later_phases;
  };

 private:
  /// Blocks are sorted by size class first, so that a search for overlaps knows how far back to
  /// look in each, however large the largest is.
  struct Key {
    int group;
    std::uint64_t offset;
    std::uint64_t bytes;

    friend bool operator<(const Key& a, const Key& b) {
      return std::tie(a.group, a.offset, a.bytes) < std::tie(b.group, b.offset, b.bytes);
    }
    friend bool operator==(const Key&, const Key&) = default;
  };
  static constexpr int groups_per_side = 64;
  static Key place_of(Side side, Extent range) {
    const auto size_class = static_cast<int>(std::bit_width(range.bytes));
    return {static_cast<int>(side) * groups_per_side + size_class, range.offset, range.bytes};
  }
  std::map<Key, Block> blocks_;
  std::map<Key, Block>::iterator last_found_ = blocks_.end();  ///< Tiles come in order.
  std::unique_ptr<Extras> extras_;

 public:
  std::shared_ptr<const TensorSpec> spec;
  ExtentMap contents;

  Extras& extras() { return *(extras_ ? extras_ : extras_ = std::make_unique<Extras>()); }
  bool has_owner() const { return extras_ && !extras_->owner.expired(); }

  /// The same for the same name and bytes, on every rank and after an erase. Plans go by it.
  std::uint64_t key_of(Extent range) const {
    constexpr std::uint64_t odd = 0x9E3779B97F4A7C15;
    const std::uint64_t mixed = (name_key ^ range.offset) * odd;
    return ((mixed ^ (mixed >> 29)) + range.bytes) * odd;
  }

  /// How far a byte lies past an aligned place in the file that it was attached to.
  std::size_t head_of(std::uint64_t offset) const {
    std::uint16_t phase = file_phase;
    if (extras_) {
      const auto& later = extras_->later_phases;
      const auto after = std::partition_point(later.begin(), later.end(),
                                              [&](const auto& one) { return one.first <= offset; });
      if (after != later.begin()) phase = after[-1].second;
    }
    return (phase + offset) % store_alignment;
  }
  /// The bytes of a block for `range`. Those of a growing tensor keep one size for a while.
  std::uint64_t room_for(Extent range) const {
    if (!growth || range.bytes < 64) return range.bytes;
    return round_up(range.bytes, std::bit_floor(range.bytes) / 16);
  }

  Block* find(Side side, Extent range) {
    const Key key = place_of(side, range);
    const auto is_it = [&] { return last_found_ != blocks_.end() && last_found_->first == key; };
    if (!is_it() && last_found_ != blocks_.end()) ++last_found_;
    if (!is_it()) last_found_ = blocks_.find(key);
    return last_found_ == blocks_.end() ? nullptr : &last_found_->second;
  }
  Block& add(Side side, Extent range) {
    return blocks_.try_emplace(place_of(side, range), *this, side, range).first->second;
  }
  void remove(const Block& block) {
    blocks_.erase(place_of(block.side, block.range));
    last_found_ = blocks_.end();
  }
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

  /// Whether no byte of it has been written since it was created or discarded.
  bool is_zero(Extent range) const {
    return !contents.any_of(range, [](const ExtentMap::Contents& piece) { return !piece.zeros(); });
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
  std::uint64_t key() const { return tensor->key_of(bytes()); }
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
