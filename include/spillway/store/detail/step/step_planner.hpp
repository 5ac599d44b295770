#pragma once

#include <unordered_set>

#include <spillway/plan/detail/check_trace.hpp>
#include <spillway/store/detail/step/bundles.hpp>
#include <spillway/store/detail/step/open_step.hpp>
#include <spillway/store/detail/tier/residency.hpp>

namespace spillway::detail {

/// Has one tier's step names planned, each for its share of the budget. The store's lock covers
/// every call, but `plan(trace, budget_bytes)` runs without it.
template <class Residency>
class StepPlanner {
 public:
  StepPlanner(Residency& tier, std::uint64_t slack_bytes)
      : tier_(tier), slack_bytes_(slack_bytes) {}

  StepNames<StepHistory> names;

  /// What plans leave to transfers.
  std::uint64_t slack_bytes() const {
    return std::min<std::uint64_t>(slack_bytes_, tier_.budget.usable_bytes() / 4);
  }

  Tensor* tensor_of(const RecordedAccess& access) const {
    Tensor* const tensor = tier_.catalog.try_find(access.spec->name);
    return tensor != nullptr && access.range.end() <= tensor->bytes ? tensor : nullptr;
  }
  Block* block_of(const RecordedAccess& access) const {
    Tensor* const tensor = tensor_of(access);
    return tensor == nullptr ? nullptr : tier_.find(*tensor, access.range);
  }

  template <class MakePlan, class Call>
  void plan_if_due(StepHistory& history, std::size_t open_steps, MakePlan& plan, Call& call) {
    const ReplanPolicy::Conditions now{
        tier_.budget.total_bytes, others_bytes(history) + open_steps * slack_bytes(),
        tier_.stats.reads.seconds_per_byte(), tier_.stats.writes.seconds_per_byte()};
    if (!history.policy.needs_plan(now)) return;
    const Recording step = history.policy.latest();
    const std::size_t staging = tier_.budget.staging_bytes();
    // The device's plans must know each block's size.
    const bool may_bundle = tier_.side() == Side::host && step.ops.size() > Bundles::enough_ops;
    std::shared_ptr<const StepPlan> made;
    call.unlocked([&, trace = empty_trace(now.budget_bytes)]() mutable {
      std::optional<Bundles> bundles;
      if (may_bundle) bundles.emplace(step, std::min<std::size_t>(256_KiB, now.budget_bytes / 64));
      fill_trace(trace, bundles ? bundles->shorter() : step, staging,
                 [](std::size_t) { return std::size_t{0}; });
      const std::uint64_t all = now.budget_bytes;
      const std::uint64_t least = least_budget(trace);
      if (least > all) return;  // The access that does not fit will say so.
      // It keeps enough to stream through, whatever the others would like.
      const std::uint64_t share = all - std::min<std::uint64_t>(all, now.others_bytes);
      Plan planned =
          plan(trace, std::max(share, std::min(saturating_sum(least, trace.slack_bytes), all)));
      trace = {};
      made = std::make_shared<const StepPlan>(
          step, bundles ? bundles->expand(planned) : std::move(planned));
    });
    history.stats.plans += made ? 1U : 0U;
    tier_.stats.totals.plans += made ? 1U : 0U;
    history.policy.adopt(std::move(made), step.totals(), now);
    history.plan_has_run = false;
  }

  /// It has all that a budget must hold: staging, and the most that each lease can cost.
  template <class Call>
  Trace trace(std::string_view name, Call& call) const {
    const Recording step = names.get(name, "trace").policy.latest();
    Trace trace = empty_trace(tier_.budget.total_bytes);
    call.unlocked([&, set_aside = tier_.budget.set_aside_bytes] {
      fill_trace(trace, step, set_aside, [&](std::size_t size) {
        return tier_.pool.footprint(size, trace.budget_bytes) - size;
      });
    });
    return trace;
  }

  template <class MakePlan, class Call>
  StepEstimate estimate(std::string_view name, std::size_t budget_bytes, MakePlan plan,
                        Call& call) const {
    const Recording step = names.get(name, "estimate").policy.latest();
    const Budget budget{budget_bytes, tier_.budget.kind};
    StepEstimate estimate;
    if (step.ops.empty()) return estimate;
    call.unlocked([&, trace = empty_trace(unlimited)]() mutable {
      fill_trace(trace, step, budget.staging_bytes(), [](std::size_t) { return std::size_t{0}; });
      if (const std::uint64_t least = least_budget(trace); least > budget_bytes) {
        // Staging grows with the budget, which the planner's own advice leaves out.
        fail(Errc::over_budget, "estimate: step '", name, "' does not fit in ",
             format_bytes(budget_bytes), "; a budget of ",
             Budget::least_for(least - budget.staging_bytes(), budget.kind), " bytes would do");
      }
      trace.budget_bytes = budget_bytes;
      trace.slack_bytes = std::min<std::uint64_t>(slack_bytes_, budget_bytes / 4);
      const StepPlan made(step, plan(trace, budget_bytes));
      estimate = {made.plan().step_seconds(), made.fetched_bytes() + step.totals().unplanned_bytes,
                  0, made.plan().peak_bytes()};
      for (const PlanAction& action : made.plan().actions()) {
        for (const std::uint32_t tensor : action.write)
          estimate.bytes_written += trace.tensors[tensor].bytes;
      }
    });
    return estimate;
  }

 private:
  Trace empty_trace(std::size_t budget_bytes) const {
    Trace trace{.budget_bytes = budget_bytes,
                .link = tier_.stats.reads.points(),
                .write_link = tier_.stats.writes.points(),
                .slack_bytes = slack_bytes()};
    if (tier_.side() == Side::device) trace.link_index = device_link;
    if (trace.link.empty()) trace.link = trace.write_link;
    return trace;
  }

  /// What the names that come back sooner have in memory, and this one does not use.
  std::size_t others_bytes(const StepHistory& own) const {
    std::unordered_set<const Block*> theirs;
    names.for_each([&](const std::string&, const StepHistory& other) {
      const auto& plan = other.policy.last_plan();
      if (&other == &own || !plan || !other.rhythm.outranks(own.rhythm)) return;
      for (const std::uint32_t tensor : plan->plan().resident()) {
        const Block* const block = block_of(plan->access_to(tensor));
        if (block != nullptr && block->placed()) theirs.insert(block);
      }
    });
    for (const RecordedAccess& access : *own.policy.latest().accesses) {
      if (theirs.empty()) break;
      theirs.erase(block_of(access));
    }
    std::size_t bytes = 0;
    for (const Block* block : theirs) bytes += block->size;
    return bytes;
  }

  Residency& tier_;
  const std::uint64_t slack_bytes_;
};

}  // namespace spillway::detail
