#pragma once

#include <sys/uio.h>

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include <spillway/core/direction.hpp>

namespace spillway {

/// One `preadv` or `pwritev`. `memory` stays valid until the request's completion is reaped.
struct IoRequest {
  Direction direction = Direction::read;
  int fd = -1;
  std::uint64_t offset = 0;
  std::span<const iovec> memory{};
  std::uint32_t tag = 0;
  /// The file is private swap, whose bytes only this backend will read. Any other, such as a
  /// model's, is shared with other programs.
  bool for_swap = false;
};

struct IoCompletion {
  std::uint32_t tag = 0;
  std::int64_t result = 0;  ///< Bytes moved, which may be too few, or a negated errno.
};

struct IoBackendInfo {
  std::string name{};
  std::string fallback{};  ///< Why a better backend is not in use, if that is so.
};

/// No more requests than this are ever submitted and not yet reaped. Tags lie below it.
inline constexpr std::size_t max_io_requests = 128;

/// Carries out reads and writes. The layer above splits, merges, aligns, retries and checks them.
///
/// - `submit` starts requests, which then finish unattended. Each gives exactly one completion, a
///   failure to start too, and from then on its memory is not touched.
/// - `reap` blocks until there is a completion or `wake` has been called, stores completions in any
///   order, and returns their number. It may return 0 for no reason.
/// - `wake` makes the current or else the next `reap` return. Any thread may call it, whereas
///   `submit` and `reap` are called by one.
/// - None of the three throws. A backend is moved only before its first request, and its destructor
///   waits for those in flight.
/// - It may transform the bytes on the disk, as to encrypt them, only where `for_swap` is set.
///
/// `check_backend` tries these rules. A backend that breaks one in use is destroyed, and every
/// transfer from then on fails with its name.
template <class Backend>
concept IoBackend = std::move_constructible<Backend> &&
                    requires(Backend backend, std::span<const IoRequest> requests,
                             std::span<IoCompletion> completions) {
                      backend.submit(requests);
                      { backend.reap(completions) } -> std::same_as<std::size_t>;
                      backend.wake();
                      { backend.info() } -> std::same_as<IoBackendInfo>;
                    };

}  // namespace spillway
