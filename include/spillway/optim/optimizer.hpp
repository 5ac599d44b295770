// Optimizers whose gradients and state live in a store. docs/training.md is the manual.
#pragma once

#include <cmath>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include <spillway/optim/detail/kernels.hpp>
#include <spillway/optim/detail/square_sum.hpp>
#include <spillway/optim/detail/workers.hpp>
#include <spillway/optim/options.hpp>
#include <spillway/optim/tiling.hpp>

namespace spillway {

/// Applies `Rule`, which is `AdamW` or `Sgd`, tile by tile to this rank's part of each parameter.
/// The results do not depend on tiles, threads, the budget or the order of parameters.
///
/// One thread uses it at a time. The store must outlive it, and keeps the tensors that it creates.
template <class Store, class Rule, RankSum Sum = detail::StoreRanks>
class Optimizer {
 public:
  /// `rule` is that of group 0.
  Optimizer(Store& store, Rule rule, OptimizerOptions options = {}, Sum sum = {})
      : store_(&store),
        options_(checked(options)),
        sum_(std::move(sum)),
        workers_(std::make_unique<detail::Workers>(options.threads)) {
    add_group(rule);
  }

  /// Returns the new group's index.
  std::size_t add_group(const Rule& rule) {
    Kernel::check(rule);
    groups_.push_back(rule);
    return groups_.size() - 1;
  }
  /// A group's settings. A change counts from the next step that begins.
  Rule& group(std::size_t index = 0) {
    if (index < groups_.size()) return groups_[index];
    detail::fail(Errc::invalid_argument, "optimizer: there is no group ", index, " among its ",
                 groups_.size(), "; make one with add_group");
  }
  /// Of every group.
  void set_learning_rate(double rate) {
    for (Rule& rule : groups_) rule.learning_rate = rate;
  }

  /// Adds a whole tensor of f32, bf16 or f16, before the first step. Returns its gradient, to
  /// `accumulate` into, which reads as zeros now and after each update.
  TensorId add(TensorId parameter, const ParameterOptions& options = {}) {
    const TensorInfo info = store_->info(parameter);
    check_addable(parameter, info, options);
    Parameter added{.name = info.name,
                    .group = options.group,
                    .has_master = info.dtype != DType::f32,
                    .replica = options.replica,
                    .whole = {.weights = parameter},
                    .first_tile = tiles_.size()};
    create_tensors(added, info.shape, options.gradient_dtype);
    cut(added, options.tile_rows);
    index_of_.emplace(parameter, parameters_.size());
    return parameters_.emplace_back(std::move(added)).whole.gradient;
  }

  TensorId gradient(TensorId parameter) const {
    return parameters_[index_of(parameter, "gradient")].whole.gradient;
  }

  /// Updates every parameter from its gradient, and drops the gradients. If the store fails
  /// meanwhile, no tile is half done: `finish_step` does the rest where `in_step()`.
  UpdateReport step(const UpdateOptions& options = {}) {
    UpdateReport report = begin_step(options);
    finish_step();
    return report;
  }

  /// Drops what has been accumulated since the last step.
  void zero_gradients() {
    check_between_steps("zero_gradients");
    for (Parameter& parameter : parameters_) {
      parameter.squares.reset();
      store_->discard(store_->local(parameter.whole.gradient));
    }
  }

  // A step in parts, for engines that weave it into their own passes -----------------------------

  /// Says that this gradient will not change before the step, so that its share of the norm is
  /// taken now, while it is in memory.
  void gradient_ready(TensorId parameter) {
    Parameter& ready = parameters_[index_of(parameter, "gradient_ready")];
    if (ready.next_tile != ready.end_tile) {
      detail::fail(Errc::invalid_argument, "gradient_ready '", ready.name,
                   "': the last step has not reached it; call update before using it");
    }
    if (takes_norm()) measure(ready, ready.end_tile);
  }

  /// Takes the norm, decides whether to skip, and fixes the settings. It updates nothing yet.
  UpdateReport begin_step(const UpdateOptions& options = {}) {
    check_between_steps("step");
    detail::check_setting("step", "gradient_scale", options.gradient_scale);
    for (const Rule& rule : groups_) Kernel::check(rule);
    UpdateReport report = takes_norm() ? take_norm(options.gradient_scale) : UpdateReport{};
    if (report.skipped) {
      zero_gradients();
      return report;
    }
    const double clip = std::min(1.0, options_.max_gradient_norm / (report.gradient_norm + 1e-6));
    kernels_.clear();
    for (const Rule& rule : groups_) {
      kernels_.emplace_back(rule, steps_ + 1, options.gradient_scale * clip);
    }
    ++steps_;
    for (Parameter& parameter : parameters_) parameter.next_tile = parameter.first_tile;
    tiles_left_ = tiles_.size();
    return report;
  }

  /// Brings one parameter up to date with the step that has begun, if it is not. Call it before the
  /// parameter is read or its gradient is added to.
  void update(TensorId parameter) { update(parameters_[index_of(parameter, "update")]); }

  /// Updates whatever is left.
  void finish_step() {
    for (Parameter& parameter : parameters_) update(parameter);
  }

  /// Whether a step has begun and some parameter still waits for it.
  bool in_step() const { return tiles_left_ != 0; }

  // State ----------------------------------------------------------------------------------------

  /// Steps that were not skipped.
  std::uint64_t steps() const { return steps_; }

  /// The parameters and their state: with `steps()`, all that a checkpoint needs.
  std::vector<TiledTensor> tensors() const {
    std::vector<TiledTensor> all;
    for (const Parameter& parameter : parameters_) {
      all.push_back({parameter.whole.weights, parameter.tile_rows});
      if (parameter.has_master) all.push_back({parameter.whole.master, parameter.tile_rows});
      for (const TensorId id : parameter.whole.states) all.push_back({id, parameter.tile_rows});
    }
    return all;
  }

  /// Call when `tensors()` have been loaded. Drops the gradients, and any step that has begun.
  void restore(std::uint64_t steps) {
    for (Parameter& parameter : parameters_) parameter.next_tile = parameter.end_tile;
    tiles_left_ = 0;
    steps_ = steps;
    zero_gradients();
  }

 private:
  using Kernel = detail::Kernel<Rule>;

  /// The kernels run on the host, wherever the engine computes.
  static typename Store::Access on_host() { return {.host = true}; }

  /// What a thread takes at a time: some tens of microseconds of work.
  static constexpr std::size_t piece_elements = std::size_t{1} << 15;

  /// The same rows of each of a parameter's tensors.
  struct Tile {
    TensorId weights{};
    TensorId gradient{};
    TensorId master{};
    std::array<TensorId, Kernel::state_names.size()> states{};
    std::size_t parameter = 0;
  };

  struct Parameter {
    std::string name;
    std::size_t group = 0;
    bool has_master = false;
    bool replica = false;
    Tile whole{};
    std::size_t first_tile = 0;
    std::size_t end_tile = 0;
    std::size_t next_tile = 0;  ///< The first that waits for the step, or `end_tile`.
    std::int64_t tile_rows = 0;
    std::size_t group_elements = 0;  ///< See square_sum.hpp.
    std::optional<detail::SquareSum> squares{};
  };

  static OptimizerOptions checked(const OptimizerOptions& options) {
    if (!(options.max_gradient_norm > 0)) {
      detail::fail(Errc::invalid_argument, "optimizer: max_gradient_norm is ",
                   options.max_gradient_norm, "; make it positive, or infinite for no clipping");
    }
    if (options.threads == 0 || options.threads > 4096) {
      detail::fail(Errc::invalid_argument, "optimizer: threads is ", options.threads,
                   ", but must be from 1 to 4096");
    }
    return options;
  }

  void check_addable(TensorId parameter, const TensorInfo& info, const ParameterOptions& options) {
    const auto refuse = [&](const auto&... why) {
      detail::fail(Errc::invalid_argument, "optimizer: cannot add '", info.name, "': ", why...);
    };
    for (const DType& dtype : {info.dtype, options.gradient_dtype}) {
      if (dtype == DType::f32 || dtype == DType::bf16 || dtype == DType::f16) continue;
      refuse("parameters and gradients are f32, bf16 or f16, not ", dtype.name());
    }
    if (store_->find(info.name) != parameter) refuse("this is a range; add the whole tensor");
    if (index_of_.contains(parameter)) refuse("it is there already; add tied weights once");
    if (steps_ != 0) refuse("a step has been taken or restored; add every parameter first");
    if (options.tile_rows < 0) refuse("tile_rows is ", options.tile_rows, ", which is negative");
    group(options.group);
  }

  void check_between_steps(const char* operation) const {
    if (!in_step()) return;
    detail::fail(Errc::invalid_argument, operation, ": ", tiles_left_,
                 " tiles still wait for the last step; call finish_step first");
  }

  std::size_t index_of(TensorId parameter, const char* operation) const {
    if (const auto found = index_of_.find(parameter); found != index_of_.end()) {
      return found->second;
    }
    detail::fail(Errc::unknown_tensor, operation, " '", store_->info(parameter).name,
                 "': it is not a parameter of this optimizer; give the id that was added");
  }

  void create_tensors(Parameter& parameter, const Shape& shape, const DType& gradient_dtype) {
    std::vector<TensorId> created;
    const auto create = [&](const char* suffix, const DType& dtype) {
      const std::string name = detail::concat(parameter.name, '.', suffix);
      return created.emplace_back(store_->local_part(parameter.whole.weights).sharded
                                      ? store_->create(name, dtype, shape)
                                      : store_->create_local(name, dtype, shape));
    };
    try {
      parameter.whole.gradient = create("grad", gradient_dtype);
      if (parameter.has_master) parameter.whole.master = create("master", DType::f32);
      for (std::size_t i = 0; i < Kernel::state_names.size(); ++i) {
        parameter.whole.states[i] = create(Kernel::state_names[i], DType::f32);
      }
    } catch (...) {
      for (const TensorId id : created) store_->erase(id);
      throw;
    }
  }

  void cut(Parameter& parameter, std::int64_t rows) {
    const Shape shape = store_->info(parameter.whole.weights).shape;
    const std::size_t bytes = options_.tile_bytes != 0
                                  ? options_.tile_bytes
                                  : detail::default_tile_bytes(store_->budget_bytes());
    if (rows == 0) rows = detail::rows_in(bytes, DType::f32, shape);
    rows = std::clamp<std::int64_t>(shape.rank() == 0 ? 1 : shape[0], 1, rows);
    const std::int64_t group = detail::group_rows(shape.elements(1));
    parameter.tile_rows = (rows + group - 1) / group * group;
    parameter.group_elements = static_cast<std::size_t>(group * shape.elements(1));

    const auto cut_one = [&](auto member) {
      std::size_t at = parameter.first_tile;
      for (const TensorId id :
           detail::local_tiles_of(*store_, member(parameter.whole), parameter.tile_rows, group)) {
        if (at == tiles_.size()) tiles_.push_back({.parameter = parameters_.size()});
        member(tiles_[at++]) = id;
      }
    };
    cut_one([](Tile& tile) -> TensorId& { return tile.weights; });
    cut_one([](Tile& tile) -> TensorId& { return tile.gradient; });
    if (parameter.has_master) cut_one([](Tile& tile) -> TensorId& { return tile.master; });
    for (std::size_t i = 0; i < Kernel::state_names.size(); ++i) {
      cut_one([i](Tile& tile) -> TensorId& { return tile.states[i]; });
    }
    parameter.end_tile = parameter.next_tile = tiles_.size();
  }

  bool takes_norm() const {
    return options_.skip_non_finite || std::isfinite(options_.max_gradient_norm);
  }

  /// Calls `hint(tile, its parameter)` for the next few tiles before `end`. A hint that found no
  /// room is dropped, so each is given several times.
  template <class Hint>
  void look_ahead(std::size_t at, std::size_t end, Hint hint) {
    for (std::size_t i = at + 1; i < end && i - at <= options_.lookahead_tiles; ++i) {
      hint(i, parameters_[tiles_[i].parameter]);
    }
  }

  void measure(Parameter& parameter, std::size_t end_of_hints) {
    detail::SquareSum total;
    std::mutex total_mutex;
    const std::size_t group = parameter.group_elements;
    for (std::size_t at = parameter.first_tile; at < parameter.end_tile; ++at) {
      const auto lease = store_->read(tiles_[at].gradient, on_host());
      look_ahead(at, end_of_hints, [&](std::size_t next, const Parameter& owner) {
        if (!owner.squares) store_->prefetch(tiles_[next].gradient, on_host());
      });
      const ConstTensorView view = lease.view();
      const detail::FloatArray<const std::byte> values{view.data(), view.dtype()};
      workers_->run(static_cast<std::size_t>(view.shape().elements()),
                    detail::round_up(piece_elements, group),
                    [&](std::size_t first, std::size_t end) {
                      detail::SquareSum part;
                      for (; first < end; first += group) {
                        part.add_group(values, first, std::min(group, end - first));
                      }
                      const std::lock_guard lock(total_mutex);
                      total.merge(part);
                    });
    }
    parameter.squares = total;
  }

  UpdateReport take_norm(double scale) {
    UpdateReport report;
    detail::SquareSum total;
    for (Parameter& parameter : parameters_) {
      if (!parameter.squares) measure(parameter, tiles_.size());
      if (!parameter.replica) total.merge(*parameter.squares);
      if (!parameter.squares->finite() && report.non_finite_parameter.empty()) {
        report.non_finite_parameter = parameter.name;
      }
      parameter.squares.reset();
    }
    const double squares = std::same_as<Sum, detail::StoreRanks>
                               ? store_->sum_over_ranks(total.value())
                               : static_cast<double>(sum_(total.value()));
    report.gradient_norm = std::sqrt(squares) * scale;
    report.skipped = options_.skip_non_finite && !std::isfinite(report.gradient_norm);
    return report;
  }

  void update(Parameter& parameter) {
    while (parameter.next_tile != parameter.end_tile) {
      const std::size_t at = parameter.next_tile;
      update_tile(at, parameter);
      ++parameter.next_tile;
      --tiles_left_;
      store_->discard(tiles_[at].gradient);
    }
  }

  /// Nothing changes until every lease is held. A 16-bit parameter is only written, but for the
  /// first step, which fills its master.
  void update_tile(std::size_t at, const Parameter& parameter) {
    const Tile& tile = tiles_[at];
    const Kernel& kernel = kernels_[parameter.group];
    const auto floats = [](const auto& lease) { return lease.view().template as<float>().data(); };

    const auto gradient = store_->read(tile.gradient, on_host());
    const auto weights =
        store_->update(parameter.has_master ? tile.master : tile.weights, on_host());
    detail::TileMemory memory{.weights = floats(weights),
                              .gradients = {gradient.view().data(), gradient.view().dtype()}};
    std::array<decltype(store_->update({})), detail::max_states + 1> others;
    for (std::size_t i = 0; i < kernel.states(); ++i) {
      others[i] = store_->update(tile.states[i], on_host());
      memory.states[i] = floats(others[i]);
    }
    look_ahead(at, tiles_.size(), [&](std::size_t next, const Parameter& owner) {
      if (next < owner.next_tile) return;
      store_->prefetch(tiles_[next].gradient, on_host());
      store_->prefetch(owner.has_master ? tiles_[next].master : tiles_[next].weights, on_host());
      for (std::size_t i = 0; i < kernels_[owner.group].states(); ++i) {
        store_->prefetch(tiles_[next].states[i], on_host());
      }
    });
    if (parameter.has_master) {
      auto& halves = others.back();
      memory.fill_master = steps_ == 1;
      halves = memory.fill_master ? store_->update(tile.weights, on_host())
                                  : store_->overwrite(tile.weights, on_host());
      memory.halves = {halves.view().data(), halves.view().dtype()};
    }
    workers_->run(weights.bytes().size() / sizeof(float), piece_elements,
                  [&](std::size_t first, std::size_t end) {
                    detail::update_elements(kernel, memory, first, end);
                  });
  }

  Store* store_;
  OptimizerOptions options_;
  Sum sum_;
  std::unique_ptr<detail::Workers> workers_;
  std::deque<Rule> groups_;      ///< A deque, so that references outlive `add_group`.
  std::vector<Kernel> kernels_;  ///< For each group, in the step that began last.
  std::vector<Parameter> parameters_;
  std::map<TensorId, std::size_t> index_of_;
  std::vector<Tile> tiles_;
  std::size_t tiles_left_ = 0;
  std::uint64_t steps_ = 0;
};

}  // namespace spillway
