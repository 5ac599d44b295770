// Reduces Partials. All the mesh dims that change go in one collective, so that the terms are
// combined in the order of their ranks and rounded once, as on a 1-D mesh.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include <spillway/comm/detail/fold.hpp>
#include <spillway/comm/detail/tell_others.hpp>
#include <spillway/shard/detail/reshard.hpp>

namespace spillway::detail {

/// The mesh dims that are Partial in `from`, and are not in `to`.
inline std::vector<std::size_t> reduced_dims(const Layout& from, const Layout& to) {
  std::vector<std::size_t> dims;
  for (std::size_t dim = 0; dim < from.placements().size(); ++dim) {
    const Placement& placement = from.placements()[dim];
    if (std::holds_alternative<Partial>(placement) && placement != to.placements()[dim]) {
      dims.push_back(dim);
    }
  }
  return dims;
}

template <Communicator Comm>
class PartialReduction {
 public:
  PartialReduction(const DeviceMesh<Comm>& mesh, const PlacedTensor& from, const Layout& target)
      : mesh_(mesh), from_(from), target_(target) {}

  /// Scatters the result if that is a step towards the target, and else replicates it.
  PlacedTensor run() const {
    return run_or_abandon(mesh_.comm(), [&] {
      // A smaller group would keep a disagreement to itself.
      if (std::ssize(ranks_) != mesh_.size()) {
        mesh_.comm().wait(mesh_.comm().all_gather({.label = label_}));
      }
      const Comm& group = mesh_.joint_comm(dims_);
      return run_or_abandon(group, [&]() -> PlacedTensor {
        const bool mixed = std::any_of(dims_.begin(), dims_.end(),
                                       [&](std::size_t dim) { return op_of(dim) != op(); });
        if (mixed) return {replicated(), sum_and_average(group)};
        if (const std::optional<Layout> to = scattered()) return {*to, reduce_scatter(group, *to)};
        return {replicated(), all_reduce(group)};
      });
    });
  }

 private:
  ReduceOp op_of(std::size_t dim) const {
    return std::get<Partial>(from_.layout.placements()[dim]).op;
  }
  ReduceOp op() const { return op_of(dims_.front()); }
  const TensorView& local() const { return from_.local.view; }

  /// Those whose terms meet this rank's, in order.
  std::vector<int> group_ranks() const {
    std::vector<int> ranks{mesh_.rank()};
    for (const std::size_t dim : dims_) {
      for (const int rank : std::exchange(ranks, {})) {
        for (std::int64_t coordinate = 0; coordinate < mesh_.shape()[dim]; ++coordinate) {
          ranks.push_back(mesh_neighbour(mesh_.shape(), rank, dim, coordinate));
        }
      }
    }
    return ranks;
  }

  Layout replicated() const {
    Placements next = from_.layout.placements();
    for (const std::size_t dim : dims_) next[dim] = Replicate{};
    return with_placements(target_, next);
  }

  /// With the target's cuts in place of the Partials, if they divide what each rank holds.
  std::optional<Layout> scattered() const {
    Placements next = from_.layout.placements();
    bool sole_cuts = true;
    for (const std::size_t dim : dims_) {
      const std::optional<int> cut = cut_dim(target_.placements()[dim]);
      if (!cut) return std::nullopt;
      for (const Placement& other : next) sole_cuts = sole_cuts && cut_dim(other) != cut;
      next[dim] = target_.placements()[dim];
    }
    if (sole_cuts || (next == target_.placements() && narrows(from_.layout, target_))) {
      return with_placements(target_, next);
    }
    return std::nullopt;
  }

  DenseTensor reduce_scatter(const Comm& group, const Layout& to) const {
    const HeldRuns held = held_runs(from_.layout, mesh_.rank());
    std::vector<std::size_t> part_bytes;
    std::vector<std::pair<Shape, std::vector<Overlap>>> parts;
    std::size_t total = 0;
    bool in_place = true;  // Whether the parts already lie side by side.
    for (const int peer : ranks_) {
      parts.emplace_back(to.local_shape(peer), overlaps_of(held, held_runs(to, peer)));
      for (const Overlap& overlap : parts.back().second) {
        const auto run = contiguous_bytes(local(), overlap.from_offsets, overlap.sizes);
        in_place = in_place && run && run->data() == local().data() + total;
      }
      total += part_bytes.emplace_back(to.local_bytes(peer));
    }
    DenseTensor packed;
    if (!in_place) {
      packed = DenseTensor::allocate(DType::u8, {total});
      std::byte* next = packed.view.data();
      for (const auto& [shape, overlaps] : parts) {
        const TensorView part(next, to.dtype(), shape);
        copy_overlaps(overlaps, local(), part);
        next += part.size_bytes();
      }
    }
    DenseTensor result = DenseTensor::allocate(to.dtype(), to.local_shape(mesh_.rank()));
    group.wait(
        group.reduce_scatter({.input = (in_place ? local() : packed.view).bytes().first(total),
                              .output = result.view.bytes(),
                              .part_bytes = part_bytes,
                              .dtype = to.dtype(),
                              .op = op(),
                              .label = label_}));
    return result;
  }

  DenseTensor all_reduce(const Comm& group) const {
    DenseTensor result = DenseTensor::allocate(local().dtype(), local().shape());
    std::copy_n(local().data(), local().size_bytes(), result.view.data());
    group.wait(
        group.all_reduce({result.view.bytes(), local().dtype(), op(), label_, result.owner}));
    return result;
  }

  /// No collective divides by only some of its ranks, so this sums totals that are not rounded.
  DenseTensor sum_and_average(const Comm& group) const {
    std::size_t divisor = 1;
    for (const std::size_t dim : dims_) {
      if (op_of(dim) == ReduceOp::avg) divisor *= static_cast<std::size_t>(mesh_.shape()[dim]);
    }
    const Fold fold{local().dtype(), ReduceOp::avg};
    const DType wide = fold.dtype == DType::f64 ? DType::f64 : DType::f32;
    const DenseTensor total = DenseTensor::allocate(wide, local().shape());
    DenseTensor result = DenseTensor::allocate(fold.dtype, local().shape());
    if (local().size_bytes() != 0) fold.start(total.view.data(), local().bytes());
    group.wait(group.all_reduce({total.view.bytes(), wide, ReduceOp::sum, label_, total.owner}));
    fold.finish(total.view.data(), divisor, result.view.bytes());
    return result;
  }

  const DeviceMesh<Comm>& mesh_;
  const PlacedTensor& from_;
  const Layout& target_;
  std::vector<std::size_t> dims_ = reduced_dims(from_.layout, target_);
  std::vector<int> ranks_ = group_ranks();
  std::string label_ = change_label(from_.layout, target_);
};

}  // namespace spillway::detail
