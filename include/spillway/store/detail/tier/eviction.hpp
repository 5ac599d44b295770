#pragma once

#include <array>
#include <set>
#include <vector>

#include <spillway/store/detail/tier/tensor.hpp>
#include <spillway/store/detail/tier/use_history.hpp>

namespace spillway::detail {

/// Which idle block gives up its memory next: first what no plan keeps, the least recently used
/// first; then what a plan keeps; last what was prefetched or is awaited, the latest first.
///
/// A use only raises a rank, so a lease does not touch the queue: an outdated place is put right
/// when it nears the front. While there are unrecorded accesses, each choice is preceded by moving
/// to the front whichever of a sample of blocks the forecast values least.
class EvictionOrder {
  using Queue = std::set<EvictionRank>;

 public:
  /// What a new block needs, so that nothing after this allocates.
  Queue::node_type make_node() {
    if (last_counted_ != 0) history_.reserve_for(blocks() + 1);
    if (blocks() == entries_.capacity()) entries_.reserve(2 * blocks() + 64);
    Queue one{EvictionRank{}};
    return one.extract(one.begin());
  }
  void add(Block& block, Queue::node_type node) noexcept {
    block.rank.node = std::move(node);
    block.rank.entry = static_cast<std::uint32_t>(blocks());
    entries_.push_back({&block, history_.recall(key_of(block))});
  }
  void forget(const Block& block) noexcept {
    Entry& entry = entries_[block.rank.entry];
    history_.remember(key_of(block), entry.uses);
    entry = entries_.back();
    entry.block->rank.entry = block.rank.entry;
    entries_.pop_back();
  }
  std::size_t blocks() const { return entries_.size(); }

  /// Makes it the most recent.
  void touch(Block& block) noexcept {
    block.rank.stamp = ++clock_;
    block.rank.passed_over = 0;
  }
  void note_use(Block& block, bool counted) noexcept {
    touch(block);
    if (counted) {
      last_counted_ = clock_;
      forecast_.count(entries_[block.rank.entry].uses, blocks());
    } else if (forecasts()) {
      forecast_.refresh(entries_[block.rank.entry].uses);
    }
  }

  /// Moves to the front the least worthy of some blocks for which `suits` holds, to make room for
  /// one of `size`. Returns false, and moves none, once those have for a while been worth more than
  /// `most_ratio` times the others: then this size deserves more of the memory.
  template <class Suits>
  bool nominate(std::size_t size, float most_ratio, bool dirty_ones, Suits suits) noexcept {
    if (!forecasts()) return true;
    const auto [suitable, other] = least_worthy(dirty_ones, suits);
    if (other.block != nullptr) {
      constexpr float tiny = 1e-9F;
      float& pressure = pressures_[(size * 0x9E3779B97F4A7C15) >> 58];
      pressure +=
          (std::clamp(std::log2((suitable.worth + tiny) / (other.worth + tiny)), -2.0F, 2.0F) -
           pressure) /
          16;
      if (suitable.block == nullptr ||
          (pressure > std::log2(most_ratio) && suitable.worth > other.worth))
        return false;
    }
    if (suitable.block != nullptr) move_to_front(*suitable.block);
    return true;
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
    Block* best = first_of_both(choice.dirty);
    if (best != nullptr && best->rank.stamp > first_stamp && !best->needed() && forecasts()) {
      Block* const least = least_worthy(choice.dirty, [](const Block&) { return true; })[0].block;
      if (least != nullptr) move_to_front(*(best = least));
    }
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
  static constexpr std::size_t sample_size = 256;
  /// Uses are stamped upward from this, and blocks that are moved to the front downward.
  static constexpr std::uint64_t first_stamp = std::uint64_t{1} << 62;

  struct Entry {
    Block* block;
    Uses uses;
  };

  /// The forecast's time stands still between counted uses, so it soon stops having a say.
  bool forecasts() const { return clock_ - last_counted_ < 16 * blocks() + 4096; }

  struct Candidate {
    Block* block = nullptr;
    float worth = HUGE_VALF;
  };
  /// Of a sample of the blocks that may go: among those that suit, and among the others.
  template <class Suits>
  std::array<Candidate, 2> least_worthy(bool dirty_ones, Suits suits) noexcept {
    std::array<Candidate, 2> least;
    const bool every_one = blocks() <= sample_size;
    for (std::size_t i = 0; i < std::min(blocks(), sample_size); ++i) {
      random_ = random_ * 6364136223846793005 + 1442695040888963407;
      const Entry& entry = entries_[every_one ? i : ((random_ >> 32) * blocks()) >> 32];
      const float worth = forecast_.worth(entry.uses);
      if (worth >= least[0].worth && (worth >= least[1].worth || least[1].block == nullptr))
        continue;
      Block& block = *entry.block;
      if (!block.idle() || group_of(block) != 0 || (block.dirty() && !dirty_ones)) continue;
      Candidate& rival = least[suits(block) ? 0 : 1];
      if (worth < rival.worth) rival = {&block, worth};
    }
    return least;
  }

  void move_to_front(Block& block) noexcept {
    block.rank.stamp = --front_;
    requeue(block);
  }

  static std::uint64_t key_of(const Block& block) { return block.tensor->key_of(block.range); }
  static std::int8_t queue_of(const Block& block) { return block.dirty() ? dirty : clean; }
  static int group_of(const Block& block) {
    if (block.awaited != 0) return 3;
    return block.intent == Intent::early ? 2 : block.intent == Intent::kept ? 1 : 0;
  }
  static EvictionRank rank_of(Block& block) {
    const int group = group_of(block);
    const std::uint64_t stamp = block.rank.stamp;
    return {group, group >= first_reversed_group ? ~stamp : stamp, &block};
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

  Block* first_of_both(bool dirty_ones) noexcept {
    Block* const best = first_of(clean);
    Block* const other = dirty_ones ? first_of(dirty) : nullptr;
    return best == nullptr || (other != nullptr && before(*other, *best)) ? other : best;
  }

  std::array<Queue, 2> queues_;
  std::vector<Entry> entries_;
  std::array<float, 64> pressures_{};  ///< By a hash of the size.
  UseForecast forecast_;
  UseHistory history_{forecast_};
  std::uint64_t clock_ = first_stamp;
  std::uint64_t front_ = first_stamp;
  std::uint64_t last_counted_ = 0;
  std::uint64_t random_ = 0;
};

}  // namespace spillway::detail
