#pragma once

#include <vector>

#include <spillway/comm/gather_values.hpp>
#include <spillway/core/timer.hpp>
#include <spillway/store/detail/sharded/gather_plan.hpp>
#include <spillway/store/detail/step/recorder.hpp>
#include <spillway/store/detail/step/step_names.hpp>

namespace spillway::detail {

/// Records the sharded reads of each step, has rank 0 plan them, and follows the plan.
class GatherRunner {
 public:
  /// With `work_is_queued`, the engine's work runs on a device, where the host cannot time it.
  explicit GatherRunner(bool work_is_queued) : work_is_queued_(work_is_queued) {}

  /// Counts recorded reads over all steps. A tensor is stamped with it when it changes.
  std::int64_t clock() const { return clock_; }
  const GatherCursor& cursor() const { return history_->cursor; }
  /// The read at a place that the cursor has named.
  const RecordedAccess& planned_read(std::size_t place) const {
    return (*history_->planned_reads)[place];
  }

  /// Collective. `completed` is of the step before. Returns whether it made a plan.
  template <Communicator Comm, class Scheduler>
  bool begin_step(const Comm& comm, std::string_view name, bool completed, std::size_t budget_bytes,
                  const Recording& declared, Scheduler& scheduler) {
    std::vector<GatherRead> expected =
        reads_of(declared, std::vector<std::int64_t>(declared.accesses->size(), -1));
    std::string label = concat("step '", name, '\'');
    if (!expected.empty()) label += concat(", declared as ", signature_of(expected));
    const Timer timer;
    std::uint64_t least_budget = budget_bytes;
    struct Report {
      std::uint64_t completed;
      std::uint64_t budget_bytes;
    };
    for (const Report& report : gather_values(comm, Report{completed, budget_bytes}, label)) {
      completed = completed && report.completed != 0;
      least_budget = std::min(least_budget, report.budget_bytes);
    }
    note_latency(timer.seconds());
    recorder_.resume();  // What came after the last read hides no gather.
    if (recorder_.end() && completed && !valid_from_.empty()) absorb(comm);
    valid_from_.clear();
    step_start_ = clock_;

    history_ = names_.begin(name);
    recorder_.begin(history_->latest);
    history_->cursor.restart();
    const auto same = [](const GatherRead& a, const GatherRead& b) { return a.key == b.key; };
    if (!expected.empty() && !std::ranges::equal(expected, history_->reads, same)) {
      history_->latest = declared;
      history_->signature = signature_of(expected);
      history_->reads = std::move(expected);
      history_->cursor = {};
    }
    if (!history_->needs_plan(least_budget)) return false;
    std::vector<GatherCue> cues(history_->reads.size());
    if (comm.rank() == 0) cues = plan(least_budget, scheduler);
    comm.wait(comm.broadcast({.bytes = std::as_writable_bytes(std::span(cues)), .label = label}));
    history_->cursor = GatherCursor(std::move(cues));
    history_->planned_reads = history_->latest.accesses;
    history_->planned = history_->signature;
    history_->planned_budget = least_budget;
    return true;
  }

  GatherCursor::Orders note_read(const Range& range, std::size_t size, std::int64_t changed_at) {
    recorder_.pause();
    const Recorder::Mark mark =
        recorder_.note_access(*range.tensor, range.bytes(), size, Mode::read);
    Recorder::note_release(mark);
    if (mark) valid_from_.push_back(changed_at - step_start_);
    ++clock_;
    return history_->cursor.follow(range.key());
  }
  /// The time from here to the next read is the engine's.
  void resume() { recorder_.resume(); }

  /// The link is measured by the collectives that calls wait for anyway, which costs no memory.
  void note_latency(double seconds) { latency_seconds_ = std::min(latency_seconds_, seconds); }
  void note_gather(std::size_t bytes, double seconds) {
    gathered_bytes_ += static_cast<double>(bytes);
    gather_seconds_ += std::max(0.0, seconds - latency_seconds_);
  }

 private:
  /// All but the times is the same on every rank.
  struct History {
    StepRhythm rhythm;
    Recording latest;
    std::vector<GatherRead> reads;
    std::uint64_t signature = 0;
    bool repeated = false;  ///< The latest step was like the one before it.
    GatherCursor cursor;
    SharedAccesses planned_reads;
    std::uint64_t planned = 0;
    std::uint64_t planned_budget = 0;

    bool needs_plan(std::uint64_t budget) const {
      if (reads.empty()) return false;
      const bool resized =
          std::max(budget, planned_budget) / 5 * 4 > std::min(budget, planned_budget);
      return cursor.empty() || budget < planned_budget / 5 * 4 ||
             (repeated && (signature != planned || resized));
    }
  };

  /// Each read is an op.
  static std::vector<GatherRead> reads_of(const Recording& step,
                                          const std::vector<std::int64_t>& valid_from) {
    std::vector<GatherRead> reads;
    for (std::size_t i = 0; i < valid_from.size(); ++i) {
      const RecordedAccess& read = (*step.accesses)[i];
      reads.push_back({read.key, read.size, step.ops[i].seconds, valid_from[i]});
    }
    return reads;
  }

  /// A rank sees only the changes to its own rows, so the ranks pool what they saw.
  template <Communicator Comm>
  void absorb(const Comm& comm) {
    comm.wait(comm.all_reduce({.bytes = std::as_writable_bytes(std::span(valid_from_)),
                               .dtype = DType::i64,
                               .op = ReduceOp::max,
                               .label = "the reads of the last step"}));
    history_->latest = recorder_.recording(nullptr);
    history_->reads = reads_of(history_->latest, valid_from_);
    const std::uint64_t signature = signature_of(history_->reads);
    history_->repeated = std::exchange(history_->signature, signature) == signature;
  }

  template <class Scheduler>
  std::vector<GatherCue> plan(std::size_t budget_bytes, Scheduler& scheduler) const {
    const double seconds_per_byte = std::max(1e-12, gather_seconds_ / (gathered_bytes_ + 1));
    std::vector<GatherCue> cues =
        plan_gathers(history_->reads,
                     {{1, latency_seconds_}, {1_GiB, latency_seconds_ + seconds_per_byte * 1_GiB}},
                     budget_bytes, scheduler);
    put_off_gathers(cues, history_->reads, latency_seconds_, seconds_per_byte, work_is_queued_);
    return cues;
  }

  bool work_is_queued_;
  StepNames<History> names_;
  std::shared_ptr<History> history_;  ///< Of the open step, or else the last one.
  Recorder recorder_;
  std::vector<std::int64_t> valid_from_;  ///< For each read that is recorded; see GatherRead.
  std::int64_t clock_ = 0;
  std::int64_t step_start_ = 0;
  double latency_seconds_ = 1;
  double gathered_bytes_ = 0;
  double gather_seconds_ = 0;
};

}  // namespace spillway::detail
