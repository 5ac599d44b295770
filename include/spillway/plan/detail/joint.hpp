// The default strategy: a search over which gaps to keep, from which the rest of a plan follows.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <limits>
#include <optional>
#include <utility>
#include <vector>

#include <spillway/core/detail/lazy.hpp>
#include <spillway/plan/cost_model.hpp>
#include <spillway/plan/detail/fusion.hpp>
#include <spillway/plan/detail/gaps.hpp>
#include <spillway/plan/detail/keep_sets.hpp>
#include <spillway/plan/detail/schedule.hpp>
#include <spillway/plan/detail/timing.hpp>
#include <spillway/plan/plan.hpp>

namespace spillway::detail::planning {

/// The plan that moves nothing, if the budget holds every tensor that the step uses.
template <class = Lazy>
std::optional<Plan> keep_everything(const GapProblem& problem) {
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

template <class = Lazy>
GapProblem without_slack(GapProblem problem, std::uint64_t slack_bytes) {
  for (Position i = 0; i < problem.ops; ++i) {
    std::int64_t& room = problem.room_bytes.in_step(i);
    room -= static_cast<std::int64_t>(std::min(static_cast<std::uint64_t>(room), slack_bytes));
  }
  return problem;
}

/// Its work is counted in trials, each a few linear passes, and never in time: so it is repeatable.
template <CostModel Model>
class JointSearch {
 public:
  JointSearch(const GapProblem& problem, const Model& model)
      : problem_(problem),
        model_(model),
        orders_(rank_gaps(problem, model)),
        op_seconds_(problem.op_seconds),
        ideal_seconds_(problem.compute_seconds) {}

  /// `roomy` is the same problem with at least as much room, which is left to the transfers.
  Plan plan(double effort, const GapProblem& roomy) && {
    // Small traces get hundreds of trials, and large ones little more than the search for a
    // reserve.
    const double size =
        problem_.ops + static_cast<double>(problem_.gaps.size() + problem_.write_order.size());
    const double trials = effort * std::min(1.2e6 / size + 26, 400.0);
    trials_left_ = static_cast<std::int64_t>(trials);
    search();
    if (stall_free()) {
      // Among the plans that do not stall, find the one that does best if the ops come early.
      hurry(0.75);
      trials_left_ = std::min(trials_left_, static_cast<std::int64_t>(trials / 3));
      search();
    }
    keep_what_is_spare();
    if (roomy.room_bytes.values() == problem_.room_bytes.values())
      return to_plan(problem_, best_.schedule, true);
    // Writes may use the extra room too, unless only their limits keep them from taking all of it.
    const Trial loose = timed(roomy, roomy.op_seconds, best_.schedule.kept, best_.fusion,
                              {.share = best_.behind.share});
    if (best_.behind.limits.empty()) return to_plan(roomy, loose.schedule, true);
    const Trial tight =
        timed(roomy, roomy.op_seconds, best_.schedule.kept, best_.fusion, best_.behind);
    return to_plan(roomy, (tight.seconds() * rounding < loose.seconds() ? tight : loose).schedule,
                   true);
  }

 private:
  struct Trial {
    Schedule schedule;
    FusionGoal fusion;
    WriteBehind behind;
    Timing timing{.step_seconds = std::numeric_limits<double>::infinity()};

    double seconds() const { return timing.step_seconds; }
  };

  static constexpr double rounding = 1 + 1e-9;

  bool stall_free() const { return best_.seconds() <= ideal_seconds_ * (1 + 1e-5); }
  bool finished() const { return trials_left_ <= 0 || stall_free(); }

  /// In [0, 1), the same on every platform.
  double random() {
    random_state_ = random_state_ * 6364136223846793005U + 1442695040888963407U;
    return static_cast<double>(random_state_ >> 11) * 0x1p-53;
  }

  std::size_t random_below(std::size_t count) {
    return static_cast<std::size_t>(random() * static_cast<double>(count));
  }

  /// From 1 to `most + 1`, with each order of magnitude as likely as the next.
  std::size_t random_count(std::size_t most) {
    return static_cast<std::size_t>(std::pow(static_cast<double>(most) + 2, random()));
  }

  PerOp<double> paced(double pace) const {
    PerOp<double> op_seconds = problem_.op_seconds;
    for (Position i = 0; i < problem_.ops; ++i) op_seconds.in_step(i) *= pace;
    return op_seconds;
  }

  /// From now on, judges trials with ops that take `pace` times as long, and accepts only those
  /// that lose nothing at the true pace.
  void hurry(double pace) {
    true_seconds_ = best_.seconds();
    op_seconds_ = paced(pace);
    ideal_seconds_ *= pace;
    best_.timing = time_jobs(op_seconds_, best_.timing.jobs);
  }

  bool acceptable(const Trial& trial) const {
    return !true_seconds_ || time_jobs(problem_.op_seconds, trial.timing.jobs).step_seconds <=
                                 *true_seconds_ * rounding;
  }

  Trial timed(const GapProblem& problem, const PerOp<double>& op_seconds, GapSet kept,
              FusionGoal fusion, WriteBehind behind) const {
    Trial trial{make_schedule(problem, std::move(kept), behind), fusion, std::move(behind)};
    fuse_fetches(problem, op_seconds, model_, fusion, trial.schedule);
    trial.timing = time_jobs(op_seconds, link_jobs(problem, trial.schedule, model_));
    return trial;
  }

  Trial attempt(GapSet kept, FusionGoal fusion, WriteBehind behind) {
    --trials_left_;
    Trial trial = timed(problem_, op_seconds_, std::move(kept), fusion, std::move(behind));
    trial.fusion.link_free = last_arrival(trial.schedule, trial.timing);
    if (trial.seconds() * rounding < best_.seconds() && acceptable(trial)) best_ = trial;
    return trial;
  }

  /// Keeps what causes stalls, in batches of `portion` and then all that fits. Returns the best.
  Trial grow(Trial trial, const GapOrder& order, double portion, int batches) {
    Trial fastest = trial;
    for (int batch = 1; batch <= batches && !finished(); ++batch) {
      GapSet kept = trial.schedule.kept;
      if (!keep_in_slack(problem_, order, find_slack(problem_, trial.schedule, trial.timing),
                         KeepFrom::critical_gaps, batch == batches ? 1 : portion, kept)) {
        break;
      }
      trial = attempt(std::move(kept), trial.fusion, trial.behind);
      if (trial.seconds() <= fastest.seconds()) fastest = trial;
    }
    return fastest;
  }

  /// Tries the regular patterns, then changes the best of them at random while trials are left.
  void search() {
    const Trial bare = attempt(empty_gaps(problem_), {}, {});
    if (bare.timing.jobs.empty()) return;
    search_reserves();
    grow(best_, orders_.front(), 1, 2);
    for (const double weight : {0.01, 0.05, 0.8}) {
      if (!finished()) attempt(best_.schedule.kept, {weight, best_.fusion.link_free}, best_.behind);
    }
    // Growing from nothing finds the reserve that each op needs, where no single one suits all.
    for (const std::size_t order : {0U, 2U}) {
      if (trials_left_ >= 32) grow(bare, orders_[order], 0.2, 8);
    }
    Trial current = best_;
    while (!finished() && !current.timing.jobs.empty()) {
      Trial changed = change(current, orders_[random_below(orders_.size())]);
      if (changed.seconds() <= current.seconds()) current = std::move(changed);
    }
  }

  /// Tries reserves for transfers on a geometric grid, then other orders, then finer steps.
  void search_reserves() {
    // With few trials, one for each reserve must do.
    const int polish = trials_left_ >= 64 ? 1 : 0;
    double least = std::numeric_limits<double>::infinity();
    double best_reserve = 0;
    const GapOrder* best_order = &orders_.front();
    const auto try_reserve = [&](const GapOrder& order, double reserve) {
      if (finished()) return;
      GapSet kept = keep_with_reserve(problem_, order, static_cast<std::int64_t>(reserve));
      const double seconds =
          grow(attempt(std::move(kept), best_.fusion, {}), order, 1, polish).seconds();
      if (seconds >= least) return;
      least = seconds;
      best_reserve = reserve;
      best_order = &order;
    };

    const std::vector<std::int64_t>& room = problem_.room_bytes.values();
    const auto top = static_cast<double>(*std::max_element(room.begin(), room.end()));
    double mean_bytes = 0;
    for (const Gap& gap : problem_.gaps) {
      mean_bytes += static_cast<double>(gap.bytes) / static_cast<double>(problem_.gaps.size());
    }
    constexpr int points = 8;
    const double ratio = std::max(2.0, std::pow(2 * top / mean_bytes, 1.0 / points));
    for (int i = 1; i <= points; ++i) try_reserve(orders_.front(), top / std::pow(ratio, i));
    try_reserve(orders_.front(), 0);
    for (std::size_t i = 1; i < orders_.size(); ++i) try_reserve(orders_[i], best_reserve);
    for (const double step : {std::sqrt(ratio), std::pow(ratio, 0.25)}) {
      const double centre = best_reserve;
      try_reserve(*best_order, centre * step);
      try_reserve(*best_order, centre / step);
    }
  }

  /// One random change, and what it lets the search keep.
  Trial change(const Trial& from, const GapOrder& order) {
    GapSet kept = from.schedule.kept;
    const auto those = [&](auto&& wanted) {
      GapOrder gaps;
      std::copy_if(order.begin(), order.end(), std::back_inserter(gaps), wanted);
      return gaps;
    };
    const auto refill = [&](double portion, int batches) {
      return grow(attempt(std::move(kept), from.fusion, from.behind), order, portion, batches);
    };

    switch (random_below(from.schedule.writes.empty() ? 5 : 7)) {
      case 0: {  // Fuse more boldly, or less.
        const FusionGoal fusion{std::exp2(random() * 6 - 5), from.fusion.link_free};
        return attempt(std::move(kept), fusion, from.behind);
      }
      case 1:
      case 2: {  // Make room where the link idles, by giving up the worst gaps or any.
        const Position op = idle_op(from.timing, random());
        const GapOrder gaps = those([&](std::uint32_t g) {
          const Gap& gap = problem_.gaps[g];
          return kept[g] && covers(gap.begin, gap.keep_end, op, problem_.ops);
        });
        const bool worst = random() < 0.5;
        for (std::size_t n = std::min(gaps.size(), random_count(gaps.size() / 3)); n > 0; --n) {
          kept[gaps[worst ? gaps.size() - n : random_below(gaps.size())]] = 0;
        }
        return refill(1, 1);
      }
      case 3: {  // Keep causes of stalls at the cost of room for transfers.
        const std::vector<Slack> slack = find_slack(problem_, from.schedule, from.timing);
        GapOrder gaps = those([&](std::uint32_t g) { return slack[g].critical; });
        for (std::size_t n = random() < 0.5 ? gaps.size() : 0; n > 1; --n) {
          std::swap(gaps[n - 1], gaps[random_below(n)]);
        }
        keep_regardless(problem_, gaps, random_count(gaps.size() / 10), kept);
        return refill(0, 0);
      }
      case 4: {  // Choose again for a stretch of the step.
        const auto ops = static_cast<std::size_t>(problem_.ops);
        const std::size_t first = random_below(ops);
        const std::size_t length = random_count(ops / 2);
        for (const std::uint32_t g : order) {
          const auto end = static_cast<std::size_t>(problem_.gaps[g].end);
          if ((end + ops - first) % ops < length) kept[g] = 0;
        }
        return refill(0.3, 2);
      }
      case 5:  // Share the free memory differently between writes and prefetches.
        return grow(attempt(std::move(kept), from.fusion, {.share = random()}), order, 1, 1);
      default: {  // Release each write when it has ended, or soon after.
        WriteBehind behind{.share = std::min(1.0, from.behind.share + random()),
                           .limits = write_ends(problem_, from.schedule, from.timing,
                                                static_cast<Position>(random_count(16)) - 1)};
        return grow(attempt(std::move(kept), from.fusion, std::move(behind)), order, 1, 1);
      }
    }
  }

  /// Moves fewer bytes at no cost in time, using only the memory that the transfers would not need
  /// even if the ops came twice as fast.
  void keep_what_is_spare() {
    const PerOp<double> rushed = paced(0.5);
    double portion = 1;
    for (int round = 0; round < 8 && (round < 2 || trials_left_ > 0); ++round) {
      const Timing timing = time_jobs(rushed, best_.timing.jobs);
      GapSet kept = best_.schedule.kept;
      if (!keep_in_slack(problem_, orders_.front(), find_slack(problem_, best_.schedule, timing),
                         KeepFrom::all_gaps, portion, kept)) {
        return;
      }
      Trial trial = attempt(std::move(kept), best_.fusion, best_.behind);
      if (trial.seconds() <= best_.seconds() * rounding && acceptable(trial)) {
        best_ = std::move(trial);
      } else {
        portion /= 2;
      }
    }
  }

  const GapProblem& problem_;
  const Model& model_;
  std::vector<GapOrder> orders_;
  /// At the pace by which trials are judged.
  PerOp<double> op_seconds_;
  double ideal_seconds_;
  std::optional<double> true_seconds_;
  Trial best_;
  std::int64_t trials_left_ = 0;
  std::uint64_t random_state_ = 1;
};

}  // namespace spillway::detail::planning
