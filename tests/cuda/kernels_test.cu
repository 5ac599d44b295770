// The library under nvcc, in one program since each takes long to compile.
// - With no argument: the store, the swapper and the optimizer, between kernels that are late.
// - `arithmetic`: the kernels' arithmetic, on the host.
// - `bench FILE`: the benchmark, which leaves a model in FILE.
#include <cstdio>
#include <stdexcept>
#include <string>
#include <vector>

#include <spillway/accel/cuda_kernels.cuh>
#include <spillway/store/tensor_store.hpp>
#include <spillway/swap/async_swapper.hpp>
#include <spillway/swap/device_swapper.hpp>

#ifdef SPILLWAY_TEST_WITH_CUBLAS
#include "bench/gpu/at_scale.cuh"
#endif
#include "cuda/job_bits.hpp"
#include "optim/digest.hpp"
#include "support/files.hpp"

namespace {

using namespace spillway;

using Store = TensorStore<CudaKernelAccelerator>;

constexpr int count = 1 << 18;

__global__ void add_late(int* values, int term) {
  for (const long long start = clock64(); clock64() - start < 2'000'000;) {
  }
  for (unsigned i = threadIdx.x; i < count; i += blockDim.x) values[i] += term;
}

void add(const TensorView& tensor, int term, cudaStream_t stream) {
  add_late<<<1, 256, 0, stream>>>(reinterpret_cast<int*>(tensor.data()), term);
  detail::check_cuda(cudaGetLastError(), "launching a kernel");
}

void expect(std::span<const int> values, int value, const std::string& what) {
  if (std::count(values.begin(), values.end(), value) == count) return;
  throw std::runtime_error(what + " should hold only " + std::to_string(value));
}

void check_swappers(const CudaAccelerator& gpu, const test::TempDir& dir, cudaStream_t stream) {
  const SwapOptions options{.dirs = {dir.path()}, .staging_bytes = 256_KiB};
  const auto memory = gpu.allocate({.bytes = count * sizeof(int)});
  const TensorView tensor(memory.data(), DType::i32, {count}, gpu.device());
  DeviceSwapper<CudaAccelerator> swapper(options, gpu);
  detail::check_cuda(cudaMemsetAsync(memory.data(), 0, memory.size(), stream), "clearing");
  add(tensor, 7, stream);
  swapper.swap_out("seven", tensor, stream);
  add(tensor, 1, stream);
  swapper.wait(swapper.swap_in("seven", tensor, stream));

  std::vector<int> values(count);
  gpu.copy({values.data(), memory.data(), memory.size()}, stream);
  gpu.synchronize(stream);
  AsyncSwapper<> on_host(options);
  on_host.swap_out("seven", std::as_bytes(std::span(values)));
  values.assign(count, 0);
  on_host.wait(on_host.swap_in("seven", std::as_writable_bytes(std::span(values))));
  expect(values, 7, "the swapped tensor");
}

/// 24 MiB of tensors go through 12 MiB of the host and 4 MiB of the device.
void check_store(const test::TempDir& dir, cudaStream_t stream) {
  constexpr int steps = 4;
  Store store({.budget = 12_MiB, .swap_dirs = {dir.path()}, .device_budget = 4_MiB});
  std::vector<TensorId> ids;
  for (int i = 0; i < 24; ++i) ids.push_back(store.create(std::to_string(i), DType::i32, {count}));
  for (int i = 0; i < steps; ++i) {
    auto step = store.step();
    int term = 0;
    for (const TensorId id : ids) {
      const auto lease = store.update(id, {.stream = stream});
      add(lease.view(), ++term, stream);
    }
    step.finish();
  }
  int term = 0;
  for (const TensorId id : ids) {
    const auto lease = store.read(id, {.host = true});
    expect(lease.view().as<int>(), steps * ++term, "a stored tensor");
  }
}

/// Terms of bf16 are widened and added by kernels.
void check_accumulate() {
  Store store({.budget = 12_MiB, .device_budget = 16_MiB});
  const TensorId term = store.create("term", DType::bf16, {count});
  const TensorId total = store.create("total", DType::f32, {count});
  {
    const auto lease = store.overwrite(term, {.host = true});
    std::fill_n(reinterpret_cast<detail::Bf16*>(lease.bytes().data()), count,
                detail::Bf16::from(1.5F));
  }
  const auto values = store.read(term);
  for (int i = 0; i < 3; ++i) store.accumulate(total, values.view(), ReduceOp::sum);
  const auto sums = store.read(total, {.host = true});
  expect({reinterpret_cast<const int*>(sums.bytes().data()), count}, std::bit_cast<int>(4.5F),
         "a sum's bits");
}

void check_optimizer() {
  for (const bool state_on_host : {false, true}) {
    if (test::optim::digest_of_training<Store>(1, state_on_host) == test::optim::expected_digest)
      continue;
    throw std::runtime_error("training on the GPU does not give the host's bits");
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    if (argc == 2) {
      test::check_job_bits<detail::CudaFloatOps>();
      std::puts("the kernels' arithmetic has the host optimizer's bits");
      return 0;
    }
    if (argc == 3) {
#ifdef SPILLWAY_TEST_WITH_CUBLAS
      on_gpu::run_at_scale(argv[2]);
#else
      std::printf("SKIPPED: the benchmark needs cuBLAS, so there is no %s\n", argv[2]);
#endif
      return 0;
    }
    check_accumulate();
    check_optimizer();
    const CudaAccelerator gpu;
    const test::TempDir dir;
    const auto own = gpu.create_stream();
    for (cudaStream_t stream : {own.native(), cudaStream_t{}}) {
      check_swappers(gpu, dir, stream);
      check_store(dir, stream);
    }
    std::puts(
        "the swapper and the store kept the kernels' order, and training has the host's bits");
    return 0;
  } catch (const std::exception& error) {
    std::puts(error.what());
    return 1;
  }
}
