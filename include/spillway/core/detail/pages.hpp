// Anonymous host memory straight from the kernel, on huge pages where it grants them.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <span>
#include <utility>

#include <spillway/core/bytes.hpp>

namespace spillway::detail {

inline constexpr std::size_t huge_page_bytes = 2_MiB;

/// For constant expressions, which cannot ask the system.
#ifdef __x86_64__
inline constexpr std::size_t largest_page_bytes = 4_KiB;
#else
inline constexpr std::size_t largest_page_bytes = 64_KiB;
#endif

inline std::size_t page_bytes() { return static_cast<std::size_t>(::sysconf(_SC_PAGESIZE)); }

/// Maps `bytes` of zeros, a positive number of whole pages, at a multiple of `alignment`. Only huge
/// pages that lie wholly inside are used, so no more than `bytes` ever becomes resident.
inline std::byte* map_pages(std::size_t bytes, std::size_t alignment = huge_page_bytes) {
  void* const raw = bytes > unlimited - alignment
                        ? MAP_FAILED
                        : ::mmap(nullptr, bytes + alignment, PROT_READ | PROT_WRITE,
                                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (raw == MAP_FAILED) {
    throw Error(Errc::over_budget,
                concat("the system refused to map ", bytes,
                       " bytes; lower the budget or the staging, or raise the process's limit"),
                ENOMEM);
  }
  const auto address = reinterpret_cast<std::uintptr_t>(raw);
  const std::size_t skipped = round_up(address, alignment) - address;
  std::byte* const start = static_cast<std::byte*>(raw) + skipped;
  if (skipped != 0) ::munmap(raw, skipped);
  ::munmap(start + bytes, alignment - skipped);
  ::madvise(start, bytes, MADV_HUGEPAGE);  // Advice only: small pages work too.
  return start;
}

/// Leaves pages out of forked children. Otherwise each write while a child lives would copy its
/// page, beside the budget, and split a huge page for good.
inline void keep_from_children(std::span<std::byte> pages) {
  ::madvise(pages.data(), pages.size(), MADV_DONTFORK);
}

/// Makes pages resident without changing them, so others may be using them. Advice only.
inline void touch(std::span<std::byte> pages) {
  constexpr int populate_write = 23;  // MADV_POPULATE_WRITE, which older headers lack.
  ::madvise(pages.data(), pages.size(), populate_write);
}

/// Owns one mapping of `bytes` zeros, which may be none.
class Pages {
 public:
  Pages() = default;
  explicit Pages(std::size_t bytes, std::size_t alignment = huge_page_bytes) {
    if (bytes == 0) return;
    const std::size_t page = page_bytes();
    memory_ = {map_pages(bytes > unlimited - page ? unlimited : round_up(bytes, page),
                         alignment < page ? page : alignment),
               bytes};
  }
  Pages(Pages&& other) noexcept : memory_(std::exchange(other.memory_, {})) {}
  Pages& operator=(Pages&& other) noexcept {
    std::swap(memory_, other.memory_);
    return *this;
  }
  ~Pages() {
    if (!memory_.empty()) ::munmap(memory_.data(), memory_.size());
  }

  void keep_from_children() const { detail::keep_from_children(memory_); }

  /// Makes every page resident now, since the first touch of one can cost more than a transfer.
  void populate() const {
    const std::size_t page = page_bytes();
    for (std::size_t at = 0; at < memory_.size(); at += page) {
      *static_cast<volatile std::byte*>(&memory_[at]) = std::byte{0};
    }
  }

  std::span<std::byte> bytes() const { return memory_; }

 private:
  std::span<std::byte> memory_;
};

}  // namespace spillway::detail
