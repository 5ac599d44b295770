// One parameter of an optimizer: its count, its share of the norm, and its way through a step.
#pragma once

#include <memory>
#include <optional>

#include <spillway/core/detail/checksum.hpp>
#include <spillway/optim/detail/parameter_tensors.hpp>
#include <spillway/optim/detail/runners.hpp>
#include <spillway/store/lease.hpp>

namespace spillway::detail {

/// It trusts nothing that it knows of a tensor beyond the store's write count for it.
template <class Store, class Rule>
class Parameter {
 public:
  Parameter(Store& store, Runner<Store>& runner, const TensorInfo& info,
            const ParameterOptions& options)
      : name(info.name),
        key(checksum(name)),
        group(options.group),
        replica(options.replica),
        empty(info.shape.elements() == 0),
        store_(store),
        runner_(runner) {}

  std::string name;
  std::uint64_t key;  ///< The same on every rank.
  std::size_t group;
  bool replica;
  bool empty;
  ParameterTensors<Store, Rule> tensors;
  bool has_gradient = false;  ///< On any rank, in the step that began last.

  /// Starts its count at 0, after `steps` steps of the others.
  void join(std::uint64_t steps) {
    store_count(Kernel<Rule>::to_stored(0, steps));
    weight_writes_ = store_.write_count(tensors.whole.weights);
  }

  // The gradient ---------------------------------------------------------------------------------

  bool gradient_is_written() const { return !store_.is_zero(tensors.whole.gradient); }
  bool is_measured() const { return measured_at_ == store_.write_count(tensors.whole.gradient); }
  void drop_gradient() { store_.discard(store_.local(tensors.whole.gradient)); }

  /// Starts to take `squares`. `reading(tile)` is called as each tile is leased.
  template <class Reading>
  void measure(Reading reading) {
    if (is_measured()) return;
    const std::uint64_t writes = store_.write_count(tensors.whole.gradient);
    const std::size_t tiles = gradient_is_written() ? tensors.tiles.size() : 0;
    auto total = std::make_shared<SquareSum>();
    for (std::size_t at = 0; at < tiles; ++at) {
      const auto lease = store_.read(tensors.tiles[at].gradient, runner_.access());
      reading(at);
      const ConstTensorView view = lease.view();
      runner_.add_squares({view.data(), view.dtype()},
                          static_cast<std::size_t>(view.shape().elements()), tensors.group_elements,
                          total);
    }
    measured_at_ = writes;
    squares_ = std::move(total);
  }
  /// Of this rank's part, once the runner has been waited for.
  const SquareSum& squares() const { return *squares_; }

  // Before a step --------------------------------------------------------------------------------

  /// The first of its tensors that is leased, or no id.
  TensorId leased() const {
    TensorId found;
    tensors.whole.for_each(tensors.state_count, [&](TensorId id) {
      if (store_.is_leased(id) && found == TensorId()) found = id;
    });
    return found;
  }

  /// Whether an update with this many states would write more tensors than any before it.
  bool would_grow(std::size_t states) const {
    return !written_states_ || states > *written_states_;
  }

  /// Takes an update's leases and changes nothing, which makes the store find room for the result.
  void rehearse(std::size_t states) {
    const Access access{.record = false, .host = true};
    for (const Tile& tile : tensors.tiles) lease(tile, states, true, {access, access}, [] {});
  }

  // In a step ------------------------------------------------------------------------------------

  bool waits() const { return waits_; }
  /// Whether this tile has yet to be updated.
  bool waits_at(std::size_t tile) const { return waits_ && has_gradient && tile >= updated_tiles_; }

  /// Fixes its update in step number `steps`, and keeps others from its tensors until that is done.
  /// It needs a FloatMode.
  void begin(const Rule& rule, double scale, std::uint64_t steps) {
    if ((has_gradient || empty) && Kernel<Rule>::states(rule) != 0) ++count_;
    if (has_gradient) kernel_.emplace(rule, count_, scale);
    count_to_store_ = Kernel<Rule>::to_stored(count_, steps);
    count_writes_ = store_.write_count(tensors.count);
    updated_tiles_ = dropped_tiles_ = 0;
    if (has_gradient || count_to_store_ != stored_count_) set_waiting(true);
  }

  /// After an exception it goes on from where it stopped. `updating(tile)` is as for `measure`.
  template <class Updating>
  void update(Updating updating) {
    if (has_gradient) {
      const bool refresh =
          !master_is_set_ || weight_writes_ != store_.write_count(tensors.whole.weights);
      for (; dropped_tiles_ < tensors.tiles.size(); ++dropped_tiles_) {
        const Tile& tile = tensors.tiles[dropped_tiles_];
        if (updated_tiles_ == dropped_tiles_) {
          update_tile(tile, refresh, [&] { updating(updated_tiles_); });
          ++updated_tiles_;
        }
        store_.discard(tile.gradient, runner_.access());
      }
      weight_writes_ = store_.write_count(tensors.whole.weights);
      master_is_set_ = true;
      written_states_ = std::max(written_states_.value_or(0), kernel_->states());
    }
    store_count(count_to_store_);
    set_waiting(false);
  }

  void prefetch_gradient(std::size_t at) {
    store_.prefetch(tensors.tiles[at].gradient, runner_.access());
  }
  void prefetch(std::size_t at) {
    const Tile& tile = tensors.tiles[at];
    prefetch_gradient(at);
    tile.has_master() ? store_.prefetch(tile.master, runner_.state_access())
                      : store_.prefetch(tile.weights, runner_.access());
    for (std::size_t i = 0; i < kernel_->states(); ++i)
      store_.prefetch(tile.states[i], runner_.state_access());
  }

  // After a load ---------------------------------------------------------------------------------

  void cancel_update() {
    if (waits_) set_waiting(false);
  }

  /// Takes its count and its gradient from its tensors. A load that has passed over the count is
  /// of a format that has neither.
  void restore(std::uint64_t steps) {
    const TensorId gradient = tensors.whole.gradient;
    if (count_writes_ == store_.write_count(tensors.count)) {
      store_.discard(tensors.count);
      count_writes_ = store_.write_count(tensors.count);
      drop_gradient();
    } else if (role_of(store_, gradient) == Role::loaded_gradient) {
      set_role(store_, gradient, Role::gradient);
    } else if (holds_zeros([](const Tile& tile) { return tile.gradient; })) {
      drop_gradient();
    }
    stored_count_ = load_count();
    count_ = Kernel<Rule>::from_stored(stored_count_, steps, [&] {
      return holds_zeros([](const Tile& tile) { return tile.states[0]; });
    });
    master_is_set_ =
        tensors.whole.has_master() && steps != 0 && !store_.is_zero(tensors.whole.master);
    written_states_.reset();
  }

 private:
  using Access = typename Store::Access;

  static constexpr std::uint64_t digit_limit = 1 << 24;

  static Access on_host() { return {.record = false, .host = true, .pending = true}; }

  struct Accesses {
    Access shared;  ///< For what the engine uses too.
    Access state;
  };

  struct Leases {
    ReadLease gradient{};
    WriteLease weights{};  ///< The master, if there is one.
    std::array<WriteLease, max_states> states{};
    WriteLease halves{};
  };

  /// The lease that may lose contents comes last, so a failure changes nothing.
  template <class Fetched>
  Leases lease(const Tile& tile, std::size_t states, bool read_halves, const Accesses& access,
               Fetched fetched) {
    Leases leases;
    leases.gradient = store_.read(tile.gradient, access.shared);
    leases.weights = tile.has_master() ? store_.update(tile.master, access.state)
                                       : store_.update(tile.weights, access.shared);
    for (std::size_t i = 0; i < states; ++i)
      leases.states[i] = store_.update(tile.states[i], access.state);
    fetched();
    if (tile.has_master()) {
      leases.halves = read_halves ? store_.update(tile.weights, access.shared)
                                  : store_.overwrite(tile.weights, access.shared);
    }
    return leases;
  }

  template <class Fetched>
  void update_tile(const Tile& tile, bool refresh, Fetched fetched) {
    const Leases leases = lease(tile, kernel_->states(), refresh,
                                {runner_.access(), runner_.state_access()}, fetched);
    const auto floats = [](const WriteLease& of) {
      return reinterpret_cast<float*>(of.view().data());
    };
    TileMemory memory{.weights = floats(leases.weights),
                      .gradients = {leases.gradient.view().data(), leases.gradient.view().dtype()}};
    for (std::size_t i = 0; i < kernel_->states(); ++i) memory.states[i] = floats(leases.states[i]);
    if (tile.has_master()) {
      memory.halves = {leases.halves.view().data(), leases.halves.view().dtype()};
      memory.refresh_master = refresh;
    }
    runner_.update(*kernel_, memory, leases.weights.view().size_bytes() / sizeof(float));
  }

  void set_waiting(bool waits) {
    const auto mark = [&](TensorId id) { store_.set_pending(id, waits); };
    if (has_gradient) tensors.whole.for_each(tensors.state_count, mark);
    mark(tensors.count);
    waits_ = waits;
  }

  void store_count(std::uint64_t value) {
    if (value != stored_count_) {
      const auto lease = store_.overwrite(tensors.count, on_host());
      std::uint64_t rest = value;
      for (float& digit : lease.view().template as<float>()) {
        digit = static_cast<float>(std::exchange(rest, rest / digit_limit) % digit_limit);
      }
      stored_count_ = value;
    }
    count_writes_ = store_.write_count(tensors.count);
  }

  std::uint64_t load_count() {
    if (store_.is_zero(tensors.count)) return 0;
    const auto lease = store_.read(tensors.count, on_host());
    std::uint64_t value = 0, unit = 1;
    for (const double digit : lease.view().template as<float>()) {
      const bool valid = is_finite(digit) && digit >= 0 && digit < double{digit_limit};
      value +=
          std::exchange(unit, unit * digit_limit) * (valid ? static_cast<std::uint64_t>(digit) : 0);
    }
    return value;
  }

  template <class Member>
  bool holds_zeros(Member member) {
    return std::all_of(tensors.tiles.begin(), tensors.tiles.end(), [&](const Tile& tile) {
      if (store_.is_zero(member(tile))) return true;
      const auto lease = store_.read(member(tile), on_host());
      const std::span<const std::byte> bytes = lease.bytes();
      return bytes[0] == std::byte{0} &&
             std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0;
    });
  }

  Store& store_;
  Runner<Store>& runner_;
  std::uint64_t count_ = 0;  ///< Updates of its state, with one that has begun.
  std::uint64_t stored_count_ = 0;
  std::uint64_t count_to_store_ = 0;
  std::shared_ptr<const SquareSum> squares_;
  bool master_is_set_ = false;
  std::optional<std::size_t> written_states_;

  // The store's write counts, as they were when...
  std::optional<std::uint64_t> measured_at_;  ///< `squares_` was taken.
  std::uint64_t weight_writes_ = 0;           ///< The weights were last rounded from the master.
  std::uint64_t count_writes_ = 0;            ///< The count was last known to be its own.

  bool waits_ = false;
  std::optional<Kernel<Rule>> kernel_;
  std::size_t updated_tiles_ = 0;
  std::size_t dropped_tiles_ = 0;  ///< Whose gradient is gone too.
};

}  // namespace spillway::detail
