#pragma once

#include <bit>
#include <map>
#include <string>
#include <vector>

#include <spillway/checkpoint/detail/json_members.hpp>
#include <spillway/checkpoint/detail/part_list.hpp>
#include <spillway/checkpoint/detail/safetensors_header.hpp>
#include <spillway/io/detail/file_writer.hpp>
#include <spillway/shard/detail/copy_box.hpp>
#include <spillway/shard/detail/runs.hpp>

namespace spillway::detail {

/// The boxes that this rank saves: a replica has none.
inline std::vector<LayoutPiece> pieces_to_save(const TensorPart& part) {
  if (part.layout.first_replica(part.rank) != part.rank) return {};
  const Shape& shape = part.layout.shape();
  // A tensor with no elements is written once, whole. No other box is ever empty.
  if (shape.elements() == 0 && part.rank == 0)
    return {{{origin_of(shape), shape}, origin_of(shape)}};
  return part.layout.pieces(part.rank);
}

/// Runs the reader's `check` on what is about to be published.
template <class Check>
void require_readable(Check check) {
  try {
    check();
  } catch (const Error& error) {
    if (error.code() != Errc::bad_format && error.code() != Errc::corrupt) throw;
    fail(Errc::invalid_argument,
         "nothing is replaced, since this could not be read back: ", error.what());
  }
}

/// What one safetensors file will hold: the `piece`th box of each part that has so many.
template <class Store>
class FileContents {
 public:
  using Metadata = std::map<std::string, std::string>;

  /// With `placed`, the header says where each box lies in its tensor.
  FileContents(const PartList<Store>& parts, std::size_t piece, Metadata metadata,
               bool placed = false)
      : parts_(parts), piece_(piece) {
    for (std::size_t i = 0; i < parts.size(); ++i) {
      const TensorPart part = parts[i];
      if (parts.is_left_out(i) || piece >= pieces_to_save(part).size()) continue;
      order_.emplace_back(-std::countr_zero(part.layout.dtype().block_bytes()), i);
    }
    std::sort(order_.begin(), order_.end());  // With the widest elements first, each is aligned.

    JsonMembers entries, places;
    for_each_box([&](const TensorPart& part, const LayoutPiece& box) {
      if (part.name == "__metadata__") {
        fail(Errc::invalid_argument,
             "safetensors reserves the name '__metadata__'; choose another");
      }
      const DType& dtype = part.layout.dtype();
      const std::uint64_t begin =
          std::exchange(data_bytes_, data_bytes_ + dtype.bytes(box.box.sizes.elements()));
      entries.add(part.name, {{"dtype", safetensors::dtype_name(dtype, part.name)},
                              {"shape", json_of(box.box.sizes)},
                              {"data_offsets", {begin, data_bytes_}}});
      if (placed)
        places.add(part.name, nlohmann::json{{"saved_offsets", json_of(box.box.offsets)}});
      for (const PartTile& tile : tiles_of(part, box)) tiles_.push_back(tile.id);
    });
    if (placed)
      metadata.insert(
          {{"DCP_VERSION", "1.0"}, {safetensors::boxes_key, '{' + places.text() + '}'}});
    if (!metadata.empty()) entries.add("__metadata__", metadata);

    // The data begins on a multiple of 64 bytes.
    constexpr std::size_t prefix = safetensors::length_bytes;
    header_ = entries.take();
    header_.insert(0, std::string(prefix, '\0') + '{') += '}';
    header_.resize(round_up(header_.size(), 64), ' ');
    const std::uint64_t length = header_.size() - prefix;
    for (std::size_t i = 0; i < prefix; ++i) header_[i] = static_cast<char>(length >> (8 * i));
  }

  const std::string& header() const { return header_; }
  std::uint64_t size_bytes() const { return header_.size() + data_bytes_; }

  void check_header() const {
    std::string_view text = std::string_view(header_).substr(safetensors::length_bytes);
    require_readable([&] {
      safetensors::Headers().parse(
          {}, [&] { return std::exchange(text, {}); }, text.size(), size_bytes());
    });
  }

  /// Gives `append` all the bytes, and calls `ended(part)` after those of each.
  template <class Append, class Ended>
  void produce(Append append, Ended ended) const {
    constexpr std::size_t lookahead_tiles = 4;
    std::size_t leased = 0, hinted = 1;
    for_each_box([&](const TensorPart& part, const LayoutPiece& box) {
      const std::vector<PartTile> tiles = tiles_of(part, box);
      Runs runs = runs_of(part, box);
      for (const PartTile& tile : tiles) {
        ++leased;
        parts_.read(part, tile, [&](std::uint64_t offset, std::span<const std::byte> bytes) {
          for (; hinted < std::min(tiles_.size(), leased + lookahead_tiles); ++hinted) {
            parts_.prefetch(tiles_[hinted]);
          }
          const std::uint64_t end = offset + bytes.size();
          while (!runs.ended() && runs.from() < end) {
            const std::size_t count = std::min<std::uint64_t>(runs.bytes(), end - runs.from());
            append(bytes.subspan(runs.from() - offset, count));
            runs.advance(count);
          }
        });
      }
      ended(part);
    });
  }

 private:
  template <class Visit>
  void for_each_box(Visit visit) const {
    for (const auto& [width, index] : order_) {
      const TensorPart part = parts_[index];
      visit(part, pieces_to_save(part)[piece_]);
    }
  }

  static Runs runs_of(const TensorPart& part, const LayoutPiece& box) {
    const Shape& sizes = box.box.sizes;
    return {part.layout.dtype(),
            {sizes, box.local_offsets, origin_of(sizes)},
            part.layout.local_shape(part.rank),
            sizes};
  }

  /// Those from the box's first row to its last.
  std::vector<PartTile> tiles_of(const TensorPart& part, const LayoutPiece& box) const {
    const Shape local = part.layout.local_shape(part.rank);
    if (box.box.sizes.elements() == 0) return {};
    std::vector<PartTile> tiles = parts_.tiles(part);
    if (local.rank() == 0) return tiles;
    const auto row = [&](std::int64_t index) {
      return part.layout.dtype().bytes(index * local.elements(1));
    };
    std::erase_if(tiles, [&](const PartTile& tile) {
      return tile.bytes.end() <= row(box.local_offsets[0]) ||
             tile.bytes.offset >= row(box.local_offsets[0] + box.box.sizes[0]);
    });
    return tiles;
  }

  const PartList<Store>& parts_;
  std::size_t piece_;
  std::vector<std::pair<int, std::size_t>> order_;
  std::vector<TensorId> tiles_;  ///< In the order of their leases.
  std::string header_;
  std::uint64_t data_bytes_ = 0;
};

}  // namespace spillway::detail
