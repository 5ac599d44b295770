// Vectors of floats, as wide as the CPU allows whatever flags the program was built with. They are
// spelled out because compilers do not vectorise a square root that might set errno.
#pragma once

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

#include <cmath>
#include <cstddef>
#include <cstring>
#include <span>

#include <spillway/core/detail/half.hpp>
#include <spillway/core/dtype.hpp>
#include <spillway/optim/detail/exact.hpp>

namespace spillway::detail {

// Vectors are passed by reference throughout: by value, the wide ones depend on the build's ABI.
// On x86, -ffast-math would turn a quotient or a root into an estimate, even that of an intrinsic.
struct FourLanes {
  using Scalar = float;
  using Value = float __attribute__((vector_size(16)));
  using Doubles = double __attribute__((vector_size(16)));

  template <class Vector>
  static void hide(Vector& x) {
#if defined(__x86_64__)
    __asm__("" : "+x"(x));
#elif defined(__aarch64__)
    __asm__("" : "+w"(x));
#else
    __asm__("" : "+m"(x));
#endif
  }

  static void spread(Value& to, float x) { to = Value{x, x, x, x}; }

  static void divide(Value& x, const Value& by) {
#if defined(__x86_64__)
    __asm__("divps {%1, %0|%0, %1}" : "+x"(x) : "x"(by));
#else
    hide(x /= by);
#endif
  }

  static void take_root(Value& x) {
#if defined(__x86_64__)
    __asm__("sqrtps %0, %0" : "+x"(x));
#elif defined(__aarch64__)
    hide(x = vsqrtq_f32(x));
#else
    for (int lane = 0; lane < 4; ++lane) x[lane] = std::sqrt(x[lane]);
    hide(x);
#endif
  }

  static void widen(Doubles& to, const float* from) {
    to = Doubles{double(from[0]), double(from[1])};
  }
};

#if defined(__x86_64__)
struct EightLanes {
  using Scalar = float;
  using Value = float __attribute__((vector_size(32)));
  using Doubles = double __attribute__((vector_size(32)));

  template <class Vector>
  [[gnu::target("avx2")]] static void hide(Vector& x) {
    __asm__("" : "+x"(x));
  }
  /// Written outside a function for AVX2, g++ would do this lane by lane, in every turn of a loop.
  [[gnu::target("avx2")]] static void spread(Value& to, float x) {
    to = Value{x, x, x, x, x, x, x, x};
  }
  [[gnu::target("avx2")]] static void divide(Value& x, const Value& by) {
    __asm__("vdivps {%1, %0, %0|%0, %0, %1}" : "+x"(x) : "x"(by));
  }
  [[gnu::target("avx2")]] static void take_root(Value& x) { __asm__("vsqrtps %0, %0" : "+x"(x)); }
  [[gnu::target("avx2")]] static void widen(Doubles& to, const float* from) {
    to = Doubles{double(from[0]), double(from[1]), double(from[2]), double(from[3])};
  }
};

template <class Body>
[[gnu::target("avx2"), gnu::flatten, gnu::noinline]] void run_with_avx2(const Body& body) {
  body(EightLanes{});
}
#endif

template <class Body>
[[gnu::flatten, gnu::noinline]] void run_with_four_lanes(const Body& body) {
  body(FourLanes{});
}

/// Calls `body(lanes)`, compiled once for each width. Being out of line, it stays within the life
/// of its caller's FloatMode.
template <class Body>
void run_widest(const Body& body) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) return run_with_avx2(body);
#endif
  run_with_four_lanes(body);
}

/// Calls `step(i)` for each index below `count`. Runs of a fixed length vectorise at -O2.
template <class Step>
void for_each_index(std::size_t count, Step step) {
  run_widest([=](auto) {
    constexpr std::size_t run = 16;
    std::size_t at = 0;
    for (; at + run <= count; at += run) {
      for (std::size_t i = 0; i < run; ++i) step(at + i);
    }
    for (; at < count; ++at) step(at);
  });
}

/// Elements of f32, bf16 or f16.
template <class Byte>
struct FloatArray {
  template <class T>
  using Like = std::conditional_t<std::is_const_v<Byte>, const T, T>;

  Byte* data = nullptr;
  DType dtype = DType::f32;

  /// The elements from `first` on as floats: where they lie, or else converted into `spare`.
  const float* widened(std::size_t first, std::span<float> spare) const {
    if (dtype == DType::f32) return at<float>(first);
    const auto convert = [to = spare.data(), count = spare.size()](const auto* from) {
      for_each_index(count, [=](std::size_t i) { to[i] = from[i].to_float(); });
    };
    dtype == DType::bf16 ? convert(at<Bf16>(first)) : convert(at<F16>(first));
    return spare.data();
  }

  /// Rounds `values` into the 16-bit elements from `first` on.
  void narrow(std::size_t first, std::span<const float> values) const {
    const auto convert = [from = values.data(), count = values.size()]<class Half>(Half* to) {
      for_each_index(count, [=](std::size_t i) { to[i] = Half::from(from[i]); });
    };
    dtype == DType::bf16 ? convert(at<Bf16>(first)) : convert(at<F16>(first));
  }

  /// Takes each 16-bit element from `first` on that is not the rounding of its value in `values`.
  void refresh(std::size_t first, std::span<float> values) const {
    const auto convert = [to = values.data(), count = values.size()]<class Half>(const Half* from) {
      for_each_index(count, [=](std::size_t i) {
        if (Half::from(to[i]).bits != from[i].bits) to[i] = from[i].to_float();
      });
    };
    dtype == DType::bf16 ? convert(at<Bf16>(first)) : convert(at<F16>(first));
  }

  template <class T>
  Like<T>* at(std::size_t index) const {
    return reinterpret_cast<Like<T>*>(data) + index;
  }
};

}  // namespace spillway::detail
