// Random sequences of all that can happen to an optimizer, against the reference. At the end of
// each, a plain run of only what counted must give the same bits.
#include <fstream>
#include <functional>

#include <nlohmann/json.hpp>

#include <spillway/checkpoint/checkpoint.hpp>

#include "optim/bench.hpp"
#include "optim/reference.hpp"

using namespace spillway;
using namespace spillway::test;
using namespace spillway::test::optim;

namespace {

/// Under torch.optim's names.
nlohmann::json settings_of(const AdamW& rule) {
  return {{"lr", rule.learning_rate},
          {"betas", {rule.beta1, rule.beta2}},
          {"eps", rule.epsilon},
          {"weight_decay", rule.weight_decay}};
}
nlohmann::json settings_of(const Sgd& rule) {
  return {{"lr", rule.learning_rate},
          {"momentum", rule.momentum},
          {"dampening", rule.dampening},
          {"weight_decay", rule.weight_decay},
          {"nesterov", rule.nesterov}};
}

struct Spec {
  std::string name;
  Shape shape;
  DType dtype;
  ParameterOptions options;
};

template <class Rule>
struct Run : Bench {
  Run(std::size_t budget, const OptimizerOptions& options, const std::vector<Rule>& groups)
      : Bench(budget), optimizer(store, groups[0], options) {
    for (const Rule& rule : std::span(groups).subspan(1)) optimizer.add_group(rule);
  }

  void join(const Spec& spec) {
    optimizer.add(weights.emplace_back(store.create(spec.name, spec.dtype, spec.shape)),
                  spec.options);
  }
  TensorId gradient(std::size_t index) { return optimizer.gradient(weights[index]); }

  Optimizer<Store, Rule> optimizer;
  std::vector<TensorId> weights;
};

template <class Rule>
class Model {
 public:
  /// `log` gets the reference's steps, as against_torch.py reads them.
  Model(unsigned seed, std::ostream* log)
      : random_(seed), log_(log), now_{{{random_rule(rate_)}, pick({20.0, 1e30})}} {
    note({{"event", std::same_as<Rule, AdamW> ? "AdamW" : "SGD"}});
    start_run();
    add_parameter();
    add_parameter();
  }

  void act() {
    const std::size_t index = below(now_.specs.size());
    switch (below(20)) {
      case 0:
        return now_.specs.size() < 5 ? add_parameter() : void();
      case 1:
        return change_settings();
      case 2:
        return schedule();
      case 3:
        return write_weights(index);
      case 4:
        return save();
      case 5:
        return load();
      case 6:
        return drop_gradients(index);
      case 7:
        return reach(index), run_->optimizer.gradient_ready(run_->weights[index]);
      case 8:
        return check(index);
      case 9:
      case 10:
      case 11:
      case 12:
        return step();
      default:
        return write_gradient(index);
    }
  }

  void finish() {
    for (std::size_t index = 0; index < now_.specs.size(); ++index) check(index);
    finish_step();
    Run<Rule> plain(unlimited, {.max_gradient_norm = reference().max_norm}, reference().groups);
    for (const auto& action : now_.history) action(plain);
    REQUIRE((plain.snapshot(plain.optimizer) == run_->snapshot(run_->optimizer)));
  }

 private:
  /// All that a load takes back.
  struct State {
    Reference<Rule> reference;
    std::vector<Spec> specs{};
    std::vector<std::function<void(Run<Rule>&)>> history{};
  };
  struct Saved {
    State state;
    std::optional<Bench::Snapshot> own_format;
  };
  struct Rows {
    std::int64_t begin = 0, end = 0;
    std::size_t first = 0, count = 0;  ///< In elements.

    TensorId of(Run<Rule>& run, TensorId id) const {
      return run.store.info(id).shape.rank() == 0 ? id : run.store.rows(id, begin, end);
    }
  };

  std::size_t below(std::size_t limit) { return random_() % limit; }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return std::data(choices)[below(choices.size())];
  }
  Reference<Rule>& reference() { return now_.reference; }
  void note(const nlohmann::json& event) {
    if (log_ != nullptr) *log_ << event << '\n';
  }
  void perform(std::function<void(Run<Rule>&)> action) {
    action(*run_);
    now_.history.push_back(std::move(action));
  }

  /// Multiples of 1/8 that are never 0, whose sums are exact in 16 bits too.
  Floats random_values(std::size_t count) {
    Floats values(count);
    for (float& value : values) value = (static_cast<float>(below(8)) - 3.5F) / 4;
    return values;
  }

  Rows random_rows(std::size_t index) {
    const Shape& shape = now_.specs[index].shape;
    const auto rows = static_cast<std::size_t>(shape.rank() == 0 ? 1 : shape[0]);
    const auto width = static_cast<std::size_t>(shape.elements()) / rows;
    const std::size_t begin = below(2) * below(rows), end = rows - below(2) * below(rows - begin);
    return {static_cast<std::int64_t>(begin), static_cast<std::int64_t>(end), begin * width,
            (end - begin) * width};
  }

  Rule random_rule(double rate) {
    const double decay = pick({0.0, 0.1});
    if constexpr (std::same_as<Rule, AdamW>) {
      return {rate, pick({0.0, 0.5, 0.9}), pick({0.9, 0.999}), pick({1e-8, 1e-3}), decay};
    } else {
      const double momentum = pick({0.0, 0.5, 0.9}), dampening = pick({0.0, 0.5});
      return {rate, momentum, dampening, decay, momentum != 0 && dampening == 0 && below(2) == 0};
    }
  }

  void start_run() {
    std::vector<Rule> groups = reference().groups;
    for (std::size_t i = 0; i < groups.size(); ++i) groups[i].learning_rate = ratios_[i];
    run_.emplace(pick({64_KiB, 96_KiB, unlimited}),
                 OptimizerOptions{.max_gradient_norm = reference().max_norm,
                                  .threads = 1 + below(2),
                                  .tile_bytes = pick({0_KiB, 3_KiB, 1_MiB})},
                 groups);
    run_->optimizer.set_learning_rate(rate_);
    for (const Spec& spec : now_.specs) run_->join(spec);
  }

  // Settings and parameters ----------------------------------------------------------------------

  void add_parameter() {
    const auto dtype = [&] { return pick({DType::f32, DType::f32, DType::bf16, DType::f16}); };
    const Spec spec{detail::concat('p', now_.specs.size()),
                    pick({Shape{}, Shape{7}, Shape{30, 101}, Shape{9, 3, 90}}),
                    dtype(),
                    {.group = below(ratios_.size()), .gradient_dtype = dtype()}};
    const Floats values = random_values(static_cast<std::size_t>(spec.shape.elements()));
    now_.specs.push_back(spec);
    waiting_.resize(now_.specs.size());
    reference().add({values.begin(), values.end()}, spec.options.group);
    perform([=](Run<Rule>& run) {
      run.join(spec);
      run.set(run.weights.back(), values);
    });
  }

  /// Of an old group or a new one. Ratios are powers of two, so that rates are exact.
  void change_settings() {
    if (rate_ == 0) return;
    const std::size_t group = below(std::min<std::size_t>(3, ratios_.size() + 1));
    const double ratio = group == 0 ? 1 : pick({0.0, 0.25, 1.0, 2.0});
    const Rule rule = random_rule(rate_ * ratio);
    if (group == ratios_.size()) {
      REQUIRE(run_->optimizer.add_group(rule) == group);
      reference().groups.emplace_back();
      ratios_.emplace_back();
    }
    run_->optimizer.group(group) = reference().groups[group] = rule;
    ratios_[group] = ratio;
  }

  void schedule() {
    rate_ = pick({0.0, 0.01, 0.03, 0.1});
    run_->optimizer.set_learning_rate(rate_);
    for (std::size_t i = 0; i < ratios_.size(); ++i) {
      reference().groups[i].learning_rate = rate_ * ratios_[i];
    }
  }

  // Writes behind the optimizer ------------------------------------------------------------------

  /// Updates a parameter that waits, once it has been seen to refuse use.
  void reach(std::size_t index) {
    if (!waiting_[index]) return;
    check_error(Errc::busy,
                [&] { run_->get(pick({run_->weights[index], run_->gradient(index)})); });
    run_->optimizer.update(run_->weights[index]);
    waiting_[index] = false;
  }

  void finish_step() {
    run_->optimizer.finish_step();
    waiting_.assign(now_.specs.size(), false);
  }

  void write_gradient(std::size_t index) {
    reach(index);
    const Rows rows = random_rows(index);
    Floats values = random_values(rows.count);
    if (below(25) == 0) values.back() = pick({infinity, -infinity});
    const bool adds = below(4) != 0;
    auto& parameter = reference().parameters[index];
    if (!parameter.gradient) parameter.gradient.emplace(parameter.weights.size());
    for (std::size_t i = 0; i < rows.count; ++i) {
      double& total = (*parameter.gradient)[rows.first + i];
      total = values[i] + (adds ? total : 0);
    }
    perform([=](Run<Rule>& run) {
      const TensorId id = rows.of(run, run.gradient(index));
      adds ? run.add(id, values) : run.set(id, values);
    });
  }

  void drop_gradients(std::size_t index) {
    if (below(2) == 0) {
      reach(index);
      reference().parameters[index].gradient.reset();
      return perform([=](Run<Rule>& run) { run.store.discard(run.gradient(index)); });
    }
    finish_step();
    for (auto& parameter : reference().parameters) parameter.gradient.reset();
    perform([](Run<Rule>& run) { run.optimizer.zero_gradients(); });
  }

  /// A 16-bit weight that is given the rounding of its master keeps that master.
  void write_weights(std::size_t index) {
    reach(index);
    const Rows rows = random_rows(index);
    const Floats values = random_values(rows.count);
    const bool halves = now_.specs[index].dtype != DType::f32;
    const std::string master = now_.specs[index].name + ".master";
    const Floats masters = halves ? run_->get(rows.of(*run_, run_->store.find(master))) : values;
    const std::vector<std::byte> rounded = encoded(masters, now_.specs[index].dtype);
    const std::vector<std::byte> given = encoded(values, now_.specs[index].dtype);
    for (std::size_t i = 0; i < rows.count; ++i) {
      const bool same = halves && std::memcmp(&rounded[2 * i], &given[2 * i], 2) == 0;
      reference().parameters[index].weights[rows.first + i] = same ? masters[i] : values[i];
    }
    perform([=](Run<Rule>& run) { run.set(rows.of(run, run.weights[index]), values); });
  }

  void check(std::size_t index) {
    reach(index);
    const Spec& spec = now_.specs[index];
    INFO(spec.name);
    REQUIRE(largest_error(run_->get(run_->weights[index]), reference().parameters[index].weights) <
            (spec.dtype == DType::f32 ? 2e-5 : 0x1p-8 + 2e-5));
  }

  // Steps ----------------------------------------------------------------------------------------

  void step() {
    finish_step();
    const UpdateOptions options{pick({1.0, 0.125})};
    const std::vector<typename Reference<Rule>::Parameter> before = reference().parameters;
    const double norm = reference().step(options.gradient_scale);
    if (log_ != nullptr && std::isfinite(norm)) note_step(before, options.gradient_scale, norm);
    now_.history.push_back([options, groups = reference().groups](Run<Rule>& run) {
      for (std::size_t i = 0; i < groups.size(); ++i) run.optimizer.group(i) = groups[i];
      run.optimizer.step(options);
    });

    const bool in_parts = below(2) == 0;
    if (const std::optional<UpdateReport> report = step_through_failures(options, in_parts)) {
      REQUIRE(report->skipped == !std::isfinite(norm));
      REQUIRE((report->skipped || std::abs(report->gradient_norm - norm) <= 1e-12 * norm));
    }
    REQUIRE(run_->optimizer.steps() == reference().steps);
    for (std::size_t i = 0; i < before.size(); ++i) {
      const bool updated = before[i].gradient && std::isfinite(norm);
      waiting_[i] = in_parts && updated;
      if (in_parts || !updated || now_.specs[i].dtype == DType::f32) continue;
      REQUIRE(largest_error(run_->get(run_->store.find(now_.specs[i].name + ".master")),
                            reference().parameters[i].weights) < 2e-5);
    }
  }

  /// Gives no report if a failure ended the step after it had begun.
  std::optional<UpdateReport> step_through_failures(const UpdateOptions& options, bool in_parts) {
    auto& optimizer = run_->optimizer;
    std::optional<UpdateReport> report;
    const auto attempt = [&] {
      report = in_parts ? optimizer.begin_step(options) : optimizer.step(options);
    };
    if (below(5) == 0) {
      const TensorId gradient = run_->gradient(below(now_.specs.size()));
      const auto lease = run_->store.read(run_->store.tiles(gradient, 1)[0]);
      check_error(Errc::busy, attempt, "leased");
    }
    if (below(2) == 0) run_->faults.fail_at(below(20), pick({Fault::eio, Fault::enospc}), true);
    const std::optional<Error> error = error_of(attempt);
    run_->faults.clear();
    if (!error) return report;
    REQUIRE((error->code() == Errc::io || error->code() == Errc::no_space));
    optimizer.in_step() ? optimizer.finish_step() : attempt();
    return report;
  }

  void note_step(const std::vector<typename Reference<Rule>::Parameter>& before, double scale,
                 double norm) {
    nlohmann::json parameters;
    for (std::size_t i = 0; i < before.size(); ++i) {
      parameters.push_back({{"settings", settings_of(reference().groups[before[i].group])},
                            {"before", before[i].weights},
                            {"gradient", before[i].gradient.value_or(Doubles())},
                            {"after", reference().parameters[i].weights}});
    }
    note({{"event", "step"},
          {"scale", scale},
          {"max_norm", reference().max_norm},
          {"norm", norm},
          {"parameters", parameters}});
  }

  // Checkpoints ----------------------------------------------------------------------------------

  void save() {
    finish_step();
    saved_ = {now_, {}};
    // Bytes alone cannot tell a gradient whose terms have cancelled from none.
    const auto cancelled = [](const auto& parameter) {
      return parameter.gradient == Doubles(parameter.weights.size());
    };
    if (below(2) == 0 && std::ranges::none_of(reference().parameters, cancelled)) {
      saved_->own_format = run_->snapshot(run_->optimizer);
    } else {
      save_checkpoint(run_->store, dir_.path(), run_->optimizer, {}, {.keep = 1});
    }
    note({{"event", "save"}});
  }

  /// Into the same optimizer, even in the middle of a step, or into a new one. Settings stay.
  void load() {
    if (!saved_) return;
    const bool anew = saved_->state.specs.size() != now_.specs.size() || below(2) == 0;
    const std::vector<Rule> groups = reference().groups;
    now_ = saved_->state;
    reference().groups = groups;
    if (anew) start_run();
    if (saved_->own_format) {
      finish_step();
      run_->restore(run_->optimizer, *saved_->own_format);
    } else {
      load_checkpoint(run_->store, dir_.path(), run_->optimizer);
    }
    waiting_.assign(now_.specs.size(), false);
    note({{"event", "load"}});
  }

  std::mt19937_64 random_;
  std::ostream* log_;
  TempDir dir_;
  double rate_ = 0.05;
  std::vector<double> ratios_{1};
  State now_;
  std::optional<Saved> saved_;
  std::optional<Run<Rule>> run_;
  std::vector<bool> waiting_;  ///< For each parameter, whether a step has yet to reach it.
};

template <class Rule>
void try_seeds(unsigned count, std::ostream* log = nullptr) {
  for (unsigned seed = 0; seed < count; ++seed) {
    INFO("seed " << seed);
    Model<Rule> model(seed, log);
    for (int action = 0; action < 120; ++action) {
      INFO("action " << action);
      model.act();
    }
    model.finish();
  }
}

TEST_CASE("an optimizer follows the reference through any sequence of events") {
  try_seeds<AdamW>(seed_count(6));
  try_seeds<Sgd>(seed_count(6));
}

TEST_CASE("the reference's steps, for against_torch.py", "[.][for-torch-optim]") {
  std::ofstream log("steps.jsonl");
  try_seeds<AdamW>(8, &log);
  try_seeds<Sgd>(8, &log);
  CHECK(log.flush().good());
}

}  // namespace
