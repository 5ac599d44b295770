// What users set and see of the swapper.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include <spillway/io/options.hpp>

namespace spillway {

struct SwapOptions {
  /// Existing folders, best on different drives. Data is striped over them.
  std::vector<std::filesystem::path> dirs{};
  /// Memory for copies, resident from the start. With 0, all of it comes from `add_buffers`.
  std::size_t staging_bytes = 64_MiB;
  /// The most that all swap files may take. An overwrite needs room for both values.
  std::uint64_t disk_quota_bytes = unlimited;
  /// Deeper than a store's, whose urgent reads must not wait behind much.
  IoOptions io{.in_flight_bytes = 32_MiB};
};

struct TensorFileOptions {
  /// A file is padded with zeros to a multiple of this many elements: DeepSpeed's
  /// `numel_alignment`, which its engine sets to 1024 times its I/O threads over the element size.
  std::int64_t alignment_elements = 1;
};

struct SwapStats {
  std::size_t keys = 0;             ///< Those whose value has reached the disk.
  std::uint64_t live_bytes = 0;     ///< The size of those values.
  std::uint64_t disk_bytes = 0;     ///< What the swap files take.
  std::size_t staging_bytes = 0;    ///< The swapper's own and the buffers added.
  double wait_seconds = 0;          ///< Spent in `wait` and `flush`.
  double staging_wait_seconds = 0;  ///< Spent in `swap_out` while staging was full.
  IoStats io{};
};

}  // namespace spillway
