#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include <spillway/core/error.hpp>

namespace spillway {

/// The sizes of a row-major tensor, held inline: `{768, 3072}`, or `{}` for a scalar.
class Shape {
 public:
  static constexpr std::size_t max_rank = 8;

  constexpr Shape() = default;

  template <std::integral... Sizes>
  constexpr Shape(Sizes... sizes)
      : Shape(std::span<const std::int64_t>(
            std::array<std::int64_t, sizeof...(Sizes)>{static_cast<std::int64_t>(sizes)...})) {}

  constexpr explicit Shape(std::span<const std::int64_t> sizes) : rank_(sizes.size()) {
    if (rank_ > max_rank) {
      detail::fail(Errc::invalid_argument, "a shape has at most ", max_rank, " dims, not ", rank_);
    }
    std::int64_t product = 1;  // Leaves out zeros, so that no partial product can overflow.
    for (std::size_t dim = 0; dim < rank_; ++dim) {
      const std::int64_t size = sizes_[dim] = sizes[dim];
      if (size < 0 || size > INT64_MAX / product) {
        detail::fail(Errc::invalid_argument, "dim ", dim, " of a shape is ", size, ", which is ",
                     size < 0 ? "negative" : "too large");
      }
      if (size != 0) product *= size;
    }
  }

  constexpr std::size_t rank() const { return rank_; }
  constexpr const std::int64_t* begin() const { return sizes_.data(); }
  constexpr const std::int64_t* end() const { return sizes_.data() + rank_; }

  constexpr std::int64_t operator[](std::size_t dim) const {
    if (dim >= rank_) {
      detail::fail(Errc::invalid_argument, "a shape of rank ", rank_, " has no dim ", dim);
    }
    return sizes_[dim];
  }

  /// The product of the sizes from `first_dim` on.
  constexpr std::int64_t elements(std::size_t first_dim = 0) const {
    std::int64_t product = 1;
    for (std::size_t dim = first_dim; dim < rank_; ++dim) product *= sizes_[dim];
    return product;
  }

  /// This shape with another size on one dim.
  constexpr Shape with(std::size_t dim, std::int64_t size) const {
    if ((*this)[dim] == size) return *this;
    auto sizes = sizes_;
    sizes[dim] = size;
    return Shape(std::span<const std::int64_t>(sizes.data(), rank_));
  }

  friend constexpr bool operator==(const Shape&, const Shape&) = default;

 private:
  std::array<std::int64_t, max_rank> sizes_{};
  std::size_t rank_ = 0;
};

/// "[768, 3072]"
inline std::string to_string(const Shape& shape) {
  std::string text;
  for (const std::int64_t size : shape) text += detail::concat(text.empty() ? "" : ", ", size);
  return detail::concat('[', text, ']');
}

}  // namespace spillway
