// What a long-lived program does to a store, that a tidy loop does not.
#include <future>

#include <spillway/checkpoint/sharded.hpp>
#include <spillway/comm/single_process.hpp>
#include <spillway/swap/async_swapper.hpp>

#include "support/faulty_io.hpp"
#include "support/isolated.hpp"
#include "support/lazy_device.hpp"
#include "support/memory.hpp"
#include "support/store.hpp"
#include "support/system_calls.hpp"

using namespace spillway;
using namespace spillway::test;

namespace {

/// Stops in its first plan, until it is let go.
struct HeldScheduler {
  std::atomic<int>* stage;
  Plan plan(const Trace& trace, std::uint64_t budget_bytes) const {
    *stage = std::max(1, stage->load());
    wait_until([&] { return *stage == 2; });
    return PrefetchScheduler().plan(trace, budget_bytes);
  }
};

struct QueuedHost : LazyDevice {
  static constexpr bool is_discrete = false;
  Device device() const { return {}; }
};

}  // namespace

TEST_CASE("an overwrite that an exception ends cannot be read until it is written") {
  const TempDir dir;
  TensorStore<> store({.budget = GENERATE(2_MiB, unlimited), .swap_dirs = {dir.path()}});
  const TensorId a = store.create("a", DType::u8, {2, 512_KiB});
  fill(store, a, 1);
  fill(store, store.create("b", DType::u8, {1_MiB}), 42);
  const TensorId row = store.rows(a, 1, 2);
  const auto abandon = [&] {
    const auto lease = store.overwrite(row);
    throw std::runtime_error("the engine failed");
  };
  CHECK_THROWS(abandon());
  check_error(
      Errc::invalid_argument, [&] { return store.read(a); }, "exception ended an overwrite");
  check_error(Errc::invalid_argument, [&] { return store.update(row); });
  CHECK(holds(store, store.rows(a, 0, 1), 1));
  fill(store, row, 2);
  CHECK(holds(store, row, 2));
  CHECK_THROWS(abandon());
  store.discard(row);
  CHECK(holds(store, row, std::vector<std::byte>(512_KiB)));
}

TEST_CASE("leases, reservations and steps outlive their store") {
  std::optional<TensorStore<>> store(std::in_place, StoreOptions{.budget = 1_MiB});
  const TensorId id = store->create("w", DType::u8, {100'000});
  fill(*store, id, 1);
  const auto step = store->step();
  const auto reservation = store->reserve(1000);
  const auto lease = store->read(id);
  const auto written = store->overwrite(store->create("small", DType::u8, {10}));
  store.reset();
  fill_random(written.bytes(), 2);
  CHECK(same_bytes(lease.bytes(), random_bytes(100'000, 1)));
  CHECK(lease.view().shape() == Shape{100'000});
  check_error(Errc::invalid_argument, [&] { return lease.copy(); }, "its store is gone");
}

TEST_CASE("a copy of a lease is private, and is charged until it ends") {
  TensorStore<> store({.budget = 1_MiB});
  const TensorId id = store.create("w", DType::u8, {400_KiB});
  fill(store, id, 1);
  const auto lease = store.read(id);
  auto copy = lease.copy();
  CHECK(same_bytes(copy.bytes(), lease.bytes()));
  fill_random(copy.bytes(), 9);
  check_error(Errc::over_budget, [&] { return lease.copy(); });
  copy.release();
  CHECK(holds(store, id, 1));
  CHECK(store.stats().used_bytes == store.reserved_bytes() + 400_KiB);
}

TEST_CASE("freed memory goes to the longest waiter") {
  const TempDir dir;
  TensorStore<> store({.budget = 4_MiB, .swap_dirs = {dir.path()}});
  const TensorId large = store.create("large", DType::u8, {3_MiB});
  fill(store, large, 1);
  std::atomic<int> writes = 0;
  std::vector<std::jthread> writers;
  for (int i = 0; i < 8; ++i) {
    const TensorId table = store.create(std::to_string(i), DType::u8, {16, 64_KiB});
    writers.emplace_back([&, table](const std::stop_token& stop) {
      for (std::int64_t row = 0; !stop.stop_requested(); row = (row + 1) % 16, ++writes) {
        store.overwrite(store.rows(table, row, row + 1)).release();
      }
    });
  }
  for (int round = 0; round < 3; ++round) {
    wait_until([&, before = writes.load()] { return writes > before + 100; });
    CHECK(holds(store, large, 1));  // The writers never stop, so one that starved would hang.
  }
}

TEST_CASE("a resident read waits neither for the drive nor for a plan") {
  const TempDir dir;
  FaultPlan drive;
  std::atomic<int> stage = 0;
  TensorStore<CpuAccelerator, FaultyIo, Unsharded, HeldScheduler> store(
      {.budget = 8_MiB}, FaultyIo(drive), HeldScheduler{&stage});
  const Weights weights(store, dir, {64, 4_MiB});
  CHECK(weights.check(store, 0));
  auto stalled = drive.stall();
  auto other = std::async(std::launch::async, [&] {
    bool right = true;
    for (int pass = 0; pass < 2; ++pass) {
      const auto step = store.step();
      right = right && weights.check(store, 1);
    }
    return right;
  });
  wait_until([&] { return store.stats().used_bytes > 4_MiB; });
  CHECK(weights.check(store, 0));
  stalled.unlock();
  wait_until([&] { return stage == 1; });
  CHECK(weights.check(store, 0));
  stage = 2;
  CHECK(other.get());
}

TEST_CASE("a hint for which the system has no memory is dropped", "[large]") {
  if (under_tsan) return report_skip("a limit on addresses, under ThreadSanitizer");
  isolated("", [] {
    TensorStore<> store({.budget = unlimited});
    const TensorId huge = store.create("huge", DType::u8, {64_GiB});
    limit(RLIMIT_AS, 48_GiB);
    store.prefetch(huge);
    expect_error(Errc::over_budget, [&] { return store.read(huge); });
    fill(store, store.rows(huge, 0, 5000), 1);
    expect(holds(store, store.rows(huge, 0, 5000), 1));
  });
}

TEST_CASE("with pages of 64 KiB, a device read succeeds beside a full reservation") {
  if (under_tsan) return report_skip("threads after a fork, under ThreadSanitizer");
  isolated("", [] {
    pretended_page_bytes = 65'536;
    TensorStore<LazyDevice> store({.budget = 1_MiB, .device_budget = 1_MiB});
    const TempDir dir;
    const Weights weights(store, dir, {300_KiB});
    const auto all = store.reserve(store.budget_bytes() - store.reserved_bytes());
    const auto lease = store.read(weights.ids[0]);
    store.accelerator().synchronize();
    expect(same_bytes({lease.view().data(), 300_KiB}, weights.contents[0]));
    expect(store.stats().peak_bytes <= 1_MiB);
  });
}

TEST_CASE("two step names share the budget as well as one name would") {
  const TempDir dir;
  const auto bytes_a_round = [&](bool two_names) {
    TensorStore<> store({.budget = 5_MiB, .io = {.in_flight_bytes = 256_KiB}});
    const Weights weights(store, dir, std::vector<std::size_t>(64, 124_KiB));
    std::uint64_t before = 0;
    for (int round = 0; round < 20; ++round) {
      if (round == 12) before = store.stats().bytes_read;
      std::optional<Step> step;
      for (std::size_t i = 0; i < 64; ++i) {
        if (i == 0 || (i == 32 && two_names))
          step.reset(), step.emplace(store.step(i == 0 ? "a" : "b"));
        store.read(weights.ids[i]).release();
      }
    }
    return (store.stats().bytes_read - before) / 8;
  };
  CHECK(bytes_a_round(true) <= std::max<std::uint64_t>(bytes_a_round(false) * 6 / 5, 4200_KiB));
}

TEST_CASE("the trace and the prediction hold unrecorded traffic") {
  const TempDir dir;
  TensorStore<> store({.budget = 2560_KiB});
  const Weights weights(store, dir, std::vector<std::size_t>(28, 124_KiB));
  for (int pass = 0; pass < 4; ++pass) {
    const auto step = store.step();
    for (std::size_t i = 0; i < 28; ++i) store.read(weights.ids[i], {.record = i < 16}).release();
  }
  const Trace trace = store.trace();
  std::uint64_t unplanned = 0;
  for (const TraceOp& op : trace.ops) unplanned += op.unplanned_bytes;
  CHECK(unplanned >= 8 * 124_KiB);
  store.step().finish();
  const LinkPoint &small = trace.link.front(), &large = trace.link.back();
  const double seconds_per_byte =
      (large.seconds - small.seconds) / static_cast<double>(large.bytes - small.bytes);
  CHECK(store.stats().predicted_step_seconds >=
        0.99 * seconds_per_byte * static_cast<double>(unplanned));
}

TEST_CASE("the least budget of a trace runs its step") {
  const TempDir dir;
  const auto run = [&](std::size_t budget) {
    TensorStore<> store({.budget = budget});
    const Weights weights(store, dir, {700_KiB, 100, 300_KiB, 2000, 900'001});
    for (int pass = 0; pass < 3; ++pass) {
      const auto step = store.step();
      const auto scratch = store.reserve(50'000);
      for (std::size_t i = 0; i < 4; ++i) {
        const auto held = store.read(weights.ids[i]);
        CHECK(weights.check(store, i + 1));
      }
    }
    return PrefetchScheduler().least_budget(store.trace());
  };
  const std::size_t least = run(GENERATE(2_MiB, 64_MiB));
  CHECK(run(least) <= least);
}

TEST_CASE("with no swap folder, the budget that the error names is enough") {
  const TempDir dir;
  const auto make = [](TensorStore<>& store) {
    std::vector<TiledTensor> tensors;
    for (int i = 0; i < 8; ++i)
      tensors.push_back({store.create(std::to_string(i), DType::u8, {250, 2001})});
    return tensors;
  };
  TensorStore<> source({.budget = unlimited});
  const auto path = save_checkpoint(source, dir.path(), make(source));
  const auto load = [&](std::size_t budget) {
    TensorStore<> store({.budget = budget});
    return error_of([&] { return load_checkpoint(store, path, make(store)); });
  };
  const std::string message = load(512_KiB).value().what();
  INFO(message);
  CHECK_FALSE(load(std::stoull(message.substr(message.find("at least ") + 9))));
}

TEST_CASE("the memory of an erased model goes back to the system", "[large]") {
  TensorStore<> store({.budget = 256_MiB});
  for (int i = 0; i < 64; ++i)
    store.read(store.create(detail::concat("model/", i), DType::u8, {2_MiB})).release();
  const std::size_t before = resident_bytes();
  store.erase_all("model/");
  CHECK(resident_bytes() + 100_MiB < before);
}

TEST_CASE("small leases share pages, and small writes share requests and swap") {
  const TempDir dir;
  TensorStore<> roomy({.budget = 2_MiB});
  const TensorId table = roomy.create("table", DType::u8, {4096, 256});
  std::vector<ReadLease> held;
  for (std::int64_t i = 0; i < 4096; ++i) held.push_back(roomy.read(roomy.rows(table, i, i + 1)));
  CHECK(roomy.stats().used_bytes == roomy.reserved_bytes() + 1_MiB);

  TensorStore<> store({.budget = 256_KiB, .swap_dirs = {dir.path()}, .disk_quota_bytes = 2_MiB});
  const TensorId rows = store.create("rows", DType::u8, {4096, 256});
  for (std::int64_t i = 0; i < 4096; ++i)
    fill(store, store.rows(rows, i, i + 1), static_cast<std::uint64_t>(i));
  store.flush();
  CHECK(store.stats().io.requests < 300);
  for (std::int64_t i = 0; i < 4096; i += 97)
    CHECK(holds(store, store.rows(rows, i, i + 1), static_cast<std::uint64_t>(i)));
}

TEST_CASE("experts of two sizes fill the budget, and are not remapped") {
  const TempDir dir;
  TensorStore<> store({.budget = 16_MiB});
  const auto path = dir.write("experts", random_bytes(200'000, 1));
  std::vector<TensorId> ids;
  for (std::size_t i = 0; i < 384; ++i) {
    ids.push_back(
        store.attach(std::to_string(i), DType::u8, {i % 3 == 2 ? 161'280 : 110'592}, path, 0));
  }
  std::mt19937 random(1);
  for (int i = 0; i < 1500; ++i) {
    const std::size_t expert = random() % (1 + random() % 128);
    for (std::size_t part = 0; part < 3; ++part)
      store.read(ids[3 * expert + part], {.record = false}).release();
  }
  const StoreStats stats = store.stats();
  CHECK(stats.remapped_bytes < stats.bytes_read / 100);
  CHECK(stats.used_bytes > 16_MiB / 100 * 95);
}

TEST_CASE("an accelerator that works later, in host memory, keeps its leases until then") {
  const TempDir dir;
  const QueuedHost acc;
  TensorStore<QueuedHost> store({.budget = 256_KiB, .swap_dirs = {dir.path()}}, acc);
  const auto stream = acc.create_stream();
  const TensorId id = store.create("w", DType::u8, {200_KiB});
  {
    const auto lease = store.overwrite(id, {.stream = stream});
    acc.enqueue([bytes = lease.bytes()] { fill_random(bytes, 7); }, stream);
  }
  fill(store, store.create("other", DType::u8, {200_KiB}), 1);
  CHECK(holds(store, id, 7));
}

TEST_CASE("a forked child's calls throw, and it takes nothing from its parent") {
  const TempDir dir;
  std::optional<TensorStore<>> store(std::in_place,
                                     StoreOptions{.budget = 1_MiB, .swap_dirs = {dir.path()}});
  std::optional<AsyncSwapper<>> swapper(std::in_place, SwapOptions{.dirs = {dir.path()}});
  std::vector<TensorId> ids;
  for (std::size_t i = 0; i < 16; ++i)
    fill(*store, ids.emplace_back(store->create(std::to_string(i), DType::u8, {200_KiB})), i);
  const auto bytes = random_bytes(100'000, 1);
  swapper->swap_out("key", bytes);
  swapper->flush();
  auto lease = store->read(ids[0]);
  auto* const page = const_cast<std::byte*>(lease.bytes().data());
  isolated("", [&] {
    const auto error = error_of([&] { store->erase(ids[1]); });
    expect(error && std::string_view(error->what()).find("fork") != std::string_view::npos);
    expect(error_of([&] { return store->read(ids[2]); }) &&
           error_of([&] { return lease.bytes(); }));
    expect(error_of([&] { swapper->erase("key"); }).has_value());
    unsigned char state = 0;
    expect(::mincore(page, 1, &state) !=
           0);  // It does not share the pages, so none is ever copied.
    lease.release();
    store.reset();
    swapper.reset();
  });
  for (std::size_t i = 0; i < 16; ++i) CHECK(holds(*store, ids[i], i));
  std::vector<std::byte> found(bytes.size());
  swapper->wait(swapper->swap_in("key", found));
  CHECK(found == bytes);
}
