// Recording, planning and following plans. Nothing here depends on how long anything takes.
#include <numeric>
#include <random>

#include "support/store.hpp"
#include "support/test.hpp"

using namespace spillway;
using namespace spillway::test;

namespace {

constexpr std::size_t tensor_bytes = 60'000;

/// Forty tensors, of which about half fit.
struct Loop {
  explicit Loop(Strategy strategy = Strategy::joint)
      : store({.budget = 20 * 64_KiB, .swap_dirs = {dir.path()}},
              PrefetchScheduler<>(SchedulerOptions{.strategy = strategy})) {
    std::iota(order.begin(), order.end(), 0);
  }

  /// Runs steps, and returns what the last one added to the totals.
  StoreStats run(int steps, std::string_view phase = {}) {
    StoreStats before;
    for (int i = 0; i < steps; ++i) {
      before = store.stats();
      const auto step = store.step(phase);
      for (const std::size_t tensor : order) REQUIRE(weights.check(store, tensor));
    }
    StoreStats added = store.stats();
    added.demand_fetches -= before.demand_fetches;
    added.prefetches -= before.prefetches;
    added.off_plan_accesses -= before.off_plan_accesses;
    CHECK(added.peak_bytes <= store.budget_bytes());
    return added;
  }

  TempDir dir;
  TensorStore<> store;
  Weights weights{store, dir, std::vector<std::size_t>(40, tensor_bytes)};
  std::vector<std::size_t> order = std::vector<std::size_t>(40);
};

/// A scheduler for a slow link, so that its plans keep all that they can whatever the real times.
PrefetchScheduler<> slow_link() {
  return PrefetchScheduler<>(LatencyBandwidth({.latency_seconds = 0, .bytes_per_second = 1e3}));
}

}  // namespace

TEST_CASE("a recorded step is planned, and then prefetched") {
  Loop loop;
  CHECK(loop.run(1).demand_fetches == 40);
  const StoreStats steady = loop.run(4);
  CHECK(steady.off_plan_accesses == 0);
  CHECK(steady.prefetches >= 20);
  CHECK(steady.demand_fetches <= 2);
  CHECK(steady.predicted_step_seconds > 0);
  CHECK(steady.bytes_written == 0);

  const Trace trace = loop.store.trace();
  REQUIRE(trace.ops.size() == 40);
  CHECK(trace.tensors[trace.ops[7].reads.at(0)].name == "t7");
  CHECK(trace.link.size() == 2);
  check_error(Errc::invalid_argument, [&] { loop.store.trace("other"); }, "'other'");
}

TEST_CASE("a plan keeps what fits, where LRU would keep nothing") {
  const TempDir dir;
  TensorStore<> store({.budget = 20 * 64_KiB}, slow_link());
  const Weights weights(store, dir, std::vector<std::size_t>(40, tensor_bytes));
  std::uint64_t fetches = 0;
  for (int i = 0; i < 4; ++i) {
    fetches = store.stats().prefetches + store.stats().demand_fetches;
    const auto step = store.step();
    REQUIRE(weights.check_all(store));
  }
  CHECK(store.stats().prefetches + store.stats().demand_fetches - fetches <= 30);
}

TEST_CASE("a plan's first step joins the room for transfers, and later ones remap nothing") {
  const TempDir dir;
  TensorStore<> store({.budget = 24_MiB}, slow_link());
  std::vector<std::size_t> sizes(64, 768_KiB);
  std::fill_n(sizes.begin(), 32, 576_KiB);  // The holes that these leave fit none of the others.
  const Weights weights(store, dir, sizes);
  for (int i = 0; i < 5; ++i) {
    const StoreStats before = store.stats();
    auto step = store.step();
    REQUIRE(weights.check_all(store));
    const StoreStats during = store.stats();
    step.finish();
    const StoreStats after = store.stats();
    if (i == 1) CHECK(after.remapped_bytes >= during.remapped_bytes + 2_MiB);
    if (i > 1 && after.plans == 1) CHECK(after.remapped_bytes == before.remapped_bytes);
    CHECK(after.peak_bytes <= store.budget_bytes());
  }
}

TEST_CASE("plans fetch the rows of a tensor that is written whole, though it was discarded") {
  const TempDir dir;
  TensorStore<> store({.budget = 1_MiB, .swap_dirs = {dir.path()}});
  const TensorId gradient = store.create("gradient", DType::u8, {2, 8192});
  {
    const auto step = store.step();
    store.overwrite(gradient).release();
    store.read(store.rows(gradient, 0, 1)).release();
    store.discard(gradient);
  }
  const Trace trace = store.trace();
  REQUIRE(trace.ops.size() == 2);
  CHECK(trace.ops[1].discards == trace.ops[0].overwrites);
}

TEST_CASE("every strategy gives the right data") {
  CHECK(Loop(Strategy::demand).run(3).demand_fetches >= 39);
  CHECK(Loop(Strategy::deepcompile).run(3).prefetches > 0);
}

TEST_CASE("a lasting change is planned again") {
  Loop loop;
  loop.run(3);
  std::reverse(loop.order.begin(), loop.order.end());
  CHECK(loop.run(1).off_plan_accesses > 30);
  const StoreStats after = loop.run(4);
  CHECK(after.off_plan_accesses == 0);
  CHECK(after.prefetches >= 20);
}

TEST_CASE("random steps are not planned for ever") {
  Loop loop;
  std::mt19937 random(1);
  for (int i = 0; i < 100; ++i) {
    std::shuffle(loop.order.begin(), loop.order.end(), random);
    loop.run(1);
  }
  CHECK(loop.store.stats().plans == 1);
  CHECK(loop.run(4).prefetches >= 20);
}

TEST_CASE("phases that alternate each follow their own plan") {
  Loop loop;
  StoreStats last;
  for (int i = 0; i < 8; ++i) {
    std::reverse(loop.order.begin(), loop.order.end());
    last = loop.run(1, i % 2 == 0 ? "backward" : "forward");
  }
  CHECK(last.off_plan_accesses == 0);
  CHECK(last.prefetches > 10);
}

TEST_CASE("a growing cache is followed, with a plan for each growth") {
  Loop loop;
  auto& store = loop.store;
  const TensorId cache = store.create("kv", DType::u8, {12, tensor_bytes});
  std::uint64_t off_plan = 0;
  for (std::int64_t token = 0; token < 96; ++token) {
    off_plan = store.stats().off_plan_accesses;
    const auto step = store.step();
    REQUIRE(loop.weights.check_all(store));
    const std::int64_t pages = token / 8;
    for (std::int64_t page = 0; page < pages; ++page) {
      REQUIRE(holds(store, store.rows(cache, page, page + 1),
                    static_cast<std::uint64_t>(page * 8 + 7)));
    }
    fill(store, store.rows(cache, pages, pages + 1), static_cast<std::uint64_t>(token));
  }
  CHECK(store.stats().off_plan_accesses == off_plan);
  CHECK(store.stats().plans >= 12);
  CHECK(store.stats().plans <= 24);
}

TEST_CASE("tensors that are created and erased in each step are planned by name") {
  const TempDir dir;
  TensorStore<> store({.budget = 20 * 64_KiB, .swap_dirs = {dir.path()}}, slow_link());
  StoreStats before;
  for (std::uint64_t pass = 0; pass < 4; ++pass) {
    before = store.stats();
    const auto step = store.step();
    for (std::uint64_t i = 0; i < 40; ++i) {
      fill(store, store.create(std::to_string(i), DType::u8, {tensor_bytes}), pass + i);
    }
    for (std::uint64_t i = 40; i-- > 0;) {
      REQUIRE(holds(store, store.find(std::to_string(i)), pass + i));
      store.erase(store.find(std::to_string(i)));
    }
  }
  const StoreStats after = store.stats();
  CHECK(after.off_plan_accesses == 0);
  CHECK(after.bytes_written - before.bytes_written <= 30 * tensor_bytes);
  CHECK(after.used_bytes == store.reserved_bytes());
}

TEST_CASE("a name that is used at two sizes in a step is planned at each") {
  const TempDir dir;
  TensorStore<> store({.budget = 1_MiB, .swap_dirs = {dir.path()}});
  const TensorId weight = store.create("w", DType::u8, {600_KiB});
  for (int pass = 0; pass < 3; ++pass) {
    const auto step = store.step();
    for (const std::size_t size : {600_KiB, 4_KiB}) {
      const TensorId scratch = store.create("scratch", DType::u8, {size});
      const auto held = size == 4_KiB ? store.read(weight) : ReadLease();
      fill(store, scratch, 1);
      store.erase(scratch);
    }
  }
  CHECK(store.trace().tensors.size() == 3);
}

TEST_CASE("unrecorded accesses leave the plan alone, and the cache favours what is used often") {
  Loop loop;
  auto& store = loop.store;
  const auto fetches_for = [&](std::size_t tensor) {
    const std::uint64_t before = store.stats().demand_fetches;
    const auto lease = store.read(loop.weights.ids[tensor], {.record = false});
    return store.stats().demand_fetches - before;
  };
  std::uint64_t hot_fetches = 0;
  for (int pass = 0; pass < 10; ++pass) {
    const auto step = store.step();
    REQUIRE(loop.weights.check(store, 0));
    hot_fetches += fetches_for(1) + fetches_for(1) + fetches_for(1);
    for (std::size_t cold = 2; cold < 40; ++cold) fetches_for(cold);
  }
  CHECK(hot_fetches == 1);
  CHECK(store.stats().off_plan_accesses == 0);
  CHECK(store.trace().tensors.size() == 1);
}

TEST_CASE("hints that are never used do not keep their memory") {
  Loop loop;
  for (const TensorId id : loop.weights.ids) loop.store.prefetch(id);
  const auto all = loop.store.reserve(loop.store.budget_bytes() - loop.store.reserved_bytes());
  CHECK(loop.store.stats().used_bytes == loop.store.budget_bytes());
}

TEST_CASE("one step is open at a time, and one that an exception ends is not recorded") {
  Loop loop;
  auto step = loop.store.step("a");
  check_error(Errc::busy, [&] { return loop.store.step("b"); }, "'b'");
  step.finish();
  step.finish();
  check_error(Errc::unknown_tensor, [&] {
    const auto failing = loop.store.step("a");
    loop.weights.check(loop.store, 0);
    return loop.store.read({});
  });
  CHECK(loop.store.stats().steps == 1);
  CHECK(loop.store.trace("a").ops.empty());
}

TEST_CASE("a timeline shows compute, transfers and memory") {
  Loop loop;
  loop.store.start_timeline();
  loop.run(1);
  const Timeline timeline = loop.store.stop_timeline();
  const auto count = [&](SpanKind kind) {
    return std::count_if(timeline.spans.begin(), timeline.spans.end(),
                         [&](const TimelineSpan& span) {
                           return span.kind == kind && span.start_seconds <= span.end_seconds;
                         });
  };
  CHECK(count(SpanKind::read) == 40);
  CHECK(count(SpanKind::compute) >= 40);
  CHECK(count(SpanKind::stall) > 0);
  CHECK(timeline.memory.back().bytes == loop.store.stats().used_bytes);
  CHECK(loop.store.stop_timeline().spans.empty());
}
