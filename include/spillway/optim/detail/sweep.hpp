// An optimizer's parameters, and this rank's passes over all of them.
#pragma once

#include <deque>
#include <map>

#include <spillway/optim/detail/parameter.hpp>

namespace spillway::detail {

template <class Store, class Rule>
class Sweep {
 public:
  Sweep(Store& store, const OptimizerOptions& options)
      : store_(store), options_(options), runner_(store, options) {}
  Sweep(const Sweep&) = delete;
  Sweep& operator=(const Sweep&) = delete;
  /// Between steps it does not touch the store.
  ~Sweep() {
    try {
      finish();
    } catch (...) {  // NOLINT(bugprone-empty-catch): what is not updated stays marked as pending.
    }
  }

  TensorId add(TensorId weights, const ParameterOptions& options, std::uint64_t steps) {
    const TensorInfo info = store_.info(weights);
    check_addable(weights, info, options);
    Parameter<Store, Rule>& added = parameters_.emplace_back(store_, runner_, info, options);
    try {
      added.tensors.create(store_, weights, options, options_.tile_bytes, owner_);
      added.join(steps);
      index_of_.emplace(weights, parameters_.size() - 1);
    } catch (...) {
      const auto made = std::move(added.tensors);
      parameters_.pop_back();
      made.erase(store_);
      throw;
    }
    return added.tensors.whole.gradient;
  }

  std::size_t index_of(TensorId weights, const char* operation) const {
    if (const auto found = index_of_.find(weights); found != index_of_.end()) return found->second;
    fail(Errc::unknown_tensor, operation, " '", store_.info(weights).name,
         "': it is not a parameter of this optimizer; give the id that was added");
  }
  const Parameter<Store, Rule>& operator[](std::size_t index) const { return parameters_[index]; }

  std::vector<TiledTensor> tensors() const {
    std::vector<TiledTensor> all;
    for (const auto& parameter : parameters_) {
      const auto& own = parameter.tensors;
      own.whole.for_each(own.state_count, [&](TensorId id) { all.push_back({id, own.tile_rows}); });
      all.push_back({own.count, own.count_digits});
    }
    return all;
  }

  // Gradients ------------------------------------------------------------------------------------

  /// The keys of the parameters that have a gradient on this rank, side by side.
  std::string keys_with_gradient() {
    std::string keys;
    for (auto& parameter : parameters_) {
      parameter.has_gradient = parameter.gradient_is_written();
      if (!parameter.has_gradient) continue;
      keys.append(reinterpret_cast<const char*>(&parameter.key), sizeof parameter.key);
    }
    return keys;
  }

  /// Takes what each rank's `keys_with_gradient` gave.
  void share_gradients(const std::vector<std::string>& ranks) {
    if (ranks.size() == 1) return;
    std::map<std::uint64_t, bool*> lacking;
    for (auto& parameter : parameters_) {
      if (!parameter.has_gradient) lacking.emplace(parameter.key, &parameter.has_gradient);
    }
    for (const std::string& keys : ranks) {
      std::uint64_t key = 0;
      for (std::size_t at = 0; at < keys.size() && !lacking.empty(); at += sizeof key) {
        std::memcpy(&key, keys.data() + at, sizeof key);
        if (const auto found = lacking.extract(key)) *found.mapped() = true;
      }
    }
  }

  /// With `onwards`, its hints reach into the parameters that follow.
  void measure(std::size_t index, bool onwards) {
    parameters_[index].measure([&](std::size_t tile) {
      look_ahead(index, tile, onwards ? parameters_.size() : index + 1, [](auto& next, auto at) {
        if (!next.is_measured() && next.gradient_is_written()) next.prefetch_gradient(at);
      });
    });
  }

  /// This rank's share of the norm. Names the first gradient that is not finite.
  SquareSum squares(std::string& non_finite) {
    for (std::size_t i = 0; i < parameters_.size(); ++i) measure(i, true);
    runner_.wait();
    SquareSum total;
    for (std::size_t i = 0; i < parameters_.size(); ++i) {
      const SquareSum& own = parameters_[i].squares();
      parameters_[i].replica ? total.merge_non_finite(own) : total.merge(own);
      if (!own.finite() && non_finite.empty()) non_finite = parameters_[i].name;
    }
    return total;
  }

  void drop_gradients() {
    for (const auto& parameter : parameters_) check_gradient_free(parameter, "zero_gradients");
    for (auto& parameter : parameters_) parameter.drop_gradient();
  }

  // A step ---------------------------------------------------------------------------------------

  /// Throws unless every update could be made. One that is not made `at_once` may count on the
  /// user's leases and reservations to end first.
  void check_updates(const std::vector<Rule>& rules, bool at_once) {
    const std::size_t room =
        at_once ? store_.leasable_bytes() : store_.budget_bytes() - store_.reserved_bytes();
    for (auto& parameter : parameters_) {
      check_gradient_free(parameter, "step");
      static_cast<void>(store_.is_pending(parameter.tensors.count));  // Throws if it is erased.
      if (!parameter.has_gradient) continue;
      if (const TensorId id = parameter.leased(); at_once) refuse_if_leased(id, "step");
      parameter.tensors.whole.for_each(states_of(parameter, rules), [&](TensorId id) {
        if (!store_.is_lost(id)) return;
        fail(Errc::invalid_argument, "step: an exception ended an overwrite of '",
             store_.info(id).name,
             "', so its contents are unknown; overwrite it again, or discard it");
      });
      parameter.tensors.follow_budget(store_);
      if constexpr (runs_on_device<Store>) check_device_room(parameter, rules, at_once);
      const std::size_t bytes = parameter.tensors.lease_bytes(states_of(parameter, rules));
      if (bytes <= room) continue;
      fail(Errc::over_budget, "step: a tile of '", parameter.name, "' and its state needs ",
           format_bytes(bytes), ", but the budget leaves ", format_bytes(room), ". A budget of ",
           Store::budget_for(store_.budget_bytes() - store_.reserved_bytes() - room + bytes),
           " bytes would do, as would smaller tiles, or holding fewer leases and reservations");
    }
  }

  /// Where swap is limited or absent, makes sure that state which is new in this step has room.
  void claim_room(const std::vector<Rule>& rules) {
    const std::uint64_t quota = store_.swap_quota_bytes();
    if (quota == unlimited) return;
    std::vector<Parameter<Store, Rule>*> growing;
    std::uint64_t bytes = 0;
    for (auto& parameter : parameters_) {
      const std::size_t states = states_of(parameter, rules);
      if (!parameter.has_gradient || !parameter.would_grow(states)) continue;
      if (parameter.leased() == TensorId()) growing.push_back(&parameter);
      bytes += parameter.tensors.tiles.size() * parameter.tensors.lease_bytes(states);
    }
    if (growing.empty()) return;
    const StoreStats stats = store_.stats();
    bytes -= std::min(bytes, (quota - std::min(quota, stats.disk_bytes)) / 2);
    if (bytes <= store_.budget_bytes() - stats.used_bytes) return;

    std::vector<TensorId> unwritten;
    try {
      for (auto* parameter : growing) {
        parameter->tensors.whole.for_each(states_of(*parameter, rules), [&](TensorId id) {
          if (store_.is_zero(id)) unwritten.push_back(store_.local(id));
        });
        parameter->rehearse(states_of(*parameter, rules));
      }
    } catch (const Error& error) {
      for (const TensorId id : unwritten) store_.discard(id);
      throw with_context(error, "step: finding room for the optimizer's state");
    }
  }

  /// Begins step number `steps`. Nothing in it fails once the checks above have passed.
  void begin(const std::vector<Rule>& rules, double scale, std::uint64_t steps) {
    const FloatMode mode;
    for (auto& parameter : parameters_) {
      parameter.begin(rules[parameter.group], scale, steps);
      if (parameter.waits()) ++waiting_;
    }
  }

  void update(std::size_t index) {
    Parameter<Store, Rule>& parameter = parameters_[index];
    if (!parameter.waits()) return;
    if (parameter.has_gradient) refuse_if_leased(parameter.leased(), "update");
    parameter.update([&](std::size_t tile) {
      look_ahead(index, tile, parameters_.size(), [](auto& next, std::size_t at) {
        if (next.waits_at(at)) next.prefetch(at);
      });
    });
    --waiting_;
  }

  void finish() {
    for (std::size_t i = 0; waiting_ != 0; ++i) update(i);
  }

  /// How many parameters the step has yet to reach.
  std::size_t waiting() const { return waiting_; }

  void restore(std::uint64_t steps) {
    for (auto& parameter : parameters_) {
      if (parameter.waits()) --waiting_;
      parameter.cancel_update();
    }
    for (auto& parameter : parameters_) parameter.restore(steps);
  }

 private:
  static std::size_t states_of(const Parameter<Store, Rule>& parameter,
                               const std::vector<Rule>& rules) {
    return Kernel<Rule>::states(rules[parameter.group]);
  }

  void check_device_room(const Parameter<Store, Rule>& parameter, const std::vector<Rule>& rules,
                         bool at_once) const {
    const std::size_t budget = store_.device_budget_bytes();
    const std::size_t room = at_once ? store_.device_leasable_bytes() : budget;
    const std::size_t bytes =
        parameter.tensors.device_bytes(states_of(parameter, rules), !options_.state_on_host);
    if (bytes <= room) return;
    fail(Errc::over_budget, "step: a tile of '", parameter.name, "' needs ", format_bytes(bytes),
         " on the device, but the device_budget leaves ", format_bytes(room),
         ". A device_budget of ", budget - room + bytes,
         " bytes would do, as would smaller tiles, or holding fewer leases");
  }

  void check_addable(TensorId weights, const TensorInfo& info, const ParameterOptions& options) {
    const auto refuse = [&](const auto&... why) {
      fail(Errc::invalid_argument, "optimizer: cannot add '", info.name, "': ", why...);
    };
    for (const DType& dtype : {info.dtype, options.gradient_dtype}) {
      if (dtype == DType::f32 || dtype == DType::bf16 || dtype == DType::f16) continue;
      refuse("parameters and gradients are f32, bf16 or f16, not ", dtype.name());
    }
    if (store_.find(info.name) != weights) refuse("this is a range; add the whole tensor");
    if (index_of_.contains(weights)) refuse("it is there already; add tied weights once");
    if (options.tile_rows < 0) refuse("tile_rows is ", options.tile_rows, ", which is negative");
  }

  void check_gradient_free(const Parameter<Store, Rule>& parameter, const char* operation) const {
    const TensorId gradient = parameter.tensors.whole.gradient;
    if (store_.is_leased(gradient)) refuse_if_leased(gradient, operation);
  }

  /// Takes what `Parameter::leased` gives.
  void refuse_if_leased(TensorId id, const char* operation) const {
    if (id == TensorId()) return;
    fail(Errc::busy, operation, ": '", store_.info(id).name,
         "' is leased; release that lease first");
  }

  /// Calls `hint(parameter, tile)` for the next few tiles, in the parameters before `end`. A hint
  /// that found no room is dropped, so each is given several times.
  template <class Hint>
  void look_ahead(std::size_t index, std::size_t tile, std::size_t end, Hint hint) {
    for (std::size_t left = options_.lookahead_tiles; left != 0; --left) {
      if (++tile >= parameters_[index].tensors.tiles.size()) tile = 0, ++index;
      if (index == end) return;
      if (!parameters_[index].tensors.tiles.empty()) hint(parameters_[index], tile);
    }
  }

  Store& store_;
  OptimizerOptions options_;
  Runner<Store> runner_;
  /// Its end tells the store that another optimizer may replace this one's tensors.
  std::shared_ptr<const void> owner_ = std::make_shared<char>();
  std::deque<Parameter<Store, Rule>> parameters_;
  std::map<TensorId, std::size_t> index_of_;
  std::size_t waiting_ = 0;
};

}  // namespace spillway::detail
