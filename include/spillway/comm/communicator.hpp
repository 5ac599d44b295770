// The Communicator concept: collectives over a group of ranks.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include <spillway/core/dtype.hpp>
#include <spillway/core/reduce.hpp>

namespace spillway {

/// Names a started collective to the communicator that started it. The default one is done.
struct CommTicket {
  std::uint64_t id = 0;
};

/// One buffer of an all-gather: every rank's part, side by side in rank order.
struct GatherBuffer {
  std::span<std::byte> bytes{};               ///< This rank's part is already in its place.
  std::span<const std::size_t> part_bytes{};  ///< One size for each rank. Any may be 0.
};

struct AllGatherRequest {
  std::span<const GatherBuffer> buffers{};  ///< Several are fused into one collective.
  std::string_view label{};
  std::shared_ptr<const void> owner{};
};

struct ReduceScatterRequest {
  std::span<const std::byte> input{};  ///< This rank's term of every part, in rank order.
  std::span<std::byte> output{};       ///< Apart from `input`, or exactly this rank's part of it.
  std::span<const std::size_t> part_bytes{};  ///< Whole elements for each rank. Any may be 0.
  DType dtype = DType::f32;
  ReduceOp op = ReduceOp::sum;
  bool accumulate = false;  ///< Adds the result, once rounded to `dtype`, to what `output` holds.
  std::string_view label{};
  std::shared_ptr<const void> owner{};  ///< Needs to own only `input`.
};

struct AllReduceRequest {
  std::span<std::byte> bytes{};
  DType dtype = DType::f32;
  ReduceOp op = ReduceOp::sum;
  std::string_view label{};
  std::shared_ptr<const void> owner{};
};

struct BroadcastRequest {
  std::span<std::byte> bytes{};
  int source = 0;  ///< The rank whose bytes the others get.
  std::string_view label{};
  std::shared_ptr<const void> owner{};
};

struct AllToAllRequest {
  std::span<const std::span<const std::byte>> send{};  ///< To each rank. These may overlap.
  std::span<const std::span<std::byte>> receive{};     ///< From each rank.
  std::string_view label{};
  std::shared_ptr<const void> owner{};
};

/// `split({})` is a private duplicate.
struct SplitRequest {
  int color = 0;                  ///< Ranks of one colour form a group.
  int key = 0;                    ///< Orders the group. Ties keep their present order.
  std::size_t scratch_bytes = 0;  ///< 0 keeps the parent's. The group takes its smallest.
  double timeout_seconds = 0;     ///< 0 keeps the parent's.
};

/// A cheap handle to a group of ranks. Copies are the same communicator, which one thread at a time
/// may use. `world_rank(r)` is the number that rank `r` had before any split.
///
/// Order
/// - Every rank starts the same collectives in the same order, with the same sizes, type, operation
///   and `label`, and either all or none with an `owner`. The label names the data in errors.
/// - Starting does not block. Collectives are done in the order in which they were started, and
///   none is done before every rank has started it. `barrier` does nothing else.
/// - A collective may advance only inside calls to its communicator. `progress` and `is_done` never
///   block, and cost next to nothing when nothing is pending. While one rank waits for a ticket,
///   the others must not block on it elsewhere, such as in another communicator.
/// - `split` blocks. The result shares no order and no failure with its parent.
/// - NCCL cannot promise that a start never blocks, nor that communicators have orders of their
///   own. NcclComm says what holds in their place.
///
/// Memory
/// - A request and its lists are read only during the call. The data stays valid, and is neither
///   changed nor used as another collective's output, until the ticket is done or the communicator
///   has failed or is destroyed. Reduce-scatters may share an output, and write it in order.
/// - Without an `owner`, the data is never touched after that, not even after a timeout.
/// - A transport cannot always take back memory that it was given, so only data with an `owner` may
///   be handed to it, which saves copies. The owner is dropped when the ticket is done. After a
///   failure it is kept for as long as the transport might use the data, perhaps for good, and the
///   data must not be reused.
/// - A communicator allocates at most `scratch_bytes()` for data, whatever is pending.
///
/// Reductions
/// - They take f64, f32, f16, bf16 and the integers, at any alignment. Integers wrap round and have
///   no `avg`. `max` and `min` keep NaNs. Booleans have only those two, as OR and AND.
/// - An element's result depends only on the ranks' values of it, in rank order: not on timing,
///   its position, the parts, the scratch size, or on whether all ranks or one receive it. A model
///   may have an option that trades this for speed, but timing and the scratch size never matter.
///
/// Failure
/// - A malformed request throws `invalid_argument` and starts nothing.
/// - Ranks that disagree get `mismatch`. A timeout or a fault of the transport is `communication`.
///   `abandon` fails the communicator on purpose, so that the other ranks need not wait for this
///   one. Failure is final: every later call throws it, except about a ticket that was done. The
///   outputs of collectives that were not done hold anything.
template <class C>
concept Communicator = std::copyable<C> && requires(const C comm, CommTicket ticket, int rank) {
  { comm.rank() } -> std::same_as<int>;
  { comm.size() } -> std::same_as<int>;
  { comm.world_rank(rank) } -> std::same_as<int>;
  { comm.scratch_bytes() } -> std::same_as<std::size_t>;
  { comm.split(SplitRequest{}) } -> std::same_as<C>;

  { comm.all_gather(AllGatherRequest{}) } -> std::same_as<CommTicket>;
  { comm.reduce_scatter(ReduceScatterRequest{}) } -> std::same_as<CommTicket>;
  { comm.all_reduce(AllReduceRequest{}) } -> std::same_as<CommTicket>;
  { comm.broadcast(BroadcastRequest{}) } -> std::same_as<CommTicket>;
  { comm.all_to_all(AllToAllRequest{}) } -> std::same_as<CommTicket>;
  { comm.barrier() } -> std::same_as<CommTicket>;

  comm.progress();
  { comm.is_done(ticket) } -> std::same_as<bool>;
  comm.wait(ticket);
  comm.abandon(std::string_view());
};

/// A Communicator that also takes device memory, and orders its collectives with streams.
///
/// - A request's data is all on the host or all on the device, and alike on every rank.
/// - `start_after(stream)` makes the collectives started from now on run after the work that is on
///   `stream` now. It is not collective, and does not block.
/// - After `wait(ticket, stream)`, the stream's later work finds the collective's results. If the
///   collective fails, that call throws, so no work is ever queued on what it has left.
template <class C, class Stream>
concept StreamCommunicator =
    Communicator<C> && requires(const C comm, CommTicket ticket, const Stream stream) {
      comm.start_after(stream);
      comm.wait(ticket, stream);
    };

}  // namespace spillway
