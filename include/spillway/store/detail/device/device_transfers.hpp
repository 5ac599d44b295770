#pragma once

#include <functional>
#include <list>
#include <optional>
#include <vector>

#include <spillway/store/detail/device/copy_streams.hpp>

namespace spillway::detail {

/// What DiskTransfers is to the host, for the device. The tier below it is the host's, which can
/// get every byte that no device block has changed. The store's lock covers every call.
///
/// A transfer is cut into chunks, which wait until the host has them in memory, or has room for
/// them. A chunk counts as done once a stream has it, because from then on events keep the order.
/// Each is also an access in the host's step, and so the host plans for what the device asks.
///
/// The bus serves copies first in, first out, whatever their streams. So prefetches wait in a line
/// of their own, and the stream is given only enough of them to keep it busy.
template <class Acc>
class DeviceTransfers {
 public:
  /// `passes_through(bytes)` says whether so much more of the model's files is to leave the host as
  /// soon as it has been copied.
  DeviceTransfers(CopyStreams<Acc>& streams, TierStats& stats, HostTier& host,
                  std::function<bool(std::uint64_t)> passes_through)
      : streams_(streams), stats_(stats), host_(host), passes_through_(std::move(passes_through)) {}

  static constexpr bool can_write() { return true; }
  static constexpr bool takes_more_ahead() { return true; }
  bool running() const { return !due_.empty() || !ahead_.empty(); }

  /// Moves a block's prefetch to the line of what is due.
  void hasten(Block& block) {
    if (std::exchange(block.transfer, nullptr) == nullptr) return;
    int left = block.transfers;
    for (std::list<Chunk>* list : {&ahead_.staged, &ahead_.waiting}) {
      for (auto next = list->begin(); next != list->end() && left != 0;) {
        const auto chunk = next++;
        if (chunk->block != &block) continue;
        if (list == &ahead_.staged) ahead_.passing_bytes -= chunk->passing_bytes();
        chunk->turn.reset();
        due_.waiting.splice(due_.waiting.end(), *list, chunk);
        --left;
      }
    }
  }

  /// Returns the bytes that it asks of the host.
  std::uint64_t load(Block& block, Urgency urgency) {
    std::vector<Piece> pieces;
    block.tensor->for_each_source(
        Side::device, block.range, &block, [&](Extent piece, Block* from, const auto& found) {
          add(pieces, {piece, from, ClearsMemory<Acc> && from == nullptr && found.zeros()});
        });
    block.transfer = urgency == Urgency::demand ? nullptr : &ahead_;
    std::uint64_t asked = 0;
    for (const Piece& piece : pieces) {
      if (piece.zeros) {
        if constexpr (ClearsMemory<Acc>)
          attempt(block, [&] { streams_.clear(block, piece.range); });
      } else if (piece.block == nullptr) {
        enqueue(urgency == Urgency::demand ? due_ : ahead_, block, piece.range,
                StreamRole::to_device);
        asked += piece.range.bytes;
      } else if (piece.block != &block) {
        attempt(block, [&] { streams_.copy_across(*piece.block, block, piece.range); });
      }
    }
    return asked;
  }

  void write_back(Block& block) {
    block.transfer = nullptr;
    for (const Piece& piece : changes_in(*block.tensor, block.range)) {
      if (piece.block == &block) enqueue(due_, block, piece.range, StreamRole::to_host);
    }
  }

  /// Hands the streams what it can, calling `visit(block, true)` for each block that has no chunk
  /// left. Returns whether any chunk has left the queue.
  template <class Visit>
  bool collect(Visit visit) noexcept {
    bool any = false;
    for (; running(); any = true) {
      // A place in the line for the host's memory is kept only by the chunk that is being served.
      if (!due_.empty() && !ahead_.empty()) ahead_.front().turn.reset();
      Line& line = due_.empty() ? ahead_ : due_;
      Chunk& chunk = line.front();
      Block& block = *chunk.block;
      bool done = true;
      if (is_of_use(chunk)) {
        if (&line == &ahead_ && !bus_has_room(chunk)) {
          chunk.turn.reset();
          break;
        }
        attempt(block, [&] { done = issue(chunk); });
      }
      if (!done) break;
      for (Block* host : chunk.awaited) {
        if (chunk.passing && !host->dirty()) host_.dismiss(*host);
        host_.end_awaiting(*host);
      }
      line.pop_front();
      if (--block.transfers == 0) visit(block, true);
    }
    bool all_staged = false;
    on_failure([&] { all_staged = stage(due_) && stage(ahead_); },
               [](const Error&) {});  // `issue` meets it again.
    // The host's own prefetches wait for the chunks, which are needed sooner.
    host_.steps.hold_back(!all_staged);
    return any;
  }

  struct Piece {
    Extent range;
    Block* block;
    bool zeros = false;
  };
  /// A range, cut where the device block that has changed it does, which may be none.
  static std::vector<Piece> changes_in(const Tensor& tensor, Extent range) {
    std::vector<Piece> pieces;
    tensor.contents.for_each(range, [&](Extent piece, const ExtentMap::Contents& found) {
      add(pieces,
          {piece, found.changed && found.changed->side == Side::device ? found.changed : nullptr});
    });
    return pieces;
  }

 private:
  /// In chunks: the most that is queued when a prefetch is added, and the most of the host's memory
  /// that a line takes for what only passes through.
  static constexpr std::uint64_t most_queued = 4;
  static constexpr std::uint64_t most_passing = 8;

  static void add(std::vector<Piece>& pieces, Piece next) {
    if (pieces.empty() || pieces.back().block != next.block || pieces.back().zeros != next.zeros) {
      return pieces.push_back(next);
    }
    pieces.back().range.bytes += next.range.bytes;
  }

  struct Chunk {
    Chunk(Block& of, Extent bytes, StreamRole way) : block(&of), range(bytes), role(way) {}

    Block* block;
    Extent range;
    StreamRole role;
    std::vector<Block*> awaited;
    std::optional<Turn> turn;  ///< From when it reached the front.
    bool passing = false;      ///< The host does not keep it.

    std::uint64_t passing_bytes() const { return passing ? range.bytes : 0; }
  };

  struct Line {
    std::list<Chunk> staged;  ///< The first ones, for which the host has been prepared.
    std::list<Chunk> waiting;
    std::uint64_t passing_bytes = 0;  ///< Of those that are staged.

    bool empty() const { return staged.empty() && waiting.empty(); }
    Chunk& front() { return (staged.empty() ? waiting : staged).front(); }
    void pop_front() {
      if (staged.empty()) return waiting.pop_front();
      passing_bytes -= staged.front().passing_bytes();
      staged.pop_front();
    }
  };

  bool bus_has_room(const Chunk& chunk) {
    return streams_.bytes_on_the_way() + chunk.range.bytes <=
           most_queued * host_.budget.chunk_bytes();
  }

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
  void enqueue(Line& line, Block& block, Extent piece, StreamRole role) {
    const std::uint64_t most = host_.budget.chunk_bytes();
    const Mode mode = role == StreamRole::to_device ? Mode::read : Mode::overwrite;
    OpenStep* const step = host_.steps.current();
    while (piece.bytes != 0) {
      const std::uint64_t bytes = std::min(piece.bytes, most - block.tensor->head_of(piece.offset));
      Chunk& chunk = line.waiting.emplace_back(block, Extent{piece.offset, bytes}, role);
      ++block.transfers;
      if (role == StreamRole::to_device) {
        for (const Piece& source : sources_of(chunk)) await(chunk, *source.block);
      }
      if (chunk.awaited.empty()) {
        host_block(chunk);
        chunk.passing = mode == Mode::read && lies_in_files(chunk) && passes_through_(bytes);
      }
      for (Block* host : chunk.awaited) {
        host_.steps.note_release(*host, host_.steps.note_access(step, *host, mode, !chunk.passing));
      }
      host_.steps.note_memory();
      piece = {piece.offset + bytes, piece.bytes - bytes};
    }
  }

  static bool lies_in_files(const Chunk& chunk) {
    return !chunk.block->tensor->contents.any_of(chunk.range, [](const ExtentMap::Contents& piece) {
      return piece.changed != nullptr || piece.home.kind != Home::Kind::file;
    });
  }

  /// Prepares the host for the chunks of a line, in order. False if there is no room for all yet.
  bool stage(Line& line) {
    while (!line.waiting.empty()) {
      Chunk& chunk = line.waiting.front();
      if (chunk.passing && line.passing_bytes >= most_passing * host_.budget.chunk_bytes())
        return false;
      if (is_of_use(chunk) && !stage(chunk)) return false;
      line.passing_bytes += chunk.passing_bytes();
      line.staged.splice(line.staged.end(), line.waiting, line.waiting.begin());
    }
    return true;
  }
  bool stage(Chunk& chunk) {
    if (chunk.role == StreamRole::to_device && !sources_of(chunk).empty()) return true;
    Block& host = host_block(chunk);
    const bool room = chunk.role == StreamRole::to_device
                          ? host_.load_ahead(host)
                          : host.placed() || host_.placement.place_ahead(host);
    if (host.placed()) streams_.pinned().pin(host.bytes_of(host.range));
    return room;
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
      ready = streams_.pinned().pin(source.block->bytes_of(source.range)) && ready;
      if (!source.block->loading()) continue;
      host_.transfers.hasten(*source.block);
      ready = false;
    }
    if (!ready) return false;
    for (const Piece& source : sources)
      streams_.copy(*source.block, *chunk.block, source.range, chunk.role);
    return true;
  }

  bool issue_to_host(Chunk& chunk) {
    Block& block = *chunk.block;
    Block& host = host_block(chunk);
    host_.prepare(host, Mode::overwrite, *chunk.turn);
    if (!host.placed() || host.transfers != 0 || host.lent != 0) return false;
    if (!streams_.pinned().pin(host.bytes_of(chunk.range))) return false;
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
  std::function<bool(std::uint64_t)> passes_through_;
  Line due_;  ///< Demand fetches and write-backs.
  Line ahead_;
};

}  // namespace spillway::detail
