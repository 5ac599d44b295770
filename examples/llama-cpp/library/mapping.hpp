#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace spillway_llama {

struct FilePlace {
  std::string path;
  std::uint64_t offset = 0;
};

/// Where an address lies in a file that is mapped read-only, if it does.
std::optional<FilePlace> file_at(const void* address);

bool is_gguf(int fd);
bool is_in_gguf(const void* address);

/// The resident pages of mapped files, which are mostly the program's code.
std::uint64_t mapped_resident_bytes();

}  // namespace spillway_llama
