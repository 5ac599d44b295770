// Everything that needs no CUDA, NCCL or MPI.
#pragma once

#include <spillway/accel/cpu_accelerator.hpp>
#include <spillway/checkpoint/checkpoint.hpp>
#include <spillway/checkpoint/safetensors.hpp>
#include <spillway/core/eigen.hpp>
#include <spillway/core/timer.hpp>
#include <spillway/optim/optimizer.hpp>
#include <spillway/plan/chrome_trace.hpp>
#include <spillway/plan/json.hpp>
#include <spillway/store/tensor_store.hpp>
#include <spillway/swap/async_swapper.hpp>
