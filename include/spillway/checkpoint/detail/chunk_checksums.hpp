// A saved tensor has a checksum for each chunk, so that a rank can verify a part of it.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>
#include <vector>

#include <spillway/core/bytes.hpp>
#include <spillway/core/detail/checksum.hpp>

namespace spillway::detail {

/// For a checkpoint of `total_bytes`. Every rank reads the manifest, so this keeps its checksums
/// to about 4 MiB.
inline std::uint64_t checksum_chunk_bytes(std::uint64_t total_bytes) {
  return std::max<std::uint64_t>(64_KiB, std::bit_ceil(total_bytes >> 18));
}

/// The `checksum` of each chunk of bytes that arrive in pieces of any size.
class ChunkChecksums {
 public:
  explicit ChunkChecksums(std::uint64_t chunk_bytes = unlimited) : chunk_bytes_(chunk_bytes) {
    xxhash::reset(state_);
  }

  void add(std::span<const std::byte> bytes) {
    while (!bytes.empty()) {
      if (filled_bytes_ == chunk_bytes_) {
        full_.push_back(xxhash::digest(state_));
        xxhash::reset(state_);
        filled_bytes_ = 0;
      }
      const auto size = std::min<std::uint64_t>(bytes.size(), chunk_bytes_ - filled_bytes_);
      xxhash::update(state_, bytes.data(), size);
      filled_bytes_ += size;
      bytes = bytes.subspan(size);
    }
  }

  /// The last chunk may be short. No bytes at all make one empty chunk.
  std::uint64_t last() const { return xxhash::digest(state_); }
  std::vector<std::uint64_t> all() const {
    std::vector<std::uint64_t> sums = full_;
    sums.push_back(last());
    return sums;
  }

 private:
  xxhash::State state_{};
  std::uint64_t chunk_bytes_;
  std::uint64_t filled_bytes_ = 0;
  std::vector<std::uint64_t> full_;
};

/// Of `bytes` that `read(offset, part of buffer)` fetches.
template <class Read>
ChunkChecksums checksums_through(std::span<std::byte> buffer, std::uint64_t offset,
                                 std::uint64_t bytes, std::uint64_t chunk_bytes, Read read) {
  ChunkChecksums sums(chunk_bytes);
  for (std::uint64_t at = 0; at < bytes; at += buffer.size()) {
    const auto part = buffer.first(std::min<std::uint64_t>(buffer.size(), bytes - at));
    read(offset + at, part);
    sums.add(part);
  }
  return sums;
}

}  // namespace spillway::detail
