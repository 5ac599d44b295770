#pragma once

#include <spillway/store/detail/tier/catalog.hpp>

namespace spillway::detail {

/// Foresees which growing tensors a step will use, and how much of each.
///
/// A plan cannot name them: they have another size in each step, and may be another conversation's.
/// But each has the same place among its fellows as last time. So each remembers which came next,
/// the first one that a step touches leads to the rest, and plans only leave room for them.
class GrowthChain {
 public:
  /// `step` is a number that no other step has.
  void restart(std::uint64_t step) noexcept { *this = {}, step_ = step; }

  void note_access(const Catalog& catalog, const Block& block, Mode mode) noexcept {
    Growth& growth = *block.tensor->growth;
    if (std::exchange(growth.step, step_) != step_) {
      const TensorId id = link(catalog, *block.tensor);
      upcoming_ = mode == Mode::overwrite ? id : growth.next;
      read_none_ = due_ = true;
    }
    if (mode == Mode::overwrite) return;
    const bool first = std::exchange(read_none_, false);
    const std::uint64_t begin =
        first ? block.range.offset : std::min(growth.read.offset, block.range.offset);
    growth.read = {begin, std::max(first ? 0 : growth.read.end(), block.range.end()) - begin};
    growth.read_to_end = growth.read.end() >= growth.written_end;
    if (first) upcoming_ = growth.next;
  }

  /// For the accesses that a step is declared to make, in order, after `restart`.
  void note_declared(const Catalog& catalog, const Range& range, Mode mode) noexcept {
    const TensorId id = link(catalog, *range.tensor);
    if (!std::exchange(due_, true)) upcoming_ = id;
    if (mode == Mode::overwrite) return;
    range.tensor->growth->read = range.bytes();
    range.tensor->growth->read_to_end = false;
  }
  void end_declared() noexcept { last_ = {}; }

  /// What the latest look ahead asked for, whether or not there was room.
  std::size_t wanted_bytes() const { return wanted_bytes_; }

  /// Calls `fetch(tensor, range)` for the next two and as many more as `bytes` holds, until it
  /// returns false. No range is longer than `most_bytes`.
  template <class Fetch>
  void fetch_due(const Catalog& catalog, std::size_t bytes, std::size_t most_bytes, Fetch fetch) {
    if (!std::exchange(due_, false)) return;
    wanted_bytes_ = 0;
    Tensor* tensor = catalog.try_get(upcoming_).tensor;
    for (int count = 0; tensor != nullptr && count < 16; ++count) {
      const Growth& growth = *tensor->growth;
      // Rows that are yet to be written would outdate the block.
      const std::uint64_t end = growth.read_to_end ? growth.written_end : growth.read.end();
      const Extent range = overlap_of(Extent{growth.read.offset, most_bytes},
                                      {0, std::min(end, growth.written_end)});
      if (count >= 2 && wanted_bytes_ + range.bytes > bytes) return;
      wanted_bytes_ += tensor->room_for(range);
      if (!due_ && range.bytes != 0) due_ = !fetch(*tensor, range);
      tensor = catalog.try_get(growth.next).tensor;
    }
  }

 private:
  TensorId link(const Catalog& catalog, Tensor& tensor) noexcept {
    const TensorId id = Catalog::id_of(Range::whole(tensor));
    Tensor* const before = catalog.try_get(std::exchange(last_, id)).tensor;
    if (before != nullptr && before != &tensor) before->growth->next = id;
    return id;
  }

  std::uint64_t step_ = 0;
  TensorId last_;
  TensorId upcoming_;
  std::size_t wanted_bytes_ = 0;
  bool read_none_ = false;  ///< Of the last.
  bool due_ = false;
};

}  // namespace spillway::detail
