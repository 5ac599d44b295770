#include "library/mapping.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cinttypes>
#include <fstream>
#include <string_view>

namespace spillway_llama {

std::optional<FilePlace> file_at(const void* address) {
  const auto at = reinterpret_cast<std::uintptr_t>(address);
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    std::uintptr_t begin = 0;
    std::uintptr_t end = 0;
    std::uint64_t offset = 0;
    int path_at = 0;
    std::sscanf(line.c_str(), "%" SCNxPTR "-%" SCNxPTR " r-%*s %" SCNx64 " %*s %*s %n", &begin,
                &end, &offset, &path_at);
    if (at < begin || at >= end) continue;
    std::string path = line.substr(static_cast<std::size_t>(path_at));
    if (path_at == 0 || !path.starts_with('/')) break;
    if (::access(path.c_str(), F_OK) != 0) {
      for (std::size_t i = 0; (i = path.find("\\012", i)) != path.npos;) path.replace(i, 4, "\n");
    }
    return FilePlace{path, offset + (at - begin)};
  }
  return std::nullopt;
}

bool is_gguf(int fd) {
  alignas(4096) std::array<char, 4096> start{};  // The file may be open for direct I/O.
  return ::pread(fd, start.data(), start.size(), 0) >= 4 &&
         std::string_view(start.data(), 4) == "GGUF";
}

bool is_in_gguf(const void* address) {
  const auto place = file_at(address);
  const int fd = place ? ::open(place->path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK) : -1;
  if (fd < 0) return false;
  const bool found = is_gguf(fd);
  ::close(fd);
  return found;
}

std::uint64_t mapped_resident_bytes() {
  std::uint64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages >> pages;
  return pages * static_cast<std::uint64_t>(::sysconf(_SC_PAGESIZE));
}

}  // namespace spillway_llama
