// Streams a stack of cuBLAS layers through a device budget that is smaller than their weights, and
// compares the result and the speed with those of the same stack held on the GPU.
#include <cublas_v2.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include <spillway/accel/cuda_accelerator.hpp>
#include <spillway/store/tensor_store.hpp>

#include "common/command_line.hpp"

namespace {

using spillway::CudaAccelerator;
using spillway::DType;
using spillway::MemoryKind;
using Buffer = CudaAccelerator::Buffer;
using Store = spillway::TensorStore<CudaAccelerator>;

constexpr const char* description =
    "Streams square float32 layers to the GPU, and checks the result against the resident run.\n"
    "The GPU needs room for both: the whole model and the device budget.";

void check(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw std::runtime_error(std::string("cuBLAS: ") + cublasGetStatusString(status));
}

/// Uniform values of this variance and no mean.
void fill(std::span<float> values, double variance, spillway::Generator& generator) {
  const auto limit = static_cast<float>(std::sqrt(3 * variance));
  spillway::GeneratorState state = generator.take(values.size());
  for (float& value : values) {
    const auto bits = static_cast<float>(spillway::Generator::value_at(state) >> 40);
    value = (bits * 0x1p-23F - 1) * limit;
    ++state.offset;
  }
}

/// The engine: it multiplies a batch by one layer after another, wherever their weights are.
class Engine {
 public:
  Engine(const CudaAccelerator& gpu, int width, int batch)
      : gpu_(gpu),
        width_(width),
        batch_(batch),
        host_(allocate(MemoryKind::pinned)),
        input_(allocate(MemoryKind::device)),
        x_(allocate(MemoryKind::device)),
        y_(allocate(MemoryKind::device)) {
    cublasHandle_t handle = nullptr;
    check(cublasCreate(&handle));
    blas_.reset(handle);
    check(cublasSetStream(handle, stream_.native()));
    fill(host_values(), 1, gpu.generator());
    gpu.copy({input_.data(), host_.data(), host_.size()}, stream_);
  }

  const CudaAccelerator::Stream& stream() const { return stream_; }

  void start() { gpu_.copy({x_.data(), input_.data(), input_.size()}, stream_); }

  void multiply(const std::byte* weights) {
    const float one = 1;
    const float zero = 0;
    check(cublasSgemm(blas_.get(), CUBLAS_OP_N, CUBLAS_OP_N, width_, batch_, width_, &one,
                      reinterpret_cast<const float*>(weights), width_,
                      reinterpret_cast<const float*>(x_.data()), width_, &zero,
                      reinterpret_cast<float*>(y_.data()), width_));
    std::swap(x_, y_);
  }

  std::vector<float> result() {
    gpu_.copy({host_.data(), x_.data(), host_.size()}, stream_);
    gpu_.synchronize(stream_);
    return {host_values().begin(), host_values().end()};
  }

  /// Seconds for each of a few steps in a row. One goes before them, so that what was fetched while
  /// other work was being timed does not flatter them.
  template <class Work>
  double seconds_per_step(Work step) {
    step();
    gpu_.synchronize(stream_);
    const auto begin = std::chrono::steady_clock::now();
    for (int i = 0; i < timed_steps; ++i) step();
    gpu_.synchronize(stream_);
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - begin).count() /
           timed_steps;
  }

  static constexpr int timed_steps = 3;

 private:
  Buffer allocate(MemoryKind kind) const {
    return gpu_.allocate({DType::f32.bytes(std::int64_t{width_} * batch_), 256, kind});
  }
  std::span<float> host_values() const {
    return {reinterpret_cast<float*>(host_.data()), host_.size() / sizeof(float)};
  }

  CudaAccelerator gpu_;
  CudaAccelerator::Stream stream_ = gpu_.create_stream();
  int width_;
  int batch_;
  Buffer host_, input_, x_, y_;
  std::unique_ptr<cublasContext, decltype(&cublasDestroy)> blas_{nullptr, cublasDestroy};
};

struct Layer {
  spillway::TensorId id;
  Buffer resident;
};

Layer add_layer(Store& store, int index, int width) {
  const CudaAccelerator& gpu = store.accelerator();
  const auto id = store.create("layer." + std::to_string(index), DType::f32, {width, width});
  const auto weights = store.overwrite(id, {.host = true});
  fill(weights.view().as<float>(), 1.0 / width, gpu.generator());
  Buffer resident = gpu.allocate({.bytes = weights.bytes().size(), .alignment = 256});
  gpu.copy({resident.data(), weights.bytes().data(), resident.size()}, {});
  gpu.synchronize();
  return {id, std::move(resident)};
}

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

void compare(Store& store, const std::vector<Layer>& layers, Engine& engine, int batch, int rounds,
             std::size_t device_budget) {
  const CudaAccelerator& gpu = store.accelerator();
  const std::string phase = "batch " + std::to_string(batch);
  const auto resident = [&] {
    engine.start();
    for (const Layer& layer : layers) engine.multiply(layer.resident.data());
  };
  const auto streamed = [&] {
    auto step = store.step(phase);
    engine.start();
    for (const Layer& layer : layers) {
      const auto weights = store.read(layer.id, {.stream = engine.stream()});
      engine.multiply(weights.view().data());
    }
    step.finish();
  };
  const std::size_t layer_bytes = layers.front().resident.size();
  const Buffer from = gpu.allocate({.bytes = layer_bytes, .kind = MemoryKind::pinned});
  const Buffer to = gpu.allocate({.bytes = layer_bytes});
  const auto copy_model = [&] {
    for (std::size_t i = 0; i < layers.size(); ++i) {
      gpu.copy({to.data(), from.data(), layer_bytes}, engine.stream());
    }
  };

  resident();
  const std::vector<float> expected = engine.result();
  const auto is_usable = [](float value) { return std::isfinite(value); };
  if (!std::all_of(expected.begin(), expected.end(), is_usable) || expected.front() == 0) {
    throw std::runtime_error("the resident result is degenerate; use fewer or wider layers");
  }
  const auto check_streamed = [&] {
    if (std::memcmp(engine.result().data(), expected.data(), expected.size() * sizeof(float)) !=
        0) {
      throw std::runtime_error("at " + phase + ", the streamed result is not the resident one");
    }
  };
  for (int i = 0; i < 3; ++i) {  // The first is recorded, and the others settle the plan.
    streamed();
    check_streamed();
  }

  std::vector<double> resident_times, streamed_times, copy_times;
  const auto moved_before = store.stats().device.bytes_to_device;
  for (int round = 0; round < rounds; ++round) {
    resident_times.push_back(engine.seconds_per_step(resident));
    copy_times.push_back(engine.seconds_per_step(copy_model));
    streamed_times.push_back(engine.seconds_per_step(streamed));
    check_streamed();
  }
  const double moved = static_cast<double>(store.stats().device.bytes_to_device - moved_before) /
                       (rounds * (Engine::timed_steps + 1));
  const std::size_t model_bytes = layers.size() * layer_bytes;
  const double bandwidth = static_cast<double>(model_bytes) / median(copy_times);
  // What no plan can avoid, so that needless copies count against the step.
  const double copy_seconds =
      static_cast<double>(model_bytes - std::min(model_bytes, device_budget)) / bandwidth;
  const double resident_seconds = median(resident_times);
  const double step_seconds = median(streamed_times);
  const double ratio = step_seconds / std::max(resident_seconds, copy_seconds);
  std::printf(
      "%s: same bits. step %.2f ms, resident %.2f ms, copy %.2f ms\n"
      "  %.0f%% of the resident speed, %.0f%% of the copy bandwidth of %.1f GB/s\n"
      "  step / max(resident, copy) = %.2f, target 1.10: %s\n",
      phase.c_str(), 1e3 * step_seconds, 1e3 * resident_seconds, 1e3 * copy_seconds,
      100 * resident_seconds / step_seconds, 100 * moved / step_seconds / bandwidth,
      bandwidth / 1e9, ratio, ratio <= 1.1 ? "met" : "missed");
}

void run(CLI::App& app, int argc, char** argv) {
  int count = 64;
  int width = 4096;
  int rounds = 5;
  std::vector<int> batches{256, 2048, 8192};
  std::string swap_dir;
  spillway::StoreOptions options{.budget = spillway::unlimited};
  app.option_defaults()->always_capture_default();
  app.add_option("--layers", count)->transform(cli::at_least(1));
  app.add_option("--width", width, "of a layer")->transform(cli::at_least(1));
  app.add_option("--batch", batches, "a line for each")
      ->delimiter(',')
      ->transform(cli::at_least(1));
  app.add_option("--rounds", rounds, "timings of each kind")->transform(cli::at_least(1));
  app.option_defaults()->always_capture_default(false);
  app.add_option("--device-budget", options.device_budget, "(a quarter of the model)")
      ->transform(cli::size());
  app.add_option("--budget", options.budget, "of host memory (unlimited)")->transform(cli::size());
  app.add_option("--swap-dir", swap_dir, "for what --budget leaves out")->check(cli::path());
  app.parse(argc, argv);

  const std::size_t model_bytes = DType::f32.bytes(spillway::Shape{count, width, width}.elements());
  if (app.count("--device-budget") == 0) options.device_budget = model_bytes / 4;
  if (!swap_dir.empty()) options.swap_dirs = {swap_dir};
  Store store(options);

  std::vector<Layer> layers;
  for (int i = 0; i < count; ++i) layers.push_back(add_layer(store, i, width));
  std::printf("%d layers, %s in all, through %s of %s\n", count,
              spillway::format_bytes(model_bytes).c_str(),
              spillway::format_bytes(options.device_budget).c_str(),
              store.accelerator().device_name().c_str());
  for (const int batch : batches) {
    Engine engine(store.accelerator(), width, batch);
    compare(store, layers, engine, batch, rounds, options.device_budget);
  }
  const spillway::StoreStats stats = store.stats();
  std::printf("peak on the device %s, read from disk %s\n",
              spillway::format_bytes(stats.device.peak_bytes).c_str(),
              spillway::format_bytes(stats.bytes_read).c_str());
}

}  // namespace

int main(int argc, char** argv) {
  return cli::run("spillway-cuda", description, [&](CLI::App& app) { run(app, argc, argv); });
}
