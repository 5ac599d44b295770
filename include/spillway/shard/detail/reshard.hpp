// The two steps that every change of layout is made of: reducing one mesh dim, and moving boxes.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include <spillway/shard/dense_tensor.hpp>
#include <spillway/shard/detail/overlap.hpp>
#include <spillway/shard/device_mesh.hpp>

namespace spillway::detail {

/// A rank's local tensor, and the layout that it belongs to.
struct PlacedTensor {
  Layout layout;
  DenseTensor local;
};

inline Layout with_placements(const Layout& layout, const Placements& placements) {
  return {layout.dtype(), layout.shape(), layout.mesh_shape(), placements};
}

inline std::string change_label(const Layout& from, const Layout& to) {
  return concat(to_string(from), " to ", to_string(to.placements()));
}

/// Starts a collective and waits for it. If this rank cannot take part, the others are told.
template <Communicator Comm, class Start>
void run_or_abandon(const Comm& comm, Start start) {
  try {
    comm.wait(start());
  } catch (const std::exception& error) {
    comm.abandon(error.what());
    throw;
  }
}

/// The boxes that go to or come from one peer, as one run of bytes.
template <class Byte>
class Parcel {
 public:
  Parcel(const BasicTensorView<Byte>& local, std::vector<Overlap> overlaps, Shape Overlap::* side)
      : local_(local), overlaps_(std::move(overlaps)), side_(side) {
    if (overlaps_.empty()) return;
    if (overlaps_.size() == 1) {
      const auto run = contiguous_bytes(local, overlaps_[0].*side, overlaps_[0].sizes);
      if (run) {
        bytes_ = *run;
        overlaps_.clear();
        return;
      }
    }
    packed_ = DenseTensor::allocate(local.dtype(), {elements_in(overlaps_)});
    bytes_ = packed_.view.bytes();
  }

  std::span<Byte> bytes() const { return bytes_; }

  /// Packs a parcel of constant data, and unpacks any other.
  void copy() const {
    std::byte* next = packed_.view.data();
    for (const Overlap& overlap : overlaps_) {
      const TensorView box(next, local_.dtype(), overlap.sizes);
      if constexpr (std::is_const_v<Byte>) {
        copy_box(box, origin_of(overlap.sizes), local_, overlap.*side_, overlap.sizes);
      } else {
        copy_box(local_, overlap.*side_, box, origin_of(overlap.sizes), overlap.sizes);
      }
      next += box.size_bytes();
    }
  }

 private:
  BasicTensorView<Byte> local_;
  std::vector<Overlap> overlaps_;  ///< Empty if the bytes are the tensor's own.
  Shape Overlap::* side_;
  DenseTensor packed_;
  std::span<Byte> bytes_;
};

/// This rank's part under `to`, cut from its own part under `from`.
inline DenseTensor narrow(int rank, const Layout& from, const ConstTensorView& local,
                          const Layout& to) {
  DenseTensor result = DenseTensor::allocate(to.dtype(), to.local_shape(rank));
  copy_overlaps(overlaps_of(from.pieces(rank), to.pieces(rank)), local, result.view);
  return result;
}

/// One all-to-all, in which each element travels only to the ranks that want it. Of the ranks that
/// hold an element, `serves(sender, receiver)` picks one.
template <Communicator Comm, class Serves>
DenseTensor move_boxes(const Comm& comm, const Layout& from, const ConstTensorView& local,
                       const Layout& to, Serves serves) {
  const int rank = comm.rank();
  const std::vector<LayoutPiece> held = from.pieces(rank);
  const std::vector<LayoutPiece> wanted = to.pieces(rank);
  DenseTensor result;
  std::vector<Parcel<const std::byte>> outgoing;
  std::vector<Parcel<std::byte>> incoming;
  run_or_abandon(comm, [&] {
    result = DenseTensor::allocate(to.dtype(), to.local_shape(rank));
    if (serves(rank, rank)) copy_overlaps(overlaps_of(held, wanted), local, result.view);
    std::vector<std::span<const std::byte>> send(static_cast<std::size_t>(comm.size()));
    std::vector<std::span<std::byte>> receive(send.size());
    for (int peer = 0; peer < comm.size(); ++peer) {
      const auto index = static_cast<std::size_t>(peer);
      if (peer != rank && serves(rank, peer)) {
        outgoing.emplace_back(local, overlaps_of(held, to.pieces(peer)), &Overlap::from_offsets);
        outgoing.back().copy();
        send[index] = outgoing.back().bytes();
      }
      if (peer != rank && serves(peer, rank)) {
        incoming.emplace_back(result.view, overlaps_of(from.pieces(peer), wanted),
                              &Overlap::to_offsets);
        receive[index] = incoming.back().bytes();
      }
    }
    return comm.all_to_all({.send = send, .receive = receive, .label = change_label(from, to)});
  });
  for (const auto& parcel : incoming) parcel.copy();
  return result;
}

/// `to` has the same Partials as `from`.
template <Communicator Comm>
DenseTensor move_to(const DeviceMesh<Comm>& mesh, const PlacedTensor& from, const Layout& to) {
  if (from.layout == to) return from.local;
  if (narrows(from.layout, to)) return narrow(mesh.rank(), from.layout, from.local.view, to);
  // Along a mesh dim that cuts nothing, a rank has a replica or a term of its own to draw on.
  const auto serves = [&](int sender, int receiver) {
    for (std::size_t dim = 0; dim < mesh.shape().rank(); ++dim) {
      if (!cut_dim(from.layout.placements()[dim]) &&
          mesh_coordinate(mesh.shape(), sender, dim) !=
              mesh_coordinate(mesh.shape(), receiver, dim)) {
        return false;
      }
    }
    return true;
  };
  return move_boxes(mesh.comm(), from.layout, from.local.view, to, serves);
}

/// Reduces over `dim` of the mesh, where `to` narrows the layout by a cut on that dim.
template <Communicator Comm>
DenseTensor reduce_scatter_to(const DeviceMesh<Comm>& mesh, std::size_t dim, ReduceOp op,
                              const PlacedTensor& from, const Layout& to) {
  const TensorView& local = from.local.view;
  const std::vector<LayoutPiece> held = from.layout.pieces(mesh.rank());
  DenseTensor result;
  DenseTensor packed;
  run_or_abandon(mesh.comm(dim), [&] {
    std::vector<std::size_t> part_bytes;
    std::vector<std::pair<Shape, std::vector<Overlap>>> parts;
    std::size_t total = 0;
    bool in_place = true;  // Whether the parts already lie side by side.
    for (std::int64_t coordinate = 0; coordinate < mesh.shape()[dim]; ++coordinate) {
      const int peer = mesh_neighbour(mesh.shape(), mesh.rank(), dim, coordinate);
      parts.emplace_back(to.local_shape(peer), overlaps_of(held, to.pieces(peer)));
      for (const Overlap& overlap : parts.back().second) {
        const auto run = contiguous_bytes(local, overlap.from_offsets, overlap.sizes);
        in_place = in_place && run && run->data() == local.data() + total;
      }
      total += part_bytes.emplace_back(to.local_bytes(peer));
    }
    if (!in_place) {
      packed = DenseTensor::allocate(DType::u8, {total});
      std::byte* next = packed.view.data();
      for (const auto& [shape, overlaps] : parts) {
        const TensorView part(next, to.dtype(), shape);
        copy_overlaps(overlaps, local, part);
        next += part.size_bytes();
      }
    }
    result = DenseTensor::allocate(to.dtype(), to.local_shape(mesh.rank()));
    return mesh.comm(dim).reduce_scatter(
        {.input = (in_place ? local : packed.view).bytes().first(total),
         .output = result.view.bytes(),
         .part_bytes = part_bytes,
         .dtype = to.dtype(),
         .op = op,
         .label = change_label(from.layout, to)});
  });
  return result;
}

/// Reduces the Partial on `dim` of the mesh. It scatters the result if that is a step towards
/// `target`, and else replicates it.
template <Communicator Comm>
PlacedTensor reduce_dim(const DeviceMesh<Comm>& mesh, std::size_t dim, const PlacedTensor& from,
                        const Layout& target) {
  Placements next = from.layout.placements();
  const ReduceOp op = std::get<Partial>(next[dim]).op;
  if (const auto cut = cut_dim(target.placements()[dim])) {
    const bool sole_cut = std::none_of(
        next.begin(), next.end(), [&](const Placement& other) { return cut_dim(other) == cut; });
    next[dim] = target.placements()[dim];
    if (sole_cut || (next == target.placements() && narrows(from.layout, target))) {
      const Layout to = with_placements(target, next);
      return {to, reduce_scatter_to(mesh, dim, op, from, to)};
    }
  }
  next[dim] = Replicate{};
  PlacedTensor result{with_placements(target, next), {}};
  run_or_abandon(mesh.comm(dim), [&] {
    result.local = narrow(mesh.rank(), from.layout, from.local.view, result.layout);
    return mesh.comm(dim).all_reduce({.bytes = result.local.view.bytes(),
                                      .dtype = target.dtype(),
                                      .op = op,
                                      .label = change_label(from.layout, result.layout)});
  });
  return result;
}

}  // namespace spillway::detail
