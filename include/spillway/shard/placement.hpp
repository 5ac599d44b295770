// What one dim of a mesh does to a tensor. A negative `dim` counts from the tensor's last.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <variant>

#include <spillway/core/error.hpp>
#include <spillway/core/reduce.hpp>
#include <spillway/core/shape.hpp>

namespace spillway {

/// Every rank holds the same data.
struct Replicate {
  friend constexpr bool operator==(const Replicate&, const Replicate&) = default;
};

/// Cuts `dim`. Where several mesh dims cut one tensor dim, each cuts what those before it left.
struct Shard {
  int dim = 0;

  friend constexpr bool operator==(const Shard&, const Shard&) = default;
};

/// Cuts `dim` after the later mesh dims that cut it into `split_factor` parts, as FSDP does after
/// tensor parallelism. Where there are none, it cuts each of `split_factor` equal sections.
struct StridedShard {
  int dim = 0;
  int split_factor = 1;

  friend constexpr bool operator==(const StridedShard&, const StridedShard&) = default;
};

/// Cuts each section of `dim` on its own, and joins a rank's pieces: `FusedShard{0, {8, 4, 4}}` for
/// q, k and v in one matrix. It must be the first cut of its dim.
struct FusedShard {
  int dim = 0;
  std::array<std::int64_t, 8> sections{};

  friend constexpr bool operator==(const FusedShard&, const FusedShard&) = default;
};

/// Every rank holds a term, and the tensor is their reduction.
struct Partial {
  ReduceOp op = ReduceOp::sum;

  friend constexpr bool operator==(const Partial&, const Partial&) = default;
};

using Placement = std::variant<Replicate, Shard, StridedShard, FusedShard, Partial>;

/// One placement for each mesh dim, held inline: `{Shard{0}, Replicate{}}`.
class Placements {
 public:
  constexpr Placements() = default;
  constexpr Placements(std::initializer_list<Placement> placements) {
    for (const Placement& placement : placements) push_back(placement);
  }
  constexpr Placements(std::size_t count, const Placement& placement) {
    while (size_ < count) push_back(placement);
  }

  constexpr void push_back(const Placement& placement) {
    if (size_ == items_.size()) {
      detail::fail(Errc::invalid_argument, "a mesh has at most ", items_.size(),
                   " dims, so there cannot be more placements");
    }
    items_[size_++] = placement;
  }

  constexpr std::size_t size() const { return size_; }
  constexpr const Placement* begin() const { return items_.data(); }
  constexpr const Placement* end() const { return items_.data() + size_; }
  constexpr const Placement& operator[](std::size_t dim) const { return items_[checked(dim)]; }
  constexpr Placement& operator[](std::size_t dim) { return items_[checked(dim)]; }

  friend constexpr bool operator==(const Placements&, const Placements&) = default;

 private:
  constexpr std::size_t checked(std::size_t dim) const {
    if (dim >= size_) {
      detail::fail(Errc::invalid_argument, "there are ", size_, " placements, so none for dim ",
                   dim);
    }
    return dim;
  }

  std::array<Placement, Shape::max_rank> items_{};
  std::size_t size_ = 0;
};

namespace detail {

/// The `dim` of a placement that cuts. g++ 12 cannot always evaluate std::get_if at compile time,
/// so the constexpr code here does without it.
constexpr std::optional<int> cut_dim(const Placement& placement) {
  if (std::holds_alternative<Shard>(placement)) return std::get<Shard>(placement).dim;
  if (std::holds_alternative<StridedShard>(placement)) return std::get<StridedShard>(placement).dim;
  if (std::holds_alternative<FusedShard>(placement)) return std::get<FusedShard>(placement).dim;
  return std::nullopt;
}

constexpr void set_cut_dim(Placement& placement, int dim) {
  if (std::holds_alternative<Shard>(placement)) std::get<Shard>(placement).dim = dim;
  if (std::holds_alternative<StridedShard>(placement)) std::get<StridedShard>(placement).dim = dim;
  if (std::holds_alternative<FusedShard>(placement)) std::get<FusedShard>(placement).dim = dim;
}

}  // namespace detail

/// "R", "S(0)", "SS(0,2)", "F(0,8,4,4)" or "P(sum)"
inline std::string to_string(const Placement& placement) {
  using detail::concat;
  if (const auto* shard = std::get_if<Shard>(&placement)) return concat("S(", shard->dim, ')');
  if (const auto* strided = std::get_if<StridedShard>(&placement)) {
    return concat("SS(", strided->dim, ',', strided->split_factor, ')');
  }
  if (const auto* fused = std::get_if<FusedShard>(&placement)) {
    std::string text = concat("F(", fused->dim);
    for (const std::int64_t size : fused->sections) text += size != 0 ? concat(',', size) : "";
    return text + ')';
  }
  if (const auto* partial = std::get_if<Partial>(&placement)) {
    constexpr std::array names{"P(sum)", "P(avg)", "P(max)", "P(min)"};
    return names.at(static_cast<std::size_t>(partial->op));
  }
  return "R";
}

/// "[S(0), R]"
inline std::string to_string(const Placements& placements) {
  std::string text;
  for (const Placement& placement : placements) {
    text += detail::concat(text.empty() ? "" : ", ", to_string(placement));
  }
  return detail::concat('[', text, ']');
}

}  // namespace spillway
