// The checks of `gather_rows`, and where its rows lie.
#pragma once

#include <span>
#include <vector>

#include <spillway/store/detail/tier/range.hpp>

namespace spillway::detail {

/// Returns the bytes of a row.
inline std::uint64_t check_gather(const TensorSpec& spec, Slice slice,
                                  std::span<const std::int64_t> rows, const TensorView& to) {
  const Shape shape = slice.shape(spec);
  const DType& dtype = spec.dtype;
  const auto refuse = [&](Errc code, const auto&... why) {
    fail(code, "gather_rows '", spec.label(slice.bytes()), "': ", why...);
  };
  if (shape.rank() == 0) refuse(Errc::invalid_argument, "a scalar has no rows");
  if (static_cast<std::uint64_t>(shape.elements(1)) % dtype.block_elements() != 0) {
    refuse(Errc::invalid_argument, "a row would split a block of ", dtype.name(), " elements");
  }
  const Shape wanted = shape.with(0, static_cast<std::int64_t>(rows.size()));
  if (to.dtype() != dtype || to.shape() != wanted) {
    refuse(Errc::mismatch, "the rows are ", dtype.name(), to_string(wanted), ", but the view is ",
           to.dtype().name(), to_string(to.shape()));
  }
  for (const std::int64_t row : rows) {
    if (row < 0 || row >= shape[0])
      refuse(Errc::invalid_argument, "it has ", shape[0], " rows, and no row ", row);
  }
  return dtype.bytes(shape.elements(1));
}

/// Rows of a range, end to end.
struct RowList {
  std::span<const std::int64_t> rows;
  std::uint64_t first_byte;
  std::uint64_t row_bytes;

  /// The extents in the tensor of some bytes of the list. Neighbours are joined.
  std::vector<Extent> extents_of(Extent part) const {
    std::vector<Extent> extents;
    for (std::uint64_t at = part.offset; at < part.end();) {
      const std::uint64_t offset = first_byte +
                                   static_cast<std::uint64_t>(rows[at / row_bytes]) * row_bytes +
                                   at % row_bytes;
      const std::uint64_t bytes = std::min(row_bytes - at % row_bytes, part.end() - at);
      if (extents.empty() || extents.back().end() != offset) extents.push_back({offset, 0});
      extents.back().bytes += bytes;
      at += bytes;
    }
    return extents;
  }
};

}  // namespace spillway::detail
