// Moves a tensor's boxes from the ranks that hold them to the ranks that want them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include <spillway/comm/detail/tell_others.hpp>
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
  copy_overlaps(overlaps_of(held_runs(from, rank), held_runs(to, rank)), local, result.view);
  return result;
}

/// One all-to-all, in which each element travels only to the ranks that want it. Of the ranks that
/// hold an element, `serves(sender, receiver)` picks one.
template <Communicator Comm, class Serves>
DenseTensor move_boxes(const Comm& comm, const Layout& from, const ConstTensorView& local,
                       const Layout& to, std::string_view label, Serves serves) {
  return run_or_abandon(comm, [&] {
    const int rank = comm.rank();
    const HeldRuns held = held_runs(from, rank);
    const HeldRuns wanted = held_runs(to, rank);
    std::vector<Parcel<const std::byte>> outgoing;
    std::vector<Parcel<std::byte>> incoming;
    DenseTensor result = DenseTensor::allocate(to.dtype(), to.local_shape(rank));
    if (serves(rank, rank)) copy_overlaps(overlaps_of(held, wanted), local, result.view);
    std::vector<std::span<const std::byte>> send(static_cast<std::size_t>(comm.size()));
    std::vector<std::span<std::byte>> receive(send.size());
    for (int peer = 0; peer < comm.size(); ++peer) {
      const auto index = static_cast<std::size_t>(peer);
      if (peer != rank && serves(rank, peer)) {
        outgoing.emplace_back(local, overlaps_of(held, held_runs(to, peer)),
                              &Overlap::from_offsets);
        outgoing.back().copy();
        send[index] = outgoing.back().bytes();
      }
      if (peer != rank && serves(peer, rank)) {
        incoming.emplace_back(result.view, overlaps_of(held_runs(from, peer), wanted),
                              &Overlap::to_offsets);
        receive[index] = incoming.back().bytes();
      }
    }
    comm.wait(comm.all_to_all({.send = send, .receive = receive, .label = label}));
    for (const auto& parcel : incoming) parcel.copy();
    return result;
  });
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
  return move_boxes(mesh.comm(), from.layout, from.local.view, to, change_label(from.layout, to),
                    serves);
}

}  // namespace spillway::detail
