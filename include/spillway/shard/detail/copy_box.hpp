// Copies a box between two row-major tensors.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>

#include <spillway/core/tensor_view.hpp>

namespace spillway::detail {

inline Shape origin_of(const Shape& shape) {
  Shape origin = shape;
  for (std::size_t dim = 0; dim < shape.rank(); ++dim) origin = origin.with(dim, 0);
  return origin;
}

inline std::int64_t flat_index(const Shape& shape, const Shape& offsets) {
  std::int64_t index = 0;
  for (std::size_t dim = 0; dim < shape.rank(); ++dim) index = index * shape[dim] + offsets[dim];
  return index;
}

/// The first dim from which a box of `sizes` is one run of memory in a tensor of `shape`.
inline std::size_t contiguous_from(const Shape& shape, const Shape& sizes) {
  std::size_t dim = shape.rank();
  while (dim > 1 && sizes[dim - 1] == shape[dim - 1]) --dim;
  return dim == 0 ? 0 : dim - 1;
}

/// The bytes of a box that is not empty, if they are one run.
template <class Byte>
std::optional<std::span<Byte>> contiguous_bytes(const BasicTensorView<Byte>& tensor,
                                                const Shape& offsets, const Shape& sizes) {
  if (sizes.elements(contiguous_from(tensor.shape(), sizes)) != sizes.elements()) return {};
  return tensor.bytes().subspan(tensor.dtype().bytes(flat_index(tensor.shape(), offsets)),
                                tensor.dtype().bytes(sizes.elements()));
}

/// The box is not empty, lies inside both tensors and splits no block.
inline void copy_box(const TensorView& to, const Shape& to_offsets, const ConstTensorView& from,
                     const Shape& from_offsets, const Shape& sizes) {
  const DType& dtype = to.dtype();
  const std::size_t inner =
      std::max(contiguous_from(to.shape(), sizes), contiguous_from(from.shape(), sizes));
  const std::size_t run_bytes = dtype.bytes(sizes.elements(inner));
  const auto copy = [&](const auto& self, std::size_t dim, std::byte* out,
                        const std::byte* in) -> void {
    if (dim == inner) {
      std::memcpy(out, in, run_bytes);
      return;
    }
    const std::size_t out_step = dtype.bytes(to.shape().elements(dim + 1));
    const std::size_t in_step = dtype.bytes(from.shape().elements(dim + 1));
    for (std::size_t i = 0; i < static_cast<std::size_t>(sizes[dim]); ++i) {
      self(self, dim + 1, out + i * out_step, in + i * in_step);
    }
  };
  copy(copy, 0, to.bytes().data() + dtype.bytes(flat_index(to.shape(), to_offsets)),
       from.bytes().data() + dtype.bytes(flat_index(from.shape(), from_offsets)));
}

}  // namespace spillway::detail
