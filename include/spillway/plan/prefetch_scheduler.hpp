// Turns a trace and a budget into a plan.
#pragma once

#include <concepts>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <spillway/core/bytes.hpp>
#include <spillway/core/error.hpp>
#include <spillway/plan/cost_model.hpp>
#include <spillway/plan/deepcompile.hpp>
#include <spillway/plan/detail/check_trace.hpp>
#include <spillway/plan/detail/deepcompile_plan.hpp>
#include <spillway/plan/detail/gaps.hpp>
#include <spillway/plan/detail/joint.hpp>
#include <spillway/plan/detail/schedule.hpp>
#include <spillway/plan/detail/simulation.hpp>
#include <spillway/plan/plan.hpp>
#include <spillway/plan/timeline.hpp>
#include <spillway/plan/trace.hpp>

namespace spillway {

enum class Strategy {
  /// Plans retention, prefetch, fusion and write-back together, across the step boundary.
  joint,
  /// DeepCompile's passes, with the limit lowered until the plan is valid.
  deepcompile,
  /// No retention and no prefetch: the baseline.
  demand
};

struct SchedulerOptions {
  Strategy strategy = Strategy::joint;
  /// The margin is 0 here, because a budget is memory that the plan may fill.
  DeepCompileOptions deepcompile{.margin = 0};
  /// Scales the joint search, and so its time: from 0 to 1000.
  double effort = 1;
};

/// What a store plans with. A cost model is not one: wrap it, as in `PrefetchScheduler<Model>`.
template <class Scheduler>
concept SchedulerPolicy =
    std::move_constructible<Scheduler> && requires(Scheduler& scheduler, const Trace& trace) {
      { scheduler.plan(trace, std::uint64_t{}) } -> std::same_as<Plan>;
    };

namespace detail {

template <class Model>
concept BuiltFromPoints =
    std::constructible_from<Model, std::span<const LinkPoint>, std::span<const LinkPoint>>;

/// Whether a scheduler can come by a model without being given one.
template <class Model>
concept DerivableModel = BuiltFromPoints<Model> || std::default_initializable<Model>;

}  // namespace detail

/// The same trace, budget, model and options always give the same plan. Calls are thread-safe if
/// the model's are. A malformed trace gets `invalid_argument`, naming the field.
template <CostModel Model = LatencyBandwidth>
class PrefetchScheduler {
 public:
  /// With no model, each call derives one from its trace's links. Where the trace has none, or
  /// `Model` cannot be built from points, it uses `Model{}`.
  PrefetchScheduler()
    requires detail::DerivableModel<Model>
  = default;
  explicit PrefetchScheduler(SchedulerOptions options)
    requires detail::DerivableModel<Model>
      : options_(options) {}
  explicit PrefetchScheduler(Model model, SchedulerOptions options = {})
      : model_(std::move(model)), options_(options) {}

  /// Whether it was given a model, and so has no use for a trace's link.
  bool has_model() const noexcept { return model_.has_value(); }

  /// `budget_bytes` may be `unlimited`. Throws `over_budget` below `least_budget(trace)`.
  Plan plan(const Trace& trace, std::uint64_t budget_bytes) const {
    if (!(options_.effort >= 0 && options_.effort <= 1000)) {
      detail::fail(Errc::invalid_argument, "SchedulerOptions::effort is ", options_.effort,
                   "; it must lie between 0 and 1000");
    }
    detail::check_trace(trace);
    detail::check_budget(trace, budget_bytes);
    if (trace.ops.empty()) return {};
    const Linked model{model_for(trace), trace.link_index};
    return detail::planning::with_prediction(trace, choose(trace, budget_bytes, model), model);
  }

  /// The smallest budget that has a plan.
  std::uint64_t least_budget(const Trace& trace) const {
    detail::check_trace(trace);
    return detail::least_budget(trace);
  }

  /// The predicted step time at a budget. It costs as much as planning.
  double step_seconds(const Trace& trace, std::uint64_t budget_bytes) const {
    return plan(trace, budget_bytes).step_seconds();
  }

  /// One predicted step in the steady state, with one memory sample for each op. Throws
  /// `invalid_argument` if the plan is not valid for the trace.
  Timeline timeline(const Trace& trace, const Plan& plan) const {
    detail::check_trace(trace);
    const Linked model{model_for(trace), trace.link_index};
    detail::planning::Simulation simulation(trace, plan, model);
    simulation.settle();
    return simulation.record_step();
  }

 private:
  using Linked = detail::OnLink<Model>;

  Model model_for(const Trace& trace) const {
    using Points = std::span<const LinkPoint>;
    if (model_) return *model_;
    if constexpr (detail::BuiltFromPoints<Model>) {
      const Points read(trace.link.empty() ? trace.write_link : trace.link);
      if (!read.empty()) return Model(read, Points(trace.write_link));
    }
    if constexpr (std::default_initializable<Model>) {
      return Model{};
    } else {
      detail::fail(Errc::invalid_argument,
                   "cannot plan: no cost model can be derived from the trace's link; measure the "
                   "link, or give the scheduler a model");
    }
  }

  Plan choose(const Trace& trace, std::uint64_t budget_bytes, const Linked& model) const {
    const detail::planning::GapProblem problem =
        detail::planning::make_gap_problem(trace, budget_bytes);
    if (options_.strategy == Strategy::demand) {
      return to_plan(problem, make_demand_schedule(problem, empty_gaps(problem)), false);
    }
    if (options_.strategy == Strategy::deepcompile) {
      return detail::planning::DeepCompilePlanner(trace, problem, budget_bytes, model,
                                                  options_.deepcompile)
          .plan();
    }
    if (auto everything = keep_everything(problem)) return *std::move(everything);
    const auto tight = detail::planning::without_slack(problem, trace.slack_bytes);
    return detail::planning::JointSearch(tight, model).plan(options_.effort, problem);
  }

  std::optional<Model> model_;
  SchedulerOptions options_;
};

}  // namespace spillway
