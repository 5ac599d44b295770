// Seeded random programs against a plain array, on a sound drive and on a failing one.
#include <thread>

#include "support/faulty_io.hpp"
#include "support/store_model.hpp"
#include "support/test.hpp"

using namespace spillway;
using namespace spillway::test;

namespace {

using Store = TensorStore<CpuAccelerator, FaultyIo>;

using Player = ModelPlayer<Store>;

struct Rig {
  explicit Rig(std::size_t bytes)
      : store({.budget = Store::budget_for(bytes), .swap_dirs = {dir.path()}}, FaultyIo(plan)) {}

  void steps(Player& player, int count, int moves, unsigned script) {
    for (int i = 0; i < count; ++i) {
      const auto step = store.step({}, i == 0 ? player.declaration() : std::vector<StepAccess>());
      player.play(moves, script);
    }
    CHECK(store.stats().peak_bytes <= budget);
  }

  TempDir dir;
  FaultPlan plan;
  Store store;
  const std::size_t budget = store.budget_bytes();
};

/// Runs one program with the Nth request failing, for every N, and then again with none failing.
template <class Judge>
void sweep(Fault fault, bool for_good, Judge judge) {
  for (std::size_t nth = 0;; ++nth) {
    INFO("fault " << static_cast<int>(fault) << " at " << nth << (for_good ? " for good" : ""));
    Rig rig(player_bytes);
    Player player(rig.store, rig.dir, 2);
    rig.plan.fail_at(nth, fault, for_good);
    bool reached = false;
    const auto clear = [&] {
      reached = reached || rig.plan.seen().size() > nth;
      rig.plan.clear();
    };
    // Giving up on EAGAIN takes a while, so that fault lasts only until it has been reported.
    if (fault == Fault::eagain) player.on_error = clear;
    player.change_all();
    rig.steps(player, 2, 14, 4);
    player.check_all();
    clear();
    const std::vector<Errc> during = std::exchange(player.errors, {});
    rig.steps(player, 1, 10, 4);
    player.check_all();
    REQUIRE(player.wrong.empty());
    judge(during, player.errors);
    if (!reached) {
      CHECK(nth > 10);
      return;
    }
  }
}

}  // namespace

TEST_CASE("the store agrees with a plain array") {
  for (unsigned seed = 0; seed < seed_count(12); ++seed) {
    INFO("seed " << seed);
    Rig rig(player_bytes + seed % 4 * 50_KiB);
    Player player(rig.store, rig.dir, seed);
    rig.steps(player, 6, 60, seed);
    player.check_all();
    REQUIRE(player.wrong.empty());
    REQUIRE(player.errors.empty());
  }
}

TEST_CASE("the store agrees with a plain array on several threads") {
  for (unsigned seed = 0; seed < seed_count(3); ++seed) {
    INFO("seed " << seed);
    Rig rig(4 * player_bytes);
    std::vector<Player> players;
    players.reserve(3);
    for (unsigned i = 0; i < 3; ++i) players.emplace_back(rig.store, rig.dir, 3 * seed + i);
    for (Player& player : players) player.spare_bytes = player_bytes;
    {
      const std::jthread second([&] {
        const auto step = rig.store.step("second");
        players[1].play(400, seed + 1);
      });
      const std::jthread third([&] { players[2].play(400, seed + 2); });
      rig.steps(players[0], 8, 50, seed);
    }
    for (Player& player : players) {
      player.check_all();
      REQUIRE(player.wrong.empty());
      REQUIRE(player.errors.empty());
    }
  }
}

TEST_CASE("under the store, a failure of any request is reported and loses nothing") {
  const bool for_good = GENERATE(false, true);
  for (const Fault fault : loud_faults) {
    sweep(fault, for_good, [&](const auto& during, const auto& after) {
      REQUIRE(all_are(during, fault == Fault::eio ? Errc::io : Errc::no_space));
      REQUIRE(after.empty());
    });
  }
}

TEST_CASE("under the store, interrupted and short requests are resumed") {
  const bool for_good = GENERATE(false, true);
  for (const Fault fault : passing_faults) {
    sweep(fault, for_good, [&](const auto& during, const auto& after) {
      REQUIRE((for_good ? all_are(during, Errc::io) : during.empty()));
      REQUIRE(after.empty());
    });
  }
}

TEST_CASE("under the store, a silent fault in swap gives corrupt, never wrong bytes") {
  const bool for_good = GENERATE(false, true);
  Player::attach = false;
  std::size_t caught = 0;
  for (const Fault fault : silent_faults) {
    sweep(fault, for_good, [&](const auto& during, const auto& after) {
      REQUIRE(all_are(during, Errc::corrupt));
      REQUIRE(all_are(after, Errc::corrupt));
      caught += during.size();
    });
  }
  Player::attach = true;
  CHECK(caught > 10);
}
