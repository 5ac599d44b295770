// Times a schedule quickly enough to do so hundreds of times in a search. Simulation is the exact
// judge of the finished plan.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

#include <spillway/core/detail/lazy.hpp>
#include <spillway/plan/cost_model.hpp>
#include <spillway/plan/detail/gaps.hpp>
#include <spillway/plan/detail/schedule.hpp>

namespace spillway::detail::planning {

/// One transfer: a write, or a run of fused fetches.
struct LinkJob {
  double seconds = 0;
  /// When it starts in the steady state.
  double start = 0;
  /// In this step. `due`, an op or a write's release, may be in the next.
  Position issue = 0;
  Position due = 0;
  /// Its members among the schedule's writes or fetches.
  std::uint32_t first = 0;
  std::uint32_t count = 1;
  bool write = false;
};

/// A steady step, on a clock that starts with it.
struct Timing {
  double step_seconds = 0;
  /// In the order of the link.
  std::vector<LinkJob> jobs{};
  /// When each boundary issues its fetches.
  PerOp<double> issue_time{};
  /// When each op starts.
  PerOp<double> start_time{};

  /// One of the two above, at a position up to a step away.
  double at(const PerOp<double>& times, Position position) const {
    const Position lap = position < 0 ? -1 : position >= times.size() ? 1 : 0;
    return times[position] + lap * step_seconds;
  }
};

/// In the order of the link: by boundary, and at each the writes first.
template <CostModel Model>
std::vector<LinkJob> link_jobs(const GapProblem& problem, const Schedule& schedule,
                               const Model& model) {
  std::vector<LinkJob> jobs;
  jobs.reserve(schedule.fetches.size() + schedule.writes.size());
  const auto add = [&](LinkJob job, std::int64_t bytes) {
    job.seconds = transfer_seconds(model, static_cast<std::uint64_t>(bytes),
                                   job.write ? Direction::write : Direction::read);
    if (job.issue < 0) job.due += problem.ops;
    if (job.issue < 0) job.issue += problem.ops;
    jobs.push_back(job);
  };
  for (std::uint32_t i = 0; i < schedule.writes.size(); ++i) {
    const Write& write = schedule.writes[i];
    const Gap& gap = problem.gaps[write.gap];
    add({.issue = gap.begin, .due = write.release, .first = i, .write = true}, gap.bytes);
  }
  const auto writes = static_cast<std::ptrdiff_t>(jobs.size());
  std::ptrdiff_t in_step_before = 0;
  std::int64_t bytes = 0;
  for (std::uint32_t i = 0, first = 0; i < schedule.fetches.size(); ++i) {
    const Fetch& fetch = schedule.fetches[i];
    bytes += fetch.bytes;
    if (fetch.fused) continue;
    const Position due = schedule.fetches[first].due;
    add({.issue = fetch.issue, .due = due, .first = first, .count = i + 1 - first}, bytes);
    if (fetch.issue < 0) ++in_step_before;
    first = i + 1;
    bytes = 0;
  }
  std::rotate(jobs.begin() + writes, jobs.begin() + writes + in_step_before, jobs.end());
  if (writes == 0) return jobs;
  std::vector<LinkJob> merged(jobs.size());
  std::merge(jobs.begin(), jobs.begin() + writes, jobs.begin() + writes, jobs.end(), merged.begin(),
             [](const LinkJob& a, const LinkJob& b) { return a.issue < b.issue; });
  return merged;
}

/// Runs `jobs` beside ops that take `op_seconds` until the steps repeat, or for a few steps.
template <class = Lazy>
Timing time_jobs(const PerOp<double>& op_seconds, std::vector<LinkJob> jobs) {
  constexpr int max_steps = 6;
  const Position ops = op_seconds.size();
  Timing timing{0, std::move(jobs), PerOp<double>(ops), PerOp<double>(ops)};
  // When the last job that a boundary or an op waits for ends. A value left by the step before is
  // in the past, so it does no harm.
  PerOp<double> written(ops);
  PerOp<double> arrived(ops);
  double now = 0;
  double link_free = 0;
  double last_lag = -1;
  double last_seconds = 0;
  for (int step = 1;; ++step) {
    const double origin = now;
    double link_seconds = 0;
    auto job = timing.jobs.begin();
    const auto run_job = [&] {
      link_free = std::max(link_free, now);
      job->start = link_free - origin;
      link_seconds += job->seconds;
      return link_free += job->seconds;
    };
    const auto last = timing.jobs.end();
    for (Position i = 0; i < ops; ++i) {
      for (; job != last && job->issue == i && job->write; ++job) written[job->due] = run_job();
      now = std::max(now, written.in_step(i));
      timing.issue_time.in_step(i) = now - origin;
      for (; job != last && job->issue == i; ++job) arrived[job->due] = run_job();
      now = std::max(now, arrived.in_step(i));
      timing.start_time.in_step(i) = now - origin;
      now += op_seconds.in_step(i);
    }
    const double seconds = now - origin;
    const double lag = std::max(0.0, link_free - now);
    const bool repeats = std::abs(lag - last_lag) <= 1e-9 * seconds;
    if (repeats || step == max_steps) {
      timing.step_seconds =
          std::max(link_seconds, repeats ? seconds : (seconds + last_seconds) / 2);
      return timing;
    }
    last_lag = lag;
    last_seconds = seconds;
  }
}

/// When the last fetch of the step before arrives.
template <class = Lazy>
double last_arrival(const Schedule& schedule, const Timing& timing) {
  for (auto job = timing.jobs.rbegin(); job != timing.jobs.rend(); ++job) {
    if (job->write || job->first + job->count != schedule.fetches.size()) continue;
    const int steps_back = schedule.fetches.back().issue < 0 ? 2 : 1;
    return job->start + job->seconds - steps_back * timing.step_seconds;
  }
  return 0;
}

/// The part of a gap in which its tensor need not hold memory, if no op is to start any later.
struct Slack {
  Position begin = 0;
  Position end = 0;
  /// The gap's write or fetch is in a busy spell of the link that ends in a stall.
  bool critical = false;
};

/// Moves each release up to the end of its write, and each fetch back to the last boundary that
/// delays no op. Kept gaps have no slack.
template <class = Lazy>
std::vector<Slack> find_slack(const GapProblem& problem, const Schedule& schedule,
                              const Timing& timing) {
  std::vector<Slack> slack(problem.gaps.size());
  for (std::size_t g = 0; g < slack.size(); ++g) {
    const Gap& gap = problem.gaps[g];
    slack[g] = {schedule.kept[g] ? gap.keep_end : gap.begin, gap.keep_end};
  }
  const double tolerance = 1e-7 * timing.step_seconds;
  double next_start = std::numeric_limits<double>::infinity();
  for (const bool warm : {false, true}) {
    Position issue = 2 * problem.ops - 1;
    Position release = issue;
    for (auto job = timing.jobs.rbegin(); job != timing.jobs.rend(); ++job) {
      const double due = timing.at(job->write ? timing.issue_time : timing.start_time, job->due);
      next_start = std::min(next_start, due) - job->seconds;
      if (!warm) continue;
      const bool critical = next_start <= job->start + tolerance;
      if (job->write) {
        const double end = job->start + job->seconds - tolerance;
        while (release > job->issue && timing.at(timing.issue_time, release - 1) >= end) --release;
        const std::uint32_t g = schedule.writes[job->first].gap;
        slack[g].begin += std::clamp(release, job->issue, job->due) - job->issue;
        slack[g].critical |= critical;
        continue;
      }
      while (issue > job->issue && timing.at(timing.issue_time, issue) > next_start + tolerance) {
        --issue;
      }
      const Position lead = job->due - std::clamp(issue, job->issue, job->due);
      for (std::uint32_t i = job->first; i < job->first + job->count; ++i) {
        slack[schedule.fetches[i].gap].end = schedule.fetches[job->first].due - lead;
        slack[schedule.fetches[i].gap].critical |= critical;
      }
    }
    next_start += timing.step_seconds;
  }
  for (Slack& part : slack) part.end = std::max(part.begin, part.end);
  return slack;
}

/// For each gap, the boundary `margin` ops after its write has ended, or its end if it has no
/// write.
template <class = Lazy>
std::vector<Position> write_ends(const GapProblem& problem, const Schedule& schedule,
                                 const Timing& timing, Position margin) {
  const std::vector<Slack> slack = find_slack(problem, schedule, timing);
  std::vector<Position> ends(slack.size());
  for (std::size_t g = 0; g < ends.size(); ++g) ends[g] = problem.gaps[g].keep_end;
  for (const Write& write : schedule.writes) {
    ends[write.gap] = std::min(ends[write.gap], slack[write.gap].begin + margin);
  }
  return ends;
}

}  // namespace spillway::detail::planning
