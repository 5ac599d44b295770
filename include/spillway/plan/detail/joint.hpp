// The default strategy.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <optional>
#include <vector>

#include <spillway/plan/detail/free_tree.hpp>
#include <spillway/plan/detail/schedule.hpp>
#include <spillway/plan/detail/simulation.hpp>

namespace spillway::detail {

/// The plan that moves nothing, if the budget holds every tensor that the step uses.
inline std::optional<Plan> keep_everything(const GapProblem& problem) {
  Occupancy occupancy(problem.ops);
  std::vector<std::uint32_t> resident;
  for (const Gap& gap : problem.gaps) {
    occupancy.add(gap.begin, gap.end, gap.bytes);
    if (gap.begin <= 0) resident.push_back(gap.tensor);
  }
  PerOp<std::int64_t> free_bytes = problem.room_bytes;
  occupancy.subtract_from(free_bytes);
  if (*std::min_element(free_bytes.values().begin(), free_bytes.values().end()) < 0) return {};
  std::sort(resident.begin(), resident.end());
  return Plan(std::move(resident), {});
}

template <CostModel Model>
Plan plan_jointly(const Trace& trace, const GapProblem& problem, const Model& model) {
  std::vector<std::uint32_t> order(problem.gaps.size());
  std::iota(order.begin(), order.end(), 0U);
  const auto key = [&](std::uint32_t g) {
    const Gap& gap = problem.gaps[g];
    return static_cast<std::uint64_t>(gap.keep_end - gap.begin) << 32 | (g * 2654435769U);
  };
  std::sort(order.begin(), order.end(), [&](auto a, auto b) { return key(a) < key(b); });
  const auto& room = problem.room_bytes.values();
  Plan best;
  std::int64_t reserve = *std::max_element(room.begin(), room.end());
  for (int round = 0; round < 12; ++round, reserve /= 2) {
    GapSet kept = empty_gaps(problem);
    FreeTree free_bytes(problem.room_bytes);
    for (const std::uint32_t g : order) {
      const Gap& gap = problem.gaps[g];
      if (!kept[g]) kept[g] = free_bytes.take(gap.begin, gap.keep_end, gap.bytes, reserve);
    }
    Plan plan =
        with_prediction(trace, to_plan(problem, make_schedule(problem, kept, 0.5), true), model);
    if (round == 0 || plan.step_seconds() < best.step_seconds()) best = std::move(plan);
  }
  return best;
}

}  // namespace spillway::detail
