#pragma once

#include <deque>
#include <vector>

#include <spillway/optim/detail/arithmetic.hpp>

namespace spillway::detail {

/// The settings of an optimizer's groups, and the ratios between their learning rates.
template <class Rule>
class Groups {
 public:
  std::size_t add(const Rule& rule) {
    Kernel<Rule>::check(rule);
    const FloatMode mode;
    Group added{rule};
    if (!groups_.empty()) added.ratio = ratio_of(added);
    groups_.push_back(added);
    return groups_.size() - 1;
  }

  Rule& operator[](std::size_t index) {
    if (index < groups_.size()) return groups_[index].rule;
    fail(Errc::invalid_argument, "optimizer: there is no group ", index, " among its ",
         groups_.size(), "; make one with add_group");
  }

  /// A copy of each group's settings. Throws if any is wrong.
  std::vector<Rule> checked() const {
    std::vector<Rule> rules;
    for (const Group& group : groups_) Kernel<Rule>::check(rules.emplace_back(group.rule));
    return rules;
  }

  void set_learning_rate(double rate) {
    const FloatMode mode;
    std::vector<double> ratios{1};
    for (std::size_t i = 1; i < groups_.size(); ++i) {
      const Group& group = groups_[i];
      ratios.push_back(group.edited() || groups_[0].edited() ? ratio_of(group) : group.ratio);
      if (is_finite(ratios[i])) continue;
      fail(Errc::invalid_argument, "set_learning_rate: group ", i, "'s rate of ",
           group.rule.learning_rate, " is no multiple of group 0's, which is ",
           groups_[0].rule.learning_rate,
           "; give group 0 a rate above 0, or set each group(i).learning_rate yourself");
    }
    for (std::size_t i = 0; Group & group : groups_) {
      group.ratio = ratios[i++];
      group.scheduled = group.rule.learning_rate = (ExactDouble(rate) * group.ratio).value;
    }
  }

 private:
  struct Group {
    Rule rule;
    double ratio = 1;       ///< Of its rate to group 0's. Not finite if there is none.
    double scheduled = -1;  ///< What `set_learning_rate` last gave it.

    bool edited() const { return bits_of(rule.learning_rate) != bits_of(scheduled); }
  };

  /// Two rates of 0 leave the ratio as it was.
  double ratio_of(const Group& group) const {
    const auto is_zero = [](double rate) { return bits_of(rate) << 1 == 0; };
    const double rate = group.rule.learning_rate, first = groups_[0].rule.learning_rate;
    if (is_zero(rate) && is_zero(first)) return is_finite(group.ratio) ? group.ratio : 1;
    return (ExactDouble(rate) / first).value;
  }

  std::deque<Group> groups_;  ///< A deque, so that references outlive `add`.
};

}  // namespace spillway::detail
