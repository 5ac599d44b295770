// Training and checkpoints on a device store, against the same program on the CPU's.
#include <fstream>

#include <spillway/checkpoint/checkpoint.hpp>

#include "rig.hpp"

namespace spillway::test {

/// Each gradient is a function of the weights, so a stale copy on either tier changes the result.
template <class Store>
struct Training {
  Training(Store& in, const typename Store::Access& on) : store(in), access(on) {
    for (const std::int64_t rows : {300, 7, 40}) {
      weights.push_back(store.create(detail::concat('w', rows), DType::f32, {rows, 128}));
      optimizer.add(weights.back(), {.tile_rows = 16});
    }
  }

  static void derive(std::span<const std::byte> from, std::span<std::byte> to) {
    for (std::size_t at = 0; at < from.size(); at += sizeof(float)) {
      float value = 0;
      std::memcpy(&value, &from[at], sizeof value);
      value = 3 * value - static_cast<float>(at % 101) / 50 + 1;
      std::memcpy(&to[at], &value, sizeof value);
    }
  }

  void run(int steps) {
    for (int i = 0; i < steps; ++i) {
      const auto step = store.step();
      for (const TensorId id : weights) backward(id);
      optimizer.step();
    }
  }

  void backward(TensorId id) {
    const TensorId scratch = store.create("scratch", DType::f32, store.info(id).shape);
    {
      const auto weight = store.read(id, access);
      const auto term = store.overwrite(scratch, access);
      if constexpr (std::same_as<Store, GpuStore>) {
        const std::size_t bytes = term.view().size_bytes();
        gpu::launch(access.stream.native(),
                    {gpu::in(weight.view().data(), bytes), gpu::out(term.view().data(), bytes)},
                    [](gpu::Operands data) { derive(data[0], data[1]); });
      } else {
        derive(weight.bytes(), term.bytes());
      }
      for (int twice = 0; twice < 2; ++twice) {
        store.accumulate(optimizer.gradient(id), term.view(), ReduceOp::sum, access);
      }
    }
    store.erase(scratch);
  }

  /// The bytes of a checkpoint's tensors.
  std::string save(const std::filesystem::path& dir) {
    std::string bytes;
    for (const auto& file :
         std::filesystem::directory_iterator(save_checkpoint(store, dir, optimizer))) {
      std::ifstream in(file.path(), std::ios::binary);
      if (file.path().extension() == ".safetensors") bytes.append(std::istreambuf_iterator(in), {});
    }
    return bytes;
  }

  Store& store;
  typename Store::Access access;
  Optimizer<Store, AdamW> optimizer{store, {}, {.max_gradient_norm = 1}};
  std::vector<TensorId> weights;
};

TEST_CASE("training, saving and resuming on a device give the CPU's bits") {
  const gpu::Session session(
      {.schedule = GENERATE(Schedule::delayed, Schedule::lazy), .max_delay_microseconds = 20});
  const TempDir dir;
  TensorStore<> cpu({.budget = unlimited});
  Training expected(cpu, {});
  expected.run(5);

  GpuRig tight(120_KiB, 320_KiB);
  Training first(tight.store, tight.first);
  first.run(3);
  // The save must find these weights on the device alone, and the load must replace those.
  tight.store.update(first.weights[1], tight.second).release();
  first.save(dir.path() / "middle");
  CHECK(tight.store.stats().bytes_written > 0);

  GpuRig roomy(8_MiB, 1_MiB);
  Training second(roomy.store, roomy.second);
  for (const TensorId id : second.weights) roomy.fill(id, 1, roomy.first);
  load_checkpoint(roomy.store, dir.path() / "middle", second.optimizer);
  second.run(2);
  const std::string saved = second.save(dir.path() / "device");
  CHECK(saved.size() > 3 * 347 * 512);
  CHECK((saved == expected.save(dir.path() / "cpu")));
  CHECK(roomy.store.stats().bytes_written == 0);
}

}  // namespace spillway::test
