// Groups of NCCL ranks, and device memory with known contents.
#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <spillway/comm/nccl_comm.hpp>

#include "support/fake_nccl/control.hpp"
#include "support/files.hpp"
#include "support/gpu.hpp"
#include "support/ranks.hpp"

namespace spillway::test {

/// Declare it first in a test case. Gives each rank a device, and in the end checks that no rule of
/// NCCL was broken and no communicator is left.
class NcclSession {
 public:
  explicit NcclSession(const fake_cuda::Options& options = {.max_delay_microseconds = 50})
      : session_(options) {
    fake_nccl::reset();
    const CudaAccelerator any;
    any.set_device(world().rank() % any.device_count());
  }
  NcclSession(const NcclSession&) = delete;
  NcclSession& operator=(const NcclSession&) = delete;
  ~NcclSession() {
    CHECK(fake_nccl::take_misuses() == std::vector<std::string>());
    CHECK(fake_nccl::live_communicators() == 0);
  }

 private:
  gpu::Session session_;
};

/// As `first_ranks`, but real ranks need a GPU each, unless each poses as a host.
inline std::optional<World> gpu_ranks(int count) {
  if (gpu::is_double() || std::getenv("NCCL_HOSTID") != nullptr ||
      count <= CudaAccelerator().device_count())
    return first_ranks(count);
  report_skip_once(detail::concat("what needs ", count, " GPUs"));
  return std::nullopt;
}

/// Filled late, by a kernel on `stream`.
class DeviceBytes {
 public:
  DeviceBytes(std::span<const std::byte> contents, const CudaAccelerator::Stream& stream)
      : buffer_(CudaAccelerator().allocate({.bytes = contents.size()})) {
    if (!contents.empty()) gpu::upload(stream.native(), buffer_.data(), contents);
  }

  std::span<std::byte> span() const { return {buffer_.data(), buffer_.size()}; }
  std::vector<std::byte> read(const CudaAccelerator::Stream& stream) const {
    if (buffer_.size() == 0) return {};
    return gpu::download(stream.native(), buffer_.data(), buffer_.size());
  }

 private:
  CudaAccelerator::Buffer buffer_;
};

}  // namespace spillway::test
