// XXH3, with AVX2 chosen at run time in builds that do not assume it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

// xxHash compiles its AVX2 kernels on request, unless the program has inlined it already. They are
// internal to it, so they are used only in the versions known to have them.
#if defined(__x86_64__) && !defined(__AVX2__) && !defined(__CUDACC__) && \
    !defined(XXH_INLINE_ALL) && !defined(XXH_VERSION_NUMBER)
#include <immintrin.h>
#define SPILLWAY_XXH_AVX2
#define XXH_X86DISPATCH
#define XXH_DISPATCH_AVX2 1
#define XXH_TARGET_AVX2 __attribute__((target("avx2")))
#endif
#ifndef XXH_INLINE_ALL
#define XXH_INLINE_ALL
#endif
#include <xxhash.h>
#if XXH_VERSION_NUMBER < 801 || XXH_VERSION_NUMBER >= 900
#undef SPILLWAY_XXH_AVX2
#endif

namespace spillway::detail {

#ifdef SPILLWAY_XXH_AVX2
XXH_TARGET_AVX2 inline std::uint64_t long_checksum_avx2(std::span<const std::byte> bytes) {
#if XXH_VERSION_NUMBER == 801
  return XXH3_hashLong_64b_internal(bytes.data(), bytes.size(), XXH3_kSecret, sizeof XXH3_kSecret,
                                    XXH3_accumulate_512_avx2, XXH3_scrambleAcc_avx2);
#else
  return XXH3_hashLong_64b_internal(bytes.data(), bytes.size(), XXH3_kSecret, sizeof XXH3_kSecret,
                                    XXH3_accumulate_avx2, XXH3_scrambleAcc_avx2);
#endif
}
#endif

/// XXH3-64 with seed 0, the same on every CPU and in every build.
inline std::uint64_t checksum(std::span<const std::byte> bytes) {
#ifdef SPILLWAY_XXH_AVX2
  if (bytes.size() > XXH3_MIDSIZE_MAX && __builtin_cpu_supports("avx2")) {
    return long_checksum_avx2(bytes);
  }
#endif
  return XXH3_64bits(bytes.data(), bytes.size());
}

}  // namespace spillway::detail
