#pragma once

#include <pthread.h>

#include <ctime>
#include <memory>
#include <vector>

#include <spillway/store/detail/step/growth_chain.hpp>
#include <spillway/store/detail/step/recorder.hpp>
#include <spillway/store/detail/step/replan_policy.hpp>
#include <spillway/store/detail/step/step_names.hpp>

namespace spillway::detail {

/// A `std::thread::id` passes straight from a thread that has ended to the next that starts. The id
/// of a thread's clock does not, and takes no system call either.
using ThreadId = clockid_t;
inline ThreadId this_thread_id() noexcept {
  ThreadId id = 0;
  ::pthread_getcpuclockid(::pthread_self(), &id);
  return id;
}

/// What one tier knows of the steps that share a name.
struct StepHistory {
  StepRhythm rhythm;
  ReplanPolicy policy;
  StepStats stats;
  bool followed_by_itself = true;
  bool plan_has_run = false;
  std::shared_ptr<void> extra;  ///< The store's own.
};

/// A step of one tier. It stays when the step ends, and the next takes it over, with what it had
/// fetched ahead.
struct OpenStep {
  explicit OpenStep(TierStats& stats) : recorder(&stats) { hints.of_hints = true; }

  bool taken = false;
  std::vector<ThreadId> threads;  ///< Those that it records now.
  std::shared_ptr<StepHistory> history;
  Recorder recorder;
  PlanCursor cursor;
  GrowthChain growing;
  Clock::time_point began;
  KeptBlocks kept;
  KeptBlocks hints;
  std::uint64_t frees_before = 0;  ///< The tier's count, when it began.
  bool all_there = false;          ///< The step before found or fetched all that it needs.
  bool on_course = false;          ///< All has gone as its plan said.

  /// On the host under a device.
  OpenStep* above = nullptr;
  std::size_t next_device_op = 0;
  bool host_at_work = false;
  /// On the device: whether it has its name's timer, which steps that overlap cannot share.
  bool timed = false;

  bool is_open() const { return !threads.empty(); }
};

}  // namespace spillway::detail
