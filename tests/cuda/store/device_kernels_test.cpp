// Training on an accelerator with kernels: its bits, its waits and its bytes.
#include "bench/gpu/cases.hpp"
#include "cuda/job_bits.hpp"
#include "optim/digest.hpp"
#include "rig.hpp"
#include "support/kernel_double.hpp"

namespace spillway::test {

using KernelStore = TensorStore<KernelDouble>;

TEST_CASE("an optimizer's kernels give the host's bits") {
  const gpu::Session session({.schedule = GENERATE(Schedule::delayed, Schedule::lazy)});
  CHECK_NOTHROW(check_job_bits<KernelDouble::Ops>());
  CHECK(optim::digest_of_training<KernelStore>(1, GENERATE(false, true)) == optim::expected_digest);
}

/// Equal layers, each of whose gradients is a function of its weights.
template <class Store>
struct Layers {
  static constexpr bool on_cpu = std::same_as<Store, TensorStore<>>;

  Layers(Store& in, int count, DType type, const OptimizerOptions& options, std::int64_t tile_rows)
      : store(in), dtype(type), optimizer(store, AdamW{}, options) {
    for (int i = 0; i < count; ++i) {
      optimizer.add(
          ids.emplace_back(store.create(std::to_string(i), dtype, shape)),
          {.tile_rows = tile_rows, .gradient_dtype = tile_rows == 16 ? dtype : DType::f32});
    }
  }
  ~Layers() {
    error_of([&] { store.accelerator().synchronize(); });
  }  // NOLINT(*-exception-escape)

  void passes(int terms) {
    for (const TensorId id : ids) {
      optimizer.update(id);
      store.read(id, access).release();
    }
    for (auto id = ids.rbegin(); id != ids.rend(); ++id) {
      const auto weights = store.read(*id, access);
      const auto derive = [format = detail::FloatFormat(dtype),
                           count = shape.elements()](std::span<const std::span<std::byte>> data) {
        for (std::size_t i = 0; std::cmp_less(i, count); ++i) {
          format.store({data[1].data()}, i,
                       3 * format.load({data[0].data()}, i) - static_cast<float>(i % 101) / 50 + 1);
        }
      };
      auto* const from = const_cast<std::byte*>(weights.view().data());
      if constexpr (on_cpu) {
        derive(std::array{std::span(from, term.size()), std::span(term.data(), term.size())});
      } else {
        gpu::launch(access.stream.native(),
                    {gpu::in(from, term.size()), gpu::out(term.data(), term.size())}, derive);
      }
      for (int i = 0; i < terms; ++i) {
        store.accumulate(optimizer.gradient(*id),
                         {term.data(), dtype, shape, weights.view().device()}, ReduceOp::sum,
                         access);
      }
      if constexpr (detail::runs_on_device<Store>) optimizer.gradient_ready(*id);
    }
  }

  std::string train(int steps) {
    std::string seen;
    for (int i = 0; i < steps; ++i) {
      const auto step = store.step();
      passes(2);
      seen += std::to_string(std::bit_cast<std::uint64_t>(optimizer.begin_step().gradient_norm));
    }
    return seen + digest();
  }
  std::string digest() {
    optimizer.finish_step();
    std::string seen;
    for (const TiledTensor& tensor : optimizer.tensors()) {
      const auto lease = store.read(tensor.id, {.host = true});
      seen += std::to_string(detail::checksum(lease.bytes()));
    }
    return seen;
  }

  Store& store;
  DType dtype;
  const Shape shape{16, 256};
  typename Store::Access access{.stream = store.accelerator().create_stream()};
  typename detail::AcceleratorOf<Store>::Buffer term =
      store.accelerator().allocate({.bytes = dtype.bytes(shape.elements())});
  Optimizer<Store, AdamW> optimizer;
  std::vector<TensorId> ids;
};

TEST_CASE("training in kernels gives the CPU's bits under any budgets") {
  const gpu::Session session(
      {.schedule = GENERATE(Schedule::delayed, Schedule::lazy), .max_delay_microseconds = 20});
  const DType dtype = GENERATE(DType::f32, DType::bf16);
  const TempDir dir;
  TensorStore<> cpu({.budget = unlimited});
  const std::string expected = Layers(cpu, 5, dtype, {.max_gradient_norm = 1}, 0).train(4);
  for (const bool state_on_host : {false, true}) {
    for (const auto& [host, device] :
         {std::pair(96_KiB, 64_KiB), {96_KiB, 1_MiB}, {2_MiB, 96_KiB}}) {
      CAPTURE(state_on_host, host, device);
      KernelStore store({.budget = host, .swap_dirs = {dir.path()}, .device_budget = device});
      CHECK(Layers(store, 5, dtype, {.max_gradient_norm = 1, .state_on_host = state_on_host}, 4)
                .train(4) == expected);
      CHECK(store.stats().peak_bytes <= host);
      CHECK(store.stats().device.peak_bytes <= device);
    }
  }
}

TEST_CASE("a step in kernels is made exactly once, whichever CUDA call fails", "[double]") {
  const bool state_on_host = GENERATE(false, true);
  std::string expected;
  std::size_t failures = 0;
  for (std::size_t nth = 0; nth == 0 || nth == 1 || fake_cuda::has_failed();
       nth += nth == 0 ? 1 : 11) {
    INFO("call " << nth);
    fake_cuda::reset({.schedule = Schedule::lazy, .patience = 4});
    KernelStore store({.budget = 1_MiB, .device_budget = 128_KiB});
    Layers layers(store, 3, DType::bf16, {.state_on_host = state_on_host}, 16);
    layers.passes(1);
    if (nth != 0) fake_cuda::fail({.nth = nth});
    if (error_of([&] { layers.optimizer.step(); })) {
      ++failures;
      layers.optimizer.steps() == 0 ? void(layers.optimizer.step())
                                    : layers.optimizer.finish_step();
    }
    const bool reached = fake_cuda::has_failed();
    if (nth != 0 && !reached) {
      fake_cuda::reset();
      break;
    }
    if (nth == 0) expected = layers.digest();
    REQUIRE(layers.digest() == expected);
    REQUIRE(fake_cuda::faults().empty());
  }
  CHECK(failures > 3);
}

TEST_CASE("a step that the device has no room for changes nothing") {
  const gpu::Session session;
  KernelStore store({.budget = 1_MiB, .device_budget = 128_KiB});
  Layers layers(store, 1, DType::f32, {}, 16);
  layers.passes(1);
  {
    const auto hog = store.reserve_device(100_KiB);
    check_error(Errc::over_budget, [&] { layers.optimizer.step(); }, "'0'", "A device_budget of");
  }
  CHECK(layers.optimizer.steps() == 0);
  CHECK(layers.optimizer.step().gradient_norm > 0);
}

/// Gives the bytes that cross the bus in a steady step, over those of the weights. An eighth of the
/// state fits the device, which is half of the weights.
template <class Store>
double steady_traffic(const DType& dtype = DType::f32, bool state_on_host = false) {
  constexpr int count = 64, steps = 2;
  constexpr std::size_t weight_bytes = count * 16_KiB;
  const std::array slow_bus{LinkPoint{1000, 1},
                            LinkPoint{2000, 2}};  // So that plans do not depend on the clocks.
  Store store({.budget = 32_MiB, .device_budget = weight_bytes / 2},
              PrefetchScheduler(LatencyBandwidth(slow_bus)));
  Layers layers(store, count, dtype, {.state_on_host = state_on_host}, 16);
  const auto moved = [] {
    return fake_cuda::counts().bytes_to_device + fake_cuda::counts().bytes_to_host;
  };
  // The clocks may bring a new plan at any time, and a few steps pass before one is steady.
  std::size_t before = 0;
  bool waited = false;
  for (int age = 0, all = 0; age < 3 + steps; ++all) {
    REQUIRE(all < 200);
    if (age == 3) before = moved(), waited = false;
    const StoreStats stats = store.stats();
    const auto step = store.step();
    const std::size_t waits = host_waits();
    layers.passes(1);
    waited = waited || host_waits() != waits || store.stats().stall_seconds != stats.stall_seconds;
    layers.optimizer.begin_step();
    if constexpr (!detail::runs_on_device<Store>) layers.optimizer.finish_step();
    age = store.stats().device.plans == stats.device.plans ? age + 1 : 0;
  }
  CHECK_FALSE(waited);
  return static_cast<double>(moved() - before) / steps / weight_bytes;
}

TEST_CASE("a steady training step has no host wait in its passes, and moves little", "[double]") {
  const gpu::Session session(idle_device);
  // On the host: the weights go up twice, less what stays between the passes, and the gradients
  // down.
  CHECK(steady_traffic<TensorStore<CudaAccelerator>>() <= 1.1 * (3 - 0.5));
  // In kernels: the weights go up twice and down once, and the gradients and both moments go each
  // way. What the device holds is spared three trips at best.
  CHECK(steady_traffic<KernelStore>() <= 1.1 * (9 - 3 * 0.5));
  // In bf16, weights and gradients are half the size and go each way once, as does a master.
  // Kernels move pinned state by themselves, which the double does not count.
  CHECK(6 + steady_traffic<KernelStore>(DType::bf16, true) <= 1.1 * (8 - 3 * 0.5));
  // Streaming it splits the device between buffers of two sizes, so less is spared.
  CHECK(steady_traffic<KernelStore>(DType::bf16) <= 8 - 0.25);
}

TEST_CASE("the GPU benchmark's cases run") {
  const gpu::Session session({.max_delay_microseconds = 0});
  const TempDir dir;
  CHECK(on_gpu::experts<KernelStore>(1, 4_KiB, 4) > 0);
  CHECK(on_gpu::loading<KernelStore>(dir.path() / "model.safetensors", 4, 64) == 0);
  const auto forward = [](const void*, const CudaAccelerator::Stream&) {};
  const auto backward = [](const void* weights, void* gradient,
                           const CudaAccelerator::Stream& stream) {
    CudaAccelerator().copy({gradient, weights, 2 * 64 * 64}, stream);
  };
  const double norm = on_gpu::training<KernelStore>(16, 64, false, 1, forward, backward);
  CHECK(norm > 0);
  CHECK(on_gpu::training<KernelStore>(16, 64, true, 1, forward, backward) == norm);
}

}  // namespace spillway::test
