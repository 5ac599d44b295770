#pragma once

#include <spillway/store/detail/budget.hpp>
#include <spillway/store/detail/catalog.hpp>
#include <spillway/store/detail/eviction.hpp>
#include <spillway/store/detail/meter.hpp>

namespace spillway::detail {

/// Which entries of a tier have memory. Nothing here blocks: a call that must wait for a transfer
/// starts it and says so, and is made again later. The store's lock covers every call.
template <class Pool, class Mover>
class Residency {
 public:
  Residency(Budget budget, Catalog& catalog, Pool& pool, Mover& mover, Meter& meter)
      : budget_(budget), pool_(pool), catalog_(catalog), mover_(mover), meter_(meter) {
    set_honoured(0);
  }
  Residency(const Residency&) = delete;
  Residency& operator=(const Residency&) = delete;
  /// All transfers must have ended.
  ~Residency() {
    catalog_.for_each_entry([&](Entry& entry) {
      if (entry.block != nullptr) pool_.give_back(entry.block, entry.footprint);
    });
  }

  const Budget& budget() const { return budget_; }
  std::size_t dirty_bytes() const { return dirty_bytes_; }
  bool can_write() const { return mover_.can_write(); }

  void collect() {
    mover_.collect([&](Entry& entry) {
      if (entry.direction == Direction::write) end_write(entry);
      settle(entry);
    });
  }

  // Leases ------------------------------------------------------------------------------------

  /// Throws `busy` if a lease stands in the way of `mode`.
  void check_free(Entry& entry, Mode mode, const char* operation) const {
    if (const Entry* other = rival(entry, mode)) {
      fail(Errc::busy, operation, " '", label_of(entry), "': '", label_of(*other),
           "' is leased for ", other->writer ? "writing" : "reading", "; release that lease first");
    }
  }

  /// Claims the entry, and its share of the budget. `prepare` then finds it memory and data.
  void pin(Entry& entry, Mode mode, const char* operation) {
    check_free(entry, mode, operation);
    if (!entry.leased()) {
      if (!budget_.fits(entry.footprint)) {
        budget_.refuse(concat(operation, " '", label_of(entry), '\''), entry.footprint,
                       ", as would holding fewer leases, or leasing rows");
      }
      entry.tensor->set_active(entry, true);
      budget_.leased_bytes += entry.footprint;
      entry.error.reset();
      set_early(entry, false);
      set_leaving(entry, false);
    }
    const int writers = mode == Mode::read ? 0 : 1;
    entry.writer = writers != 0;
    entry.readers += 1 - writers;
    entry.tensor->writers += writers;
    ++entry.tensor->leases;
  }

  void unpin(Entry& entry) {
    entry.tensor->writers -= entry.writer ? 1 : 0;
    --entry.tensor->leases;
    if (!std::exchange(entry.writer, false) && --entry.readers != 0) return;
    budget_.leased_bytes -= entry.footprint;
    settle(entry);
  }

  static bool ready(const Entry& entry, Mode mode) {
    if (mode == Mode::read) return entry.valid && !entry.loading() && entry.filling == 0;
    return entry.placed && !entry.moving() && (entry.valid || mode == Mode::overwrite);
  }

  std::uint64_t write_failures() const { return write_failures_; }

  /// Works toward `ready`. `failures` is `write_failures()` from when the access began.
  void prepare(Entry& entry, Mode mode, std::uint64_t failures) {
    if (!entry.placed && !place_on_demand(entry, failures)) return;
    if (mode == Mode::overwrite || !loadable(entry)) return;
    if (entry.error && entry.direction == Direction::read) throw *entry.error;
    if (load(entry, Urgency::demand)) ++meter_.totals.demand_fetches;
  }

  /// Makes a ready entry the holder of its bytes, if `mode` writes.
  void grant(Entry& entry, Mode mode, bool by_frequency) {
    order_.note_use(entry, by_frequency);
    if (mode == Mode::read) return;
    entry.tensor->contents.claim(entry);
    entry.valid = true;
    outdate_overlaps(entry);
    count_dirty(entry);
  }

  // Reservations ------------------------------------------------------------------------------

  void add_reservation(std::size_t bytes) {
    if (!budget_.fits(bytes)) budget_.refuse("reserve", bytes, "");
    budget_.reservation_bytes += bytes;
  }
  /// Frees the memory that a reservation has claimed. Returns false while that takes writes.
  bool honour_reservation(std::size_t bytes, std::uint64_t failures) {
    if (!make_room(bytes, failures)) return false;
    set_honoured(honoured_bytes_ + bytes);
    return true;
  }
  void remove_reservation(std::size_t bytes, bool honoured) {
    budget_.reservation_bytes -= bytes;
    if (honoured) set_honoured(honoured_bytes_ - bytes);
  }

  // Plans and hints ---------------------------------------------------------------------------

  /// Starts to load `entry` without evicting what is wanted. Returns false if there is no room yet.
  bool prefetch(Entry& entry) {
    if (!load_ahead(entry)) return false;
    set_wanted(entry, true);
    return true;
  }
  /// The same, for an entry that something else keeps.
  bool load_ahead(Entry& entry) {
    if (entry.leased() || !loadable(entry) || rival(entry, Mode::read) != nullptr) return true;
    if (!entry.placed && !place_ahead(entry)) return false;
    if (load(entry, Urgency::background)) ++meter_.totals.prefetches;
    set_early(entry, true);
    return true;
  }

  void set_wanted(Entry& entry, bool wanted) {
    entry.wanted = wanted && (entry.placed || entry.leased() || entry.awaited != 0);
    if (wanted) set_leaving(entry, false), entry.dismissed = false;
    if (!wanted) set_early(entry, false);
    settle(entry);
  }

  bool can_join_free() const { return joinable && !pool_.remap_is_dear(); }
  void join_free() {
    if constexpr (joinable) pool_.join_free();
  }

  void write_back(Entry& entry) {
    if (!entry.dirty() || entry.writer || entry.jobs_running != 0 || !can_write()) return;
    if (entry.filling != 0) return;
    mover_.write_back(entry);
    entry.direction = Direction::write;
    if (entry.jobs_running == 0) end_write(entry);
  }

  /// Takes the entry's memory: now, or when it has been written. Leased entries keep theirs.
  void evict(Entry& entry) {
    entry.wanted = false;
    entry.dismissed = entry.awaited != 0;
    if (!entry.dismissed) expel(entry);
  }

  /// Forgets the contents of an entry that `check_free` has passed.
  void discard(Entry& entry) {
    entry.tensor->contents.assign(entry.range, {});
    outdate_overlaps(entry);
    entry.valid = false;
    settle(entry);
  }

  // Copies to and from a device, which hold host memory as transfers do and never as leases ------

  void begin_awaiting(Entry& entry) {
    ++entry.awaited;
    entry.dismissed = false;
    set_leaving(entry, false);
    order_.note_use(entry, false);
  }
  void end_awaiting(Entry& entry) {
    if (--entry.awaited != 0) return;
    set_early(entry, false);
    if (entry.dismissed) evict(entry);
    settle(entry);
  }

  /// Finds memory for an awaited entry as a prefetch would. Returns false if there is none yet.
  bool place_awaited(Entry& entry) { return entry.placed || place_ahead(entry); }

  void begin_copy(Entry& entry, bool fills) { count_copies(entry, fills, 1); }
  void end_copy(Entry& entry, bool fills) {
    count_copies(entry, fills, -1);
    if (entry.leaving) write_back(entry);
    settle(entry);
  }

 private:
  static constexpr bool joinable = requires(Pool& pool) { pool.join_free(); };

  void count_copies(Entry& entry, bool fills, int change) {
    copies_ += change;
    entry.copies += change;
    entry.filling += fills ? change : 0;
    entry.tensor->filling += fills ? change : 0;
  }
  bool anything_moving() const { return mover_.jobs_running() != 0 || copies_ != 0; }

  /// A load copies from overlapping entries, so it waits until the device has filled them.
  static bool loadable(Entry& entry) {
    if (entry.valid || entry.moving()) return false;
    bool filled = true;
    if (entry.tensor->filling == 0) return filled;
    entry.tensor->for_each_overlap(entry, [&](Entry& other) { filled &= other.filling == 0; });
    return filled;
  }

  void expel(Entry& entry) {
    entry.wanted = false;
    set_early(entry, false);
    if (!entry.placed || entry.leased()) return;
    set_leaving(entry, true);
    write_back(entry);
    settle(entry);
  }

  static const Entry* rival(Entry& entry, Mode mode) {
    const Entry* found = rival_in_tier(entry, mode);
    return found != nullptr || entry.twin == nullptr ? found : rival_in_tier(*entry.twin, mode);
  }
  static const Entry* rival_in_tier(Entry& entry, Mode mode) {
    Tensor& tensor = *entry.tensor;
    if ((mode == Mode::read ? tensor.writers : tensor.leases) == 0) return nullptr;
    const Entry* found = nullptr;
    const auto look = [&](const Entry& other) {
      if (mode == Mode::read ? other.writer : other.leased()) found = &other;
    };
    look(entry);
    tensor.for_each_overlap(entry, look);
    return found;
  }

  void note_memory() {
    meter_.note_memory(budget_.staging_bytes() + honoured_bytes_ + pool_.used_bytes());
  }
  void set_honoured(std::size_t bytes) {
    pool_.set_limit(budget_.usable_bytes() - bytes);
    honoured_bytes_ = bytes;
    note_memory();
  }

  static void set_flag(bool& flag, bool value, std::size_t& total, const Entry& entry) {
    if (std::exchange(flag, value) == value) return;
    total = value ? total + entry.footprint : total - entry.footprint;
  }
  void set_early(Entry& entry, bool value) { set_flag(entry.early, value, early_bytes_, entry); }
  void set_leaving(Entry& entry, bool value) {
    set_flag(entry.leaving, value, leaving_bytes_, entry);
  }
  void count_dirty(Entry& entry) {
    set_flag(entry.counted_dirty, entry.dirty(), dirty_bytes_, entry);
  }

  void outdate_overlaps(Entry& entry) {
    entry.tensor->for_each_overlap(entry, [&](Entry& other) {
      other.valid = false;
      settle(other);
    });
  }

  void end_write(Entry& entry) {
    if (!entry.error) return;
    ++write_failures_;
    write_error_ = entry.error;
  }

  /// Brings the books up to date with an entry's state, and frees a block that is of no more use.
  void settle(Entry& entry) {
    count_dirty(entry);
    if (entry.leased() || entry.moving()) return;
    if (entry.dirty() || (entry.valid && !entry.leaving)) {
      set_leaving(entry, false);
      return order_.update(entry);
    }
    EvictionOrder::remove(entry);
    if (entry.block != nullptr) pool_.give_back(entry.block, entry.footprint);
    entry.block = entry.data = nullptr;
    entry.placed = entry.valid = false;
    entry.wanted = entry.wanted && entry.awaited != 0;
    set_early(entry, false);
    set_leaving(entry, false);
    entry.tensor->set_active(entry, false);
    note_memory();
  }

  /// Returns whether the tier below was asked for anything.
  bool load(Entry& entry, Urgency urgency) {
    const std::uint64_t asked = mover_.load(entry, urgency);
    // A range that grows or slides would otherwise leave a trail of copies behind it.
    entry.tensor->for_each_overlap(entry, [&](Entry& other) {
      if (!other.dirty() && !other.needed() && other.range.bytes <= entry.range.bytes) evict(other);
    });
    const double scale =
        order_.age(static_cast<double>(asked) / static_cast<double>(budget_.total_bytes));
    if (scale != 1) {
      catalog_.for_each_entry([&](Entry& other) {
        other.score *= scale;
        if (other.queue != nullptr) order_.requeue(other);
      });
    }
    return asked != 0;
  }

  /// Evicts until `bytes` are free. Returns false while that waits for transfers.
  bool make_room(std::size_t bytes, std::uint64_t failures) {
    while (pool_.free_bytes() < bytes) {
      if (leaving_bytes_ >= bytes - pool_.free_bytes()) return false;
      const bool failing = write_failures_ != failures;
      if (Entry* victim = order_.next({.dirty = can_write() && !failing})) {
        if (victim->needed() && copies_ != 0) return false;  // Those will free memory for less.
        expel(*victim);
      } else if (anything_moving()) {
        return false;
      } else if (failing) {
        throw *write_error_;
      } else {
        refuse_without_swap(bytes);
      }
    }
    return true;
  }

  [[noreturn]] void refuse_without_swap(std::size_t bytes) const {
    const std::size_t least =
        Budget::least_for(honoured_bytes_ + pool_.used_bytes() + bytes, budget_.kind);
    fail(Errc::invalid_argument, "changed tensors must be written out to free ",
         format_bytes(bytes),
         ", but there is no swap folder; set swap_dirs, or a budget of at least ", least, " bytes");
  }

  /// With room enough but in scraps, dropping a little more of the cache often joins them.
  std::byte* take_block(std::size_t bytes) {
    const std::size_t plenty =
        pool_.remap_is_dear() ? unlimited : bytes + std::min(bytes, budget_.total_bytes / 16);
    for (;;) {
      if (std::byte* block = pool_.take(bytes)) return block;
      Entry* victim = order_.next({.dirty = false, .wanted = false});
      if (victim == nullptr || pool_.free_bytes() >= plenty) return nullptr;
      evict(*victim);
    }
  }

  bool place_on_demand(Entry& entry, std::uint64_t failures) {
    if (entry.footprint == 0) return place(entry, nullptr);
    if (!make_room(entry.footprint, failures)) return false;
    std::byte* block = take_block(entry.footprint);
    if (block == nullptr && pool_.remap_is_dear()) {
      const bool writes = can_write() && write_failures_ == failures && leaving_bytes_ == 0;
      // A chunk is small, so losing a few that are needed makes room for it.
      const bool any = entry.awaited != 0 && !anything_moving();
      Entry* victim = order_.next({.dirty = writes, .wanted = any});
      if (victim != nullptr) expel(*victim);
      if (victim != nullptr || anything_moving()) return false;
    }
    return place(entry, block != nullptr ? block : pool_.remap(entry.footprint));
  }

  bool place_ahead(Entry& entry) {
    const std::size_t bytes = entry.footprint;
    if (bytes == 0) return place(entry, nullptr);
    if (!budget_.fits(bytes)) return false;
    while (pool_.free_bytes() < bytes) {
      Entry* victim = order_.next({.dirty = can_write(), .wanted = false});
      // A write that has failed is tried again only by an access, which can report it.
      if (victim != nullptr && victim->dirty() && victim->error) {
        victim = order_.next({.dirty = false, .wanted = false});
      }
      if (victim == nullptr || leaving_bytes_ >= bytes - pool_.free_bytes()) return false;
      evict(*victim);
    }
    if (std::byte* block = take_block(bytes)) return place(entry, block);
    // While the prefetcher is ahead, it is cheaper to wait for the next release than to remap.
    return !pool_.remap_is_dear() && early_bytes_ < bytes && place(entry, pool_.remap(bytes));
  }

  bool place(Entry& entry, std::byte* block) {
    entry.block = entry.data = block;
    entry.placed = true;
    entry.tensor->set_active(entry, true);
    order_.note_use(entry, false);
    order_.requeue(entry);  // Gives it its node, so that no later lease allocates.
    note_memory();
    return true;
  }

  Budget budget_;
  Pool& pool_;
  EvictionOrder order_;
  Catalog& catalog_;
  Mover& mover_;
  Meter& meter_;
  std::size_t honoured_bytes_ = 0;  ///< Reservations whose memory has been freed.
  std::size_t early_bytes_ = 0;     ///< These three are footprints, of entries in that state.
  std::size_t leaving_bytes_ = 0;
  std::size_t dirty_bytes_ = 0;
  int copies_ = 0;
  std::uint64_t write_failures_ = 0;
  std::optional<Error> write_error_;
};

}  // namespace spillway::detail
