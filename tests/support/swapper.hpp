#pragma once

#include <spillway/swap/async_swapper.hpp>

#include "support/files.hpp"

namespace spillway::test {

/// Whether `key` holds `expected`, read into memory that is off alignment by `skew`.
template <class Swapper>
bool holds(Swapper& swapper, std::string_view key, std::span<const std::byte> expected,
           std::size_t skew = 0) {
  const detail::Pages memory(expected.size() + skew + 1, 4096);
  const auto destination = memory.bytes().subspan(skew, expected.size());
  swapper.wait(swapper.swap_in(key, destination));
  return same_bytes(destination, expected) && memory.bytes().back() == std::byte{0};
}

/// The path by which this process's swap file in `dir` can be opened again.
inline std::filesystem::path swap_file_in(const std::filesystem::path& dir) {
  for (const auto& link : std::filesystem::directory_iterator("/proc/self/fd")) {
    std::error_code gone;
    if (std::filesystem::read_symlink(link, gone).parent_path() ==
        std::filesystem::canonical(dir)) {
      return link;
    }
  }
  return {};
}

}  // namespace spillway::test
