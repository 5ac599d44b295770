#pragma once

#include <spillway/store/detail/tier/block_placer.hpp>

namespace spillway::detail {

/// What leases, reservations and prefetches do to one tier. Nothing here blocks: a call that must
/// wait for a transfer starts it and says so, and is made again later.
template <class Pool, class Transfers>
class Residency : public TierBlocks<Pool, Transfers> {
  using Blocks = TierBlocks<Pool, Transfers>;

 public:
  using Blocks::Blocks;
  using Blocks::budget;

  BlockPlacer<Pool, Transfers> placement{*this};

  // Leases ------------------------------------------------------------------------------------

  /// Claims a range that `check_free` has passed, and its share of the budget. `prepare` then finds
  /// it memory and data.
  Block& lease(const Range& range, Mode mode) {
    Block& block = this->find_or_add(*range.tensor, range.bytes());
    if (block.leases == 0) {
      if (!budget.fits(block.size)) placement.refuse(block, name_of(mode));
      budget.leased_bytes += block.size;
      this->note_wanted_now(block);
    }
    if (!block.leased() && block.transfers == 0) block.error.reset();
    ++block.leases;
    ++block.tensor->leases;
    block.writer = mode != Mode::read && block.size != 0;
    block.tensor->writers += block.writer ? 1 : 0;
    return block;
  }

  void release(Block& block) noexcept {
    block.tensor->writers -= std::exchange(block.writer, false) ? 1 : 0;
    --block.tensor->leases;
    end_hold(block);
  }

  /// Only a leased block can be made resident.
  void set_resident(Block& block, bool resident) noexcept {
    if (std::exchange(block.resident, resident) == resident) return;
    resident_bytes_ = resident ? resident_bytes_ + block.size : resident_bytes_ - block.size;
    resident ? void(++block.leases) : end_hold(block);
  }
  void end_residence(Tensor& tensor) noexcept {
    tensor.for_each_block([&](Block& block) {
      if (block.side == this->side()) set_resident(block, false);
    });
  }
  std::size_t resident_bytes() const { return resident_bytes_; }

  /// Whether a read would find all of a range in this tier's memory.
  bool has_at_hand(const Range& range) {
    Tensor& tensor = *range.tensor;
    const Block* const own = this->find(tensor, range.bytes());
    if (own != nullptr && own->current_soon()) return ready(*own, Mode::read);
    bool all = true;
    tensor.for_each_source(
        this->side(), range.bytes(), nullptr, [&](Extent, const Block* from, const auto& found) {
          all &= from != nullptr ? from->filling == 0 : found.zeros() && this->side() == Side::host;
        });
    return all;
  }

  static bool ready(const Block& block, Mode mode) {
    if (mode == Mode::read) return block.current() && block.filling == 0;
    return block.placed() && !block.moving() && (block.current() || mode == Mode::overwrite);
  }

  /// Works toward `ready`.
  void prepare(Block& block, Mode mode, Turn& turn) {
    if (block.tensor->growth) {  // It is made of these, so they must come, and stay.
      block.tensor->for_each_overlap(this->side(), block.range, [&](Block& other) {
        this->order.note_use(other, false);
        if (other.loading()) this->transfers.hasten(other);
      });
    }
    if (block.placed()) {
      turn.unlink();  // Another call may have found it memory.
    } else if (!placement.place_on_demand(block, turn, name_of(mode))) {
      return;
    }
    if (mode == Mode::overwrite || !this->loadable(block)) return;
    if (!block.failed(Direction::read) && this->load(block, Urgency::demand)) {
      ++this->stats.totals.demand_fetches;
    }
    if (block.failed(Direction::read) && block.transfers == 0) throw Error(*block.error);
  }

  // Reservations ------------------------------------------------------------------------------

  /// `placement.vacate` then frees the memory.
  void add_reservation(std::size_t bytes) {
    if (!budget.fits(bytes)) placement.refuse("reserve", bytes, 0, "");
    budget.reservation_bytes += bytes;
  }
  void remove_reservation(std::size_t bytes, bool honoured) {
    budget.reservation_bytes -= bytes;
    if (honoured) this->set_honoured_bytes(this->honoured_bytes() - bytes);
  }

  // Plans and hints ---------------------------------------------------------------------------

  /// Starts to load a range without evicting what is needed. Returns false if there is no room yet.
  bool prefetch(Block& block, KeptBlocks& list) {
    const bool was_placed = block.placed();
    if (!load_ahead(block)) return false;
    const bool early = block.leases == 0 && (block.intent == Intent::early || !was_placed);
    keep(block, list, early ? Intent::early : Intent::kept);
    return true;
  }
  /// The same, for a block that something else keeps.
  bool load_ahead(Block& block) {
    if (block.leases != 0 || !this->loadable(block)) return true;
    if (block.tensor->rival(block.range, Mode::read) != nullptr) return true;
    if (!this->transfers.takes_more_ahead()) return false;
    if (!block.placed() && !placement.place_ahead(block)) return false;
    if (this->load(block, Urgency::background)) ++this->stats.totals.prefetches;
    this->settle(block);
    return true;
  }

  void keep(Block& block, KeptBlocks& list, Intent intent = Intent::kept) noexcept {
    if (!block.placed() && block.leases == 0 && block.awaited == 0) return;
    this->set_intent(block, intent, &list);
    this->settle(block);
  }
  /// Makes it ordinary cache.
  void let_go(Block& block) noexcept {
    this->set_intent(block, Intent::cache);
    this->settle(block);
  }
  void let_go(KeptBlocks& list) noexcept {
    while (!list.blocks.empty()) let_go(list.blocks.front());
  }

 private:
  void end_hold(Block& block) noexcept {
    if (--block.leases != 0) return;
    budget.leased_bytes -= block.size;
    this->settle(block);
  }

  std::size_t resident_bytes_ = 0;
};

}  // namespace spillway::detail
