// Turns a collective into point-to-point messages. No transport, no state.
//
// A rank works through its sends in order, and through its receives in order, with a few of each in
// flight. That cannot deadlock, because every list here follows one order of all the messages: the
// earliest unfinished one is at the front of both its sender's list and its receiver's.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <spillway/comm/detail/check_request.hpp>
#include <spillway/comm/detail/fold.hpp>

namespace spillway::detail {

template <class Byte>
struct Message {
  std::size_t peer = 0;
  std::span<Byte> bytes;
};

/// Messages that do not depend on each other. With a `fold`, each range of the output is received
/// from every rank in turn, and this rank's own term stands in for a message.
struct Round {
  std::vector<Message<const std::byte>> sends;
  std::vector<Message<std::byte>> receives;
  std::optional<Fold> fold;
  const std::byte* own_term = nullptr;  ///< Corresponds to the start of the first receive.
};

struct Collective {
  std::string description;    ///< What ranks compare, and errors say.
  std::uint64_t details = 0;  ///< A hash of what else they must agree on.
  std::vector<Round> rounds;  ///< Each begins once the one before has ended.
  std::shared_ptr<const void> owner;
};

constexpr std::uint64_t mix_hash(std::uint64_t hash, std::uint64_t value) {
  const std::uint64_t product = (hash + value + 1) * 0x9E3779B97F4A7C15;
  return product ^ (product >> 29);
}

class CollectiveScheduler {
 public:
  /// Data that has an owner needs no slot, so it goes in longer messages.
  static constexpr std::size_t direct_message_bytes = std::size_t{8} << 20;

  /// `slot_bytes` is a multiple of every element size.
  CollectiveScheduler(Seat seat, std::size_t slot_bytes) : seat_(seat), slot_bytes_(slot_bytes) {}

  static Collective barrier() { return {"barrier", 0, {Round()}, nullptr}; }

  Collective operator()(const AllGatherRequest& request) const {
    Round round;
    std::size_t bytes = 0;
    std::uint64_t details = 0;
    for (const GatherBuffer& buffer : request.buffers) {
      gather(round, parts_of(buffer.bytes, buffer.part_bytes), message_bytes(request), seat_.size);
      bytes += buffer.bytes.size();
      for (const std::size_t part : buffer.part_bytes) details = mix_hash(details, part);
    }
    return make("all_gather", request, concat(" of ", bytes, " bytes"), details, std::move(round));
  }

  Collective operator()(const ReduceScatterRequest& request) const {
    std::uint64_t details = 0;
    for (const std::size_t part : request.part_bytes) details = mix_hash(details, part);
    return make("reduce_scatter", request, terms(request, request.input.size()), details,
                reduce(parts_of(request.input, request.part_bytes), request.output,
                       {request.dtype, request.op, request.accumulate}));
  }

  Collective operator()(const AllReduceRequest& request) const {
    const auto parts = parts_of(request.bytes, even_parts(request.bytes.size()));
    Round results;
    gather(results, parts, message_bytes(request), seat_.size);
    return make(
        "all_reduce", request, terms(request, request.bytes.size()), 0,
        reduce({parts.begin(), parts.end()}, parts[seat_.rank], {request.dtype, request.op}),
        std::move(results));
  }

  /// The root sends a long buffer only once, a part to each rank, and the ranks then share them.
  Collective operator()(const BroadcastRequest& request) const {
    const auto root = static_cast<std::size_t>(request.source);
    const bool whole = seat_.size <= 2 || request.bytes.size() <= 4096;
    const auto parts = parts_of(request.bytes, even_parts(request.bytes.size()));
    Round scatter;
    for (std::size_t peer = 0; peer < seat_.size; ++peer) {
      if (peer == root) continue;
      const std::span<std::byte> bytes = whole ? request.bytes : parts[peer];
      if (seat_.rank == root) append(scatter.sends, {peer, bytes}, message_bytes(request));
      if (seat_.rank == peer) append(scatter.receives, {root, bytes}, message_bytes(request));
    }
    const std::string what = concat(" of ", request.bytes.size(), " bytes from rank ", root);
    // With only one round, the next collective can begin before this one has ended.
    if (whole) return make("broadcast", request, what, 0, std::move(scatter));
    Round share;
    gather(share, parts, message_bytes(request), root);
    return make("broadcast", request, what, 0, std::move(scatter), std::move(share));
  }

  /// Leaves out what a rank sends itself.
  Collective operator()(const AllToAllRequest& request) const {
    Round round;
    for (std::size_t step = 1; step < seat_.size; ++step) {
      append(round.sends, {ahead(step), request.send[ahead(step)]}, message_bytes(request));
      append(round.receives, {behind(step), request.receive[behind(step)]}, message_bytes(request));
    }
    return make("all_to_all", request, "", 0, std::move(round));
  }

 private:
  std::size_t ahead(std::size_t step) const { return (seat_.rank + step) % seat_.size; }
  std::size_t behind(std::size_t step) const { return ahead(seat_.size - step); }

  template <class Request>
  std::size_t message_bytes(const Request& request) const {
    return request.owner ? direct_message_bytes : slot_bytes_;
  }

  template <class Request>
  static std::string terms(const Request& request, std::size_t bytes) {
    return concat(" (", name_of(request.op), ") of ", bytes, " bytes of ", request.dtype.name());
  }

  template <class Request, class... Rounds>
  static Collective make(std::string_view operation, const Request& request, std::string_view what,
                         std::uint64_t details, Rounds... rounds) {
    Collective collective{
        concat(labelled(operation, request.label), what, request.owner ? " with an owner" : ""),
        details,
        {},
        request.owner};
    (collective.rounds.push_back(std::move(rounds)), ...);
    return collective;
  }

  std::vector<std::size_t> even_parts(std::size_t bytes) const {
    const std::size_t step = (bytes / seat_.size / 64 + 1) * 64;
    std::vector<std::size_t> parts(seat_.size);
    for (std::size_t& part : parts) bytes -= part = std::min(step, bytes);
    return parts;
  }

  template <class Byte>
  static std::vector<std::span<Byte>> parts_of(std::span<Byte> bytes,
                                               std::span<const std::size_t> part_bytes) {
    std::vector<std::span<Byte>> parts;
    parts.reserve(part_bytes.size());
    for (const std::size_t size : part_bytes) {
      parts.push_back(bytes.first(size));
      bytes = bytes.subspan(size);
    }
    return parts;
  }

  template <class Byte>
  static std::span<Byte> piece(std::span<Byte> bytes, std::size_t at, std::size_t limit) {
    return bytes.subspan(at, std::min(limit, bytes.size() - at));
  }

  template <class Byte>
  static void append(std::vector<Message<Byte>>& list, Message<Byte> whole, std::size_t limit) {
    for (std::size_t at = 0; at < whole.bytes.size(); at += limit) {
      list.push_back({whole.peer, piece(whole.bytes, at, limit)});
    }
  }

  /// Gives each rank the parts of the others, except the rank that `has_all` of them.
  void gather(Round& round, const std::vector<std::span<std::byte>>& parts, std::size_t limit,
              std::size_t has_all) const {
    for (std::size_t step = 1; step < seat_.size; ++step) {
      if (ahead(step) != has_all) append(round.sends, {ahead(step), parts[seat_.rank]}, limit);
      if (seat_.rank != has_all) append(round.receives, {behind(step), parts[behind(step)]}, limit);
    }
  }

  /// Terms go straight to the rank that owns the result, which adds them in rank order. A ring
  /// would move as many bytes, but its order would depend on the part that an element lies in.
  Round reduce(const std::vector<std::span<const std::byte>>& parts, std::span<std::byte> output,
               const Fold& fold) const {
    Round round{{}, {}, fold, parts[seat_.rank].data()};
    std::size_t longest = 0;
    for (const auto& part : parts) longest = std::max(longest, part.size());
    for (std::size_t at = 0; at < longest; at += slot_bytes_) {
      for (std::size_t peer = 0; peer < seat_.size; ++peer) {
        if (at < output.size()) round.receives.push_back({peer, piece(output, at, slot_bytes_)});
        if (at < parts[peer].size() && peer != seat_.rank) {
          round.sends.push_back({peer, piece(parts[peer], at, slot_bytes_)});
        }
      }
    }
    return round;
  }

  Seat seat_;
  std::size_t slot_bytes_;
};

}  // namespace spillway::detail
