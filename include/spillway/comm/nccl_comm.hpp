#pragma once

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <algorithm>
#include <cstddef>
#include <memory>
#include <numeric>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <spillway/accel/cuda_accelerator.hpp>
#include <spillway/comm/communicator.hpp>
#include <spillway/comm/detail/nccl_engine.hpp>
#include <spillway/comm/detail/together.hpp>
#include <spillway/comm/gather_values.hpp>
#include <spillway/core/bytes.hpp>

namespace spillway {

struct NcclOptions {
  /// How long a rank waits with nothing finishing, the wait for `start_after`'s streams included.
  /// It may be infinite.
  double timeout_seconds = 600;
  /// Half pinned and half on the device, allocated at once. At least 4 KiB, and 64 bytes for each
  /// rank and one more. The ranks take the smallest of theirs.
  std::size_t scratch_bytes = 16_MiB;
  /// If not 0, NCCL itself takes the `sum` and `avg` of floats in device memory, which must then be
  /// aligned. The terms stay off the host, but NCCL chooses their order by an element's position,
  /// the request's sizes and the machine, and rounds 16-bit floats at every step. `accumulate`
  /// works in pieces of this size, a multiple of 16, and two of them come on top of
  /// `scratch_bytes`. The same on every rank.
  std::size_t device_sum_bytes = 0;
};

namespace detail {

/// A new id from each rank that `makes_one`, in rank order. If one fails, every rank throws.
template <Communicator Comm>
std::vector<ncclUniqueId> share_nccl_ids(const Comm& comm, bool makes_one) {
  const std::vector<std::string> texts = together(comm, "NCCL's id", [&] {
    ncclUniqueId id{};
    if (makes_one) check_nccl(ncclGetUniqueId(&id), "ncclGetUniqueId");
    check_nccl_setup();  // After that call, which adds NCCL's files of settings to the environment.
    return std::string(id.internal, makes_one ? sizeof id.internal : 0);
  });
  std::vector<ncclUniqueId> ids(texts.size());
  for (std::size_t i = 0; i < ids.size(); ++i)
    texts[i].copy(ids[i].internal, sizeof ids[i].internal);
  return ids;
}

}  // namespace detail

/// A StreamCommunicator over NCCL, with one GPU for each rank. Collectives run on a stream of its
/// own. Device data is gathered where it lies, and host data passes through the scratch.
///
/// Reductions give the same bits as MpiComm: NCCL carries the terms, and the host combines them in
/// rank order. `NcclOptions::device_sum_bytes` trades that for speed.
///
/// Where it differs from the Communicator contract:
/// - A start waits for the other ranks, under the timeout, while NCCL first connects a route, and
///   while 64 collectives or 128 scratch-sized pieces are queued.
/// - Communicators on one GPU, the user's own among them, do not have orders of their own. NCCL may
///   deadlock unless they are used one at a time or, with NCCL_LAUNCH_ORDER_IMPLICIT=1, started in
///   one order on all ranks.
/// - `abandon` waits up to 5 s for the others to start their next collective and hear the reason.
///   Later ones get NCCL's error or a timeout. A timeout does not name the absent rank.
/// - A failure aborts the NCCL communicator and waits for the stream, so owners are dropped then.
/// - The last handle aborts the collectives that are not done. If there are none, it
///   gives NCCL up to 5 s to flush and as long to free, which may take the node's other ranks doing
///   the same.
class NcclComm {
 public:
  /// Collective over `comm`, which must be idle. It serves only to set up a private communicator
  /// with NCCL's default configuration, and may then be destroyed. If this throws, abort it.
  explicit NcclComm(ncclComm_t comm, const NcclOptions& options = {})
      : NcclComm(NcclComm(options, comm).form_group({}, options)) {}
  /// Collective over the ranks that share `id`, each on its current device.
  NcclComm(const ncclUniqueId& id, int rank, int size, const NcclOptions& options = {})
      : NcclComm(options, id, seat_of(rank, size)) {
    adopt(options);
  }
  // Declared so that a move copies: a handle is never empty.
  NcclComm(const NcclComm&) = default;
  NcclComm& operator=(const NcclComm&) = default;

  int rank() const { return static_cast<int>(engine_->seat().rank); }
  int size() const { return static_cast<int>(engine_->seat().size); }
  int world_rank(int rank) const {
    detail::check_rank("world_rank", rank, world_ranks_->size());
    return (*world_ranks_)[static_cast<std::size_t>(rank)];
  }
  int device() const { return engine_->device(); }
  std::size_t scratch_bytes() const { return engine_->scratch().bytes + device_scratch_bytes(); }
  /// The part of `scratch_bytes()` that is device memory.
  std::size_t device_scratch_bytes() const {
    return engine_->scratch().bytes + 2 * engine_->scratch().sum_bytes;
  }

  NcclComm split(const SplitRequest& request) const {
    const NcclOptions options{
        request.timeout_seconds != 0 ? request.timeout_seconds : engine_->timeout_seconds(),
        request.scratch_bytes != 0 ? request.scratch_bytes : 2 * engine_->scratch().bytes,
        engine_->scratch().sum_bytes};
    check_options(options, 1);
    return form_group(request, options);
  }

  [[nodiscard]] CommTicket all_gather(const AllGatherRequest& request) const {
    Spans data;
    for (const GatherBuffer& buffer : request.buffers) data.push_back(buffer.bytes);
    return start(request, data);
  }
  [[nodiscard]] CommTicket reduce_scatter(const ReduceScatterRequest& request) const {
    return start(request, {request.input, request.output});
  }
  [[nodiscard]] CommTicket all_reduce(const AllReduceRequest& request) const {
    return start(request, {request.bytes});
  }
  [[nodiscard]] CommTicket broadcast(const BroadcastRequest& request) const {
    return start(request, {request.bytes});
  }
  [[nodiscard]] CommTicket all_to_all(const AllToAllRequest& request) const {
    Spans data(request.send.begin(), request.send.end());
    data.insert(data.end(), request.receive.begin(), request.receive.end());
    return start(request, data);
  }
  [[nodiscard]] CommTicket barrier() const {
    return engine_->start({Kind::no_data, "barrier"}, {}, nullptr);
  }

  void progress() const { engine_->progress(); }
  bool is_done(CommTicket ticket) const { return engine_->is_done(ticket); }
  void wait(CommTicket ticket) const { engine_->wait(ticket); }
  void abandon(std::string_view reason) const { engine_->abandon(detail::abandoned(reason)); }

  /// The stream is on this communicator's device, and is not capturing.
  void start_after(const CudaAccelerator::Stream& stream) const { engine_->start_after(stream); }
  void wait(CommTicket ticket, const CudaAccelerator::Stream& stream) const {
    engine_->wait(ticket, stream);
  }

 private:
  using Kind = detail::NcclHeader::Kind;
  using Spans = std::vector<std::span<const std::byte>>;

  /// A group whose scratch needs no agreement, over which the ranks agree on the real one.
  template <class... How>
  explicit NcclComm(const NcclOptions& options, const How&... how) {
    check_options(options, 1);
    engine_ = detail::NcclEngine::create(options.timeout_seconds, how...);
    engine_->set_scratch(min_scratch_bytes(engine_->seat().size) / 2, 0);
    std::vector<int> world_ranks(engine_->seat().size);
    std::iota(world_ranks.begin(), world_ranks.end(), 0);
    world_ranks_ = std::make_shared<const std::vector<int>>(std::move(world_ranks));
  }

  static detail::Seat seat_of(int rank, int size) {
    detail::check_rank("NcclComm", rank, static_cast<std::size_t>(std::max(size, 0)));
    return {static_cast<std::size_t>(rank), static_cast<std::size_t>(size)};
  }

  static std::size_t min_scratch_bytes(std::size_t ranks) {
    return std::max(4_KiB, 2 * detail::NcclScheduler::min_scratch_bytes(ranks));
  }

  static void check_options(const NcclOptions& options, std::size_t ranks) {
    const auto require = [](bool met, const auto&... words) {
      if (!met) detail::fail(Errc::invalid_argument, "NcclComm: ", words...);
    };
    require(options.timeout_seconds > 0, "timeout_seconds must be positive, not ",
            options.timeout_seconds);
    require(options.scratch_bytes >= min_scratch_bytes(ranks), "scratch_bytes must be at least ",
            min_scratch_bytes(ranks), ", not ", options.scratch_bytes);
    require(options.device_sum_bytes % 16 == 0 && options.device_sum_bytes <= 1_GiB,
            "device_sum_bytes must be a multiple of 16 up to 1 GiB, not ",
            options.device_sum_bytes);
  }

  /// The group gets a new id: an unfinished ncclCommSplit can be ended only by aborting the parent.
  NcclComm form_group(const SplitRequest& request, const NcclOptions& options) const {
    const std::vector<SplitRequest> offers = gather_values(*this, request, "split");
    std::vector<std::size_t> members;
    for (std::size_t other = 0; other < offers.size(); ++other) {
      if (offers[other].color == request.color) members.push_back(other);
    }
    std::sort(members.begin(), members.end(), [&](std::size_t a, std::size_t b) {
      return std::pair(offers[a].key, a) < std::pair(offers[b].key, b);
    });
    const auto own = std::find(members.begin(), members.end(), engine_->seat().rank);
    const ncclUniqueId id = detail::share_nccl_ids(*this, own == members.begin())[members[0]];

    const detail::CudaDeviceScope scope(device());
    NcclOptions patient = options;  // Setting up takes NCCL seconds.
    patient.timeout_seconds = std::max(options.timeout_seconds, engine_->timeout_seconds());
    NcclComm group(id, static_cast<int>(own - members.begin()), static_cast<int>(members.size()),
                   patient);
    group.engine_->set_timeout(options.timeout_seconds);
    std::vector<int> world_ranks(members.size());
    for (std::size_t i = 0; i < members.size(); ++i) world_ranks[i] = (*world_ranks_)[members[i]];
    group.world_ranks_ = std::make_shared<const std::vector<int>>(std::move(world_ranks));
    return group;
  }

  void adopt(NcclOptions options) const {
    for (const NcclOptions& other : gather_values(*this, options, "NcclOptions")) {
      options.scratch_bytes = std::min(options.scratch_bytes, other.scratch_bytes);
      if (other.device_sum_bytes == options.device_sum_bytes) continue;
      detail::fail(Errc::mismatch, "NcclComm: device_sum_bytes is ", options.device_sum_bytes,
                   " on one rank and ", other.device_sum_bytes, " on another");
    }
    check_options(options, engine_->seat().size);
    engine_->set_scratch(detail::round_down(options.scratch_bytes / 2, 16),
                         options.device_sum_bytes);
  }

  Kind kind_of(const Spans& data, std::string_view label) const {
    const detail::CudaDeviceScope scope(device());
    Kind kind = Kind::no_data;
    for (const std::span<const std::byte> bytes : data) {
      if (bytes.empty()) continue;
      cudaPointerAttributes where{};
      detail::check_cuda(cudaPointerGetAttributes(&where, bytes.data()),
                         "cudaPointerGetAttributes");
      if (where.type == cudaMemoryTypeDevice && where.device != device()) {
        detail::fail(Errc::invalid_argument, detail::labelled("a collective", label),
                     " has data on device ", where.device, ", but NcclComm uses device ", device());
      }
      const bool on_device =
          where.type == cudaMemoryTypeDevice || where.type == cudaMemoryTypeManaged;
      const Kind before = std::exchange(kind, on_device ? Kind::device : Kind::host);
      if (before != Kind::no_data && before != kind) {
        detail::fail(Errc::invalid_argument, detail::labelled("a collective", label),
                     " has both host and device memory; give it one kind");
      }
    }
    return kind;
  }

  template <class Request>
  CommTicket start(const Request& request, const Spans& data) const {
    const detail::Seat seat = engine_->seat();
    detail::check_request(request, seat);
    const Kind kind = kind_of(data, request.label);
    return engine_->start(
        detail::NcclHeader::of(request, kind, seat),
        detail::NcclScheduler(seat, engine_->scratch(), kind == Kind::device)(request),
        request.owner);
  }

  std::shared_ptr<detail::NcclEngine> engine_;
  std::shared_ptr<const std::vector<int>> world_ranks_;
};

static_assert(StreamCommunicator<NcclComm, CudaAccelerator::Stream> &&
              StreamCommunicator<NcclComm, cudaStream_t>);

/// An NcclComm of the ranks of another communicator, such as an MpiComm, each on its current
/// device. Collective over `comm`.
template <Communicator Comm>
NcclComm bootstrap_nccl(const Comm& comm, const NcclOptions& options = {}) {
  return {detail::share_nccl_ids(comm, comm.rank() == 0)[0], comm.rank(), comm.size(), options};
}

}  // namespace spillway
