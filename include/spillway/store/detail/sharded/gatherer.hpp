#pragma once

#include <optional>
#include <span>
#include <vector>

#include <spillway/core/timer.hpp>
#include <spillway/store/detail/sharded/gather_runner.hpp>
#include <spillway/store/detail/sharded/gathered_copies.hpp>
#include <spillway/store/detail/sharded/shard_table.hpp>

namespace spillway::detail {

/// Runs a sharded store's gathers into one kind of memory.
///
/// A rank changes its rows, and drops copies for room, without telling the others. So each
/// collective call opens with a vote, in which every rank says what it still has and what it could
/// receive. All then draw the same conclusion: no copy is used if any rank has changed its rows,
/// and a rank that cannot take part makes the call fail on all of them, in step. The vote's label
/// names the access, so ranks that differ in their calls find out at the first one.
template <Communicator Comm, class Store>
class Gatherer {
  using Table = ShardTable<Store>;

 public:
  Gatherer(Store& store, bool on_device, const Comm& comm, Table& table)
      : memory_(store, on_device), comm_(comm), table_(table) {}

  const GatherMemory<Store>& memory() const { return memory_; }
  GatheredCopies<Store>& copies() { return copies_; }
  GatherRunner& runner() { return runner_; }

  /// Gathers those of `ranges` that some rank lacks. With `needed`, the first is there on return.
  /// The rest are only started, and are left out if any rank has no room.
  void gather(const std::vector<const Range*>& ranges, bool needed, bool record,
              std::string_view label) {
    finish_gathers();
    copies_.drop_spent(ranges.front());
    Ballot own;
    std::optional<Error> failure;
    ReadLease rows;
    for (std::size_t i = 0; i < ranges.size(); ++i) {
      if (ranges[i] == nullptr) continue;
      const bool demanded = needed && i == 0;
      try {
        const auto* copy = copies_.find(*ranges[i]);
        if (copy != nullptr && copy->fresh) own.fresh |= bit(i);
        ReadLease own_rows = prepare(*ranges[i], demanded, record);
        if (demanded && goes_from_rows(*ranges[i])) {
          rows = std::move(own_rows);
        } else {
          fill(*ranges[i], own_rows);
        }
        own.ready |= bit(i);
      } catch (const Error& error) {
        if (demanded) failure = error;
      }
    }
    const std::vector<Ballot> ballots = vote(own, failure, label);
    Ballot all{~std::uint64_t{0}, ~std::uint64_t{0}};
    for (const Ballot& ballot : ballots) all.fresh &= ballot.fresh, all.ready &= ballot.ready;

    std::vector<const Range*> missing;
    for (std::size_t i = 0; i < ranges.size(); ++i) {
      if (ranges[i] == nullptr) continue;
      const bool usable = ((all.fresh | all.ready) & bit(i)) != 0;
      copies_.set_kept(*ranges[i], usable);
      if ((all.fresh & bit(i)) != 0) continue;
      if (auto* copy = copies_.find(*ranges[i])) copy->fresh = false;
      if (usable) missing.push_back(ranges[i]);
    }
    const bool waits = needed && (all.fresh & 1) == 0;
    if (waits) raise_any_failure(ballots, failure, label);
    start_gathers(missing, waits, std::move(rows), label);
  }

  /// Collective. If any rank has a failure, every rank throws.
  void agree_to_go_on(const std::optional<Error>& failure, std::string_view label) {
    raise_any_failure(vote({}, failure, label), failure, label);
  }

  void finish_gathers() {
    if (!copies_.any_arriving()) return;
    comm_.wait(last_gather_);
    comm_.progress();  // Throws if a gather failed as it started, and so has no ticket.
    copies_.set_all_arrived();
  }

  /// Frees a copy if that could cure `error`. Returns whether it did.
  bool relieve(const Error& error, const Range* spared = nullptr) {
    // The second is what a store with no swap folder throws when it is full.
    if (error.code() != Errc::over_budget && error.code() != Errc::invalid_argument) return false;
    if (copies_.drop_one(spared)) return true;
    if (!copies_.any_arriving()) return false;
    finish_gathers();
    return copies_.drop_one(spared);
  }

 private:
  /// What is needed at once takes this much more along, and the rest follows in a second gather.
  static constexpr std::size_t fused_with_demand_bytes = 1_MiB;

  /// One bit for each range.
  struct Ballot {
    std::uint64_t fresh = 0;
    std::uint64_t ready = 0;  ///< Its memory is free to receive, and this rank's rows are at hand.
    std::int64_t error = 0;
  };
  static std::uint64_t bit(std::size_t index) { return std::uint64_t{1} << index; }

  std::vector<Ballot> vote(Ballot own, const std::optional<Error>& failure,
                           std::string_view label) {
    if (failure) own.error = static_cast<std::int64_t>(failure->code());
    const Timer timer;
    std::vector<Ballot> ballots = gather_values(comm_, own, label);
    runner_.note_latency(timer.seconds());
    return ballots;
  }

  static void raise_any_failure(const std::vector<Ballot>& ballots, const std::optional<Error>& own,
                                std::string_view label) {
    if (own) throw Error(*own);
    for (std::size_t rank = 0; rank < ballots.size(); ++rank) {
      if (ballots[rank].error == 0) continue;
      const auto code = static_cast<Errc>(ballots[rank].error);
      fail(code, label, ": rank ", rank,
           code == Errc::over_budget ? " has no room for it"
           : code == Errc::busy      ? " holds a lease that is in the way"
                                     : " failed",
           "; that rank's error has the details");
    }
  }

  /// Finds memory for a copy, and returns this rank's rows if the copy lacks them.
  ReadLease prepare(const Range& range, bool demanded, bool record) {
    const auto* copy = copies_.find(range);
    if (copy != nullptr && copies_.leased(*copy)) {
      fail(Errc::busy, "read '", range.label(),
           "': another rank has changed or dropped it since it was leased here; release that ",
           "lease first");
    }
    if (copy != nullptr && copy->fresh) return {};
    const auto with_room = [&](auto take) {
      for (;;) {
        try {
          return take();
        } catch (const Error& error) {
          if (!demanded || !relieve(error, &range)) throw;
        }
      }
    };
    if (copy == nullptr) with_room([&] { copies_.add(range); });
    const Range local = local_of(range);
    if (local.bytes().bytes == 0) return {};
    return with_room([&] { return memory_.read_rows(local, record); });
  }

  Range local_of(const Range& range) { return table_.local(*table_.find(range), range); }

  void fill(const Range& range, const ReadLease& rows) {
    if (!rows) return;
    const Extent own = table_.extent_of(*table_.find(range), local_of(range));
    memory_.fill(copies_.find(range)->hold, own.offset - range.bytes().offset, rows);
  }

  void start_gathers(std::span<const Range* const> ranges, bool waits, ReadLease rows,
                     std::string_view label) {
    std::size_t count = 0;
    std::size_t bytes = 0;
    for (; waits && count < ranges.size(); bytes += ranges[count++]->bytes().bytes) {
      if (count != 0 && bytes + ranges[count]->bytes().bytes > fused_with_demand_bytes) break;
    }
    const Timer timer;
    if (waits && goes_from_rows(*ranges.front())) {
      gather_from_rows(*ranges.front(), std::move(rows), label);
    } else if (waits) {
      start_gather(ranges.first(count), label);
      finish_gathers();
    }
    if (waits) runner_.note_gather(bytes, timer.seconds());
    if (count != ranges.size()) start_gather(ranges.subspan(count), label);
  }

  /// Of a range that is needed at once. Others cannot, as their rows may change while they travel.
  static bool goes_from_rows(const Range& range) {
    return !Store::is_discrete && range.bytes().bytes > fused_with_demand_bytes;
  }

  /// Sends this rank's rows from where it keeps them, and only then copies them into place. Bytes
  /// that were just copied are in this core's cache, from which another core takes them slowly.
  /// With no `rows`, they are in place already.
  void gather_from_rows(const Range& range, ReadLease rows, std::string_view label) {
    auto& copy = *copies_.find(range);
    std::vector<std::span<std::byte>> receive;
    for (std::byte* next = copy.hold.block->data;
         const std::size_t bytes : table_.part_bytes(*table_.find(range), range)) {
      receive.emplace_back(std::exchange(next, next + bytes), bytes);
    }
    const auto rank = static_cast<std::size_t>(comm_.rank());
    std::vector<std::span<const std::byte>> send(receive.size(),
                                                 rows ? rows.bytes() : receive[rank]);
    send[rank] = receive[rank] = {};
    copies_.set_arriving(copy);
    try {
      last_gather_ = comm_.all_to_all(
          {.send = send, .receive = receive, .label = label, .owner = copies_.owner()});
      finish_gathers();
    } catch (...) {
      copies_.strand(rows, local_of(range));
      throw;
    }
    fill(range, rows);
    count_gather(range.bytes().bytes);
  }

  void start_gather(std::span<const Range* const> ranges, std::string_view label) {
    std::vector<std::vector<std::size_t>> parts;
    std::vector<GatherBuffer> buffers;
    std::vector<Hold> holds;
    parts.reserve(ranges.size());
    std::size_t bytes = 0;
    for (const Range* range : ranges) {
      parts.push_back(table_.part_bytes(*table_.find(*range), *range));
      holds.push_back(copies_.find(*range)->hold);
      buffers.push_back({{holds.back().block->data, range->bytes().bytes}, parts.back()});
      bytes += range->bytes().bytes;
    }
    try {
      memory_.prepare_gather(comm_, holds);
      for (const Range* range : ranges) copies_.set_arriving(*copies_.find(*range));
      last_gather_ =
          comm_.all_gather({.buffers = buffers, .label = label, .owner = copies_.owner()});
    } catch (const Error& error) {
      comm_.abandon(error.what());  // The vote is over, and the others have gone on.
      throw;
    }
    count_gather(bytes);
  }

  void count_gather(std::size_t bytes) {
    memory_.store().with_stats([&](TierStats& stats) {
      ++stats.totals.gathers;
      stats.totals.bytes_gathered += bytes;
    });
  }

  GatherMemory<Store> memory_;
  const Comm& comm_;
  Table& table_;
  GatheredCopies<Store> copies_{memory_};
  GatherRunner runner_{Store::is_discrete};
  CommTicket last_gather_;
};

}  // namespace spillway::detail
