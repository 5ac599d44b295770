#pragma once

#include <cerrno>

#include <spillway/io/backend.hpp>

namespace spillway::detail {

/// Carries out a request on this thread.
inline IoCompletion perform(const IoRequest& request) {
  const auto call = request.direction == Direction::read ? ::preadv : ::pwritev;
  const ssize_t moved =
      call(request.fd, request.memory.data(), static_cast<int>(request.memory.size()),
           static_cast<off_t>(request.offset));
  return {request.tag, moved < 0 ? -errno : moved};
}

}  // namespace spillway::detail
