// Memory and work that must not grow with the length of a run.
#include <spillway/checkpoint/checkpoint.hpp>

#include "soak.hpp"
#include "support/allocations.hpp"
#include "support/memory.hpp"
#include "support/test.hpp"

using namespace spillway;
using namespace spillway::test;

namespace {

/// Runs `period` to warm up, and then for three times as long. Returns how much the heap grew by
/// then, and checks that the last period allocated about as often as the first.
template <class Period>
std::size_t growth_of(Period period, bool on_this_thread = true) {
  on_test_thread = true;
  counting_test_thread = on_this_thread;
  period();
  const std::size_t before = heap_bytes();
  std::array<std::size_t, 3> counts{};
  for (std::size_t& count : counts) {
    allocations = 0;
    period();
    count = allocations;
  }
  CHECK(counts[2] <= counts[0] + counts[0] / 2 + 100);
  if (before == 0) report_skip("the heap's size, which a sanitizer hides");
  return heap_bytes() - std::min(heap_bytes(), before);
}

}  // namespace

TEST_CASE("a soak on four threads stays right and flat", "[large]") {
  Soak soak;
  soak.run(40'000);
  CHECK(growth_of([&] { soak.run(seed_count(1) * std::size_t{20'000}); }, false) < 2_MiB);
  CHECK(soak.wrong == 0);
  CHECK(soak.within_budget());
}

TEST_CASE("distinct rows leave nothing behind, and their ids stay valid") {
  TensorStore<> store({.budget = 256_KiB});
  const TensorId table = store.create("table", DType::u8, {1'000'000, 256});
  const TensorId first = store.rows(table, 0, 1);
  const bool record = GENERATE(true, false);
  std::int64_t next = 0;
  CHECK(growth_of([&] {
          for (int i = 0; i < 4000; ++i, ++next)
            store.read(store.rows(table, next, next + 1), {.record = record}).release();
        }) < 64_KiB);
  CHECK(holds(store, first, std::vector<std::byte>(256)));
}

TEST_CASE("step names, and new rows in steps, leave nothing behind") {
  TensorStore<> store({.budget = 256_KiB});
  const TensorId table = store.create("table", DType::u8, {1'000'000, 256});
  const bool new_names = GENERATE(true, false);
  std::int64_t next = 0;
  CHECK(growth_of([&] {
          for (int i = 0; i < 260; ++i) {
            const auto step = store.step(std::to_string(new_names ? next : i % 2));
            for (int j = 0; j < 8; ++j, ++next)
              store.read(store.rows(table, next, next + 1)).release();
          }
        }) < 64_KiB);
}

TEST_CASE("a table that is leased whole and by rows leaves nothing behind") {
  TensorStore<> store({.budget = 4_MiB});
  const TensorId table = store.create("table", DType::u8, {12'000, 256});
  std::int64_t next = 0;
  CHECK(growth_of([&] {
          for (int i = 0; i < 4000; ++i, ++next) {
            const auto whole = store.read(table);
            store.read(store.rows(table, next % 12'000, next % 12'000 + 1)).release();
          }
        }) < 64_KiB);
}

TEST_CASE("leases that are held over many ops make a trace that grows linearly") {
  TensorStore<> store({.budget = 16_MiB});
  const TensorId table = store.create("table", DType::u8, {4000, 256});
  for (int pass = 0; pass < 2; ++pass) {
    const auto step = store.step();
    std::vector<ReadLease> held;
    for (std::int64_t i = 0; i < 400; ++i) held.push_back(store.read(store.rows(table, i, i + 1)));
    for (std::int64_t i = 400; i < 4000; ++i) store.read(store.rows(table, i, i + 1)).release();
  }
  std::size_t listed = 0;
  for (const TraceOp& op : store.trace().ops) listed += op.reads.size();
  CHECK(listed < 8000);
  CHECK(store.stats().plans == 1);
}

TEST_CASE("a tensor costs under a KiB, saved, loaded and planned", "[large]") {
  constexpr std::size_t count = 5000;
  const TempDir dir;
  const std::size_t before = heap_bytes();
  TensorStore<> store({.budget = 256_KiB, .swap_dirs = {dir.path()}});
  std::vector<TiledTensor> tensors;
  for (std::size_t i = 0; i < count; ++i) {
    fill(store,
         tensors.emplace_back(TiledTensor{store.create(std::to_string(i), DType::u8, {1024})}).id,
         i);
  }
  load_checkpoint(store, save_checkpoint(store, dir.path(), tensors), tensors);
  for (int pass = 0; pass < 2; ++pass) {
    const auto step = store.step();
    for (const TiledTensor& tensor : tensors) store.read(tensor.id).release();
  }
  CHECK(holds(store, tensors[77].id, 77));
  CHECK(heap_bytes() <= before + count * 1_KiB + 512_KiB);
}

TEST_CASE("a very long step is planned in bundles, and each range is still fetched ahead") {
  const TempDir dir;
  TensorStore<> store({.budget = 1_MiB, .io = {.in_flight_bytes = 128_KiB}});
  const Weights weights(store, dir, {4500 * 256, 100});
  StoreStats before;
  for (int pass = 0; pass < 3; ++pass) {
    before = store.stats();
    const auto step = store.step();
    for (std::int64_t i = 0; i < 4500; ++i) {
      const auto lease = store.read(store.rows(weights.ids[0], 256 * i, 256 * i + 256));
      REQUIRE(same_bytes(
          lease.bytes(),
          std::span(weights.contents[0]).subspan(static_cast<std::size_t>(256 * i), 256)));
      if (i % 1000 == 0) CHECK(weights.check(store, 1));
    }
  }
  const StoreStats after = store.stats();
  CHECK(after.off_plan_accesses == 0);
  CHECK(after.bytes_read - before.bytes_read < 2000 * 256);
  CHECK(after.prefetches - before.prefetches > 4 * (after.demand_fetches - before.demand_fetches));
}

TEST_CASE("a flush that is refused memory fails, and the store goes on") {
  on_test_thread = counting_test_thread = true;
  const bool for_good = GENERATE(false, true);
  const TempDir dir;
  for (std::size_t nth = 0;; ++nth) {
    INFO("allocation " << nth);
    TensorStore<> store({.budget = 1_MiB, .swap_dirs = {dir.path()}});
    const std::array ids{store.create("a", DType::u8, {300_KiB}),
                         store.create("b", DType::u8, {100}), store.create("c", DType::u8, {200})};
    for (const TensorId id : ids) fill(store, id, 1);
    allocations = 0;
    first_refused = nth;
    end_of_refused = for_good ? unlimited : nth + 1;
    bool failed = true;
    try {
      store.flush();
      failed = false;
    } catch (const Error&) {           // NOLINT(bugprone-empty-catch)
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch)
    }
    end_of_refused = 0;
    const bool reached = allocations > nth;
    store.flush();
    store.reserve(store.leasable_bytes()).release();
    for (const TensorId id : ids) REQUIRE(holds(store, id, 1));
    if (reached) continue;
    CHECK((nth > 5 && !failed));
    break;
  }
}
