#include "launcher/command.hpp"

#include <elf.h>
#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>

#include <spillway/accel/cpu_accelerator.hpp>

#include "shared/ledger.hpp"
#include "shared/messages.hpp"

namespace spillway_llama {
namespace {

namespace fs = std::filesystem;

fs::path on_path(const std::string& program) {
  const char* const folders = std::getenv("PATH");
  if (program.find('/') != program.npos || folders == nullptr) return program;
  std::istringstream list(folders);
  for (std::string folder; std::getline(list, folder, ':');) {
    if (::access((fs::path(folder) / program).c_str(), X_OK) == 0)
      return fs::path(folder) / program;
  }
  return {};
}

bool is_static(const fs::path& program) {
  std::error_code absent;
  // The dynamic loader has no loader of its own.
  if (!fs::is_regular_file(program, absent) || program.filename().native().starts_with("ld-"))
    return false;
  std::ifstream file(program, std::ios::binary);
  const auto read = [&](auto& record) {
    return file.read(reinterpret_cast<char*>(&record), sizeof record).good();
  };
  Elf64_Ehdr header{};
  if (!read(header) || std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 ||
      header.e_ident[EI_CLASS] != ELFCLASS64) {
    return false;
  }
  file.seekg(static_cast<std::streamoff>(header.e_phoff));
  for (Elf64_Phdr segment{}; header.e_phnum-- != 0;) {
    if (!read(segment) || segment.p_type == PT_INTERP) return false;
  }
  return true;
}

/// Beside the launcher in a build folder, and in the library folder once it is installed.
std::string library_path() {
  const fs::path own = fs::canonical("/proc/self/exe").parent_path();
  for (const fs::path& folder : {own, own.parent_path() / SPILLWAY_LLAMA_LIBDIR}) {
    const std::string path = folder / "libspillway-llama.so";
    const int fd = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
    if (fd < 0) continue;
    // LD_PRELOAD has no way to quote these.
    return path.find_first_of(" :$") == path.npos ? path : path_of_descriptor(fd);
  }
  throw std::runtime_error("libspillway-llama.so is missing; put it in '" + own.native() + "'");
}

}  // namespace

void check_preloadable(const std::string& program) {
  if (!is_static(on_path(program))) return;
  throw std::runtime_error(
      "'" + program +
      "' is linked statically, so its weights cannot be streamed; use a build of llama.cpp with "
      "shared libraries (-DBUILD_SHARED_LIBS=ON). If it only starts llama.cpp, run it from a "
      "script");
}

void set_environment(std::uint64_t budget_bytes, const std::string& ledger_path) {
  const char* const others = std::getenv("LD_PRELOAD");
  const std::string preload = (others != nullptr ? std::string(others) + ':' : "") + library_path();
  ::setenv("LD_PRELOAD", preload.c_str(), 1);
  ::setenv(budget_variable, std::to_string(budget_bytes).c_str(), 1);
  ::setenv(ledger_variable, ledger_path.c_str(), 1);

  // The server's prompt cache grows to this size, whatever memory there is.
  constexpr std::size_t usual_cache_mib = 8192;
  const std::size_t cache_mib = spillway::CpuAccelerator().available_bytes() / 4 >> 20;
  if (budget_bytes == 0 && cache_mib < usual_cache_mib) {
    ::setenv("LLAMA_ARG_CACHE_RAM", std::to_string(cache_mib).c_str(), 0);
  }
}

}  // namespace spillway_llama
