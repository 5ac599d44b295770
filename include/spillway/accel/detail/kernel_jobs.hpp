// What an accelerator with kernels is given to run. A job is a small value, whose call for one
// index is constexpr, which is how nvcc comes to compile it for the device.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include <spillway/core/detail/half.hpp>
#include <spillway/core/dtype.hpp>

namespace spillway::detail {

/// Device or pinned memory that a job uses.
struct KernelArray {
  void* data = nullptr;
  std::size_t bytes = 0;
  bool written = false;
};
using KernelArrays = std::array<KernelArray, 5>;

/// `acc.launch(job, count, arrays, stream)` queues `job(Ops{}, arrays, i)` for each i below
/// `count`. `Ops` has `add`, `multiply`, `divide` and `root` of floats, each rounded once as IEEE
/// 754 has it, and `widen` to a double.
template <class Acc>
concept RunsKernels = Acc::runs_kernels;

/// How the elements of an array of f32, bf16 or f16 are read and written.
class FloatFormat {
 public:
  static bool covers(const DType& dtype) {
    return dtype == DType::f32 || dtype == DType::bf16 || dtype == DType::f16;
  }
  explicit FloatFormat(const DType& dtype)
      : wide_(dtype == DType::f32), brain_(dtype == DType::bf16) {}

  constexpr float load(const KernelArray& from, std::size_t i) const {
    if (wide_) return static_cast<const float*>(from.data)[i];
    const std::uint16_t bits = static_cast<const std::uint16_t*>(from.data)[i];
    return brain_ ? Bf16{bits}.to_float() : F16{bits}.to_float();
  }
  constexpr void store(const KernelArray& to, std::size_t i, float value) const {
    if (wide_) return void(static_cast<float*>(to.data)[i] = value);
    static_cast<std::uint16_t*>(to.data)[i] = half_of(value);
  }
  constexpr std::uint16_t half_of(float value) const {
    return brain_ ? Bf16::from(value).bits : F16::from(value).bits;
  }

 private:
  bool wide_;
  bool brain_;
};

/// Adds the second array to the first, or for the first term widens it there.
struct AddTerm {
  FloatFormat total;
  FloatFormat term;
  bool first;

  template <class Ops>
  constexpr void operator()(Ops, const KernelArrays& arrays, std::size_t i) const {
    const float value = term.load(arrays[1], i);
    total.store(arrays[0], i, first ? value : Ops::add(total.load(arrays[0], i), value));
  }
};

}  // namespace spillway::detail
