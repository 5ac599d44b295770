#pragma once

#include <vector>

#include <spillway/core/detail/extent_set.hpp>
#include <spillway/io/detail/file.hpp>

namespace spillway::detail {

/// What the reader of a model's headers knows of a file.
struct FileFacts {
  /// Bytes of the file with a checksum for each `chunk_bytes` of them.
  struct Checked {
    Extent bytes;
    std::size_t first_sum;
  };

  FileVersion version{};
  std::uint64_t chunk_bytes = 0;
  std::vector<Checked> checked{};  ///< In order.
  std::vector<std::uint64_t> sums{};
};

}  // namespace spillway::detail
