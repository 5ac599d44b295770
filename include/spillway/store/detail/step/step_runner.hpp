#pragma once

#include <list>
#include <unordered_set>

#include <spillway/plan/detail/check_trace.hpp>
#include <spillway/store/detail/step/open_step.hpp>
#include <spillway/store/detail/tier/residency.hpp>

namespace spillway::detail {

/// Runs one tier's steps: records them, has them planned, and turns plans and hints into prefetches
/// and evictions. Nothing it does is needed for the right data. The store's lock covers every call,
/// and `call.unlocked(work)` lets go of it for work that grows with the step.
template <class Residency>
class StepRunner {
 public:
  /// Plans leave up to `slack_bytes` to transfers.
  StepRunner(Residency& tier, std::uint64_t slack_bytes) : tier_(tier), slack_bytes_(slack_bytes) {
    loose_hints_.of_hints = true;
  }

  // Steps ---------------------------------------------------------------------------------------

  /// The step that records this thread, if any.
  OpenStep* current() {
    if (open_steps_ == 0) return nullptr;
    const std::thread::id thread = std::this_thread::get_id();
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
  StepHistory* history(std::string_view name) const { return names_.find(name); }

  /// `plan(trace, budget_bytes)` runs without the lock.
  template <class MakePlan, class Call>
  OpenStep& begin_step(std::string_view name, MakePlan plan, Call& call) {
    if (current() != nullptr) {
      fail(Errc::busy, "step '", name, "': this thread has another step open; finish it first");
    }
    const std::shared_ptr<StepHistory> history = names_.begin(name);
    OpenStep& step = take_step(history.get());
    try {
      plan_if_due(*history, plan, call);
      step.recorder.begin(history->policy.latest());
      step.threads.push_back(std::this_thread::get_id());
    } catch (...) {
      step.taken = false;
      throw;
    }
    if (step.history) step.history->followed_by_itself = step.history == history;
    step.history = history;
    const bool carry_on = step.on_course && step.cursor.plan() == history->policy.plan().get();
    step.cursor.restart(history->policy.plan(), carry_on);
    step.on_course = step.kept.in_use = true;
    ++open_steps_;
    if (!carry_on) keep_resident(step);
    tier_.stats.totals.predicted_step_seconds =
        history->policy.predicted_seconds(tier_.stats.reads.seconds_per_byte());
    return step;
  }

  template <class Call>
  void end_step(OpenStep& step, bool completed, Call& call) noexcept {
    const bool recorded = step.recorder.end();
    step.threads.clear();
    --open_steps_;
    tier_.let_go(step.hints);
    if (open_steps_ == 0) tier_.let_go(loose_hints_);
    step.on_course = step.on_course && completed;
    if (completed) {
      ++tier_.stats.totals.steps;
      if (step.cursor.plan() != nullptr) finish_plan(step);
      if (recorded) with_memory([&] { absorb(step, call); });
    }
    step.taken = step.kept.in_use = false;
  }

  template <class Call>
  Trace trace(std::string_view name, Call& call) const {
    const Recording step = names_.get(name, "trace").policy.latest();
    Trace trace = empty_trace();
    const std::size_t set_aside = tier_.budget.set_aside_bytes;
    call.unlocked([&] {
      fill_trace(trace, step, set_aside, [&](std::size_t size) {
        return tier_.pool.footprint(size, trace.budget_bytes) - size;
      });
    });
    return trace;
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
    if (step != nullptr) expire(step->hints);
    // What cannot be written out cannot be planned either: it counts as memory in other use.
    const bool plannable = tier_.transfers.can_write() || (mode == Mode::read && !block.dirty());
    if (step == nullptr || !record || !plannable) return {};
    const Recorder::Mark mark =
        step->recorder.note_access(*block.tensor, block.range, block.size, mode);
    if (mark && block.recorded_leases++ == 0) recorded_bytes_ += block.size;
    if (step->cursor.plan() == nullptr) return mark;
    if (step->cursor.follow(block.tensor->spec->key_of(block.range), mode,
                            [&](const PlanAction& action) { act(*step, action); })) {
      tier_.keep(block, step->kept);
    } else {
      ++tier_.stats.totals.off_plan_accesses;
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
    step->recorder.note_discard(tensor.spec->key_of(range));
    tensor.for_each_overlap(tier_.side(), range, [&](const Block& block) {
      if (block.range == range || overlap_of(block.range, range) != block.range) return;
      step->recorder.note_discard(tensor.spec->key_of(block.range));
    });
  }

  /// Call when leases, reservations or hints have grown.
  void note_memory() noexcept {
    if (open_steps_ == 0) return;
    const Budget& budget = tier_.budget;
    const std::size_t unrecorded = budget.leased_bytes - std::min(budget.leased_bytes, recorded_bytes_);
    const std::size_t stuck = tier_.transfers.can_write() ? 0 : tier_.dirty_bytes();
    for (OpenStep& step : steps_) {
      if (!step.is_open()) continue;
      step.recorder.note_other_bytes(budget.reservation_bytes + step.hints.bytes +
                                     loose_hints_.bytes + std::max(unrecorded, stuck));
    }
  }

  void hint(const Range& range) noexcept {
    if (held_back_) return;
    OpenStep* const step = current();
    best_effort([&] {
      Block& block = tier_.find_or_add(*range.tensor, range.bytes());
      if (block.kept_by != nullptr || block.leases != 0) return;
      block.hinted_at = accesses_;
      tier_.prefetch(block, step != nullptr ? step->hints : loose_hints_);
    });
    note_memory();
  }

  /// Stops all prefetching, while something else has a better use for the room.
  void hold_back(bool held) noexcept { held_back_ = held; }

  /// Starts the plans' fetches that are due and have room.
  void fetch_ahead() noexcept {
    if (open_steps_ == 0) return;
    for (OpenStep& step : steps_) {
      if (step.is_open() && step.cursor.plan() != nullptr) fetch_due(step);
    }
  }

 private:
  /// A hinted block is kept until it is used, the step ends, or this many accesses have passed.
  static constexpr std::uint32_t hint_life_accesses = 256;

  /// The access that needs it will meet the failure again, and can report it.
  template <class Work>
  static void best_effort(Work work) noexcept {
    on_failure(work, [](const Error&) {});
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

  Trace empty_trace() const {
    Trace trace{.budget_bytes = tier_.budget.total_bytes,
                .link = tier_.stats.reads.points(),
                .write_link = tier_.stats.writes.points(),
                .slack_bytes = slack_bytes()};
    if (tier_.side() == Side::device) trace.link_index = device_link;
    if (trace.link.empty()) trace.link = trace.write_link;
    return trace;
  }
  std::uint64_t slack_bytes() const {
    return std::min<std::uint64_t>(slack_bytes_, tier_.budget.usable_bytes() / 4);
  }

  template <class MakePlan, class Call>
  void plan_if_due(StepHistory& history, MakePlan& plan, Call& call) {
    const ReplanPolicy::Conditions now{tier_.budget.total_bytes, others_bytes(history),
                                       tier_.stats.reads.seconds_per_byte(),
                                       tier_.stats.writes.seconds_per_byte()};
    if (!history.policy.needs_plan(now)) return;
    const Recording step = history.policy.latest();
    const std::size_t staging = tier_.budget.staging_bytes();
    std::shared_ptr<const StepPlan> made;
    call.unlocked([&, trace = empty_trace()]() mutable {
      fill_trace(trace, step, staging, [](std::size_t) { return std::size_t{0}; });
      // It keeps enough to stream through, whatever the others would like.
      const std::uint64_t least = saturating_sum(least_budget(trace), trace.slack_bytes);
      const std::uint64_t all = now.budget_bytes;
      const std::uint64_t share = all - std::min<std::uint64_t>(all, now.others_bytes);
      Plan planned = plan(trace, std::max(share, std::min(least, all)));
      trace = {};
      made = std::make_shared<const StepPlan>(step, std::move(planned));
    });
    history.policy.adopt(std::move(made), step.totals(), now);
    history.plan_has_run = false;
    ++tier_.stats.totals.plans;
  }

  /// What the names that come back sooner have in memory and this one does not use, and room for the
  /// transfers of the steps that are open.
  std::size_t others_bytes(const StepHistory& own) const {
    std::unordered_set<const Block*> theirs;
    names_.for_each([&](const StepHistory& other) {
      const auto& plan = other.policy.last_plan();
      if (&other == &own || !plan || !other.rhythm.outranks(own.rhythm)) return;
      for (const std::uint32_t tensor : plan->plan().resident()) {
        const Block* const block = find(plan->access_to(tensor));
        if (block != nullptr && block->placed()) theirs.insert(block);
      }
    });
    for (const RecordedAccess& access : *own.policy.latest().accesses) {
      if (theirs.empty()) break;
      theirs.erase(find(access));
    }
    std::size_t bytes = open_steps_ * slack_bytes();
    for (const Block* block : theirs) bytes += block->size;
    return bytes;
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

  Tensor* tensor_of(const RecordedAccess& access) const {
    Tensor* const tensor = tier_.catalog.try_find(access.spec->name);
    return tensor != nullptr && access.range.end() <= tensor->bytes ? tensor : nullptr;
  }
  Block* find(const RecordedAccess& access) const {
    Tensor* const tensor = tensor_of(access);
    return tensor == nullptr ? nullptr : tier_.find(*tensor, access.range);
  }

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
    step.cursor.finish([&](const PlanAction& action) { act(step, action); });
    step.history->plan_has_run = true;
    if (defragment) best_effort([&] { tier_.pool.defragment(); });
    fetch_due(step);
  }

  void fetch_due(OpenStep& step) noexcept {
    if (held_back_) return;
    const bool into_next_step = step.history->followed_by_itself && !defragments(step);
    step.cursor.fetch_due(into_next_step, [&](const RecordedAccess& access) {
      bool done = true;
      if (Tensor* const tensor = tensor_of(access)) {
        best_effort([&] { done = tier_.prefetch(tier_.find_or_add(*tensor, access.range), step.kept); });
      }
      return done;
    });
  }

  void expire(KeptBlocks& hints) noexcept {
    while (!hints.blocks.empty() && accesses_ - hints.blocks.front().hinted_at >= hint_life_accesses) {
      tier_.let_go(hints.blocks.front());
    }
  }

  Residency& tier_;
  std::uint64_t slack_bytes_;
  StepNames<StepHistory> names_;
  std::list<OpenStep> steps_;  ///< As many as have ever been open together.
  std::size_t open_steps_ = 0;
  KeptBlocks loose_hints_;  ///< Given outside a step.
  std::size_t recorded_bytes_ = 0;
  std::uint32_t accesses_ = 0;
  bool held_back_ = false;
};

}  // namespace spillway::detail
