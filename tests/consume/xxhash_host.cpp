// Two files of a program that uses xxHash itself, and passes its types between them. The one with
// MAIN includes spillway too, before xxhash.h with FIRST, and else after it.
#if defined(MAIN) && defined(FIRST)
#include <spillway/core/detail/checksum.hpp>
#endif
#include <xxhash.h>
#ifdef MAIN
#include <spillway/core/detail/checksum.hpp>
#endif

XXH64_hash_t low_half(XXH128_hash_t hash);

#ifdef MAIN
int main() {
  const char text[999] = "spillway";
  const XXH128_hash_t hash = XXH3_128bits(text, sizeof text);
  const auto bytes = std::as_bytes(std::span(text));
  const bool same = spillway::detail::checksum(bytes) == XXH3_64bits(text, sizeof text) &&
                    spillway::detail::checksum(bytes.first(8)) == XXH3_64bits(text, 8);
  return same && low_half(hash) == hash.low64 ? 0 : 1;
}
#else
XXH64_hash_t low_half(XXH128_hash_t hash) { return hash.low64; }
#endif
