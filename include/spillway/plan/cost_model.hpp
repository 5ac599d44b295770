// How long a transfer takes: the CostModel concept and the two models that need no dependency.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <string_view>
#include <vector>

#include <spillway/core/direction.hpp>
#include <spillway/core/error.hpp>
#include <spillway/plan/detail/trusted_points.hpp>
#include <spillway/plan/trace.hpp>

namespace spillway {

struct Transfer {
  std::uint64_t bytes = 0;
  Direction direction = Direction::read;
  /// Which link carries it. It is the `link_index` of the trace that is being planned.
  std::uint32_t link = drive_link;
};

/// `seconds` is the time of one transfer on an idle link. It is finite, is not negative, and is the
/// same each time it is asked. A model that can be built from two spans of `LinkPoint` (reads, then
/// writes, which may be empty) is derived from the trace when a scheduler is given none.
template <class Model>
concept CostModel = std::copy_constructible<Model> && requires(const Model& model, Transfer what) {
  { model.seconds(what) } -> std::convertible_to<double>;
};

namespace detail {

/// Past this (30,000 years), sums of times could overflow.
inline constexpr double max_seconds = 1e12;

inline bool is_duration(double seconds) { return seconds >= 0 && seconds <= max_seconds; }

inline void check_link(std::span<const LinkPoint> points, std::string_view field) {
  if (points.size() < 2) {
    fail(Errc::invalid_argument, field, " has ", points.size(),
         " points; it needs two or more, in increasing order of bytes");
  }
  for (std::size_t i = 0; i < points.size(); ++i) {
    if (!is_duration(points[i].seconds)) {
      fail(Errc::invalid_argument, field, '[', i, "] takes ", points[i].seconds,
           " seconds; a time must lie between 0 and ", max_seconds);
    }
    if (i > 0 && points[i].bytes <= points[i - 1].bytes) {
      fail(Errc::invalid_argument, field, '[', i, "] has ", points[i].bytes, " bytes after ",
           points[i - 1].bytes, "; sort the points in strictly increasing order of bytes");
    }
  }
}

[[noreturn]] inline void refuse_cost(double seconds, std::uint64_t bytes) {
  fail(Errc::invalid_argument, "the cost model gives ", seconds, " seconds for ", bytes,
       " bytes; it must give a finite time of 0 or more");
}

/// Asks a model, which may be the user's, and holds it to its contract.
template <CostModel Model>
inline double transfer_seconds(const Model& model, std::uint64_t bytes, Direction direction) {
  if (bytes == 0) return 0;
  const double seconds = model.seconds(Transfer{bytes, direction});
  if (!(seconds >= 0 && seconds <= std::numeric_limits<double>::max())) refuse_cost(seconds, bytes);
  return seconds;
}

/// A model that is asked about one link.
template <CostModel Model>
struct OnLink {
  Model model;
  std::uint32_t link;

  double seconds(Transfer transfer) const {
    transfer.link = link;
    return model.seconds(transfer);
  }
};

/// The weight that makes a fit minimise relative error, so that small transfers count too.
inline double relative_weight(const LinkPoint& point) { return 1 / std::max(point.seconds, 1e-9); }

/// Whether the points describe a link that has only latency.
inline bool all_take_as_long(std::span<const LinkPoint> points) {
  return std::all_of(points.begin(), points.end(),
                     [&](const LinkPoint& point) { return point.seconds == points[0].seconds; });
}

/// Where times do not grow with size, the longest transfer still shows a speed that the link has.
inline double seconds_per_byte(const LinkPoint& longest) {
  return longest.seconds / static_cast<double>(std::max<std::uint64_t>(longest.bytes, 1));
}

}  // namespace detail

/// One direction of a link. The defaults are those of a common NVMe drive.
struct LinkSpeed {
  double latency_seconds = 100e-6;
  double bytes_per_second = 2e9;
};

/// seconds = latency + bytes / bandwidth, and nothing for no bytes.
class LatencyBandwidth {
 public:
  LatencyBandwidth() : LatencyBandwidth(LinkSpeed{}) {}
  explicit LatencyBandwidth(LinkSpeed both) : LatencyBandwidth(both, both) {}
  LatencyBandwidth(LinkSpeed read, LinkSpeed write)
      : read_(checked(read)), write_(checked(write)) {}
  /// The line with the least squared relative error, in closed form. It passes through two points
  /// unless that would take a negative latency or bandwidth. A point that is far quicker than the
  /// rest imply is left out.
  explicit LatencyBandwidth(std::span<const LinkPoint> read, std::span<const LinkPoint> write = {})
      : read_(fit(read, "link")), write_(write.empty() ? read_ : fit(write, "write_link")) {}

  LinkSpeed speed(Direction direction) const noexcept {
    return direction == Direction::read ? read_ : write_;
  }

  double seconds(Transfer transfer) const noexcept {
    if (transfer.bytes == 0) return 0;
    const LinkSpeed line = speed(transfer.direction);
    return line.latency_seconds + static_cast<double>(transfer.bytes) / line.bytes_per_second;
  }

 private:
  static LinkSpeed checked(LinkSpeed line) {
    if (!detail::is_duration(line.latency_seconds) || !(line.bytes_per_second > 0)) {
      detail::fail(Errc::invalid_argument, "cannot model a link with a latency of ",
                   line.latency_seconds, " s and ", line.bytes_per_second,
                   " bytes a second: the latency must be 0 or more, and the bandwidth above 0");
    }
    return line;
  }

  static LinkSpeed fit(std::span<const LinkPoint> all, std::string_view field) {
    detail::check_link(all, field);
    if (detail::all_take_as_long(all)) {
      return {all[0].seconds, std::numeric_limits<double>::infinity()};
    }
    const std::vector<LinkPoint> points = detail::trusted_points(all);
    const auto mean = [&](auto value) {
      double sum = 0;
      double weights = 0;
      for (const LinkPoint& point : points) {
        const double weight = detail::relative_weight(point) * detail::relative_weight(point);
        sum += weight * value(static_cast<double>(point.bytes), point.seconds);
        weights += weight;
      }
      return sum / weights;
    };
    const double mean_x = mean([](double x, double) { return x; });
    const double mean_y = mean([](double, double y) { return y; });
    const double covariance = mean([&](double x, double y) { return (x - mean_x) * (y - mean_y); });
    const double variance = mean([&](double x, double) { return (x - mean_x) * (x - mean_x); });
    if (!(covariance > 0) || detail::all_take_as_long(points)) {
      const double slope = detail::seconds_per_byte(points.back());
      return {std::max(0.0, mean_y - mean_x * slope), 1 / slope};
    }
    const double latency = mean_y - mean_x * covariance / variance;
    if (latency >= 0) return {latency, variance / covariance};
    return {0, (variance + mean_x * mean_x) / (covariance + mean_x * mean_y)};
  }

  LinkSpeed read_;
  LinkSpeed write_;
};
static_assert(CostModel<LatencyBandwidth>);

/// Measurements joined by straight lines. The first and the last line go on past the ends, unless
/// that would make a transfer far quicker than any that was measured. No bytes cost nothing.
class InterpolatedLink {
 public:
  explicit InterpolatedLink(std::span<const LinkPoint> read, std::span<const LinkPoint> write = {})
      : read_(read, "link"), write_(write.empty() ? read : write, "write_link") {}

  double seconds(Transfer transfer) const noexcept {
    if (transfer.bytes == 0) return 0;
    return (transfer.direction == Direction::read ? read_ : write_).seconds(transfer.bytes);
  }

 private:
  class Table {
   public:
    Table(std::span<const LinkPoint> points, std::string_view field)
        : points_(points.begin(), points.end()) {
      detail::check_link(points, field);
      if (!detail::all_take_as_long(points)) last_slope_ = last_slope(points);
    }

    double seconds(std::uint64_t bytes) const noexcept {
      const LinkPoint& last = points_.back();
      if (bytes > last.bytes) {
        return last.seconds + last_slope_ * static_cast<double>(bytes - last.bytes);
      }
      const auto high =
          std::partition_point(points_.begin() + 1, points_.end() - 1,
                               [&](const LinkPoint& point) { return point.bytes < bytes; });
      const LinkPoint& low = high[-1];
      const double past = static_cast<double>(bytes) - static_cast<double>(low.bytes);
      const auto width = static_cast<double>(high->bytes - low.bytes);
      const double on_line = low.seconds + (high->seconds - low.seconds) * past / width;
      if (bytes >= low.bytes) return std::max(0.0, on_line);
      const double at_same_speed = detail::seconds_per_byte(low) * static_cast<double>(bytes);
      return std::min(std::max(on_line, at_same_speed), low.seconds);
    }

   private:
    /// Noise in the last two points is multiplied by the distance past them, so their line counts
    /// only if it is not much flatter than the whole table.
    static double last_slope(std::span<const LinkPoint> all) {
      const std::vector<LinkPoint> points = detail::trusted_points(all, 8);
      const LinkPoint& last = points.back();
      const auto slope_from = [&](const LinkPoint& point) {
        return (last.seconds - point.seconds) / static_cast<double>(last.bytes - point.bytes);
      };
      const double slope = points.size() > 1 ? slope_from(points[points.size() - 2]) : 0;
      return slope > 0 && slope >= 0.4 * slope_from(points[0]) ? slope
                                                               : detail::seconds_per_byte(last);
    }

    std::vector<LinkPoint> points_;
    double last_slope_ = 0;
  };

  Table read_;
  Table write_;
};
static_assert(CostModel<InterpolatedLink>);

}  // namespace spillway
