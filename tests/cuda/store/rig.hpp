// A store on the GPU or its double, and kernels that write and check what its leases show.
#pragma once

#include <atomic>

#include <spillway/accel/cuda_accelerator.hpp>

#include "support/faulty_io.hpp"
#include "support/gpu.hpp"
#include "support/store_model.hpp"

namespace spillway::test {

using fake_cuda::Schedule;
using GpuStore = TensorStore<CudaAccelerator, FaultyIo>;
using GpuAccess = GpuStore::Access;

/// On it, nothing runs until the host waits.
inline constexpr fake_cuda::Options idle_device{.schedule = Schedule::lazy, .patience = UINT_MAX};

inline std::size_t host_waits() {
  return fake_cuda::calls("cudaEventSynchronize") + fake_cuda::calls("cudaStreamSynchronize") +
         fake_cuda::counts().device_synchronizations;
}

/// A ModelPlayer's engine. It works on the host or on any of its streams, and never waits for them.
struct GpuEngine {
  std::vector<CudaAccelerator::Stream> streams;

  template <class Access>
  Access access(std::mt19937& choices) const {
    const std::size_t choice = choices() % (streams.size() + 1);
    return choice == streams.size() ? Access{.host = true} : Access{.stream = streams[choice]};
  }

  static void compare(const GpuAccess& access, ConstTensorView view,
                      std::span<const std::byte> expected, const std::function<void()>& fail) {
    if (access.host) return HostEngine::compare(access, view, expected, fail);
    if (!detail::is_aligned(view.data(), 256) || view.device().kind != DeviceKind::cuda) fail();
    if (expected.empty()) return;
    gpu::launch(access.stream.native(), {gpu::in(view.data(), view.size_bytes())},
                [fail, kept = std::vector(expected.begin(), expected.end())](gpu::Operands found) {
                  if (!same_bytes(found[0], kept)) fail();
                });
  }

  static void write(const GpuAccess& access, TensorView view, std::size_t at,
                    std::span<const std::byte> bytes) {
    if (access.host) return HostEngine::write(access, view, at, bytes);
    if (!bytes.empty()) gpu::upload(access.stream.native(), view.data() + at, bytes);
  }
};

struct GpuRig {
  /// The budgets leave these many bytes for leases.
  GpuRig(std::size_t host_bytes, std::size_t device_bytes, bool swap = true)
      : store({.budget = GpuStore::budget_for(host_bytes),
               .swap_dirs = std::vector<std::filesystem::path>(swap ? 1 : 0, dir.path()),
               .device_budget = device_bytes},
              acc, FaultyIo(drive)) {}

  GpuEngine engine() const { return {{{}, first.stream, second.stream}}; }

  /// Queues a kernel that writes what `random_bytes` gives for the seed.
  void fill(TensorId id, std::uint64_t seed, const GpuAccess& access) {
    const auto lease = store.overwrite(id, access);
    GpuEngine::write(access, lease.view(), 0, random_bytes(lease.view().size_bytes(), seed));
  }
  /// Queues a kernel that checks for those bytes.
  void expect(TensorId id, std::uint64_t seed, const GpuAccess& access) {
    const TensorInfo info = store.info(id);
    expect(id, random_bytes(info.dtype.bytes(info.shape.elements()), seed), access);
  }
  void expect(TensorId id, std::span<const std::byte> bytes, const GpuAccess& access) {
    const auto lease = store.read(id, access);
    GpuEngine::compare(access, lease.view(), bytes, [this] { ++wrong; });
  }
  /// Whether every check so far has passed.
  bool right() {
    acc.synchronize();
    return wrong == 0;
  }

  /// The double's counts, less what the failed frees of earlier cases have left.
  fake_cuda::Counts counts() const {
    fake_cuda::Counts own = fake_cuda::counts();
    own.device_bytes -= at_start.device_bytes;
    own.peak_device_bytes -= at_start.device_bytes;
    own.peak_pinned_bytes -= at_start.pinned_bytes;
    return own;
  }

  const fake_cuda::Counts at_start = fake_cuda::counts();
  std::atomic<int> wrong = 0;
  TempDir dir;
  FaultPlan drive;
  CudaAccelerator acc;
  const GpuAccess first{.stream = acc.create_stream()};
  const GpuAccess second{.stream = acc.create_stream()};
  const GpuAccess host{.host = true};
  GpuStore store;
  const std::size_t budget = store.budget_bytes();
};

}  // namespace spillway::test
