// The store's random programs, played on a device.
#pragma once

#include "rig.hpp"

namespace spillway::test {

using GpuPlayer = ModelPlayer<GpuStore, GpuEngine>;

inline void play_steps(GpuRig& rig, GpuPlayer& player, int count, int moves, unsigned script) {
  for (int i = 0; i < count; ++i) {
    const auto error = error_of([&] {
      const auto step =
          rig.store.step({}, i == 0 ? player.declaration() : std::vector<StepAccess>());
      player.play(moves, script);
    });
    if (error) player.errors.push_back(error->code());
  }
}

inline void check_player(GpuRig& rig, GpuPlayer& player) {
  player.check_all();
  rig.acc.synchronize();
  REQUIRE(player.wrong.empty());
  REQUIRE(player.errors.empty());
  CHECK(rig.store.stats().peak_bytes <= rig.budget);
}

}  // namespace spillway::test
