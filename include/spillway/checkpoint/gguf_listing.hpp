#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include <spillway/core/dtype.hpp>
#include <spillway/core/shape.hpp>

namespace spillway {

struct GgufArray;

namespace detail::gguf {

/// GGUF's types of value, in the order of their numbers.
template <template <class> class Of>
using Types =
    std::variant<Of<std::uint8_t>, Of<std::int8_t>, Of<std::uint16_t>, Of<std::int16_t>,
                 Of<std::uint32_t>, Of<std::int32_t>, Of<float>, Of<bool>, Of<std::string>,
                 Of<GgufArray>, Of<std::uint64_t>, Of<std::int64_t>, Of<double>>;
template <class T>
using One = T;
template <class T>
using Many = std::vector<T>;

}  // namespace detail::gguf

struct GgufArray {
  /// A `std::vector` of one of `GgufValue`'s types.
  detail::gguf::Types<detail::gguf::Many> items{};
};

/// A `std::variant` of the integers of 8 to 64 bits, `float`, `double`, `bool`, `std::string` and
/// `GgufArray`.
using GgufValue = detail::gguf::Types<detail::gguf::One>;
using GgufMetadata = std::map<std::string, GgufValue, std::less<>>;

/// Writers differ in the type that they give a count. This takes any integer that `int64_t` holds.
inline std::optional<std::int64_t> integer_of(const GgufValue& value) {
  const auto convert = []<class T>(const T& held) -> std::optional<std::int64_t> {
    if constexpr (std::is_integral_v<T> && !std::is_same_v<T, bool>) {
      if (std::in_range<std::int64_t>(held)) return static_cast<std::int64_t>(held);
    }
    return std::nullopt;
  };
  return std::visit(convert, value);
}

struct GgufEntry {
  std::string name;
  DType dtype;               ///< Named as ggml names it: "f16", "q4_K", "iq2_xxs".
  Shape shape;               ///< Row-major, which is the reverse of ggml's order.
  std::uint32_t type = 0;    ///< Its `ggml_type`.
  std::size_t file = 0;      ///< An index into GgufListing::files.
  std::uint64_t offset = 0;  ///< From the start of that file.

  std::size_t size_bytes() const { return dtype.bytes(shape.elements()); }
};

struct GgufFile {
  std::filesystem::path path{};
  std::uint32_t version = 0;
  GgufMetadata metadata{};
};

/// What a model holds. Names are unique, and tensors are in order of file and then offset.
struct GgufListing {
  std::vector<GgufEntry> tensors{};
  std::vector<GgufFile> files{};

  /// The model's, which is that of its first file.
  const GgufMetadata& metadata() const { return files.at(0).metadata; }
};

}  // namespace spillway
