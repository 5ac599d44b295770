// The one header that needs nvcc. A store on this accelerator adds gradients and runs its
// optimizers on the GPU, with the bits that the host gives. docs/gpu.md is the manual.
#pragma once

#ifndef __CUDACC_RELAXED_CONSTEXPR__
#error "spillway/accel/cuda_kernels.cuh needs nvcc, with --expt-relaxed-constexpr"
#endif

#include <algorithm>
#include <cmath>

#include <spillway/accel/cuda_accelerator.hpp>
#include <spillway/accel/detail/kernel_jobs.hpp>

namespace spillway {
namespace detail {

/// On the device each is spelled in PTX, which no flag of nvcc's fuses, flushes or approximates.
struct CudaFloatOps {
#ifdef __CUDA_ARCH__
  __host__ __device__ static float add(float a, float b) {
    asm("add.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
  __host__ __device__ static float multiply(float a, float b) {
    asm("mul.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
  __host__ __device__ static float divide(float a, float b) {
    asm("div.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
  __host__ __device__ static float root(float a) {
    asm("sqrt.rn.f32 %0, %0;" : "+f"(a));
    return a;
  }
  __host__ __device__ static double widen(float a) {
    double wide;
    asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(a));
    return wide;
  }
#else
  __host__ __device__ static float add(float a, float b) { return a + b; }
  __host__ __device__ static float multiply(float a, float b) { return a * b; }
  __host__ __device__ static float divide(float a, float b) { return a / b; }
  __host__ __device__ static float root(float a) { return std::sqrt(a); }
  __host__ __device__ static double widen(float a) { return a; }
#endif
};

template <class Job>
__global__ void run_job(const Job job, const std::size_t count, const KernelArrays arrays) {
  const std::size_t threads = std::size_t{gridDim.x} * blockDim.x;
  for (std::size_t i = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count;
       i += threads) {
    job(CudaFloatOps{}, arrays, i);
  }
}

}  // namespace detail

/// A CudaAccelerator that can also run spillway's own kernels.
class CudaKernelAccelerator : public CudaAccelerator {
 public:
  static constexpr bool runs_kernels = true;

  /// On the calling thread's current device.
  CudaKernelAccelerator() { check_host_pointers(); }
  explicit CudaKernelAccelerator(int index) : CudaAccelerator(index) { check_host_pointers(); }

  /// For the store and the optimizer.
  template <class Job>
  void launch(Job job, std::size_t count, detail::KernelArrays arrays, const Stream& stream) const {
    if (count == 0) return;
    // Small blocks spread a job of few, long calls over the whole device.
    const unsigned threads = count < std::size_t{1} << 16 ? 32 : 256;
    const auto blocks =
        static_cast<unsigned>(std::min<std::size_t>((count - 1) / threads + 1, 1 << 16));
    void* arguments[] = {&job, &count, &arrays};
    const detail::CudaDeviceScope scope(current_device());
    detail::check_cuda(cudaLaunchKernel(&detail::run_job<Job>, dim3(blocks), dim3(threads),
                                        arguments, 0, stream.native()),
                       "launching a kernel");
  }

 private:
  void check_host_pointers() const {
    int usable = 0;
    detail::check_cuda(cudaDeviceGetAttribute(&usable, cudaDevAttrCanUseHostPointerForRegisteredMem,
                                              current_device()),
                       "CudaKernelAccelerator");
    if (usable != 0) return;
    detail::fail(Errc::device, "CudaKernelAccelerator: kernels on device ", current_device(),
                 " cannot reach pinned memory by its address; use CudaAccelerator");
  }
};

static_assert(Accelerator<CudaKernelAccelerator> && detail::RunsKernels<CudaKernelAccelerator>);

}  // namespace spillway
