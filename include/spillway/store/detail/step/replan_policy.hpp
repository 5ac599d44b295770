#pragma once

#include <algorithm>
#include <numeric>
#include <span>

#include <spillway/store/detail/step/plan_cursor.hpp>

namespace spillway::detail {

/// The history of the steps that share a name, and the decision to plan them again.
///
/// A change is planned for once it looks lasting: when the latest step is much more like the one
/// before it than like the plan's. Steps that keep differing at random never are, and a plan that
/// fits less than half of a step is set aside meanwhile.
class ReplanPolicy {
 public:
  struct Conditions {
    std::size_t budget_bytes = 0;
    std::size_t others_bytes = 0;  ///< What steps of other names should keep meanwhile.
    double read_seconds_per_byte = 0;
    double write_seconds_per_byte = 0;
  };

  const Recording& latest() const { return latest_; }
  /// Null if there is none, or it is set aside.
  std::shared_ptr<const StepPlan> plan() const { return suspended_ ? nullptr : plan_; }
  const std::shared_ptr<const StepPlan>& last_plan() const { return plan_; }

  /// Takes a step that ended well, with its distances from the one before it and from the plan's.
  void absorb(Recording step, double from_previous, double from_plan) noexcept {
    if (from_previous == 0 && step.ops.size() == latest_.ops.size()) {
      for (std::size_t i = 0; i < step.ops.size(); ++i) {
        step.ops[i].seconds = (step.ops[i].seconds + latest_.ops[i].seconds) / 2;
      }
      step.unplanned_seconds = (step.unplanned_seconds + latest_.unplanned_seconds) / 2;
    }
    latest_ = std::move(step);
    from_previous_ = from_previous;
    from_plan_ = from_plan;
    suspended_ = from_plan > 0.5;
    unseen_step_ = true;
    ++steps_since_plan_;
  }

  /// Takes what the next step will do. If the latest did just that, its measured times are better.
  void expect(Recording step) noexcept {
    const auto matches = [&](const AccessList& known) {
      return std::equal(known.begin(), known.end(), step.accesses->begin(), step.accesses->end(),
                        [](auto& a, auto& b) { return a.key == b.key && a.mode == b.mode; });
    };
    if (step.ops.empty()) return;
    const bool planned = plan_ && matches(plan_->accesses());
    const bool seen = matches(*latest_.accesses);
    if (planned && (seen || from_plan_ == 0)) return void(suspended_ = false);
    overdue_ = true;
    if (seen) return;
    const std::size_t before = latest_.totals().other_bytes;
    for (Recording::Op& op : step.ops) op.other_bytes = std::max(op.other_bytes, before);
    latest_ = std::move(step);
  }

  /// Times of a step with other ops than the latest are spread evenly.
  void retime(std::span<const double> op_seconds) {
    auto& ops = latest_.ops;
    const double total = std::accumulate(op_seconds.begin(), op_seconds.end(), 0.0);
    for (std::size_t i = 0; i < ops.size(); ++i) {
      ops[i].seconds =
          op_seconds.size() == ops.size() ? op_seconds[i] : total / static_cast<double>(ops.size());
    }
  }

  bool needs_plan(const Conditions& now) {
    const bool unseen = std::exchange(unseen_step_, false);
    if (std::exchange(overdue_, false) || (plan() && outgrown_by(now.budget_bytes)))
      return !latest_.ops.empty();
    if (!unseen || latest_.ops.empty()) return false;
    if (!plan_) return true;
    if (from_plan_ > 0 && from_previous_ <= from_plan_ / 2 &&
        (from_previous_ == 0 || from_plan_ > 0.02) && steps_since_plan_ >= access_patience_) {
      // A plan that is outdated at once was made for a coincidence.
      access_patience_ = steps_since_plan_ <= 2 * access_patience_ ? 2 * access_patience_ : 1;
      return true;
    }
    if (suspended_) return false;
    const Recording::Totals step = latest_.totals();
    const std::size_t budget = now.budget_bytes;
    const std::size_t spare = budget - std::min<std::size_t>(budget, plan_->plan().peak_bytes());
    if (step.other_bytes > planned_.other_bytes + std::max(budget / 100, spare)) return true;
    const bool crowded =
        now.others_bytes > then_.others_bytes + budget / 16 && now.others_bytes > spare;
    const bool drifted = step.other_bytes + budget / 20 < planned_.other_bytes ||
                         now.others_bytes + budget / 16 < then_.others_bytes ||
                         far_apart(step.seconds, planned_.seconds) ||
                         far_apart(now.read_seconds_per_byte, then_.read_seconds_per_byte) ||
                         far_apart(now.write_seconds_per_byte, then_.write_seconds_per_byte);
    drifted_steps_ = crowded || (drifted && plan_->moves_data()) ? drifted_steps_ + 1 : 0;
    const bool share_changed = crowded || now.others_bytes + budget / 16 < then_.others_bytes;
    std::size_t& patience = share_changed ? share_patience_ : time_patience_;
    if (drifted_steps_ < 2 || steps_since_plan_ < patience) return false;
    // Noise must not cost much.
    const bool settled = share_changed && steps_since_plan_ > 4 * patience;
    patience = settled ? 2 : std::min<std::size_t>(2 * patience, 256);
    return true;
  }

  void adopt(std::shared_ptr<const StepPlan> plan, const Recording::Totals& step,
             const Conditions& now) noexcept {
    plan_ = std::move(plan);
    planned_ = step;
    then_ = now;
    suspended_ = false;
    from_plan_ = 0;
    steps_since_plan_ = drifted_steps_ = 0;
  }

  /// The plan's time, with what unrecorded accesses have lately waited for and kept the link busy.
  double predicted_seconds(double read_seconds_per_byte) const {
    if (!plan()) return 0;
    const double planned = plan_->plan().step_seconds();
    const Recording::Totals step = latest_.totals();
    if (step.unplanned_bytes == 0 && planned_.unplanned_bytes == 0) return planned;
    return std::max(
        std::max(0.0, planned - planned_.unplanned_seconds) + step.unplanned_seconds,
        static_cast<double>(plan_->fetched_bytes() + step.unplanned_bytes) * read_seconds_per_byte);
  }

 private:
  static bool far_apart(double a, double b) { return std::max(a, b) > 1.15 * std::min(a, b); }

  bool outgrown_by(std::size_t budget) const {
    if (budget < then_.budget_bytes) return plan_->plan().peak_bytes() > budget;
    return budget - then_.budget_bytes > then_.budget_bytes / 32 && plan_->moves_data();
  }

  Recording latest_;
  Recording::Totals planned_;
  Conditions then_;
  std::shared_ptr<const StepPlan> plan_;
  bool suspended_ = false;
  bool unseen_step_ = false;
  bool overdue_ = false;
  double from_previous_ = 0;
  double from_plan_ = 0;
  std::size_t steps_since_plan_ = 0;
  std::size_t drifted_steps_ = 0;
  std::size_t access_patience_ = 1;  ///< Steps that must pass between plans, for each cause.
  std::size_t time_patience_ = 2;
  std::size_t share_patience_ = 2;
};

}  // namespace spillway::detail
