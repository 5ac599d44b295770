// Combines the ranks' terms of a reduction, one after another.
#pragma once

#include <cstddef>
#include <cstring>
#include <span>
#include <type_traits>

#include <spillway/core/reduce.hpp>

namespace spillway::detail {

/// The type of a running total: 16-bit floats are combined as floats, and rounded once.
template <class T>
using Total = std::conditional_t<std::is_arithmetic_v<T>, T, float>;

template <class T>
constexpr Total<T> as_total(T value) {
  if constexpr (std::is_arithmetic_v<T>) {
    return value;
  } else {
    return value.to_float();
  }
}

/// Calls `update(to[i], from[i])` on unaligned arrays. They may start at one address if `To` is no
/// larger than `From`. Whole blocks in local arrays vectorise at -O2.
template <class To, class From, class Update>
void update_elements(std::byte* to, const std::byte* from, std::size_t count, Update update) {
  const auto run = [&]<std::size_t Block>(std::size_t at) {
    for (; at + Block <= count; at += Block) {
      To a[Block];
      From b[Block];
      std::memcpy(a, to + at * sizeof(To), sizeof a);
      std::memcpy(b, from + at * sizeof(From), sizeof b);
      for (std::size_t i = 0; i < Block; ++i) update(a[i], b[i]);
      std::memcpy(to + at * sizeof(To), a, sizeof a);
    }
    return at;
  };
  run.template operator()<1>(run.template operator()<16 / sizeof(From)>(0));
}

struct Fold {
  DType dtype = DType::f32;
  ReduceOp op = ReduceOp::sum;
  bool accumulate = false;

  /// The max of bytes is their OR, and the min their AND.
  const DType& element() const { return dtype == DType::boolean ? DType::u8 : dtype; }

  /// `total` has room for twice the bytes of a term.
  void start(std::byte* total, std::span<const std::byte> term) const {
    visit_arithmetic(element(), [&]<class T>(T) {
      if constexpr (std::is_arithmetic_v<T>) {
        std::memcpy(total, term.data(), term.size());
      } else {
        update_elements<float, T>(total, term.data(), term.size() / sizeof(T),
                                  [](float& a, T b) { a = b.to_float(); });
      }
    });
  }

  void add(std::byte* total, std::span<const std::byte> term) const {
    visit_arithmetic(element(), [&]<class T>(T) {
      using Wide = Total<T>;
      const auto apply = [&](auto update) {
        update_elements<Wide, T>(total, term.data(), term.size() / sizeof(T), update);
      };
      // A comparison with a NaN is false, so a NaN term is taken and a NaN total is kept.
      constexpr auto is_nan = [](Wide a) { return a != a; };  // NOLINT(misc-redundant-expression)
      if (op == ReduceOp::max) {
        apply([=](Wide& a, T b) { a = is_nan(a) || a > as_total(b) ? a : as_total(b); });
      } else if (op == ReduceOp::min) {
        apply([=](Wide& a, T b) { a = is_nan(a) || a < as_total(b) ? a : as_total(b); });
      } else {
        apply([](Wide& a, T b) { a = sum_of(a, as_total(b)); });
      }
    });
  }

  /// Spoils `total`.
  void finish(std::byte* total, std::size_t terms, std::span<std::byte> output) const {
    visit_arithmetic(element(), [&]<class T>(T) {
      using Wide = Total<T>;
      const std::size_t count = output.size() / sizeof(T);
      if constexpr (std::is_floating_point_v<Wide>) {
        const auto divide = [by = static_cast<Wide>(terms)](Wide& a, Wide b) { a = b / by; };
        if (op == ReduceOp::avg) update_elements<Wide, Wide>(total, total, count, divide);
      }
      if constexpr (!std::is_arithmetic_v<T>) {
        update_elements<T, float>(total, total, count, [](T& a, float b) { a = T::from(b); });
      }
    });
    if (accumulate) {
      add_elements(dtype, output, {total, output.size()});
    } else {
      std::memcpy(output.data(), total, output.size());
    }
  }
};

}  // namespace spillway::detail
