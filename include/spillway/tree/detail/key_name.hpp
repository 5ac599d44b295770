// The part of a tensor's path that comes from the key of a map.
#pragma once

#include <array>
#include <charconv>
#include <concepts>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>

#include <spillway/core/error.hpp>
#include <spillway/core/shape.hpp>

namespace spillway::detail {

/// Text that depends only on the key's value, so that it is the same on every rank, or nothing.
/// The items of a tuple or a range are joined by commas.
template <class Key>
std::optional<std::string> key_name(const Key& key) {
  std::optional<std::string> joined = "";
  [[maybe_unused]] auto join = [&, first = true](const auto& item) mutable {
    const std::optional<std::string> name = detail::key_name(item);
    if (!name) joined.reset();
    if (joined) *joined += concat(first ? "" : ",", *name);
    first = false;
  };
  if constexpr (std::is_convertible_v<const Key&, std::string_view> || std::is_integral_v<Key>) {
    return concat(key);
  } else if constexpr (std::is_enum_v<Key>) {
    return concat(+static_cast<std::underlying_type_t<Key>>(key));
  } else if constexpr (std::is_floating_point_v<Key>) {
    std::array<char, 64> digits{};
    return std::string(digits.data(), std::to_chars(digits.data(), &digits.back(), key).ptr);
  } else if constexpr (std::is_convertible_v<const Key&, std::string>) {
    return static_cast<std::string>(key);
  } else if constexpr (requires { std::string(to_string(key)); }) {
    return std::string(to_string(key));
  } else if constexpr (requires { std::begin(key); } && !requires { typename Key::hasher; }) {
    for (const auto& item : key) join(item);
    return joined;
  } else if constexpr (requires { std::tuple_size<Key>::value, std::get<0>(key); }) {
    std::apply([&](const auto&... items) { (join(items), ...); }, key);
    return joined;
  } else {
    return std::nullopt;
  }
}

}  // namespace spillway::detail
