// What the driver charges, and the calls that servers need, on a device.
#include <future>
#include <random>

#include "rig.hpp"

namespace spillway::test {

TEST_CASE("experts fill the device budget, as the driver counts it, with no allocation",
          "[double]") {
  const gpu::Session session({.schedule = Schedule::lazy});
  const bool mixed = GENERATE(false, true);
  INFO("mixed " << mixed);
  constexpr std::size_t budget = 96_MiB;
  GpuRig rig(8_MiB, budget);
  std::vector<TensorId> ids;
  const auto size_of = [&](std::size_t i) {
    return !mixed ? 3_MiB : i % 3 == 2 ? 1'290'240 : 884'736;
  };
  for (std::size_t i = 0; i < 240; ++i)
    ids.push_back(rig.store.create(std::to_string(i), DType::u8, {size_of(i)}));
  std::mt19937 random(1);
  const GpuAccess access{.stream = rig.first.stream, .record = false};
  const auto run = [&](int count) {
    for (int i = 0; i < count; ++i) {
      const std::size_t expert = random() % 80;
      for (std::size_t part = 0; part < 3; ++part)
        rig.store.read(ids[3 * expert + part], access).release();
    }
    return fake_cuda::calls("cudaMalloc") + fake_cuda::calls("cudaFree");
  };
  const std::size_t calls = run(mixed ? 60 : 15);
  CHECK(run(mixed ? 40 : 10) == calls);
  std::size_t ready = 0;
  for (std::size_t i = 0; i < ids.size(); ++i) ready += rig.store.is_ready(ids[i]) ? size_of(i) : 0;
  CHECK(ready >= budget / 100 * (mixed ? 90 : 95));
  CHECK(rig.counts().peak_device_bytes <= budget);

  rig.store.set_device_budget(budget / 3);
  CHECK(rig.counts().device_bytes <= budget / 3);
}

TEST_CASE("a declared step is planned on the device, and records a thread that joins it") {
  const gpu::Session session;
  GpuRig rig(2_MiB, 512_KiB);
  const Weights weights(rig.store, rig.dir, std::vector<std::size_t>(16, 64_KiB));
  std::vector<StepAccess> declared;
  for (const TensorId id : weights.ids) declared.push_back({id});
  {
    const auto step = rig.store.step("both", declared);
    for (std::size_t i = 0; i < 8; ++i) rig.expect(weights.ids[i], weights.contents[i], rig.first);
    std::async(std::launch::async, [&] {
      step.join();
      for (std::size_t i = 8; i < 16; ++i)
        rig.expect(weights.ids[i], weights.contents[i], rig.second);
    }).get();
  }
  CHECK(rig.right());
  const auto device = rig.store.stats().device;
  CHECK((device.plans == 1 && device.off_plan_accesses == 0 && device.prefetches >= 8));
  CHECK(rig.store.device_trace("both").tensors.size() == 16);
  CHECK(rig.store.step_stats().at(0).bytes_to_device >= 1_MiB);
  CHECK(rig.store.device_estimate("both", 2_MiB).bytes_read == 0);
}

TEST_CASE("rows are gathered into device memory, with what the device has changed") {
  const gpu::Session session;
  GpuRig rig(256_KiB, 1_MiB);
  std::vector<std::byte> table = random_bytes(100 * 3000, 1);
  const TensorId id =
      rig.store.attach("table", DType::u8, {100, 3000}, rig.dir.write("table", table), 0);
  rig.fill(rig.store.rows(id, 7, 8), 2, rig.second);
  fill_random(std::span(table).subspan(7 * 3000, 3000), 2);
  const std::vector<std::int64_t> rows{99, 7, 0, 1, 7, 50};
  std::vector<std::byte> expected;
  for (const std::int64_t row : rows)
    std::copy_n(table.begin() + row * 3000, 3000, std::back_inserter(expected));
  const auto buffer = rig.acc.allocate({.bytes = expected.size()});
  rig.store.gather_rows(id, rows, {buffer.data(), DType::u8, {6, 3000}, rig.acc.device()},
                        rig.first);
  CHECK(gpu::download(rig.first.stream.native(), buffer.data(), expected.size()) == expected);
}

TEST_CASE("a cache that grows on the device never crosses the bus while it fits") {
  const gpu::Session session;
  GpuRig rig(1_MiB, 1_MiB);
  const TensorId id = rig.store.create_growing("kv", DType::u8, {0, 1000});
  std::vector<std::byte> expected;
  for (std::int64_t count = 1; count <= 40; ++count) {
    const auto step = rig.store.step();
    rig.store.resize(id, count);
    rig.fill(rig.store.rows(id, count - 1, count), expected.size(), rig.first);
    std::ranges::copy(random_bytes(1000, expected.size()), std::back_inserter(expected));
    rig.expect(id, expected, rig.first);
  }
  CHECK(rig.right());
  CHECK(rig.store.stats().device.bytes_to_device + rig.store.stats().device.bytes_to_host == 0);
  CHECK(rig.store.stats().device.used_bytes < 100_KiB);
  rig.expect(id, expected, rig.host);
  CHECK(rig.right());
}

TEST_CASE("16-bit terms are added to an f32 gradient, from the host and the device") {
  const gpu::Session session;
  GpuRig rig(64_KiB, 1_MiB);
  const TensorId grad = rig.store.create("g", DType::f32, {30'000});
  const std::vector<std::uint16_t> ones(30'000, 0x3F80);
  const auto buffer = rig.acc.allocate({.bytes = 60'000});
  gpu::upload(rig.first.stream.native(), buffer.data(), std::as_bytes(std::span(ones)));
  rig.store.accumulate(grad, {ones.data(), DType::bf16, {30'000}}, ReduceOp::sum);
  rig.store.accumulate(grad, {buffer.data(), DType::bf16, {30'000}, rig.acc.device()},
                       ReduceOp::sum, rig.first);
  const std::vector<float> twos(30'000, 2);
  rig.expect(grad, std::as_bytes(std::span(twos)), rig.second);
  CHECK(rig.right());
}

}  // namespace spillway::test
