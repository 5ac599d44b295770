// When each sharded range is gathered, and which copies are kept. No memory, locks or ranks.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

#include <spillway/core/bytes.hpp>
#include <spillway/core/detail/checksum.hpp>
#include <spillway/plan/plan.hpp>
#include <spillway/plan/trace.hpp>

namespace spillway::detail {

/// One recorded read of a sharded range.
struct GatherRead {
  std::uint64_t key = 0;
  std::size_t size = 0;
  double seconds = 0;  ///< The engine's, until the next read.
  /// The first read of the step that follows the last change to the tensor. Negative if the change
  /// was in an earlier step.
  std::int64_t valid_from = 0;
};

/// What to do for one read. Rank 0 sends these to the others.
struct GatherCue {
  std::uint64_t key = 0;
  std::uint32_t gather_at = 0;  ///< The read that starts its gather: this one, or an earlier one.
  std::uint32_t keep = 0;       ///< Whether the copy stays for its next use.
};

/// How many ranges one read can start to gather beside its own.
inline constexpr std::size_t max_gathers_ahead = 63;

/// Equal for steps that one plan serves.
inline std::uint64_t signature_of(const std::vector<GatherRead>& reads) {
  std::uint64_t hash = reads.size();
  for (const GatherRead& read : reads) {
    const std::array<std::uint64_t, 3> facts{
        hash, read.key, static_cast<std::uint64_t>(std::max<std::int64_t>(read.valid_from, -1))};
    hash = checksum(std::as_bytes(std::span(facts)));
  }
  return hash;
}

/// The scheduler's plan for `budget_bytes` of copies, amended so that nothing is gathered before
/// its last change. A kept copy that a change outdates is gathered again as soon as it can be. A
/// range that is larger than the budget is gathered for each read, and held for no longer.
template <class Scheduler>
std::vector<GatherCue> plan_gathers(const std::vector<GatherRead>& reads,
                                    std::vector<LinkPoint> link, std::size_t budget_bytes,
                                    Scheduler& scheduler) {
  const auto count = static_cast<std::int64_t>(reads.size());
  budget_bytes = std::max<std::size_t>(budget_bytes, 1);
  Trace trace{.link = std::move(link), .link_index = ranks_link};
  std::unordered_map<std::uint64_t, std::uint32_t> indices;
  std::vector<std::vector<std::int64_t>> uses;
  for (const GatherRead& read : reads) {
    const auto [found, added] =
        indices.try_emplace(read.key, static_cast<std::uint32_t>(uses.size()));
    if (added) {
      trace.tensors.push_back({std::to_string(uses.size()), std::min(read.size, budget_bytes)});
      uses.emplace_back();
    }
    uses[found->second].push_back(std::ssize(trace.ops));
    trace.ops.push_back({.seconds = read.seconds, .reads = {found->second}});
  }
  const Plan plan = scheduler.plan(trace, budget_bytes);

  constexpr std::int64_t kept = INT64_MIN;
  std::vector<std::int64_t> fetch_at(reads.size(), kept);
  for (const PlanAction& action : plan.actions()) {
    for (const auto& transfer : action.fetch) {
      for (const std::uint32_t tensor : transfer) {
        const std::vector<std::int64_t>& places = uses[tensor];
        const auto use = std::lower_bound(places.begin(), places.end(), action.before_op);
        const bool next_step = use == places.end();
        fetch_at[static_cast<std::size_t>(next_step ? places.front() : *use)] =
            next_step ? 0 : action.before_op;
      }
    }
  }

  std::vector<GatherCue> cues(reads.size());
  for (const std::vector<std::int64_t>& places : uses) {
    std::int64_t previous = places.back() - count;
    for (const std::int64_t place : places) {
      const auto at = static_cast<std::size_t>(place);
      if (reads[at].size > budget_bytes) fetch_at[at] = place;
      const bool keep = fetch_at[at] == kept;
      const bool outdated = reads[at].valid_from > previous;
      const std::int64_t earliest = std::max({fetch_at[at], reads[at].valid_from, previous + 1});
      cues[at].key = reads[at].key;
      cues[at].gather_at = static_cast<std::uint32_t>(
          keep && !outdated ? place : std::clamp<std::int64_t>(earliest, 0, place));
      cues[static_cast<std::size_t>((previous + count) % count)].keep = keep ? 1 : 0;
      previous = place;
    }
  }
  return cues;
}

/// Puts large gathers off, since data that arrives early has left the CPU's cache when it is read,
/// and takes memory that is not in the cache either. A gather overlaps only the work up to the next
/// read. So each goes to the latest read whose work hides the most of it, or else to its own.
/// Work that is queued on a device is taken to hide any gather.
inline void put_off_gathers(std::span<GatherCue> cues, std::span<const GatherRead> reads,
                            double latency_seconds, double seconds_per_byte, bool work_is_queued) {
  std::vector<double> spare_seconds(reads.size());
  for (std::size_t use = 0; use < reads.size(); ++use) {
    spare_seconds[use] = work_is_queued ? HUGE_VAL : reads[use].seconds;
    const double seconds = seconds_per_byte * static_cast<double>(reads[use].size);
    const bool gains_by_fusing = reads[use].size <= 256_KiB || seconds < 8 * latency_seconds;
    if (gains_by_fusing) continue;
    const std::size_t earliest =
        std::max<std::size_t>(cues[use].gather_at, use - std::min(use, max_gathers_ahead));
    std::size_t best = use;
    double most_hidden = seconds / 8;
    for (std::size_t at = use; at-- > earliest;) {
      const double hidden = std::min(seconds, spare_seconds[at]);
      if (hidden > most_hidden) best = at, most_hidden = hidden;
    }
    cues[use].gather_at = static_cast<std::uint32_t>(best);
    if (best != use) spare_seconds[best] -= most_hidden;
  }
}

/// Cues, with a place in them. It moves only with the reads, so it is the same on every rank.
class GatherCursor {
 public:
  GatherCursor() = default;
  explicit GatherCursor(std::vector<GatherCue> cues)
      : cues_(std::move(cues)), ahead_(cues_.size()) {
    std::size_t first_with_room = 0;
    for (std::size_t use = 0; use < cues_.size(); ++use) {
      std::size_t at = std::max<std::size_t>(cues_[use].gather_at, first_with_room);
      while (at < use && ahead_[at].size() == max_gathers_ahead) first_with_room = ++at;
      if (at < use) ahead_[at].push_back(use);
      outlasts_step_[cues_[use].key] = cues_[use].keep != 0;
    }
  }

  bool empty() const { return cues_.empty(); }
  void restart() { next_ = 0; }

  bool keeps_between_steps(std::uint64_t key) const {
    const auto found = outlasts_step_.find(key);
    return found != outlasts_step_.end() && found->second;
  }

  struct Orders {
    bool keep = false;
    std::span<const std::size_t> ahead{};  ///< The places of the reads to gather for now.
  };

  /// Moves to a read, if it is expected soon.
  Orders follow(std::uint64_t key) {
    for (std::size_t i = next_; i < std::min(cues_.size(), next_ + lookahead); ++i) {
      if (cues_[i].key != key) continue;
      next_ = i + 1;
      return {cues_[i].keep != 0, ahead_[i]};
    }
    return {};
  }

 private:
  /// How many reads a step may skip and still be followed.
  static constexpr std::size_t lookahead = 64;

  std::vector<GatherCue> cues_;
  std::vector<std::vector<std::size_t>> ahead_;
  std::unordered_map<std::uint64_t, bool> outlasts_step_;
  std::size_t next_ = 0;
};

}  // namespace spillway::detail
