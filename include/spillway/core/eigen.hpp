// Eigen maps over tensor views. A map of a const view is read-only.
#pragma once

#include <complex>
#include <type_traits>

#include <Eigen/Core>

#include <spillway/core/tensor_view.hpp>

namespace spillway {

template <>
struct DTypeOf<Eigen::half> {
  static constexpr DType value = DType::f16;
};
template <>
struct DTypeOf<Eigen::bfloat16> {
  static constexpr DType value = DType::bf16;
};
template <>
struct DTypeOf<std::complex<float>> {
  static constexpr DType value = DType::c64;
};

namespace detail {
template <class T, class Byte, int Rows>
using RowMajorMap =
    Eigen::Map<std::conditional_t<std::is_const_v<Byte>,
                                  const Eigen::Matrix<T, Rows, Eigen::Dynamic, Eigen::RowMajor>,
                                  Eigen::Matrix<T, Rows, Eigen::Dynamic, Eigen::RowMajor>>>;
}  // namespace detail

/// A row-major matrix: dim 0 by all the others. A vector or a scalar is one row.
template <class T, class Byte>
detail::RowMajorMap<T, Byte, Eigen::Dynamic> as_matrix(const BasicTensorView<Byte>& view) {
  const Shape& shape = view.shape();
  const bool one_row = shape.rank() < 2;
  return {view.template as<T>().data(), one_row ? 1 : shape[0], shape.elements(one_row ? 0 : 1)};
}

/// All the elements as one row vector, which is what `matrix.rowwise()` adds.
template <class T, class Byte>
detail::RowMajorMap<T, Byte, 1> as_vector(const BasicTensorView<Byte>& view) {
  return {view.template as<T>().data(), view.shape().elements()};
}

}  // namespace spillway
