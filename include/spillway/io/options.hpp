// What users set and see of the I/O layer.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <spillway/core/bytes.hpp>

namespace spillway {

/// Whether transfers bypass the page cache. `prefer` falls back where the file system refuses.
enum class DirectIo { prefer, require, never };

/// `spillway-tune` finds the best sizes for a drive.
struct IoOptions {
  DirectIo direct = DirectIo::prefer;
  std::size_t request_bytes = 4_MiB;  ///< Transfers are split and merged toward this size.
  /// With all the drives at once. It caps requests too. 0 leaves it at the store's or the swapper's
  /// own default.
  std::size_t in_flight_bytes = 0;
  /// Accepts a swap folder that is itself memory, such as tmpfs, though swapping there frees none.
  bool allow_swap_in_memory = false;
};

namespace detail {
inline IoOptions with_default_depth(IoOptions options, const IoOptions& defaults) {
  if (options.in_flight_bytes == 0) options.in_flight_bytes = defaults.in_flight_bytes;
  return options;
}
}  // namespace detail

/// Running totals.
struct IoStats {
  std::string backend{};
  std::vector<std::string> fallbacks{};  ///< Each reason for leaving the fast path, in words.
  bool buffered = false;                 ///< Some file goes through the page cache.
  bool swap_in_memory = false;           ///< A swap folder is on tmpfs, so swapping frees nothing.
  std::uint64_t bytes_read = 0;          ///< As the drive sees them, padding included.
  std::uint64_t bytes_written = 0;
  std::uint64_t requests = 0;
  std::uint64_t retries = 0;  ///< Requests that were cut short or interrupted, and resumed.
  double read_seconds = 0;    ///< Time with requests in flight, shared out by their bytes.
  double write_seconds = 0;
};

}  // namespace spillway
