#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include <spillway/comm/detail/check_request.hpp>
#include <spillway/comm/detail/tell_others.hpp>
#include <spillway/comm/gather_values.hpp>
#include <spillway/shard/dense_tensor.hpp>
#include <spillway/shard/detail/reduce_partials.hpp>
#include <spillway/shard/detail/reshard.hpp>
#include <spillway/shard/device_mesh.hpp>
#include <spillway/shard/layout.hpp>

namespace spillway {

/// A tensor spread over a mesh, as one rank sees it. Copies share the local data.
///
/// Calls that move data take host tensors, block, and are collective over the mesh. They allocate
/// their result, and a packed copy of whatever they send or receive that is not contiguous.
/// If the ranks disagree on the tensor or the placements, every one of them throws.
template <Communicator Comm>
class DTensor {
 public:
  /// Gives each rank its part of `full`. Only the data of mesh rank `source` is read, though every
  /// rank gives the type and shape. With no source, each rank cuts its own, and none communicates.
  static DTensor distribute(const ConstTensorView& full, const DeviceMesh<Comm>& mesh,
                            const Placements& placements, std::optional<int> source = 0) {
    const auto check = [&] {
      const Layout to(full.dtype(), full.shape(), mesh.shape(), placements);
      const Layout from = detail::with_placements(to, {placements.size(), Replicate{}});
      check_partials("distribute", from, to);
      check_on_host("distribute", full);
      if (source) detail::check_rank("distribute", *source, static_cast<std::size_t>(mesh.size()));
      return std::pair(from, to);
    };
    const auto [from, to] = source ? detail::check_or_tell(mesh.comm(), check) : check();
    if (!source) return {mesh, to, detail::narrow(mesh.rank(), from, full, to)};
    const auto serves = [&](int sender, int) { return sender == *source; };
    const std::string label = detail::concat(to_string(to), " from rank ", *source);
    return {mesh, to, detail::move_boxes(mesh.comm(), from, full, to, label, serves)};
  }

  /// Takes `local` as this rank's part of a tensor of `shape`, with no copy and no communication.
  static DTensor from_local(DenseTensor local, const DeviceMesh<Comm>& mesh,
                            const Placements& placements, const Shape& shape) {
    const Layout layout(local.view.dtype(), shape, mesh.shape(), placements);
    check_local(layout, mesh.rank(), local.view.shape());
    return {mesh, layout, std::move(local)};
  }

  /// Collective: finds the shape from every rank's part, so uneven parts are right. If they do not
  /// follow the cutting rule, every rank throws `mismatch`.
  static DTensor from_local(DenseTensor local, const DeviceMesh<Comm>& mesh,
                            const Placements& placements) {
    const DType dtype = local.view.dtype();
    const std::vector<Shape> parts =
        gather_values(mesh.comm(), local.view.shape(),
                      detail::concat("from_local of ", dtype.name(), ' ', to_string(placements)));
    const Layout layout(dtype, joined_shape(parts, mesh.shape(), placements), mesh.shape(),
                        placements);
    for (int rank = 0; const Shape& part : parts) check_local(layout, rank++, part);
    return {mesh, layout, std::move(local)};
  }

  const DeviceMesh<Comm>& mesh() const { return mesh_; }
  const Layout& layout() const { return layout_; }
  const Shape& shape() const { return layout_.shape(); }
  const Placements& placements() const { return layout_.placements(); }
  const DenseTensor& local() const { return local_; }

  /// The same tensor under other placements. A Partial can be kept or reduced, but not made. If
  /// nothing changes, the result shares this one's data.
  DTensor redistribute(const Placements& target) const {
    const Layout to = detail::check_or_tell(mesh_.comm(), [&] {
      const Layout wanted = detail::with_placements(layout_, target);
      check_partials("redistribute", layout_, wanted);
      if (wanted != layout_) check_on_host("redistribute", local_.view);
      return wanted;
    });
    detail::PlacedTensor state{layout_, local_};
    if (!detail::reduced_dims(layout_, to).empty()) {
      state = detail::PartialReduction<Comm>(mesh_, state, to).run();
    }
    DenseTensor moved = detail::move_to(mesh_, state, to);
    moved.requires_grad = local_.requires_grad;
    return {mesh_, to, std::move(moved)};
  }

  /// The whole tensor, on every rank.
  DenseTensor full_tensor() const {
    return redistribute({placements().size(), Replicate{}}).local();
  }

 private:
  DTensor(const DeviceMesh<Comm>& mesh, const Layout& layout, DenseTensor local)
      : mesh_(mesh), layout_(layout), local_(std::move(local)) {}

  /// Before anything is sent, so that ranks with no data to read fail too. The message leaves out
  /// the device's index, which may differ by rank.
  static void check_on_host(const char* operation, const ConstTensorView& view) {
    if (view.device().kind == DeviceKind::cpu) return;
    detail::fail(Errc::invalid_argument, operation,
                 ": a tensor in device memory cannot be read from the host; copy it there first");
  }

  static void check_partials(const char* operation, const Layout& from, const Layout& to) {
    for (std::size_t dim = 0; dim < to.placements().size(); ++dim) {
      const Placement& target = to.placements()[dim];
      if (std::holds_alternative<Partial>(target) && target != from.placements()[dim]) {
        detail::fail(Errc::invalid_argument, operation, ": ", detail::change_label(from, to),
                     " would make a Partial; give each rank's term to from_local");
      }
      const auto* const partial = std::get_if<Partial>(&from.placements()[dim]);
      if (partial != nullptr && target != from.placements()[dim]) {
        detail::check_reduction(operation, from.dtype(), partial->op, {});
      }
    }
  }

  static void check_local(const Layout& layout, int rank, const Shape& part) {
    if (part != layout.local_shape(rank)) {
      detail::fail(Errc::mismatch, "from_local: rank ", rank, " has ", to_string(part),
                   ", but its part of ", to_string(layout), " is ",
                   to_string(layout.local_shape(rank)));
    }
  }

  /// Adds up each dim over the ranks that are at 0 on every mesh dim that does not cut it.
  static Shape joined_shape(const std::vector<Shape>& parts, const Shape& mesh,
                            const Placements& placements) {
    Shape shape = parts[0];
    const auto dims = static_cast<int>(shape.rank());
    for (std::size_t rank = 1; rank < parts.size(); ++rank) {
      if (parts[rank].rank() != shape.rank()) continue;
      for (int dim = 0; dim < dims; ++dim) {
        bool counts = true;
        for (std::size_t along = 0; along < std::min(mesh.rank(), placements.size()); ++along) {
          const std::optional<int> cut = detail::cut_dim(placements[along]);
          counts = counts &&
                   (cut == dim || cut == dim - dims ||
                    detail::mesh_coordinate(mesh, static_cast<std::int64_t>(rank), along) == 0);
        }
        const auto index = static_cast<std::size_t>(dim);
        if (counts) shape = shape.with(index, shape[index] + parts[rank][index]);
      }
    }
    return shape;
  }

  DeviceMesh<Comm> mesh_;
  Layout layout_;
  DenseTensor local_;
};

}  // namespace spillway
