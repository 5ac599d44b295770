#pragma once

#include <cmath>
#include <set>

#include <spillway/core/detail/lazy.hpp>
#include <spillway/store/detail/entry.hpp>

namespace spillway::detail {

/// Which idle entry gives up its memory next: first what no plan wants, by its score; then what a
/// plan keeps; last what was prefetched or is awaited, the latest first.
///
/// Each use has a weight, which doubles as the cache turns over. A score is the weight of the last
/// use (so, LRU), or the sum over all uses where frequency counts. A use only raises a rank, so a
/// lease does not touch the queue: an outdated place is put right when it reaches the front.
template <class = Lazy>
class BasicEvictionOrder {
 public:
  void note_use(Entry& entry, bool by_frequency) {
    entry.score = by_frequency ? entry.score + weight_ : std::max(entry.score, weight_);
    entry.stamp = ++clock_;
  }

  /// Ages all earlier uses by a load of `turnovers` times the cache's size. If that makes weights
  /// too large, returns the factor by which the caller must scale each score and then `requeue`.
  double age(double turnovers) {
    weight_ *= std::exp2(turnovers / half_life_turnovers);
    return weight_ < 0x1p500 ? 1 : 1 / std::exchange(weight_, 1);
  }

  /// Call when an entry has become idle, or an idle one has changed.
  void update(Entry& entry) {
    if (entry.queue == &queue_of(entry) && !(rank_of(entry) < *entry.position)) return;
    requeue(entry);
  }

  void requeue(Entry& entry) {
    remove(entry);
    entry.queue = &queue_of(entry);
    if (entry.node.empty()) {
      entry.position = entry.queue->insert(rank_of(entry)).first;
    } else {
      entry.node.value() = rank_of(entry);
      entry.position = entry.queue->insert(std::move(entry.node)).position;
    }
  }

  static void remove(Entry& entry) {
    if (entry.queue != nullptr)
      entry.node = std::exchange(entry.queue, nullptr)->extract(entry.position);
  }

  struct Choice {
    bool dirty = true;   ///< Entries that must be written first may be chosen.
    bool wanted = true;  ///< So may those that a plan wants.
  };

  Entry* next(Choice choice) {
    Entry* best = front(clean_);
    Entry* dirty = choice.dirty ? front(dirty_) : nullptr;
    if (best == nullptr || (dirty != nullptr && *dirty->position < *best->position)) best = dirty;
    return best != nullptr && (choice.wanted || !best->needed()) ? best : nullptr;
  }

 private:
  using Queue = std::set<EvictionRank>;
  static constexpr double half_life_turnovers = 8;

  static EvictionRank rank_of(Entry& entry) {
    if (entry.awaited != 0) return {3, 0, ~entry.stamp, &entry};
    if (!entry.wanted) return {0, entry.score, entry.stamp, &entry};
    if (!entry.early) return {1, 0, entry.stamp, &entry};
    return {2, 0, ~entry.stamp, &entry};
  }

  Queue& queue_of(const Entry& entry) { return entry.dirty() ? dirty_ : clean_; }

  Entry* front(Queue& queue) {
    while (!queue.empty()) {
      Entry& entry = *queue.begin()->entry;
      if (!entry.idle()) {
        remove(entry);
      } else if (*entry.position < rank_of(entry)) {
        requeue(entry);
      } else {
        return &entry;
      }
    }
    return nullptr;
  }

  Queue clean_;
  Queue dirty_;
  double weight_ = 1;
  std::uint64_t clock_ = 0;
};
using EvictionOrder = BasicEvictionOrder<>;

}  // namespace spillway::detail
