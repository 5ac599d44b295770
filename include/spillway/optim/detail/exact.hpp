// Arithmetic that neither the program's flags, such as -ffast-math, nor a thread's floating-point
// mode can change. A header is compiled with its user's flags, so each result is hidden from the
// compiler behind an empty `asm`.
#pragma once

#include <bit>
#include <cfenv>
#include <cmath>
#include <cstdint>

#include <spillway/version.hpp>

namespace spillway::detail {

/// Spelled in bits, since -ffinite-math-only takes the usual way for a mistake.
inline constexpr double infinite = std::bit_cast<double>(std::uint64_t{0x7FF} << 52);

inline std::uint64_t bits_of(double value) {
  auto bits = std::bit_cast<std::uint64_t>(value);
  __asm__("" : "+r"(bits));
  return bits;
}
inline bool is_finite(double value) { return bits_of(value) << 1 < std::uint64_t{0x7FF} << 53; }
inline bool is_nan(double value) { return bits_of(value) << 1 > std::uint64_t{0x7FF} << 53; }

/// While it lives, this thread rounds to nearest and traps nothing.
class FloatMode {
 public:
  /// Some CPUs take over ten times as long on subnormal numbers, and moments decay into them.
  enum class Subnormals { kept, zero };

  explicit FloatMode(Subnormals subnormals = Subnormals::kept) {
    [[maybe_unused]] const bool flush = subnormals == Subnormals::zero;
#if defined(__x86_64__)
    __asm__ volatile("stmxcsr %0" : "=m"(saved_));
    set(flush ? 0x9FC0 : 0x1F80);
#elif defined(__aarch64__)
    __asm__ volatile("mrs %0, fpcr" : "=r"(saved_));
    set(flush ? 1 << 24 : 0);
#else
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
#endif
  }
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;
  ~FloatMode() { set(saved_); }

 private:
#if defined(__x86_64__)
  static void set(std::uint32_t mode) { __asm__ volatile("ldmxcsr %0" : : "m"(mode) : "memory"); }
  std::uint32_t saved_ = 0;
#elif defined(__aarch64__)
  static void set(std::uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
  std::uint64_t saved_ = 0;
#else
  static void set(const std::fenv_t& mode) { std::fesetenv(&mode); }
  std::fenv_t saved_{};
#endif
};

/// A number, or a vector of them, on which each operation is rounded once and in the order written.
/// `Lanes` has its `Value` and `Scalar` types, `spread`, `hide`, `divide` and `take_root`.
template <class Lanes>
struct Exact {
  using Value = typename Lanes::Value;

  Value value;

  [[gnu::always_inline]] Exact()
      : value{} {}  // Were it defaulted, nvcc would compile it for the device.
  [[gnu::always_inline]] Exact(typename Lanes::Scalar each) {
    Lanes::spread(value, each);
    hide();
  }
  // With these it is returned in memory, whatever vector registers the build has.
  [[gnu::always_inline]] Exact(const Exact& other) : value(other.value) {}
  Exact& operator=(const Exact&) = default;

  [[gnu::always_inline]] friend Exact operator+(const Exact& a, const Exact& b) {
    return hidden(a.value + b.value);
  }
  [[gnu::always_inline]] friend Exact operator-(const Exact& a, const Exact& b) {
    return hidden(a.value - b.value);
  }
  [[gnu::always_inline]] friend Exact operator*(const Exact& a, const Exact& b) {
    return hidden(a.value * b.value);
  }
  [[gnu::always_inline]] friend Exact operator/(const Exact& a, const Exact& b) {
    Exact quotient = a;
    Lanes::divide(quotient.value, b.value);
    return quotient;
  }
  [[gnu::always_inline]] friend Exact sqrt(const Exact& a) {
    Exact root = a;
    Lanes::take_root(root.value);
    return root;
  }

 private:
  [[gnu::always_inline]] static Exact hidden(const Value& result) {
    Exact exact;
    exact.value = result;
    exact.hide();
    return exact;
  }
  [[gnu::always_inline]] void hide() {
#ifdef __OPTIMIZE__  // Otherwise each result goes through memory, and the call only costs time.
    Lanes::hide(value);
#endif
  }
};

struct OneDouble {
  using Scalar = double;
  using Value = double;

  /// It is volatile, so that the arithmetic stays within the life of a FloatMode.
  template <class Number>
  static void hide(Number& x) {
    __asm__ volatile("" : "+r"(x));
  }
  static void spread(double& to, double x) { to = x; }
  static void divide(double& x, double by) { hide(x /= by); }
  static void take_root(double& x) { hide(x = std::sqrt(x)); }
};

using ExactDouble = Exact<OneDouble>;

inline float to_float(const ExactDouble& number) {
  auto rounded = static_cast<float>(number.value);
  OneDouble::hide(rounded);
  return rounded;
}

}  // namespace spillway::detail
