#pragma once

#include <list>

#include <spillway/store/detail/step/declared.hpp>
#include <spillway/store/detail/step/open_step.hpp>
#include <spillway/store/detail/step/step_planner.hpp>
#include <spillway/store/detail/tier/residency.hpp>

namespace spillway::detail {

/// Runs one tier's steps: records them, has them planned, and turns plans and hints into prefetches
/// and evictions. Nothing it does is needed for the right data. The store's lock covers every call,
/// and `call.unlocked(work)` lets go of it for work that grows with the step.
template <class Residency>
class StepRunner {
 public:
  /// Plans leave up to `slack_bytes` to transfers.
  StepRunner(Residency& tier, std::uint64_t slack_bytes) : planner(tier, slack_bytes), tier_(tier) {
    loose_hints_.of_hints = sweep_hints_.of_hints = true;
    tier_.payer = [this] { return payer(); };
  }

  StepPlanner<Residency> planner;

  // Steps ---------------------------------------------------------------------------------------

  /// The step that records this thread, if any.
  OpenStep* current() {
    if (open_steps_ == 0) return nullptr;
    const ThreadId thread = this_thread_id();
    for (OpenStep& step : steps_) {
      if (std::find(step.threads.begin(), step.threads.end(), thread) != step.threads.end()) {
        return &step;
      }
    }
    return nullptr;
  }
  OpenStep* recording_with(const Recorder::Mark& mark) {
    for (OpenStep& step : steps_) {
      if (&step.recorder == mark.recorder && step.is_open()) return &step;
    }
    return nullptr;
  }
  std::size_t open_steps() const { return open_steps_; }

  /// `plan(trace, budget_bytes)` runs without the lock.
  template <class MakePlan, class Call>
  OpenStep& begin_step(std::string_view name, std::span<const StepAccess> declared, MakePlan plan,
                       Call& call) {
    refuse_second_step(name);
    const Clock::time_point began = Clock::now();
    std::optional<Recording> expected;
    if (!declared.empty()) expected = expect(declared);
    const std::shared_ptr<StepHistory> history = planner.names.begin(name);
    if (expected) history->policy.expect(std::move(*expected));
    OpenStep& step = take_step(history.get());
    try {
      planner.plan_if_due(*history, open_steps_, plan, call);
      step.recorder.begin(history->policy.latest());
      step.threads.push_back(this_thread_id());
    } catch (...) {
      step.taken = false;
      throw;
    }
    if (step.history) step.history->followed_by_itself = step.history == history;
    step.history = history;
    const bool carry_on = step.on_course && step.cursor.plan() == history->policy.plan().get();
    step.cursor.restart(history->policy.plan(), carry_on);
    step.all_there = std::exchange(step.frees_before, tier_.frees()) == tier_.frees() && carry_on;
    step.on_course = step.kept.in_use = true;
    ++open_steps_;
    if (!carry_on) keep_resident(step);
    tier_.stats.totals.predicted_step_seconds =
        history->policy.predicted_seconds(tier_.stats.reads.seconds_per_byte());
    step.began = began;
    step.growing.restart(++last_step_);
    for (const StepAccess& access : declared) {
      const Range range = tier_.catalog.try_get(access.id);
      if (range.tensor == nullptr || !range.tensor->growth || !is_here(access)) continue;
      step.growing.note_declared(tier_.catalog, range, access.mode);
    }
    step.growing.end_declared();
    if (expected) fetch_ahead();
    return step;
  }

  void join(OpenStep& step) {
    if (current() == &step) return;
    refuse_second_step("join");
    step.threads.push_back(this_thread_id());
  }

  template <class Call>
  void end_step(OpenStep& step, bool completed, Call& call) noexcept {
    const bool recorded = step.recorder.end();
    step.threads.clear();
    --open_steps_;
    tier_.let_go(step.hints);
    if (open_steps_ == 0) tier_.let_go(loose_hints_), tier_.let_go(sweep_hints_);
    step.on_course = step.on_course && completed;
    if (completed) {
      ++tier_.stats.totals.steps;
      ++step.history->stats.steps;
      if (step.cursor.plan() != nullptr) finish_plan(step);
      if (recorded) with_memory([&] { absorb(step, call); });
    }
    step.history->stats.seconds += seconds_between(step.began, Clock::now());
    step.taken = step.kept.in_use = false;
  }

  /// Something that the plans may count on is gone, so their next steps check all that they need.
  void note_loss() {
    for (OpenStep& step : steps_) step.on_course = false;
  }

  bool plans_move_data() const {
    return std::any_of(steps_.begin(), steps_.end(), [](const OpenStep& step) {
      return step.cursor.plan() != nullptr && step.cursor.plan()->moves_data();
    });
  }

  // Accesses ------------------------------------------------------------------------------------

  /// Notes an access to a block that has just been leased, and carries out the plan up to it.
  Recorder::Mark note_access(OpenStep* step, Block& block, Mode mode, bool record) {
    ++accesses_;
    if (block.kept_by != nullptr && block.kept_by->of_hints) tier_.let_go(block);
    expire(loose_hints_);
    expire(sweep_hints_);
    if (step != nullptr) expire(step->hints);
    if (step == nullptr || !record) return {};
    if (block.tensor->growth) step->growing.note_access(tier_.catalog, block, mode);
    if (!plannable(*block.tensor, &block, mode)) return {};
    const Recorder::Mark mark =
        step->recorder.note_access(*block.tensor, block.range, block.size, mode);
    if (mark && block.recorded_leases++ == 0) recorded_bytes_ += block.size;
    if (step->cursor.plan() == nullptr) return mark;
    if (step->cursor.follow(block.tensor->key_of(block.range), mode,
                            [&](const PlanAction& action) { act(*step, action); })) {
      tier_.keep(block, step->kept);
    } else {
      ++tier_.stats.totals.off_plan_accesses;
      ++step->history->stats.off_plan_accesses;
      step->on_course = false;
    }
    return mark;
  }

  void note_release(Block& block, Recorder::Mark mark) noexcept {
    if (!mark) return;
    if (--block.recorded_leases == 0) recorded_bytes_ -= block.size;
    Recorder::note_release(mark);
  }

  /// The contents of a range, and so of the blocks within it, are dead.
  void note_discard(Tensor& tensor, Extent range) noexcept {
    OpenStep* const step = current();
    if (step == nullptr) return;
    step->recorder.note_discard(tensor.key_of(range));
    tensor.for_each_overlap(tier_.side(), range, [&](const Block& block) {
      if (block.range == range || overlap_of(block.range, range) != block.range) return;
      step->recorder.note_discard(tensor.key_of(block.range));
    });
  }

  /// Call when leases, reservations or hints have grown.
  void note_memory() noexcept {
    if (open_steps_ == 0) return;
    for (OpenStep& step : steps_) {
      if (!step.is_open()) continue;
      step.recorder.note_other_bytes(other_bytes() +
                                     std::max(step.hints.bytes, step.growing.wanted_bytes()));
    }
  }

  /// The hints of an optimizer's `sweep` are for accesses that plans cover. So plans leave them no
  /// room, and take their place.
  void hint(const Range& range, bool sweep = false) noexcept {
    if (held_back_) return;
    OpenStep* const step = current();
    if (sweep && step != nullptr && tier_.transfers.can_write()) {
      if (step->cursor.plan() != nullptr && step->on_course) return;
      return void(hint(*range.tensor, range.bytes(), sweep_hints_));
    }
    hint(*range.tensor, range.bytes(), step != nullptr ? step->hints : loose_hints_);
    note_memory();
  }

  /// Stops all prefetching, while something else has a better use for the room.
  void hold_back(bool held) noexcept { held_back_ = held; }

  /// Starts the plans' fetches that are due and have room.
  void fetch_ahead() noexcept {
    if (open_steps_ == 0) return;
    for (OpenStep& step : steps_) {
      if (!step.is_open() || held_back_) continue;
      fetching_for_ = &step;
      const std::size_t room = tier_.budget.tensor_bytes();
      step.growing.fetch_due(
          tier_.catalog, std::min<std::size_t>(planner.slack_bytes(), room / 8), room / 4,
          [&](Tensor& tensor, Extent range) { return hint(tensor, range, step.hints); });
      if (step.cursor.plan() != nullptr) fetch_due(step);
    }
    fetching_for_ = nullptr;
  }

 private:
  /// A hinted block is kept until it is used, the step ends, or this many accesses have passed.
  static constexpr std::uint32_t hint_life_accesses = 256;

  /// The access that needs it will meet the failure again, and can report it.
  template <class Work>
  static void best_effort(Work work) noexcept {
    on_failure(work, [](const Error&) {});
  }

  void refuse_second_step(std::string_view name) {
    if (current() == nullptr) return;
    fail(Errc::busy, "step '", name, "': this thread has another step open; finish it first");
  }

  StepStats* payer() {
    OpenStep* step = fetching_for_ != nullptr ? fetching_for_ : current();
    if (step == nullptr && tier_.budget.kind == Budget::Kind::host_under_device) {
      for (OpenStep& any : steps_) step = any.is_open() ? &any : step;  // The device's own thread.
    }
    return step == nullptr ? nullptr : &step->history->stats;
  }

  /// Other accesses count as memory in other use. That goes for what cannot be written out too.
  bool plannable(const Tensor& tensor, const Block* block, Mode mode) const {
    if (tensor.growth || (block != nullptr && block->resident)) return false;
    return tier_.transfers.can_write() ||
           (mode == Mode::read && (block == nullptr || !block->dirty()));
  }
  std::size_t other_bytes() const {
    const Budget& budget = tier_.budget;
    const std::size_t unrecorded =
        budget.leased_bytes - std::min(budget.leased_bytes, recorded_bytes_);
    const std::size_t stuck = tier_.transfers.can_write() ? 0 : tier_.dirty_bytes();
    return budget.reservation_bytes + loose_hints_.bytes + std::max(unrecorded, stuck);
  }

  bool is_here(const StepAccess& access) const {
    return tier_.budget.kind == Budget::Kind::host || access.host == (tier_.side() == Side::host);
  }
  Recording expect(std::span<const StepAccess> declared) const {
    std::size_t growing_bytes = 0;
    Recording step =
        recording_of(declared, tier_.catalog, [&](const StepAccess& access, const Range& range) {
          Tensor& tensor = *range.tensor;
          std::optional<std::size_t> size;
          if (!is_here(access)) return size;
          size = tier_.pool.size_for(tensor, range.bytes());
          if (tensor.growth) growing_bytes = std::max(growing_bytes, 3 * *size);
          if (!plannable(tensor, tier_.find(tensor, range.bytes()), access.mode)) size.reset();
          return size;
        });
    for (Recording::Op& op : step.ops) op.other_bytes = other_bytes() + growing_bytes;
    return step;
  }

  /// Returns false if there is no room yet.
  bool hint(Tensor& tensor, Extent range, KeptBlocks& hints) noexcept {
    bool done = true;
    best_effort([&] {
      Block& block = tier_.find_or_add(tensor, range);
      if (block.kept_by != nullptr || block.leases != 0) return;
      block.hinted_at = accesses_;
      done = tier_.prefetch(block, hints);
    });
    return done;
  }

  OpenStep& take_step(const StepHistory* history) {
    OpenStep* best = nullptr;
    for (OpenStep& step : steps_) {
      if (!step.taken && (best == nullptr || step.history.get() == history)) best = &step;
    }
    if (best == nullptr) best = &steps_.emplace_back(tier_.stats);
    best->taken = true;
    return *best;
  }

  template <class Call>
  void absorb(OpenStep& step, Call& call) {
    ReplanPolicy& policy = step.history->policy;
    const SharedAccesses previous = policy.latest().accesses;
    const std::shared_ptr<const StepPlan> plan = policy.last_plan();
    double from_previous = 0;
    double from_plan = 1;
    std::optional<Recording> made;
    call.unlocked([&] {
      const AccessList& accesses = step.recorder.accesses();
      from_previous = distance_between(accesses, *previous);
      if (plan) {
        const bool same = &plan->accesses() == previous.get();
        from_plan = same ? from_previous : distance_between(accesses, plan->accesses());
      }
      made = step.recorder.recording(from_previous == 0 ? previous : nullptr);
    });
    policy.absorb(std::move(*made), from_previous, from_plan);
  }

  Block* find(const RecordedAccess& access) const { return planner.block_of(access); }

  /// Keeps what the plan holds between steps, and makes what ended steps kept ordinary cache.
  void keep_resident(OpenStep& step) noexcept {
    for (OpenStep& other : steps_) {
      if (other.is_open() && &other != &step) continue;
      tier_.let_go(other.kept);
      other.on_course = &other == &step;
    }
    if (step.cursor.plan() == nullptr) return;
    for (const std::uint32_t tensor : step.cursor.plan()->plan().resident()) {
      if (Block* block = find(step.cursor.plan()->access_to(tensor))) tier_.keep(*block, step.kept);
    }
  }

  void act(OpenStep& step, const PlanAction& action) noexcept {
    const StepPlan& plan = *step.cursor.plan();
    for (const std::uint32_t tensor : action.write) {
      if (Block* block = find(plan.access_to(tensor))) tier_.write_back(*block);
    }
    for (const std::uint32_t tensor : action.release) {
      Block* const block = find(plan.access_to(tensor));
      if (block == nullptr) continue;
      const KeptBlocks* const list = block->kept_by;  // Another step may have yet to use it.
      if (list == nullptr || list == &step.kept || !list->in_use) tier_.dismiss(*block);
    }
  }

  /// A plan's first step leaves the room for transfers in scraps, between the tensors that it
  /// keeps. So it fetches nothing for the next step, and ends by joining that room into one piece.
  bool defragments(const OpenStep& step) const {
    return !step.history->plan_has_run && step.cursor.plan()->moves_data() &&
           !tier_.pool.renewal_stalls();
  }

  void finish_plan(OpenStep& step) noexcept {
    const bool defragment = defragments(step);
    fetching_for_ = &step;
    step.cursor.finish([&](const PlanAction& action) { act(step, action); });
    step.history->plan_has_run = true;
    if (defragment) best_effort([&] { tier_.pool.defragment(); });
    fetch_due(step);
    fetching_for_ = nullptr;
  }

  void fetch_due(OpenStep& step) noexcept {
    if (held_back_ || (step.all_there && step.frees_before == tier_.frees())) return;
    const bool into_next_step = step.history->followed_by_itself && !defragments(step);
    step.cursor.fetch_due(into_next_step, [&](const RecordedAccess& access) {
      bool done = true;
      if (Tensor* const tensor = planner.tensor_of(access)) {
        best_effort(
            [&] { done = tier_.prefetch(tier_.find_or_add(*tensor, access.range), step.kept); });
      }
      return done;
    });
  }

  void expire(KeptBlocks& hints) noexcept {
    while (!hints.blocks.empty() &&
           accesses_ - hints.blocks.front().hinted_at >= hint_life_accesses) {
      tier_.let_go(hints.blocks.front());
    }
  }

  Residency& tier_;
  std::list<OpenStep> steps_;  ///< As many as have ever been open together.
  std::size_t open_steps_ = 0;
  std::uint64_t last_step_ = 0;
  OpenStep* fetching_for_ = nullptr;
  KeptBlocks loose_hints_;  ///< Given outside a step.
  KeptBlocks sweep_hints_;
  std::size_t recorded_bytes_ = 0;
  std::uint32_t accesses_ = 0;
  bool held_back_ = false;
};

}  // namespace spillway::detail
