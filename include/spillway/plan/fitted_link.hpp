// A cost model fitted by least squares. This is the one header of the planner that needs Eigen.
#pragma once

#include <cmath>
#include <cstddef>
#include <limits>
#include <span>
#include <string_view>
#include <vector>

#include <Eigen/Cholesky>
#include <Eigen/Core>

#include <spillway/core/direction.hpp>
#include <spillway/core/error.hpp>
#include <spillway/plan/cost_model.hpp>
#include <spillway/plan/trace.hpp>

namespace spillway {

/// seconds = a + b * sqrt(bytes) + c * bytes, with the least squared relative error and no
/// coefficient below 0. The middle term is for links that reach their bandwidth only slowly. The
/// samples may be noisy, repeated and in any order. One that is far quicker than the rest imply is
/// left out.
class FittedLink {
 public:
  explicit FittedLink(std::span<const LinkPoint> read, std::span<const LinkPoint> write = {})
      : read_(fit(read, "link")), write_(write.empty() ? read_ : fit(write, "write_link")) {}

  double seconds(Transfer transfer) const noexcept {
    if (transfer.bytes == 0) return 0;
    const Eigen::Vector3d& coefficients = transfer.direction == Direction::read ? read_ : write_;
    return coefficients.dot(terms(static_cast<double>(transfer.bytes)));
  }

 private:
  static Eigen::Vector3d terms(double bytes) { return {1, std::sqrt(bytes), bytes}; }

  static void check(std::span<const LinkPoint> samples, std::string_view field) {
    bool varied = false;
    for (std::size_t i = 0; i < samples.size(); ++i) {
      varied = varied || samples[i].bytes != samples[0].bytes;
      if (detail::is_duration(samples[i].seconds)) continue;
      detail::fail(Errc::invalid_argument, "cannot fit ", field, '[', i, "]: it takes ",
                   samples[i].seconds, " seconds; a time must lie between 0 and ",
                   detail::max_seconds);
    }
    if (!varied) {
      detail::fail(Errc::invalid_argument, "cannot fit ", field,
                   ": it needs samples of two or more sizes");
    }
  }

  static Eigen::Vector3d fit(std::span<const LinkPoint> all, std::string_view field) {
    check(all, field);
    if (detail::all_take_as_long(all)) return {all[0].seconds, 0, 0};
    const std::vector<LinkPoint> samples = detail::trusted_points(all);
    const double longest_slope = detail::seconds_per_byte(samples.back());
    if (samples.front().bytes == samples.back().bytes) return {0, 0, longest_slope};
    Eigen::Matrix3d normal = Eigen::Matrix3d::Zero();
    Eigen::Vector3d target = Eigen::Vector3d::Zero();
    for (const LinkPoint& sample : samples) {
      const double weight = detail::relative_weight(sample);
      const Eigen::Vector3d row = weight * terms(static_cast<double>(sample.bytes));
      normal += row * row.transpose();
      target += row * (weight * sample.seconds);
    }
    // The terms differ by many orders of magnitude until they are scaled.
    const Eigen::Vector3d scale = normal.diagonal().cwiseSqrt().cwiseInverse();
    normal = scale.asDiagonal() * normal * scale.asDiagonal();
    target = target.cwiseProduct(scale);

    // The best fit with no negative coefficient is the plain fit of some subset of the terms. The
    // straight line comes first, and wins a tie.
    Eigen::Vector3d best = Eigen::Vector3d::Zero();
    double least_error = std::numeric_limits<double>::infinity();
    for (const int subset : {0b101, 0b001, 0b100, 0b010, 0b011, 0b110, 0b111}) {
      const Eigen::Vector3d used(subset & 1, subset >> 1 & 1, subset >> 2 & 1);
      Eigen::Matrix3d system = used.asDiagonal() * normal * used.asDiagonal();
      system.diagonal().setOnes();
      const Eigen::Vector3d fitted = system.ldlt().solve(target.cwiseProduct(used));
      const double error = fitted.dot(normal * fitted - 2 * target);
      if (fitted.minCoeff() < 0 || !(error < least_error - 1e-9)) continue;
      least_error = error;
      best = fitted;
    }
    if (best[1] == 0 && best[2] == 0) {  // Times that do not grow with size.
      best[2] = longest_slope / scale[2];
      best[0] = std::max(0.0, target[0] - normal(0, 2) * best[2]);
    }
    return best.cwiseProduct(scale);
  }

  Eigen::Vector3d read_;
  Eigen::Vector3d write_;
};
static_assert(CostModel<FittedLink>);

}  // namespace spillway
