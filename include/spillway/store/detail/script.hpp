#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include <spillway/core/detail/lazy.hpp>
#include <spillway/plan/plan.hpp>
#include <spillway/store/detail/recording.hpp>

namespace spillway::detail {

/// A plan laid against the accesses that it was made for, with a place in them. It says what to
/// write, release and fetch, by key; whether that can be done is not its concern.
template <class = Lazy>
class BasicScript {
 public:
  BasicScript(const Recording& recording, std::vector<std::uint64_t> keys, Plan plan)
      : keys_(std::move(keys)),
        plan_(std::move(plan)),
        ops_(static_cast<std::int64_t>(recording.ops.size())) {
    std::unordered_map<std::uint64_t, std::vector<std::size_t>> uses;
    for (const Recording::Access& access : recording.accesses) {
      auto& places = uses[access.key];
      // What is kept needs a fetch only if it has gone missing, and is checked once a step.
      cues_.push_back({access.key, access.mode, access.op, places.empty() ? any_time : no_fetch});
      places.push_back(cues_.size() - 1);
    }
    for (const PlanAction& action : plan_.actions()) {
      for (const auto& transfer : action.fetch) {
        for (const std::uint32_t tensor : transfer) {
          const auto& places = uses.at(keys_.at(tensor));
          const auto use = std::partition_point(places.begin(), places.end(), [&](std::size_t i) {
            return cues_[i].op < action.before_op;
          });
          const bool next_step = use == places.end();
          cues_[next_step ? places.front() : *use].fetch_op =
              action.before_op - (next_step ? ops_ : 0);
        }
      }
    }
    drop_overtaken_fetches();
  }

  const Plan& plan() const { return plan_; }
  std::uint64_t key_of(std::uint32_t tensor) const { return keys_.at(tensor); }

  /// Goes back to the first access. With `carry_on`, what was fetched ahead still counts.
  void restart(bool carry_on) {
    ahead_ = carry_on && ahead_ > cues_.size() ? ahead_ - cues_.size() : 0;
    next_cue_ = next_action_ = 0;
    op_ = 0;
  }

  /// Moves to an access, if it is expected soon, calling `act(action)` for each action passed.
  template <class Act>
  bool follow(std::uint64_t key, Mode mode, Act act) {
    const std::size_t end = std::min(cues_.size(), next_cue_ + lookahead);
    for (std::size_t i = next_cue_; i < end; ++i) {
      if (cues_[i].key != key || cues_[i].mode != mode) continue;
      move_to(i + 1, cues_[i].op, act);
      return true;
    }
    return false;
  }
  template <class Act>
  void finish(Act act) {
    move_to(cues_.size(), ops_, act);
    has_finished_ = true;
  }
  bool has_finished() const { return has_finished_; }

  /// Calls `fetch(key)` for what is due, in order of use, until it returns false.
  template <class Fetch>
  void fetch_due(bool into_next_step, Fetch fetch) {
    const std::size_t count = cues_.size();
    for (; ahead_ < (into_next_step ? next_cue_ + count : count); ++ahead_) {
      const bool next_step = ahead_ >= count;
      const Cue& cue = cues_[next_step ? ahead_ - count : ahead_];
      if (cue.fetch_op == no_fetch || cue.mode == Mode::overwrite) continue;
      if (cue.fetch_op + (next_step ? ops_ : 0) > op_ || !fetch(cue.key)) return;
    }
  }

 private:
  /// How many accesses a step may skip and still be followed.
  static constexpr std::size_t lookahead = 64;
  static constexpr std::int64_t any_time = INT32_MIN;
  static constexpr std::int64_t no_fetch = INT64_MAX;

  struct Cue {
    std::uint64_t key;
    Mode mode;
    std::uint32_t op;
    std::int64_t fetch_op;  ///< Its fetch is due at this op: in the step before, if negative.
  };

  /// A discarded tensor needs only memory, so a plan fetches it at its own op, out of turn. Its
  /// access sees to that, and the fetches after it must not wait for it.
  void drop_overtaken_fetches() {
    std::int64_t earliest = no_fetch;
    for (const std::int64_t shift : {ops_, std::int64_t{0}}) {  // The next step comes after this.
      for (auto cue = cues_.rbegin(); cue != cues_.rend(); ++cue) {
        if (cue->fetch_op == no_fetch || cue->fetch_op == any_time) continue;
        if (cue->fetch_op == cue->op && earliest < cue->op + shift) {
          cue->fetch_op = no_fetch;
        } else {
          earliest = std::min(earliest, cue->fetch_op + shift);
        }
      }
    }
  }

  template <class Act>
  void move_to(std::size_t cue, std::int64_t op, Act act) {
    next_cue_ = cue;
    ahead_ = std::max(ahead_, cue);
    op_ = op;
    const auto& actions = plan_.actions();
    while (next_action_ < actions.size() && actions[next_action_].before_op <= op) {
      act(actions[next_action_++]);
    }
  }

  std::vector<std::uint64_t> keys_;
  Plan plan_;
  std::int64_t ops_;
  std::vector<Cue> cues_;
  std::size_t next_cue_ = 0;
  std::size_t next_action_ = 0;
  std::size_t ahead_ = 0;  ///< The next cue to fetch for. Past the last, it is in the next step.
  std::int64_t op_ = 0;
  bool has_finished_ = false;
};
using Script = BasicScript<>;

}  // namespace spillway::detail
