// What a lease promises on a device: its order, its budgets, and what it moves.
#include "rig.hpp"

namespace spillway::test {

TEST_CASE("a late kernel's 7 is what an immediate eviction stores") {
  const gpu::Session session({.schedule = GENERATE(Schedule::delayed, Schedule::lazy)});
  GpuRig rig(64_KiB, 256_KiB);
  const TensorId id = rig.store.create("seven", DType::u8, {256, 1_KiB});
  const std::vector sevens(256_KiB, std::byte{7});
  {
    const auto lease = rig.store.overwrite(id, rig.first);
    gpu::delay(rig.first.stream.native());
    GpuEngine::write(rig.first, lease.view(), 0, sevens);
  }
  rig.fill(rig.store.create("other", DType::u8, {256_KiB}), 1, rig.second);
  CHECK(rig.store.stats().bytes_written >= 128_KiB);
  for (std::int64_t row = 0; row < 256; row += 32) {
    const auto lease = rig.store.read(rig.store.rows(id, row, row + 32), rig.host);
    CHECK(same_bytes(lease.bytes(), std::span(sevens).first(32_KiB)));
  }
}

TEST_CASE("device leases do not wait for the device", "[double]") {
  const gpu::Session session({.schedule = Schedule::lazy, .patience = UINT_MAX});
  GpuRig rig(4_MiB, 128_KiB);
  std::vector<TensorId> ids;
  for (std::size_t i = 0; i < 6; ++i) {
    rig.fill(ids.emplace_back(rig.store.create(std::to_string(i), DType::u8, {64_KiB})), i,
             rig.host);
  }
  for (std::size_t i = 0; i < 6; ++i) rig.expect(ids[i], i, rig.first);
  for (std::size_t i = 0; i < 6; ++i) rig.fill(ids[i], 10 + i, rig.second);
  for (std::size_t i = 0; i < 6; ++i) rig.expect(ids[i], 10 + i, rig.first);
  for (const TensorId id : ids) rig.store.erase(id);
  CHECK(fake_cuda::counts().waits == fake_cuda::calls("cudaStreamWaitEvent"));
  CHECK(fake_cuda::counts().device_synchronizations == 0);
  CHECK(fake_cuda::pending(rig.first.stream.native()) >= 12);
  CHECK(rig.right());
}

TEST_CASE("a store on a device refuses misuse clearly") {
  const gpu::Session session;
  check_error(Errc::invalid_argument, [] { GpuRig(1_MiB, 0); }, "device_budget");
  GpuRig rig(1_MiB, 1_MiB);
  GpuStore& store = rig.store;
  const TensorId id = store.create("w", DType::f32, {8, 8});
  const TensorId rows = store.rows(id, 2, 4);
  {
    const auto lease = store.read(id);
    CHECK(lease.view().device() == rig.acc.device());
    check_error(Errc::invalid_argument, [&] { return lease.bytes(); }, "'w'", ".host = true");
    check_error(Errc::busy, [&] { return store.update(rows, rig.host); }, "leased for reading");
    check_error(Errc::busy, [&] { store.erase(id); });
    CHECK(store.read(rows, rig.host));
  }
  const auto lease = store.update(rows, rig.host);
  check_error(Errc::busy, [&] { return store.read(id); }, "leased for writing");
  check_error(Errc::busy, [&] { store.discard(id); });
  CHECK(store.update(store.rows(id, 4, 8)));
  const ConstTensorView elsewhere(nullptr, DType::f32, {8, 8}, {DeviceKind::cuda, 7});
  check_error(
      Errc::invalid_argument, [&] { store.accumulate(id, elsewhere, ReduceOp::sum); }, "device 7");
}

TEST_CASE("a graph may use a lease that is held, but a capture cannot take one") {
  const gpu::Session session;
  GpuRig rig(1_MiB, 1_MiB);
  const CudaAccelerator::Stream& stream = rig.first.stream;
  const TensorId from = rig.store.create("from", DType::u8, {1000});
  const TensorId to = rig.store.create("to", DType::u8, {1000});
  rig.fill(from, 1, rig.first);
  REQUIRE(rig.right());  // Nothing is left to wait for, so CUDA itself would refuse nothing.
  const auto take = [&](const auto&) { rig.store.read(from, rig.first).release(); };
  check_error(
      Errc::invalid_argument, [&] { return rig.acc.capture(take, stream); }, "read 'from'",
      "capturing");

  const auto source = rig.store.read(from, rig.first);
  auto target = rig.store.overwrite(to, rig.first);
  const auto copy = [&](const auto& on) {
    rig.acc.copy({target.view().data(), source.view().data(), 1000}, on);
  };
  rig.acc.replay(rig.acc.capture(copy, stream), stream);
  rig.acc.capture([&](const auto&) { target.release(); }, stream);
  rig.expect(to, 1, rig.second);
  rig.expect(to, 1, rig.host);
  CHECK(rig.right());
}

TEST_CASE("an access succeeds whenever its own budget has room for it") {
  const gpu::Session session;
  GpuRig rig(64_KiB, 1_MiB);
  GpuStore& store = rig.store;
  CHECK(store.budget_bytes() - store.reserved_bytes() == 64_KiB);
  const TensorId small = store.create("small", DType::u8, {100});
  const TensorId large = store.create("large", DType::u8, {1_MiB - 256});
  const TensorId whole = store.create("whole", DType::u8, {1_MiB});
  CHECK(store.footprint(small) == 256);
  CHECK(store.footprint(small, rig.host) == detail::page_bytes());

  // The host's leases take all that they may, and the tensors are far larger than that.
  const auto hog = store.overwrite(store.create("hog", DType::u8, {64_KiB}), rig.host);
  check_error(Errc::over_budget, [&] { return store.read(small, rig.host); }, "A budget of");
  rig.fill(whole, 1, rig.first);
  {
    const auto held = store.read(small);
    rig.fill(large, 2, rig.second);
    check_error(
        Errc::over_budget, [&] { return store.read(whole); }, "A device_budget of 1048832 bytes");
  }
  {
    const auto reservation = store.reserve_device(256);
    check_error(Errc::over_budget, [&] { return store.read(whole); }, "device_budget");
    rig.expect(large, 2, rig.first);
  }
  rig.expect(whole, 1, rig.second);
  const auto everything = store.reserve_device(1_MiB);
  CHECK(rig.right());
  CHECK(store.stats().device.peak_bytes == 1_MiB);
  CHECK(store.stats().peak_bytes <= store.budget_bytes());
  if (gpu::is_double()) CHECK(rig.counts().device_bytes == 0);
  if (gpu::is_double()) CHECK(rig.counts().peak_device_bytes == 1_MiB);
}

TEST_CASE("only what is changed and alive leaves the device") {
  const gpu::Session session;
  GpuRig rig(1_MiB, 64_KiB);
  GpuStore& store = rig.store;
  const Weights weights(store, rig.dir, {64_KiB, 64_KiB});
  const TensorId dead = store.create("dead", DType::u8, {64_KiB});
  rig.expect(weights.ids[0], 0, rig.first);
  rig.fill(dead, 5, rig.host);
  rig.fill(dead, 6, rig.first);
  store.discard(dead);
  rig.expect(weights.ids[1], 1, rig.first);
  rig.fill(weights.ids[1], 7, rig.first);
  rig.fill(weights.ids[1], 8, rig.host);
  rig.fill(weights.ids[1], 9, rig.second);
  CHECK(store.stats().device.bytes_to_host == 0);
  store.flush();
  store.flush();
  CHECK(store.stats().device.bytes_to_host == 64_KiB);
  CHECK(store.stats().bytes_written == 64_KiB);
  rig.expect(weights.ids[1], 9, rig.host);
  CHECK(rig.right());
}

TEST_CASE("changed tensors stay on the device while they cannot be written") {
  const gpu::Session session;
  const bool swap = GENERATE(false, true);
  GpuRig rig(64_KiB, 256_KiB, swap);
  const TensorId changed = rig.store.create("changed", DType::u8, {256_KiB});
  const TensorId next = rig.store.create("next", DType::u8, {256_KiB});
  rig.fill(changed, 1, rig.first);
  rig.drive.fail_all(Direction::write, Fault::enospc);
  check_error(
      swap ? Errc::no_space : Errc::invalid_argument, [&] { rig.fill(next, 2, rig.first); },
      "'changed'");
  rig.expect(changed, 1, rig.second);
  rig.drive.clear();
  if (swap) rig.fill(next, 2, rig.first);
  rig.expect(changed, 1, rig.second);
  CHECK(rig.right());
}

TEST_CASE("copies go on while the engine is away") {
  const gpu::Session session;
  GpuRig rig(64_KiB, 1_MiB);
  const Weights weights(rig.store, rig.dir, {512_KiB});
  rig.store.prefetch(weights.ids[0]);
  wait_until([&] { return rig.store.stats().device.bytes_to_device == 512_KiB; });
  rig.expect(weights.ids[0], 0, rig.first);
  CHECK(rig.right());
  CHECK(rig.store.stats().device.demand_fetches == 0);
}

}  // namespace spillway::test
