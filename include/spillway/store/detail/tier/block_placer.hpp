#pragma once

#include <spillway/store/detail/tier/slabs.hpp>
#include <spillway/store/detail/tier/tier_blocks.hpp>

namespace spillway::detail {

/// A call's place in the line for memory, which it leaves when this is destroyed.
struct Turn : ListHook<Turn> {
  explicit Turn(std::uint64_t write_failures) : failures(write_failures) {}

  std::uint64_t failures;  ///< The tier's count of failed writes when the call began.
  std::uint64_t ticket = 0;
};

/// Finds memory for blocks, by choosing what to evict. A call that must wait for a transfer starts
/// it and returns false, and is made again later. Freed memory goes to the longest waiter.
template <class Pool, class Transfers>
class BlockPlacer {
 public:
  explicit BlockPlacer(TierBlocks<Pool, Transfers>& blocks) : blocks_(blocks) {}

  /// Whether the line has moved since the last call, so that its new head should be woken.
  bool line_moved() {
    const std::uint64_t head = line_.empty() ? 0 : line_.front().ticket;
    return std::exchange(head_ticket_, head) != head && head != 0;
  }

  bool place_on_demand(Block& block, Turn& turn, const char* operation) {
    if (block.size != 0) {
      if (!is_next(turn) || !find_memory(block, turn, operation)) return false;
      turn.unlink();
    }
    blocks_.note_placed(block);
    return true;
  }

  /// Evicts nothing that is needed, and takes nothing that a call is waiting for.
  bool place_ahead(Block& block) {
    if (block.size != 0 && !find_spare_memory(block)) return false;
    blocks_.note_placed(block);
    return true;
  }

  /// Frees memory for a reservation.
  bool vacate(std::size_t bytes, Turn& turn) {
    const auto missing = [&] { return bytes - std::min(bytes, pool_.free_bytes()); };
    if (!is_next(turn) || pool_.busy()) return false;
    if (!make_room(missing, 0, turn, [&] { refuse("reserve", 0, 0, "", bytes); })) return false;
    blocks_.set_honoured_bytes(blocks_.honoured_bytes() + bytes);
    return true;
  }

  /// Evicts what is beyond the budget, but for leases. Returns whether that is done. Without a
  /// `turn` it throws nothing for blocks that cannot be written.
  bool shed(const Turn* turn) {
    while (blocks_.excess_bytes() > leaving_bytes()) {
      Block* victim = order_.next(
          {.dirty = turn != nullptr ? may_write(*turn) : blocks_.transfers.can_write()});
      if (turn == nullptr && victim != nullptr && victim->dirty() &&
          victim->failed(Direction::write)) {
        victim = order_.next({.dirty = false});
      }
      if (victim == nullptr) break;
      evict(*victim, 0, {.dirty = victim->dirty()});
    }
    blocks_.follow_budget();
    if (turn == nullptr || blocks_.excess_bytes() == 0) return !pool_.busy();
    if (blocks_.anything_moving()) return false;
    if (order_.next({}) != nullptr) refuse_unwritten(blocks_.excess_bytes());
    return true;
  }

  /// For a block that is leased, or would be if `size` more bytes fitted.
  [[noreturn]] void refuse(const Block& block, const char* operation) const {
    const std::size_t more = block.leases == 0 ? block.size : 0;
    refuse(concat(operation, " '", label_of(block), '\''), 0, more,
           ", as would holding fewer leases, or leasing rows", block.size);
  }
  /// `reserved` and `size` are what the budget does not count yet.
  [[noreturn]] void refuse(std::string_view what, std::size_t reserved, std::size_t size,
                           std::string_view cure, std::size_t shown_bytes = 0) const {
    const Budget& budget = blocks_.budget;
    std::size_t least = budget.total_bytes;
    for (std::size_t tried = 0; tried != least;) {  // A footprint may grow with the budget.
      tried = least;
      std::size_t needed = saturating_sum(budget.reservation_bytes, reserved);
      needed = saturating_sum(needed, pool_.footprint(size, std::max(tried, budget.first_bytes)));
      blocks_.catalog.for_each_block(blocks_.side(), [&](const Block& held) {
        if (held.leases != 0)
          needed = saturating_sum(needed,
                                  pool_.footprint(held.size, std::max(tried, budget.first_bytes)));
      });
      least = std::max({tried, Budget::least_for(needed, budget.kind),
                        saturating_sum(needed, budget.set_aside_bytes)});
    }
    budget.refuse(what, std::max(reserved, shown_bytes), least, cure);
  }

 private:
  /// A write costs about the same up to this size, so one takes the next small blocks along.
  static constexpr std::size_t small_write_bytes = 16_KiB;
  static constexpr std::size_t write_batch_bytes = 256_KiB;

  bool is_next(Turn& turn) {
    if (!turn.linked()) {
      turn.ticket = ++last_ticket_;
      line_.push_back(turn);
    }
    return &line_.front() == &turn;
  }

  bool may_write(const Turn& turn) const {
    return blocks_.transfers.can_write() && blocks_.write_failures() == turn.failures;
  }
  std::size_t leaving_bytes() const { return blocks_.bytes_with(Intent::leaving); }

  bool find_memory(Block& block, Turn& turn, const char* operation) {
    if (take_or_replace(block, !pool_.may_grow(block))) return true;
    if (pool_.busy()) return false;
    const auto missing = [&] { return pool_.missing_for(block); };
    if (!make_room(missing, block.size, turn, [&] { refuse(block, operation); })) return false;
    while (!take_from_scraps(block)) {
      if (!pool_.renewal_stalls()) return pool_.renew(block);
      // A chunk is small, so losing a few that are needed makes room for it.
      const bool any = block.awaited != 0 && !blocks_.anything_moving();
      Block* victim =
          order_.next({.dirty = may_write(turn) && leaving_bytes() == 0, .needed = any});
      if (victim != nullptr) evict(*victim, block.size, {.dirty = may_write(turn)});
      if (blocks_.anything_moving()) return false;
      if (victim == nullptr) return pool_.renew(block);
    }
    return true;
  }

  bool find_spare_memory(Block& block) {
    if (!line_.empty() || !blocks_.budget.fits(block.size)) return false;
    if (take_or_replace(block, false)) return true;
    if (pool_.busy() || !pool_.may_grow(block)) return false;
    while (const std::size_t missing = pool_.missing_for(block)) {
      Block* victim = order_.next({.dirty = blocks_.transfers.can_write(), .needed = false});
      // A write that has failed is tried again only by an access, which can report it.
      if (victim != nullptr && victim->failed(Direction::write) && victim->dirty()) {
        victim = order_.next({.dirty = false, .needed = false});
      }
      if (victim == nullptr || leaving_bytes() >= missing) return false;
      evict(*victim, block.size, {.dirty = victim->dirty(), .needed = false});
    }
    if (take_from_scraps(block)) return true;
    // While the prefetcher is ahead, it is cheaper to wait for the next release than to remap.
    return !pool_.renewal_stalls() && blocks_.bytes_with(Intent::early) < block.size &&
           pool_.renew(block);
  }

  /// Takes free memory, or that of a block of about the same size among the next to be evicted.
  /// Blocks of mixed sizes then keep their places, and the pool neither fragments nor wastes room.
  /// One that is passed over for too long goes anyway, so that the mix can change.
  bool take_or_replace(Block& block, bool even_needed) {
    if (pool_.take(block)) return true;
    if (pool_.missing_for(block) == 0 && !pool_.renewal_stalls() &&
        pool_.free_bytes() > blocks_.budget.total_bytes / 64 + 2 * block.size) {
      return false;  // Much is free, in scraps, and a renewal wins it back.
    }
    const auto suits = [&](const Block& other) { return pool_.fit(other, block) == Fit::tight; };
    const float most_ratio = pool_.renewal_stalls() ? 3 : 1.25F;
    if (!order_.nominate(block.size, most_ratio, blocks_.transfers.can_write(), suits) &&
        !even_needed)
      return false;
    const Block* dirty = nullptr;  // A colder one must have its turn too.
    if (blocks_.transfers.can_write() && !even_needed) {
      order_.visit_from_front(true, [&](const Block& first) { return dirty = &first, false; });
    }
    std::size_t left = even_needed ? unlimited : pool_.replacement_candidates(order_.blocks());
    Block* best = nullptr;
    Block* stale = nullptr;
    order_.visit_from_front(false, [&](Block& other) {
      if (left-- == 0 || (other.needed() && !even_needed)) return false;
      if (dirty != nullptr && EvictionOrder::before(*dirty, other)) return false;
      const Fit fit = pool_.fit(other, block);
      if (fit == Fit::tight || (fit == Fit::loose && best == nullptr)) best = &other;
      if (fit != Fit::tight && !other.needed() && ++other.rank.passed_over > pool_.patience()) {
        stale = &other;
      }
      return fit != Fit::tight;
    });
    if (stale != nullptr && stale != best) blocks_.evict(*stale);
    if (best == nullptr) return false;
    blocks_.evict(*best);
    return pool_.take(block);
  }

  /// With room enough but in scraps, dropping a little more of the cache often joins them.
  bool take_from_scraps(Block& block) {
    const std::size_t plenty =
        pool_.renewal_stalls() ? unlimited
                               : block.size + std::min(block.size, blocks_.budget.total_bytes / 16);
    while (!pool_.take(block)) {
      Block* victim = order_.next({.dirty = false, .needed = false});
      if (victim == nullptr || pool_.free_bytes() >= plenty || pool_.busy()) return false;
      blocks_.evict(*victim);
    }
    return true;
  }

  /// Evicts until nothing is `missing()`. `stranded` throws, if only leases are left in the way.
  template <class Missing, class Stranded>
  bool make_room(Missing missing, std::size_t wanted_size, const Turn& turn, Stranded stranded) {
    while (const std::size_t bytes = missing()) {
      if (leaving_bytes() >= bytes) return false;
      if (Block* victim = order_.next({.dirty = may_write(turn)})) {
        if (victim->needed() && blocks_.has_device_copies()) return false;  // Those free some too.
        evict(*victim, wanted_size, {.dirty = may_write(turn)});
        continue;
      }
      if (blocks_.anything_moving()) return false;
      if (order_.next({}) == nullptr) stranded();
      refuse_unwritten(bytes);
    }
    return true;
  }

  /// Where only a whole slab would be of use, those of the victim's `mates` in it go too.
  void evict(Block& victim, std::size_t wanted_size, EvictionOrder::Choice mates) {
    pool_.for_each_slab_mate(victim, [&](Block& mate) {
      const bool may_go = (mates.dirty || !mate.dirty()) && (mates.needed || !mate.needed());
      if (victim.size != wanted_size && mate.idle() && may_go) blocks_.evict(mate);
    });
    const bool small_write = victim.dirty() && victim.size <= small_write_bytes;
    blocks_.evict(victim);
    if (!small_write || victim.transfers == 0) return;
    std::size_t room = std::min(write_batch_bytes, blocks_.budget.total_bytes / 8);
    order_.visit_from_front(true, [&](Block& next) {
      if (next.needed() || next.error || next.size > std::min(room, small_write_bytes))
        return false;
      room -= next.size;
      blocks_.write_back(next);
      return true;
    });
  }

  /// With no swap folder, it names a budget for all that may change, so that following the advice
  /// once is enough.
  [[noreturn]] void refuse_unwritten(std::size_t bytes) const {
    if (blocks_.transfers.can_write()) throw Error(blocks_.write_error());
    std::size_t created = 0, attached = 0;
    bool attached_change = false;
    blocks_.catalog.for_each_tensor([&](const Tensor& tensor) {
      // Its tiles are padded each.
      const std::size_t size = tensor.bytes + tensor.bytes / 8 + 2 * page_bytes();
      std::size_t& total = tensor.attached ? attached : created;
      total = saturating_sum(total, size);
      attached_change = attached_change || (tensor.attached && tensor.write_count != 0);
    });
    const Budget& budget = blocks_.budget;
    std::size_t needed = saturating_sum(created, attached_change ? attached : 0);
    needed = std::max(needed, pool_.used_bytes() + bytes);
    needed = saturating_sum(needed, budget.reservation_bytes + budget.leased_bytes);
    fail(Errc::invalid_argument, "changed tensors must be written out to free ",
         format_bytes(bytes),
         ", but there is no swap folder; set swap_dirs, or a budget of at least ",
         Budget::least_for(needed, budget.kind), " bytes, which holds all that may change");
  }

  TierBlocks<Pool, Transfers>& blocks_;
  Pool& pool_ = blocks_.pool;
  EvictionOrder& order_ = blocks_.order;
  IntrusiveList<Turn> line_;
  std::uint64_t last_ticket_ = 0;
  std::uint64_t head_ticket_ = 0;
};

}  // namespace spillway::detail
