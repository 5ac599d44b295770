// The planner's input: one step of a program, which repeats for ever.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <spillway/version.hpp>

namespace spillway {

/// A store's links: between the drive and host memory, between that and a discrete device, and
/// between the ranks of a sharded store.
inline constexpr std::uint32_t drive_link = 0;
inline constexpr std::uint32_t device_link = 1;
inline constexpr std::uint32_t ranks_link = 2;

/// How long one transfer of `bytes` takes.
struct LinkPoint {
  std::uint64_t bytes = 0;
  double seconds = 0;
};

struct TraceTensor {
  std::string name{};
  std::uint64_t bytes = 0;
};

/// The lists hold indices into `Trace::tensors`. A tensor is in at most one of `reads`, `updates`
/// and `overwrites`. The last two make it dirty, so that it costs a write before its memory is
/// free.
struct TraceOp {
  std::string name{};
  double seconds = 0;
  /// The op's own memory, without the tensors.
  std::uint64_t peak_bytes = 0;
  std::vector<std::uint32_t> reads{};
  std::vector<std::uint32_t> updates{};
  /// These need memory but not their old contents.
  std::vector<std::uint32_t> overwrites{};
  /// The contents of these are dead when the op ends, whether it uses them or not: they need no
  /// write, and their next use needs memory only.
  std::vector<std::uint32_t> discards{};
  /// What else was fetched over the link meanwhile, which no plan can foresee. The op's wait for it
  /// is part of its `seconds`.
  std::uint64_t unplanned_bytes = 0;
};

struct Trace {
  /// The budget that the trace was recorded under, or 0. A plan is made for the budget it is given.
  std::uint64_t budget_bytes = 0;
  /// Two or more points in increasing order of bytes, or none.
  std::vector<LinkPoint> link{};
  /// The same for writes. If only one of the two is given, it serves for both.
  std::vector<LinkPoint> write_link{};
  std::vector<TraceTensor> tensors{};
  std::vector<TraceOp> ops{};
  /// Memory that the joint strategy leaves to transfers, beyond what they need on a link that is as
  /// regular as its model. A real drive reaches its speed only with several requests queued.
  std::uint64_t slack_bytes = 0;
  /// Which link moves its tensors. A cost model sees it as `Transfer::link`.
  std::uint32_t link_index = drive_link;
};

}  // namespace spillway
