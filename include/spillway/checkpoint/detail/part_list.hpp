// The tensors of a save or a load, and the way to their bytes.
#pragma once

#include <string>
#include <vector>

#include <spillway/checkpoint/tensor_part.hpp>
#include <spillway/io/detail/transfer_ring.hpp>
#include <spillway/store/lease.hpp>

namespace spillway::detail {

/// Stands for the store where every part is in memory.
struct NoStore {};

/// Bytes of a part that are in memory together.
struct PartTile {
  TensorId id{};  ///< If it is in the store.
  Extent bytes{};
};

/// Parts that were given, and after them tensors of the store. The latter become parts only when
/// asked for, since a part is large.
template <class Store>
class PartList {
 public:
  static constexpr bool has_store = !std::is_same_v<Store, NoStore>;

  /// Each rank has its own rows of the store's tensors.
  PartList(Store& store, std::span<const TensorPart> given, std::vector<TiledTensor> tensors,
           const std::vector<TiledTensor>& more, int rank = 0, int ranks = 1)
      : store_(store), given_(given), tensors_(std::move(tensors)), rank_(rank), ranks_(ranks) {
    tensors_.insert(tensors_.end(), more.begin(), more.end());
    if constexpr (has_store) tile_bytes_ = default_tile_bytes(store.budget_bytes());
  }

  /// Makes the store's tensors whole, so that each lease is collective.
  void gather(std::size_t least_budget) {
    gathered_ = true;
    tile_bytes_ = default_tile_bytes(least_budget);
  }

  /// For a load that replaces a step which has begun.
  void pass_pending() { pending_ = true; }

  std::size_t size() const { return given_.size() + tensors_.size(); }
  TensorPart operator[](std::size_t i) const {
    if (i < given_.size()) return with_own_layout(given_[i]);
    if constexpr (has_store)
      return part_in_store(store_, tensors_[i - given_.size()], rank_, ranks_);
    fail(Errc::invalid_argument, "extra_tensors are in a store; pass the store too");
  }

  Role role(const TensorPart& part) const {
    if constexpr (has_store) {
      if (const auto* tensor = std::get_if<TiledTensor>(&part.data))
        return role_of(store_, tensor->id);
    }
    return Role::none;
  }

  /// A mark for each part: '0' for an optimizer's tensor of which this rank has written nothing.
  std::string unwritten() const {
    std::string marks(size(), '1');
    if constexpr (has_store) {
      for (std::size_t i = 0; i < size(); ++i) {
        const TensorPart part = (*this)[i];
        if (role(part) != Role::none && store_.is_zero(id_of(part))) marks[i] = '0';
      }
    }
    return marks;
  }
  /// Takes each rank's `unwritten`. What no rank has written goes into no file.
  void leave_out(const std::vector<std::string>& marks) {
    for (std::size_t i = 0; i < size(); ++i) {
      left_out_.push_back(std::ranges::all_of(marks, [&](auto& own) { return own[i] == '0'; }));
    }
  }
  bool is_left_out(std::size_t i) const { return i < left_out_.size() && left_out_[i]; }

  /// Rises whenever any tensor in the store may have changed.
  std::uint64_t write_count() const {
    std::uint64_t sum = 0;
    if constexpr (has_store) {
      for (const TensorPart& part : given_) {
        if (std::holds_alternative<TiledTensor>(part.data)) sum += store_.write_count(id_of(part));
      }
      for (const TiledTensor& tensor : tensors_) sum += store_.write_count(tensor.id);
    }
    return sum;
  }
  /// Collective if the tensors are gathered.
  void require_unchanged([[maybe_unused]] std::uint64_t count) const {
    const auto check = [&] {
      if (write_count() == count) return std::string();
      fail(Errc::busy,
           "another thread wrote tensors meanwhile, so nothing is saved; save between updates");
    };
    if constexpr (has_store)
      gathered_ ? void(store_.over_ranks("ending a save", check)) : void(check());
  }
  /// Call before files that tensors may be attached to are replaced or removed.
  void keep_open([[maybe_unused]] const std::filesystem::path& path) const {
    if constexpr (has_store) store_.keep_open(path);
  }

  void check() const {
    std::vector<std::string> names;
    names.reserve(size());
    for (std::size_t i = 0; i < size(); ++i) {
      TensorPart part = (*this)[i];
      check(part);
      names.push_back(std::move(part.name));
    }
    std::sort(names.begin(), names.end());
    if (const auto twin = std::adjacent_find(names.begin(), names.end()); twin != names.end()) {
      fail(Errc::invalid_argument, "tensor ", shown(*twin),
           " is listed twice; list tied weights once");
    }
  }

  /// A lease would stop a load after it has changed the tensors before.
  void refuse_leased() const {
    if constexpr (has_store) {
      for (std::size_t i = 0; i < size(); ++i) {
        const TensorPart part = (*this)[i];
        if (!std::holds_alternative<TiledTensor>(part.data) || !store_.is_leased(id_of(part)))
          continue;
        fail(Errc::busy, "tensor ", shown(part.name), " is leased; release that lease first");
      }
    }
  }

  /// For calls in which every rank would take the whole tensor for its own.
  void refuse_sharded(const char* cure) const {
    for (const TiledTensor& tensor : tensors_) {
      if (!store_.local_part(tensor.id).sharded) continue;
      fail(Errc::invalid_argument, "tensor ", shown(store_.info(tensor.id).name),
           " is sharded; use ", cure);
    }
  }

  /// In order, and end to end.
  std::vector<PartTile> tiles(const TensorPart& part) const {
    if (const auto* view = std::get_if<TensorView>(&part.data))
      return {{{}, {0, view->size_bytes()}}};
    std::vector<PartTile> tiles;
    if constexpr (has_store) {
      auto [id, rows] = std::get<TiledTensor>(part.data);
      const TensorInfo info = store_.info(id);
      if (rows == 0) rows = rows_in(tile_bytes_, info.dtype, info.shape);
      for (const TensorId tile :
           gathered_ ? tiles_of(store_, id, rows) : local_tiles_of(store_, id, rows)) {
        const std::int64_t count = store_.info(tile).shape.elements();
        const bool too_large = info.dtype.bytes(count) > 8 * tile_bytes_;
        const std::int64_t step = too_large ? rows_in(tile_bytes_, info.dtype, {count}) : count;
        for (std::int64_t at = 0; at < count; at += step) {
          const std::int64_t end = std::min(count, at + step);
          tiles.push_back(
              {too_large ? store_.elements(tile, at, end) : tile,
               {tiles.empty() ? 0 : tiles.back().bytes.end(), info.dtype.bytes(end - at)}});
        }
      }
    }
    return tiles;
  }

  /// Calls `use(offset, bytes)` for all of a tile, in order. These stay out of any step's plan.
  template <class Use>
  void read(const TensorPart& part, const PartTile& tile, Use use) const {
    if (const auto* view = std::get_if<TensorView>(&part.data)) return use(0, view->bytes());
    if constexpr (has_store) {
      ReadLease lease;
      try {
        lease = store_.read(tile.id, {.record = false, .host = true});
      } catch (const Error& error) {
        if (gathered_ || !lacks_room(error)) throw;
        return read_without_room(tile, use);
      }
      use(tile.bytes.offset, lease.bytes());
    }
  }
  template <class Use>
  void overwrite(const TensorPart& part, const PartTile& tile, Use use) const {
    if (const auto* view = std::get_if<TensorView>(&part.data)) return use(view->bytes());
    if constexpr (has_store) {
      const auto lease =
          store_.overwrite(tile.id, {.record = false, .host = true, .pending = pending_});
      use(lease.bytes());
    }
  }
  /// Ends the load of a part, of which no file had anything unless it is `filled`.
  void end_load(const TensorPart& part, bool filled) const {
    if (const auto* view = std::get_if<TensorView>(&part.data)) {
      if (!filled) std::ranges::fill(view->bytes(), std::byte{0});
    } else if constexpr (has_store) {
      if (!filled) store_.discard(store_.local(id_of(part)), {.pending = pending_});
      if (is_gradient(role(part))) {
        set_role(store_, id_of(part), filled ? Role::loaded_gradient : Role::gradient);
      }
    }
  }
  void prefetch([[maybe_unused]] TensorId tile) const {
    if constexpr (has_store) {
      if (tile != TensorId()) store_.prefetch(tile, {.host = true});
    }
  }

  /// Calls `work(bytes)`, which may use that much memory to move `total_bytes`. The memory is
  /// charged to the budget. If the store cannot spare it, the work is done again with very little.
  template <class Work>
  void with_buffer(std::uint64_t total_bytes, Work work) const {
    std::size_t bytes = std::min<std::uint64_t>(TransferRing::most_bytes, total_bytes);
    if constexpr (has_store) {
      bytes = std::min(bytes, store_.budget_bytes() / 8);
      bool began = false;
      try {
        if (bytes > TransferRing::least_bytes) {
          const Reservation reservation = store_.reserve(bytes);
          began = true;
          return work(bytes);
        }
      } catch (const Error& error) {
        if (!lacks_room(error) || (began && gathered_)) throw;
      }
      bytes = 0;
    }
    work(std::max(bytes, TransferRing::least_bytes));
  }

 private:
  /// The last is the error of a store which needs a swap folder.
  static bool lacks_room(const Error& error) {
    return error.code() == Errc::over_budget || error.code() == Errc::no_space ||
           error.code() == Errc::invalid_argument;
  }

  /// When memory and swap are both full, a save is what the user needs most.
  template <class Use>
  void read_without_room(const PartTile& tile, Use use) const {
    const TensorInfo info = store_.info(tile.id);
    const std::int64_t count = info.shape.elements();
    const std::int64_t step = rows_in(TransferRing::least_bytes, info.dtype, {count});
    std::vector<std::byte> buffer;
    for (std::int64_t at = 0; at < count; at += step) {
      const std::int64_t end = std::min(count, at + step);
      buffer.resize(info.dtype.bytes(end - at));
      store_.copy_out(store_.elements(tile.id, at, end), buffer);
      use(tile.bytes.offset + info.dtype.bytes(at), std::span<const std::byte>(buffer));
    }
  }

  static TensorId id_of(const TensorPart& part) { return std::get<TiledTensor>(part.data).id; }

  /// A parameter's layout serves for its gradient and its count too.
  TensorPart with_own_layout(TensorPart part) const {
    if constexpr (has_store) {
      const Role kind = role(part);
      if (!is_optional(kind)) return part;
      const TensorInfo info = store_.info(id_of(part));
      const Layout given = part.layout;
      const Shape& mesh = given.mesh_shape();
      part.layout = kind == Role::count
                        ? Layout(info.dtype, info.shape, mesh, Placements(mesh.rank(), Replicate{}))
                        : Layout(info.dtype, given.shape(), mesh, given.placements());
    }
    return part;
  }

  void check(const TensorPart& part) const {
    const auto refuse = [&](const auto&... why) {
      fail(Errc::invalid_argument, "tensor ", shown(part.name), ' ', why...);
    };
    for (const Placement& placement : part.layout.placements()) {
      if (std::holds_alternative<Partial>(placement)) refuse("is Partial; redistribute it first");
    }
    const auto compare = [&](const DType& dtype, const Shape& shape) {
      const Shape wanted = part.layout.local_shape(part.rank);
      if (dtype == part.layout.dtype() && shape == wanted) return;
      refuse("has ", dtype.name(), to_string(shape), " here, but rank ", part.rank, "'s part of ",
             to_string(part.layout), " is ", to_string(wanted));
    };
    if (const auto* view = std::get_if<TensorView>(&part.data)) {
      static_cast<void>(view->bytes());
      compare(view->dtype(), view->shape());
    } else if constexpr (!has_store) {
      refuse("is in a store; pass the store too");
    } else {
      const auto& [id, tile_rows] = std::get<TiledTensor>(part.data);
      if (tile_rows < 0) refuse("has a negative tile_rows");
      if (!pending_ && store_.is_pending(id)) {
        fail(Errc::busy, "tensor ", shown(part.name),
             " waits for an optimizer step that has begun; call finish_step first");
      }
      if (gathered_) return;
      const TensorInfo whole = store_.info(id);
      compare(whole.dtype,
              whole.shape.rank() == 0 ? whole.shape : store_.info(store_.local(id)).shape);
      if (whole.shape == part.layout.shape() && !lies_as_in_store(id, part)) {
        refuse("has other rows here than rank ", part.rank, "'s part of ", to_string(part.layout),
               "; use the communicator that the store is sharded over");
      }
    }
  }

  /// Whether this rank's rows of a whole tensor are those that the part's layout gives it.
  bool lies_as_in_store(TensorId id, const TensorPart& part) const {
    const LocalPart own = store_.local_part(id);
    if (!own.sharded) return true;
    const bool empty = store_.info(own.id).shape.elements() == 0;
    if (part.layout.shape().rank() == 0) return part.rank != 0 || !empty;
    if (empty) return true;
    const std::vector<LayoutPiece> pieces = part.layout.pieces(part.rank);
    return pieces.front().box.offsets[0] == own.first_row - store_.info(id).first_row;
  }

  Store& store_;
  std::span<const TensorPart> given_;
  std::vector<TiledTensor> tensors_;
  int rank_;
  int ranks_;
  std::size_t tile_bytes_ = 0;
  bool gathered_ = false;
  bool pending_ = false;
  std::vector<bool> left_out_;
};

}  // namespace spillway::detail
