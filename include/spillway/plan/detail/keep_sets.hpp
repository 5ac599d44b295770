// Ways to choose the gaps to keep, and to change a choice. Every set they return fits the budget.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <utility>
#include <vector>

#include <spillway/core/detail/lazy.hpp>
#include <spillway/plan/cost_model.hpp>
#include <spillway/plan/detail/free_tree.hpp>
#include <spillway/plan/detail/gaps.hpp>
#include <spillway/plan/detail/timing.hpp>

namespace spillway::detail::planning {

/// The gaps that there is a reason to keep, the best first.
using GapOrder = std::vector<std::uint32_t>;

/// For each op, the part of the time around it that would be stall if nothing were kept and the
/// link never idled.
template <CostModel Model>
PerOp<double> local_stall(const GapProblem& problem, const Model& model) {
  PerOp<double> link_seconds(problem.ops);
  for (const Gap& gap : problem.gaps) {
    if (gap.begin == gap.keep_end) continue;
    const auto bytes = static_cast<std::uint64_t>(gap.bytes);
    if (gap.refetch) link_seconds[gap.end] += transfer_seconds(model, bytes, Direction::read);
    if (gap.modified) link_seconds[gap.begin] += transfer_seconds(model, bytes, Direction::write);
  }
  const Position reach = std::min(8, problem.ops / 4);
  PerOp<double> stall(problem.ops);
  for (Position i = 0; i < problem.ops; ++i) {
    double link = 0;
    double compute = 0;
    for (Position j = i - reach; j <= i + reach; ++j) {
      link += link_seconds[j];
      compute += problem.op_seconds[j];
    }
    stall[i] = link > compute ? 1 - compute / link : 0;
  }
  return stall;
}

/// Five rankings. The first takes short gaps first, because they save a transfer for the least
/// memory over time. The others bend that toward tensors that cost most per byte, toward large
/// ones, toward chance, and toward transfers that fall where the link is the bottleneck. Near ties
/// are spread evenly over the step, so that the link has work all through it.
template <CostModel Model>
std::vector<GapOrder> rank_gaps(const GapProblem& problem, const Model& model) {
  constexpr double golden_ratio = 0.6180339887498949;
  std::vector<std::vector<std::pair<double, std::uint32_t>>> keys(5);
  const PerOp<double> stall = local_stall(problem, model);
  for (std::uint32_t g = 0; g < problem.gaps.size(); ++g) {
    const Gap& gap = problem.gaps[g];
    const auto bytes = static_cast<std::uint64_t>(gap.bytes);
    // A write that an earlier use caused may be saved at another gap, or only put off.
    const double writes = !gap.may_be_dirty ? 0 : gap.modified || gap.discarded ? 1 : 0.5;
    const double reads = gap.refetch ? 1 : 0;
    if (gap.begin == gap.keep_end || bytes == 0 || reads + writes == 0) continue;
    const double saved = reads * transfer_seconds(model, bytes, Direction::read) +
                         writes * transfer_seconds(model, bytes, Direction::write);
    const auto size = static_cast<double>(bytes);
    const double spread = g * golden_ratio - std::floor(g * golden_ratio);
    const double length = gap.keep_end - gap.begin;
    const double near = length * (1 + spread / 50);
    keys[0].emplace_back(near / (reads + writes), g);
    keys[1].emplace_back(near * size / std::max(saved, 1e-30), g);
    keys[2].emplace_back(near / (reads + writes) / std::sqrt(std::sqrt(size)), g);
    keys[3].emplace_back(length * (1 + spread) / (reads + writes), g);
    const double relief = reads * stall[gap.end] + writes * stall[gap.begin];
    keys[4].emplace_back(std::sqrt(std::sqrt(std::sqrt(near))) / (0.05 + relief), g);
  }
  std::vector<GapOrder> orders;
  for (auto& keyed : keys) {
    std::sort(keyed.begin(), keyed.end());
    GapOrder& order = orders.emplace_back();
    for (const auto& entry : keyed) order.push_back(entry.second);
  }
  return orders;
}

/// Keeps gaps in order while `reserve` stays free for transfers. Tiny tensors may dip into it.
template <class = Lazy>
GapSet keep_with_reserve(const GapProblem& problem, const GapOrder& order, std::int64_t reserve) {
  GapSet kept = empty_gaps(problem);
  FreeTree free_bytes(problem.room_bytes);
  for (const std::uint32_t g : order) {
    const Gap& gap = problem.gaps[g];
    const std::int64_t left = gap.bytes < reserve / 64 ? reserve - reserve / 10 : reserve;
    kept[g] = free_bytes.take(gap.begin, gap.keep_end, gap.bytes, left);
  }
  return kept;
}

enum class KeepFrom { critical_gaps, all_gaps };

/// Keeps more gaps in the memory that the transfers do not need, up to `portion` of the bytes on
/// offer. This only takes work off the link. Returns whether it kept any.
template <class = Lazy>
bool keep_in_slack(const GapProblem& problem, const GapOrder& order,
                   const std::vector<Slack>& slack, KeepFrom from, double portion, GapSet& kept) {
  const auto offered = [&](std::size_t g) {
    return !kept[g] && (slack[g].critical || from == KeepFrom::all_gaps);
  };
  Occupancy needed(problem.ops);
  double quota = 0;
  for (std::size_t g = 0; g < slack.size(); ++g) {
    const Gap& gap = problem.gaps[g];
    needed.add(gap.begin, slack[g].begin, gap.bytes);
    needed.add(slack[g].end, gap.keep_end, gap.bytes);
    if (offered(g)) quota += portion * static_cast<double>(gap.bytes);
  }
  PerOp<std::int64_t> spare = problem.room_bytes;
  needed.subtract_from(spare);
  FreeTree free_bytes(spare);
  bool any = false;
  for (const std::uint32_t g : order) {
    const std::int64_t bytes = problem.gaps[g].bytes;
    if (!offered(g) || !free_bytes.take(slack[g].begin, slack[g].end, bytes)) continue;
    kept[g] = 1;
    any = true;
    quota -= static_cast<double>(bytes);
    if (quota < 0) break;
  }
  return any;
}

/// Keeps the first `count` of `gaps` that fit the budget, whatever that leaves for transfers.
template <class = Lazy>
void keep_regardless(const GapProblem& problem, const GapOrder& gaps, std::size_t count,
                     GapSet& kept) {
  FreeTree free_bytes(free_beside(problem, kept));
  for (const std::uint32_t g : gaps) {
    const Gap& gap = problem.gaps[g];
    kept[g] = free_bytes.take(gap.begin, gap.keep_end, gap.bytes);
    if (kept[g] && --count == 0) return;
  }
}

/// The op during which the link idles, for the idle moment that lies `fraction` through them all.
template <class = Lazy>
Position idle_op(const Timing& timing, double fraction) {
  const std::vector<LinkJob>& jobs = timing.jobs;
  double idle = timing.step_seconds;
  for (const LinkJob& job : jobs) idle -= job.seconds;
  idle *= fraction;
  double link_free = jobs.back().start + jobs.back().seconds - timing.step_seconds;
  for (const LinkJob& job : jobs) {
    idle -= job.start - link_free;
    if (idle < 0) return job.issue - 1;
    link_free = job.start + job.seconds;
  }
  return jobs[static_cast<std::size_t>(fraction * static_cast<double>(jobs.size()))].issue - 1;
}

}  // namespace spillway::detail::planning
