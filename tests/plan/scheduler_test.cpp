#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <spillway/plan/prefetch_scheduler.hpp>

#include "plan/brute_force.hpp"
#include "plan/workloads.hpp"
#include "support/test.hpp"

using namespace spillway;
using test::check_error;
using Indices = std::vector<std::uint32_t>;

namespace {

bool near(double a, double b, double tolerance = 1e-9) {
  return std::abs(a - b) <= tolerance * std::max(std::abs(a), std::abs(b));
}

/// A transfer of 100 bytes takes a second, and so does each op unless a test says otherwise.
Trace trace_of(std::uint32_t tensors, std::vector<TraceOp> ops) {
  Trace trace{.link = {{100, 1}, {200, 2}}, .ops = std::move(ops)};
  for (std::uint32_t i = 0; i < tensors; ++i) test::add_tensor(trace, "t" + std::to_string(i), 100);
  return trace;
}

std::uint64_t bytes_moved(const Trace& trace, const Plan& plan, SpanKind kind) {
  std::uint64_t bytes = 0;
  for (const TimelineSpan& span : PrefetchScheduler<>().timeline(trace, plan).spans) {
    if (span.kind == kind) bytes += span.bytes;
  }
  return bytes;
}

/// The rules, written out apart from the planner's own simulation. Returns the first one broken.
std::string broken_rule(const Trace& trace, const Plan& plan, std::uint64_t budget_bytes) {
  const std::set<std::uint32_t> resident(plan.resident().begin(), plan.resident().end());
  std::set<std::uint32_t> held = resident;
  std::set<std::uint32_t> unused;
  std::set<std::uint32_t> dirty;
  std::uint64_t peak_bytes = 0;
  for (int step = 0; step < 3; ++step) {
    auto action = plan.actions().begin();
    for (std::size_t i = 0; i <= trace.ops.size(); ++i) {
      if (action != plan.actions().end() && action->before_op == i) {
        for (const std::uint32_t tensor : action->write) {
          if (!held.contains(tensor) || (dirty.erase(tensor) == 0 && step > 0)) return "write";
        }
        for (const std::uint32_t tensor : action->release) {
          if (held.erase(tensor) == 0 || unused.contains(tensor)) return "release";
          if (dirty.contains(tensor)) return "data lost";
        }
        for (const Indices& group : action->fetch) {
          if (group.empty()) return "empty transfer";
          for (const std::uint32_t tensor : group) {
            if (!held.insert(tensor).second) return "fetch";
            unused.insert(tensor);
          }
        }
        ++action;
      }
      const TraceOp op = i < trace.ops.size() ? trace.ops[i] : TraceOp{};
      for (const Indices* list : {&op.reads, &op.updates, &op.overwrites}) {
        for (const std::uint32_t tensor : *list) {
          if (!held.contains(tensor)) return "use";
          unused.erase(tensor);
          if (list != &op.reads) dirty.insert(tensor);
        }
      }
      for (const std::uint32_t tensor : op.discards) dirty.erase(tensor);
      std::uint64_t bytes = op.peak_bytes;
      for (const std::uint32_t tensor : held) bytes += trace.tensors[tensor].bytes;
      peak_bytes = std::max(peak_bytes, bytes);
    }
    if (action != plan.actions().end() || held != resident) return "end of step";
  }
  return peak_bytes > budget_bytes ? "budget" : peak_bytes != plan.peak_bytes() ? "peak" : "";
}

void require_valid(const Trace& trace, const Plan& plan, std::uint64_t budget_bytes) {
  const std::string rule = broken_rule(trace, plan, budget_bytes);
  INFO("broken rule: " << rule);
  REQUIRE(rule.empty());
}

}  // namespace

TEST_CASE("a straight line is fitted to link points") {
  const std::vector<LinkPoint> reads{{1000, 3}, {5000, 11}};
  const std::vector<LinkPoint> writes{{1000, 5}, {2000, 9}, {4000, 17}};
  const LatencyBandwidth model(reads, writes);
  CHECK(near(model.speed(Direction::read).latency_seconds, 1));
  CHECK(near(model.speed(Direction::read).bytes_per_second, 500));
  CHECK(near(model.seconds({10'000, Direction::write}), 41));
  CHECK(model.seconds({0}) == 0);

  // Noise can make the larger transfer quicker, or the latency negative.
  const std::vector<LinkPoint> falling{{1000, 2}, {2000, 1}};
  CHECK(near(LatencyBandwidth(falling).seconds({1'000'000}), 500.3));
  const std::vector<LinkPoint> steep{{1000, 1}, {2000, 4}};
  CHECK(near(LatencyBandwidth(steep).seconds({1000}), 1.2));
  check_error(Errc::invalid_argument, [] { LatencyBandwidth(LinkSpeed{0, 0}); }, "bandwidth");
}

TEST_CASE("measurements are interpolated and extended, never to no time") {
  const std::vector<LinkPoint> points{{100, 1}, {200, 3}, {400, 4}};
  const InterpolatedLink model(points);
  CHECK(near(model.seconds({150}), 2));
  CHECK(near(model.seconds({300, Direction::write}), 3.5));
  CHECK(near(model.seconds({800}), 6));
  CHECK(near(model.seconds({75}), 0.75));
  CHECK(near(model.seconds({10}), 0.1));
}

TEST_CASE("a trace with only a write link is planned with it") {
  Trace trace = trace_of(2, {{.name = "f", .updates = {0}}, {.name = "g", .updates = {1}}});
  const double with_both = PrefetchScheduler<>().step_seconds(trace, 100);
  trace.write_link = std::exchange(trace.link, {});
  CHECK(near(with_both, 4));
  CHECK(near(PrefetchScheduler<>().step_seconds(trace, 100), 4));
  CHECK(near(PrefetchScheduler<InterpolatedLink>().step_seconds(trace, 100), 4));
}

TEST_CASE("a user's model is a struct with one function") {
  struct Flat {
    double each = 3;
    double seconds(Transfer) const { return each; }
  };
  const Trace trace = trace_of(2, {{"f", 1, 0, {0}}, {"g", 1, 0, {1}}});
  CHECK(near(PrefetchScheduler<Flat>().step_seconds(trace, 100), 8));
  CHECK(near(PrefetchScheduler(Flat{5}).step_seconds(trace, 100), 12));
  check_error(
      Errc::invalid_argument, [&] { PrefetchScheduler(Flat{-1}).plan(trace, 100); }, "cost model");
}

TEST_CASE("the dry run gives the least budget and the time at any other") {
  const Trace trace = trace_of(3, {{"f", 1, 0, {0}}, {"g", 1, 0, {1}}, {"wide", 1, 30, {2}}});
  const PrefetchScheduler<> scheduler;
  CHECK(scheduler.least_budget(trace) == 130);
  CHECK(near(scheduler.step_seconds(trace, 130), 6));
  CHECK(near(scheduler.step_seconds(trace, 230), 3));
  check_error(Errc::over_budget, [&] { scheduler.plan(trace, 129); }, "op 2 ('wide')", "130 bytes");

  const Plan everything = scheduler.plan(trace, unlimited);
  CHECK(everything.resident() == Indices{0, 1, 2});
  CHECK(everything.actions().empty());
  CHECK(everything.peak_bytes() == 330);
  CHECK(scheduler.plan(Trace{}, 0).step_seconds() == 0);
}

TEST_CASE("a malformed trace is refused by field") {
  const auto refused = [](auto&& spoil, const char* field) {
    Trace trace = trace_of(2, {{"f", 1, 0, {0}}, {"g", 1, 0, {1}}});
    spoil(trace);
    check_error(Errc::invalid_argument, [&] { PrefetchScheduler<>().plan(trace, 500); }, field);
  };
  refused([](Trace& trace) { trace.ops[1].reads = {2}; }, "ops[1].reads");
  refused([](Trace& trace) { trace.ops[0].updates = {0}; }, "ops[0].updates");
  refused([](Trace& trace) { trace.ops[0].discards = {7}; }, "ops[0].discards");
  refused([](Trace& trace) { trace.ops[1].seconds = -1; }, "ops[1].seconds");
  refused([](Trace& trace) { trace.ops[1].seconds = std::nan(""); }, "ops[1].seconds");
  refused([](Trace& trace) { trace.ops[0].peak_bytes = unlimited; }, "ops[0].peak_bytes");
  refused([](Trace& trace) { trace.tensors[1].bytes = unlimited; }, "tensors[1].bytes");
  refused([](Trace& trace) { trace.link[1].bytes = 100; }, "link[1]");
  refused([](Trace& trace) { trace.write_link = {{1, 1}}; }, "write_link");
  check_error(
      Errc::invalid_argument, [] { PrefetchScheduler<>({.effort = -1}).plan({}, 1); }, "effort");
}

TEST_CASE("a dirty tensor costs a write, and an overwritten or discarded one no fetch") {
  const auto moved = [](TraceOp first) {
    const Trace trace = trace_of(1, {std::move(first), {"spike", 1, 100}});
    const Plan plan = PrefetchScheduler<>().plan(trace, 100);
    const std::uint64_t read = bytes_moved(trace, plan, SpanKind::read);
    const std::uint64_t written = bytes_moved(trace, plan, SpanKind::write);
    CHECK(near(plan.step_seconds(), 1 + static_cast<double>(read + written) / 100));
    return std::pair(read, written);
  };
  using Moved = std::pair<std::uint64_t, std::uint64_t>;
  CHECK(moved({.reads = {0}}) == Moved{100, 0});
  CHECK(moved({.updates = {0}}) == Moved{100, 100});
  CHECK(moved({.overwrites = {0}}) == Moved{0, 100});
  CHECK(moved({.updates = {0}, .discards = {0}}) == Moved{0, 0});
}

TEST_CASE("a dirty tensor is held until its discard rather than written") {
  const Trace trace = trace_of(1, {{.seconds = 1, .overwrites = {0}},
                                   {.seconds = 1, .discards = {0}},
                                   {.seconds = 1, .peak_bytes = 100}});
  const Plan plan = PrefetchScheduler<>().plan(trace, 100);
  CHECK(bytes_moved(trace, plan, SpanKind::write) == 0);
  CHECK(near(plan.step_seconds(), 3));
}

TEST_CASE("a write overlaps the ops before its release") {
  const Trace trace = trace_of(1, {{.seconds = 1, .updates = {0}},
                                   {.seconds = 1},
                                   {.seconds = 1, .peak_bytes = 100},
                                   {.seconds = 1}});
  CHECK(near(PrefetchScheduler<>().step_seconds(trace, 100), 4));
  CHECK(near(PrefetchScheduler<>({.strategy = Strategy::demand}).step_seconds(trace, 100), 6));
}

TEST_CASE("a plan with no stall still fills its memory, and leaves its prefetches slack") {
  Trace trace = test::inference_trace(60, 2e-3);
  const std::uint64_t budget_bytes = test::total_bytes(trace) / 2;
  const Plan plan = PrefetchScheduler<>().plan(trace, budget_bytes);
  CHECK(near(plan.step_seconds(), test::compute_seconds(trace)));
  CHECK(bytes_moved(trace, plan, SpanKind::read) < budget_bytes + 16_MiB);

  for (TraceOp& op : trace.ops) op.seconds *= 0.75;
  CHECK(bytes_moved(trace, plan, SpanKind::stall) == 0);
}

TEST_CASE("when the link is the bottleneck it never idles, and nearly all memory is kept") {
  const Trace trace = test::inference_trace(60, 0.1e-3);
  const std::uint64_t budget_bytes = test::total_bytes(trace) / 2;
  const double least_seconds = static_cast<double>(test::total_bytes(trace) - budget_bytes) / 4e9;
  CHECK(PrefetchScheduler<>().step_seconds(trace, budget_bytes) < 1.25 * least_seconds);
}

TEST_CASE("slack is taken from what is kept, and goes to the transfers") {
  Trace trace = test::inference_trace(60, 0.1e-3);
  const std::uint64_t budget_bytes = test::total_bytes(trace) / 2;
  const Plan tight = PrefetchScheduler<>().plan(trace, budget_bytes);
  trace.slack_bytes = budget_bytes / 4;
  const Plan slack = PrefetchScheduler<>().plan(trace, budget_bytes);
  CHECK(bytes_moved(trace, slack, SpanKind::read) >=
        bytes_moved(trace, tight, SpanKind::read) + trace.slack_bytes / 2);
  CHECK(slack.peak_bytes() > budget_bytes - trace.slack_bytes / 2);
}

TEST_CASE("slack on top of a budget does not let writes crowd out the prefetches") {
  for (const std::uint32_t layers : {6U, 12U}) {
    for (const std::uint64_t share : {4U, 6U, 8U}) {
      Trace trace = test::training_trace(layers, 2e-3);
      const std::uint64_t budget_bytes = test::total_bytes(trace) / share + 8_MiB;
      const double tight = PrefetchScheduler<>().step_seconds(trace, budget_bytes);
      trace.slack_bytes = 64_KiB;
      CHECK(PrefetchScheduler<>().step_seconds(trace, budget_bytes + 64_KiB) <= 1.03 * tight);
    }
  }
}

TEST_CASE("training keeps the optimizer's state, and spills activations behind the compute") {
  const Trace trace = test::training_trace(20, 3e-3);
  const double compute = test::compute_seconds(trace);
  const Plan plan = PrefetchScheduler<>().plan(trace, 140_MiB);
  require_valid(trace, plan, 140_MiB);
  CHECK(plan.step_seconds() < 1.02 * compute);
  CHECK(PrefetchScheduler<>({.strategy = Strategy::demand}).step_seconds(trace, 140_MiB) >
        1.8 * compute);
}

TEST_CASE("a timeline accounts for the whole step") {
  const Trace trace = trace_of(2, {{"f", 2, 0, {0}}, {"g", 1, 50, {1}}});
  const PrefetchScheduler<> scheduler({.strategy = Strategy::demand});
  const Timeline timeline = scheduler.timeline(trace, scheduler.plan(trace, 150));
  std::string story;
  for (const TimelineSpan& span : timeline.spans) {
    story += detail::concat("crws"[static_cast<int>(span.kind)], ' ', span.name, ' ',
                            span.start_seconds, '-', span.end_seconds, "; ");
  }
  CHECK(story == "r t0 0-1; s t0 0-1; c f 1-3; r t1 3-4; s t1 3-4; c g 4-5; ");
  REQUIRE(timeline.memory.size() == 2);
  CHECK(timeline.memory[1].seconds == 3);
  CHECK(timeline.memory[1].bytes == 150);
}

TEST_CASE("a plan that breaks a rule has no timeline") {
  const Trace trace = trace_of(1, {{.updates = {0}}, {}});
  const auto refused = [&](const Plan& plan, const char* words) {
    check_error(
        Errc::invalid_argument, [&] { PrefetchScheduler<>().timeline(trace, plan); }, words);
  };
  refused({}, "neither held");
  refused({{5}, {}}, "not in the trace");
  refused({{0}, {{.before_op = 0, .fetch = {{0}}}}}, "already held");
  refused({{0}, {{.before_op = 1, .release = {0}}}}, "dirty");
  refused({{0}, {{.before_op = 1, .release = {0}, .write = {0}}}}, "end of the step");
  refused({{0}, {{.before_op = 3}}}, "before_op 3");
}

TEST_CASE("DeepCompile's strategy prefetches within a graph only") {
  Trace trace = trace_of(3, {{"f", 1, 0, {0}}, {"g", 1, 0, {1}}, {"h", 1, 0, {2}}});
  const PrefetchScheduler<> scheduler({.strategy = Strategy::deepcompile});
  CHECK(near(scheduler.step_seconds(trace, 200), 4));
  trace.ops[2].name = "bwd.h";
  CHECK(near(scheduler.step_seconds(trace, 200), 5));
  CHECK(scheduler.plan(trace, unlimited).actions().empty());
}

TEST_CASE(
    "every plan for a random trace is valid and repeatable, and keeps up with the baselines") {
  for (unsigned seed = 0; seed < test::seed_count(200); ++seed) {
    INFO("seed " << seed);
    Trace trace = test::random_trace(seed, {1 + seed % 17, 1 + seed % 41, seed % 2 == 1});
    const std::uint64_t budget_bytes = PrefetchScheduler<>().least_budget(trace) +
                                       test::total_bytes(trace) * (seed % 7) * (seed % 7) / 36;
    const PrefetchScheduler<> joint({.effort = seed % 10 == 0 ? 0 : 0.2});
    const Plan plan = joint.plan(trace, budget_bytes);
    require_valid(trace, plan, budget_bytes);
    REQUIRE(plan.step_seconds() * (1 + 1e-9) >= test::compute_seconds(trace));
    if (seed % 8 == 1) {
      const Plan again = joint.plan(trace, budget_bytes);
      REQUIRE(again.step_seconds() == plan.step_seconds());
      REQUIRE(again.resident() == plan.resident());
    }
    for (const Strategy strategy : {Strategy::deepcompile, Strategy::demand}) {
      const Plan baseline = PrefetchScheduler<>({.strategy = strategy}).plan(trace, budget_bytes);
      require_valid(trace, baseline, budget_bytes);
      const double leeway = strategy == Strategy::demand ? 1 + 1e-6 : 1.1;
      if (seed % 10 != 0) REQUIRE(plan.step_seconds() <= baseline.step_seconds() * leeway);
    }
    trace.slack_bytes = seed % 9 == 0 ? unlimited : budget_bytes / (2 + seed % 5);
    require_valid(trace, joint.plan(trace, budget_bytes), budget_bytes);
  }
}

TEST_CASE("on tiny traces the plan is close to the best there is") {
  const bool writes = GENERATE(false, true);
  unsigned cases = 0;
  unsigned optimal = 0;
  double log_sum = 0;
  for (unsigned seed = 0; cases < test::seed_count(60); ++seed) {
    Trace trace = test::random_trace(seed, {4, 5, writes});
    for (TraceOp& op : trace.ops) op.discards.clear();
    const PrefetchScheduler<> scheduler;
    const std::uint64_t least = scheduler.least_budget(trace);
    const std::uint64_t most = scheduler.plan(trace, unlimited).peak_bytes();
    if (least == most) continue;
    const std::uint64_t budget_bytes = least + (most - least) * (seed % 4) / 4;
    const double best = test::BruteForce(trace, budget_bytes).best_seconds();
    const double ratio = scheduler.step_seconds(trace, budget_bytes) / best;
    INFO("seed " << seed);
    CHECK(ratio < 1.6);
    // Brute force leaves out other orders of the transfers at one boundary.
    CHECK(ratio > (writes ? 0.8 : 0.9));
    ++cases;
    if (ratio < 1 + 1e-9) ++optimal;
    log_sum += std::log(std::max(1.0, ratio));
  }

  CHECK(optimal >= cases * 8 / 10);
  CHECK(std::exp(log_sum / cases) < 1.015);
}
