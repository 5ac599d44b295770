// What changes behind an optimizer, or around it, never gives a wrong result. Figures are
// PyTorch's.
#include <cfenv>

#include <spillway/checkpoint/checkpoint.hpp>

#include "optim/bench.hpp"
#include "support/isolated.hpp"

using namespace spillway;
using namespace spillway::test;
using namespace spillway::test::optim;

namespace {

/// An optimizer with one parameter, "w".
template <class Rule>
struct One : Bench {
  One(Rule rule, const Floats& values, DType dtype = DType::f32, OptimizerOptions options = {})
      : optimizer(store, rule, options),
        weight(make("w", {std::ssize(values)}, values, dtype)),
        gradient(optimizer.add(weight)) {}

  UpdateReport step(const Floats& term) {
    add(gradient, term);
    return optimizer.step();
  }
  /// Returns the new parameter.
  TensorId add_another(const std::string& name, float value, std::size_t group = 0) {
    const TensorId id = make(name, {1}, {value});
    optimizer.add(id, {.group = group});
    return id;
  }

  Optimizer<Store, Rule> optimizer;
  TensorId weight, gradient;
};

bool near(const Floats& values, double expected) { return std::abs(values[0] - expected) < 1e-5; }

/// Saves in one of the three ways that there are, and loads that into `to`.
template <class Rule>
void resume(One<Rule>& from, One<Rule>& to, int way) {
  const std::filesystem::path dir = from.dir.path() / "run";
  if (way == 0) {
    save_checkpoint(from.store, dir, from.optimizer);
    load_checkpoint(to.store, dir, to.optimizer);
  } else if (way == 1) {
    save_checkpoint(from.store, dir, from.optimizer.tensors());
    load_checkpoint(to.store, dir, to.optimizer.tensors());
    to.optimizer.restore(from.optimizer.steps());
  } else {
    to.restore(to.optimizer, from.snapshot(from.optimizer));
  }
}

TEST_CASE("a load of weights is not undone by their master") {
  const DType dtype = GENERATE(DType::bf16, DType::f16);
  One run(Sgd{.learning_rate = 0.125}, {4}, dtype);
  save_checkpoint(run.store, run.dir.path() / "weights", {{run.weight}});
  run.set(run.weight, {1});
  run.step({1});
  load_checkpoint(run.store, run.dir.path() / "weights", {{run.weight}});
  One resumed(Sgd{.learning_rate = 0.125}, {0}, dtype);
  resume(run, resumed, GENERATE(0, 1, 2));
  for (auto* each : {&run, &resumed}) {
    each->step({1});
    CHECK(each->get(each->weight) == Floats{3.875});
  }
}

TEST_CASE("a write to some weights keeps the precision of the others") {
  One run(Sgd{.learning_rate = 0x1p-12}, {1, 1}, DType::bf16);
  run.step({1, 1});
  run.set(run.store.rows(run.weight, 0, 1), {2});
  run.step({1, 1});
  CHECK(run.get(run.store.find("w.master")) == Floats{2 - 0x1p-12F, 1 - 0x1p-11F});
}

TEST_CASE("restore accepts masters that are loaded without their weights") {
  One run(Sgd{.learning_rate = 1}, {1}, DType::bf16);
  run.set(run.store.find("w.master"), {5});
  run.optimizer.restore(3);
  run.step({1});
  CHECK(run.get(run.weight) == Floats{4});
}

TEST_CASE("a gradient that changes after its norm is measured again") {
  One run(Sgd{.learning_rate = 1}, Floats(4, 1), DType::f32, {.max_gradient_norm = 1});
  run.add(run.gradient, Floats(4, 0.25));
  run.optimizer.gradient_ready(run.weight);
  CHECK(run.step(Floats(4, 100)).gradient_norm == 200.5);
  CHECK(near(run.get(run.weight), 0.5));

  run.add(run.gradient, Floats(4, 1));
  run.optimizer.gradient_ready(run.weight);
  run.set(run.gradient, Floats(4, infinity));
  CHECK(run.optimizer.step().skipped);
}

TEST_CASE("a parameter that waits for a step cannot be used") {
  One run(Sgd{.learning_rate = 1}, {1});
  const TensorId other = run.add_another("other", 1);
  const std::filesystem::path file = run.dir.path() / "model.safetensors";
  save_checkpoint(run.store, run.dir.path() / "run", {{other}, {run.weight}});
  run.add(run.gradient, {1});
  run.add(run.optimizer.gradient(other), {1});
  run.optimizer.begin_step();
  run.optimizer.update(other);

  const auto busy = [](auto action) { check_error(Errc::busy, action, "finish_step"); };
  busy([&] { run.add(run.gradient, {100}); });
  busy([&] { run.get(run.weight); });
  busy([&] { run.set(run.weight, {7}); });
  busy([&] { run.get(run.store.find("w.momentum_buffer")); });
  busy([&] { write_safetensors(run.store, file, {{other}, {run.weight}}); });
  busy([&] { save_checkpoint(run.store, run.dir.path() / "run", run.optimizer.tensors()); });
  busy([&] { load_checkpoint(run.store, run.dir.path() / "run", {{other}, {run.weight}}); });
  CHECK(!std::filesystem::exists(file));
  CHECK(run.get(other) == Floats{0});
  run.optimizer.finish_step();
  CHECK(run.get(run.weight) == Floats{0});
  CHECK(run.get(run.gradient) == Floats{0});
}

TEST_CASE("the load of an optimizer replaces a step that has begun") {
  One run(Sgd{.learning_rate = 1}, {1});
  save_checkpoint(run.store, run.dir.path(), run.optimizer);
  run.add(run.gradient, {5});
  run.optimizer.begin_step();
  load_checkpoint(run.store, run.dir.path(), run.optimizer);
  CHECK(!run.optimizer.in_step());
  run.step({1});
  CHECK(run.get(run.weight) == Floats{0});
}

TEST_CASE("an optimizer that ends in the middle of a step leaves no parameter behind") {
  Bench bench;
  const TensorId weight = bench.make("w", {1}, {1});
  {
    Optimizer first(bench.store, Sgd{.learning_rate = 1});
    bench.add(first.add(weight), {1});
    first.begin_step();
    const Optimizer moved = std::move(first);
  }
  CHECK(bench.get(weight) == Floats{0});
}

TEST_CASE("a step that meets a lease changes nothing, and applies its gradient once") {
  const char* const name = GENERATE("w.grad", "w", "w.master", "last.grad", "last");
  One run(Sgd{.learning_rate = 1}, {1}, DType::bf16, {.skip_non_finite = GENERATE(true, false)});
  const TensorId last = run.add_another("last", 1);
  run.add(run.gradient, {1});
  run.add(run.optimizer.gradient(last), {1});
  {
    const auto lease = run.store.read(run.store.find(name));
    check_error(Errc::busy, [&] { run.optimizer.step(); }, name);
    CHECK(!run.optimizer.in_step());
    CHECK(run.get(run.weight) == Floats{1});
  }
  run.optimizer.step();
  CHECK(run.optimizer.steps() == 1);
  CHECK(run.get(run.weight) == Floats{0});
  CHECK(run.get(last) == Floats{0});
}

TEST_CASE("a lease on the weights may outlast begin_step, but not update") {
  One run(Sgd{.learning_rate = 1}, {1});
  run.add(run.gradient, {1});
  auto lease = run.store.read(run.weight);
  run.optimizer.begin_step();
  check_error(Errc::busy, [&] { run.optimizer.update(run.weight); }, "'w'");
  lease.release();
  run.optimizer.update(run.weight);
  CHECK(run.get(run.weight) == Floats{0});
}

TEST_CASE("rows too large for the budget to hold with their state give the same bits") {
  const auto train = [](std::size_t budget) {
    Bench bench(budget);
    Optimizer optimizer(bench.store, AdamW{}, {.max_gradient_norm = 1});
    const TensorId weights = bench.make("w", {2, 100'000}, random_floats(200'000, 1));
    bench.add(optimizer.add(weights), random_floats(200'000, 2));
    const double norm = optimizer.step().gradient_norm;
    return std::pair(norm, bench.get(weights));
  };
  CHECK((train(1_MiB) == train(unlimited)));
}

TEST_CASE("a step that has no room is refused before any change") {
  const TempDir dir;
  const int lack = GENERATE(0, 1, 2);
  CAPTURE(lack);
  StoreOptions options{.budget = 1_MiB};
  if (lack != 0) options.swap_dirs = {dir.path()};
  if (lack == 1) options.disk_quota_bytes = 256_KiB;
  FaultPlan no_faults;
  Store store(options, FaultyIo(no_faults));
  Optimizer optimizer(store, AdamW{});
  const TensorId small = store.create("small", DType::f32, {1});
  const TensorId large = store.create("large", DType::f32, {100, 1024});
  for (const TensorId id : {small, large}) {
    for (const TensorId tile : store.tiles(optimizer.add(id), 32_KiB)) {
      const auto lease = store.overwrite(tile);
      std::ranges::fill(lease.view().as<float>(), 1.0F);
    }
  }
  if (lack == 1) {
    const auto lease = store.overwrite(store.create("other", DType::u8, {400_KiB}));
    std::ranges::fill(lease.bytes(), std::byte{1});
  }
  const Reservation held = store.reserve(lack == 2 ? 900_KiB : 0);
  if (lack == 0) {
    const auto lease = store.overwrite(store.create("other", DType::u8, {200_KiB}));
    std::ranges::fill(lease.bytes(), std::byte{1});
  }
  CHECK(error_of([&] { return optimizer.step(); }).has_value());
  REQUIRE(!optimizer.in_step());
  CHECK(optimizer.steps() == 0);
  const auto lease = store.read(small);
  CHECK(lease.view().as<float>()[0] == 0);
}

TEST_CASE("a parameter with no gradient is left alone") {
  One run(AdamW{.learning_rate = 0.1}, {1});
  run.step({1});
  for (int step = 1; step < 10; ++step) run.optimizer.step();
  CHECK(near(run.get(run.weight), 0.899));
  run.add(run.gradient, {1});
  run.optimizer.zero_gradients();
  run.optimizer.step();
  CHECK(near(run.get(run.weight), 0.899));

  One resumed(AdamW{.learning_rate = 0.1}, {0});
  resume(run, resumed, GENERATE(0, 1, 2));
  for (auto* each : {&run, &resumed}) {
    each->optimizer.step();
    CHECK(near(each->get(each->weight), 0.899));
    each->step({0});  // A gradient of zeros is a gradient, and this is its second.
    CHECK(near(each->get(each->weight), 0.831095));
  }
}

TEST_CASE("a layer that joins late has a count of its own") {
  One run(AdamW{.learning_rate = 0.01, .weight_decay = 0}, {1});
  const std::size_t idle = run.optimizer.add_group({.learning_rate = 0, .weight_decay = 0});
  const TensorId waiting = run.add_another("waiting", 1, idle);
  for (int step = 0; step < 2000; ++step) run.step({1});
  const TensorId late = run.add_another("late", 1);
  run.optimizer.group(idle).learning_rate = 0.01;
  for (int step = 0; step < 10; ++step) {
    for (const TensorId id : {late, waiting}) run.add(run.optimizer.gradient(id), {1});
    run.step({1});
  }
  CHECK(near(run.get(late), 0.9));
  CHECK(near(run.get(waiting), 0.9));
}

TEST_CASE("a count past what one float holds is saved exactly") {
  One run(AdamW{.learning_rate = 0.1}, {1}), resumed(AdamW{.learning_rate = 0.1}, {1});
  run.optimizer.restore((std::uint64_t{1} << 40) + 3);
  const TensorId late = run.add_another("late", 1), again = resumed.add_another("late", 0);
  resume(run, resumed, 2);
  resumed.add(resumed.optimizer.gradient(again), {1});
  resumed.optimizer.step();
  CHECK(run.get(late) == Floats{1});
  CHECK(near(resumed.get(again), 0.899));
}

TEST_CASE("groups keep the ratio of their rates under a schedule") {
  One run(Sgd{.learning_rate = 0.1}, {0});
  auto& optimizer = run.optimizer;
  const TensorId fast = run.add_another("fast", 0, optimizer.add_group({.learning_rate = 0.4}));
  for (const double rate : {0.0, 0.03, 0.0, 0.05}) optimizer.set_learning_rate(rate);
  run.add(optimizer.gradient(fast), {1});
  run.step({1});
  CHECK(run.get(run.weight) == Floats{-0.05F});
  CHECK(run.get(fast) == Floats{-0.2F});

  optimizer.group(1).learning_rate = 0.025;
  optimizer.set_learning_rate(1);
  CHECK(optimizer.group(1).learning_rate == 0.5);
}

TEST_CASE("rates that give no ratio are refused, and equal ones stay equal") {
  One run(Sgd{.learning_rate = 0}, {0});
  run.optimizer.add_group({.learning_rate = 0});
  run.optimizer.add_group({.learning_rate = 0.4});
  check_error(Errc::invalid_argument, [&] { run.optimizer.set_learning_rate(1); }, "group 2");
  CHECK(run.optimizer.group(0).learning_rate == 0);
  run.optimizer.group(2).learning_rate = 0;
  run.optimizer.set_learning_rate(0.5);
  for (const std::size_t group : {0U, 1U, 2U})
    CHECK(run.optimizer.group(group).learning_rate == 0.5);
}

TEST_CASE("momentum starts from the first gradient that it sees") {
  One run(Sgd{.learning_rate = 1}, {0}), resumed(Sgd{.learning_rate = 1}, {0});
  run.step({1});
  resume(run, resumed, GENERATE(0, 1, 2));
  for (auto* each : {&run, &resumed}) {
    each->optimizer.group() = {.learning_rate = 1, .momentum = 0.9, .dampening = 0.5};
    each->step({1});
    CHECK(each->get(each->weight) == Floats{-2});
    each->step({1});
    CHECK(near(each->get(each->weight), -3.4));
  }
}

TEST_CASE("a format that has no counts and no gradients resumes as it always did") {
  const auto check = [](auto rule, const std::vector<std::string>& names) {
    One run(rule, {1}, DType::bf16), resumed(rule, {0}, DType::bf16);
    for (const float value : {1.0F, -3.0F}) run.step({value});
    resumed.optimizer.step();
    resumed.add(resumed.gradient, {100});
    for (const std::string& name : names) {
      resumed.set(resumed.store.find(name), run.get(run.store.find(name)));
    }
    resumed.optimizer.restore(2);
    for (auto* each : {&run, &resumed}) each->step({2});
    CHECK((resumed.snapshot(resumed.optimizer) == run.snapshot(run.optimizer)));
  };
  check(AdamW{}, {"w", "w.master", "w.exp_avg", "w.exp_avg_sq"});
  check(Sgd{.momentum = 0.9, .dampening = 0.5}, {"w", "w.master", "w.momentum_buffer"});
}

TEST_CASE("an infinite weight stays so") {
  const auto check = [](auto rule) {
    One run(rule, {-infinity, infinity}, DType::bf16);
    for (int step = 0; step < 2; ++step) run.step({0, 1});
    CHECK(run.get(run.weight) == Floats{-infinity, infinity});
  };
  check(Sgd{});
  check(Sgd{.momentum = 0.9, .nesterov = true});
  check(AdamW{});
}

TEST_CASE("a hundred skipped steps in a row are an error") {
  One run(Sgd{.learning_rate = 1}, {1});
  const Floats nan{std::nanf("")};
  for (int round = 0; round < 2; ++round) {
    run.step({1});
    for (int step = 0; step < 99; ++step) REQUIRE(run.step(nan).skipped);
  }
  check_error(Errc::invalid_argument, [&] { run.step(nan); }, "100 steps", "'w'");
  CHECK(!run.step({1}).skipped);
  CHECK(run.get(run.weight) == Floats{-2});
}

TEST_CASE("a replica's gradient that is not finite skips the step") {
  One run(Sgd{}, {1});
  run.add(run.optimizer.add(run.make("replica", {1}, {1}), {.replica = true}), {infinity});
  CHECK(run.step({1}).skipped);
}

TEST_CASE("the threads' floating-point modes change no bit, and are left as they were") {
  const auto train = [](std::size_t threads, bool odd_mode) {
    Floats tiny = random_floats(100'000, 1);
    for (std::size_t i = 0; i < tiny.size(); ++i) tiny[i] = std::ldexp(tiny[i], -int(i % 140));
    One run(AdamW{}, tiny, DType::f32, {.max_gradient_norm = 3, .threads = threads});
    run.set(run.gradient, tiny);
    std::fenv_t usual;
    std::fegetenv(&usual);
    if (odd_mode) std::fesetround(FE_UPWARD);
#if defined(__x86_64__)
    if (odd_mode) __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);  // Flush to zero.
#endif
    const double norm = run.optimizer.step().gradient_norm;
    const volatile float one = 1, sum = one + 0x1p-30F;
    std::fesetenv(&usual);
    CHECK((sum > 1) == odd_mode);
    return std::pair(norm, run.snapshot(run.optimizer));
  };
  const auto expected = train(1, false);
  CHECK((train(1, true) == expected));
  CHECK((train(4, true) == expected));
}

TEST_CASE("moments decay without becoming subnormal, which is slow") {
  const auto check = [](auto rule, const char* name) {
    One run(rule, {1});
    run.step({1});
    int subnormal = 0;
    for (int step = 0; step < 200; ++step) {
      run.step({0});
      subnormal += std::fpclassify(run.get(run.store.find(name))[0]) == FP_SUBNORMAL ? 1 : 0;
    }
    CHECK(subnormal == 0);
    CHECK(run.get(run.store.find(name))[0] < 1e-37F);
  };
  check(AdamW{.beta1 = 0.6}, "w.exp_avg");
  check(AdamW{.beta1 = 0.1, .beta2 = 0.6}, "w.exp_avg_sq");
  check(Sgd{.momentum = 0.6}, "w.momentum_buffer");
}

TEST_CASE("gradients that wait for a step are saved") {
  One run(Sgd{.learning_rate = 0.5}, {0}), resumed(Sgd{.learning_rate = 0.5}, {9});
  run.add(run.gradient, {1});
  resumed.add(resumed.gradient, {100});
  resume(run, resumed, GENERATE(0, 1, 2));
  resumed.optimizer.restore(0);  // A second time changes nothing.
  resumed.step({1});
  CHECK(resumed.get(resumed.weight) == Floats{-1});
}

TEST_CASE("a checkpoint tells a gradient of zeros from none") {
  const Sgd rule{.learning_rate = 0.5, .weight_decay = 1};
  One run(rule, {1}), resumed(rule, {9});
  run.add(run.gradient, {0});
  resume(run, resumed, GENERATE(0, 1));
  resumed.optimizer.step();
  CHECK(resumed.get(resumed.weight) == Floats{0.5});
}

TEST_CASE("a second optimizer starts afresh, once the first is gone") {
  Bench bench;
  const TensorId weight = bench.make("w", {1}, {2}, DType::bf16);
  Optimizer second(bench.store, AdamW{.learning_rate = 0.5, .weight_decay = 0});
  {
    Optimizer first(bench.store, Sgd{.learning_rate = 1, .momentum = 0.9});
    bench.add(first.add(weight), {1});
    check_error(Errc::invalid_argument, [&] { second.add(weight); }, "another optimizer");
    first.step();
    bench.add(first.gradient(weight), {-100});
  }
  bench.add(second.add(weight), {1});
  second.step();
  CHECK(bench.get(weight) == Floats{0.5});
  CHECK(!bench.store.contains("w.momentum_buffer"));
}

TEST_CASE("a tensor that could outgrow its state is no parameter") {
  Bench bench;
  Optimizer optimizer(bench.store, AdamW{});
  const TensorId table = bench.store.create_growing("table", DType::f32, {4, 4});
  check_error(Errc::invalid_argument, [&] { optimizer.add(table); }, "'table'", "grow");
  CHECK(optimizer.tensors().empty());
}

TEST_CASE("a forked child can end an optimizer whose threads it lacks") {
  Bench bench;
  std::optional<Optimizer<Store, Sgd>> optimizer(
      std::in_place, bench.store, Sgd{.learning_rate = 1}, OptimizerOptions{.threads = 4});
  const TensorId weight = bench.make("w", {1}, {3});
  bench.add(optimizer->add(weight), {1});
  isolated("", [&] {
    expect_error(Errc::invalid_argument, [&] { optimizer->finish_step(); });
    optimizer.reset();
  });
  optimizer->step();
  CHECK(bench.get(weight) == Floats{2});
}

TEST_CASE("a store may go before an optimizer that is between steps") {
  std::optional<Bench> bench(std::in_place);
  Optimizer optimizer(bench->store, AdamW{});
  bench->add(optimizer.add(bench->make("w", {1}, {1})), {1});
  optimizer.step();
  bench.reset();
  CHECK(optimizer.steps() == 1);
}

TEST_CASE("state that is never used takes no room in a checkpoint") {
  One run(Sgd{}, Floats(1_MiB / 4, 1));
  run.step(Floats(1_MiB / 4, 1));
  std::uintmax_t bytes = 0;
  for (const auto& file : std::filesystem::directory_iterator(
           save_checkpoint(run.store, run.dir.path(), run.optimizer))) {
    bytes += file.file_size();
  }
  CHECK(bytes < 1_MiB + 4_KiB);

  run.set(run.store.find("w.momentum_buffer"), Floats(1_MiB / 4, 5));
  load_checkpoint(run.store, run.dir.path(), run.optimizer);
  CHECK((run.get(run.store.find("w.momentum_buffer")) == Floats(1_MiB / 4)));
  load_checkpoint(run.store, run.dir.path(), {{run.weight}, {run.store.find("w.momentum_buffer")}});
}

TEST_CASE("a step that meets an abandoned overwrite changes nothing") {
  TensorStore<> store({.budget = 1_MiB});
  Optimizer optimizer(store, Sgd{.learning_rate = 1});
  const std::vector<float> ones(4, 1);
  const ConstTensorView term(std::as_bytes(std::span(ones)).data(), DType::f32, {4});
  const TensorId a = store.create("a", DType::f32, {4});
  const TensorId b = store.create("b", DType::f32, {4});
  for (const TensorId id : {a, b}) store.accumulate(optimizer.add(id), term, ReduceOp::sum);
  const auto abandon = [&] {
    const auto lease = store.overwrite(b);
    throw std::logic_error("abandoned");
  };
  CHECK_THROWS(abandon());
  check_error(Errc::invalid_argument, [&] { optimizer.step(); }, "'b'", "discard");
  CHECK((store.is_zero(a) && !optimizer.in_step()));
  store.discard(b);
  optimizer.step();
  const auto lease = store.read(b);
  CHECK(lease.view().as<float>()[3] == -1);
}

TEST_CASE("an optimizer's tiles follow a budget that shrinks") {
  const TempDir dir;
  TensorStore<> store({.budget = 8_MiB, .swap_dirs = {dir.path()}});
  Optimizer optimizer(store, AdamW{.learning_rate = 1, .weight_decay = 0});
  const TensorId id = store.create("w", DType::f32, {256, 1024});
  const std::vector<float> ones(256 * 1024, 1);
  store.accumulate(optimizer.add(id),
                   {std::as_bytes(std::span(ones)).data(), DType::f32, {256, 1024}}, ReduceOp::sum);
  store.set_budget(1_MiB);
  CHECK(optimizer.step().gradient_norm == 512);
  const auto lease = store.read(store.rows(id, 255, 256));
  CHECK(lease.view().as<float>()[1023] < -0.99F);
}

}  // namespace
