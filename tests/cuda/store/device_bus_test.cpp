// What crosses the bus, in what order, and who waits for it.
#include <spillway/core/dlpack.hpp>

#include "rig.hpp"

namespace spillway::test {

TEST_CASE("the double's copies to a device run first in, first out across streams", "[double]") {
  const gpu::Session session(idle_device);
  const CudaAccelerator acc;
  const auto host = acc.allocate({.bytes = 512, .kind = MemoryKind::pinned});
  const auto device = acc.allocate({.bytes = 512});
  const auto first = acc.create_stream();
  const auto second = acc.create_stream();
  acc.copy({device.data(), host.data(), 256}, first);
  acc.copy({device.data() + 256, host.data(), 256}, second);
  CHECK(fake_cuda::counts().bytes_ahead_of_last_copy == 256);
  acc.synchronize(second);
  CHECK(fake_cuda::pending(first.native()) == 0);
}

TEST_CASE("a demand copy waits behind at most an eighth of the budget", "[double]") {
  const gpu::Session session(idle_device);
  GpuRig rig(2_MiB, 2_MiB);
  std::vector<TensorId> ids;
  for (std::size_t i = 0; i < 40; ++i) {
    rig.fill(ids.emplace_back(rig.store.create(std::to_string(i), DType::u8, {40_KiB})), i,
             rig.host);
  }
  rig.expect(ids[0], 0, rig.first);
  REQUIRE(rig.right());
  for (std::size_t i = 1; i < 39; ++i) rig.store.prefetch(ids[i]);
  const bool was_hinted = GENERATE(false, true);
  const std::size_t wanted = was_hinted ? 38 : 39;
  const std::size_t waits = host_waits();
  rig.expect(ids[wanted], wanted, rig.first);
  CHECK(host_waits() == waits);
  CHECK(fake_cuda::counts().bytes_ahead_of_last_copy <= rig.budget / 8);
  CHECK(fake_cuda::counts().bytes_ahead_of_last_copy >= rig.budget / 16);
  for (std::size_t i = 0; i < 40; ++i) rig.expect(ids[i], i, rig.second);
  CHECK(rig.right());
  CHECK(fake_cuda::counts().bytes_to_device == 40 * 40_KiB);
}

TEST_CASE("a model that fits the device leaves no copy on the host") {
  const gpu::Session session;
  GpuRig rig(8_MiB, 8_MiB);
  const std::size_t empty = rig.store.stats().used_bytes;
  const Weights weights(rig.store, rig.dir, std::vector<std::size_t>(12, 300_KiB));
  const auto pass = [&] {
    const auto step = rig.store.step();
    for (std::size_t i = 0; i < 12; ++i) rig.expect(weights.ids[i], weights.contents[i], rig.first);
    CHECK(rig.right());
  };
  for (int i = 0; i < 4; ++i) pass();
  CHECK(rig.store.stats().used_bytes == empty);
  CHECK(rig.store.stats().bytes_read == 12 * 300_KiB);

  // Once it is pushed out, the host caches it after all.
  const auto hog = rig.store.reserve_device(7_MiB);
  for (int i = 0; i < 4; ++i) pass();
  CHECK(rig.store.stats().bytes_read <= 24 * 300_KiB);
}

TEST_CASE("memory is pinned after it is touched, and by no caller", "[double]") {
  const gpu::Session session;
  GpuRig rig(8_MiB, 1_MiB);
  const std::size_t here = fake_cuda::pinnings_here();
  const std::size_t anywhere = fake_cuda::calls("cudaHostRegister");
  const Weights weights(rig.store, rig.dir, {64_KiB});
  rig.expect(weights.ids[0], 0, rig.first);
  CHECK(rig.right());
  CHECK(fake_cuda::calls("cudaHostRegister") > anywhere);
  CHECK(fake_cuda::pinnings_here() == here);
  CHECK(fake_cuda::counts().untouched_pinnings + fake_cuda::counts().pageable_copies == 0);
}

TEST_CASE("zeros are made on the device") {
  const gpu::Session session;
  GpuRig rig(1_MiB, 1_MiB);
  const TensorId id = rig.store.create("z", DType::u8, {4, 64_KiB});
  rig.fill(rig.store.rows(id, 1, 2), 1, rig.host);
  std::vector<std::byte> expected(256_KiB);
  std::ranges::copy(random_bytes(64_KiB, 1), expected.begin() + 64_KiB);
  rig.expect(id, expected, rig.first);
  CHECK(rig.right());
  CHECK(rig.store.stats().device.bytes_to_device == 64_KiB);
}

TEST_CASE("accumulate never waits, and each term crosses the bus once", "[double]") {
  const gpu::Session session(idle_device);
  const DType dtype = GENERATE(DType::f32, DType::bf16);
  GpuRig rig(1_MiB, 1_MiB);
  const Shape shape{50, 301};
  const TensorId total = rig.store.create("total", DType::f32, shape);
  const auto term = rig.acc.allocate({.bytes = dtype.bytes(shape.elements())});
  const auto add = [&](float value, const GpuAccess& access) {
    gpu::launch(access.stream.native(), {gpu::out(term.data(), term.size())},
                [=](gpu::Operands data) {
                  for (std::size_t i = 0; i < 50 * 301; ++i)
                    detail::FloatFormat(dtype).store({data[0].data()}, i, value);
                });
    rig.store.accumulate(total, {term.data(), dtype, shape, rig.acc.device()}, ReduceOp::sum,
                         access);
  };
  const auto all_are = [&](float value) {
    const auto lease = rig.store.read(total, rig.host);
    return std::ranges::all_of(lease.view().as<float>(), [&](float sum) {
      return sum == value && std::signbit(sum) == std::signbit(value);
    });
  };
  add(-0.0F, rig.first);  // Added to zeros, it would lose its sign.
  CHECK((fake_cuda::calls("cudaLaunchHostFunc") == 0) == (dtype == DType::f32));
  CHECK(host_waits() == 0);
  CHECK(all_are(-0.0F));
  const std::size_t waits = host_waits();
  for (const float value : {1.0F, 2.0F, 4.0F}) add(value, rig.second);
  CHECK(host_waits() == waits);
  CHECK(all_are(7));
  CHECK(fake_cuda::counts().bytes_to_host == 4 * term.size());
  CHECK(fake_cuda::counts().bytes_to_device + fake_cuda::counts().pageable_copies == 0);
}

TEST_CASE("a lease that is released in a capture lasts until that ends", "[double]") {
  const gpu::Session session;
  GpuRig rig(1_MiB, 8_KiB);
  const TensorId id = rig.store.create("w", DType::u8, {4_KiB});
  const TensorId other = rig.store.create("other", DType::u8, {4_KiB});
  const auto target = rig.acc.allocate({.bytes = 4_KiB});
  rig.fill(id, 1, rig.first);
  auto lease = rig.store.read(id, rig.first);
  const auto graph = rig.acc.capture(
      [&](const auto& stream) {
        rig.acc.copy({target.data(), lease.view().data(), 4_KiB}, stream);
        lease.release();
        rig.fill(other, 2, rig.second);
        rig.expect(other, 2, rig.host);
        CHECK(rig.store.is_leased(id));
      },
      rig.first.stream);
  rig.acc.replay(graph, rig.first.stream);
  CHECK_FALSE(rig.store.is_leased(id));
  rig.fill(id, 3, rig.second);
  CHECK(fake_cuda::counts().device_synchronizations == 0);
  CHECK(same_bytes(gpu::download(rig.first.stream.native(), target.data(), 4_KiB),
                   random_bytes(4_KiB, 1)));
  CHECK(rig.right());
}

TEST_CASE("the device of managed memory is the runtime's answer, not DLPack's", "[double]") {
  const gpu::Session session;
  const auto memory = CudaAccelerator(1).allocate({.bytes = 4});
  DLTensor tensor{memory.data(), {kDLCUDAManaged, 0}, 0, {kDLFloat, 32, 1}, nullptr, nullptr, 0};
  CHECK(from_dlpack(tensor).device() == Device{DeviceKind::cuda, 1});
  tensor.data = &tensor;
  check_error(Errc::invalid_argument, [&] { return from_dlpack(tensor); }, "managed");
}

}  // namespace spillway::test
