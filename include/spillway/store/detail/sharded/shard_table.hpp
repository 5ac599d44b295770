#pragma once

#include <algorithm>
#include <map>
#include <numeric>
#include <vector>

#include <spillway/shard/cut.hpp>
#include <spillway/store/detail/host/host_store.hpp>

namespace spillway::detail {

/// Each sharded tensor is two in the catalog. The one under its name has the whole shape and no
/// contents: its blocks are the gathered copies. A hidden one has this rank's rows.
template <class Store>
class ShardTable {
 public:
  struct Sharded {
    Range whole;
    Range local{};
    std::int64_t rows = 0;  ///< A scalar counts as one row, and so lies on rank 0.
    std::int64_t unit = 1;  ///< The fewest rows that make whole blocks.
    std::int64_t changed_at = INT32_MIN;
  };

  ShardTable(Store& store, int rank, int ranks) : store_(store), rank_(rank), ranks_(ranks) {}

  Range range(TensorId id, const char* operation) const {
    return store_.with_range(id, operation, [](const Range& found) { return found; });
  }

  /// `add_local(name, shape, bytes before it)` makes the hidden tensor.
  template <class AddLocal>
  Sharded& add(std::string_view name, DType dtype, const Shape& shape, AddLocal add_local) {
    const TensorId id = store_.create(name, dtype, shape);
    const auto block = static_cast<std::int64_t>(dtype.block_elements());
    Sharded added{.whole = range(id, "create"),
                  .rows = shape.rank() == 0 ? 1 : shape[0],
                  .unit = block / std::gcd(block, shape.elements(1))};
    try {
      const IndexRange own = rows_of(added, rank_);
      const Shape part = shape.rank() == 0 ? Shape{own.size()} : shape.with(0, own.size());
      added.local =
          range(add_local(concat(name, " (local)"), part, bytes_of(added, rank_).offset), "create");
      store_.with_catalog([&](Catalog&) { added.local.tensor->hidden = true; });
      Sharded& kept = by_whole_[added.whole.tensor] = added;
      by_local_[added.local.tensor] = &kept;
      return kept;
    } catch (...) {
      by_whole_.erase(added.whole.tensor);
      if (added.local.tensor != nullptr) store_.erase(Catalog::id_of(added.local));
      store_.erase(id);
      throw;
    }
  }

  void erase(const Sharded& sharded) {
    const Tensor* const whole = sharded.whole.tensor;
    const Tensor* const local = sharded.local.tensor;
    store_.erase(Catalog::id_of(sharded.local));
    store_.erase(Catalog::id_of(sharded.whole));
    by_local_.erase(local);
    by_whole_.erase(whole);
  }

  /// Null unless `range` is all or part of a sharded tensor.
  Sharded* find(const Range& range) {
    const auto found = by_whole_.find(range.tensor);
    return found == by_whole_.end() ? nullptr : &found->second;
  }
  /// Null unless `range` is all or part of this rank's rows of a sharded tensor.
  Sharded* owner_of(const Range& range) {
    const auto found = by_local_.find(range.tensor);
    return found == by_local_.end() ? nullptr : found->second;
  }

  IndexRange rows_of(const Sharded& sharded, int rank) const {
    return cut(sharded.rows, ranks_, rank, sharded.unit);
  }

  std::vector<std::size_t> part_bytes(const Sharded& sharded, const Range& range) const {
    std::vector<std::size_t> parts(static_cast<std::size_t>(ranks_));
    for (int rank = 0; std::size_t& bytes : parts) {
      bytes = overlap_of(range.bytes(), bytes_of(sharded, rank++)).bytes;
    }
    return parts;
  }

  /// This rank's part of `range`.
  Range local(const Sharded& sharded, const Range& range) const {
    if (range.slice.cut == Cut::whole) return sharded.local;
    if (range.slice.cut == Cut::elements) {
      const Extent own = bytes_of(sharded, rank_);
      const Extent part = overlap_of(range.bytes(), own);
      return {sharded.local.tensor, {Cut::elements, {part.offset - own.offset, part.bytes}}};
    }
    const IndexRange own = rows_of(sharded, rank_);
    const auto in_own = [&](std::int64_t row) {
      return std::clamp(row, own.begin, own.end) - own.begin;
    };
    return sharded.local.rows(in_own(range.first_row()),
                              in_own(range.first_row() + range.shape()[0]));
  }

  /// Where a range of this rank's rows lies in the bytes of the whole tensor.
  Extent extent_of(const Sharded& sharded, const Range& local_range) const {
    return {bytes_of(sharded, rank_).offset + local_range.bytes().offset,
            local_range.bytes().bytes};
  }

 private:
  Extent bytes_of(const Sharded& sharded, int rank) const {
    const TensorSpec& spec = sharded.whole.spec();
    const IndexRange rows = rows_of(sharded, rank);
    const std::int64_t width = spec.shape.elements(1);
    return {spec.bytes_of(rows.begin * width), spec.bytes_of(rows.size() * width)};
  }

  Store& store_;
  int rank_;
  int ranks_;
  std::map<const Tensor*, Sharded> by_whole_;
  std::map<const Tensor*, Sharded*> by_local_;
};

}  // namespace spillway::detail
