#pragma once

#include <cstddef>
#include <cstring>
#include <span>

#if defined(__SSE2__) && !defined(__CUDACC__)
#include <emmintrin.h>
#endif

#include <spillway/core/bytes.hpp>

namespace spillway::detail {

/// Asks for memory a little ahead, which the CPU does not do across pages.
inline void prefetch_after(const std::byte* address) {
  // It may lie past the object, so it is not computed as a pointer. It is only a hint.
  const std::uintptr_t ahead = reinterpret_cast<std::uintptr_t>(address) + 1_KiB;
  __builtin_prefetch(reinterpret_cast<const void*>(ahead));  // NOLINT(*-no-int-to-ptr)
}

/// Asks for the 4 KiB of `bytes` from `offset`, as far as they exist, to arrive during other work.
inline void prefetch_page(std::span<const std::byte> bytes, std::size_t offset) {
  for (std::size_t at = offset; at < bytes.size() && at < offset + 4_KiB; at += 64) {
    __builtin_prefetch(&bytes[at], 0, 2);
  }
}

/// Asks for a record that is about to be changed, and that another thread may have touched last.
inline void prefetch_record(const void* record, std::size_t bytes) {
  if (record == nullptr) return;
  // Its allocation's header and a shared pointer's counts lie just before it.
  const auto address = reinterpret_cast<std::uintptr_t>(record);
  for (std::uintptr_t line = round_down(address - 24, 64); line < address + bytes; line += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(line), 1);  // NOLINT(*-no-int-to-ptr)
  }
}

/// A memcpy into memory that this core will not read soon, which `stream_fence` must follow. It
/// writes past the CPU's cache where it can, which saves fetching the destination.
inline void stream_copy(std::byte* to, const std::byte* from, std::size_t bytes) {
  std::size_t at = 0;
#if defined(__SSE2__) && !defined(__CUDACC__)
  for (const bool aligned = is_aligned(to, 64); aligned && at + 64 <= bytes; at += 64) {
    prefetch_after(from + at);
    const auto* source = reinterpret_cast<const __m128i*>(from + at);
    auto* destination = reinterpret_cast<__m128i*>(to + at);
    for (int i = 0; i < 4; ++i) _mm_stream_si128(destination + i, _mm_loadu_si128(source + i));
  }
#endif
  if (at < bytes) std::memcpy(to + at, from + at, bytes - at);
}

inline void stream_fence() {
#ifdef __SSE2__
  asm volatile("sfence" ::: "memory");
#endif
}

}  // namespace spillway::detail
