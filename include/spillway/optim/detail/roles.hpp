// How the tensors that an optimizer makes are told from the user's.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include <spillway/store/types.hpp>

namespace spillway::detail {

/// Kept as the tensor's tag in its store.
enum class Role : std::uint32_t {
  none = 0,
  state = 0x5350'0001,  ///< Moments and masters.
  count,                ///< The same on every rank.
  gradient,
  loaded_gradient,  ///< A checkpoint has just filled it, so it exists even if it is all zeros.
};

constexpr bool is_gradient(Role role) {
  return role == Role::gradient || role == Role::loaded_gradient;
}
/// Whether a checkpoint may lack it, which then means zeros.
constexpr bool is_optional(Role role) { return role == Role::count || is_gradient(role); }

/// What follows a parameter's name, for any rule.
inline constexpr std::array<std::string_view, 4> state_suffixes{".master", ".exp_avg",
                                                                ".exp_avg_sq", ".momentum_buffer"};
inline constexpr std::array<std::string_view, 3> optional_suffixes{".grad", ".missed_steps",
                                                                   ".has_momentum"};

template <class Store>
Role role_of(const Store& store, TensorId id) {
  const auto role = static_cast<Role>(store.tag(id));
  return role >= Role::state && role <= Role::loaded_gradient ? role : Role::none;
}

template <class Store>
void set_role(Store& store, TensorId id, Role role) {
  store.set_tag(id, static_cast<std::uint32_t>(role));
}

}  // namespace spillway::detail
