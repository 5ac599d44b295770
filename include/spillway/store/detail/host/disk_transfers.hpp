#pragma once

#include <mutex>

#include <spillway/core/detail/pages.hpp>
#include <spillway/store/detail/host/cache_flusher.hpp>
#include <spillway/store/detail/host/disk_transfer.hpp>
#include <spillway/store/detail/tier/tensor.hpp>
#include <spillway/store/detail/tier/tier_stats.hpp>

namespace spillway::detail {

/// Fills host blocks from wherever their bytes are, and writes back what they have changed. The
/// store's lock covers every call but `start`. A call that throws has listed nothing.
class DiskTransfers {
  using Piece = DiskTransfer::Piece;

 public:
  using TransferPtr = std::shared_ptr<DiskTransfer>;

  DiskTransfers(TransferQueue& queue, SwapSpace& space, TierStats& stats)
      : queue_(queue), space_(space), stats_(stats), can_write_(space.has_files()) {}

  bool can_write() const { return can_write_; }
  bool running() const { return running_ != 0; }
  /// Each read of a file that does not stay open holds a descriptor.
  bool takes_more_ahead() const { return reopening_ < 32; }

  /// Says that the drive holds the engine up, so that the next reads are worth some of its time.
  void note_stall() { helped_bytes_.store(64_MiB, std::memory_order_relaxed); }

  void hasten(const Block& block) {
    auto* const transfer = static_cast<DiskTransfer*>(block.transfer);
    if (transfer != nullptr && !transfer->urgent.exchange(true)) queue_.hasten(*transfer);
  }

  /// Returns the bytes that it asks of the drive.
  std::uint64_t load(Block& block, Urgency urgency) {
    if (block.range.bytes == 0) return 0;
    const TransferPtr transfer = begin_read(*block.tensor, block.range, urgency);
    add_pieces(*transfer, *block.tensor, block.range, block.data, &block);
    if (transfer->pieces.empty()) return 0;
    Piece& last = transfer->pieces.back();
    last.padded = last.range.end() == block.range.end() && block.size >= page_bytes_;
    const std::size_t head = last.in_home().offset % store_alignment;
    if (last.range == block.range && last.home.kind == Home::Kind::file && !last.home.strides &&
        last.padded && head + block.range.bytes <= block.size) {
      transfer->in_place = block.memory;
      last.memory = block.data =
          block.memory + round_down(head, std::size_t{block.tensor->alignment});
    }
    transfer->target = &block;
    block.transfer = transfer.get();
    ++block.transfers;
    list(transfer);
    return transfer->drive_bytes;
  }

  /// Reads ranges, end to end, into memory that is no block's, leaving out what a device has
  /// changed. It has ended when it is `collected`.
  TransferPtr read(Tensor& tensor, std::span<const Extent> ranges, std::byte* to) {
    TransferPtr transfer = begin_read(
        tensor, ranges.size() == 1 ? ranges[0] : Extent{0, tensor.bytes}, Urgency::demand);
    transfer->pieces.reserve(ranges.size());
    for (const Extent range : ranges)
      add_pieces(*transfer, tensor, range, std::exchange(to, to + range.bytes), nullptr);
    list(transfer);
    return transfer;
  }

  /// Small blocks that are written in one call share a transfer, and pages of swap.
  void write_back(Block& block) {
    ExtentMap& contents = block.tensor->contents;
    contents.hand_over(block, block.range, {&block});  // Frees the room of what it replaces.
    const bool packed = block.range.bytes <= store_alignment / 2;
    const bool joins = packed && open_pack_ && open_pack_->drive_bytes < max_value_bytes;
    const TransferPtr transfer =
        joins ? open_pack_ : make(Direction::write, "write-back of", *block.tensor, block.range);
    std::vector<Piece>& pieces = transfer->pieces;
    const std::size_t before = pieces.size();
    try {
      contents.for_each(block.range, [&](Extent piece, const ExtentMap::Contents& found) {
        for (std::uint64_t at = piece.offset; found.changed == &block && at < piece.end();) {
          const Extent cut{at, std::min(piece.end() - at, max_value_bytes)};
          pieces.push_back(
              {cut, block.bytes_of(cut).data(), &block, {}, block.size >= page_bytes_});
          at = cut.end();
        }
      });
    } catch (...) {
      pieces.erase(pieces.begin() + static_cast<std::ptrdiff_t>(before), pieces.end());
      throw;
    }
    transfer->drive_bytes += block.changed_bytes;
    block.transfer = transfer.get();
    ++block.transfers;
    if (joins) return;
    transfer->gathers = packed;
    if (packed) open_pack_ = transfer;
    list(transfer);
  }

  // What has been listed ------------------------------------------------------------------------

  bool has_work() const { return listed_ != nullptr; }
  TransferPtr take_work() noexcept {
    open_pack_ = nullptr;
    end_of_listed_ = &listed_;
    return std::move(listed_);
  }

  /// Without the lock. The drive gets its work first, and the copies are made meanwhile.
  void start(TransferPtr first) noexcept {
    for (DiskTransfer* transfer = first.get(); transfer != nullptr;
         transfer = transfer->next.get()) {
      submit(*transfer);
    }
    bool ended_here = false;
    while (const TransferPtr transfer = std::move(first)) {
      first = std::move(transfer->next);
      transfer->copy();
      ended_here = end_half(*transfer) || ended_here;
    }
    if (ended_here) queue_.notify();
  }

  /// Applies the transfers that have ended. `visit(block, ended)` gets each block that one was of,
  /// and each that it copied from. Returns whether there were any.
  template <class Visit>
  bool collect(Visit visit) noexcept {
    if (!has_ended_.load(std::memory_order_acquire)) return false;
    TransferPtr next;
    {
      const std::lock_guard lock(ended_mutex_);
      next = std::move(ended_);
      end_of_ended_ = &ended_;
      has_ended_ = false;
    }
    while (const TransferPtr transfer = std::move(next)) {
      next = std::move(transfer->next);
      apply(*transfer, visit);
    }
    return true;
  }

 private:
  /// A value keeps its room on disk while any byte of it is current, so none is large.
  static constexpr std::uint64_t max_value_bytes = 256_KiB;

  static TransferPtr make(Direction direction, const char* operation, const Tensor& tensor,
                          Extent range) {
    auto transfer = std::make_shared<DiskTransfer>();
    transfer->direction = direction;
    transfer->operation = operation;
    transfer->spec = tensor.spec;
    transfer->range = range;
    return transfer;
  }
  static TransferPtr begin_read(const Tensor& tensor, Extent range, Urgency urgency) {
    TransferPtr transfer = make(Direction::read, "fetch of", tensor, range);
    transfer->urgent = urgency == Urgency::demand;
    return transfer;
  }

  /// Each byte comes from the block that changed it, or else from a current one, or from its home.
  static void add_pieces(DiskTransfer& transfer, Tensor& tensor, Extent range, std::byte* to,
                         const Block* target) {
    tensor.for_each_source(
        Side::host, range, target, [&](Extent piece, Block* from, const auto& found) {
          if (from != nullptr ? from == target : found.changed != nullptr) return;
          Piece& added =
              transfer.pieces.emplace_back(Piece{piece, to + (piece.offset - range.offset), from,
                                                 from == nullptr ? found.home : Home{}});
          if (from != nullptr) added.source = from->bytes_of(piece).data();
          if (added.on_drive()) transfer.drive_bytes += piece.bytes;
          if (added.home.kind == Home::Kind::file && !added.attached().stays_open())
            transfer.reopens = true;
        });
  }

  void list(const TransferPtr& transfer) noexcept {
    for (const Piece& piece : transfer->pieces) {
      if (piece.source != nullptr) ++piece.block->lent;
    }
    ++running_;
    reopening_ += transfer->reopens ? 1U : 0U;
    *std::exchange(end_of_listed_, &transfer->next) = transfer;
  }

  void submit(DiskTransfer& transfer) noexcept {
    if (transfer.drive_bytes != 0) {
      transfer.attempt([&] {
        transfer.plan(queue_, space_);
        transfer.finish = [this, &transfer](Job&) {
          if (!transfer.error) transfer.attempt([&] { transfer.check_files(); });
          if (transfer.direction == Direction::read) reading_bytes_ -= transfer.drive_bytes;
          end_half(transfer);
        };
      });
    }
    if (transfer.drive_bytes == 0 || transfer.error) return void(end_half(transfer));
    if (transfer.direction == Direction::read) help_the_drive(transfer);
    queue_.submit(transfer.shared_from_this(),
                  transfer.urgent ? Urgency::demand : Urgency::background);
  }

  /// Only while the drive has other reads to do, so that this one loses nothing by it.
  void help_the_drive(const DiskTransfer& transfer) noexcept {
    const std::uint64_t left = helped_bytes_.load(std::memory_order_relaxed);
    if (reading_bytes_.fetch_add(transfer.drive_bytes) < 1_MiB || left == 0) return;
    helped_bytes_.store(left - std::min(left, transfer.drive_bytes), std::memory_order_relaxed);
    for (const Part& part : transfer.parts) {
      if (part.memory != nullptr && part.file->direct()) flusher_.flush(part.data);
    }
  }

  /// Returns whether that ended it.
  bool end_half(DiskTransfer& transfer) noexcept {
    if (--transfer.halves_left != 0) return false;
    const std::lock_guard lock(ended_mutex_);
    *std::exchange(end_of_ended_, &transfer.next) =
        std::static_pointer_cast<DiskTransfer>(transfer.shared_from_this());
    return has_ended_ = true;
  }

  template <class Visit>
  void apply(DiskTransfer& transfer, Visit visit) noexcept {
    --running_;
    reopening_ -= transfer.reopens ? 1U : 0U;
    if (transfer.drive_bytes != 0) stats_.note_transfer(transfer, transfer.drive_bytes);
    const auto end = [&](Block& block) {
      if (transfer.error) block.error = transfer.error;
      block.transfer = nullptr;
      --block.transfers;
      visit(block, true);
    };
    const std::vector<Piece> pieces = std::move(transfer.pieces);
    for (std::size_t i = 0; i < pieces.size(); ++i) {
      Block* const block = pieces[i].block;
      if (transfer.direction == Direction::write) {
        // Another block may have taken over some of the piece meanwhile.
        const auto hand_over = [&] {
          block->tensor->contents.hand_over(*block, pieces[i].range, {nullptr, pieces[i].home});
        };
        if (!transfer.error && !with_memory(hand_over)) block->error = out_of_memory();
        if (i + 1 == pieces.size() || pieces[i + 1].block != block) end(*block);
      } else if (block != nullptr && --block->lent == 0) {
        visit(*block, false);
      }
    }
    if (transfer.target != nullptr) end(*transfer.target);
    transfer.collected = true;
  }

  TransferQueue& queue_;
  SwapSpace& space_;
  TierStats& stats_;
  bool can_write_;
  std::size_t page_bytes_ = page_bytes();
  std::size_t running_ = 0;
  std::size_t reopening_ = 0;
  TransferPtr listed_;
  TransferPtr* end_of_listed_ = &listed_;
  TransferPtr open_pack_;
  CacheFlusher flusher_;
  std::atomic<std::uint64_t> reading_bytes_ = 0;
  std::atomic<std::uint64_t> helped_bytes_ = 0;

  std::mutex ended_mutex_;  ///< Shared with the I/O thread.
  TransferPtr ended_;
  TransferPtr* end_of_ended_ = &ended_;
  std::atomic<bool> has_ended_ = false;
};

}  // namespace spillway::detail
