#include <random>
#include <thread>

#include <spillway/store/fully_shard.hpp>

#include "support/faulty_io.hpp"
#include "support/files.hpp"
#include "support/ranks.hpp"

using namespace spillway;
using namespace spillway::test;

namespace {

using Store = ShardedStore<World>;

/// Element `i` of the whole tensor becomes `first + i`.
template <class AnyStore>
void set_values(AnyStore& store, TensorId id, float first) {
  const LocalPart part = store.local_part(id);
  const auto lease = store.overwrite(part.id);
  auto next = static_cast<float>(part.first_row * lease.view().shape().elements(1));
  for (float& value : lease.view().template as<float>()) value = first + next++;
}

template <class AnyStore>
bool has_values(AnyStore& store, TensorId id, float first) {
  const auto lease = store.read(id);
  auto next = static_cast<float>(store.info(id).first_row * lease.view().shape().elements(1));
  bool right = detail::is_aligned(lease.bytes().data(), 64);
  for (const float value : lease.view().template as<float>()) right &= value == first + next++;
  return right;
}

std::vector<TensorId> make_layers(Store& store, int count, const Shape& shape) {
  std::vector<TensorId> ids;
  for (int i = 0; i < count; ++i) {
    set_values(store, ids.emplace_back(store.create(detail::concat('w', i), DType::f32, shape)),
               static_cast<float>(i));
  }
  return ids;
}

bool is_last_rank() { return world().rank() == world().size() - 1; }

TEST_CASE("Each rank keeps its rows, and a read shows all of them", "[ranks]") {
  Store store({.budget = 1_MiB}, FullyShard(world()));
  for (const Shape& shape : {Shape{5, 3}, Shape{1, 7}, Shape{}, Shape{0, 4}, Shape{4, 0}}) {
    const TensorId id = store.create("w", DType::f32, shape);
    const std::int64_t rows = shape.rank() == 0 ? 1 : shape[0];
    CHECK(store.info(id).shape == shape);
    CHECK(store.info(store.local(id)).shape[0] == cut(rows, world().size(), world().rank()).size());
    CHECK(store.names() == std::vector<std::string>{"w"});
    set_values(store, id, 10);
    CHECK(has_values(store, id, 10));
    if (rows == 5) {
      const auto whole = store.read(id);
      CHECK(has_values(store, store.rows(id, 1, 4), 10));
      CHECK(has_values(store, id, 10));
      check_error(Errc::busy, [&] { store.erase(id); }, "'w' is leased");
    }
    check_error(Errc::invalid_argument, [&] { return store.update(id); }, "sharded", "local(id)");
    check_error(Errc::invalid_argument, [&] { store.erase(store.local(id)); }, "one rank's part");
    store.erase(id);
  }
  CHECK(store.stats().used_bytes == store.reserved_bytes());

  const TensorId own = store.create_local("own", DType::f32, {world().rank() + 1});
  CHECK(store.local(own) == own);
  set_values(store, own, static_cast<float>(world().rank()));
  CHECK(has_values(store, own, static_cast<float>(world().rank())));
}

TEST_CASE("A rank reads only its own rows of an attached file", "[ranks]") {
  const TempDir dir;
  const std::vector<std::byte> file = random_bytes(13 + 12 * 5000, 1);
  Store store({.budget = 1_MiB}, FullyShard(world()));
  const TensorId id = store.attach("w", DType::u8, {12, 5000}, dir.write("w.bin", file), 13);
  const auto lease = store.read(id);
  CHECK(same_bytes(lease.bytes(), std::span(file).subspan(13)));
  CHECK(std::cmp_equal(store.stats().bytes_read,
                       5000 * cut(12, world().size(), world().rank()).size()));
}

TEST_CASE("Each rank gathers rows of its own choice from a sharded table", "[ranks]") {
  Store store({.budget = 1_MiB}, FullyShard(world()));
  const TensorId id = store.create("table", DType::f32, {GENERATE(3, 50), 2});
  set_values(store, id, 0);
  std::vector<std::int64_t> rows;
  std::vector<float> expected;
  for (std::int64_t i = 0; i < 5 * world().rank(); ++i) {
    const auto row =
        static_cast<float>(1 + rows.emplace_back(i * 17 % (store.info(id).shape[0] - 1)));
    expected.insert(expected.end(), {2 * row, 2 * row + 1});
  }
  std::vector<float> found(expected.size());
  const TensorId rest = store.rows(id, 1, store.info(id).shape[0]);
  store.gather_rows(rest, rows, {found.data(), DType::f32, {rows.size(), 2}});
  CHECK(found == expected);
  CHECK_FALSE(store.is_ready(id));
  const std::int64_t row = is_last_rank() ? 50 : 0;
  std::array<float, 2> one{};
  check_error(
      Errc::invalid_argument,
      [&] { store.gather_rows(id, {&row, 1}, {one.data(), DType::f32, {1, 2}}); }, "no row 50");
  CHECK(has_values(store, id, 0));
}

TEST_CASE("A declared step plans its gathers at once, and budgets may change on one rank",
          "[ranks]") {
  const TempDir dir;
  Store store({.budget = 4_MiB, .swap_dirs = {dir.path()}}, FullyShard(world()));
  const std::vector<TensorId> ids = make_layers(store, 12, {16, 1024});
  const TensorId cache = store.create_growing("cache", DType::f32, {0, 8});
  store.set_resident(ids[0], true);
  std::vector<StepAccess> declared;
  for (const TensorId id : ids) declared.push_back({id});
  for (int pass = 0; pass < 4; ++pass) {
    if (is_last_rank()) store.set_budget(pass % 2 == 0 ? 4_MiB : 400_KiB);
    CHECK(store.stats().used_bytes <= store.budget_bytes());
    const auto step = store.step("", declared);
    CHECK(store.stats().gather_plans >= 1);
    for (std::size_t i = 0; i < ids.size(); ++i)
      CHECK(has_values(store, ids[i], static_cast<float>(i)));
    if (pass == 0) CHECK(store.stats().gathers < ids.size());
    store.resize(cache, pass + world().rank());
    set_values(store, cache, 3);
  }
  CHECK(has_values(store, cache, 3));
  store.erase_all("");
  CHECK(store.names().empty());
}

TEST_CASE("16-bit terms are reduced into an f32 gradient", "[ranks]") {
  Store store({.budget = 1_MiB}, FullyShard(world()));
  const TensorId grad = store.create("g", DType::f32, {7, 3000});
  const std::vector<std::uint16_t> ones(21'000, 0x3F80);
  for (int i = 0; i < 3; ++i)
    store.accumulate(grad, {ones.data(), DType::bf16, {7, 3000}}, ReduceOp::sum);
  const auto lease = store.read(grad);
  CHECK(std::ranges::count(lease.view().as<float>(), static_cast<float>(3 * world().size())) ==
        21'000);
}

TEST_CASE("A discard may race with an erase, and the user's scheduler plans the gathers",
          "[ranks]") {
  struct Counting {
    std::atomic<int>* plans;
    Plan plan(const Trace& trace, std::uint64_t budget_bytes) const {
      *plans += trace.link_index == ranks_link;
      return PrefetchScheduler().plan(trace, budget_bytes);
    }
  };
  std::atomic<int> plans = 0;
  TensorStore<CpuAccelerator, AutoIo, FullyShard<World>, Counting> store(
      {.budget = 1_MiB}, FullyShard(world()), Counting{&plans});
  for (int i = 0; i < 50; ++i) {
    const TensorId id = store.create("w", DType::f32, {8, 8});
    const std::jthread other([&] {
      while (!error_of([&] { store.discard(id); })) std::this_thread::yield();
    });
    store.erase(id);
  }
  const TensorId id = store.create("w", DType::f32, {8, 8});
  store.step("", std::array{StepAccess{id}}).finish();
  CHECK(plans == (world().rank() == 0 ? 1 : 0));
}

TEST_CASE("A wrong term on one rank fails accumulate on all, which stay in step", "[ranks]") {
  Store store({.budget = 1_MiB}, FullyShard(world()));
  const TensorId grad = store.create("g", DType::f32, {2});
  const std::array<float, 2> term{0, 1};
  const auto add = [&](const ConstTensorView& on_last_rank) {
    const ConstTensorView right(term.data(), DType::f32, {2});
    store.accumulate(grad, is_last_rank() ? on_last_rank : right, ReduceOp::max);
  };
  check_error(Errc::mismatch, [&] { add({term.data(), DType::f32, {1}}); }, "'g'");
  check_error(Errc::invalid_argument,
              [&] { add({term.data(), DType::f32, {2}, {DeviceKind::cuda, 0}}); });
  add({term.data(), DType::f32, {2}});
  CHECK(has_values(store, grad, 0));
}

TEST_CASE("accumulate reduces over the ranks and adds", "[ranks]") {
  Store store({.budget = 1_MiB}, FullyShard(world()));
  const TensorId grad = store.create("g", DType::f32, {5, 2});
  const std::vector<float> term(10, static_cast<float>(world().rank() + 1));
  store.accumulate(grad, {term.data(), DType::f32, {5, 2}}, ReduceOp::sum);
  store.accumulate(store.rows(grad, 1, 3), {term.data(), DType::f32, {2, 2}}, ReduceOp::max);
  const auto n = static_cast<float>(world().size());
  const float sum = n * (n + 1) / 2;
  {
    const auto lease = store.read(grad);
    const auto values = lease.view().as<float>();
    CHECK(std::vector(values.begin(), values.end()) ==
          std::vector{sum, sum, sum + n, sum + n, sum + n, sum + n, sum, sum, sum, sum});
  }
  store.discard(grad);
  const auto lease = store.read(grad);
  CHECK(same_bytes(lease.bytes(), std::vector<std::byte>(40)));
}

TEST_CASE("Plans fuse gathers, keep copies, and never gather before a change", "[ranks]") {
  Store store({.budget = 16_MiB}, FullyShard(world()));
  const std::vector<TensorId> layers = make_layers(store, 20, {16, 16});
  float shift = 0;
  const auto change = [&](std::size_t i) {
    set_values(store, layers[i], static_cast<float>(i) + shift);
  };
  enum class Change { never, between_steps, before_use };
  const auto last_of_five = [&](const char* phase, Change when) {
    StoreStats before;
    for (int repeat = 0; repeat < 5; ++repeat) {
      before = store.stats();
      if (when != Change::never) ++shift;
      for (std::size_t i = 0; when == Change::between_steps && i < layers.size(); ++i) change(i);
      auto step = store.step(phase);
      for (std::size_t i = 0; i < 2 * layers.size(); ++i) {
        const std::size_t layer = std::min(i, 2 * layers.size() - 1 - i);
        if (when == Change::before_use && i == layer) change(i);
        CHECK(has_values(store, layers[layer], static_cast<float>(layer) + shift));
      }
    }
    return std::pair<std::uint64_t, std::uint64_t>(
        store.stats().gathers - before.gathers,
        (store.stats().bytes_gathered - before.bytes_gathered) / 1024);
  };
  using Counts = std::pair<std::uint64_t, std::uint64_t>;
  CHECK(last_of_five("infer", Change::never) == Counts{0, 0});
  CHECK(last_of_five("train", Change::between_steps) == Counts{1, 20});
  CHECK(last_of_five("woven", Change::before_use) == Counts{20, 20});
}

TEST_CASE("One large read does not widen what a plan keeps", "[ranks]") {
  Store store({.budget = 16_MiB}, FullyShard(world(), {.gather_bytes = 0}));
  std::vector<TensorId> ids = make_layers(store, 4, {16, 16});
  ids.push_back(store.create("large", DType::f32, {256, 256}));
  for (int repeat = 0; repeat < 3; ++repeat) {
    const auto step = store.step();
    for (const TensorId id : ids) static_cast<void>(store.read(id));
  }
  CHECK(store.stats().gathers == 3 * ids.size());
}

TEST_CASE("A large read goes from the rows, or from a copy that only others outdated", "[ranks]") {
  Store store({.budget = 16_MiB}, FullyShard(world()));
  for (const Shape& shape : {Shape{5, 60000}, Shape{1, 300000}}) {
    const TensorId id = store.create(to_string(shape), DType::f32, shape);
    set_values(store, id, 1);
    store.prefetch(id);
    CHECK(has_values(store, id, 1));
    store.prefetch(id);
    if (world().rank() == 0) set_values(store, id, 1);
    CHECK(has_values(store, id, 1));
    set_values(store, id, 2);
    CHECK(has_values(store, id, 2));
  }
}

TEST_CASE("Large gathers are put off to where work hides them", "[ranks]") {
  const std::vector<detail::GatherRead> reads{{0, 4_MiB, 0}, {1, 1_KiB, 0.004}, {2, 4_MiB, 0},
                                              {3, 4_MiB, 0}, {4, 4_MiB, 0},     {5, 1_KiB, 0}};
  const auto starts = [&](bool work_is_queued) {
    std::vector<detail::GatherCue> cues(reads.size());
    detail::put_off_gathers(cues, reads, 1e-6, 0.002 / 4_MiB, work_is_queued);
    std::vector<std::uint32_t> places;
    places.reserve(cues.size());
    for (const detail::GatherCue& cue : cues) places.push_back(cue.gather_at);
    return places;
  };
  CHECK(starts(false) == std::vector<std::uint32_t>{0, 0, 1, 1, 4, 0});
  CHECK(starts(true) == std::vector<std::uint32_t>{0, 0, 1, 2, 3, 0});
}

TEST_CASE("Any budgets and any calls show the latest values", "[ranks]") {
  for (unsigned seed = 0; seed < seed_count(3); ++seed) {
    const TempDir dir;
    const std::size_t budget = 96_KiB << (2 * ((static_cast<unsigned>(world().rank()) + seed) % 3));
    Store store({.budget = budget, .swap_dirs = {dir.path()}}, FullyShard(world()));
    const std::vector<TensorId> layers = make_layers(store, 16, {5, 1200});
    std::vector<std::array<float, 5>> firsts;
    for (std::size_t i = 0; i < layers.size(); ++i)
      firsts.emplace_back().fill(static_cast<float>(i));
    std::mt19937 shared(seed);
    std::mt19937 own(seed + 100 * static_cast<unsigned>(world().rank() + 1));
    bool right = true;
    for (int repeat = 0; repeat < 8; ++repeat) {
      auto step = store.step();
      for (std::size_t at = 0; at < layers.size(); ++at) {
        const std::size_t i = shared() % 8 == 0 ? shared() % layers.size() : at;
        if (shared() % 8 == 0) store.prefetch(layers[shared() % layers.size()]);
        if (shared() % 4 == 0) {  // Only the rank that has the row knows of this.
          const std::size_t changed = shared() % layers.size();
          const std::size_t row = shared() % 5;
          const TensorId id = store.rows(layers[changed], static_cast<std::int64_t>(row),
                                         static_cast<std::int64_t>(row) + 1);
          ++firsts[changed][row];
          if (store.info(store.local(id)).shape[0] != 0)
            set_values(store, id, firsts[changed][row]);
        }
        if (own() % 8 == 0) static_cast<void>(store.reserve(budget - store.reserved_bytes()));
        const auto lease = store.read(layers[i]);
        for (std::size_t k = 0; const float value : lease.view().as<float>()) {
          right &= value == firsts[i][k / 1200] + static_cast<float>(k);
          ++k;
        }
      }
    }
    CHECK(right);
    CHECK(store.stats().peak_bytes <= budget);
    CHECK(store.stats().gather_plans != 0);
  }
}

TEST_CASE("A rank with no room fails the call on all, and the store stays usable", "[ranks]") {
  const TempDir dir;
  Store store({.budget = 1_MiB, .swap_dirs = {dir.path()}}, FullyShard(world()));
  const TensorId id = make_layers(store, 1, {64, 1024})[0];
  const std::size_t spare = 1_MiB - store.reserved_bytes() - store.footprint(id);
  {
    const Reservation taken = store.reserve(is_last_rank() ? spare + 1 : 0);
    check_error(Errc::over_budget, [&] { return store.read(id); }, "w0");
  }
  const Reservation taken = store.reserve(spare);
  CHECK(has_values(store, id, 0));
  CHECK(store.stats().peak_bytes <= 1_MiB);
}

TEST_CASE("Ranks that disagree all get an error", "[ranks]") {
  if (world().size() == 1) return report_skip("disagreement needs two ranks");
  const std::size_t odd = is_last_rank() ? 1 : 0;
  Store store({.budget = 1_MiB}, FullyShard(world()));
  const std::vector<TensorId> layers = make_layers(store, 2, {8, 8});
  const auto check_failure = [&](auto action) {
    check_error(Errc::mismatch, action);
    CHECK(error_of([&] { return store.read(layers[0]); }).has_value());
  };
  SECTION("on a shape") {
    const TensorId id = store.create("x", DType::f32, odd != 0 ? Shape{8, 2, 4} : Shape{8, 4, 2});
    check_failure([&] { return store.read(id); });
  }
  SECTION("on the order of reads, though both are gathered already") {
    for (const TensorId id : layers) store.prefetch(id);
    check_failure([&] { return store.read(layers[odd]); });
  }
  SECTION("on the phase") {
    check_failure([&] { return store.step(odd != 0 ? "a" : "b"); });
  }
  SECTION("on whether to call at all") {
    Store hasty({.budget = 1_MiB}, FullyShard(world(), {.timeout_seconds = 0.3}));
    const TensorId id = hasty.create("w0", DType::f32, {8, 8});
    if (odd == 0) check_error(Errc::communication, [&] { return hasty.read(id); }, "w0");
    world().wait(world().barrier());
  }
  world().wait(world().barrier());
}

TEST_CASE("A rank whose drive fails ends in an error on every rank", "[ranks]") {
  const TempDir dir;
  FaultPlan faults;
  TensorStore<CpuAccelerator, FaultyIo, FullyShard<World>> store(
      {.budget = 1_MiB}, FaultyIo(faults), FullyShard(world()));
  const std::vector<std::byte> file = random_bytes(120 * 1000, 1);
  const TensorId id = store.attach("w", DType::u8, {120, 1000}, dir.write("w.bin", file), 0);
  if (is_last_rank()) faults.fail_all(Direction::read, Fault::eio);
  check_error(Errc::io, [&] { return store.read(id); }, "'w");

  if (is_last_rank()) {
    check_error(Errc::io, [&] { return store.update(store.local(id)); });
  } else {
    check_error(Errc::communication, [&] { return store.read(id); }, "Input/output error");
  }
  world().wait(world().barrier());
}

TEST_CASE("A store can end with a gather on its way", "[ranks]") {
  for (int repeat = 0; repeat < 2; ++repeat) {
    Store store({.budget = 64_MiB}, FullyShard(world()));
    const std::vector<TensorId> layers = make_layers(store, 2, {512, 1024});
    CHECK(has_values(store, layers[0], 0));
    store.prefetch(layers[1]);
    CHECK(store.stats().gathers == 2);
  }
}

}  // namespace
