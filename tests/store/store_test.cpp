// The store's contract, one promise at a time.
#include <fstream>
#include <thread>

#include "support/faulty_io.hpp"
#include "support/store.hpp"
#include "support/test.hpp"

using namespace spillway;
using namespace spillway::test;

namespace {

/// The budget that an error says would do.
std::size_t advised_budget(const Error& error) {
  const std::string message = error.what();
  return std::stoull(message.substr(message.find("A budget of ") + 12));
}

template <class Lease>
concept ViewableAsTemporary =
    requires { std::declval<Lease>().bytes(); } || requires { std::declval<Lease>().view(); };
static_assert(!ViewableAsTemporary<ReadLease> && !ViewableAsTemporary<WriteLease>);
static_assert(ViewableAsTemporary<const ReadLease&>);

}  // namespace

TEST_CASE("a budget is required") {
  check_error(Errc::invalid_argument, [] { TensorStore<> store({}); }, "budget", "unlimited");
  check_error(
      Errc::io, [] { TensorStore<> store({.budget = 1_MiB, .swap_dirs = {"no/such"}}); },
      "no/such");
}

TEST_CASE("tensors are created as zeros, found, aliased and erased") {
  TensorStore<> store({.budget = unlimited});
  const TensorId id = store.create("w", DType::f32, {3, 5});
  CHECK(holds(store, id, std::vector<std::byte>(60)));
  store.alias("tied", id);
  CHECK(store.find("tied") == id);
  CHECK(store.local(id) == id);
  CHECK(store.names() == std::vector<std::string>{"tied", "w"});
  const TensorId middle = store.rows(id, 1, 3);
  CHECK(store.rows(middle, 1, 2) == store.rows(id, 2, 3));
  CHECK(store.rows(id, 0, 3) == id);
  CHECK(store.info(middle).shape == Shape{2, 5});
  check_error(Errc::invalid_argument, [&] { store.create("tied", DType::u8, {}); }, "'tied'");
  check_error(Errc::invalid_argument, [&] { store.rows(id, 2, 4); }, "'w'", "0 to 3");
  check_error(Errc::invalid_argument, [&] { store.erase(middle); }, "range");

  store.erase(id);
  CHECK_FALSE(store.contains("tied"));
  check_error(Errc::unknown_tensor, [&] { store.find("w"); }, "'w'");
  store.create("w", DType::f32, {3, 5});
  TensorStore<> other({.budget = 1_MiB});
  for (const TensorId stale : {id, middle, TensorId{}, other.create("w", DType::u8, {1})}) {
    check_error(Errc::unknown_tensor, [&] { return store.read(stale); }, "read");
  }
  CHECK(store.stats().used_bytes == store.reserved_bytes());
}

TEST_CASE("empty tensors, scalars and block types work") {
  TensorStore<> store({.budget = 64_KiB});
  const TensorId empty = store.create("", DType::f32, {0, 4});
  fill(store, empty, 1);
  CHECK(holds(store, empty, std::vector<std::byte>()));
  CHECK(store.footprint(empty) == 0);
  const TensorId scalar = store.create("s", DType::f64, {});
  check_error(Errc::invalid_argument, [&] { store.rows(scalar, 0, 1); }, "scalar");
  const TensorId blocks = store.create("q", DType("q4", 32, 18), {4, 16});
  CHECK(holds(store, store.rows(blocks, 2, 4), std::vector<std::byte>(18)));
  check_error(Errc::invalid_argument, [&] { store.rows(blocks, 1, 2); }, "split a block");
  check_error(Errc::invalid_argument, [&] { store.create("r", DType::f4, {3}); }, "'r'", "blocks");
}

TEST_CASE("attached data is read exactly and aligned, at any offset") {
  const TempDir dir;
  const auto file = random_bytes(5_MiB, 1);
  const auto path = dir.write("file", file);
  const auto direct = GENERATE(DirectIo::prefer, DirectIo::never);
  TensorStore<> store({.budget = 8_MiB, .io = {.direct = direct, .request_bytes = 64_KiB}});
  for (const std::size_t offset : {0UL, 1UL, 63UL, 64UL, 4095UL, 4097UL, 65'535UL}) {
    for (const std::size_t size : {0UL, 1UL, 513UL, 64_KiB, 64_KiB + 1, 5_MiB - offset}) {
      const TensorId id = store.attach("t", DType::u8, {size}, path, offset);
      CHECK(holds(store, id, std::span(file).subspan(offset, size)));
      store.erase(id);
    }
  }
  check_error(
      Errc::invalid_argument, [&] { store.attach("t", DType::u8, {2}, path, 5_MiB - 1); },
      "truncated");
  check_error(Errc::io, [&] { store.attach("t", DType::u8, {2}, dir.path() / "none", 0); }, "none");
  check_error(
      Errc::invalid_argument, [&] { store.attach("t", DType::u8, {2}, dir.path(), 0); }, "regular");
}

TEST_CASE("a file that is cut short after attaching is an error") {
  const TempDir dir;
  TensorStore<> store({.budget = 1_MiB});
  const Weights weights(store, dir, {5000, 100'000});
  std::filesystem::resize_file(weights.path, 50'000);
  check_error(Errc::io, [&] { weights.check(store, 1); }, "'t1'", "truncated", "weights.bin");
  check_error(Errc::io, [&] { weights.check(store, 0); }, "'t0'", "changed", "weights.bin");
}

TEST_CASE("a changed tensor goes to swap once, and its file is left alone") {
  const TempDir dir;
  TensorStore<> store({.budget = 1_MiB, .swap_dirs = {dir.path()}});
  Weights weights(store, dir, {600'000, 600'000});
  const auto before = std::filesystem::last_write_time(weights.path);
  {
    const auto lease = store.update(weights.ids[0]);
    lease.bytes()[7] = weights.contents[0][7] = ~weights.contents[0][7];
  }
  for (int pass = 0; pass < 3; ++pass) CHECK(weights.check_all(store));
  store.flush();
  CHECK(store.stats().bytes_written == 600'000);
  CHECK(std::filesystem::last_write_time(weights.path) == before);
}

TEST_CASE("overwrite fetches nothing, and dead data is never written") {
  const TempDir dir;
  TensorStore<> store({.budget = 1_MiB, .swap_dirs = {dir.path()}});
  const Weights weights(store, dir, {600'000, 600'000, 600'000});
  fill(store, weights.ids[0], 9);
  store.discard(weights.ids[0]);
  fill(store, weights.ids[1], 9);
  store.erase(weights.ids[1]);
  fill(store, weights.ids[2], 9);
  CHECK(store.stats().bytes_read == 0);
  CHECK(store.stats().bytes_written == 0);
  CHECK(holds(store, weights.ids[0], std::vector<std::byte>(600'000)));
}

TEST_CASE("without a swap folder, the first write that is needed is refused") {
  TensorStore<> store({.budget = 1_MiB});
  const TensorId a = store.create("a", DType::u8, {600'000});
  const TensorId b = store.create("b", DType::u8, {600'000});
  fill(store, a, 1);
  store.flush();
  check_error(Errc::invalid_argument, [&] { fill(store, b, 2); }, "swap_dirs");
  CHECK(holds(store, a, 1));
}

TEST_CASE("leases conflict only where they overlap and one writes") {
  TensorStore<> store({.budget = 1_MiB});
  const TensorId id = store.create("w", DType::f32, {10, 10});
  const auto reader = store.read(store.rows(id, 0, 5));
  const auto second = store.read(store.rows(id, 0, 5));
  auto writer = store.update(store.rows(id, 5, 10));
  check_error(Errc::busy, [&] { return store.update(store.rows(id, 4, 5)); }, "w[0:5]", "reading");
  check_error(Errc::busy, [&] { return store.read(id); }, "w[5:10]", "writing");
  check_error(Errc::busy, [&] { store.erase(id); });
  check_error(Errc::busy, [&] { store.discard(id); });
  writer.view().as<float>()[0] = 7;
  std::thread([lease = std::move(writer)]() mutable { lease.release(); }).join();
  const auto whole = store.read(id);
  CHECK(whole.view().as<float>()[50] == 7);
  const ReadLease empty;
  check_error(Errc::invalid_argument, [&] { empty.bytes(); });
}

TEST_CASE("a layer runs beside its scratch if the sum fits, and else is told what would do") {
  const auto run = [](std::size_t budget) {
    TensorStore<> store({.budget = budget});
    const TensorId layer = store.create("layer", DType::u8, {10_MiB});
    const auto scratch = store.reserve(25_MiB);
    const auto error = error_of([&] { return store.read(layer); });
    CHECK(holds(store, store.rows(layer, 0, 100), std::vector<std::byte>(100)));
    CHECK(store.stats().peak_bytes <= budget);
    CHECK(store.reserved_bytes() <= budget / 8);
    return error;
  };
  const auto refusal = run(32_MiB);
  REQUIRE(refusal);
  CHECK(refusal->code() == Errc::over_budget);
  CHECK_FALSE(run(advised_budget(*refusal)));
  CHECK(run(advised_budget(*refusal) - 1));
  TensorStore<> store({.budget = 1_MiB});
  check_error(Errc::over_budget, [&] { return store.reserve(unlimited); });
}

TEST_CASE("leases that fit succeed, however scattered the free memory is") {
  TensorStore<> store({.budget = TensorStore<>::budget_for(256 * 16_KiB)});
  std::vector<WriteLease> held;
  for (int i = 0; i < 256; ++i) {
    held.push_back(store.overwrite(store.create(std::to_string(i), DType::u8, {16_KiB})));
    fill_random(held.back().bytes(), 5);
  }
  for (std::size_t i = 0; i < 256; i += 2) {
    held[i].release();
    store.erase(store.find(std::to_string(i)));
  }
  const auto large = store.overwrite(store.create("large", DType::u8, {128 * 16_KiB}));
  fill_random(large.bytes(), 6);
  CHECK(store.stats().peak_bytes == store.budget_bytes());
  for (std::size_t i = 1; i < 256; i += 2)
    CHECK(same_bytes(held[i].bytes(), random_bytes(16_KiB, 5)));
}

TEST_CASE("an embedding larger than the budget runs by rows, and tied weights are stored once") {
  const TempDir dir;
  const auto file = random_bytes(147 * 64_KiB + 3, 1);
  TensorStore<> store({.budget = 100 * 64_KiB});
  const TensorId wte = store.attach("wte", DType::u8, {147, 64_KiB}, dir.write("f", file), 3);
  store.alias("head", wte);
  check_error(Errc::over_budget, [&] { return store.read(wte); }, "'wte'", "rows");
  for (std::int64_t row = 0; row < 147; row += 21) {
    const auto expected =
        std::span(file).subspan(3 + static_cast<std::size_t>(row) * 64_KiB, 21 * 64_KiB);
    CHECK(holds(store, store.rows(wte, row, row + 21), expected));
    CHECK(holds(store, store.rows(store.find("head"), row, row + 21), expected));
    CHECK(holds(store, store.rows(wte, row + 1, row + 2), expected.subspan(64_KiB, 64_KiB)));
  }
  CHECK(store.stats().bytes_read == 147 * 64_KiB);
}

TEST_CASE("a growing range leaves no trail of copies") {
  TensorStore<> store({.budget = unlimited});
  const TensorId cache = store.create("kv", DType::u8, {200, 4096});
  for (std::int64_t row = 0; row < 200; ++row) {
    fill(store, store.rows(cache, row, row + 1), 1);
    const auto all = store.read(store.rows(cache, 0, row + 1));
    REQUIRE(same_bytes(all.bytes().last(4096), random_bytes(4096, 1)));
  }
  CHECK(store.stats().peak_bytes - store.reserved_bytes() <= 3 * 200 * 4096);
}

TEST_CASE("a shrinking range leaves little dead data on disk") {
  const TempDir dir;
  TensorStore<> store({.budget = 16_MiB, .swap_dirs = {dir.path()}, .disk_quota_bytes = 9_MiB});
  const TensorId id = store.create("w", DType::u8, {32, 128_KiB});
  for (std::int64_t row = 0; row < 32; ++row) {
    fill(store, store.rows(id, row, 32), 1);
    store.flush();
  }
  store.reserve(15_MiB + 500_KiB).release();
  CHECK(holds(store, store.rows(id, 7, 8), 1));
}

TEST_CASE("accumulate adds, by rows too") {
  TensorStore<> store({.budget = 1_MiB});
  const TensorId grad = store.create("g", DType::f32, {2, 2});
  const std::array<float, 4> term{1, 2, 3, 4};
  store.accumulate(grad, {term.data(), DType::f32, {2, 2}}, ReduceOp::avg);
  store.accumulate(store.rows(grad, 1, 2), {term.data(), DType::f32, {1, 2}}, ReduceOp::max);
  const std::array<float, 4> total{1, 2, 4, 6};
  CHECK(holds(store, grad, std::as_bytes(std::span(total))));
  check_error(
      Errc::mismatch,
      [&] { store.accumulate(grad, {term.data(), DType::f32, {4}}, ReduceOp::sum); }, "[2, 2]",
      "[4]");
}

TEST_CASE("512 bf16 terms of 1 add up to 512 in an f32 gradient") {
  TensorStore<> store({.budget = 1_MiB});
  const TensorId grad = store.create("g", DType::f32, {1});
  const std::uint16_t one = 0x3F80;
  for (int i = 0; i < 512; ++i) store.accumulate(grad, {&one, DType::bf16, {1}}, ReduceOp::sum);
  const auto lease = store.read(grad);
  CHECK(lease.view().as<float>()[0] == 512);
}

TEST_CASE("a demand read overtakes a hundred queued prefetches") {
  const TempDir dir;
  FaultPlan plan;
  TensorStore<CpuAccelerator, FaultyIo> store({.budget = 16_MiB, .io = {.in_flight_bytes = 64_KiB}},
                                              FaultyIo(plan));
  const Weights weights(store, dir, std::vector<std::size_t>(101, 40_KiB));
  auto stalled = plan.stall();
  for (std::size_t i = 0; i < 100; ++i) store.prefetch(weights.ids[i]);
  bool right = false;
  std::thread reader([&] { right = weights.check(store, 100); });
  // A fetch is counted before it is queued, but a stall only once its reader has slept. A copy that
  // needs no drive wakes the reader, which counts its stall so far and sleeps again.
  const TensorId zero = store.create("zero", DType::u8, {1});
  wait_until([&] {
    std::array<std::byte, 1> copy{};
    store.copy_out(zero, copy);
    return store.stats().stall_seconds > 0;
  });
  stalled.unlock();
  reader.join();
  CHECK(right);
  const auto seen = plan.seen();
  CHECK((seen[0].offset == 100 * 40_KiB || seen[1].offset == 100 * 40_KiB));
  CHECK(weights.check_all(store));
  CHECK(store.stats().bytes_read == 101 * 40_KiB);
}

TEST_CASE("data that is being written is served from memory") {
  const TempDir dir;
  FaultPlan plan;
  TensorStore<CpuAccelerator, FaultyIo> store({.budget = 1_MiB, .swap_dirs = {dir.path()}},
                                              FaultyIo(plan));
  const TensorId a = store.create("a", DType::u8, {600'000});
  fill(store, a, 1);
  auto stalled = plan.stall();
  store.prefetch(store.create("b", DType::u8, {600'000}));  // Starts to evict `a`.
  CHECK(holds(store, a, 1));
  stalled.unlock();
  store.flush();
  CHECK(store.stats().bytes_written == 600'000);
  CHECK(store.stats().bytes_read == 0);
}

TEST_CASE("a quota or a failed write loses nothing") {
  const TempDir dir;
  TensorStore<> store({.budget = 1_MiB, .swap_dirs = {dir.path()}, .disk_quota_bytes = 1_MiB});
  std::vector<TensorId> ids;
  for (const char* name : {"a", "b", "c"}) ids.push_back(store.create(name, DType::u8, {600'000}));
  fill(store, ids[0], 0);
  fill(store, ids[1], 1);
  check_error(Errc::no_space, [&] { fill(store, ids[2], 2); }, "'b'", "quota");
  check_error(Errc::no_space, [&] { store.flush(); }, "'b'");
  CHECK(holds(store, ids[1], 1));
  store.erase(ids[0]);
  fill(store, ids[2], 2);
  store.discard(ids[2]);
  CHECK(holds(store, ids[1], 1));
}
