#pragma once

#include <array>
#include <cstring>
#include <vector>

#include <spillway/store/detail/host/attached_file.hpp>
#include <spillway/store/detail/host/strided_read.hpp>
#include <spillway/swap/detail/swap_space.hpp>

namespace spillway::detail {

/// One fetch or write-back. It is listed under the store's lock, as pieces, and all that is here
/// runs without that lock.
struct DiskTransfer : Job {
  struct Piece {
    Extent range;         ///< In the tensor.
    std::byte* memory;    ///< Where it is read to, or written from.
    Block* block;         ///< Which a write is of, or a read copies from.
    Home home{};          ///< Which a read comes from otherwise, or a write makes.
    bool padded = false;  ///< The memory up to the next multiple of the alignment may be used too.
    const std::byte* source = nullptr;
    std::size_t first_part = 0;
    std::shared_ptr<File> file{};

    bool on_drive() const { return home.kind == Home::Kind::file || home.kind == Home::Kind::swap; }
    Extent in_home() const { return {range.offset + home.shift, range.bytes}; }
    StridedRead strided() const { return {*home.strides, in_home().offset, {memory, range.bytes}}; }
    AttachedFile& attached() const { return *static_cast<AttachedFile*>(home.holder.get()); }
    SwapSpace::ValuePtr value() const {
      return std::static_pointer_cast<SwapSpace::Value>(home.holder);
    }
  };

  std::vector<Piece> pieces;
  std::shared_ptr<const TensorSpec> spec;  ///< These two name it.
  Extent range{};
  Block* target = nullptr;        ///< Which a read fills, if any.
  std::byte* in_place = nullptr;  ///< Memory for the whole aligned window round the one piece.
  std::uint64_t drive_bytes = 0;
  bool reopens = false;
  bool collected = false;
  std::atomic<bool> urgent = false;
  std::atomic<int> halves_left = 2;  ///< The drive's, and the copies.
  std::shared_ptr<DiskTransfer> next;

  /// Cuts it into parts for the drive.
  void plan(TransferQueue& queue, SwapSpace& space) {
    subject = spec->label(range);
    if (direction == Direction::read) {
      plan_read(queue, space);
    } else if (gathers) {
      plan_packed_write(space);
    } else {
      plan_write(space);
    }
    owner = nullptr;
    inspect = [this](const Part& part) { inspect_part(part); };
  }

  void copy() const {
    if (direction != Direction::read) return;
    for (const Piece& piece : pieces) {
      if (piece.source != nullptr) {
        std::memcpy(piece.memory, piece.source, piece.range.bytes);
      } else if (!piece.on_drive()) {
        std::memset(piece.memory, 0, piece.range.bytes);
      }
    }
  }

  /// On the I/O thread, when every part has landed.
  void check_files() {
    for (std::size_t i = 1; i < seams_.size(); ++i) {
      std::memcpy(parts[i].memory - slide(), seams_[i].data(),
                  std::min(slide(), parts[i].data.size()));
    }
    const File* checked = nullptr;
    for (const Piece& piece : pieces) {
      if (!piece.file) continue;
      if (std::exchange(checked, piece.file.get()) != piece.file.get()) {
        piece.attached().check_unchanged(*piece.file);
      }
      if (!piece.home.strides) piece.attached().verify(*piece.file, piece.in_home(), piece.memory);
    }
  }

 private:
  void plan_read(TransferQueue& queue, SwapSpace& space) {
    for (Piece& piece : pieces) {
      piece.first_part = parts.size();
      const std::span<std::byte> to(piece.memory, piece.range.bytes);
      if (piece.home.kind == Home::Kind::swap) {
        space.plan_read(*this, piece.value(), piece.in_home().offset, to, piece.padded);
      } else if (piece.home.kind == Home::Kind::file) {
        plan_file_read(piece, queue);
      }
    }
  }

  void plan_file_read(Piece& piece, TransferQueue& queue) {
    const PartLimits& limits = queue.limits();
    const Extent bytes = piece.home.strides ? piece.strided().span() : piece.in_home();
    piece.file = piece.attached().open_cached(bytes, queue.policy());
    const bool cached = piece.file != nullptr;
    if (!cached) piece.file = piece.attached().open(queue);
    if (piece.home.strides) return piece.strided().add_parts(*this, *piece.file, limits);
    if (!cached && in_place != nullptr) return plan_read_in_place(limits.direct_bytes);
    add_parts(*this, *piece.file, bytes.offset, {piece.memory, bytes.bytes},
              cached ? PartLimits{1, limits.direct_bytes, 0} : limits);
  }

  std::size_t head() const { return pieces[0].in_home().offset % store_alignment; }
  std::size_t slide() const {
    return static_cast<std::size_t>(in_place + head() - pieces[0].memory);
  }

  /// Where the window leaves the data misaligned, each part slides down by under 64 bytes as it
  /// lands. The bytes that would slide into the part before, which may still be in flight, are set
  /// aside until the end.
  void plan_read_in_place(std::size_t step) {
    const Piece& piece = pieces[0];
    const std::size_t total = head() + piece.range.bytes;
    for (std::size_t at = 0; at < total; at += step) {
      const std::size_t bytes = std::min(step, total - at);
      parts.push_back(
          {.file = piece.file.get(),
           .window = {piece.in_home().offset - head() + at, round_up(bytes, store_alignment)},
           .data = {in_place + at, bytes},
           .memory = in_place + at});
    }
    if (slide() != 0) seams_.resize(parts.size());
  }

  static SwapSpace::ValuePtr make_value(SwapSpace& space, std::size_t bytes) {
    auto value = std::make_shared<SwapSpace::Value>(space, bytes);
    space.allocate(*value);
    return value;
  }

  void plan_write(SwapSpace& space) {
    for (Piece& piece : pieces) {
      piece.first_part = parts.size();
      piece.home = {Home::Kind::swap, make_value(space, piece.range.bytes), 0 - piece.range.offset};
      space.plan_write(*this, piece.value(), {piece.memory, piece.range.bytes}, piece.padded);
    }
  }

  /// Each page of pieces is a value of its own, so that one live piece keeps little that is dead.
  void plan_packed_write(SwapSpace& space) {
    for (auto first = pieces.begin(), end = first; first != pieces.end(); first = end) {
      std::size_t bytes = 0;
      for (; end != pieces.end() && bytes + end->range.bytes <= store_alignment; ++end) {
        end->home.shift = std::exchange(bytes, bytes + end->range.bytes) - end->range.offset;
      }
      const SwapSpace::ValuePtr value = make_value(space, bytes);
      for (Piece& piece : std::span(first, end)) {
        piece.first_part = parts.size();
        piece.home = {Home::Kind::swap, value, piece.home.shift};
      }
      space.plan_gathered_write(*this, *value);
    }
  }

  void inspect_part(const Part& part) {
    const auto index = static_cast<std::size_t>(&part - parts.begin());
    if (!seams_.empty()) {
      const std::size_t cut = std::min(slide(), part.data.size());
      std::memcpy(seams_[index].data(), part.memory, cut);
      std::memmove(part.memory, part.memory + cut, part.data.size() - cut);
    }
    auto after = std::partition_point(pieces.begin(), pieces.end(),
                                      [&](const Piece& one) { return one.first_part <= index; });
    if (const Piece& piece = after[-1]; piece.home.strides) {
      piece.attached().verify(*piece.file, {part.window.offset, part.skip + part.data.size()},
                              part.memory);
      piece.strided().scatter(part);
    }
    if (after[-1].home.kind != Home::Kind::swap) return;
    auto& value = *static_cast<SwapSpace::Value*>(after[-1].home.holder.get());
    if (direction == Direction::read) return SwapSpace::verify(value, part);
    if (gathers) std::memset(part.memory, 0, part.window.bytes);
    for (; gathers && after != pieces.begin() && after[-1].first_part == index; --after) {
      std::memcpy(part.memory + after[-1].in_home().offset, after[-1].memory,
                  after[-1].range.bytes);
    }
    SwapSpace::seal(value, part);
  }

  std::vector<std::array<std::byte, lease_alignment>> seams_;
};

}  // namespace spillway::detail
