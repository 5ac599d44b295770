#pragma once

#include <spillway/store/detail/step/recorder.hpp>

namespace spillway::detail {

/// A block that is leased and ready: a lease, without the duty to end it.
struct Hold {
  Block* block = nullptr;
  Slice slice{};
  Recorder::Mark mark{};
  Mode mode = Mode::read;
  std::uint32_t stream = 0;  ///< Of a device lease: where its store keeps the stream.
  Device device{};

  Range range() const { return {block->tensor, slice}; }
};

/// What the host needs of AccessOptions.
struct HostAccess {
  bool record = true;
  bool pending = false;

  HostAccess() = default;
  template <class Stream>
  HostAccess(const AccessOptions<Stream>& access)  // NOLINT(google-explicit-constructor)
      : record(access.record), pending(access.pending) {}
};

}  // namespace spillway::detail
