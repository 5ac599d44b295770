#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include <spillway/version.hpp>

namespace spillway::detail {

/// What is remembered of the uses of one range.
struct Uses {
  std::uint64_t place = 0;  ///< Of the last, among all that were counted. 0 if there was none.
  double age = 0;           ///< The forecast's at that time.
  float lasting = 0;        ///< Two counts, of which this fades slowly and the next in each round.
  float recent = 0;
};

/// Foresees, from the order of accesses alone, what keeping a range in memory is worth.
///
/// A model goes through its layers in rounds, and chooses some ranges of each. So a round ends when
/// a range is used a second time, and a prompt that touches every expert is just one round. A range
/// is worth its chance of use in a round, over the wait for its next turn. Where accesses have no
/// rhythm, the wait is left out, and what remains is a count of uses that fades.
class UseForecast {
 public:
  void count(Uses& uses, std::size_t cached_blocks) noexcept {
    ++place_;
    if (uses.place != 0) follow_rhythm(uses, cached_blocks);
    uses = {place_, age_, lasting_of(uses) + 1, uses.recent * fade(rounds_since(uses)) + 1};
  }
  /// For a use that a plan is to look after. It is as good as one, and they never add up.
  void refresh(Uses& uses) const noexcept {
    uses = {place_, age_, std::max(1.0F, lasting_of(uses)), 1};
  }

  float lasting_of(const Uses& uses) const noexcept { return uses.lasting * fade(age_ - uses.age); }

  float worth(const Uses& uses) const noexcept {
    double rounds = rounds_since(uses);
    if (rounds > 0.5) rounds -= turn_share;
    const double whole = std::floor(rounds);
    // Each count is scaled to be 1 for a range that is used in every round.
    const float chance = (1 - recent_weight) * lasting_of(uses) * (1 - fade(1 / lasting_rounds)) +
                         recent_weight * uses.recent * fade(whole) / 2;
    return regularity_ > 0.5 ? chance / static_cast<float>(2 - (rounds - whole)) : chance;
  }

 private:
  static constexpr double lasting_rounds = 16;  ///< The half-life of the slow count.
  static constexpr float recent_weight = 0.25F;
  /// A range's place varies by about this much of a round, so its turn is not over until then.
  static constexpr double turn_share = 1.0 / 32;
  /// A second use sooner than this belongs to the same turn.
  static constexpr double least_round = 16;

  static float fade(double half_lives) { return std::exp2(-static_cast<float>(half_lives)); }
  double rounds_since(const Uses& uses) const {
    return static_cast<double>(place_ - uses.place) / period_;
  }

  void follow_rhythm(const Uses& uses, std::size_t cached_blocks) noexcept {
    const auto distance = static_cast<double>(place_ - uses.place);
    if (uses.place >= round_began_ && distance >= least_round) {
      // However short the rounds, a half-life lasts for four times as many accesses as blocks.
      age_ += std::min(1 / lasting_rounds, static_cast<double>(place_ - round_began_) /
                                               static_cast<double>(4 * cached_blocks));
      round_began_ = place_;
      if (std::abs(distance - period_) > period_ / 4) period_ = distance;
    }
    const double rounds = std::round(distance / period_);
    if (rounds < 1 || rounds > 4) return;
    const bool on_time = std::abs(distance / period_ - rounds) < 0.125;
    regularity_ += ((on_time ? 1 : 0) - regularity_) / 256;
    if (on_time) period_ += (distance / rounds - period_) / 256;
  }

  std::uint64_t place_ = 0;
  std::uint64_t round_began_ = 0;
  double age_ = 0;               ///< In half-lives of the slow count.
  double period_ = least_round;  ///< Accesses in a round.
  double regularity_ = 0.5;      ///< The share of uses that come a whole number of rounds apart.
};

}  // namespace spillway::detail
