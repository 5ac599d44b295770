// The tensors that an optimizer keeps for one parameter, and how they are cut into tiles.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include <spillway/optim/detail/arithmetic.hpp>
#include <spillway/optim/detail/roles.hpp>
#include <spillway/optim/detail/runners.hpp>
#include <spillway/optim/options.hpp>
#include <spillway/optim/tiling.hpp>

namespace spillway::detail {

/// The same range of each of a parameter's tensors.
struct Tile {
  TensorId weights{};
  TensorId gradient{};
  TensorId master{};  ///< Of a 16-bit parameter.
  std::array<TensorId, max_states> states{};

  /// Visits those that exist, with only the first `state_count` states.
  template <class Visit>
  void for_each(std::size_t state_count, Visit visit) const {
    visit(weights);
    if (has_master()) visit(master);
    for (std::size_t i = 0; i < state_count; ++i) visit(states[i]);
    visit(gradient);
  }
  bool has_master() const { return master != TensorId(); }
};

template <class Store, class Rule>
class ParameterTensors {
 public:
  static constexpr std::size_t state_count = Kernel<Rule>::state_names.size();
  /// A count is two digits of 24 bits, low first, so that all of an optimizer's state is f32.
  static constexpr std::int64_t count_digits = 2;

  /// Replaces what an optimizer that is gone has left. After a failure, call `erase`.
  void create(Store& store, TensorId weights, const ParameterOptions& options,
              std::size_t tile_bytes, const std::shared_ptr<const void>& owner) {
    const TensorInfo info = store.info(weights);
    const bool sharded = store.local_part(weights).sharded;
    const auto make = [&](TensorId& id, const char* suffix, Role role, const DType& dtype) {
      const std::string name = concat(info.name, '.', suffix);
      id = role == Role::count ? store.create_local(name, dtype, {count_digits})
           : sharded           ? store.create(name, dtype, info.shape)
                               : store.create_local(name, dtype, info.shape);
      set_role(store, id, role);
      store.set_owner(id, owner);
    };
    erase_leftovers(store, weights, info.name);
    whole.weights = weights;
    make(whole.gradient, "grad", Role::gradient, options.gradient_dtype);
    if (info.dtype != DType::f32) make(whole.master, "master", Role::state, DType::f32);
    for (std::size_t i = 0; i < state_count; ++i) {
      make(whole.states[i], Kernel<Rule>::state_names[i], Role::state, DType::f32);
    }
    make(count, Kernel<Rule>::count_name, Role::count, DType::f32);
    asked_rows_ = options.tile_rows;
    asked_bytes_ = tile_bytes;
    cut(store);
  }

  /// Cuts the tiles again if a budget has shrunk. No update may be under way.
  void follow_budget(Store& store) {
    if (room_in(store) < cut_for_bytes_) cut(store);
  }

  void erase(Store& store) const {
    const auto erase_one = [&](TensorId id) {
      if (id != TensorId() && id != whole.weights) store.erase(id);
    };
    whole.for_each(state_count, erase_one);
    erase_one(count);
  }

  /// What the leases of its largest tile take of the budget.
  std::size_t lease_bytes(std::size_t states) const { return base_bytes_ + states * state_bytes_; }
  std::size_t device_bytes(std::size_t states, bool with_state) const {
    const std::size_t arrays = states + (whole.has_master() ? 1 : 0);
    return device_base_bytes_ + (with_state ? arrays * device_state_bytes_ : 0);
  }

  Tile whole;
  TensorId count{};
  std::vector<Tile> tiles;  ///< Of this rank's part.
  std::int64_t tile_rows = 0;
  std::size_t group_elements = 0;  ///< See square_sum.hpp.

 private:
  static void erase_leftovers(Store& store, TensorId weights, const std::string& name) {
    std::vector<TensorId> leftovers;
    const auto look_for = [&](std::string_view suffix) {
      if (!store.contains(concat(name, suffix))) return;
      const TensorId id = store.find(concat(name, suffix));
      if (role_of(store, id) == Role::none) return;
      leftovers.push_back(id);
      if (!store.has_owner(id)) return;
      fail(Errc::invalid_argument, "optimizer: cannot add '", name, "': another optimizer owns '",
           name, suffix, "'; destroy that one first");
    };
    for (const std::string_view suffix : state_suffixes) look_for(suffix);
    for (const std::string_view suffix : optional_suffixes) look_for(suffix);
    if (!leftovers.empty()) store.set_pending(weights, false);
    for (const TensorId id : leftovers) {
      store.set_pending(id, false);
      store.erase(id);
    }
  }

  static std::size_t room_in(const Store& store) {
    const std::size_t host = store.budget_bytes() - store.reserved_bytes();
    if constexpr (runs_on_device<Store>) return std::min(host, store.device_budget_bytes());
    return host;
  }

  /// Tiles are as asked for if the leases of one fit in the budget, and otherwise of the usual
  /// size.
  void cut(Store& store) {
    constexpr std::size_t padding = 8_KiB;
    const Shape shape = store.info(whole.weights).shape;
    const std::size_t room = room_in(store);
    const std::size_t usual = runs_on_device<Store> ? std::min<std::size_t>(room / 32, 64_MiB)
                                                    : default_tile_bytes(store.budget_bytes());
    std::int64_t rows = asked_rows_;
    const std::size_t share = room / (state_count + (whole.has_master() ? 3 : 2));
    const std::size_t most = std::max(usual + padding, share) - padding;
    if (rows == 0) rows = rows_in(asked_bytes_ != 0 ? asked_bytes_ : usual, DType::f32, shape);
    rows = std::clamp<std::int64_t>(shape.rank() == 0 ? 1 : shape[0], 1, rows);
    if (rows > rows_in(most, DType::f32, shape)) rows = rows_in(usual, DType::f32, shape);

    const std::int64_t width = shape.elements(1), group = group_rows(width);
    tile_rows = (rows + group - 1) / group * group;
    const auto piece = static_cast<std::int64_t>(
        std::max(SquareSum::stretch, round_down(usual / sizeof(float), SquareSum::stretch)));
    const bool cuts_rows = DType::f32.bytes(width) > most && width > piece;
    group_elements = cuts_rows ? SquareSum::stretch : static_cast<std::size_t>(group * width);

    tiles.clear();
    base_bytes_ = state_bytes_ = device_base_bytes_ = device_state_bytes_ = 0;
    const auto cut_one = [&](auto member) {
      std::size_t at = 0;
      const auto append = [&](TensorId id) {
        if (at == tiles.size()) tiles.emplace_back();
        member(tiles[at++]) = id;
      };
      for (const TensorId id : local_tiles_of(store, member(whole), tile_rows, group)) {
        if (!cuts_rows) append(id);
        for (std::int64_t first = 0; cuts_rows && first < width; first += piece) {
          append(store.elements(id, first, std::min(width, first + piece)));
        }
      }
    };
    cut_one([](Tile& tile) -> TensorId& { return tile.weights; });
    cut_one([](Tile& tile) -> TensorId& { return tile.gradient; });
    if (whole.has_master()) cut_one([](Tile& tile) -> TensorId& { return tile.master; });
    for (std::size_t i = 0; i < state_count; ++i) {
      cut_one([i](Tile& tile) -> TensorId& { return tile.states[i]; });
    }
    for (const Tile& tile : tiles) {
      std::size_t bytes = 0;
      tile.for_each(0, [&](TensorId id) { bytes += store.footprint(id, {.host = true}); });
      base_bytes_ = std::max(base_bytes_, bytes);
      state_bytes_ = std::max(state_bytes_, store.footprint(tile.states[0], {.host = true}));
      if constexpr (runs_on_device<Store>) {
        device_base_bytes_ = std::max(
            device_base_bytes_, store.footprint(tile.weights) + store.footprint(tile.gradient));
        device_state_bytes_ = std::max(device_state_bytes_, store.footprint(tile.states[0]));
      }
    }
    cut_for_bytes_ = room;
  }

  std::int64_t asked_rows_ = 0;
  std::size_t asked_bytes_ = 0;
  std::size_t cut_for_bytes_ = 0;
  std::size_t base_bytes_ = 0;
  std::size_t state_bytes_ = 0;
  std::size_t device_base_bytes_ = 0;
  std::size_t device_state_bytes_ = 0;
};

}  // namespace spillway::detail
