#pragma once

#include <cstddef>
#include <span>
#include <type_traits>

#include <spillway/core/bytes.hpp>
#include <spillway/core/dtype.hpp>
#include <spillway/core/shape.hpp>

namespace spillway {

enum class DeviceKind { cpu, cuda };

struct Device {
  DeviceKind kind = DeviceKind::cpu;
  int index = 0;

  friend constexpr bool operator==(const Device&, const Device&) = default;
};

/// A dense row-major tensor in memory that someone else owns.
template <class Byte>
class BasicTensorView {
  template <class T>
  using Like = std::conditional_t<std::is_const_v<Byte>, const T, T>;

 public:
  BasicTensorView(Like<void>* data, DType dtype, Shape shape, Device device = {})
      : data_(static_cast<Byte*>(data)),
        size_bytes_(dtype.bytes(shape.elements())),
        dtype_(dtype),
        shape_(shape),
        device_(device) {}

  template <class Other>
    requires(std::is_const_v<Byte> && !std::is_const_v<Other>)
  BasicTensorView(const BasicTensorView<Other>& other)
      : BasicTensorView(other.data(), other.dtype(), other.shape(), other.device()) {}

  Byte* data() const { return data_; }
  std::size_t size_bytes() const { return size_bytes_; }
  const DType& dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  Device device() const { return device_; }

  /// The bytes of a host tensor.
  std::span<Byte> bytes() const {
    if (device_.kind != DeviceKind::cpu) {
      detail::fail(Errc::invalid_argument, "a tensor on device ", device_.index,
                   " cannot be read from the host; copy it there first");
    }
    return {data_, size_bytes_};
  }

  /// The elements of a host tensor. Throws `mismatch` unless T is its type.
  template <class T>
  std::span<Like<T>> as() const {
    if (dtype_ != dtype_of<T>) {
      detail::fail(Errc::mismatch, "a tensor of ", dtype_.name(), " cannot be viewed as ",
                   dtype_of<T>.name());
    }
    if (!detail::is_aligned(data_, alignof(T))) {
      detail::fail(Errc::invalid_argument, "a tensor of ", dtype_.name(), " must be aligned to ",
                   alignof(T), " bytes");
    }
    return {reinterpret_cast<Like<T>*>(bytes().data()), size_bytes_ / sizeof(T)};
  }

 private:
  Byte* data_;
  std::size_t size_bytes_;
  DType dtype_;
  Shape shape_;
  Device device_;
};

using TensorView = BasicTensorView<std::byte>;
using ConstTensorView = BasicTensorView<const std::byte>;

}  // namespace spillway
