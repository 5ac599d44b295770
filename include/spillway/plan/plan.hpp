// The planner's output: what stays in memory, and what moves when.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include <spillway/version.hpp>

namespace spillway {

/// What happens when op `before_op - 1` ends, in this order: `write`, `release`, `fetch`.
/// `before_op` equal to the number of ops means after the last one.
struct PlanAction {
  std::uint32_t before_op = 0;
  /// Frees these tensors. A release waits for the tensor's write, if it has one under way.
  std::vector<std::uint32_t> release{};
  /// Each list is one fused transfer. A tensor that needs only memory costs no time on the link.
  std::vector<std::vector<std::uint32_t>> fetch{};
  /// Starts the write-back of these dirty tensors, one transfer each. They stay held.
  std::vector<std::uint32_t> write{};
};

class Plan {
 public:
  Plan() = default;
  Plan(std::vector<std::uint32_t> resident, std::vector<PlanAction> actions,
       double step_seconds = 0, std::uint64_t peak_bytes = 0)
      : resident_(std::move(resident)),
        actions_(std::move(actions)),
        step_seconds_(step_seconds),
        peak_bytes_(peak_bytes) {}

  /// The tensors that are held, or in flight either way, at the start of every step.
  const std::vector<std::uint32_t>& resident() const noexcept { return resident_; }
  /// In strictly increasing order of `before_op`.
  const std::vector<PlanAction>& actions() const noexcept { return actions_; }
  /// The predicted mean time of a step, in the long run.
  double step_seconds() const noexcept { return step_seconds_; }
  /// The most memory in use at any op: the op's own and the tensors held.
  std::uint64_t peak_bytes() const noexcept { return peak_bytes_; }

 private:
  std::vector<std::uint32_t> resident_;
  std::vector<PlanAction> actions_;
  double step_seconds_ = 0;
  std::uint64_t peak_bytes_ = 0;
};

}  // namespace spillway
