#pragma once

#include <array>
#include <cmath>
#include <set>

#include <spillway/store/detail/tier/tensor.hpp>
#include <spillway/store/detail/tier/use_history.hpp>

namespace spillway::detail {

/// Which idle block gives up its memory next: first what no plan keeps, by its score; then what a
/// plan keeps; last what was prefetched or is awaited, the latest first.
///
/// Each use has a weight, which doubles as the cache turns over. A score is the weight of the last
/// use (so, LRU), or the sum over all uses where frequency counts. A use only raises a rank, so a
/// lease does not touch the queue: an outdated place is put right when it nears the front.
class EvictionOrder {
  using Queue = std::set<EvictionRank>;

 public:
  /// What a new block needs, so that nothing after this allocates.
  Queue::node_type make_node() {
    if (counts_frequency_) history_.reserve_for(blocks_ + 1);
    Queue one{EvictionRank{}};
    return one.extract(one.begin());
  }
  void add(Block& block, Queue::node_type node) noexcept {
    ++blocks_;
    block.rank.node = std::move(node);
    if (counts_frequency_) block.rank.score = history_.recall(key_of(block));
  }
  void forget(const Block& block) noexcept {
    --blocks_;
    if (counts_frequency_) history_.remember(key_of(block), block.rank.score);
  }
  std::size_t blocks() const { return blocks_; }

  void note_use(Block& block, bool by_frequency) noexcept {
    auto& rank = block.rank;
    rank.score = by_frequency ? rank.score + weight_ : std::max(rank.score, weight_);
    rank.stamp = ++clock_;
    rank.passed_over = 0;
    counts_frequency_ = counts_frequency_ || by_frequency;
  }

  /// Ages all earlier uses by a load of `turnovers` times the cache's size. Now and then that takes
  /// `for_each_block(visit)`.
  template <class ForEachBlock>
  void age(double turnovers, ForEachBlock for_each_block) noexcept {
    weight_ *= std::exp2(turnovers / half_life_turnovers);
    if (weight_ < 0x1p500) return;
    const double factor = 1 / std::exchange(weight_, 1);
    history_.scale(factor);
    for_each_block([&](Block& block) {
      block.rank.score *= factor;
      if (block.rank.queue >= 0) requeue(block);
    });
  }

  /// Call when a block has become idle, or an idle one has changed.
  void update(Block& block) noexcept {
    const int group = group_of(block);
    const bool only_rose = group >= block.rank.group && group < first_reversed_group;
    if (block.rank.queue != queue_of(block) || !only_rose) requeue(block);
  }

  void remove(Block& block) noexcept {
    auto& rank = block.rank;
    if (rank.queue < 0) return;
    rank.node = queues_[std::exchange(rank.queue, -1) == dirty].extract(rank.position);
  }

  struct Choice {
    bool dirty = true;   ///< Blocks that must be written first may be chosen.
    bool needed = true;  ///< So may those that a plan keeps.
  };

  Block* next(Choice choice) noexcept {
    Block* best = first_of(clean);
    Block* other = choice.dirty ? first_of(dirty) : nullptr;
    if (best == nullptr || (other != nullptr && before(*other, *best))) best = other;
    return best != nullptr && (choice.needed || !best->needed()) ? best : nullptr;
  }

  /// Calls `visit` for the clean or the dirty blocks in order, while it returns true. It must leave
  /// the order alone.
  template <class Visit>
  void visit_from_front(bool dirty_ones, Visit visit) {
    Queue& queue = queues_[dirty_ones];
    for (auto at = tidy(queue, queue.begin()); at != queue.end() && visit(*at->block);) {
      at = tidy(queue, std::next(at));
    }
  }
  static bool before(const Block& a, const Block& b) { return *a.rank.position < *b.rank.position; }

 private:
  static constexpr std::int8_t clean = 0;
  static constexpr std::int8_t dirty = 1;
  static constexpr int first_reversed_group = 2;
  static constexpr double half_life_turnovers = 8;

  static std::uint64_t key_of(const Block& block) {
    return block.tensor->spec->key_of(block.range);
  }
  static std::int8_t queue_of(const Block& block) { return block.dirty() ? dirty : clean; }
  static int group_of(const Block& block) {
    if (block.awaited != 0) return 3;
    return block.intent == Intent::early ? 2 : block.intent == Intent::kept ? 1 : 0;
  }
  static EvictionRank rank_of(Block& block) {
    const int group = group_of(block);
    const std::uint64_t stamp = block.rank.stamp;
    return {group, group == 0 ? block.rank.score : 0,
            group >= first_reversed_group ? ~stamp : stamp, &block};
  }

  void requeue(Block& block) noexcept {
    remove(block);
    auto& rank = block.rank;
    rank.queue = queue_of(block);
    rank.group = static_cast<std::int8_t>(group_of(block));
    rank.node.value() = rank_of(block);
    rank.position = queues_[rank.queue == dirty].insert(std::move(rank.node)).position;
  }

  /// The first place from `at` on that is an idle block's true one.
  Queue::iterator tidy(Queue& queue, Queue::iterator at) noexcept {
    while (at != queue.end()) {
      Block& block = *at->block;
      if (block.idle() && !(*at < rank_of(block))) break;
      const EvictionRank old = *at++;
      if (!block.idle()) {
        remove(block);
      } else {
        requeue(block);
        at = queue.upper_bound(old);
      }
    }
    return at;
  }

  Block* first_of(std::int8_t which) noexcept {
    Queue& queue = queues_[which == dirty];
    const auto first = tidy(queue, queue.begin());
    return first == queue.end() ? nullptr : first->block;
  }

  std::array<Queue, 2> queues_;
  UseHistory history_;
  std::size_t blocks_ = 0;
  double weight_ = 1;
  std::uint64_t clock_ = 0;
  bool counts_frequency_ = false;
};

}  // namespace spillway::detail
