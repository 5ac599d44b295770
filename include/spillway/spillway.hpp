// Everything that needs no CUDA, NCCL or MPI.
#pragma once

#include <spillway/accel/cpu_accelerator.hpp>
#include <spillway/checkpoint/checkpoint.hpp>
#include <spillway/checkpoint/gguf.hpp>
#include <spillway/checkpoint/safetensors.hpp>
#include <spillway/checkpoint/sharded.hpp>
#include <spillway/comm/gather_values.hpp>
#include <spillway/comm/single_process.hpp>
#include <spillway/core/eigen.hpp>
#include <spillway/core/timer.hpp>
#include <spillway/io/atomic_file.hpp>
#include <spillway/io/check_backend.hpp>
#include <spillway/optim/all_ranks.hpp>
#include <spillway/optim/optimizer.hpp>
#include <spillway/plan/calibration.hpp>
#include <spillway/plan/chrome_trace.hpp>
#include <spillway/plan/fitted_link.hpp>
#include <spillway/plan/json.hpp>
#include <spillway/shard/dtensor.hpp>
#include <spillway/shard/dtensor_extensions.hpp>
#include <spillway/shard/static_placements.hpp>
#include <spillway/store/attach_part.hpp>
#include <spillway/store/fully_shard.hpp>
#include <spillway/store/tensor_store.hpp>
#include <spillway/swap/async_swapper.hpp>
#include <spillway/swap/device_swapper.hpp>
#include <spillway/tree/kwargs.hpp>
#include <spillway/tree/recursive_to.hpp>
#include <spillway/tree/state_dict.hpp>
#include <spillway/tree/sync.hpp>
#include <spillway/tree/verify.hpp>

#if __has_include(<dlpack/dlpack.h>)
#include <spillway/core/dlpack.hpp>
#endif
