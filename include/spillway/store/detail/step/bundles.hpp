#pragma once

#include <spillway/plan/plan.hpp>
#include <spillway/store/detail/step/to_trace.hpp>

namespace spillway::detail {

/// A very long step, made shorter for the planner, whose time and memory go by the number of ops.
/// Small ranges that are each used once, alone and one after another, count as one.
class Bundles {
 public:
  static constexpr std::size_t enough_ops = 4096;

  Bundles(const Recording& step, std::size_t most_bytes) {
    const AccessList& accesses = *step.accesses;
    const TensorNumbers numbers(accesses);
    const std::vector<bool> loose = loose_accesses(step, numbers);
    const std::size_t most_members = step.ops.size() / enough_ops + 1;
    AccessList joined;
    std::vector<std::uint32_t> op_of(step.ops.size());
    for (std::size_t i = 0; i < accesses.size(); ++i) {
      const RecordedAccess& access = accesses[i];
      const bool joins = i != 0 && loose[i] && loose[i - 1] && access.mode == joined.back().mode &&
                         joined.back().size + access.size <= most_bytes &&
                         members_.back().count < most_members;
      if (joins) {
        joined.back().size += access.size;
        ++members_.back().count;
      } else {
        joined.push_back(access);
        if (numbers.first_access[numbers.of_access[i]] == i)
          members_.push_back({numbers.of_access[i], 1});
      }
      if (i == 0 || access.op != accesses[i - 1].op)
        op_of[access.op] = add_op(step, access.op, joins);
    }
    const auto renumber = [&](std::uint32_t& op) { op = op < op_of.size() ? op_of[op] : op; };
    for (RecordedAccess& access : joined) renumber(access.op), renumber(access.last_op);
    shorter_.discards = step.discards;
    for (Recording::Discard& discard : shorter_.discards) renumber(discard.op);
    shorter_.accesses = std::make_shared<const AccessList>(std::move(joined));
    first_ops_.push_back(static_cast<std::uint32_t>(step.ops.size()));
  }

  const Recording& shorter() const { return shorter_; }

  /// A plan for the whole step, from one for the shorter.
  Plan expand(const Plan& plan) const {
    const auto all_of = [&](const std::vector<std::uint32_t>& bundles) {
      std::vector<std::uint32_t> tensors;
      for (const std::uint32_t bundle : bundles) {
        const auto [first, count] = members_.at(bundle);
        for (std::uint32_t i = 0; i < count; ++i) tensors.push_back(first + i);
      }
      return tensors;
    };
    std::vector<PlanAction> actions;
    for (const PlanAction& action : plan.actions()) {
      actions.push_back(
          {first_ops_.at(action.before_op), all_of(action.release), {}, all_of(action.write)});
      for (const auto& transfer : action.fetch) actions.back().fetch.push_back(all_of(transfer));
    }
    return {all_of(plan.resident()), std::move(actions), plan.step_seconds(), plan.peak_bytes()};
  }

 private:
  struct Members {
    std::uint32_t first;
    std::uint32_t count;
  };

  static std::vector<bool> loose_accesses(const Recording& step, const TensorNumbers& numbers) {
    const AccessList& accesses = *step.accesses;
    std::vector<std::uint32_t> uses(numbers.first_access.size());
    for (const std::uint32_t tensor : numbers.of_access) ++uses[tensor];
    for (const Recording::Discard& discard : step.discards) {
      if (const auto found = numbers.of_key.find(discard.key); found != numbers.of_key.end())
        ++uses[found->second];
    }
    std::vector<bool> loose(accesses.size());
    for (std::size_t i = 0; i < accesses.size(); ++i) {
      const std::uint32_t op = accesses[i].op;
      loose[i] = uses[numbers.of_access[i]] == 1 && accesses[i].last_op == op &&
                 (i == 0 || accesses[i - 1].op != op) &&
                 (i + 1 == accesses.size() || accesses[i + 1].op != op);
    }
    return loose;
  }

  std::uint32_t add_op(const Recording& step, std::uint32_t op, bool joins) {
    if (!joins) shorter_.ops.emplace_back(), first_ops_.push_back(op);
    Recording::Op& total = shorter_.ops.back();
    total.seconds += step.ops[op].seconds;
    total.other_bytes = std::max(total.other_bytes, step.ops[op].other_bytes);
    total.unplanned_bytes += step.ops[op].unplanned_bytes;
    return static_cast<std::uint32_t>(shorter_.ops.size() - 1);
  }

  Recording shorter_;
  std::vector<Members> members_;  ///< Of each tensor of the shorter step.
  std::vector<std::uint32_t> first_ops_;
};

}  // namespace spillway::detail
