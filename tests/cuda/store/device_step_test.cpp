// What planned steps move, and what they never do.
#include "rig.hpp"

namespace spillway::test {

/// An embedding and eight layers of three sizes.
inline std::vector<std::size_t> layer_sizes() {
  std::vector<std::size_t> sizes{200_KiB};
  for (int i = 0; i < 8; ++i) sizes.insert(sizes.end(), {96_KiB, 1000, 64_KiB});
  return sizes;
}

TEST_CASE("a steady step neither allocates nor stalls the device", "[double]") {
  const gpu::Session session({.max_delay_microseconds = 20});
  const bool host_fits = GENERATE(true, false);
  const bool changes = GENERATE(false, true);
  INFO("host fits " << host_fits << ", changes " << changes);
  GpuRig rig(host_fits ? 2_MiB : 600_KiB, 800_KiB);
  const Weights weights(rig.store, rig.dir, layer_sizes());
  const auto upsets = [] {
    return fake_cuda::counts().device_synchronizations + fake_cuda::calls("cudaMalloc") +
           fake_cuda::calls("cudaHostRegister");
  };
  const auto run_step = [&] {
    const auto step = rig.store.step();
    for (std::size_t i = 0; i < weights.ids.size(); ++i) {
      rig.expect(weights.ids[i], weights.contents[i], rig.first);
      if (changes && i % 3 == 1) rig.store.update(weights.ids[i], rig.first).release();
    }
  };

  // The clocks may bring a new plan at any time, and a few steps pass before one is steady.
  constexpr int steady_steps = 6;
  StoreStats before;
  StoreStats after;
  std::size_t upsets_before = 0;
  for (int age = 0, steps = 0; age < 3 + steady_steps; ++steps) {
    REQUIRE(steps < 200);
    if (age == 3) before = after, upsets_before = upsets();
    const std::uint64_t plans = after.plans + after.device.plans;
    run_step();
    after = rig.store.stats();
    age = after.plans + after.device.plans == plans ? age + 1 : 0;
  }
  CHECK(upsets() == upsets_before);
  CHECK(after.device.off_plan_accesses == 0);
  // How many is for the planner to say: where ops are short, it keeps more and fetches late.
  CHECK(after.device.prefetches > before.device.prefetches);
  const std::uint64_t copied = after.device.bytes_to_device - before.device.bytes_to_device;
  // Of 1,488 KiB, at least 200 stay. The copies of these steps may run ahead by a device's worth.
  CHECK(copied <= steady_steps * 1288_KiB + 800_KiB);
  // The drive reads nothing in vain, though it may be ahead by what the host holds.
  CHECK(after.bytes_read - before.bytes_read <= copied + rig.store.budget_bytes());
  CHECK(rig.right());
  CHECK(fake_cuda::counts().pageable_copies == 0);
  CHECK(rig.counts().peak_device_bytes <= 800_KiB);
  if (host_fits) CHECK(rig.store.stats().bytes_read == 1480_KiB + 8000);
  if (host_fits) CHECK(rig.store.stats().bytes_written == 0);
}

TEST_CASE("the device's ops are timed on the device, and planned on its own link") {
  const gpu::Session session;
  GpuRig rig(1_MiB, 128_KiB);
  const Weights weights(rig.store, rig.dir, {64_KiB, 64_KiB, 64_KiB});
  for (int steps = 0; steps < 2; ++steps) {
    const auto step = rig.store.step();
    for (std::size_t i = 0; i < 3; ++i) {
      const auto lease = rig.store.read(weights.ids[i], rig.first);
      if (i != 1) continue;
      gpu::launch(rig.first.stream.native(), {}, [](gpu::Operands) {
        std::this_thread::sleep_for(std::chrono::milliseconds(20));
      });
    }
  }
  const Trace trace = rig.store.device_trace();
  REQUIRE(trace.ops.size() == 3);
  CHECK(trace.ops[1].seconds >= 0.019);
  CHECK(trace.link_index == device_link);
  CHECK(trace.link.size() == 2);
  CHECK(rig.store.trace().link_index == drive_link);
  CHECK(rig.store.stats().device.predicted_step_seconds >= 0.019);
}

TEST_CASE("a cost model is asked about the link of the trace") {
  struct OneSecondForEachLink {
    static double seconds(Transfer transfer) { return 1.0 + transfer.link; }
  };
  const PrefetchScheduler scheduler(OneSecondForEachLink{}, {.strategy = Strategy::demand});
  Trace trace{.tensors = {{"a", 1}, {"b", 1}}, .ops = {{.reads = {0}}, {.reads = {1}}}};
  CHECK(scheduler.step_seconds(trace, 1) == 2);
  trace.link_index = device_link;
  CHECK(scheduler.step_seconds(trace, 1) == 4);
}

}  // namespace spillway::test
