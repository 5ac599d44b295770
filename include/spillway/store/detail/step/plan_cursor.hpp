// Following a plan. This says what to write, release and fetch; whether that can be done is not its
// concern.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <vector>

#include <spillway/plan/plan.hpp>
#include <spillway/store/detail/step/to_trace.hpp>

namespace spillway::detail {

/// A plan laid against the accesses that it was made for. It never changes.
class StepPlan {
 public:
  static constexpr std::int32_t any_time = INT32_MIN;
  static constexpr std::int32_t no_fetch = INT32_MAX;

  StepPlan(const Recording& step, Plan plan)
      : accesses_(step.accesses),
        plan_(std::move(plan)),
        ops_(static_cast<std::int32_t>(step.ops.size())),
        fetch_ops_(accesses_->size(), no_fetch) {
    TensorNumbers numbers(accesses());
    first_access_ = std::move(numbers.first_access);
    // What is kept needs a fetch only if it has gone missing, and is checked once a step.
    for (const std::uint32_t first : first_access_) fetch_ops_[first] = any_time;

    std::vector<std::pair<std::uint32_t, std::uint32_t>> uses;  // Tensor, and access.
    uses.reserve(accesses().size());
    for (const std::uint32_t tensor : numbers.of_access) uses.emplace_back(tensor, uses.size());
    std::sort(uses.begin(), uses.end());
    for (const PlanAction& action : plan_.actions()) {
      for (const auto& transfer : action.fetch) {
        for (const std::uint32_t tensor : transfer) {
          const auto use = std::partition_point(uses.begin(), uses.end(), [&](const auto& one) {
            return one.first != tensor ? one.first < tensor
                                       : accesses()[one.second].op < action.before_op;
          });
          const bool next_step = use == uses.end() || use->first != tensor;
          const std::uint32_t access = next_step ? first_access_.at(tensor) : use->second;
          fetch_ops_[access] = static_cast<std::int32_t>(action.before_op) - (next_step ? ops_ : 0);
          if (accesses()[access].mode != Mode::overwrite) fetched_bytes_ += accesses()[access].size;
        }
      }
    }
    drop_overtaken_fetches();
  }

  const Plan& plan() const { return plan_; }
  bool moves_data() const { return !plan_.actions().empty(); }
  const AccessList& accesses() const { return *accesses_; }
  const RecordedAccess& access_to(std::uint32_t tensor) const {
    return accesses()[first_access_.at(tensor)];
  }
  std::int64_t ops() const { return ops_; }
  /// The op at which an access's fetch is due: in the step before, if negative.
  std::int64_t fetch_op(std::size_t access) const { return fetch_ops_[access]; }
  std::uint64_t fetched_bytes() const { return fetched_bytes_; }

 private:
  /// A discarded tensor needs only memory, so a plan fetches it at its own op, out of turn. Its
  /// access sees to that, and the fetches after it must not wait for it.
  void drop_overtaken_fetches() {
    std::int64_t earliest = no_fetch;
    for (const std::int64_t shift : {ops(), std::int64_t{0}}) {  // The next step comes after this.
      for (std::size_t i = fetch_ops_.size(); i-- > 0;) {
        const std::int64_t due = fetch_ops_[i];
        if (due == no_fetch || due == any_time) continue;
        if (due == accesses()[i].op && earliest < due + shift) {
          fetch_ops_[i] = no_fetch;
        } else {
          earliest = std::min(earliest, due + shift);
        }
      }
    }
  }

  SharedAccesses accesses_;
  Plan plan_;
  std::int32_t ops_;
  std::vector<std::int32_t> fetch_ops_;
  std::vector<std::uint32_t> first_access_;
  std::uint64_t fetched_bytes_ = 0;
};

/// A step's place in its plan.
class PlanCursor {
 public:
  /// Null if the step has no plan.
  const StepPlan* plan() const { return plan_.get(); }

  /// Goes to the first access. With `carry_on`, what was fetched ahead still counts.
  void restart(std::shared_ptr<const StepPlan> plan, bool carry_on) noexcept {
    plan_ = std::move(plan);
    const std::size_t count = plan_ ? plan_->accesses().size() : 0;
    ahead_ = carry_on && ahead_ > count ? ahead_ - count : 0;
    next_access_ = next_action_ = 0;
    op_ = 0;
  }

  /// Moves to an access, if it is expected soon, calling `act(action)` for each action passed.
  template <class Act>
  bool follow(std::uint64_t key, Mode mode, Act act) {
    const AccessList& expected = plan_->accesses();
    const std::size_t end = std::min(expected.size(), next_access_ + lookahead);
    for (std::size_t i = next_access_; i < end; ++i) {
      // `accumulate` overwrites where it is the first, which whoever declares it cannot know.
      const bool less = expected[i].mode == Mode::update && mode == Mode::overwrite;
      if (expected[i].key != key || (expected[i].mode != mode && !less)) continue;
      move_to(i + 1, expected[i].op, act);
      return true;
    }
    return false;
  }
  template <class Act>
  void finish(Act act) {
    move_to(plan_->accesses().size(), plan_->ops(), act);
  }

  /// Calls `fetch(access)` for what is due, in order of use, until it returns false.
  template <class Fetch>
  void fetch_due(bool into_next_step, Fetch fetch) {
    const AccessList& expected = plan_->accesses();
    const std::size_t count = expected.size();
    for (; ahead_ < (into_next_step ? next_access_ + count : count); ++ahead_) {
      const bool next_step = ahead_ >= count;
      const std::size_t i = next_step ? ahead_ - count : ahead_;
      const std::int64_t due = plan_->fetch_op(i);
      if (due == StepPlan::no_fetch || expected[i].mode == Mode::overwrite) continue;
      if (due + (next_step ? plan_->ops() : 0) > op_ || !fetch(expected[i])) return;
    }
  }

 private:
  /// How many accesses a step may skip and still be followed.
  static constexpr std::size_t lookahead = 64;

  template <class Act>
  void move_to(std::size_t access, std::int64_t op, Act act) {
    next_access_ = access;
    ahead_ = std::max(ahead_, access);
    op_ = op;
    const auto& actions = plan_->plan().actions();
    while (next_action_ < actions.size() && actions[next_action_].before_op <= op) {
      act(actions[next_action_++]);
    }
  }

  std::shared_ptr<const StepPlan> plan_;
  std::size_t next_access_ = 0;
  std::size_t next_action_ = 0;
  std::size_t ahead_ = 0;  ///< The next access to fetch for. Past the last, it is in the next step.
  std::int64_t op_ = 0;
};

}  // namespace spillway::detail
