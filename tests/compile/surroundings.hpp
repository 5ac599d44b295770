// What the manual's code leaves to its reader. A name for one page alone goes into the namespace
// manual::NAME_page, where NAME is that of the page's file.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <vector>

#include <spillway/spillway.hpp>
#ifdef SPILLWAY_WITH_MPI
#include <spillway/comm/mpi_comm.hpp>
#endif
#ifdef SPILLWAY_WITH_CUDA
#include <spillway/accel/cuda_accelerator.hpp>
#endif
#ifdef SPILLWAY_WITH_NCCL
#include <spillway/comm/nccl_comm.hpp>
#endif

namespace manual {

using namespace spillway;

#ifdef SPILLWAY_WITH_MPI
using World = MpiComm;
#else
using World = SingleProcess;
#endif

extern int argc;
extern char** argv;
extern World world;
extern TensorStore<> store;
extern Optimizer<TensorStore<>, AdamW> optimizer;
extern TensorId weight, bias, embedding;
extern ConstTensorView term;
extern DTensor<World> dtensor;
extern Generator generator;
extern std::vector<float> values;
extern std::uint64_t step;
extern int steps;

double schedule(int step);
void log(const std::string& text);
void read_and_wait(std::uint64_t bytes);

#ifdef SPILLWAY_WITH_CUDA
extern cudaStream_t stream, raw, side, producer, consumer;
extern cudaEvent_t event;
extern TensorId id;
extern TensorView view, term_on_device;
extern int local_rank, blocks, threads;

/// Stands for `kernel<<<blocks, threads, shared_bytes, stream>>>`.
inline auto kernel_launch(int, int, std::size_t, cudaStream_t) {
  return [](const auto&...) {};
}
void launch(cudaStream_t stream, const void* data);
void launch_kernels(cudaStream_t stream);

namespace gpu_page {
struct Layer {
  TensorId weight;
};
extern std::vector<Layer> layers;
extern float *x, *activations;
extern std::vector<DenseTensor> inputs;
extern std::vector<GatherBuffer> on_device;
}  // namespace gpu_page
#endif

namespace embedding_page {
extern DLManagedTensor* theirs;
void give_to_framework(DLManagedTensor* tensor);
}  // namespace embedding_page

}  // namespace manual
