#pragma once

#include <algorithm>
#include <vector>

#include <spillway/comm/communicator.hpp>
#include <spillway/core/reduce.hpp>
#include <spillway/core/tensor_view.hpp>

namespace spillway::detail {

/// The memory that `reduce_halves` uses.
inline constexpr std::size_t widening_bytes = 64_KiB;

/// Reduces a 16-bit term over the ranks as f32, and adds this rank's part of that to `own`. Each
/// round widens a slice of every rank's part. `read(to, offset)` fetches bytes of the term.
template <Communicator Comm, class Read>
void reduce_halves(const Comm& comm, const DType& dtype, Read read, std::span<std::byte> own,
                   const std::vector<std::size_t>& part_bytes, ReduceOp op,
                   std::string_view label) {
  const std::size_t slice = std::max<std::size_t>(1, widening_bytes / 6 / part_bytes.size()) * 4;
  std::vector<std::byte> halves(slice / 2);
  std::vector<std::byte> floats(slice * part_bytes.size());
  std::vector<std::size_t> slices(part_bytes.size());
  const std::size_t longest = *std::max_element(part_bytes.begin(), part_bytes.end());
  for (std::size_t done = 0; done < longest; done += slice) {
    std::size_t filled = 0;
    for (std::size_t rank = 0, start = 0; rank < slices.size(); start += part_bytes[rank++]) {
      slices[rank] = std::min(slice, part_bytes[rank] - std::min(part_bytes[rank], done));
      if (slices[rank] == 0) continue;
      read(std::span(halves).first(slices[rank] / 2), (start + done) / 2);
      combine_halves(std::span(floats).subspan(filled, slices[rank]), dtype, halves.data(),
                     [](float, float value) { return value; });
      filled += slices[rank];
    }
    const std::size_t mine = slices[static_cast<std::size_t>(comm.rank())];
    comm.wait(comm.reduce_scatter({.input = std::span(floats).first(filled),
                                   .output = own.subspan(std::min(done, own.size()), mine),
                                   .part_bytes = slices,
                                   .dtype = DType::f32,
                                   .op = op,
                                   .accumulate = true,
                                   .label = label}));
  }
}

}  // namespace spillway::detail
