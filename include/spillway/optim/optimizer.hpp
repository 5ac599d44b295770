// Optimizers whose gradients and state live in a store. docs/training.md is the manual.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include <spillway/core/detail/stamped_ptr.hpp>
#include <spillway/optim/detail/groups.hpp>
#include <spillway/optim/detail/sweep.hpp>
#include <spillway/optim/options.hpp>
#include <spillway/optim/tiling.hpp>

namespace spillway {

/// Applies `Rule`, which is `AdamW` or `Sgd`, tile by tile to this rank's part of each parameter.
/// The results do not depend on tiles, threads, the budget, the order of parameters, or the
/// program's floating-point flags and modes. It computes on the host, or in the accelerator's
/// kernels if that has any, with the same bits.
///
/// One thread uses it at a time. The store must outlive it, and keeps the tensors that it creates.
/// Its destructor finishes a step that has begun.
template <class Store, class Rule, RankSum Sum = detail::StoreRanks>
class Optimizer {
 public:
  /// `rule` is that of group 0.
  Optimizer(Store& store, Rule rule, OptimizerOptions options = {}, Sum sum = {})
      : store_(&store),
        options_(checked(options)),
        sum_(std::move(sum)),
        sweep_(std::make_unique<detail::Sweep<Store, Rule>>(store, options)) {
    add_group(rule);
  }

  /// Returns the new group's index.
  std::size_t add_group(const Rule& rule) { return groups_.add(rule); }
  /// A group's settings. A change counts from the next step that begins.
  Rule& group(std::size_t index = 0) { return groups_[index]; }
  /// Gives group 0 this rate. The others keep the ratio of theirs to it, through a rate of 0 too.
  void set_learning_rate(double rate) { groups_.set_learning_rate(rate); }

  /// Adds a whole tensor of f32, bf16 or f16, at any time. Returns its gradient, to `accumulate`
  /// into, which reads as zeros now and after each update.
  TensorId add(TensorId parameter, const ParameterOptions& options = {}) {
    group(options.group);
    if (store_->is_growing(parameter)) {
      detail::fail(Errc::invalid_argument, "optimizer: cannot add '", store_->info(parameter).name,
                   "': it can grow, and its state cannot; make it with create");
    }
    return sweep_->add(parameter, options, steps_);
  }

  TensorId gradient(TensorId parameter) const {
    return (*sweep_)[sweep_->index_of(parameter, "gradient")].tensors.whole.gradient;
  }

  /// Updates every parameter that has a gradient, and drops the gradients. If it throws, either
  /// nothing has changed, or `in_step()` is true and `finish_step` does the rest.
  UpdateReport step(const UpdateOptions& options = {}) {
    UpdateReport report = begin(options, true);
    finish_step();
    return report;
  }

  /// Drops what has been accumulated since the last step.
  void zero_gradients() {
    check_between_steps("zero_gradients");
    sweep_->drop_gradients();
  }

  // A step in parts, for engines that weave it into their own passes -----------------------------

  /// Takes this gradient's share of the norm now, while it is in memory. The step takes it again
  /// if the gradient has changed since.
  void gradient_ready(TensorId parameter) {
    const std::size_t index = sweep_->index_of(parameter, "gradient_ready");
    if ((*sweep_)[index].waits() && (*sweep_)[index].has_gradient) {
      detail::fail(Errc::invalid_argument, "gradient_ready '", (*sweep_)[index].name,
                   "': the last step has not reached it; call update before using it");
    }
    if (takes_norm()) sweep_->measure(index, false);
  }

  /// Takes the norm, decides whether to skip, and fixes the settings. It updates nothing yet, and
  /// until a parameter is updated, the store refuses to lease it or add to its gradient.
  UpdateReport begin_step(const UpdateOptions& options = {}) { return begin(options, false); }

  /// Brings one parameter up to date with the step that has begun, if it is not.
  void update(TensorId parameter) { sweep_->update(sweep_->index_of(parameter, "update")); }

  /// Updates whatever is left.
  void finish_step() { sweep_->finish(); }

  /// Whether a step has begun and some parameter still waits for it.
  bool in_step() const { return sweep_->waiting() != 0; }

  // State ----------------------------------------------------------------------------------------

  /// Steps that were not skipped.
  std::uint64_t steps() const { return steps_; }

  /// Each parameter in turn, and after it its state, its gradient and its count. With `steps()`,
  /// they are all that a checkpoint needs.
  std::vector<TiledTensor> tensors() const { return sweep_->tensors(); }

  /// Call when `tensors()` have been loaded. Drops any step that has begun.
  void restore(std::uint64_t steps) {
    sweep_->restore(steps);
    steps_ = steps;
    skipped_in_a_row_ = 0;
  }

 private:
  /// Loss scaling halves its scale at each skip, so it needs far fewer to find one that works.
  static constexpr std::uint64_t most_skipped_in_a_row = 100;

  /// Whether `Sum` is a group of ranks, and not just a function.
  static constexpr bool sum_has_ranks =
      requires(const Sum& sum, std::string (*work)()) { sum.over_ranks("", work); };

  static OptimizerOptions checked(const OptimizerOptions& options) {
    if (detail::is_nan(options.max_gradient_norm) || options.max_gradient_norm <= 0) {
      detail::fail(Errc::invalid_argument, "optimizer: max_gradient_norm is ",
                   options.max_gradient_norm, "; make it positive, or infinite for no clipping");
    }
    if (options.threads == 0 || options.threads > 4096) {
      detail::fail(Errc::invalid_argument, "optimizer: threads is ", options.threads,
                   ", but must be from 1 to 4096");
    }
    return options;
  }

  void check_between_steps(const char* operation) const {
    if (!in_step()) return;
    detail::fail(Errc::invalid_argument, operation, ": ", sweep_->waiting(),
                 " parameters still wait for the last step; call finish_step first");
  }

  bool takes_norm() const {
    return options_.skip_non_finite || detail::is_finite(options_.max_gradient_norm);
  }

  template <class Work>
  std::vector<std::string> over_ranks(const char* label, Work work) {
    if constexpr (sum_has_ranks) {
      return sum_.over_ranks(label, work);
    } else {
      return store_->over_ranks(label, work);
    }
  }

  /// All that can fail comes first, and fails on every rank or on none.
  UpdateReport begin(const UpdateOptions& options, bool at_once) {
    std::vector<Rule> rules;
    const std::vector<std::string> keys = over_ranks("starting an optimizer's step", [&] {
      check_between_steps("step");
      detail::check_setting("step", "gradient_scale", options.gradient_scale);
      rules = groups_.checked();
      return sweep_->keys_with_gradient();
    });

    UpdateReport report;
    double own = 0;
    const std::vector<std::string> squares = over_ranks("the gradient norm", [&] {
      sweep_->share_gradients(keys);
      sweep_->check_updates(rules, at_once);
      const detail::SquareSum total =
          takes_norm() ? sweep_->squares(report.non_finite_parameter) : detail::SquareSum();
      sweep_->claim_room(rules);
      const detail::FloatMode mode;
      own = total.value();
      return std::string(reinterpret_cast<const char*>(&own), sizeof own);
    });

    const double scale = takes_norm() ? take_norm(own, squares, options.gradient_scale, report)
                                      : options.gradient_scale;
    if (report.skipped) {
      skip(report);
    } else {
      sweep_->begin(rules, scale, ++steps_);
      skipped_in_a_row_ = 0;
    }
    return report;
  }

  /// Fills in the report from each rank's sum of squares, and returns `scale` with the clipping.
  double take_norm(double own, const std::vector<std::string>& ranks, double scale,
                   UpdateReport& report) {
    const detail::FloatMode mode;
    detail::ExactDouble squares = 0;
    if constexpr (sum_has_ranks || std::same_as<Sum, detail::StoreRanks>) {
      for (const std::string& bytes : ranks) {
        std::memcpy(&own, bytes.data(), sizeof own);
        squares = squares + own;
      }
    } else {
      squares = static_cast<double>(sum_(own));
    }
    const detail::ExactDouble norm = sqrt(squares) * scale;
    report.gradient_norm = norm.value;
    report.skipped = options_.skip_non_finite && !detail::is_finite(norm.value);
    const detail::ExactDouble clip = options_.max_gradient_norm / (norm + 1e-6);
    return detail::is_finite(clip.value) && clip.value < 1 ? (clip * scale).value : scale;
  }

  void skip(const UpdateReport& report) {
    sweep_->drop_gradients();
    if (++skipped_in_a_row_ < most_skipped_in_a_row) return;
    const std::string& name = report.non_finite_parameter;
    detail::fail(
        Errc::invalid_argument, "step: ", skipped_in_a_row_,
        " steps in a row have been skipped, so nothing is being learnt: ",
        name.empty() ? "the gradient norm" : detail::concat("the gradient of '", name, '\''),
        " is not finite; lower the learning rate or the loss scale, or check the data");
  }

  Store* store_;
  OptimizerOptions options_;
  Sum sum_;
  detail::Groups<Rule> groups_;
  detail::StampedPtr<detail::Sweep<Store, Rule>> sweep_;
  std::uint64_t steps_ = 0;
  std::uint64_t skipped_in_a_row_ = 0;
};

}  // namespace spillway
