// Measures a link: a drive, a communicator, or anything else that can move a number of bytes.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <vector>

#include <spillway/core/error.hpp>
#include <spillway/core/timer.hpp>
#include <spillway/plan/cost_model.hpp>
#include <spillway/plan/trace.hpp>

namespace spillway {

struct CalibrationOptions {
  std::uint64_t min_bytes = 4096;
  std::uint64_t max_bytes = std::uint64_t{16} << 20;
  /// Each size is this many times the one before. The last is `max_bytes`.
  std::uint32_t growth = 4;
  std::uint32_t repeats = 5;
};

/// Calls `transfer(bytes)`, which does one transfer and waits for it, and returns the median time
/// of each size, raised where needed so that no size is quicker than a smaller one. If `transfer`
/// returns a floating-point number, that is taken as its time in seconds, as from a device's
/// events.
///
/// One untimed transfer of `max_bytes` comes first. The calls depend only on the options, so ranks
/// can calibrate a collective together.
template <std::invocable<std::uint64_t> DoTransfer>
std::vector<LinkPoint> calibrate_link(DoTransfer&& transfer,
                                      const CalibrationOptions& options = {}) {
  if (options.min_bytes == 0 || options.min_bytes >= options.max_bytes || options.growth < 2 ||
      options.repeats == 0) {
    detail::fail(Errc::invalid_argument, "cannot calibrate from ", options.min_bytes, " to ",
                 options.max_bytes, " bytes with a growth of ", options.growth, " and ",
                 options.repeats, " repeats: it needs 0 < min_bytes < max_bytes, a growth of 2 or ",
                 "more, and at least one repeat");
  }
  const auto measure = [&](std::uint64_t bytes) -> double {
    if constexpr (std::is_floating_point_v<std::invoke_result_t<DoTransfer, std::uint64_t>>) {
      const double seconds = transfer(bytes);
      if (!detail::is_duration(seconds)) {
        detail::fail(Errc::invalid_argument, "cannot calibrate: a transfer of ", bytes,
                     " bytes reported ", seconds, " seconds; it must report a time of 0 or more");
      }
      return seconds;
    } else {
      const Timer timer;
      static_cast<void>(transfer(bytes));
      return timer.seconds();
    }
  };

  std::vector<LinkPoint> points{{options.min_bytes}};
  while (points.back().bytes <= (options.max_bytes - 1) / options.growth) {
    points.push_back({points.back().bytes * options.growth});
  }
  points.push_back({options.max_bytes});

  measure(options.max_bytes);
  // The sizes take turns, so that a slow spell does not fall on one of them.
  std::vector<std::vector<double>> samples(points.size());
  for (std::uint32_t repeat = 0; repeat < options.repeats; ++repeat) {
    for (std::size_t i = 0; i < points.size(); ++i) samples[i].push_back(measure(points[i].bytes));
  }
  double slowest = 0;
  for (std::size_t i = 0; i < points.size(); ++i) {
    std::sort(samples[i].begin(), samples[i].end());
    points[i].seconds = slowest = std::max(slowest, samples[i][(options.repeats - 1) / 2]);
  }
  return points;
}

}  // namespace spillway
