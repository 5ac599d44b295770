#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include <spillway/comm/communicator.hpp>
#include <spillway/comm/detail/mpi_engine.hpp>
#include <spillway/comm/gather_values.hpp>
#include <spillway/core/bytes.hpp>

namespace spillway {

struct MpiOptions {
  /// How long a rank waits with nothing arriving or leaving. It may be infinite.
  double timeout_seconds = 600;
  /// At least 4 KiB, allocated on first use. The ranks take the smallest of theirs.
  std::size_t scratch_bytes = 2_MiB;
};

/// A Communicator for host memory over the user's own MPI communicator, which is duplicated and may
/// then be freed. The user initialises and finalises MPI; a handle may outlive MPI_Finalize. Calls
/// reach MPI on the caller's thread, so the thread level needed is that of the caller's own use.
///
/// Reductions combine in rank order, `(x0 + x1) + x2`. 16-bit floats are combined as f32 and
/// rounded once, and `avg` divides the sum.
class MpiComm {
 public:
  /// Collective over `comm`.
  explicit MpiComm(MPI_Comm comm, const MpiOptions& options = {})
      : MpiComm(connect(comm, options).split({.scratch_bytes = options.scratch_bytes})) {}
  // Declared so that a move copies: a handle is never empty.
  MpiComm(const MpiComm&) = default;
  MpiComm& operator=(const MpiComm&) = default;

  int rank() const { return static_cast<int>(engine_->seat().rank); }
  int size() const { return static_cast<int>(engine_->seat().size); }
  int world_rank(int rank) const {
    detail::check_rank("world_rank", rank, engine_->seat().size);
    return engine_->link().members[static_cast<std::size_t>(rank)].world_rank;
  }
  std::size_t scratch_bytes() const { return engine_->scratch_bytes(); }

  MpiComm split(const SplitRequest& request) const {
    struct Offer {
      int color;
      int key;
      std::int64_t old_rank;
      detail::MpiLink::Member member;
      std::uint64_t scratch_bytes;
    };
    detail::MpiLink link{engine_->link().world, {}, 0};
    std::size_t scratch = request.scratch_bytes != 0 ? request.scratch_bytes : scratch_bytes();
    const double timeout =
        request.timeout_seconds != 0 ? request.timeout_seconds : engine_->timeout_seconds();
    check_options({timeout, scratch});
    const Offer own{
        request.color, request.key, rank(), {link.world->rank(), link.world->take_tags()}, scratch};
    std::vector<Offer> offers = gather_values(*this, own, "split");
    std::erase_if(offers, [&](const Offer& offer) { return offer.color != own.color; });
    std::sort(offers.begin(), offers.end(), [](const Offer& a, const Offer& b) {
      return std::pair(a.key, a.old_rank) < std::pair(b.key, b.old_rank);
    });
    for (const Offer& offer : offers) {
      if (offer.member.world_rank == own.member.world_rank) link.rank = link.members.size();
      link.members.push_back(offer.member);
      scratch = std::min<std::size_t>(scratch, offer.scratch_bytes);
    }
    return {std::move(link), scratch, timeout};
  }

  [[nodiscard]] CommTicket all_gather(const AllGatherRequest& request) const {
    return start(request);
  }
  [[nodiscard]] CommTicket reduce_scatter(const ReduceScatterRequest& request) const {
    return start(request);
  }
  [[nodiscard]] CommTicket all_reduce(const AllReduceRequest& request) const {
    return start(request);
  }
  [[nodiscard]] CommTicket broadcast(const BroadcastRequest& request) const {
    return start(request);
  }
  [[nodiscard]] CommTicket all_to_all(const AllToAllRequest& request) const {
    const CommTicket ticket = start(request);
    const auto from = request.send[engine_->seat().rank];
    const auto to = request.receive[engine_->seat().rank];
    if (from.data() != to.data()) std::copy(from.begin(), from.end(), to.begin());
    return ticket;
  }
  [[nodiscard]] CommTicket barrier() const {
    return engine_->start(detail::CollectiveScheduler::barrier());
  }

  void progress() const { engine_->progress(); }
  bool is_done(CommTicket ticket) const { return engine_->is_done(ticket); }
  void wait(CommTicket ticket) const { engine_->wait(ticket); }
  void abandon(std::string_view reason) const { engine_->fail_with(detail::abandoned(reason)); }

 private:
  MpiComm(detail::MpiLink link, std::size_t scratch_bytes, double timeout_seconds)
      : engine_(detail::MpiEngine::create(std::move(link), scratch_bytes, timeout_seconds)) {}

  static void check_options(const MpiOptions& options) {
    if (options.scratch_bytes < detail::MpiEngine::min_scratch_bytes) {
      detail::fail(Errc::invalid_argument, "MpiComm: scratch_bytes is ", options.scratch_bytes,
                   ", but must be at least ", detail::MpiEngine::min_scratch_bytes);
    }
    if (!(options.timeout_seconds > 0)) {
      detail::fail(Errc::invalid_argument, "MpiComm: timeout_seconds is ", options.timeout_seconds,
                   ", but must be positive");
    }
  }

  /// A group whose settings need no agreement, over which the ranks agree on the real ones.
  static MpiComm connect(MPI_Comm comm, const MpiOptions& options) {
    check_options(options);
    detail::MpiLink link{std::make_shared<detail::MpiWorld>(comm, options.timeout_seconds), {}, 0};
    link.rank = static_cast<std::size_t>(link.world->rank());
    for (int rank = 0; rank < link.world->size(); ++rank) link.members.push_back({rank, 0});
    return {std::move(link), detail::MpiEngine::min_scratch_bytes, options.timeout_seconds};
  }

  template <class Request>
  CommTicket start(const Request& request) const {
    detail::check_request(request, engine_->seat());
    return engine_->start(engine_->scheduler()(request));
  }

  std::shared_ptr<detail::MpiEngine> engine_;
};

static_assert(Communicator<MpiComm>);

}  // namespace spillway
