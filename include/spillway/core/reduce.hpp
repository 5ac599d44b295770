#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <type_traits>

#include <spillway/core/detail/half.hpp>
#include <spillway/core/dtype.hpp>

namespace spillway {

/// How the values of several ranks combine.
enum class ReduceOp { sum, avg, max, min };

namespace detail {

/// Calls `visit` with a value of the C++ type that holds `dtype`. Returns false if it is not a type
/// with arithmetic.
template <class Visit>
bool visit_arithmetic(const DType& dtype, Visit&& visit) {
  const auto as = [&](const DType& candidate, auto value) {
    return dtype == candidate && (visit(value), true);
  };
  return as(DType::f32, float{}) || as(DType::bf16, Bf16{}) || as(DType::f16, F16{}) ||
         as(DType::f64, double{}) || as(DType::i64, std::int64_t{}) ||
         as(DType::i32, std::int32_t{}) || as(DType::i16, std::int16_t{}) ||
         as(DType::i8, std::int8_t{}) || as(DType::u64, std::uint64_t{}) ||
         as(DType::u32, std::uint32_t{}) || as(DType::u16, std::uint16_t{}) ||
         as(DType::u8, std::uint8_t{});
}

/// Integers wrap round, and 16-bit floats are added as floats.
template <class T>
constexpr T sum_of(T a, T b) {
  if constexpr (std::is_floating_point_v<T>) {
    return a + b;
  } else if constexpr (std::is_integral_v<T>) {
    using Unsigned = std::make_unsigned_t<T>;
    return static_cast<T>(static_cast<Unsigned>(a) + static_cast<Unsigned>(b));
  } else {
    return T::from(a.to_float() + b.to_float());
  }
}

/// `total = combine(total, term)` for each element. The spans have one size and need no alignment.
template <class T, class Combine>
void combine_elements(std::span<std::byte> total, std::span<const std::byte> term,
                      Combine combine) {
  // Whole blocks in local arrays vectorise at -O2, which does not version loops for aliasing.
  // Wider ones stall: g++ may store them in halves, and load them whole.
  const auto run = [&]<std::size_t Count>(std::size_t at) {
    for (T a[Count], b[Count]; at + sizeof a <= total.size(); at += sizeof a) {
      std::memcpy(a, total.data() + at, sizeof a);
      std::memcpy(b, term.data() + at, sizeof b);
      for (std::size_t i = 0; i < Count; ++i) a[i] = combine(a[i], b[i]);
      std::memcpy(total.data() + at, a, sizeof a);
    }
    return at;
  };
  run.template operator()<1>(run.template operator()<16 / sizeof(T)>(0));
}

/// Adds `term` to `total`. Returns false if `dtype` has no arithmetic.
inline bool add_elements(const DType& dtype, std::span<std::byte> total,
                         std::span<const std::byte> term) {
  return visit_arithmetic(dtype, [&]<class T>(T) {
    combine_elements<T>(total, term, [](T a, T b) { return sum_of(a, b); });
  });
}

/// Whether a term of one type can be added to a total of another.
constexpr bool can_add_to(const DType& total, const DType& term) {
  return total == term || (total == DType::f32 && (term == DType::bf16 || term == DType::f16));
}

/// `total = combine(total, term)` for f32 totals and as many 16-bit terms.
template <class Combine>
void combine_halves(std::span<std::byte> total, const DType& term_dtype, const std::byte* term,
                    Combine combine) {
  const auto run = [&]<class Half, std::size_t Count>(std::size_t at) {
    float sums[Count];
    for (Half halves[Count]; (at + Count) * sizeof(float) <= total.size(); at += Count) {
      std::memcpy(sums, total.data() + at * sizeof(float), sizeof sums);
      std::memcpy(halves, term + at * sizeof(Half), sizeof halves);
      for (std::size_t i = 0; i < Count; ++i) sums[i] = combine(sums[i], halves[i].to_float());
      std::memcpy(total.data() + at * sizeof(float), sums, sizeof sums);
    }
    return at;
  };
  const auto run_all = [&]<class Half>(Half) {
    run.template operator()<Half, 1>(run.template operator()<Half, 8>(0));
  };
  term_dtype == DType::bf16 ? run_all(Bf16{}) : run_all(F16{});
}

/// Adds as many elements at `term` as `total` has, for types that `can_add_to` has passed. The
/// `first` term replaces what is there.
inline void add_term(const DType& dtype, std::span<std::byte> total, const DType& term_dtype,
                     const std::byte* term, bool first = false) {
  if (total.empty()) return;
  if (dtype == term_dtype && first) return void(std::memcpy(total.data(), term, total.size()));
  if (dtype == term_dtype) return void(add_elements(dtype, total, {term, total.size()}));
  if (first)
    return combine_halves(total, term_dtype, term, [](float, float value) { return value; });
  combine_halves(total, term_dtype, term, [](float sum, float more) { return sum + more; });
}

}  // namespace detail
}  // namespace spillway
