#pragma once

#include <bit>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include <spillway/store/detail/tier/extent_map.hpp>

namespace spillway::detail {

/// A tensor's state: where each byte is, and the blocks on either side that hold some.
struct Tensor {
  Tensor(std::shared_ptr<const TensorSpec> described, std::uint64_t number, std::uint32_t place)
      : serial(number),
        bytes(described->bytes()),
        slot(place),
        spec(std::move(described)),
        contents(bytes) {}

  std::uint64_t serial;  ///< 0 once it is erased.
  std::uint64_t bytes;
  std::uint64_t write_count = 0;
  int leases = 0;
  int writers = 0;
  int filling = 0;
  std::uint32_t slot;
  std::uint32_t tag = 0;
  std::uint16_t file_phase = 0;  ///< Its offset in its file, modulo the drive's alignment.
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
        if (other.leases != 0 && (mode != Mode::read || other.writer)) found = &other;
      });
    }
    return found;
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
