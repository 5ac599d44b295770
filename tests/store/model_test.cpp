// Seeded random programs against a plain array, on a sound drive and on a failing one.
#include <random>
#include <thread>

#include "support/faulty_io.hpp"
#include "support/store.hpp"
#include "support/test.hpp"

using namespace spillway;
using namespace spillway::test;

namespace {

using Store = TensorStore<CpuAccelerator, FaultyIo>;

/// One thread's tensors, and what they should hold. It notes faults for the main thread to check.
class Player {
 public:
  Player(Store& store, const TempDir& dir, unsigned seed) : store_(store), random_(seed) {
    for (std::size_t i = 0; i < 6; ++i) {
      Model& model = models_.emplace_back();
      model.name = detail::concat(seed, '.', i);
      model.row_bytes = std::array<std::size_t, 6>{1, 100, 4096, 5000, 8192, 777}[i];
      model.bytes.resize(rows * model.row_bytes);
      if (i % 2 == 0 || !attach) {
        model.id = store.create(model.name, DType::u8, {rows, model.row_bytes});
        continue;
      }
      const std::size_t offset = random_() % 5000;
      const auto file = random_bytes(offset + model.bytes.size(), seed + i);
      std::copy_n(&file[offset], model.bytes.size(), model.bytes.begin());
      model.id = store.attach(model.name, DType::u8, {rows, model.row_bytes},
                              dir.write(model.name, file), offset);
    }
  }

  /// Attached files have no checksums, so tests of silent faults do without them.
  static inline bool attach = true;
  std::vector<std::string> wrong;
  std::vector<Errc> errors;
  std::function<void()> on_error;

  /// Mostly the same moves each time, so that plans are made, and then strayed from.
  void play(int moves, unsigned script) {
    std::mt19937 scripted(script);
    for (int i = 0; i < moves; ++i) {
      std::mt19937 choices(random_() % 16 == 0 ? random_() : scripted());
      attempt([&] { move(choices); });
    }
  }

  void change_all() {
    for (Model& model : models_) {
      attempt([&] {
        const auto lease = store_.update(model.id);
        lease.bytes().back() = model.bytes.back() = static_cast<std::byte>(random_());
      });
    }
  }

  void check_all() {
    for (Model& model : models_) {
      attempt([&] { compare(model, store_.read(model.id), 0); });
    }
  }

 private:
  static constexpr std::size_t rows = 16;

  struct Model {
    std::string name;
    TensorId id;
    std::size_t row_bytes = 0;
    std::vector<std::byte> bytes;
  };

  template <class Action>
  void attempt(Action action) {
    const auto error = error_of(action);
    if (error) errors.push_back(error->code());
    if (error && on_error) on_error();
  }

  template <class Lease>
  void compare(const Model& model, const Lease& lease, std::size_t offset) {
    if (!same_bytes(lease.bytes(), std::span(model.bytes).subspan(offset, lease.bytes().size())) ||
        !detail::is_aligned(lease.bytes().data(), 64)) {
      wrong.push_back(model.name);
    }
  }

  void move(std::mt19937& choices) {
    Model& model = models_[choices() % models_.size()];
    const bool whole = choices() % 3 == 0;
    const std::size_t begin = whole ? 0 : choices() % rows;
    const std::size_t end = whole ? rows : begin + choices() % (rows - begin + 1);
    const TensorId id =
        store_.rows(model.id, static_cast<std::int64_t>(begin), static_cast<std::int64_t>(end));
    const std::size_t offset = begin * model.row_bytes;
    const auto expected = std::span(model.bytes).subspan(offset, (end - begin) * model.row_bytes);
    const auto change = [&](const WriteLease& lease, std::size_t bytes) {
      fill_random(expected.first(bytes), random_());
      std::copy_n(expected.begin(), bytes, lease.bytes().begin());
    };
    const auto kind = choices() % 32;
    if (kind < 10) {
      compare(model, store_.read(id, {.record = kind != 0}), offset);
    } else if (kind < 12) {
      const auto held = store_.read(id);
      compare(model, store_.read(model.id), 0);
      compare(model, held, offset);
    } else if (kind < 18) {
      const auto lease = store_.update(id);
      compare(model, lease, offset);
      change(lease, expected.size() / 2);
    } else if (kind < 24) {
      change(store_.overwrite(id), expected.size());
    } else if (kind < 28) {
      store_.prefetch(id);
    } else if (kind == 28) {
      store_.discard(id);
      std::fill(expected.begin(), expected.end(), std::byte{0});
    } else if (kind == 29) {
      store_.erase(model.id);
      model.id = store_.create(model.name, DType::u8, {rows, model.row_bytes});
      std::fill(model.bytes.begin(), model.bytes.end(), std::byte{0});
    } else if (kind == 30) {
      store_.reserve(choices() % 200'000).release();
    } else {
      store_.flush();
    }
  }

  Store& store_;
  std::mt19937 random_;
  std::vector<Model> models_;
};

/// The most that one player holds at once.
constexpr std::size_t player_bytes = 2 * 132_KiB;

struct Rig {
  explicit Rig(std::size_t bytes)
      : store({.budget = Store::budget_for(bytes), .swap_dirs = {dir.path()}}, FaultyIo(plan)) {}

  void steps(Player& player, int count, int moves, unsigned script) {
    for (int i = 0; i < count; ++i) {
      const auto step = store.step();
      player.play(moves, script);
    }
    CHECK(store.stats().peak_bytes <= store.budget_bytes());
  }

  TempDir dir;
  FaultPlan plan;
  Store store;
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
    rig.steps(player, 2, 10, 4);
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

bool all_are(const std::vector<Errc>& errors, Errc code) {
  return std::all_of(errors.begin(), errors.end(), [&](Errc error) { return error == code; });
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
    Rig rig(3 * player_bytes);
    std::vector<Player> players;
    players.reserve(3);
    for (unsigned i = 0; i < 3; ++i) players.emplace_back(rig.store, rig.dir, 3 * seed + i);
    {
      const std::jthread second([&] { players[1].play(400, seed + 1); });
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
