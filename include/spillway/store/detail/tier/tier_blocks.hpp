#pragma once

#include <array>
#include <functional>

#include <spillway/io/detail/job.hpp>
#include <spillway/store/detail/tier/budget.hpp>
#include <spillway/store/detail/tier/catalog.hpp>
#include <spillway/store/detail/tier/eviction.hpp>
#include <spillway/store/detail/tier/tier_stats.hpp>

namespace spillway::detail {

/// The blocks of one tier, and every change of their state. Which change to make is for BlockPlacer
/// and Residency to say. Nothing here blocks, and the store's lock covers every call.
///
/// A record that is of no more use stays until `sweep`, so references hold while the lock does.
template <class Pool, class Transfers>
class TierBlocks {
 public:
  TierBlocks(Budget limits, Catalog& tensors, Pool& memory, Transfers& below, TierStats& figures)
      : budget(limits), catalog(tensors), pool(memory), transfers(below), stats(figures) {
    set_honoured_bytes(0);
  }

  Budget budget;
  Catalog& catalog;
  Pool& pool;
  Transfers& transfers;
  TierStats& stats;
  EvictionOrder order;
  /// The figures of the step on whose behalf the tier is working, or null.
  std::function<StepStats*()> payer;

  Side side() const { return budget.kind == Budget::Kind::device ? Side::device : Side::host; }
  std::size_t bytes_with(Intent intent) const { return bytes_[static_cast<std::size_t>(intent)]; }
  std::size_t dirty_bytes() const { return dirty_bytes_; }
  const IntrusiveList<Block>& dirty_blocks() const { return dirty_; }
  bool has_device_copies() const { return copies_ != 0; }
  bool anything_moving() const { return transfers.running() || copies_ != 0 || pool.busy(); }
  std::uint64_t frees() const { return frees_; }
  std::uint64_t write_failures() const { return write_failures_; }
  const Error& write_error() const { return *write_error_; }

  /// Reservations whose memory has been freed.
  std::size_t honoured_bytes() const { return honoured_bytes_; }
  void set_honoured_bytes(std::size_t bytes) {
    set_limit(budget.usable_bytes() - bytes);
    honoured_bytes_ = bytes;
    note_memory();
  }

  /// What is in use beyond a budget that has shrunk.
  std::size_t excess_bytes() const {
    return pool.used_bytes() - std::min(pool.used_bytes(), budget.usable_bytes() - honoured_bytes_);
  }
  /// Whether the pool's limit has yet to come down to the budget.
  bool shrinking() const { return shrinking_; }
  void follow_budget() { set_honoured_bytes(honoured_bytes_); }

  // Records -------------------------------------------------------------------------------------

  Block* find(Tensor& tensor, Extent range) const { return tensor.find(side(), range); }
  Block& find_or_add(Tensor& tensor, Extent range) {
    if (Block* found = find(tensor, range)) return *found;
    auto node = order.make_node();
    Block& block = tensor.add(side(), range);
    block.size = pool.size_for(tensor, range);
    order.add(block, std::move(node));
    unused_.push_back(block);
    return block;
  }

  void sweep() noexcept {
    while (!unused_.empty()) {
      Block& block = unused_.front();
      unused_.remove(block);
      if (block.placed() || block.leases != 0 || block.awaited != 0) continue;
      Tensor& tensor = *block.tensor;
      set_intent(block, Intent::cache);
      order.forget(block);
      tensor.remove(block);
      catalog.drop_if_erased(tensor);
    }
  }

  // Memory --------------------------------------------------------------------------------------

  /// Call when the pool has given it memory.
  void note_placed(Block& block) noexcept {
    block.place();
    order.touch(block);
    order.update(block);
    note_memory();
  }

  /// `kept` and `early` take the list that keeps it.
  void set_intent(Block& block, Intent intent, KeptBlocks* list = nullptr) noexcept {
    if (block.intent != Intent::cache) bytes_[static_cast<std::size_t>(block.intent)] -= block.size;
    if (intent != Intent::cache) bytes_[static_cast<std::size_t>(intent)] += block.size;
    block.intent = intent;
    if (block.kept_by == list) return;
    if (block.kept_by != nullptr) block.kept_by->bytes -= block.size;
    block.kept_by = list;
    if (list == nullptr) return IntrusiveList<Block, KeptBlocks>::remove(block);
    list->bytes += block.size;
    list->blocks.push_back(block);
  }
  /// For a block that is about to be used.
  void note_wanted_now(Block& block) noexcept {
    if (block.intent == Intent::cache || block.intent == Intent::kept) return;
    set_intent(block, block.kept_by != nullptr ? Intent::kept : Intent::cache, block.kept_by);
  }

  /// Takes the block's memory: now, or when it has been written. Leased blocks keep theirs.
  void evict(Block& block) noexcept {
    const bool can_leave = block.placed() && block.leases == 0;
    set_intent(block, can_leave ? Intent::leaving : Intent::cache);
    if (can_leave) write_back(block);
    settle(block);
  }
  void evict_all(Tensor& tensor) noexcept {
    tensor.for_each_block([&](Block& block) {
      if (block.side == side()) evict(block);
    });
  }
  /// The same as `evict`, once no queued copy awaits it.
  void dismiss(Block& block) noexcept {
    block.awaited != 0 ? set_intent(block, Intent::dismissed) : evict(block);
  }

  /// Brings the lists up to date with a block's state, and frees memory that is of no more use.
  void settle(Block& block) noexcept {
    list_if_dirty(block);
    if (block.leases != 0 || block.moving()) return;
    if (block.dirty() || (block.current() && block.intent != Intent::leaving && block.size != 0)) {
      if (block.intent == Intent::leaving) set_intent(block, Intent::cache);
      return order.update(block);
    }
    order.remove(block);
    if (block.memory != nullptr) pool.give_back(block), ++frees_;
    block.unplace();
    if (block.awaited == 0 || block.intent == Intent::leaving) set_intent(block, Intent::cache);
    unused_.push_back(block);
    note_memory();
  }

  // Contents ------------------------------------------------------------------------------------

  /// Makes a ready block the holder of its bytes.
  void claim(Block& block) {
    const bool again = block.alone && block.changed_bytes == block.range.bytes;
    block.tensor->contents.claim(block);
    if (!again) outdate(*block.tensor, block.range, &block);
    block.alone = true;
    block.make_current();
    list_if_dirty(block);
  }

  /// Call when a range's contents have changed, on either side.
  void outdate(Tensor& tensor, Extent range, const Block* except = nullptr) noexcept {
    tensor.for_each_overlap(side(), range, [&](Block& other) {
      if (&other == except) return;
      other.outdate();
      other.alone = false;
      settle(other);
    });
  }

  /// Whether it needs a load, and all that this would read is at hand.
  bool loadable(Block& block) const {
    if (block.current_soon() || block.moving()) return false;
    Tensor& tensor = *block.tensor;
    bool at_hand = !tensor.is_lost(block.range);
    if (tensor.growth) {  // Most of it may be on its way, in a shorter block.
      tensor.for_each_overlap(side(), block.range, [&](const Block& other) {
        at_hand &= other.state != BlockState::loading;
      });
    }
    if (budget.kind != Budget::Kind::host_under_device) return at_hand;
    if (tensor.filling != 0) {
      tensor.for_each_overlap(side(), block.range,
                              [&](const Block& other) { at_hand &= other.filling == 0; });
    }
    return at_hand && !tensor.contents.any_of(block.range, [](const ExtentMap::Contents& piece) {
      return piece.changed != nullptr && piece.changed->side == Side::device;
    });
  }

  /// Starts to fill a placed, loadable block. Returns whether the tier below was asked for
  /// anything. A failure, now or later, lands in the block, as does that of `write_back`.
  bool load(Block& block, Urgency urgency) noexcept {
    std::uint64_t asked = 0;
    transfer(block, Direction::read, [&] { asked = transfers.load(block, urgency); });
    block.fetched = asked != 0;
    drop_smaller_copies(block);
    if (StepStats* step = asked != 0 ? payer() : nullptr) {
      step->bytes_read += asked;
      step->demand_fetches += urgency == Urgency::demand ? 1U : 0U;
    }
    return asked != 0;
  }

  /// A range that grows or slides would otherwise leave a trail of copies behind it.
  void drop_smaller_copies(Block& block) noexcept {
    block.tensor->for_each_overlap(side(), block.range, [&](Block& other) {
      other.alone = false;
      const bool smaller = &other != &block && other.range.bytes <= block.range.bytes;
      if (smaller && !other.dirty() && !other.needed()) evict(other);
    });
  }

  void write_back(Block& block) noexcept {
    if (!block.dirty() || block.writer || block.transfers != 0 || block.filling != 0) return;
    if (!transfers.can_write()) return;
    if (StepStats* step = payer()) step->bytes_written += block.changed_bytes;
    transfer(block, Direction::write, [&] { transfers.write_back(block); });
  }

  /// Takes in the transfers that have ended. Returns whether there were any.
  bool collect() noexcept {
    return transfers.collect([&](Block& block, bool ended) {
      if (ended) end_transfer(block);
      settle(block);
    });
  }

  // Copies to and from a device, which hold host memory as transfers do and never as leases ------

  void begin_awaiting(Block& block) noexcept {
    ++block.awaited;
    note_wanted_now(block);
    order.note_use(block, false);
    settle(block);
  }
  void end_awaiting(Block& block) noexcept {
    if (--block.awaited != 0) return;
    if (block.intent == Intent::dismissed) return evict(block);
    note_wanted_now(block);
    settle(block);
  }

  void begin_copy(Block& block, bool fills) noexcept { count_copies(block, fills, 1); }
  void end_copy(Block& block, bool fills) noexcept {
    count_copies(block, fills, -1);
    if (block.intent == Intent::leaving) write_back(block);
    settle(block);
  }

 private:
  /// Leases keep their memory, and room for a chunk on its way to the device beside them.
  void set_limit(std::size_t bytes) {
    const std::size_t chunk = budget.set_aside_bytes - budget.staging_bytes();
    const std::size_t held =
        std::max(pool.used_bytes(), std::min(limit_bytes_, budget.leased_bytes + chunk));
    shrinking_ = true;
    pool.set_limit(std::max(bytes, held));
    limit_bytes_ = std::max(bytes, held);
    shrinking_ = held > bytes;
  }

  template <class Start>
  void transfer(Block& block, Direction way, Start start) noexcept {
    block.begin_transfer(way);
    on_failure(start, [&](const Error& error) { block.error = error; });
    if (block.transfers == 0) end_transfer(block);
  }

  void end_transfer(Block& block) noexcept {
    block.end_transfer();
    if (!block.failed(Direction::write)) return;
    ++write_failures_;
    write_error_ = block.error;
  }

  void list_if_dirty(Block& block) noexcept {
    if (std::exchange(block.listed_dirty, block.dirty()) == block.dirty()) return;
    dirty_bytes_ = block.dirty() ? dirty_bytes_ + block.size : dirty_bytes_ - block.size;
    block.dirty() ? dirty_.push_back(block) : dirty_.remove(block);
  }

  void count_copies(Block& block, bool fills, int change) noexcept {
    copies_ += change;
    block.copies += change;
    block.filling += fills ? change : 0;
    block.tensor->filling += fills ? change : 0;
  }

  void note_memory() noexcept {
    stats.note_memory(budget.staging_bytes() + honoured_bytes_ + pool.used_bytes());
  }

  IntrusiveList<Block> dirty_;
  IntrusiveList<Block> unused_;         ///< Never dirty, so the two lists can share a hook.
  std::array<std::size_t, 5> bytes_{};  ///< For each Intent but the first.
  std::size_t dirty_bytes_ = 0;
  std::size_t honoured_bytes_ = 0;
  std::size_t limit_bytes_ = 0;
  bool shrinking_ = false;
  int copies_ = 0;
  std::uint64_t frees_ = 0;
  std::uint64_t write_failures_ = 0;
  std::optional<Error> write_error_;
};

}  // namespace spillway::detail
