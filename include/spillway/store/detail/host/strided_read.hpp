// Reads runs of a file that have gaps between them, such as one rank's columns of a matrix.
#pragma once

#include <cstring>

#include <spillway/io/detail/job.hpp>
#include <spillway/store/detail/tier/extent_map.hpp>

namespace spillway::detail {

/// `to` gets the bytes from `first` on of the joined runs.
struct StridedRead {
  const Home::Strides& strides;
  std::uint64_t first;
  std::span<std::byte> to;

  /// From the first byte to the last, in the file.
  Extent span() const { return {run_at(0).offset, run_at(to.size() - 1).end() - run_at(0).offset}; }

  /// Runs that lie close share a window. A part's `data` is its last run, and `scatter` does the
  /// rest.
  void add_parts(Job& job, File& file, const PartLimits& limits) const {
    const bool close = strides.stride - strides.run_bytes <= most_gap_bytes;
    for (std::size_t at = 0; at < to.size();) {
      const std::uint64_t begin = round_down(run_at(at).offset, limits.alignment);
      const Extent most{begin, limits.staged_bytes};
      const std::size_t item = at;
      Extent run = overlap_of(run_at(at), most);
      while (close && at + run.bytes < to.size() && run_at(at + run.bytes).offset < most.end()) {
        at += run.bytes;
        run = overlap_of(run_at(at), most);
      }
      job.parts.push_back({.file = &file,
                           .window = {begin, round_up(run.end() - begin, limits.alignment)},
                           .skip = run.offset - begin,
                           .data = to.subspan(at, run.bytes),
                           .item = item});
      at += run.bytes;
    }
  }

  void scatter(const Part& part) const {
    for (std::size_t at = part.item; &to[at] != part.data.data();) {
      const Extent run = run_at(at);
      std::memcpy(&to[at], part.memory + (run.offset - part.window.offset), run.bytes);
      at += run.bytes;
    }
  }

 private:
  /// Reading this much costs about as much as a request.
  static constexpr std::uint64_t most_gap_bytes = 32_KiB;

  /// What is left of the run that `to[at]` comes from.
  Extent run_at(std::size_t at) const {
    const std::uint64_t within = (first + at) % strides.run_bytes;
    return {strides.first + (first + at) / strides.run_bytes * strides.stride + within,
            std::min<std::uint64_t>(strides.run_bytes - within, to.size() - at)};
  }
};

}  // namespace spillway::detail
