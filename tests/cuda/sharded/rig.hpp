// A store that is sharded over NCCL, and kernels that write and check what its leases show.
#pragma once

#include <atomic>
#include <cstring>
#include <numeric>

#include <spillway/store/fully_shard.hpp>

#include "cuda/nccl/nccl_support.hpp"
#include "support/faulty_io.hpp"

namespace spillway::test {

using ShardedGpuStore = TensorStore<CudaAccelerator, FaultyIo, FullyShard<NcclComm>>;

/// Over as many of three ranks as have a GPU. Empty on the others.
inline std::optional<NcclComm> sharding_ranks() {
  const int most = gpu::is_double() ? 3 : CudaAccelerator().device_count();
  const std::optional<World> ranks = first_ranks(std::min({3, most, world().size()}));
  if (!ranks) return std::nullopt;
  return bootstrap_nccl(*ranks, {.timeout_seconds = 600, .scratch_bytes = 64_KiB});
}

inline std::vector<std::byte> floats_from(float first, std::int64_t count) {
  std::vector<float> values(static_cast<std::size_t>(count));
  std::iota(values.begin(), values.end(), first);
  const auto bytes = std::as_bytes(std::span(values));
  return {bytes.begin(), bytes.end()};
}

/// Nothing here waits for a stream but `right`.
struct ShardedRig {
  using Access = ShardedGpuStore::Access;

  ShardedRig(const NcclComm& comm, std::size_t host_budget, std::size_t device_budget,
             const FullyShardOptions& options = {})
      : store({.budget = host_budget, .swap_dirs = {dir.path()}, .device_budget = device_budget},
              acc, FaultyIo(drive), FullyShard(comm, options)) {}

  /// Element `i` of the whole tensor becomes `first + i`.
  void set(TensorId id, float first, const Access& access) {
    const LocalPart part = store.local_part(id);
    const auto lease = store.overwrite(part.id, access);
    const TensorView rows = lease.view();
    const auto bytes =
        floats_from(first + static_cast<float>(part.first_row * rows.shape().elements(1)),
                    rows.shape().elements());
    if (bytes.empty()) return;
    if (access.host) std::memcpy(rows.data(), bytes.data(), bytes.size());
    if (!access.host) gpu::upload(access.stream.native(), rows.data(), bytes);
  }

  TensorId add(const Shape& shape, float first, const Access& access) {
    const TensorId id = store.create(detail::concat('w', store.names().size()), DType::f32, shape);
    set(id, first, access);
    return id;
  }

  /// Reads it, and checks that it shows what `set` wrote.
  void expect(TensorId id, float first, const Access& access) {
    const auto lease = store.read(id, access);
    const ConstTensorView view = lease.view();
    const auto check =
        [this, expected = floats_from(
                   first + static_cast<float>(store.info(id).first_row * view.shape().elements(1)),
                   view.shape().elements())](std::span<const std::byte> found) {
          if (!same_bytes(found, expected)) ++wrong;
        };
    if (access.host) return check(view.bytes());
    if (view.device() != acc.device() || !detail::is_aligned(view.data(), 256)) ++wrong;
    if (view.size_bytes() == 0) return;
    gpu::launch(access.stream.native(), {gpu::in(view.data(), view.size_bytes())},
                [check](gpu::Operands found) { check(found[0]); });
  }

  /// This rank's term counts from `first`. A kernel writes it, unless the access is the host's.
  void accumulate(TensorId grad, float first, ReduceOp op, const Access& access) {
    const Shape shape = store.info(grad).shape;
    const std::vector<std::byte> term = floats_from(first, shape.elements());
    if (access.host) return store.accumulate(grad, {term.data(), DType::f32, shape}, op);
    const DeviceBytes& late = terms.emplace_back(term, access.stream);
    store.accumulate(grad, {late.span().data(), DType::f32, shape, acc.device()}, op, access);
  }

  /// Whether every check so far has passed.
  bool right() {
    acc.synchronize();
    return wrong == 0;
  }

  std::atomic<int> wrong = 0;
  TempDir dir;
  FaultPlan drive;
  CudaAccelerator acc;
  const Access first_stream{.stream = acc.create_stream()};
  const Access second_stream{.stream = acc.create_stream()};
  const Access host{.host = true};
  std::vector<DeviceBytes> terms;
  ShardedGpuStore store;
};

}  // namespace spillway::test
