// A saved tensor has a checksum for each chunk, so that a rank can verify a part of it.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>

#include <spillway/core/bytes.hpp>
#include <spillway/core/detail/checksum.hpp>

namespace spillway::detail {

/// For a checkpoint of `total_bytes`. Every rank reads the manifest, so this keeps its checksums
/// to about 4 MiB.
inline std::uint64_t checksum_chunk_bytes(std::uint64_t total_bytes) {
  return std::max<std::uint64_t>(64_KiB, std::bit_ceil(total_bytes >> 18));
}

/// The last may be short. No bytes at all make one empty chunk.
inline std::uint64_t chunk_count(std::uint64_t bytes, std::uint64_t chunk_bytes) {
  return bytes == 0 ? 1 : (bytes - 1) / chunk_bytes + 1;
}

/// The `checksum` of bytes that arrive in pieces.
class RunningChecksum {
 public:
  RunningChecksum() { xxhash::reset(state_); }

  void add(std::span<const std::byte> bytes) { xxhash::update(state_, bytes.data(), bytes.size()); }
  void add(std::string_view text) { add(std::as_bytes(std::span(text))); }
  /// It then starts afresh.
  std::uint64_t take() {
    const std::uint64_t sum = xxhash::digest(state_);
    xxhash::reset(state_);
    return sum;
  }

 private:
  xxhash::State state_{};
};

}  // namespace spillway::detail
