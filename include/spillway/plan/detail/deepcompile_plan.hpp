// DeepCompile's three passes as a strategy: gather and release, prefetch, then selective gather.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <utility>
#include <vector>

#include <spillway/plan/deepcompile.hpp>
#include <spillway/plan/detail/gaps.hpp>
#include <spillway/plan/detail/schedule.hpp>
#include <spillway/plan/detail/simulation.hpp>

namespace spillway::detail::planning {

template <CostModel Model>
class DeepCompilePlanner {
 public:
  DeepCompilePlanner(const Trace& trace, const GapProblem& problem, std::uint64_t budget_bytes,
                     const Model& model, const DeepCompileOptions& options)
      : trace_(trace),
        problem_(problem),
        budget_bytes_(std::min(budget_bytes, 2 * max_trace_bytes)),
        model_(model),
        options_(options) {
    while (backward_ < problem.ops &&
           !trace.ops[static_cast<std::size_t>(backward_)].name.starts_with("bwd.")) {
      ++backward_;
    }
  }

  Plan plan() const {
    const Schedule gathers = make_demand_schedule(problem_, kept_within_graphs());
    const Graph forward = make_graph(gathers, 0, backward_);
    const Graph backward = make_graph(gathers, backward_, problem_.ops);
    // The pass can overshoot its limit. Lower that by the excess, and by at least a growing step.
    std::uint64_t limit = std::min(budget_bytes_, prefetch_limit({&budget_bytes_, 1}, options_));
    for (std::uint64_t step = limit / 256 + 1; limit > 0; step *= 2) {
      Schedule schedule = gathers;
      prefetch(forward, limit, schedule);
      prefetch(backward, limit, schedule);
      const std::int64_t spare = least_free(schedule);
      if (spare >= 0) return finish(std::move(schedule));
      limit -= std::min(limit, std::max(step, static_cast<std::uint64_t>(-spare)));
    }
    return finish(gathers);
  }

 private:
  struct Graph {
    std::vector<GraphNode> nodes;
    /// For each all-gather, its index among the schedule's fetches.
    std::vector<std::size_t> fetch_of;
    Position first_op = 0;
  };

  /// A tensor is held from its first use in a graph to its last. Where that does not fit, it is
  /// gathered again for each run of uses.
  GapSet kept_within_graphs() const {
    GapSet within_runs = empty_gaps(problem_);
    GapSet kept(within_runs.size());
    for (std::size_t g = 0; g < kept.size(); ++g) {
      const Gap& gap = problem_.gaps[g];
      const bool one_graph = gap.begin > 0 && (gap.begin <= backward_) == (gap.end < backward_);
      if (!one_graph && gap.refetch && gap.bytes > 0) within_runs[g] = 0;
      kept[g] = one_graph || within_runs[g];
    }
    const PerOp<std::int64_t> free_bytes = free_beside(problem_, kept);
    const bool fits =
        *std::min_element(free_bytes.values().begin(), free_bytes.values().end()) >= 0;
    return fits ? kept : within_runs;
  }

  Graph make_graph(const Schedule& gathers, Position first_op, Position end_op) const {
    const PerOp<std::int64_t> free_bytes = free_beside(problem_, gathers.kept);
    Graph graph{.nodes = {}, .fetch_of = {}, .first_op = first_op};
    const auto add = [&](NodeKind kind, std::uint64_t peak, std::uint64_t bytes,
                         std::size_t fetch) {
      graph.nodes.push_back({.kind = kind, .peak_bytes = peak, .bytes = bytes});
      graph.fetch_of.push_back(fetch);
    };
    add(NodeKind::placeholder, 0, 0, 0);
    const std::vector<Fetch>& fetches = gathers.fetches;
    std::size_t next = 0;
    while (next < fetches.size() && fetches[next].due < first_op) ++next;
    for (Position op = first_op; op < end_op; ++op) {
      const std::uint64_t at_op = budget_bytes_ - static_cast<std::uint64_t>(free_bytes[op]);
      std::uint64_t peak = at_op;
      std::size_t end = next;
      for (; end < fetches.size() && fetches[end].due == op; ++end) {
        peak -= static_cast<std::uint64_t>(fetches[end].bytes);
      }
      for (; next < end; ++next) {
        const auto bytes = static_cast<std::uint64_t>(fetches[next].bytes);
        add(NodeKind::allgather, peak += bytes, bytes, next);
      }
      add(NodeKind::compute, at_op, 0, 0);
      // The pass checks the node before the one it is at, so an op is checked from its release.
      add(NodeKind::release, at_op, 0, 0);
    }
    add(NodeKind::output, 0, 0, 0);
    return graph;
  }

  void prefetch(const Graph& graph, std::uint64_t limit, Schedule& schedule) const {
    Position op = graph.first_op;
    for (const auto& entry : schedule_prefetch(graph.nodes, limit, model_, options_).order) {
      if (entry.prefetch.empty() && graph.nodes[entry.node].kind == NodeKind::compute) ++op;
      for (const std::uint32_t node : entry.prefetch) {
        Fetch& fetch = schedule.fetches[graph.fetch_of[node]];
        fetch.issue = op;
        fetch.fused = node != entry.prefetch.front();
      }
    }
    // A tensor that is gathered again cannot be prefetched before its release, so it leaves its
    // group, with those behind it.
    Position latest = 0;
    for (std::size_t i = 0; i < schedule.fetches.size(); ++i) {
      Fetch& fetch = schedule.fetches[i];
      fetch.issue = latest = std::max({latest, fetch.issue, problem_.gaps[fetch.gap].begin});
      if (i > 0 && schedule.fetches[i - 1].issue != latest) schedule.fetches[i - 1].fused = false;
    }
  }

  std::int64_t least_free(const Schedule& schedule) const {
    PerOp<std::int64_t> free_bytes = free_beside(problem_, schedule.kept);
    Occupancy ahead(problem_.ops);
    for (const Fetch& fetch : schedule.fetches) ahead.add(fetch.issue, fetch.due, fetch.bytes);
    ahead.subtract_from(free_bytes);
    return *std::min_element(free_bytes.values().begin(), free_bytes.values().end());
  }

  /// Selective gather: the tensors that cost most per byte stay for good, until one does not fit.
  std::vector<std::uint8_t> persistent_tensors(const Schedule& schedule) const {
    std::vector<double> cost(problem_.tensors);
    std::vector<std::uint32_t> order;
    for (const Fetch& fetch : schedule.fetches) {
      const auto bytes = static_cast<std::uint64_t>(fetch.bytes);
      cost[problem_.gaps[fetch.gap].tensor] +=
          transfer_seconds(model_, bytes, Direction::read) / static_cast<double>(bytes);
    }
    for (std::uint32_t tensor = 0; tensor < cost.size(); ++tensor) {
      if (cost[tensor] > 0) order.push_back(tensor);
    }
    std::sort(order.begin(), order.end(),
              [&](auto a, auto b) { return cost[a] != cost[b] ? cost[a] > cost[b] : a < b; });
    const auto margin =
        static_cast<std::int64_t>(options_.margin * static_cast<double>(budget_bytes_));
    std::int64_t spare = least_free(schedule) - margin;
    std::vector<std::uint8_t> persistent(problem_.tensors);
    for (const std::uint32_t tensor : order) {
      spare -= static_cast<std::int64_t>(trace_.tensors[tensor].bytes);
      if (spare < 0) break;
      persistent[tensor] = 1;
    }
    return persistent;
  }

  Plan finish(Schedule schedule) const {
    const std::vector<std::uint8_t> persistent = persistent_tensors(schedule);
    for (std::size_t g = 0; g < schedule.kept.size(); ++g) {
      schedule.kept[g] |= persistent[problem_.gaps[g].tensor];
    }
    std::vector<Fetch> remaining;
    for (const Fetch& fetch : schedule.fetches) {
      if (!schedule.kept[fetch.gap]) {
        remaining.push_back(fetch);
      } else if (!fetch.fused && !remaining.empty()) {
        remaining.back().fused = false;
      }
    }
    schedule.fetches = std::move(remaining);
    schedule.writes = make_demand_schedule(problem_, schedule.kept).writes;
    return to_plan(problem_, schedule, false);
  }

  const Trace& trace_;
  const GapProblem& problem_;
  std::uint64_t budget_bytes_;
  const Model& model_;
  DeepCompileOptions options_;
  /// The first op of the backward graph, or the number of ops.
  Position backward_ = 0;
};

}  // namespace spillway::detail::planning
