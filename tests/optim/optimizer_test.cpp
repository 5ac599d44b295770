#include <spillway/optim/optimizer.hpp>

#include "optim/bench.hpp"
#include "optim/digest.hpp"
#include "optim/reference.hpp"

using namespace spillway;
using namespace spillway::test;
using namespace spillway::test::optim;

namespace {

/// Two groups, a falling rate, a gradient scale, and clipping that acts in some steps only.
template <class Rule>
void check_against_reference(Rule first, Rule second) {
  constexpr std::int64_t count = 77;
  constexpr double limit = 4;
  Bench bench;
  Optimizer optimizer(bench.store, first, {.max_gradient_norm = limit});
  optimizer.add_group(second);
  std::array<TensorId, 2> ids;
  Reference<Rule> expected{{first, second}, limit};
  for (std::size_t group = 0; group < 2; ++group) {
    const Floats start = random_floats(count, group);
    ids[group] = bench.make(detail::concat('w', group), {count}, start);
    optimizer.add(ids[group], {.group = group});
    expected.add({start.begin(), start.end()}, group);
  }
  for (std::uint64_t step = 1; step <= 6; ++step) {
    const double scale = step % 2 == 0 ? 0.25 : 1;
    optimizer.group(1).learning_rate = second.learning_rate / static_cast<double>(step);
    expected.groups[1] = optimizer.group(1);
    const std::array gradients{random_floats(count, 10 * step),
                               random_floats(count, 10 * step + 1)};
    for (std::size_t group = 0; group < 2; ++group) {
      bench.add(optimizer.gradient(ids[group]), gradients[group]);
      expected.parameters[group].gradient.emplace(gradients[group].begin(), gradients[group].end());
    }
    const double norm = expected.step(scale);
    CHECK((norm > limit) == (step % 2 == 1));
    CHECK(std::abs(optimizer.step({.gradient_scale = scale}).gradient_norm - norm) < 1e-12);
    for (std::size_t group = 0; group < 2; ++group) {
      CHECK(largest_error(bench.get(ids[group]), expected.parameters[group].weights) < 2e-6);
    }
  }
  CHECK(optimizer.steps() == 6);
}

TEST_CASE("each rule follows its published algorithm") {
  check_against_reference(AdamW{}, AdamW{0.05, 0.8, 0.95, 1e-3, 0.3});
  check_against_reference(Sgd{.learning_rate = 0.1, .dampening = 0.5},
                          Sgd{0.1, 0.9, 0.2, 0.05, false});
  check_against_reference(Sgd{0.1, 0.9, 0, 0.05, true}, Sgd{.learning_rate = 0.2, .momentum = 0.5});
}

struct Setup {
  std::size_t budget = unlimited;
  OptimizerOptions options{};
  bool in_parts = false;
  bool planned = false;
};

struct Outcome {
  std::vector<Floats> tensors;
  std::vector<double> norms;

  friend bool operator==(const Outcome&, const Outcome&) = default;
};

/// Twenty steps of two accumulated gradients each.
template <class Rule>
Outcome train(Rule rule, Setup setup) {
  const std::vector<std::pair<Shape, DType>> layout{
      {{300, 331}, DType::f32}, {{40'003}, DType::bf16}, {{3, 2500}, DType::f16}, {{}, DType::f32},
      {{0, 5}, DType::f32},     {{5, 0}, DType::f32},    {{90, 3, 7}, DType::f32}};
  Bench bench(setup.budget);
  setup.options.max_gradient_norm = 100;
  Optimizer optimizer(bench.store, rule, setup.options);
  std::vector<TensorId> ids;
  std::vector<Floats> starts, terms;
  for (const auto& [shape, dtype] : layout) {
    terms.push_back(random_floats(shape.elements(), ids.size()));
    ids.push_back(bench.make(detail::concat('w', ids.size()), shape, terms.back(), dtype));
    starts.push_back(bench.get(ids.back()));
    optimizer.add(ids.back(), {.gradient_dtype = dtype == DType::f16 ? dtype : DType::f32});
  }

  Outcome outcome;
  for (int step = 0; step < 20; ++step) {
    std::optional<Step> planned;
    if (setup.planned) planned.emplace(bench.store.step());
    for (std::size_t i = ids.size(); i-- > 0;) {
      optimizer.update(ids[i]);
      for (int part = 0; part < 2 && !terms[i].empty(); ++part) {
        std::rotate(terms[i].begin(), terms[i].end() - 1, terms[i].end());
        bench.add(optimizer.gradient(ids[i]), terms[i]);
      }
      if (setup.in_parts) optimizer.gradient_ready(ids[i]);
    }
    outcome.norms.push_back(
        (setup.in_parts ? optimizer.begin_step() : optimizer.step()).gradient_norm);
  }
  optimizer.finish_step();
  for (const TiledTensor& tensor : optimizer.tensors()) {
    outcome.tensors.push_back(bench.get(tensor.id));
  }
  for (std::size_t i = 0; i < ids.size(); ++i) {
    CHECK((starts[i].empty() || bench.get(ids[i]) != starts[i]));
  }
  CHECK(bench.store.stats().peak_bytes <= setup.budget);
  CHECK((bench.store.stats().bytes_written == 0) == (setup.budget == unlimited));
  return outcome;
}

TEST_CASE("the bits do not depend on the budget, tiles, threads or order") {
  const auto check = [](auto rule) {
    const Outcome expected = train(rule, {});
    CHECK(expected.norms[0] > 100);
    for (const Setup& setup :
         {Setup{.options = {.threads = 3}}, Setup{.options = {.tile_bytes = 1}, .in_parts = true},
          Setup{.budget = 384_KiB},  // Less than the largest parameter alone.
          Setup{.budget = 384_KiB, .options = {.tile_bytes = 1_GiB}},
          Setup{.budget = 1_MiB,
                .options = {.threads = 2, .tile_bytes = 150_KiB},
                .planned = true}}) {
      CHECK((train(rule, setup) == expected));
    }
  };
  check(AdamW{.learning_rate = 0.01});
  check(Sgd{.learning_rate = 0.1, .momentum = 0.9});
}

TEST_CASE("the usual flags give the digest that -ffast-math must") {
  CHECK(digest_of_training<TensorStore<>>(1) == expected_digest);
}

TEST_CASE("a 16-bit parameter is its f32 master, rounded") {
  const DType dtype = GENERATE(DType::bf16, DType::f16);
  Bench bench;
  Optimizer optimizer(bench.store, Sgd{.learning_rate = 0x1p-14});
  const TensorId narrow = bench.make("narrow", {3}, {1, 1, -2}, dtype);
  const TensorId gradient = optimizer.add(narrow);
  for (int step = 1; step <= 128; ++step) {
    bench.add(gradient, {1, 0, -2});
    optimizer.step();
    if (step == 1) CHECK(bench.get(narrow) == Floats{1, 1, -2});  // Too small a change to show.
  }
  const Floats expected{1 - 0x1p-7F, 1, -2 + 0x1p-6F};
  CHECK(bench.get(bench.store.find("narrow.master")) == expected);
  CHECK(bench.get(narrow) == expected);
}

TEST_CASE("a step with a gradient that is not finite is skipped and reported") {
  const float bad = GENERATE(as<float>{}, infinity, -infinity, std::nanf(""));
  const DType dtype = GENERATE(DType::f32, DType::bf16, DType::f16);
  Bench bench;
  Optimizer optimizer(bench.store, AdamW{.learning_rate = 0.5, .epsilon = 0, .weight_decay = 0});
  const TensorId good = bench.make("good", {1}, {1});
  const TensorId other = bench.make("other", {700}, Floats(700, 1));
  optimizer.add(good);
  Floats poisoned(700, 1);
  poisoned.back() = bad;
  bench.add(optimizer.add(other, {.gradient_dtype = dtype}), poisoned);
  bench.add(optimizer.gradient(good), {100});

  const UpdateReport report = optimizer.step();
  CHECK(report.skipped);
  CHECK(report.non_finite_parameter == "other");
  CHECK(optimizer.steps() == 0);
  CHECK(bench.get(good) == Floats{1});

  bench.add(optimizer.gradient(good), {-3});
  const UpdateReport next = optimizer.step();
  CHECK(!next.skipped);
  CHECK(next.gradient_norm == 3);
  CHECK(std::abs(bench.get(good)[0] - 1.5F) < 1e-6F);
}

TEST_CASE("the norm holds the largest and the smallest floats") {
  for (const float value : {std::numeric_limits<float>::max(), 0x1p-149F, 0.0F}) {
    Bench bench;
    Optimizer optimizer(bench.store, Sgd{});
    bench.add(optimizer.add(bench.store.create("w", DType::f32, {4096})), Floats(4096, value));
    const UpdateReport report = optimizer.step();
    CHECK(!report.skipped);
    CHECK(report.gradient_norm == 64.0 * value);
  }
}

TEST_CASE("the norm and the verdict are those of all ranks") {
  Bench bench;
  double elsewhere = 16;
  Optimizer optimizer(bench.store, Sgd{.learning_rate = 1}, {.max_gradient_norm = 2.5},
                      [&](double own) { return own + elsewhere; });
  const TensorId weights = bench.make("w", {2}, {0, 0});
  bench.add(optimizer.add(weights), {3, 0});
  CHECK(optimizer.step().gradient_norm == 5);
  CHECK(std::abs(bench.get(weights)[0] + 1.5F) < 1e-6F);
  elsewhere = infinity;
  CHECK(optimizer.step().skipped);
}

TEST_CASE("gradients are dead after a step, and are never written") {
  Bench bench(8_MiB);
  Optimizer optimizer(bench.store, Sgd{});
  const TensorId gradient = optimizer.add(bench.store.create("w", DType::f32, {256, 256}));
  bench.add(gradient, random_floats(256 * 256, 1));
  optimizer.step();
  bench.store.flush();
  CHECK(bench.store.stats().bytes_written == 256_KiB);
  CHECK(bench.get(gradient) == Floats(256 * 256));
}

TEST_CASE("a step that a full disk ends can be finished, with the same bits") {
  const auto run = [](bool fails) {
    Bench bench(512_KiB);
    Optimizer optimizer(bench.store, AdamW{});
    const TensorId weights = bench.make("w", {400, 256}, random_floats(400 * 256, 1));
    bench.add(optimizer.add(weights), random_floats(400 * 256, 2));
    optimizer.begin_step();
    if (fails) {
      bench.store.flush();
      bench.faults.fail_all(Direction::write, Fault::enospc);
      check_error(Errc::no_space, [&] { optimizer.finish_step(); }, "write-back");
      CHECK(optimizer.in_step());
      check_error(Errc::invalid_argument, [&] { optimizer.step(); }, "finish_step");
      bench.faults.clear();
    }
    optimizer.finish_step();
    CHECK(!optimizer.in_step());
    return bench.get(weights);
  };
  CHECK((run(true) == run(false)));
}

TEST_CASE("misuse of an optimizer is refused by name") {
  Bench bench;
  Store& store = bench.store;
  const auto refused = [](auto action, const char* words) {
    check_error(Errc::invalid_argument, action, words);
  };
  refused([&] { Optimizer(store, AdamW{.beta2 = 1}); }, "beta2 is 1");
  refused([&] { Optimizer(store, Sgd{.nesterov = true}); }, "nesterov");
  refused([&] { Optimizer(store, Sgd{}, {.max_gradient_norm = 0}); }, "max_gradient_norm");
  refused([&] { Optimizer(store, Sgd{}, {.threads = 0}); }, "threads");

  Optimizer optimizer(store, AdamW{});
  const TensorId weights = store.create("w", DType::f32, {4});
  refused([&] { optimizer.add(store.create("ids", DType::i32, {4})); }, "not i32");
  refused([&] { optimizer.add(store.rows(weights, 0, 2)); }, "range");
  refused([&] { optimizer.add(weights, {.group = 1}); }, "no group 1");
  check_error(Errc::unknown_tensor, [&] { optimizer.update(weights); }, "'w'");
  const TensorId clash = store.create("w.exp_avg", DType::f32, {4});
  refused([&] { optimizer.add(weights); }, "w.exp_avg");
  store.erase(clash);
  optimizer.add(weights);
  refused([&] { optimizer.add(weights); }, "tied");

  optimizer.set_learning_rate(std::nan(""));
  refused([&] { optimizer.step(); }, "learning_rate");
  optimizer.set_learning_rate(0.1);
  bench.add(optimizer.gradient(weights), {1, 2, 3, 4});
  optimizer.begin_step();
  refused([&] { optimizer.gradient_ready(weights); }, "call update");
  refused([&] { optimizer.zero_gradients(); }, "finish_step");
}

}  // namespace
