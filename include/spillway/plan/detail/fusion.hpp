// Cuts the sequence of fetches into transfers. Fusing saves latency, but a transfer is issued only
// when its last member fits, and is due when its first is used.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

#include <spillway/plan/cost_model.hpp>
#include <spillway/plan/detail/gaps.hpp>
#include <spillway/plan/detail/schedule.hpp>

namespace spillway::detail::planning {

struct FusionGoal {
  /// A second of stall counts as this many seconds by which the link finishes later.
  double stall_weight = 0.2;
  /// When the link finishes the last step's fetches, counted from the start of this step.
  double link_free = 0;
};

/// Dynamic programming that keeps, for each prefix of the fetches, the one way to cut it with the
/// least link finish time plus weighted stall.
template <CostModel Model>
void fuse_fetches(const GapProblem& problem, const PerOp<double>& op_seconds, const Model& model,
                  FusionGoal goal, Schedule& schedule) {
  std::vector<Fetch>& fetches = schedule.fetches;
  // With no stall: when each boundary is reached, and how long the writes up to it take.
  PerOp<double> reached(problem.ops);
  PerOp<double> writing(problem.ops);
  for (const Write& write : schedule.writes) {
    const Gap& gap = problem.gaps[write.gap];
    writing[gap.begin] +=
        transfer_seconds(model, static_cast<std::uint64_t>(gap.bytes), Direction::write);
  }
  double compute_seconds = 0;
  double write_seconds = 0;
  for (Position i = 0; i < problem.ops; ++i) {
    reached.in_step(i) = compute_seconds;
    compute_seconds += op_seconds.in_step(i);
    writing.in_step(i) = write_seconds += writing.in_step(i);
  }

  struct Prefix {
    /// Without the writes so far, which every way to cut it has to carry.
    double link_free = 0;
    double stall = 0;
    std::int64_t bytes = 0;
    /// Where its last transfer starts.
    std::uint32_t cut = 0;
    /// The longest prefix on its way, itself included, whose last transfer stalls.
    std::uint32_t last_stall = 0;
  };
  std::vector<Prefix> best(fetches.size() + 1);
  const auto written_by = [&](Position at) { return writing[at] - (at < 0 ? write_seconds : 0); };
  if (!fetches.empty()) best[0].link_free = goal.link_free - written_by(fetches[0].issue);

  std::uint32_t oldest = 0;  // The first fetch that is not due before this one is issued.
  for (std::uint32_t k = 0; k < fetches.size(); ++k) {
    const Position issue = fetches[k].issue;
    while (fetches[oldest].due < issue) ++oldest;
    const double writes = written_by(issue);
    const double unstalled_issue = reached[issue] - (issue < 0 ? compute_seconds : 0) - writes;
    const std::int64_t bytes = best[k].bytes + fetches[k].bytes;
    double least = std::numeric_limits<double>::infinity();

    const auto try_cut = [&](std::uint32_t cut) {
      const Prefix& before = best[cut];
      // Only the stalls of ops before `issue` delay it. A few steps back give a bound on them.
      std::uint32_t at = before.last_stall;
      for (int depth = 0; depth < 8 && at > 0; ++depth) {
        if (unstalled_issue + best[at].stall <= before.link_free) break;
        if (fetches[best[at].cut].due < issue) break;
        at = best[best[at].cut].last_stall;
      }
      const auto size = static_cast<std::uint64_t>(bytes - before.bytes);
      const double end = std::max(before.link_free, unstalled_issue + best[at].stall) +
                         transfer_seconds(model, size, Direction::read);
      const double stall = std::max(before.stall, end + writes - reached.in_step(fetches[cut].due));
      const double cost = end + goal.stall_weight * stall;
      if (cost >= least) return;
      least = cost;
      best[k + 1] = {end, stall, bytes, cut, stall > before.stall ? k + 1 : before.last_stall};
    };
    // Nearby cuts, ever sparser ones further back, and the cut that suited the fetch before.
    for (std::uint32_t back = 0; back < k - oldest; back += std::max(back, 1U)) try_cut(k - back);
    try_cut(oldest);
    if (best[k].cut > oldest && best[k].cut + 2 < k) try_cut(best[k].cut);
  }
  for (std::size_t end = fetches.size(); end > 0; end = best[end].cut) {
    for (std::size_t i = best[end].cut; i < end; ++i) fetches[i].fused = i + 1 < end;
  }
}

}  // namespace spillway::detail::planning
