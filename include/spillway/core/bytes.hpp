// Byte counts: literals, parsing, printing and alignment arithmetic.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <limits>
#include <string>
#include <string_view>

#include <spillway/core/error.hpp>

namespace spillway {

/// A budget or quota with no limit.
inline constexpr std::size_t unlimited = std::numeric_limits<std::size_t>::max();

inline namespace literals {
constexpr std::size_t operator""_KiB(unsigned long long count) { return count << 10; }
constexpr std::size_t operator""_MiB(unsigned long long count) { return count << 20; }
constexpr std::size_t operator""_GiB(unsigned long long count) { return count << 30; }
}  // namespace literals

namespace detail {

constexpr std::uint64_t round_down(std::uint64_t value, std::uint64_t unit) {
  return value - value % unit;
}
constexpr std::uint64_t round_up(std::uint64_t value, std::uint64_t unit) {
  return round_down(value + unit - 1, unit);
}
inline bool is_aligned(const void* address, std::size_t alignment) {
  return reinterpret_cast<std::uintptr_t>(address) % alignment == 0;
}

/// Bytes in a lower-case unit such as "mib", or 0 if it is not one.
constexpr std::uint64_t unit_bytes(std::string_view unit) {
  if (unit.empty() || unit == "b" || unit == "byte" || unit == "bytes") return 1;
  const std::size_t power = std::string_view("kmgt").find(unit.front());
  const std::string_view rest = unit.substr(1);
  const bool binary = rest.empty() || rest == "i" || rest == "ib";
  if (power == std::string_view::npos || (!binary && rest != "b")) return 0;
  std::uint64_t bytes = 1;
  for (std::size_t i = 0; i <= power; ++i) bytes *= binary ? 1024 : 1000;
  return bytes;
}

}  // namespace detail

/// Reads "256MiB", "256 mb", "1.5G", "4096" or "unlimited". KiB, MiB, GiB, TiB and bare K, M, G, T
/// are binary; KB, MB, GB, TB are decimal; case is ignored. A part of a byte is dropped.
inline std::size_t parse_bytes(std::string_view text) {
  const auto refuse = [&](const char* why) {
    detail::fail(Errc::invalid_argument, "cannot read '", text, "' as a size: ", why);
  };
  constexpr std::string_view blanks = " \t\r\n";
  const auto trimmed = [&](std::string_view part) {
    const std::size_t first = part.find_first_not_of(blanks);
    if (first == std::string_view::npos) return std::string_view();
    return part.substr(first, part.find_last_not_of(blanks) + 1 - first);
  };
  std::string lower(trimmed(text));
  for (char& c : lower) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  if (lower == "unlimited") return unlimited;

  const std::string_view all = lower;
  const std::string_view number = all.substr(0, all.find_first_not_of("0123456789."));
  const std::uint64_t unit = detail::unit_bytes(trimmed(all.substr(number.size())));
  if (unit == 0 || number.empty() || number == "." || number.find('.') != number.rfind('.')) {
    refuse("write a number and a unit, such as 256MiB, 1.5G or 500MB, or 'unlimited'");
  }
  const std::string_view whole = number.substr(0, number.find('.'));
  std::uint64_t fraction = 0;  // Horner's rule from the last digit: exact, unlike a double.
  for (std::size_t i = number.size(); i > whole.size() + 1; --i) {
    fraction = (fraction + static_cast<std::uint64_t>(number[i - 1] - '0') * unit) / 10;
  }
  std::uint64_t bytes = 0;
  for (const char digit : whole) {
    const std::uint64_t added = static_cast<std::uint64_t>(digit - '0') * unit;
    if (bytes > (unlimited - unit - added) / 10) refuse("it is too large");
    bytes = bytes * 10 + added;
  }
  return bytes + fraction;
}

/// "513 B", "64 MiB", "1.5 GiB" or "unlimited", rounded to a tenth of the unit.
inline std::string format_bytes(std::uint64_t bytes) {
  if (bytes == unlimited) return "unlimited";
  constexpr std::array units{" B", " KiB", " MiB", " GiB", " TiB"};
  std::size_t power = 0;
  auto value = static_cast<double>(bytes);
  for (; value >= 1024 && power + 1 < units.size(); ++power) value /= 1024;
  const auto tenths = static_cast<std::uint64_t>(value * 20 + 1) / 2;
  if (tenths % 10 == 0) return detail::concat(tenths / 10, units[power]);
  return detail::concat(tenths / 10, '.', tenths % 10, units[power]);
}

}  // namespace spillway
