// What two boxes share, as runs of bytes.
#pragma once

#include <algorithm>
#include <optional>

#include <spillway/shard/detail/copy_box.hpp>
#include <spillway/shard/layout.hpp>

namespace spillway::detail {

/// A box that two local tensors share, and where it starts in each.
struct Overlap {
  Shape sizes;
  Shape from_offsets;
  Shape to_offsets;
};

inline std::optional<Overlap> overlap_of(const LayoutPiece& from, const LayoutPiece& to) {
  Overlap overlap{from.box.sizes, from.local_offsets, to.local_offsets};
  for (std::size_t dim = 0; dim < overlap.sizes.rank(); ++dim) {
    const std::int64_t from_begin = from.box.offsets[dim];
    const std::int64_t to_begin = to.box.offsets[dim];
    const std::int64_t begin = std::max(from_begin, to_begin);
    const std::int64_t end =
        std::min(from_begin + from.box.sizes[dim], to_begin + to.box.sizes[dim]);
    if (begin >= end) return std::nullopt;
    overlap = {overlap.sizes.with(dim, end - begin),
               overlap.from_offsets.with(dim, from.local_offsets[dim] + begin - from_begin),
               overlap.to_offsets.with(dim, to.local_offsets[dim] + begin - to_begin)};
  }
  return overlap;
}

/// The stretches of an overlap that are contiguous in both of two row-major tensors, in order.
class Runs {
 public:
  Runs(const DType& dtype, const Overlap& overlap, const Shape& from, const Shape& to)
      : dims_(std::max(contiguous_from(from, overlap.sizes), contiguous_from(to, overlap.sizes))),
        from_(dtype.bytes(flat_index(from, overlap.from_offsets))),
        to_(dtype.bytes(flat_index(to, overlap.to_offsets))),
        bytes_(dtype.bytes(overlap.sizes.elements(dims_))) {
    for (std::size_t dim = 0; dim < dims_; ++dim) {
      steps_[dim] = {static_cast<std::size_t>(overlap.sizes[dim]), 0,
                     dtype.bytes(from.elements(dim + 1)), dtype.bytes(to.elements(dim + 1))};
    }
  }

  bool ended() const { return bytes_ == 0; }
  /// What is left of the present run, and where that lies in each tensor.
  std::size_t bytes() const { return bytes_ - used_; }
  std::size_t from() const { return from_ + used_; }
  std::size_t to() const { return to_ + used_; }

  /// By at most `bytes()`.
  void advance(std::size_t bytes) {
    if ((used_ += bytes) != bytes_) return;
    used_ = 0;
    for (std::size_t dim = dims_; dim-- != 0;) {
      Step& step = steps_[dim];
      from_ += step.from;
      to_ += step.to;
      if (++step.index != step.count) return;
      step.index = 0;
      from_ -= step.count * step.from;
      to_ -= step.count * step.to;
    }
    bytes_ = 0;
  }

 private:
  struct Step {
    std::size_t count, index, from, to;
  };

  std::size_t dims_;
  std::size_t from_;
  std::size_t to_;
  std::size_t bytes_;
  std::size_t used_ = 0;
  std::array<Step, Shape::max_rank> steps_{};
};

}  // namespace spillway::detail
