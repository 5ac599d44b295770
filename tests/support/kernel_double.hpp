// What CudaKernelAccelerator is, for a host compiler: it runs the same jobs in a stream's order.
#pragma once

#include <cmath>

#include <spillway/accel/cuda_accelerator.hpp>
#include <spillway/accel/detail/kernel_jobs.hpp>

#include "support/gpu.hpp"

namespace spillway::test {

struct KernelDouble : CudaAccelerator {
  static constexpr bool runs_kernels = true;

  struct Ops {
    static float add(float a, float b) { return a + b; }
    static float multiply(float a, float b) { return a * b; }
    static float divide(float a, float b) { return a / b; }
    static float root(float a) { return std::sqrt(a); }
    static double widen(float a) { return a; }
  };

  template <class Job>
  void launch(Job job, std::size_t count, detail::KernelArrays arrays, const Stream& stream) const {
    std::vector<gpu::Operand> operands;
    for (const auto& [data, bytes, written] : arrays) operands.push_back({data, bytes, written});
    gpu::launch(stream.native(), operands, [=](gpu::Operands found) mutable {
      for (std::size_t i = 0; i < arrays.size(); ++i) {
        if (arrays[i].bytes != 0) arrays[i].data = found[i].data();
      }
      for (std::size_t i = 0; i < count; ++i) job(Ops{}, arrays, i);
    });
  }
};

}  // namespace spillway::test
