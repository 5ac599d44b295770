#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include <spillway/core/error.hpp>

namespace spillway::detail {

/// How often steps of one name come, counted in steps of any name.
struct StepRhythm {
  static constexpr std::uint64_t unknown = UINT32_MAX;

  std::uint64_t first = 0;
  std::uint64_t last = 0;
  std::uint64_t gap = unknown;

  /// Whether this name's tensors deserve the memory more than those of the `other`, which is about
  /// to run. They do if it comes back sooner. Where that is close, any fixed order does as well.
  bool outranks(const StepRhythm& other) const {
    const std::uint64_t own = std::max(gap, other.last - last);
    if (own > longest_gap || 2 * own > 3 * other.gap) return false;
    return 3 * own < 2 * other.gap || first < other.first;
  }

 private:
  static constexpr std::uint64_t longest_gap = 64;
};

/// A `State`, which has a `rhythm`, for each of the step names that ran last.
template <class State>
class StepNames {
 public:
  static constexpr std::size_t most_names = 256;

  /// Counts a step of this name.
  std::shared_ptr<State> begin(std::string_view name) {
    auto found = states_.find(name);
    if (found == states_.end()) {
      if (states_.size() == most_names) forget_oldest();
      found = states_.emplace(name, std::make_shared<State>()).first;
      found->second->rhythm.first = steps_ + 1;
    } else {
      found->second->rhythm.gap = steps_ + 1 - found->second->rhythm.last;
    }
    found->second->rhythm.last = ++steps_;
    return found->second;
  }

  State* find(std::string_view name) const {
    const auto found = states_.find(name);
    return found == states_.end() ? nullptr : found->second.get();
  }
  State& get(std::string_view name, const char* operation) const {
    if (State* state = find(name)) return *state;
    fail(Errc::invalid_argument, operation, ": no step named '", name, "' is among the last ",
         most_names, " names that have run");
  }

  template <class Visit>
  void for_each(Visit visit) const {
    for (const auto& [name, state] : states_) visit(name, *state);
  }

 private:
  void forget_oldest() {
    states_.erase(std::min_element(states_.begin(), states_.end(), [](auto& a, auto& b) {
      return a.second->rhythm.last < b.second->rhythm.last;
    }));
  }

  std::map<std::string, std::shared_ptr<State>, std::less<>> states_;
  std::uint64_t steps_ = 0;
};

}  // namespace spillway::detail
