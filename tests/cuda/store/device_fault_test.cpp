// The store while CUDA calls fail, and while its waits are taken away.
#include "player.hpp"

namespace spillway::test {

/// Plays one program with the Nth call failing, for one N in `stride`, or for every N once
/// SPILLWAY_TEST_SCALE reaches that. `judge` sees what is left.
template <class Judge>
void sweep_device_calls(bool sticky, std::size_t stride, Judge judge) {
  std::size_t reported = 0;
  for (std::size_t nth = 1;; nth += std::max<std::size_t>(1, stride / seed_count(1))) {
    INFO("call " << nth);
    fake_cuda::reset({.schedule = Schedule::lazy, .patience = 4});
    GpuRig rig(28_KiB, 32_KiB);
    GpuPlayer player(rig.store, rig.dir, 2, rig.engine(), 2);
    player.change_all();
    fake_cuda::fail({.nth = nth, .sticky = sticky});
    play_steps(rig, player, 2, 8, 4);
    const bool reached = fake_cuda::has_failed();
    REQUIRE(all_are(player.errors, Errc::device));
    reported += std::exchange(player.errors, {}).size();
    if (reached) judge(rig, player);
    fake_cuda::finish();
    REQUIRE(fake_cuda::faults().empty());
    // The store must end on a live device, or the next would find its addresses still pinned.
    fake_cuda::reset();
    if (!reached) break;
  }
  CHECK(reported > 10);
}

TEST_CASE("a failure of any CUDA call is reported and loses nothing", "[double]") {
  sweep_device_calls(false, 7, [](GpuRig& rig, GpuPlayer& player) { check_player(rig, player); });
}

TEST_CASE("once the device has died, calls fail and none hangs", "[double]") {
  sweep_device_calls(true, 29, [](GpuRig& rig, GpuPlayer& player) {
    play_steps(rig, player, 1, 40, 5);
    REQUIRE(!player.errors.empty());
    REQUIRE(all_are(player.errors, Errc::device));
    REQUIRE(player.wrong.empty());
  });
}

/// Tensors of one size, on a device with room for two.
struct WaitRig : GpuRig {
  WaitRig() : GpuRig(4_MiB, 8_KiB) {}

  TensorId a = store.create("a", DType::u8, {2, 2_KiB});
  TensorId b = store.create("b", DType::u8, {2, 2_KiB});
  TensorId c = store.create("c", DType::u8, {2, 2_KiB});
};

/// Runs `work` once for each wait that it makes, without that wait. Each one that holds back a
/// stream must be missed. Of the caller's own, those in a loop that asks again cannot be.
inline void check_waits_matter(const char* name, void (*work)(WaitRig&)) {
  INFO(name);
  struct Outcome {
    bool sound;
    std::size_t waits;
    std::size_t stream_waits;
  };
  const auto run = [&](std::size_t dropped) {
    fake_cuda::reset({.schedule = Schedule::lazy, .patience = UINT_MAX});
    WaitRig rig;
    if (dropped != 0) fake_cuda::drop_wait(dropped);
    work(rig);
    Outcome outcome{false, fake_cuda::counts().waits, fake_cuda::calls("cudaStreamWaitEvent")};
    outcome.sound = rig.right() && fake_cuda::faults().empty();
    return outcome;
  };
  const Outcome whole = run(0);
  CHECK(whole.sound);
  std::size_t missed = 0;
  for (std::size_t nth = 1; nth <= whole.waits; ++nth) missed += run(nth).sound ? 0U : 1U;
  CHECK(missed == whole.stream_waits);
  CHECK(missed != 0);
  fake_cuda::reset();
}

TEST_CASE("without any one of the store's waits, data is wrong or raced for", "[double]") {
  if (under_tsan) return report_skip("dropping waits under TSan: it races on purpose");
  check_waits_matter("a read after its copy, and a host write after that", [](WaitRig& rig) {
    rig.fill(rig.a, 1, rig.host);
    rig.expect(rig.a, 1, rig.first);
    rig.fill(rig.a, 2, rig.host);
  });
  check_waits_matter("leases on two streams", [](WaitRig& rig) {
    rig.fill(rig.a, 1, rig.first);
    rig.fill(rig.a, 2, rig.second);
    rig.expect(rig.a, 2, rig.first);
    rig.fill(rig.a, 3, rig.second);
  });
  check_waits_matter("a copy into memory that two streams still read", [](WaitRig& rig) {
    const auto other_half = rig.store.reserve_device(4_KiB);
    rig.fill(rig.a, 1, rig.host);
    rig.fill(rig.b, 2, rig.host);
    rig.expect(rig.a, 1, rig.first);
    rig.expect(rig.a, 1, rig.second);
    rig.expect(rig.b, 2, rig.first);
  });
  check_waits_matter("a write-back, the reuse of its memory, and a fetch", [](WaitRig& rig) {
    rig.fill(rig.a, 1, rig.first);
    rig.fill(rig.b, 2, {});
    rig.fill(rig.c, 3, rig.second);
    rig.store.discard(rig.b);
    rig.expect(rig.a, 1, rig.first);
  });
  check_waits_matter("a write-back into host memory that is being copied", [](WaitRig& rig) {
    rig.fill(rig.a, 1, rig.host);
    rig.expect(rig.a, 1, rig.first);
    rig.fill(rig.b, 2, {});
    rig.store.discard(rig.b);
    rig.store.discard(rig.a);
    rig.fill(rig.a, 3, rig.second);
    rig.expect(rig.a, 3, rig.host);
  });
  check_waits_matter("a copy between overlapping ranges", [](WaitRig& rig) {
    rig.fill(rig.a, 1, rig.first);
    const auto lease = rig.store.read(rig.store.rows(rig.a, 0, 1), rig.second);
    GpuEngine::compare(rig.second, lease.view(),
                       std::span<const std::byte>(random_bytes(4_KiB, 1)).first(2_KiB),
                       [&] { ++rig.wrong; });
  });
  check_waits_matter("accumulate", [](WaitRig& rig) {
    rig.fill(rig.a, 1, rig.first);
    const auto term = rig.store.read(rig.a, rig.second);
    rig.store.accumulate(rig.b, term.view(), ReduceOp::sum, rig.second);
    rig.expect(rig.b, 1, rig.first);
  });
}

}  // namespace spillway::test
