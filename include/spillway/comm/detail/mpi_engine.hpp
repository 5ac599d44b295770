// Runs one group's collectives over MPI, in order.
//
// MPI cannot take back a send, a matched receive or one of its own collectives. So it is given only
// this object's memory and data that this object co-owns, and an engine that still has requests out
// when its last handle goes is never freed.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <deque>
#include <memory>
#include <new>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include <spillway/comm/detail/mpi_handshake.hpp>
#include <spillway/comm/detail/mpi_link.hpp>
#include <spillway/comm/detail/schedule.hpp>
#include <spillway/core/bytes.hpp>
#include <spillway/core/detail/pages.hpp>
#include <spillway/io/detail/stream_copy.hpp>

namespace spillway::detail {

class MpiEngine {
  /// The scratch is cut into equal slots: these to send, as many to receive, and two for a total.
  static constexpr std::size_t slots_each_way = 3;
  static constexpr std::size_t slot_count = 2 * slots_each_way + 2;
  static constexpr std::size_t max_in_flight = 1024;
  /// Later collectives wait their turn. Both `post` and MPI's matching look through all that are
  /// open, so a long queue would cost its square.
  static constexpr std::size_t max_open = 64;
  /// A round that receives this much has left the core's cache by its end.
  static constexpr std::size_t streamed_bytes = 1_MiB;

 public:
  static constexpr std::size_t min_scratch_bytes = 4096;

  static std::shared_ptr<MpiEngine> create(MpiLink link, std::size_t scratch_bytes,
                                           double timeout_seconds) {
    return {new MpiEngine(std::move(link), scratch_bytes, timeout_seconds), [](MpiEngine* engine) {
              if (engine->release_requests()) delete engine;
            }};
  }

  const MpiLink& link() const { return link_; }
  Seat seat() const { return {link_.rank, link_.members.size()}; }
  CollectiveScheduler scheduler() const { return {seat(), slot_bytes_}; }
  std::size_t scratch_bytes() const { return slot_bytes_ * slot_count; }
  double timeout_seconds() const { return timeout_seconds_; }

  CommTicket start(Collective collective) {
    if (failure_) throw Error(*failure_);
    if (pending_.empty()) note_movement();
    guarded([&] {
      pending_.push_back({std::move(collective), {}});
      ++last_id_;
      if (pending_.size() > max_open) return;
      open(pending_.size() - 1);
      post();
    });
    return {last_id_};
  }

  /// Does what can be done without waiting, and stops early once `goal` is done.
  void progress(CommTicket goal = {UINT64_MAX}) {
    if (failure_) throw Error(*failure_);
    if (pending_.empty()) return;
    guarded([&] {
      bool moved = false;
      while (!pending_.empty() && done_id_ < goal.id && advance()) moved = true;
      if (moved) {
        note_movement();
      } else {
        note_stall();
      }
    });
  }

  bool is_done(CommTicket ticket) {
    check_ticket(ticket, last_id_);
    if (ticket.id > done_id_) progress(ticket);
    return ticket.id <= done_id_;
  }

  void wait(CommTicket ticket) {
    note_movement();
    while (!is_done(ticket)) back_off(idle_seconds_);
  }

  /// Keeps the first failure. From here on no caller's memory is copied to or from.
  void fail_with(const Error& error, bool tell_others = true) {
    if (failure_) return;
    failure_ = error;
    link_.world->note_strays();
    try {
      if (tell_others && mpi_is_running()) notices_.send(link_, error);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the others then time out.
    }
  }

 private:
  struct Pending {
    Collective collective;
    Handshake handshake;
  };

  struct RoundState {
    const Round* round;
    std::uint64_t id;
    bool follows;  ///< Needs the round before it.
    bool direct;   ///< MPI may have the caller's memory.
    bool streamed;
    std::size_t sends_posted = 0;
    std::size_t sends_done = 0;
    std::size_t receives_posted = 0;
    std::size_t receives_done = 0;
  };

  /// The messages in flight in one direction, which take and free their slots in order.
  struct Flight {
    struct Entry {
      MPI_Request request;
      const std::byte* slot;  ///< Null if it needs none.
    };
    std::size_t first_slot = 0;
    std::deque<Entry> entries{};
    std::size_t slots_taken = 0;
    std::size_t slots_freed = 0;

    bool has_room(bool needs_slot) const {
      return entries.size() < max_in_flight &&
             (!needs_slot || slots_taken - slots_freed < slots_each_way);
    }
    std::size_t take_slot() { return first_slot + slots_taken++ % slots_each_way; }
    void pop() {
      if (entries.front().slot != nullptr) ++slots_freed;
      entries.pop_front();
    }
  };

  MpiEngine(MpiLink link, std::size_t scratch_bytes, double timeout_seconds)
      : link_(std::move(link)),
        slot_bytes_(std::min(round_down(scratch_bytes / slot_count, 64),
                             CollectiveScheduler::direct_message_bytes)),
        timeout_seconds_(timeout_seconds) {}

  template <class Work>
  void guarded(Work work) {
    try {
      if (!mpi_is_running()) fail(Errc::communication, "MpiComm was used after MPI_Finalize");
      work();
      return;
    } catch (const Error& error) {
      fail_with(error);
    } catch (const std::bad_alloc&) {
      fail_with({Errc::communication, "MpiComm ran out of memory in a collective"});
    }
    throw Error(*failure_);
  }

  /// On a huge page if it fills one, where another process can read it sooner.
  std::byte* slot(std::size_t index) {
    if (scratch_.bytes().empty()) scratch_ = Pages(scratch_bytes());
    return scratch_.bytes().data() + index * slot_bytes_;
  }

  void open(std::size_t index) {
    Pending& pending = pending_[index];
    for (const Round& round : pending.collective.rounds) {
      const bool follows = &round != pending.collective.rounds.data();
      const bool direct = pending.collective.owner != nullptr;
      std::size_t bytes = 0;
      for (const auto& message : round.receives) bytes += message.bytes.size();
      rounds_.push_back({&round, done_id_ + index + 1, follows, direct, bytes >= streamed_bytes});
    }
    pending.handshake.start(link_, pending.collective);
  }

  /// Later collectives are posted too, so that MPI can move them on by itself.
  void post() {
    bool sending = true;
    bool receiving = true;
    for (RoundState& state : rounds_) {
      if (state.follows && &state != &rounds_.front()) break;
      sending = sending && post_sends(state);
      receiving = receiving && post_receives(state);
      if (!sending && !receiving) break;
    }
  }

  /// Whether all are posted.
  bool post_sends(RoundState& state) {
    for (; state.sends_posted < state.round->sends.size(); ++state.sends_posted) {
      if (!sends_.has_room(!state.direct)) return false;
      const auto& [peer, bytes] = state.round->sends[state.sends_posted];
      std::byte* const copy = state.direct ? nullptr : slot(sends_.take_slot());
      if (copy != nullptr) std::memcpy(copy, bytes.data(), bytes.size());
      sends_.entries.push_back({MPI_REQUEST_NULL, copy});
      sends_.entries.back().request =
          link_.send(peer, MpiLane::data, {copy != nullptr ? copy : bytes.data(), bytes.size()});
    }
    return true;
  }

  bool post_receives(RoundState& state) {
    for (; state.receives_posted < state.round->receives.size(); ++state.receives_posted) {
      const auto& [peer, bytes] = state.round->receives[state.receives_posted];
      const bool needs_slot = peer != link_.rank && (state.round->fold || !state.direct);
      if (!receives_.has_room(needs_slot)) return false;
      std::byte* const copy = needs_slot ? slot(receives_.take_slot()) : nullptr;
      receives_.entries.push_back({MPI_REQUEST_NULL, copy});
      if (peer == link_.rank) continue;
      receives_.entries.back().request =
          link_.receive(peer, MpiLane::data, {needs_slot ? copy : bytes.data(), bytes.size()});
    }
    return true;
  }

  /// One step of the oldest collective. Returns false if it has to wait.
  bool advance() {
    Handshake& handshake = pending_.front().handshake;
    if (!handshake.agreed()) return handshake.advance(link_.rank);

    RoundState& state = rounds_.front();
    bool moved = false;
    if (state.sends_done < state.sends_posted && mpi_test(sends_.entries.front().request)) {
      sends_.pop();
      ++state.sends_done;
      moved = true;
    }
    if (state.receives_done < state.receives_posted &&
        mpi_test(receives_.entries.front().request)) {
      deliver(state, state.receives_done++, receives_.entries.front().slot);
      receives_.pop();
      moved = true;
    }
    if (state.sends_done == state.round->sends.size() &&
        state.receives_done == state.round->receives.size()) {
      const std::uint64_t id = state.id;
      rounds_.pop_front();
      if (rounds_.empty() || !rounds_.front().follows) {
        pending_.pop_front();
        done_id_ = id;
        if (pending_.size() >= max_open) open(max_open - 1);
      }
      moved = true;
    }
    if (moved) post();
    return moved;
  }

  void deliver(const RoundState& state, std::size_t index, const std::byte* arrived) {
    const Round& round = *state.round;
    const auto& [peer, bytes] = round.receives[index];
    if (!round.fold) {
      if (arrived == nullptr) return;
      if (state.streamed) return stream_out(bytes, arrived);
      std::memcpy(bytes.data(), arrived, bytes.size());
      return;
    }
    const std::ptrdiff_t offset = bytes.data() - round.receives.front().bytes.data();
    const std::span term(peer == link_.rank ? round.own_term + offset : arrived, bytes.size());
    std::byte* const total = slot(2 * slots_each_way);
    if (peer == 0) {
      round.fold->start(total, term);
    } else {
      round.fold->add(total, term);
    }
    if (peer + 1 == link_.members.size()) round.fold->finish(total, peer + 1, bytes);
  }

  static void stream_out(std::span<std::byte> to, const std::byte* from) {
    const auto address = reinterpret_cast<std::uintptr_t>(to.data());
    const std::size_t head = std::min<std::size_t>(to.size(), round_up(address, 64) - address);
    std::memcpy(to.data(), from, head);
    stream_copy(to.data() + head, from + head, to.size() - head);
    stream_fence();
  }

  void note_movement() {
    idle_seconds_ = 0;
    since_last_look_.restart();
  }

  void note_stall() {
    if (const std::optional<Error> error = notices_.poll(link_)) {
      fail_with(with_context(*error, pending_.front().collective.description), false);
      throw Error(*failure_);
    }
    // A long gap between calls is this rank's own computing, during which the others may have had
    // no reason to call either.
    idle_seconds_ += std::min(since_last_look_.seconds(), timeout_seconds_ / 8);
    since_last_look_.restart();
    if (idle_seconds_ > timeout_seconds_) {
      fail(Errc::communication, pending_.front().collective.description, ": rank ", link_.rank,
           " timed out after ", timeout_seconds_, " s waiting for rank ", awaited_rank(),
           "; look for a rank that died, hangs or skipped a call, or raise timeout_seconds");
    }
  }

  std::size_t awaited_rank() const {
    const Handshake& handshake = pending_.front().handshake;
    const RoundState& state = rounds_.front();
    if (!handshake.agreed()) return handshake.awaited();
    return state.receives_done < state.round->receives.size()
               ? state.round->receives[state.receives_done].peer
               : state.round->sends[state.sends_done].peer;
  }

  /// Takes back what MPI will give back. Returns whether that was everything.
  bool release_requests() noexcept {
    if (!mpi_is_running()) return true;
    if (!pending_.empty()) link_.world->note_strays();
    bool all = true;
    const auto release = [&](MPI_Request& request, bool is_receive) {
      if (request == MPI_REQUEST_NULL) return;
      if (is_receive) MPI_Cancel(&request);
      int done = 0;
      MPI_Test(&request, &done, MPI_STATUS_IGNORE);
      all = all && done != 0;
    };
    for (Flight::Entry& entry : receives_.entries) release(entry.request, true);
    for (Flight::Entry& entry : sends_.entries) release(entry.request, false);
    for (Pending& pending : pending_) pending.handshake.for_each_request(release);
    notices_.for_each_request(release);
    return all;
  }

  MpiLink link_;
  std::size_t slot_bytes_;
  double timeout_seconds_;
  Pages scratch_;

  std::deque<Pending> pending_;
  std::deque<RoundState> rounds_;
  Flight sends_{0};
  Flight receives_{slots_each_way};
  std::uint64_t last_id_ = 0;
  std::uint64_t done_id_ = 0;

  Timer since_last_look_;
  double idle_seconds_ = 0;
  FailureNotices notices_;
  std::optional<Error> failure_;
};

}  // namespace spillway::detail
