// Finds the measurements of a link that are too quick to be true, as when a cache answered or the
// clock was too coarse. A fit of relative error would follow one of them and ignore all the rest.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <limits>
#include <span>
#include <vector>

#include <spillway/plan/trace.hpp>

namespace spillway::detail {

/// The line through one or two points that most of the others lie near. All take some time, and
/// they are in order of bytes.
class MajorityLine {
 public:
  MajorityLine(std::span<const LinkPoint> points, double tolerance) : most_(std::log(tolerance)) {
    constexpr std::size_t most_voters = 32;
    const std::size_t step = points.size() / most_voters + 1;
    for (std::size_t i = (points.size() - 1) % step; i < points.size(); i += step) {
      voters_.push_back(points[i]);
    }
    // The first line wins a tie, and a long transfer is the surest guide to a speed.
    for (auto point = voters_.rbegin(); point != voters_.rend(); ++point) consider({}, *point);
    for (std::size_t high = 0; high < voters_.size(); ++high) {
      for (std::size_t low = 0; low < high; ++low) consider(voters_[low], voters_[high]);
    }
  }

  double seconds(const LinkPoint& point) const { return best_.at(point); }

 private:
  struct Line {
    double latency = 0;
    double slope = 0;
    double at(const LinkPoint& point) const {
      return latency + slope * static_cast<double>(point.bytes);
    }
  };

  void consider(const LinkPoint& low, const LinkPoint& high) {
    if (low.bytes == high.bytes) return;
    const double slope = (high.seconds - low.seconds) / static_cast<double>(high.bytes - low.bytes);
    const Line line{low.seconds - slope * static_cast<double>(low.bytes), slope};
    if (line.latency < 0 || line.slope < 0) return;
    double error = 0;
    for (const LinkPoint& voter : voters_) {
      const double expected = line.at(voter);
      error += expected > 0 ? std::min(std::abs(std::log(voter.seconds / expected)), most_) : most_;
    }
    if (error >= least_error_ - 1e-9) return;
    least_error_ = error;
    best_ = line;
  }

  double most_;  ///< What one point can add to a line's error.
  std::vector<LinkPoint> voters_;
  Line best_;
  double least_error_ = std::numeric_limits<double>::max();
};

/// In order of bytes, without those that take no time or are over `tolerance` times as quick as the
/// rest imply. None are left only if none took any time.
inline std::vector<LinkPoint> trusted_points(std::span<const LinkPoint> all, double tolerance = 3) {
  std::vector<LinkPoint> points(all.begin(), all.end());
  std::erase_if(points, [](const LinkPoint& point) { return point.seconds == 0; });
  std::sort(points.begin(), points.end(), [](const LinkPoint& a, const LinkPoint& b) {
    return a.bytes != b.bytes ? a.bytes < b.bytes : a.seconds < b.seconds;
  });
  if (points.empty()) return points;
  const MajorityLine line(points, tolerance);
  std::erase_if(points, [&](const LinkPoint& point) {
    return point.seconds * tolerance < line.seconds(point);
  });
  return points;
}

}  // namespace spillway::detail
