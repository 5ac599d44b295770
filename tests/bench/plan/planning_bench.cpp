// How long planning takes, and how much memory, as traces grow. Exits with 1 if a target is missed.
#include <sys/resource.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <vector>

#include <spillway/core/timer.hpp>
#include <spillway/plan/prefetch_scheduler.hpp>

#include "plan/workloads.hpp"

namespace {

using namespace spillway;

/// Prints a row and returns the median time.
double measure(const char* name, const Trace& trace, std::uint64_t budget_bytes) {
  std::vector<double> seconds;
  double step_seconds = 0;
  for (int repeat = 0; repeat < 3; ++repeat) {
    const Timer timer;
    step_seconds = PrefetchScheduler<>().step_seconds(trace, budget_bytes);
    seconds.push_back(timer.seconds());
  }
  std::sort(seconds.begin(), seconds.end());
  const auto gain_over = [&](Strategy strategy) {
    return PrefetchScheduler<>({.strategy = strategy}).step_seconds(trace, budget_bytes) /
           step_seconds;
  };
  rusage usage{};
  ::getrusage(RUSAGE_SELF, &usage);
  std::printf("%-22s%8zu%12.3f%14ld%13.2fx%11.2fx\n", name, trace.ops.size(), seconds[1],
              usage.ru_maxrss / 1024, gain_over(Strategy::deepcompile),
              gain_over(Strategy::demand));
  std::fflush(stdout);
  return seconds[1];
}

bool meets_target(std::uint32_t ops, double target_seconds) {
  const auto within = [&](const char* name, const Trace& trace, std::uint64_t parts) {
    return measure(name, trace, test::total_bytes(trace) / parts) <= target_seconds;
  };
  bool met = within("inference, no stall", test::inference_trace(ops, 1e-3), 3);
  met &= within("inference, link-bound", test::inference_trace(ops, 0.4e-3), 3);
  met &= within("random, with writes", test::random_trace(1, {ops / 4, ops, true}), 8);
  met &= within("training", test::training_trace(ops / 3, 1.5e-3), 8);
  std::printf("target of %g s: %s\n", target_seconds, met ? "met" : "MISSED");
  return met;
}

}  // namespace

int main() {
  try {
    std::printf("%-22s%8s%12s%14s%14s%12s\n", "trace", "ops", "planning s", "peak RSS MiB",
                "deepcompile", "demand");
    bool met = meets_target(300, 0.5);
    met &= meets_target(10'000, 0.5);
    met &= meets_target(100'000, 5);
    return met ? 0 : 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
