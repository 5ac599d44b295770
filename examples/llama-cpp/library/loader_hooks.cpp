// The calls of the C library by which llama.cpp's loader would read a whole model into memory.
#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>

#include "library/host.hpp"
#include "library/mapping.hpp"
#include "library/runtime.hpp"
#include "shared/messages.hpp"

using spillway_llama::is_in_gguf;
using spillway_llama::Runtime;
using spillway_llama::say;
namespace host = spillway_llama::host;

namespace {

using Map = void* (*)(void*, size_t, int, int, int, off_t);
Map next_map = nullptr;

/// Allocators map memory before this has run, and inside dlsym.
__attribute__((constructor)) void find_next_map() {
  next_map = reinterpret_cast<Map>(::dlsym(RTLD_NEXT, "mmap"));
}

bool is_streamed(const void* address) { return Runtime::get() != nullptr && is_in_gguf(address); }

}  // namespace

void* mmap(void* at, size_t bytes, int access, int flags, int fd, off_t offset) noexcept {
  if ((flags & MAP_POPULATE) != 0 && access == PROT_READ && fd >= 0 &&
      spillway_llama::is_gguf(fd) && Runtime::get() != nullptr) {
    if (!host::is_wrapped() || host::find("ggml_backend_sched_graph_compute_async") == nullptr) {
      say("this program has llama.cpp linked statically, so its weights cannot be streamed; use a "
          "build with shared libraries (-DBUILD_SHARED_LIBS=ON)");
      errno = ENOTSUP;
      return MAP_FAILED;
    }
    flags &= ~MAP_POPULATE;
  }
  if (next_map != nullptr) return next_map(at, bytes, access, flags, fd, offset);
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<void*>(::syscall(SYS_mmap, at, bytes, access, flags, fd, offset));
}

void* mmap64(void* at, size_t bytes, int access, int flags, int fd, off64_t offset) noexcept
    __attribute__((alias("mmap")));

int posix_madvise(void* at, size_t bytes, int advice) noexcept {
  if (advice == POSIX_MADV_WILLNEED && is_streamed(at)) return 0;
  return HOST(posix_madvise)(at, bytes, advice);
}

int mlock(const void* at, size_t bytes) noexcept {
  if (!is_streamed(at)) return HOST(mlock)(at, bytes);
  static std::atomic<bool> said = false;
  if (!said.exchange(true)) say("the weights are streamed, so they are not locked in memory");
  return 0;
}
