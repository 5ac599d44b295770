#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include <spillway/core/error.hpp>

namespace spillway {

/// An element type. Elements are stored in blocks, of one element for all but quantised types, so
/// an engine describes its own as `DType("q4_0", 32, 18)`.
class DType {
 public:
  static constexpr std::size_t max_name_size = 15;

  constexpr DType(std::string_view name, std::uint32_t block_elements, std::uint32_t block_bytes)
      : block_elements_(block_elements), block_bytes_(block_bytes) {
    if (name.empty() || name.size() > max_name_size || block_elements == 0 || block_bytes == 0) {
      detail::fail(Errc::invalid_argument, "DType '", name, "': it needs a name of 1 to ",
                   max_name_size, " characters and a block of at least one element and one byte");
    }
    for (std::size_t i = 0; i < name.size(); ++i) name_[i] = name[i];
  }

  /// Valid as long as this object.
  constexpr std::string_view name() const { return name_.data(); }
  constexpr std::size_t block_elements() const { return block_elements_; }
  constexpr std::size_t block_bytes() const { return block_bytes_; }

  /// The size of `elements` elements, which must fill whole blocks.
  constexpr std::size_t bytes(std::int64_t elements) const {
    if (elements < 0 || elements % block_elements_ != 0) {
      detail::fail(Errc::invalid_argument, elements, " elements of ", name(),
                   " do not fill whole blocks of ", block_elements_);
    }
    const std::int64_t blocks = elements / block_elements_;
    if (blocks > INT64_MAX / 2 / block_bytes_) {
      detail::fail(Errc::invalid_argument, elements, " elements of ", name(), " are too many");
    }
    return static_cast<std::size_t>(blocks) * block_bytes_;
  }

  friend constexpr bool operator==(const DType&, const DType&) = default;

  static const DType f64, f32, f16, bf16, c64;
  static const DType f8_e4m3, f8_e5m2, f8_e4m3fnuz, f8_e5m2fnuz, f8_e8m0, f6_e2m3, f6_e3m2, f4;
  static const DType i64, i32, i16, i8, u64, u32, u16, u8, boolean;

 private:
  std::array<char, max_name_size + 1> name_{};
  std::uint32_t block_elements_;
  std::uint32_t block_bytes_;
};

inline constexpr DType DType::f64{"f64", 1, 8};
inline constexpr DType DType::f32{"f32", 1, 4};
inline constexpr DType DType::f16{"f16", 1, 2};
inline constexpr DType DType::bf16{"bf16", 1, 2};
inline constexpr DType DType::c64{"c64", 1, 8};
inline constexpr DType DType::f8_e4m3{"f8_e4m3", 1, 1};
inline constexpr DType DType::f8_e5m2{"f8_e5m2", 1, 1};
inline constexpr DType DType::f8_e4m3fnuz{"f8_e4m3fnuz", 1, 1};
inline constexpr DType DType::f8_e5m2fnuz{"f8_e5m2fnuz", 1, 1};
inline constexpr DType DType::f8_e8m0{"f8_e8m0", 1, 1};
inline constexpr DType DType::f6_e2m3{"f6_e2m3", 4, 3};
inline constexpr DType DType::f6_e3m2{"f6_e3m2", 4, 3};
inline constexpr DType DType::f4{"f4", 2, 1};
inline constexpr DType DType::i64{"i64", 1, 8};
inline constexpr DType DType::i32{"i32", 1, 4};
inline constexpr DType DType::i16{"i16", 1, 2};
inline constexpr DType DType::i8{"i8", 1, 1};
inline constexpr DType DType::u64{"u64", 1, 8};
inline constexpr DType DType::u32{"u32", 1, 4};
inline constexpr DType DType::u16{"u16", 1, 2};
inline constexpr DType DType::u8{"u8", 1, 1};
inline constexpr DType DType::boolean{"bool", 1, 1};

/// Maps a C++ type to its DType. Specialise it for your own: `static constexpr DType value = ...`.
template <class T>
struct DTypeOf;

template <class T>
  requires std::is_arithmetic_v<T> && (sizeof(T) <= 8)
struct DTypeOf<T> {
  static constexpr DType value = [] {
    constexpr bool is_signed = std::is_signed_v<T>;
    if (std::is_same_v<T, bool>) return DType::boolean;
    if (std::is_floating_point_v<T>) return sizeof(T) == 8 ? DType::f64 : DType::f32;
    if (sizeof(T) == 8) return is_signed ? DType::i64 : DType::u64;
    if (sizeof(T) == 4) return is_signed ? DType::i32 : DType::u32;
    if (sizeof(T) == 2) return is_signed ? DType::i16 : DType::u16;
    return is_signed ? DType::i8 : DType::u8;
  }();
};

template <class T>
inline constexpr DType dtype_of = DTypeOf<std::remove_cv_t<T>>::value;

}  // namespace spillway
