// Which rank holds which elements. Pure arithmetic: no communicator and no data.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include <spillway/core/dtype.hpp>
#include <spillway/shard/cut.hpp>
#include <spillway/shard/detail/index_runs.hpp>
#include <spillway/shard/placement.hpp>

// In its debug mode, libstdc++'s vector is not for constant expressions.
#ifdef _GLIBCXX_DEBUG
#define SPILLWAY_VECTOR_CONSTEXPR
#else
#define SPILLWAY_VECTOR_CONSTEXPR constexpr
#endif

namespace spillway {

/// A box of the whole tensor, and where it starts in a rank's local tensor.
struct LayoutPiece {
  Box box{};
  Shape local_offsets{};

  friend constexpr bool operator==(const LayoutPiece&, const LayoutPiece&) = default;
};

class Layout;
/// "f32 [8, 2] as [S(0), R] on mesh [2, 2]"
inline std::string to_string(const Layout& layout);

/// A tensor placed on a mesh. Ranks fill the mesh row-major. No cut splits a block of the type.
class Layout {
 public:
  constexpr Layout(DType dtype, const Shape& shape, const Shape& mesh, const Placements& placements)
      : dtype_(dtype), shape_(shape), mesh_(mesh), placements_(placements) {
    detail::check_mesh_shape(mesh);
    static_cast<void>(dtype.bytes(shape.elements()));
    if (placements.size() != mesh.rank()) refuse("give one placement for each dim of the mesh");
    check_partials();
    for (std::size_t mesh_dim = mesh.rank(); mesh_dim-- > 0;) add_cut(mesh_dim);
    check_fused_cuts_come_first();
  }

  constexpr const DType& dtype() const { return dtype_; }
  constexpr const Shape& shape() const { return shape_; }
  constexpr const Shape& mesh_shape() const { return mesh_; }
  /// With every `dim` counted from the front.
  constexpr const Placements& placements() const { return placements_; }
  constexpr int ranks() const { return static_cast<int>(mesh_.elements()); }

  constexpr Shape local_shape(int rank) const { return bounds(rank, false).sizes; }
  constexpr std::size_t local_bytes(int rank) const {
    return dtype_.bytes(local_shape(rank).elements());
  }

  /// What `rank` holds. On a dim where that is empty, the offset is the dim's whole size. Throws if
  /// a cut by sections leaves the rank several boxes.
  constexpr Box box(int rank) const { return bounds(rank, true); }

  /// The boxes that `rank` holds, none of them empty.
  SPILLWAY_VECTOR_CONSTEXPR std::vector<LayoutPiece> pieces(int rank) const {
    const Shape local = local_shape(rank);
    if (local.elements() == 0) return {};
    Shape origin = local;
    for (std::size_t dim = 0; dim < local.rank(); ++dim) origin = origin.with(dim, 0);
    std::vector<LayoutPiece> pieces{{{origin, local}, origin}};
    for (std::size_t dim = 0; dim < local.rank(); ++dim) {
      const std::vector<IndexRange> held = runs(rank, dim);
      std::vector<LayoutPiece> finer;
      for (const LayoutPiece& piece : pieces) {
        std::int64_t at = 0;
        for (const IndexRange& run : held) {
          const Box box{piece.box.offsets.with(dim, run.begin),
                        piece.box.sizes.with(dim, run.size())};
          finer.push_back({box, piece.local_offsets.with(dim, at)});
          at += run.size();
        }
      }
      pieces.swap(finer);
    }
    return pieces;
  }

  /// The indices of `dim` that `rank` holds, in order, with no run empty or touching the next.
  SPILLWAY_VECTOR_CONSTEXPR std::vector<IndexRange> runs(int rank, std::size_t dim) const {
    check_rank(rank);
    std::vector<IndexRange> held;
    if (shape_[dim] != 0) held.push_back({0, shape_[dim]});
    for (const Cut& made : cuts()) {
      if (made.dim != dim) continue;
      std::int64_t size = 0;
      for (const IndexRange& run : held) size += run.size();
      std::vector<IndexRange> wanted = sections_of(made, size);
      for (IndexRange& section : wanted) section = part_of(section, made, rank);
      held = detail::runs_at(held, wanted);
    }
    return held;
  }

  /// The lowest rank that holds the same data as `rank`. To count or save replicas once, take only
  /// the ranks that are their own.
  constexpr int first_replica(int rank) const {
    check_rank(rank);
    for (std::size_t dim = 0; dim < mesh_.rank(); ++dim) {
      if (std::holds_alternative<Replicate>(placements_[dim])) {
        rank = detail::mesh_neighbour(mesh_, rank, dim, 0);
      }
    }
    return rank;
  }

  friend constexpr bool operator==(const Layout&, const Layout&) = default;

 private:
  struct Cut {
    std::size_t mesh_dim = 0;
    std::size_t dim = 0;
    std::int64_t unit = 1;
    bool by_sections = false;

    friend constexpr bool operator==(const Cut&, const Cut&) = default;
  };

  template <class... Why>
  [[noreturn]] void refuse(const Why&... why) const {
    detail::fail(Errc::invalid_argument, "cannot lay out ", to_string(*this), ": ", why...);
  }

  constexpr void check_rank(int rank) const {
    if (rank < 0 || rank >= ranks()) refuse("it has no rank ", rank);
  }

  /// Reductions over different mesh dims must commute, which only sums and averages mix in.
  constexpr void check_partials() const {
    std::optional<ReduceOp> seen;
    for (const Placement& placement : placements_) {
      if (!std::holds_alternative<Partial>(placement)) continue;
      ReduceOp op = std::get<Partial>(placement).op;
      if (op == ReduceOp::avg) op = ReduceOp::sum;
      if (seen.value_or(op) != op) refuse("of the reductions, only sum and avg can be mixed");
      seen = op;
    }
  }

  /// The fewest indices of `dim` that make whole blocks.
  constexpr std::int64_t unit_of(std::size_t dim) const {
    const auto block = static_cast<std::int64_t>(dtype_.block_elements());
    if (shape_.elements(dim) % block != 0) {
      refuse("dim ", dim, " cannot be cut without splitting a block of ", block, " elements");
    }
    return block / std::gcd(block, shape_.elements(dim + 1));
  }

  constexpr void check_sections(const FusedShard& fused, const Cut& made) const {
    std::int64_t left = shape_[made.dim];
    for (const std::int64_t size : fused.sections) {
      if (size % made.unit != 0) refuse("a section of ", size, " would split a block");
      left = size < 0 || size > left ? -1 : left - size;
    }
    if (left != 0) refuse("the sections must add up to ", shape_[made.dim]);
  }

  /// Called from the last mesh dim to the first, and keeps `cuts_` in the order of cutting.
  constexpr void add_cut(std::size_t mesh_dim) {
    Placement& placement = placements_[mesh_dim];
    std::optional<int> dim = detail::cut_dim(placement);
    if (!dim) return;
    const auto dims = static_cast<int>(shape_.rank());
    if (*dim < -dims || *dim >= dims) refuse("the tensor has no dim ", *dim);
    if (*dim < 0) *dim += dims;
    detail::set_cut_dim(placement, *dim);
    Cut made{mesh_dim, static_cast<std::size_t>(*dim), unit_of(static_cast<std::size_t>(*dim))};

    std::size_t place = 0;
    if (std::holds_alternative<FusedShard>(placement)) {
      check_sections(std::get<FusedShard>(placement), made);
      made.by_sections = true;
    } else if (std::holds_alternative<StridedShard>(placement)) {
      const int factor = std::get<StridedShard>(placement).split_factor;
      if (factor < 1) refuse("a split factor must be positive");
      std::int64_t parts = 1;
      for (; place < cut_count_ && parts < factor; ++place) {
        if (cuts_[place].dim == made.dim) parts *= mesh_[cuts_[place].mesh_dim];
      }
      made.by_sections = parts != factor;
      if (made.by_sections) place = 0;
    }
    if (mesh_[mesh_dim] == 1) return;
    for (std::size_t at = cut_count_++; at > place; --at) cuts_[at] = cuts_[at - 1];
    cuts_[place] = made;
  }

  constexpr void check_fused_cuts_come_first() const {
    std::array<bool, Shape::max_rank> is_cut{};
    for (const Cut& made : cuts()) {
      if (is_cut[made.dim] && std::holds_alternative<FusedShard>(placements_[made.mesh_dim])) {
        refuse("a FusedShard must cut its dim first, so make the other cut a StridedShard");
      }
      is_cut[made.dim] = true;
    }
  }

  constexpr std::span<const Cut> cuts() const { return {cuts_.data(), cut_count_}; }

  constexpr IndexRange part_of(IndexRange range, const Cut& made, int rank) const {
    const IndexRange part = cut(range.size(), mesh_[made.mesh_dim],
                                detail::mesh_coordinate(mesh_, rank, made.mesh_dim), made.unit);
    return {range.begin + part.begin, range.begin + part.end};
  }

  SPILLWAY_VECTOR_CONSTEXPR std::vector<IndexRange> sections_of(const Cut& made,
                                                                std::int64_t size) const {
    std::vector<IndexRange> sections;
    const auto add = [&](std::int64_t length) {
      const std::int64_t begin = sections.empty() ? 0 : sections.back().end;
      sections.push_back({begin, begin + length});
    };
    const Placement& placement = placements_[made.mesh_dim];
    if (!made.by_sections) {
      add(size);
    } else if (std::holds_alternative<FusedShard>(placement)) {
      for (const std::int64_t length : std::get<FusedShard>(placement).sections) add(length);
    } else {
      const int count = std::get<StridedShard>(placement).split_factor;
      for (int i = 0; i < count && i < size; ++i) add(cut(size, count, i, made.unit).size());
    }
    return sections;
  }

  /// From the first run's start, and as long as all of them.
  SPILLWAY_VECTOR_CONSTEXPR IndexRange joined_runs(int rank, std::size_t dim,
                                                   bool must_be_one) const {
    const std::vector<IndexRange> held = runs(rank, dim);
    if (must_be_one && held.size() > 1) {
      refuse("rank ", rank, " holds several boxes, not one; ask for its pieces");
    }
    IndexRange range = held.empty() ? IndexRange() : IndexRange{held[0].begin, held[0].begin};
    for (const IndexRange& run : held) range.end += run.size();
    return range;
  }

  /// Allocates only for a cut by sections.
  constexpr Box bounds(int rank, bool must_be_one_box) const {
    check_rank(rank);
    std::array<std::int64_t, Shape::max_rank> offsets{};
    std::array<std::int64_t, Shape::max_rank> sizes{};
    for (std::size_t dim = 0; dim < shape_.rank(); ++dim) {
      IndexRange range{0, shape_[dim]};
      bool by_sections = false;
      for (const Cut& made : cuts()) {
        if (made.dim != dim) continue;
        by_sections = by_sections || made.by_sections;
        range = part_of(range, made, rank);
      }
      if (by_sections) range = joined_runs(rank, dim, must_be_one_box);
      offsets[dim] = range.size() == 0 ? shape_[dim] : range.begin;
      sizes[dim] = range.size();
    }
    return {Shape(std::span<const std::int64_t>(offsets.data(), shape_.rank())),
            Shape(std::span<const std::int64_t>(sizes.data(), shape_.rank()))};
  }

  DType dtype_;
  Shape shape_;
  Shape mesh_;
  Placements placements_;
  std::array<Cut, Shape::max_rank> cuts_{};
  std::size_t cut_count_ = 0;
};

inline std::string to_string(const Layout& layout) {
  return detail::concat(layout.dtype().name(), ' ', to_string(layout.shape()), " as ",
                        to_string(layout.placements()), " on mesh ",
                        to_string(layout.mesh_shape()));
}

/// The layout of a fully sharded parameter: FSDP cuts dim 0 of what tensor parallelism left. The
/// mesh is (..., dp, tp) with `tp_placement` and (..., dp) without. Earlier dims replicate.
constexpr Layout fully_shard_layout(DType dtype, const Shape& shape, const Shape& mesh,
                                    const std::optional<Placement>& tp_placement = std::nullopt) {
  const std::size_t needed = tp_placement ? 2 : 1;
  if (shape.rank() == 0) {
    detail::fail(Errc::invalid_argument,
                 "fully_shard_layout: a scalar has no dim 0; give it the shape [1]");
  }
  if (mesh.rank() < needed) {
    detail::fail(Errc::invalid_argument, "fully_shard_layout: the mesh needs at least ", needed,
                 " dims, but is ", to_string(mesh));
  }
  Placements placements(mesh.rank() - needed, Replicate{});
  placements.push_back(Shard{0});
  if (tp_placement) {
    const std::optional<int> dim = detail::cut_dim(*tp_placement);
    const auto tp = static_cast<int>(mesh[mesh.rank() - 1]);
    if (dim && *dim % static_cast<int>(shape.rank()) == 0 && tp > 1) {
      placements[mesh.rank() - 2] = Placement(StridedShard{0, tp});
    }
    placements.push_back(*tp_placement);
  }
  return {dtype, shape, mesh, placements};
}

}  // namespace spillway

#undef SPILLWAY_VECTOR_CONSTEXPR
