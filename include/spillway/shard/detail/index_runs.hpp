// Lists of runs of indices, each in increasing order. Every operation is one pass over its lists.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include <spillway/shard/cut.hpp>

namespace spillway::detail {

/// The indices at the `wanted` positions of the joined runs of `held`. No run of the result is
/// empty or touches the next.
template <class Runs>
constexpr Runs runs_at(const Runs& held, const Runs& wanted) {
  Runs kept;
  std::int64_t at = 0;
  for (std::size_t h = 0, w = 0; h < held.size() && w < wanted.size();) {
    const IndexRange run = held[h];
    const IndexRange positions = wanted[w];
    const std::int64_t begin = run.begin + std::clamp(positions.begin - at, {}, run.size());
    const std::int64_t end = run.begin + std::min(positions.end - at, run.size());
    if (begin < end) {
      if (kept.empty() || kept.back().end != begin) kept.push_back({begin, begin});
      kept.back().end = end;
    }
    if (positions.end - at <= run.size()) {
      ++w;
    } else {
      at += run.size();
      ++h;
    }
  }
  return kept;
}

/// Indices that two lists share, and their first position in the joined runs of each.
struct SharedRun {
  std::int64_t size = 0;
  std::int64_t from_at = 0;
  std::int64_t to_at = 0;
};

/// Those that are neighbours in both lists make one run.
template <class Runs>
std::vector<SharedRun> shared_runs(const Runs& from, const Runs& to) {
  std::vector<SharedRun> shared;
  std::int64_t from_at = 0;
  std::int64_t to_at = 0;
  for (std::size_t f = 0, t = 0; f < from.size() && t < to.size();) {
    const IndexRange a = from[f];
    const IndexRange b = to[t];
    const IndexRange both{std::max(a.begin, b.begin), std::min(a.end, b.end)};
    if (both.size() > 0) {
      const SharedRun next{0, from_at + (both.begin - a.begin), to_at + (both.begin - b.begin)};
      if (shared.empty() || shared.back().from_at + shared.back().size != next.from_at ||
          shared.back().to_at + shared.back().size != next.to_at) {
        shared.push_back(next);
      }
      shared.back().size += both.size();
    }
    if (a.end <= b.end) {
      from_at += a.size();
      ++f;
    } else {
      to_at += b.size();
      ++t;
    }
  }
  return shared;
}

}  // namespace spillway::detail
