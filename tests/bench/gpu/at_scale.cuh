// The benchmark's cases at the sizes of a real model, with cuBLAS for its passes.
#pragma once

#include <cublas_v2.h>

#include <spillway/accel/cuda_kernels.cuh>

#include "bench/gpu/cases.hpp"

namespace spillway::on_gpu {

/// 1.51 G parameters and 8,192 tokens a step. It leaves a model of 4.31 GiB at `path`.
inline void run_at_scale(const std::filesystem::path& path) {
  using Store = TensorStore<CudaKernelAccelerator>;
  using Stream = CudaAccelerator::Stream;
  constexpr int width = 4096, tokens = 8192;
  experts<Store>(32, 3_MiB, 100);
  loading<Store>(path, 138, width);

  const CudaAccelerator gpu;
  const auto x = gpu.allocate({.bytes = 2UL * width * tokens});
  const auto y = gpu.allocate({.bytes = x.size()});
  detail::check_cuda(cudaMemset(x.data(), 0x39, x.size()), "filling the input");
  gpu.synchronize();
  const auto check = [](cublasStatus_t status) {
    if (status != CUBLAS_STATUS_SUCCESS) throw std::runtime_error(cublasGetStatusString(status));
  };
  cublasHandle_t blas = nullptr;
  check(cublasCreate(&blas));
  const auto multiply = [&](const void* a, const void* b, void* product, bool of_tokens,
                            const Stream& stream) {
    const float one = 1, zero = 0;
    check(cublasSetStream(blas, stream.native()));
    check(cublasGemmEx(blas, CUBLAS_OP_N, of_tokens ? CUBLAS_OP_N : CUBLAS_OP_T, width,
                       of_tokens ? tokens : width, of_tokens ? width : tokens, &one, a, CUDA_R_16BF,
                       width, b, CUDA_R_16BF, width, &zero, product, CUDA_R_16BF, width,
                       CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
  };
  const auto forward = [&](const void* weights, const Stream& stream) {
    multiply(weights, x.data(), y.data(), true, stream);
  };
  const auto backward = [&](const void* weights, void* gradient, const Stream& stream) {
    forward(weights, stream);
    multiply(y.data(), x.data(), gradient, false, stream);
  };
  for (const bool state_on_host : {false, true})
    training<Store>(90, width, state_on_host, 5, forward, backward);
  check(cublasDestroy(blas));
}

}  // namespace spillway::on_gpu
