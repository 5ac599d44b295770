// The store's random programs over three tiers and several streams, while nothing fails and while
// each call does.
#include <thread>

#include "player.hpp"

namespace spillway::test {

TEST_CASE("a store on a device agrees with a plain array") {
  for (unsigned seed = 0; seed < seed_count(6); ++seed) {
    INFO("seed " << seed);
    const gpu::Session session({.schedule = seed % 2 == 0 ? Schedule::delayed : Schedule::lazy,
                                .seed = seed,
                                .max_delay_microseconds = 50});
    const std::size_t device_bytes = player_bytes + seed % 5 * 50_KiB;
    GpuRig rig(player_bytes + seed % 3 * 300_KiB, device_bytes);
    GpuPlayer player(rig.store, rig.dir, seed, rig.engine());
    player.device_budget = device_bytes;
    play_steps(rig, player, 6, 60, seed);
    check_player(rig, player);
    if (gpu::is_double()) {
      CHECK(rig.counts().peak_device_bytes <= device_bytes);
      CHECK(rig.counts().peak_pinned_bytes <= rig.store.budget_bytes());
      CHECK(fake_cuda::counts().pageable_copies == 0);
    }
  }
}

TEST_CASE("a store on a device agrees with a plain array on several threads") {
  for (unsigned seed = 0; seed < seed_count(2); ++seed) {
    INFO("seed " << seed);
    const gpu::Session session({.seed = seed, .max_delay_microseconds = 50});
    GpuRig rig(3 * player_bytes, 2 * player_bytes);
    GpuPlayer one(rig.store, rig.dir, 2 * seed, rig.engine());
    GpuPlayer other(rig.store, rig.dir, 2 * seed + 1, rig.engine());
    one.spare_bytes = other.spare_bytes = player_bytes;
    {
      const std::jthread second([&] { other.play(300, seed + 1); });
      play_steps(rig, one, 6, 50, seed);
    }
    check_player(rig, one);
    check_player(rig, other);
  }
}

}  // namespace spillway::test
