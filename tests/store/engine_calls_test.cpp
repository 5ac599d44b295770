// The calls that servers and frameworks need beyond a plain loop.
#include <future>
#include <random>

#include "support/faulty_io.hpp"
#include "support/memory.hpp"
#include "support/store.hpp"
#include "support/test.hpp"

using namespace spillway;
using namespace spillway::test;

namespace {

std::vector<StepAccess> reads_of(const std::vector<TensorId>& ids) {
  std::vector<StepAccess> accesses;
  for (const TensorId id : ids) accesses.push_back({id});
  return accesses;
}

}  // namespace

TEST_CASE("a declared step is planned from its first access, and only once") {
  const TempDir dir;
  TensorStore<> store({.budget = 2_MiB});
  const Weights weights(store, dir, std::vector<std::size_t>(32, 100_KiB));
  std::vector<StepAccess> declared = reads_of(weights.ids);
  for (int pass = 0; pass < 2; ++pass) {
    const auto step = store.step("prompt", declared);
    CHECK(weights.check_all(store));
    CHECK(store.stats().plans == 1);
  }
  CHECK(store.stats().off_plan_accesses == 0);
  CHECK(store.stats().demand_fetches <= 8);

  std::ranges::reverse(declared);
  {
    const auto step = store.step("prompt", declared);
    CHECK(store.stats().plans == 2);
    CHECK(weights.check_all(store));  // A declaration is a hint too.
  }
  check_error(Errc::unknown_tensor, [&] { return store.step("bad", std::array{StepAccess{}}); });
  declared[0].seconds = -1;
  check_error(Errc::invalid_argument, [&] { return store.step("bad", declared); }, "seconds");
  const TensorId huge = store.create("huge", DType::u8, {3_MiB});
  const auto step = store.step("huge", std::array{StepAccess{huge}});
  check_error(Errc::over_budget, [&] { return store.read(huge); }, "'huge'");
}

TEST_CASE("a step records the threads that join it, and others have steps of their own") {
  const TempDir dir;
  TensorStore<> store({.budget = 1_MiB});
  const Weights weights(store, dir, {1000, 2000, 3000, 4000});
  auto step = store.step("both");
  CHECK(weights.check(store, 0));
  std::async(std::launch::async, [&] {
    {
      const auto own = store.step("own");
      weights.check(store, 1);
      if (!error_of([&] { step.join(); })) weights.check(store, 0);
    }
    weights.check(store, 2);
    step.join();
    step.join();
    weights.check(store, 3);
  }).get();
  step.finish();
  const Trace both = store.trace("both");
  REQUIRE(both.tensors.size() == 2);
  CHECK((both.tensors[0].name == "t0" && both.tensors[1].name == "t3"));
  CHECK(store.trace("own").tensors.size() == 1);
  check_error(Errc::invalid_argument, [&] { step.join(); }, "ended");
}

TEST_CASE("a new thread is not taken for one that joined a step and has ended") {
  TensorStore<> store({.budget = 1_MiB});
  const TensorId id = store.create("w", DType::u8, {10});
  auto step = store.step("first");
  std::async(std::launch::async, [&] { step.join(); }).get();
  std::async(std::launch::async, [&] {
    store.read(id).release();
    store.step("second").finish();
  }).get();
  step.finish();
  CHECK(store.trace("first").tensors.empty());
  CHECK(store.stats().steps == 2);
}

TEST_CASE("rows are gathered from the drive, from memory and from swap at once") {
  const TempDir dir;
  std::vector<std::byte> table = random_bytes(3000 * 300, 1);
  const auto path = dir.write("table", table);
  drop_from_cache(path);
  TensorStore<> store({.budget = 128_KiB, .swap_dirs = {dir.path()}});
  const TensorId id = store.attach("table", DType::u8, {3000, 300}, path, 0);
  for (const std::int64_t first : {0, 300, 600}) {
    fill(store, store.rows(id, first, first + 300), 5);
    fill_random(std::span(table).subspan(static_cast<std::size_t>(first) * 300, 90'000), 5);
  }
  std::mt19937 random(1);
  std::vector<std::int64_t> rows(2500);
  std::vector<std::byte> expected, found(rows.size() * 300);
  for (std::int64_t& row : rows) {
    const std::size_t index = random() % 2900;
    row = static_cast<std::int64_t>(index);
    std::copy_n(&table[(100 + index) * 300], 300, std::back_inserter(expected));
  }
  const TensorView to(found.data(), DType::u8, {rows.size(), 300});
  const std::size_t used = store.stats().used_bytes;
  store.gather_rows(store.rows(id, 100, 3000), rows, to);
  CHECK(found == expected);
  CHECK(store.stats().used_bytes == used);

  check_error(
      Errc::mismatch, [&] { store.gather_rows(id, std::span(rows).first(5), to); }, "u8[5, 300]");
  const auto lease = store.update(store.rows(id, rows[9], rows[9] + 1));
  check_error(Errc::busy, [&] { store.gather_rows(id, rows, to); });
  for (const std::int64_t outside : {-1, 3000}) {
    rows.back() = outside;
    check_error(Errc::invalid_argument, [&] { store.gather_rows(id, rows, to); }, "no row");
  }
}

TEST_CASE("is_ready says what a read would find, and never waits") {
  const TempDir dir;
  FaultPlan drive;
  TensorStore<CpuAccelerator, FaultyIo> store({.budget = 1_MiB}, FaultyIo(drive));
  const Weights weights(store, dir, {10'000, 10'000});
  CHECK(weights.check(store, 0));
  auto stalled = drive.stall();
  store.prefetch(weights.ids[1]);
  CHECK(store.is_ready(weights.ids[0]));
  CHECK(store.is_ready(store.rows(weights.ids[0], 5, 50)));
  CHECK_FALSE(store.is_ready(weights.ids[1]));
  stalled.unlock();
  wait_until([&] { return store.is_ready(weights.ids[1]); });
  CHECK(store.stats().bytes_read == 20'000);
}

TEST_CASE("a resident tensor stays, counts against the budget and can be written") {
  const TempDir dir;
  TensorStore<> store({.budget = 1_MiB, .swap_dirs = {dir.path()}});
  const Weights weights(store, dir, std::vector<std::size_t>(8, 300_KiB));
  const std::size_t room = store.leasable_bytes();
  store.set_resident(weights.ids[0], true);
  store.set_resident(weights.ids[0], true);
  CHECK(store.leasable_bytes() == room - store.footprint(weights.ids[0]));
  for (int pass = 0; pass < 4; ++pass) {
    const auto step = store.step();
    CHECK(weights.check_all(store));
    CHECK(store.is_ready(weights.ids[0]));
  }
  fill(store, weights.ids[0], 9);
  check_error(Errc::over_budget, [&] { store.set_budget(300_KiB); }, "resident");
  store.set_resident(weights.ids[0], false);
  store.reserve(room).release();
  CHECK_FALSE(store.is_ready(weights.ids[0]));
  CHECK(holds(store, weights.ids[0], 9));
  store.set_resident(weights.ids[1], true);
  store.erase(weights.ids[1]);
  CHECK(store.leasable_bytes() == room);
}

TEST_CASE("a tensor grows and shrinks by rows") {
  TensorStore<> store({.budget = 1_MiB});
  const TensorId id = store.create_growing("kv", DType::u8, {4, 100});
  const TensorId first = store.rows(id, 0, 4);
  fill(store, id, 1);
  store.resize(id, 6);
  CHECK(store.info(id).shape == Shape{6, 100});
  CHECK(store.find("kv") == id);
  CHECK(store.info(first).shape == Shape{4, 100});
  CHECK(holds(store, first, 1));
  store.resize(id, 2);
  check_error(Errc::invalid_argument, [&] { return store.read(first); }, "shrunk to 2 rows");
  store.resize(id, 4);
  std::vector<std::byte> expected = random_bytes(200, 1);
  expected.resize(400);
  CHECK(holds(store, first, expected));
  check_error(Errc::invalid_argument, [&] { store.resize(id, -1); });
  check_error(Errc::invalid_argument, [&] { store.resize(first, 9); }, "range");
  check_error(
      Errc::invalid_argument, [&] { store.resize(store.create("w", DType::u8, {1}), 2); },
      "create_growing");
  const auto lease = store.read(first);
  check_error(Errc::busy, [&] { store.resize(id, 9); });
}

TEST_CASE("conversations take turns with few demand fetches, no new plans and small writes") {
  constexpr std::size_t row_bytes = 1024;
  constexpr std::int64_t first_tokens = 200, tokens = 12;
  const TempDir dir;
  TensorStore<> store({.budget = 3_MiB, .swap_dirs = {dir.path()}});
  const Weights weights(store, dir, std::vector<std::size_t>(8, 100_KiB));
  std::array<std::vector<TensorId>, 3> chats;
  for (std::size_t i = 0; i < 24; ++i) {
    const TensorId id =
        store.create_growing(detail::concat("kv", i), DType::u8, {first_tokens, row_bytes});
    fill(store, chats[i / 8].emplace_back(id), i);
  }
  const bool grows_first = GENERATE(false, true);
  StoreStats before;
  for (std::int64_t count = first_tokens + 1; count <= first_tokens + tokens; ++count) {
    if (count == first_tokens + 3) before = store.stats();
    for (std::size_t i = 0; const auto& chat : chats) {
      const auto step = store.step();
      for (const TensorId id : grows_first ? chat : std::vector<TensorId>())
        store.resize(id, count);
      for (const TensorId id : chat) {
        store.read(weights.ids[i % 8]).release();
        store.resize(id, count);
        fill(store, store.rows(id, count - 1, count), static_cast<std::uint64_t>(count));
        const auto all = store.read(id);
        REQUIRE(same_bytes(all.bytes().first(4096), random_bytes(4096, i++)));
        for (std::int64_t row = first_tokens; row < count; ++row) {
          REQUIRE(
              same_bytes(all.bytes().subspan(static_cast<std::size_t>(row) * row_bytes, row_bytes),
                         random_bytes(row_bytes, static_cast<std::uint64_t>(row + 1))));
        }
      }
    }
  }
  const StoreStats after = store.stats();
  constexpr std::uint64_t steps = 3 * (tokens - 2);
  CHECK(after.demand_fetches - before.demand_fetches < 2 * steps);
  CHECK(after.off_plan_accesses == 0);
  CHECK(after.bytes_written - before.bytes_written < steps * 8 * 4 * row_bytes);
}

TEST_CASE("a smaller budget takes effect as leases end, and a larger one is used") {
  const TempDir dir;
  TensorStore<> store({.budget = 32_MiB, .swap_dirs = {dir.path()}});
  std::vector<TensorId> ids;
  for (std::size_t i = 0; i < 7; ++i)
    fill(store, ids.emplace_back(store.create(std::to_string(i), DType::u8, {4_MiB})), i);
  store.flush();
  auto first = store.read(ids[0]), second = store.read(ids[1]);
  store.update(ids[2]).release();
  const std::size_t resident = resident_bytes();
  store.set_budget(6_MiB);
  CHECK(store.stats().used_bytes == 9_MiB);
  if (!under_tsan) CHECK(resident_bytes() + 16_MiB < resident);
  check_error(Errc::over_budget, [&] { return store.read(ids[2]); });
  first.release();
  CHECK(store.stats().used_bytes == 5_MiB);
  second.release();
  const auto bytes_of_a_step = [&] {
    std::uint64_t before = 0;
    for (int pass = 0; pass < 3; ++pass) {
      before = store.stats().bytes_read;
      const auto step = store.step();
      for (const TensorId id : ids) store.read(id).release();
      CHECK(store.stats().used_bytes <= store.budget_bytes());
    }
    return store.stats().bytes_read - before;
  };
  CHECK(bytes_of_a_step() >= 20_MiB);
  store.set_budget(unlimited);
  CHECK(bytes_of_a_step() == 0);
  CHECK(holds(store, ids[2], 2));
  check_error(Errc::over_budget, [&] { store.set_budget(1000); }, "staging");
}

TEST_CASE("a budget that changed tensors do not fit, with no swap folder, is refused") {
  TensorStore<> store({.budget = 1_MiB});
  const TensorId id = store.create("w", DType::u8, {800_KiB});
  fill(store, id, 1);
  check_error(Errc::invalid_argument, [&] { store.set_budget(500_KiB); }, "no swap folder");
  CHECK(store.budget_bytes() == 1_MiB);
  CHECK(holds(store, id, 1));
}

TEST_CASE("a prefix is erased as a unit") {
  TensorStore<> store({.budget = 1_MiB});
  const TensorId kept = store.create("base/w", DType::u8, {10});
  store.alias("draft/head", kept);
  store.alias("draft/tied", store.create("draft/a", DType::u8, {10}));
  auto lease = store.read(store.create("draft/b", DType::u8, {10}));
  check_error(Errc::busy, [&] { store.erase_all("draft/"); }, "'draft/b'");
  CHECK(store.names().size() == 5);
  lease = store.read(store.create_growing("draft/empty", DType::u8, {0}));
  check_error(Errc::busy, [&] { store.erase_all("draft/"); }, "'draft/empty'");
  CHECK(store.names().size() == 6);
  lease = store.read(kept);
  store.erase_all("draft/");
  CHECK(store.names() == std::vector<std::string>{"base/w"});
}

TEST_CASE("the budget that a refused estimate names is enough") {
  TensorStore<> store({.budget = 1_MiB});
  const TensorId id = store.create("w", DType::u8, {512_KiB});
  {
    const auto step = store.step();
    store.read(id).release();
  }
  const std::size_t least = store.budget_for(store.footprint(id));
  check_error(Errc::over_budget, [&] { store.estimate("", 0); }, std::to_string(least));
  CHECK(store.estimate("", least).peak_bytes <= least);
}

TEST_CASE("each step name has its figures, and an estimate at any budget") {
  const TempDir dir;
  TensorStore<> store({.budget = 1_MiB, .swap_dirs = {dir.path()}});
  const Weights weights(store, dir, std::vector<std::size_t>(16, 100_KiB));
  store.step("idle").finish();
  for (int pass = 0; pass < 3; ++pass) {
    const auto step = store.step("reads");
    CHECK(weights.check_all(store));
  }
  const std::vector<StepStats> steps = store.step_stats();
  REQUIRE(steps.size() == 2);
  CHECK((steps[0].name == "idle" && steps[0].steps == 1 && steps[0].bytes_read == 0));
  CHECK((steps[1].steps == 3 && steps[1].plans == store.stats().plans &&
         steps[1].bytes_written == 0));
  CHECK(steps[1].demand_fetches == store.stats().demand_fetches);
  CHECK(steps[1].bytes_read >= store.stats().bytes_read);  // Some may be on their way.
  CHECK(steps[1].seconds >= steps[1].stall_seconds);

  const StepEstimate tight = store.estimate("reads", 512_KiB),
                     roomy = store.estimate("reads", 2_MiB);
  CHECK((tight.bytes_read >= 1100_KiB && tight.peak_bytes <= 512_KiB));
  CHECK((roomy.bytes_read == 0 && roomy.seconds <= tight.seconds));
  check_error(Errc::over_budget, [&] { return store.estimate("reads", 64_KiB); });
  check_error(Errc::invalid_argument, [&] { return store.estimate("absent", 1_MiB); }, "'absent'");
}

TEST_CASE("the cache beats LRU on experts, and a long prompt does not flush it") {
  constexpr std::size_t layers = 8, experts = 32;
  const TempDir dir;
  const auto path = dir.write("expert", random_bytes(4096, 1));
  const auto misses = [&](bool record, bool prompts) {
    TensorStore<> store({.budget = TensorStore<>::budget_for(layers * experts * 1_KiB)});
    std::vector<TensorId> ids;
    for (std::size_t i = 0; i < layers * experts; ++i)
      ids.push_back(store.attach(std::to_string(i), DType::u8, {4096}, path, 0));
    std::mt19937 random(1);
    std::size_t missed = 0;
    for (int token = 0; token < 60; ++token) {
      for (const TensorId id : prompts&& token % 10 == 9 ? ids : std::vector<TensorId>())
        store.read(id, {.record = record}).release();
      for (std::size_t i = 0; i < 4 * layers; ++i) {
        const TensorId id =
            ids[i / 4 * experts + i % 4 * 8 + (random() % 4 == 0 ? random() % 8 : 0)];
        missed += token >= 9 && !store.is_ready(id);
        store.read(id, {.record = record}).release();
      }
    }
    return missed;
  };
  const std::size_t ours = misses(false, false);
  CHECK(ours < misses(true, false));
  CHECK(misses(false, true) < ours * 9 / 8);
}
