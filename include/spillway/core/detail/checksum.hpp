#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include <spillway/core/detail/xxhash.hpp>

namespace spillway::detail {

/// XXH3-64 with seed 0, the same on every CPU and in every build.
inline std::uint64_t checksum(std::span<const std::byte> bytes) {
  return xxhash::hash(bytes.data(), bytes.size());
}
inline std::uint64_t checksum(std::string_view text) {
  return xxhash::hash(text.data(), text.size());
}

}  // namespace spillway::detail
