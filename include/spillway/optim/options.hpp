// What goes into an optimizer's calls and comes out of them.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string>

#include <spillway/core/dtype.hpp>
#include <spillway/optim/detail/exact.hpp>

namespace spillway {

struct OptimizerOptions {
  /// Gradients are scaled down so that their global 2-norm is at most this.
  double max_gradient_norm = detail::infinite;
  /// Skips a step in which a gradient is not finite. With neither this nor clipping, no norm is
  /// taken, which saves a pass over the gradients.
  bool skip_non_finite = true;
  std::size_t threads = 1;  ///< Counting the caller's.
  /// The size of a tile of f32 values. 0 is a 32nd of the store's budget, up to 4 MiB. With kernels
  /// on a GPU it is a 32nd of the smaller of its two budgets, up to 64 MiB.
  std::size_t tile_bytes = 0;
  /// How many tiles ahead the store is given hints, which serve it while it has no plan.
  std::size_t lookahead_tiles = 3;
  /// With kernels on a GPU: moments and masters stay in pinned host memory, and are updated there.
  /// Otherwise they stream through the device, which keeps as many as fit.
  bool state_on_host = false;
};

struct ParameterOptions {
  std::size_t group = 0;
  /// The rows in each range that the engine leases, for the optimizer to use the same ranges.
  /// 0 goes by `OptimizerOptions::tile_bytes`.
  std::int64_t tile_rows = 0;
  DType gradient_dtype = DType::f32;  ///< Or bf16, or f16.
  /// Another rank has the same gradient and counts it in the norm, so this one does not.
  bool replica = false;
};

struct UpdateOptions {
  /// Multiplies every gradient before the norm is taken: to average accumulated ones, or to undo
  /// loss scaling.
  double gradient_scale = 1;
};

struct UpdateReport {
  /// A gradient was not finite, so the gradients were dropped and nothing else changed.
  bool skipped = false;
  /// The first parameter whose gradient, on this rank, was not finite.
  std::string non_finite_parameter{};
  double gradient_norm = 0;  ///< Before clipping. 0 if no norm was taken.
};

/// Turns this rank's sum of squared gradients into that of all ranks, the same on each. It is
/// called once a step. A sum that is not finite must make the result so.
template <class Sum>
concept RankSum = std::move_constructible<Sum> && requires(Sum& sum, double own) {
  { sum(own) } -> std::convertible_to<double>;
};

namespace detail {

/// Leaves the sum to the store, which takes it over the ranks that it is sharded over, if any.
struct StoreRanks {
  double operator()(double own) const { return own; }
};

static_assert(RankSum<StoreRanks>);

}  // namespace detail

}  // namespace spillway
