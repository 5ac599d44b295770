#pragma once

#include <cstddef>
#include <cstring>

#if defined(__SSE2__) && !defined(__CUDACC__)
#include <emmintrin.h>
#endif

#include <spillway/core/bytes.hpp>

namespace spillway::detail {

/// A memcpy into memory that only the drive will read, which `stream_fence` must follow. It writes
/// past the CPU's cache where it can, which saves fetching the destination, and it asks for the
/// source a page ahead, which the CPU does not do by itself.
inline void stream_copy(std::byte* to, const std::byte* from, std::size_t bytes) {
  std::size_t at = 0;
#if defined(__SSE2__) && !defined(__CUDACC__)
  for (const bool aligned = is_aligned(to, 64); aligned && at + 64 <= bytes; at += 64) {
    // It may lie past the source, so it is not computed as a pointer. It is only a hint.
    const std::uintptr_t ahead = reinterpret_cast<std::uintptr_t>(from) + at + 4096;
    __builtin_prefetch(reinterpret_cast<const void*>(ahead));  // NOLINT(*-no-int-to-ptr)
    const auto* source = reinterpret_cast<const __m128i*>(from + at);
    auto* destination = reinterpret_cast<__m128i*>(to + at);
    for (int i = 0; i < 4; ++i) _mm_stream_si128(destination + i, _mm_loadu_si128(source + i));
  }
#endif
  std::memcpy(to + at, from + at, bytes - at);
}

inline void stream_fence() {
#if defined(__SSE2__) && !defined(__CUDACC__)
  _mm_sfence();
#endif
}

}  // namespace spillway::detail
