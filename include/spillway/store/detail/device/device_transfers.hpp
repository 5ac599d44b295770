#pragma once

#include <deque>
#include <optional>
#include <vector>

#include <spillway/store/detail/device/copy_streams.hpp>

namespace spillway::detail {

/// What DiskTransfers is to the host, for the device. The tier below it is the host's, which can
/// get every byte that no device block has changed. The store's lock covers every call.
///
/// A transfer is cut into chunks, which wait in one queue until the host has them in memory, or has
/// room for them. A chunk counts as done once a stream has it, because from then on events keep the
/// order. Each is also an access in the host's step, and so the host plans for what the device
/// asks.
template <class Acc>
class DeviceTransfers {
 public:
  DeviceTransfers(CopyStreams<Acc>& streams, TierStats& stats, HostTier& host)
      : streams_(streams), stats_(stats), host_(host) {}

  static constexpr bool can_write() { return true; }
  static constexpr bool takes_more_ahead() { return true; }
  bool running() const { return !queue_.empty(); }
  /// The queue is in order of use already.
  static void hasten(const Block&) {}

  /// Returns the bytes that it asks of the host.
  std::uint64_t load(Block& block, Urgency) {
    std::vector<Piece> pieces;
    block.tensor->for_each_source(
        Side::device, block.range, &block,
        [&](Extent piece, Block* from, const auto&) { add(pieces, piece, from); });
    std::uint64_t asked = 0;
    for (const Piece& piece : pieces) {
      if (piece.block == nullptr) {
        enqueue(block, piece.range, StreamRole::to_device);
        asked += piece.range.bytes;
      } else if (piece.block != &block) {
        attempt(block, [&] { streams_.copy_across(*piece.block, block, piece.range); });
      }
    }
    return asked;
  }

  void write_back(Block& block) {
    for (const auto& [piece, changed] : changes_in(*block.tensor, block.range)) {
      if (changed == &block) enqueue(block, piece, StreamRole::to_host);
    }
  }

  /// Hands the streams what it can, calling `visit(block, true)` for each block that has no chunk
  /// left. Returns whether any chunk has left the queue.
  template <class Visit>
  bool collect(Visit visit) noexcept {
    bool any = false;
    for (; !queue_.empty(); any = true) {
      Block& block = *queue_.front().block;
      bool done = true;
      if (is_of_use(queue_.front())) attempt(block, [&] { done = issue(queue_.front()); });
      if (!done) break;
      for (Block* host : queue_.front().awaited) host_.end_awaiting(*host);
      queue_.pop_front();
      staged_ -= staged_ != 0 ? 1 : 0;
      if (--block.transfers == 0) visit(block, true);
    }
    on_failure(
        [&] {
          while (staged_ != queue_.size() && stage(queue_[staged_])) ++staged_;
        },
        [](const Error&) {});  // `issue` meets it again.
    // The host's own prefetches wait for the chunks, which are needed sooner.
    host_.steps.hold_back(staged_ != queue_.size());
    return any;
  }

  struct Piece {
    Extent range;
    Block* block;
  };
  /// A range, cut where the device block that has changed it does, which may be none.
  static std::vector<Piece> changes_in(const Tensor& tensor, Extent range) {
    std::vector<Piece> pieces;
    tensor.contents.for_each(range, [&](Extent piece, const ExtentMap::Contents& found) {
      add(pieces, piece,
          found.changed && found.changed->side == Side::device ? found.changed : nullptr);
    });
    return pieces;
  }

 private:
  static void add(std::vector<Piece>& pieces, Extent next, Block* block) {
    if (pieces.empty() || pieces.back().block != block) pieces.push_back({{next.offset, 0}, block});
    pieces.back().range.bytes += next.bytes;
  }

  struct Chunk {
    Chunk(Block& of, Extent bytes, StreamRole way) : block(&of), range(bytes), role(way) {}

    Block* block;
    Extent range;
    StreamRole role;
    std::vector<Block*> awaited;
    std::optional<Turn> turn;  ///< From when it reached the front.
  };

  template <class Work>
  void attempt(Block& block, Work work) noexcept {
    on_failure(work, [&](const Error& error) {
      const char* const where =
          block.direction == Direction::read ? "' to the device" : "' to the host";
      block.error = error;
      with_memory(
          [&] { block.error = with_context(error, concat("copy of '", label_of(block), where)); });
      ++stats_.totals.failed_transfers;
    });
  }

  /// Not if its transfer has failed, or its bytes have been written anew since.
  static bool is_of_use(const Chunk& chunk) {
    const Block& block = *chunk.block;
    if (block.error) return false;
    if (chunk.role == StreamRole::to_device) return block.current_soon();
    return block.tensor->contents.any_of(
        chunk.range, [&](const ExtentMap::Contents& piece) { return piece.changed == &block; });
  }

  /// The host block for just this chunk, which it awaits from now on.
  Block& host_block(Chunk& chunk) {
    Block& host = host_.find_or_add(*chunk.block->tensor, chunk.range);
    await(chunk, host);
    return host;
  }
  void await(Chunk& chunk, Block& host) {
    if (std::find(chunk.awaited.begin(), chunk.awaited.end(), &host) != chunk.awaited.end()) return;
    chunk.awaited.push_back(&host);
    host_.begin_awaiting(host);
  }

  /// The host blocks that hold all of a chunk, or soon will, whichever way the engine cut them. If
  /// there are none, it must be loaded.
  static std::vector<Piece> sources_of(const Chunk& chunk) {
    Tensor& tensor = *chunk.block->tensor;
    std::vector<Piece> sources;
    for (std::uint64_t at = chunk.range.offset; at != chunk.range.end();) {
      Piece best{{at, 0}, nullptr};
      const auto offer = [&](Block* block, std::uint64_t end) {
        const std::uint64_t bytes = std::min(end, chunk.range.end()) - at;
        if (block != nullptr && bytes > best.range.bytes) best = {{at, bytes}, block};
      };
      tensor.for_each_overlap(Side::host, {at, 1}, [&](Block& block) {
        if (block.current_soon()) offer(&block, block.range.end());
      });
      if (best.block == nullptr) {
        tensor.contents.for_each({at, chunk.range.end() - at},
                                 [&](Extent piece, const auto& found) {
                                   if (piece.offset == at) offer(found.changed, piece.end());
                                 });
      }
      if (best.block == nullptr) return {};
      at = sources.emplace_back(best).range.end();
    }
    return sources;
  }

  /// Chunks end at aligned places in an attached file, so that they are read in place.
  void enqueue(Block& block, Extent piece, StreamRole role) {
    const std::uint64_t most = host_.budget.chunk_bytes();
    const Mode mode = role == StreamRole::to_device ? Mode::read : Mode::overwrite;
    OpenStep* const step = host_.steps.current();
    while (piece.bytes != 0) {
      const std::uint64_t bytes = std::min(piece.bytes, most - block.tensor->head_of(piece.offset));
      Chunk& chunk = queue_.emplace_back(block, Extent{piece.offset, bytes}, role);
      ++block.transfers;
      if (role == StreamRole::to_device) {
        for (const Piece& source : sources_of(chunk)) await(chunk, *source.block);
      }
      if (chunk.awaited.empty()) host_block(chunk);
      for (Block* host : chunk.awaited) {
        host_.steps.note_release(*host, host_.steps.note_access(step, *host, mode, true));
      }
      host_.steps.note_memory();
      piece = {piece.offset + bytes, piece.bytes - bytes};
    }
  }

  /// Prepares the host for a chunk that is not yet at the front. False if there is no room yet.
  bool stage(Chunk& chunk) {
    if (!is_of_use(chunk)) return true;
    if (chunk.role == StreamRole::to_device) {
      return !sources_of(chunk).empty() || host_.load_ahead(host_block(chunk));
    }
    Block& host = host_block(chunk);
    return host.placed() || host_.placement.place_ahead(host);
  }

  /// Returns false while the chunk must wait for the host.
  bool issue(Chunk& chunk) {
    const bool first_try = !chunk.turn;
    if (first_try) chunk.turn.emplace(host_.write_failures());
    if (chunk.role == StreamRole::to_host) return issue_to_host(chunk);
    std::vector<Piece> sources = sources_of(chunk);
    if (sources.empty()) {
      Block& host = host_block(chunk);
      if (first_try && !host.moving()) host.error.reset();
      host_.prepare(host, Mode::read, *chunk.turn);
      sources = sources_of(chunk);
    }
    bool ready = !sources.empty();
    for (const Piece& source : sources) {
      if (!source.block->loading()) continue;
      host_.transfers.hasten(*source.block);
      ready = false;
    }
    if (!ready) return false;
    for (const auto& [piece, host] : sources) streams_.copy(*host, *chunk.block, piece, chunk.role);
    return true;
  }

  bool issue_to_host(Chunk& chunk) {
    Block& block = *chunk.block;
    Block& host = host_block(chunk);
    host_.prepare(host, Mode::overwrite, *chunk.turn);
    if (!host.placed() || host.transfers != 0 || host.lent != 0) return false;
    streams_.copy(host, block, chunk.range, chunk.role);
    // Another block may have taken over some of the chunk meanwhile.
    block.tensor->contents.hand_over(block, chunk.range, {&host});
    if (host.changed_bytes == host.range.bytes) host.make_current();
    host_.settle(host);
    return true;
  }

  CopyStreams<Acc>& streams_;
  TierStats& stats_;
  HostTier& host_;
  std::deque<Chunk> queue_;
  std::size_t staged_ = 0;  ///< How many at the front of the queue have been staged.
};

}  // namespace spillway::detail
