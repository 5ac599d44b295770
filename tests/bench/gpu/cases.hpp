// The cases of `./dev gpu`'s benchmark: experts, loading and training. They take the accelerator
// and the model's arithmetic as arguments, so that small ones run on the doubles too.
#pragma once

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <random>
#include <vector>

#include <spillway/checkpoint/safetensors.hpp>
#include <spillway/checkpoint/safetensors_writer.hpp>
#include <spillway/core/timer.hpp>
#include <spillway/optim/optimizer.hpp>
#include <spillway/store/tensor_store.hpp>

namespace spillway::on_gpu {

template <class Run>
double median_seconds(int rounds, Run run) {
  std::vector<double> seconds;
  for (int i = 0; i < rounds; ++i) {
    const Timer timer;
    run();
    seconds.push_back(timer.seconds());
  }
  std::sort(seconds.begin(), seconds.end());
  return seconds[seconds.size() / 2];
}

template <class Store>
std::vector<TensorId> add_weights(Store& store, int count, const Shape& shape) {
  std::vector<TensorId> ids;
  for (int i = 0; i < count; ++i) {
    const auto lease = store.overwrite(
        ids.emplace_back(store.create(std::to_string(i), DType::bf16, shape)), {.host = true});
    std::fill(lease.bytes().begin(), lease.bytes().end(), std::byte{0x39});
  }
  return ids;
}

/// Each layer chooses 8 of its 64 experts by a Zipf law, hints at them, and reads them. A quarter
/// fit. Returns the share of the time for which the bus was busy.
template <class Store>
double experts(int layers, std::size_t expert_bytes, int tokens) {
  const std::size_t budget = static_cast<std::size_t>(layers) * 16 * expert_bytes;
  Store store({.budget = unlimited, .device_budget = budget});
  const auto& gpu = store.accelerator();
  const typename Store::Access access{.stream = gpu.create_stream(), .record = false};
  const auto ids = add_weights(store, layers * 64, {expert_bytes / 2});
  const auto from = gpu.allocate({.bytes = 16 * expert_bytes, .kind = MemoryKind::pinned});
  const auto to = gpu.allocate({.bytes = from.size()});
  const double bus = static_cast<double>(from.size()) / median_seconds(9, [&] {
                       gpu.copy({to.data(), from.data(), from.size()}, access.stream);
                       gpu.synchronize(access.stream);
                     });

  const std::size_t free_before = gpu.available_bytes();
  std::mt19937 random(1);
  std::discrete_distribution<std::size_t> zipf(64, 0.5, 64.5, [](double rank) { return 1 / rank; });
  const auto decode = [&] {
    for (int token = 0; token < tokens; ++token) {
      for (std::size_t first = 0; first < ids.size(); first += 64) {
        std::vector<TensorId> chosen;
        while (chosen.size() < 8) {
          const TensorId id = ids[first + zipf(random)];
          if (std::find(chosen.begin(), chosen.end(), id) == chosen.end()) chosen.push_back(id);
        }
        for (const TensorId id : chosen) store.prefetch(id, access);
        for (const TensorId id : chosen) store.read(id, access).release();
      }
      gpu.synchronize(access.stream);
    }
  };
  for (const TensorId id : ids) store.read(id, access).release();
  decode();
  const std::uint64_t before = store.stats().device.bytes_to_device;
  const double seconds = median_seconds(1, decode);
  const double busy =
      static_cast<double>(store.stats().device.bytes_to_device - before) / bus / seconds;
  const std::size_t charged = free_before - std::min(free_before, gpu.available_bytes());
  std::printf(
      "experts: the bus of %.1f GB/s is %.0f%% busy (target 90%%); the driver charges %.2f of the "
      "budget\n",
      bus / 1e9, 100 * busy, static_cast<double>(charged) / static_cast<double>(budget));
  return busy;
}

/// Writes a model to `path`, and times loading it from the page cache. Returns what the host keeps.
template <class Store>
std::size_t loading(const std::filesystem::path& path, int layers, std::int64_t width) {
  {
    Store store({.budget = unlimited, .device_budget = unlimited});
    std::vector<TiledTensor> tensors;
    for (const TensorId id : add_weights(store, layers, {width, width})) tensors.push_back({id});
    write_safetensors(store, path, tensors);
  }
  std::vector<char> piece(1_MiB);
  for (std::ifstream file(path, std::ios::binary); file.read(piece.data(), 1_MiB);) {
  }
  std::size_t kept = 0;
  const double seconds = median_seconds(3, [&] {
    Store store({.budget = unlimited, .device_budget = unlimited});
    const auto model = attach_safetensors(store, path);
    for (const auto& tensor : model.tensors) store.prefetch(store.find(tensor.name));
    for (const auto& tensor : model.tensors) store.read(store.find(tensor.name)).release();
    store.accelerator().synchronize();
    kept = store.stats().used_bytes - std::min(store.stats().used_bytes, store.reserved_bytes());
  });
  std::printf("loading: %s warm in %.2f s, with making and ending the store; the host keeps %s\n",
              format_bytes(std::filesystem::file_size(path)).c_str(), seconds,
              format_bytes(kept).c_str());
  return kept;
}

/// AdamW on bf16 layers, with an eighth of the state on the device. `forward(weights, stream)` and
/// `backward(weights, gradient, stream)` queue a layer's passes. Returns the last gradient norm.
template <class Store, class Forward, class Backward>
double training(int layers, std::int64_t width, bool state_on_host, int steps, Forward forward,
                Backward backward) {
  const Shape shape{width, width};
  const std::size_t state_bytes = 16 * static_cast<std::size_t>(layers * shape.elements());
  Store store({.budget = unlimited, .device_budget = state_bytes / 8});
  const auto& gpu = store.accelerator();
  const typename Store::Access access{.stream = gpu.create_stream()};
  const auto term = gpu.allocate({.bytes = DType::bf16.bytes(shape.elements())});
  Optimizer optimizer(store, AdamW{}, {.max_gradient_norm = 1, .state_on_host = state_on_host});
  const auto ids = add_weights(store, layers, shape);
  for (const TensorId id : ids)
    optimizer.add(id, {.tile_rows = width, .gradient_dtype = DType::bf16});

  double norm = 0;
  const auto step = [&] {
    const auto recording = store.step();
    for (const TensorId id : ids) {
      optimizer.update(id);
      const auto weights = store.read(id, access);
      forward(weights.view().data(), access.stream);
    }
    for (auto id = ids.rbegin(); id != ids.rend(); ++id) {
      const auto weights = store.read(*id, access);
      backward(weights.view().data(), term.data(), access.stream);
      store.accumulate(optimizer.gradient(*id), {term.data(), DType::bf16, shape, gpu.device()},
                       ReduceOp::sum, access);
      optimizer.gradient_ready(*id);
    }
    norm = optimizer.begin_step().gradient_norm;  // It waits for the passes.
  };
  for (int i = 0; i < steps; ++i) step();
  const double seconds = median_seconds(steps, step);
  optimizer.finish_step();
  gpu.synchronize();
  std::printf("training, with the state %s: %.2f s a step (target 0.87 on an H200)\n",
              state_on_host ? "in pinned memory" : "streaming", seconds);
  return norm;
}

}  // namespace spillway::on_gpu
