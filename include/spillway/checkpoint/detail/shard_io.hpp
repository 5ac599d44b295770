// Moves one rank's parts to and from a checkpoint's files, a tile at a time.
#pragma once

#include <set>
#include <string>
#include <vector>

#include <spillway/checkpoint/detail/shard_folder.hpp>
#include <spillway/checkpoint/tensor_part.hpp>

namespace spillway::detail {

/// Stands for the store where every part is in memory.
struct NoStore {};

/// Whether this rank's rows of a whole tensor are those that the part's layout gives it.
template <class Store>
bool lies_as_in_store(Store& store, TensorId id, const TensorPart& part) {
  const LocalPart own = store.local_part(id);
  if (!own.sharded) return true;
  const bool empty = store.info(own.id).shape.elements() == 0;
  if (part.layout.shape().rank() == 0) return part.rank != 0 || !empty;
  if (empty) return true;
  const std::vector<LayoutPiece> pieces = part.layout.pieces(part.rank);
  return pieces.front().box.offsets[0] == own.first_row - store.info(id).first_row;
}

template <class Store>
void check_parts(Store& store, const std::vector<TensorPart>& parts) {
  std::set<std::string_view> names;
  for (const TensorPart& part : parts) {
    const auto refuse = [&](const auto&... why) {
      fail(Errc::invalid_argument, "tensor ", shown(part.name), ' ', why...);
    };
    if (!names.insert(part.name).second) refuse("is listed twice; list tied weights once");
    for (const Placement& placement : part.layout.placements()) {
      if (std::holds_alternative<Partial>(placement)) refuse("is Partial; redistribute it first");
    }
    const auto check = [&](const DType& dtype, const Shape& shape) {
      const Shape wanted = part.layout.local_shape(part.rank);
      if (dtype == part.layout.dtype() && shape == wanted) return;
      refuse("has ", dtype.name(), to_string(shape), " here, but rank ", part.rank, "'s part of ",
             to_string(part.layout), " is ", to_string(wanted));
    };
    if (const auto* view = std::get_if<TensorView>(&part.data)) {
      static_cast<void>(view->bytes());
      check(view->dtype(), view->shape());
    } else if constexpr (std::is_same_v<Store, NoStore>) {
      refuse("is in a store; pass the store too");
    } else {
      const auto& [id, tile_rows] = std::get<TiledTensor>(part.data);
      if (tile_rows < 0) refuse("has a negative tile_rows");
      const TensorInfo whole = store.info(id);
      check(whole.dtype, whole.shape.rank() == 0 ? whole.shape : store.info(store.local(id)).shape);
      if (whole.shape == part.layout.shape() && !lies_as_in_store(store, id, part)) {
        refuse("has other rows here than rank ", part.rank, "'s part of ", to_string(part.layout),
               "; use the communicator that the store is sharded over");
      }
    }
  }
}

/// Calls `visit(the piece's rows in a tile, that tile)`, in order. With `Write`, the pieces
/// together must fill the part.
template <bool Write, class Store, class Visit>
void for_each_tile(Store& store, const TensorPart& part, std::span<const LayoutPiece> pieces,
                   Visit visit) {
  const auto visit_rows = [&](const auto& tile, std::int64_t first) {
    for (const LayoutPiece& piece : pieces) {
      if (piece.box.sizes.rank() == 0) {
        visit(piece, std::remove_cvref_t<decltype(tile)>(tile.data(), tile.dtype(), {}));
        continue;
      }
      const std::int64_t start = piece.local_offsets[0];
      const std::int64_t begin = std::max(first, start);
      const std::int64_t end = std::min(first + tile.shape()[0], start + piece.box.sizes[0]);
      if (begin >= end) continue;
      visit(LayoutPiece{{piece.box.offsets.with(0, piece.box.offsets[0] + begin - start),
                         piece.box.sizes.with(0, end - begin)},
                        piece.local_offsets.with(0, begin - first)},
            tile);
    }
  };
  if (const auto* view = std::get_if<TensorView>(&part.data)) return visit_rows(*view, 0);
  if constexpr (!std::is_same_v<Store, NoStore>) {
    const auto& [id, tile_rows] = std::get<TiledTensor>(part.data);
    const TensorInfo info = store.info(id);
    const std::vector<TensorId> tiles = local_tiles_of(
        store, id,
        tile_rows != 0 ? tile_rows
                       : rows_in(default_tile_bytes(store.budget_bytes()), info.dtype, info.shape));
    const std::int64_t origin = store.info(store.local(id)).first_row;
    for (std::size_t i = 0; i < tiles.size(); ++i) {
      const std::int64_t first = store.info(tiles[i]).first_row - origin;
      if constexpr (Write) {
        const auto lease = store.overwrite(tiles[i], {.record = false, .host = true});
        visit_rows(lease.view(), first);
      } else {
        const auto lease = store.read(tiles[i], {.record = false, .host = true});
        if (i + 1 < tiles.size()) store.prefetch(tiles[i + 1], {.host = true});
        visit_rows(lease.view(), first);
      }
    }
  }
}

/// The boxes that this rank saves and verifies: a replica has none.
inline std::vector<LayoutPiece> pieces_to_answer_for(const TensorPart& part) {
  if (part.layout.first_replica(part.rank) != part.rank) return {};
  const Shape& shape = part.layout.shape();
  // A tensor with no elements is written once, whole. No other box is ever empty.
  if (shape.elements() == 0 && part.rank == 0)
    return {{{origin_of(shape), shape}, origin_of(shape)}};
  return part.layout.pieces(part.rank);
}

struct PlacedPiece {
  const TensorPart* part;
  LayoutPiece piece;
};

template <class Store, class File>
FileRecord write_pieces(Store& store, File& file, std::vector<PlacedPiece> pieces,
                        std::uint64_t chunk_bytes) {
  // With the widest elements first, each tensor is aligned for its type.
  const auto alignment = [](const PlacedPiece& placed) {
    return std::countr_zero(placed.part->layout.dtype().block_bytes());
  };
  std::stable_sort(pieces.begin(), pieces.end(),
                   [&](const auto& a, const auto& b) { return alignment(a) > alignment(b); });
  std::vector<NamedBox> boxes;
  nlohmann::json info = nlohmann::json::object();
  for (const auto& [part, piece] : pieces) {
    boxes.push_back({part->name, part->layout.dtype(), piece.box.sizes, {}});
    info[part->name]["saved_offsets"] =
        std::vector<std::int64_t>(piece.box.offsets.begin(), piece.box.offsets.end());
  }
  const std::string text =
      safetensors::header_for(boxes, {{"format", "pt"},
                                      {"DCP_VERSION", "1.0"},
                                      {sharding_info_key, safetensors::json_text(info)}});
  const auto header = std::as_bytes(std::span(text));
  FileRecord record{
      .size_bytes = header.size(), .header_checksum = checksum(header), .chunk_bytes = chunk_bytes};
  for (const NamedBox& box : boxes) record.size_bytes += box.size_bytes();
  file.claim(record.size_bytes);
  file.append(header);

  for (const PlacedPiece& placed : pieces) {
    ChunkChecksums sum(chunk_bytes);
    const auto append = [&](const LayoutPiece& rows, const ConstTensorView& tile) {
      const Shape& sizes = rows.box.sizes;
      for_each_run(tile.dtype(), {sizes, rows.local_offsets, origin_of(sizes)}, tile.shape(), sizes,
                   [&](std::size_t from, std::size_t, std::size_t bytes) {
                     sum.add(tile.bytes().subspan(from, bytes));
                     file.append(tile.bytes().subspan(from, bytes));
                   });
    };
    if (placed.piece.box.sizes.elements() != 0) {
      for_each_tile<false>(store, *placed.part, {&placed.piece, 1}, append);
    }
    record.checksums[placed.part->name] = sum.all();
  }
  return record;
}

/// Writes and syncs this rank's files. A file holds one box of a tensor, so a part that is several
/// boxes takes several files.
template <class Disk, class Store>
std::vector<FileRecord> write_parts(Disk& disk, Store& store, const std::filesystem::path& folder,
                                    int rank, const std::vector<TensorPart>& parts) {
  std::vector<std::vector<PlacedPiece>> files;
  std::uint64_t total_bytes = 0;
  for (const TensorPart& part : parts) {
    total_bytes += part.layout.dtype().bytes(part.layout.shape().elements());
    const std::vector<LayoutPiece> pieces = pieces_to_answer_for(part);
    files.resize(std::max(files.size(), pieces.size()));
    for (std::size_t i = 0; i < pieces.size(); ++i) files[i].push_back({&part, pieces[i]});
  }
  const auto padded = [](auto number) {
    const std::string digits = std::to_string(number);
    return std::string(5 - std::min<std::size_t>(5, digits.size()), '0') + digits;
  };
  std::vector<FileRecord> records;
  for (std::size_t i = 0; i < files.size(); ++i) {
    const std::string name = concat("shard-", padded(rank + 1), "-model-", padded(i + 1), "-of-",
                                    padded(files.size()), ".safetensors");
    OutputFile file(disk, folder / name);
    records.emplace_back(write_pieces(store, file, files[i], checksum_chunk_bytes(total_bytes)))
        .name = name;
    file.sync();
    file.keep();
  }
  return records;
}

/// The ranks that load share the work, except for a part that only some of its mesh loads.
template <class Store>
void verify_parts(Store& store, ShardFolder& folder, const std::vector<TensorPart>& parts,
                  const std::vector<bool>& in_part) {
  const auto verify = [&](std::size_t buffer_bytes) {
    std::vector<std::byte> buffer(buffer_bytes);
    for (std::size_t i = 0; const TensorPart& part : parts) {
      const bool alone = in_part[i++];
      for (const LayoutPiece& piece :
           alone ? part.layout.pieces(part.rank) : pieces_to_answer_for(part)) {
        folder.verify(part.name, piece.box, alone, buffer);
      }
    }
  };
  if constexpr (std::is_same_v<Store, NoStore>) {
    verify(1_MiB);
  } else {
    const auto reservation =
        store.reserve(std::min(1_MiB, default_tile_bytes(store.budget_bytes())));
    verify(reservation.size_bytes());
  }
}

template <class Store>
void read_parts(Store& store, ShardFolder& folder, const std::vector<TensorPart>& parts) {
  for (const TensorPart& part : parts) {
    for_each_tile<true>(store, part, part.layout.pieces(part.rank),
                        [&](const LayoutPiece& rows, const TensorView& tile) {
                          folder.read(part.name, rows, tile);
                        });
  }
}

}  // namespace spillway::detail
