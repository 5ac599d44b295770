#pragma once

#include <spillway/plan/detail/check_trace.hpp>
#include <spillway/plan/plan.hpp>
#include <spillway/store/detail/device/device_pool.hpp>

namespace spillway::detail {

/// A scheduler for memory that is recycled by size. It seeks the largest budget at which the most
/// blocks that a plan holds of each size all fit together, so that a step needs no allocation.
/// Those counts go to `quotas`. Where no plan is like that, it gives the plan for the whole budget,
/// and no quotas.
template <class Scheduler>
struct BlockFitter {
  Scheduler& scheduler;
  SlabShapes shapes;
  BlockCounts& quotas;

  Plan plan(Trace trace, std::uint64_t budget_bytes) {
    std::uint64_t other_bytes = 0;
    for (const TraceOp& op : trace.ops) other_bytes = std::max(other_bytes, op.peak_bytes);
    Plan best;
    quotas.clear();
    std::uint64_t allowed = budget_bytes;
    std::uint64_t too_much = budget_bytes;
    std::uint64_t enough = 0;  // The most that has fitted.
    for (int attempt = 0; attempt < attempts; ++attempt) {
      Plan candidate = scheduler.plan(trace, allowed);
      BlockCounts counts = peak_counts(trace, candidate);
      std::uint64_t needed = other_bytes;
      for (const auto& [bytes, count] : counts) needed += shapes.bytes_for(bytes, count);
      if (shapes.counts_pages()) needed = round_up(needed, device_page_bytes);
      const bool fits = needed <= budget_bytes;
      const bool kept_more =
          !fits && enough == 0 && keep_sole_users(trace, candidate, budget_bytes);
      (fits ? enough : too_much) = allowed;
      if (fits) quotas = std::move(counts);
      if (fits || attempt == 0) best = std::move(candidate);
      if (enough != 0) {
        if (too_much - enough <= budget_bytes / 32) break;
        allowed = enough + (too_much - enough) / 2;
        continue;
      }
      const std::uint64_t least = least_budget(trace);
      if (least > budget_bytes || (allowed <= least && !kept_more)) break;
      const double excess = 1 - static_cast<double>(budget_bytes) / static_cast<double>(needed);
      const auto cut = std::max(static_cast<std::uint64_t>(excess * static_cast<double>(allowed)),
                                budget_bytes >> (attempts - attempt - 1));
      allowed = std::max(least, allowed - std::min(kept_more ? 0 : cut, allowed));
    }
    return best;
  }

 private:
  static constexpr int attempts = 8;

  /// A tensor whose size is its own has a buffer for good, so nothing is won by releasing it. Has
  /// every op read each such tensor that the plan releases, and returns whether there were any.
  static bool keep_sole_users(Trace& trace, const Plan& plan, std::uint64_t budget_bytes) {
    BlockCounts users;
    std::uint64_t one_of_each = 0;
    for (const TraceTensor& tensor : trace.tensors) {
      if (users[tensor.bytes]++ == 0) one_of_each += tensor.bytes;
    }
    if (one_of_each > budget_bytes) return false;
    bool any = false;
    for (const PlanAction& action : plan.actions()) {
      for (const std::uint32_t tensor : action.release) {
        if (std::exchange(users[trace.tensors[tensor].bytes], 0) != 1) continue;
        const auto lacks = [&](const std::vector<std::uint32_t>& list) {
          return std::find(list.begin(), list.end(), tensor) == list.end();
        };
        for (TraceOp& op : trace.ops) {
          if (!lacks(op.reads) || !lacks(op.updates) || !lacks(op.overwrites)) continue;
          op.reads.push_back(tensor);
          any = true;
        }
      }
    }
    return any;
  }

  static BlockCounts peak_counts(const Trace& trace, const Plan& plan) {
    BlockCounts now;
    BlockCounts most;
    const auto hold = [&](std::uint32_t tensor) {
      const std::size_t bytes = trace.tensors[tensor].bytes;
      most[bytes] = std::max(most[bytes], ++now[bytes]);
    };
    for (const std::uint32_t tensor : plan.resident()) hold(tensor);
    for (const PlanAction& action : plan.actions()) {
      for (const std::uint32_t tensor : action.release) --now[trace.tensors[tensor].bytes];
      for (const auto& transfer : action.fetch) {
        for (const std::uint32_t tensor : transfer) hold(tensor);
      }
    }
    return most;
  }
};

}  // namespace spillway::detail
