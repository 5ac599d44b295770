#pragma once

#include <cstring>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include <spillway/store/detail/gather_director.hpp>
#include <spillway/store/detail/gathered_copies.hpp>
#include <spillway/store/detail/shard_table.hpp>

namespace spillway::detail {

/// Runs a sharded store's collectives.
///
/// A rank changes its rows, and drops copies for room, without telling the others. So each
/// collective call opens with a vote, in which every rank says what it still has and what it could
/// receive. All then draw the same conclusion: no copy is used if any rank has changed its rows,
/// and a rank that cannot take part makes the call fail on all of them, in step. The vote's label
/// names the access, so ranks that differ in their calls find out at the first one.
template <Communicator Comm>
class Gatherer {
 public:
  Gatherer(Core& core, const Comm& comm, ShardTable& table, GatheredCopies& copies,
           GatherDirector& director)
      : core_(core), comm_(comm), table_(table), copies_(copies), director_(director) {}

  /// Gathers those of `ranges` that some rank lacks. With `needed`, the first is there on return.
  /// The rest are only started, and are left out if any rank has no room.
  void gather(const std::vector<Entry*>& ranges, bool needed, bool record, std::string_view label) {
    finish_gathers();
    copies_.drop_spent(ranges.front());
    Ballot own;
    std::optional<Error> failure;
    for (std::size_t i = 0; i < ranges.size(); ++i) {
      if (ranges[i] == nullptr) continue;
      const bool demanded = needed && i == 0;
      try {
        const GatheredCopies::Copy* copy = copies_.find(*ranges[i]);
        if (copy != nullptr && copy->fresh) own.fresh |= bit(i);
        prepare(*ranges[i], demanded, record);
        own.ready |= bit(i);
      } catch (const Error& error) {
        if (demanded) failure = error;
      }
    }
    const std::vector<Ballot> ballots = vote(own, failure, label);
    Ballot all{~std::uint64_t{0}, ~std::uint64_t{0}};
    for (const Ballot& ballot : ballots) all.fresh &= ballot.fresh, all.ready &= ballot.ready;

    std::vector<Entry*> missing;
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
    start_gathers(missing, waits, label);
  }

  /// Collective. If any rank has a failure, every rank throws.
  void agree_to_go_on(const std::optional<Error>& failure, std::string_view label) {
    raise_any_failure(vote({}, failure, label), failure, label);
  }

  /// Notes that this thread is the one that may use the communicator.
  void claim_thread() { thread_ = std::this_thread::get_id(); }
  bool on_own_thread() const { return thread_ == std::this_thread::get_id(); }

  void finish_gathers() {
    if (!copies_.any_arriving()) return;
    comm_.wait(last_gather_);
    copies_.set_all_arrived();
  }

  /// Frees a copy if that could cure `error`. Returns whether it did.
  bool relieve(const Error& error, const Entry* spared = nullptr) {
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
    std::uint64_t ready = 0;  ///< Its memory is free to receive, with this rank's rows in place.
    std::int64_t error = 0;
  };
  static std::uint64_t bit(std::size_t index) { return std::uint64_t{1} << index; }

  std::vector<Ballot> vote(Ballot own, const std::optional<Error>& failure,
                           std::string_view label) {
    if (failure) own.error = static_cast<std::int64_t>(failure->code());
    const Timer timer;
    std::vector<Ballot> ballots = gather_values(comm_, own, label);
    director_.note_latency(timer.seconds());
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

  void prepare(Entry& range, bool demanded, bool record) {
    GatheredCopies::Copy* copy = copies_.find(range);
    if (copy != nullptr && copies_.leased(*copy)) {
      fail(Errc::busy, "read '", label_of(range),
           "': another rank has changed or dropped it since it was leased here; release that ",
           "lease first");
    }
    if (copy != nullptr && copy->fresh) return;
    const auto with_room = [&](auto take) {
      for (;;) {
        try {
          return take();
        } catch (const Error& error) {
          if (!demanded || !relieve(error, &range)) throw;
        }
      }
    };
    if (copy == nullptr) copy = with_room([&] { return &copies_.add(range); });
    const ShardTable::Sharded& sharded = *table_.find(range);
    const Entry& local = table_.local(sharded, range);
    if (local.range.bytes == 0) return;
    const Core::Hold rows = with_room([&] { return core_.acquire(local.id, Mode::read, record); });
    std::memcpy(range.data + (table_.extent_of(sharded, local).offset - range.range.offset),
                local.data, local.range.bytes);
    core_.release(rows);
  }

  void start_gathers(std::span<Entry* const> ranges, bool waits, std::string_view label) {
    std::size_t count = 0;
    std::size_t bytes = 0;
    for (; waits && count < ranges.size(); bytes += ranges[count++]->range.bytes) {
      if (count != 0 && bytes + ranges[count]->range.bytes > fused_with_demand_bytes) break;
    }
    const Timer timer;
    if (waits) {
      start_gather(ranges.first(count), label);
      finish_gathers();
      director_.note_gather(bytes, timer.seconds());
    }
    if (count != ranges.size()) start_gather(ranges.subspan(count), label);
  }

  void start_gather(std::span<Entry* const> ranges, std::string_view label) {
    std::vector<std::vector<std::size_t>> parts;
    std::vector<GatherBuffer> buffers;
    parts.reserve(ranges.size());
    std::size_t bytes = 0;
    for (Entry* range : ranges) {
      parts.push_back(table_.part_bytes(*table_.find(*range), *range));
      buffers.push_back({{range->data, range->range.bytes}, parts.back()});
      copies_.set_arriving(*copies_.find(*range));
      bytes += range->range.bytes;
    }
    last_gather_ = comm_.all_gather({.buffers = buffers, .label = label, .owner = copies_.owner()});
    core_.with_meter([&](Meter& meter) {
      ++meter.totals.gathers;
      meter.totals.bytes_gathered += bytes;
    });
  }

  Core& core_;
  const Comm& comm_;
  ShardTable& table_;
  GatheredCopies& copies_;
  GatherDirector& director_;
  CommTicket last_gather_;
  std::thread::id thread_ = std::this_thread::get_id();
};

}  // namespace spillway::detail
