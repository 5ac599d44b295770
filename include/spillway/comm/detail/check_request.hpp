// The checks that every communicator makes before it starts a collective.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include <spillway/comm/communicator.hpp>
#include <spillway/core/error.hpp>

namespace spillway::detail {

/// A rank's place in its group.
struct Seat {
  std::size_t rank = 0;
  std::size_t size = 1;
};

/// "all_gather 'wte'"
inline std::string labelled(std::string_view operation, std::string_view label) {
  return label.empty() ? std::string(operation) : concat(operation, " '", label, '\'');
}

constexpr std::string_view name_of(ReduceOp op) {
  return op == ReduceOp::sum   ? "sum"
         : op == ReduceOp::avg ? "avg"
         : op == ReduceOp::max ? "max"
                               : "min";
}

inline std::size_t part_offset(std::span<const std::size_t> part_bytes, std::size_t rank) {
  std::size_t offset = 0;
  for (const std::size_t bytes : part_bytes.first(rank)) offset += bytes;
  return offset;
}

inline void check_rank(std::string_view what, int rank, std::size_t size) {
  if (rank < 0 || static_cast<std::size_t>(rank) >= size) {
    fail(Errc::invalid_argument, what, ": there is no rank ", rank, " in a group of ", size);
  }
}

inline void check_parts(std::string_view what, std::span<const std::size_t> part_bytes,
                        std::size_t total_bytes, Seat seat) {
  if (part_bytes.size() != seat.size) {
    fail(Errc::invalid_argument, what, ": ", part_bytes.size(), " part sizes for ", seat.size,
         " ranks; give one for each rank");
  }
  std::size_t sum = 0;
  for (const std::size_t bytes : part_bytes) sum = bytes > SIZE_MAX - sum ? SIZE_MAX : sum + bytes;
  if (sum != total_bytes) {
    fail(Errc::invalid_argument, what, ": the parts add up to ", sum, " bytes, but the buffer has ",
         total_bytes);
  }
}

inline void check_reduction(std::string_view what, const DType& dtype, ReduceOp op,
                            std::span<const std::size_t> part_bytes) {
  if (dtype == DType::boolean) {
    if (op == ReduceOp::max || op == ReduceOp::min) return;
    fail(Errc::invalid_argument, what, ": bool has no ", name_of(op),
         "; use max for OR and min for AND, or convert it to an integer type");
  }
  bool integer = false;
  if (!visit_arithmetic(dtype, [&]<class T>(T) { integer = std::is_integral_v<T>; })) {
    fail(Errc::invalid_argument, what, ": ", dtype.name(),
         " has no arithmetic; convert it to a float or an integer type");
  }
  if (integer && op == ReduceOp::avg) {
    fail(Errc::invalid_argument, what, ": ", dtype.name(), " has no avg; sum, and then divide");
  }
  for (const std::size_t bytes : part_bytes) {
    if (bytes % dtype.block_bytes() != 0) {
      fail(Errc::invalid_argument, what, ": ", bytes, " bytes are not whole elements of ",
           dtype.name());
    }
  }
}

inline void check_request(const AllGatherRequest& request, Seat seat) {
  const std::string what = labelled("all_gather", request.label);
  for (const GatherBuffer& buffer : request.buffers) {
    check_parts(what, buffer.part_bytes, buffer.bytes.size(), seat);
  }
}

inline void check_request(const ReduceScatterRequest& request, Seat seat) {
  const std::string what = labelled("reduce_scatter", request.label);
  check_parts(what, request.part_bytes, request.input.size(), seat);
  check_reduction(what, request.dtype, request.op, request.part_bytes);
  if (request.accumulate) check_reduction(what, request.dtype, ReduceOp::sum, {});
  if (request.output.size() != request.part_bytes[seat.rank]) {
    fail(Errc::invalid_argument, what, ": the output has ", request.output.size(),
         " bytes, but the part of rank ", seat.rank, " has ", request.part_bytes[seat.rank]);
  }
  const auto input = reinterpret_cast<std::uintptr_t>(request.input.data());
  const auto output = reinterpret_cast<std::uintptr_t>(request.output.data());
  if (!request.output.empty() && output < input + request.input.size() &&
      input < output + request.output.size() &&
      output != input + part_offset(request.part_bytes, seat.rank)) {
    fail(Errc::invalid_argument, what,
         ": the output overlaps the input; keep them apart, or use exactly this rank's part");
  }
}

inline void check_request(const AllReduceRequest& request, Seat) {
  const std::size_t bytes = request.bytes.size();
  check_reduction(labelled("all_reduce", request.label), request.dtype, request.op, {&bytes, 1});
}

inline void check_request(const BroadcastRequest& request, Seat seat) {
  check_rank(labelled("broadcast", request.label), request.source, seat.size);
}

inline void check_request(const AllToAllRequest& request, Seat seat) {
  const std::string what = labelled("all_to_all", request.label);
  if (request.send.size() != seat.size || request.receive.size() != seat.size) {
    fail(Errc::invalid_argument, what, ": ", request.send.size(), " buffers to send and ",
         request.receive.size(), " to receive for ", seat.size, " ranks; give one for each rank");
  }
  if (request.send[seat.rank].size() != request.receive[seat.rank].size()) {
    fail(Errc::invalid_argument, what, ": rank ", seat.rank, " sends itself ",
         request.send[seat.rank].size(), " bytes, but expects ", request.receive[seat.rank].size());
  }
}

inline void check_ticket(CommTicket ticket, std::uint64_t last_id) {
  if (ticket.id > last_id) {
    fail(Errc::invalid_argument, "ticket ", ticket.id,
         " is not this communicator's; ask the one that started the collective");
  }
}

inline Error abandoned(std::string_view reason) {
  return {Errc::communication, concat("the communicator was abandoned: ", reason)};
}

}  // namespace spillway::detail
