// The kinds of value that a walk enters, and how to tell that one which it cannot enter holds a
// tensor.
#pragma once

#include <concepts>
#include <cstddef>
#include <functional>
#include <iterator>
#include <memory>
#include <optional>
#include <tuple>
#include <type_traits>
#include <utility>
#include <variant>

#include <boost/hana/accessors.hpp>
#include <boost/hana/adapt_struct.hpp>
#include <boost/hana/concept/struct.hpp>
#include <boost/hana/define_struct.hpp>
#include <boost/hana/unpack.hpp>

#include <spillway/shard/dense_tensor.hpp>
#include <spillway/tree/kwargs.hpp>
#include <spillway/tree/ordered_dict.hpp>

namespace spillway::detail {

template <class T, template <class...> class Template>
inline constexpr bool is_instance = false;
template <template <class...> class Template, class... Arguments>
inline constexpr bool is_instance<Template<Arguments...>, Template> = true;

template <class T>
concept TreeLeaf = std::derived_from<T, DenseTensor> || is_instance<T, BasicTensorView>;

template <class T>
concept OwnsOne = (is_instance<T, std::unique_ptr> || is_instance<T, std::shared_ptr>) &&
                  std::is_class_v<typename T::element_type> && requires(T& pointer) {
                    *pointer;
                    sizeof(typename T::element_type);
                  };

template <class T>
inline constexpr bool is_kwarg = false;
template <detail::Keyword Key, class T>
inline constexpr bool is_kwarg<Kwarg<Key, T>> = true;

template <class T>
using ElementOf = std::iter_value_t<decltype(std::begin(std::declval<T&>()))>;

/// A range that could hold tensors: not one of numbers, nor one of itself, as a path is.
template <class T>
concept RangeOfNodes = requires(T& range) { std::begin(range) != std::end(range); } &&
                       !std::is_arithmetic_v<ElementOf<T>> && !std::same_as<ElementOf<T>, T>;

/// A set or a map whose order differs from one process to another.
template <class T>
concept Unordered =
    requires { typename T::hasher; } ||
    (OwnsOne<typename T::key_type> && (is_instance<typename T::key_compare, std::less> ||
                                       is_instance<typename T::key_compare, std::greater> ||
                                       is_instance<typename T::key_compare, std::owner_less>));

template <class T>
concept ListsItsTypes = is_instance<T, std::optional> || is_instance<T, std::variant> ||
                        is_instance<T, std::tuple> || is_instance<T, std::pair>;

/// A tensor, or something that the walk enters.
template <class T>
concept TreeNode = TreeLeaf<T> || boost::hana::Struct<T>::value || is_kwarg<T> || OwnsOne<T> ||
                   ListsItsTypes<T> || RangeOfNodes<T> || requires { typename T::mapped_type; };

/// Whether a T can hold a tensor within `Depth` levels. The bound ends types that hold themselves.
template <class T, int Depth = 8>
constexpr bool can_hold_tensor();

/// These stand for one member of an aggregate: the first for any, the second for any that holds no
/// tensor.
struct AnyMember {
  template <class T>
  operator T() const;  // NOLINT(google-explicit-constructor)
};
template <int Depth>
struct PlainMember {
  template <class T>
    requires(!can_hold_tensor<T, Depth>())
  operator T() const;  // NOLINT(google-explicit-constructor)
  template <class T>
    requires(can_hold_tensor<T, Depth>())
  operator T() const = delete;
};

template <class T, class Member, std::size_t... Places>
constexpr bool takes_members(std::index_sequence<Places...>) {
  return requires { T{std::declval<std::conditional_t<Places != 0, Member, Member>>()...}; };
}

/// Looks among the first 64 members.
template <class T, int Depth, std::size_t Count = 1, bool Began = false>
constexpr bool aggregate_holds_tensor() {
  constexpr std::make_index_sequence<Count> places;
  constexpr bool fits = takes_members<T, AnyMember>(places);
  if constexpr (Count > 64 || (Began && !fits)) {
    return false;
  } else if constexpr (fits && !takes_members<T, PlainMember<Depth>>(places)) {
    return true;
  } else {
    return aggregate_holds_tensor<T, Depth, Count + 1, fits>();
  }
}

template <int Depth, template <class...> class Template, class... Types>
constexpr bool any_can_hold_tensor(const Template<Types...>*) {
  return (can_hold_tensor<Types, Depth>() || ...);
}

template <class Qualified, int Depth>
constexpr bool can_hold_tensor() {
  using T = std::remove_cvref_t<Qualified>;
  if constexpr (Depth == 0 || !(std::is_class_v<T> || std::is_array_v<T>)) {
    return false;
  } else if constexpr (TreeLeaf<T>) {
    return true;
  } else if constexpr (boost::hana::Struct<T>::value) {
    return boost::hana::unpack(boost::hana::accessors<T>(), [](auto... members) {
      return (can_hold_tensor<decltype(boost::hana::second(members)(std::declval<T&>())),
                              Depth - 1>() ||
              ...);
    });
  } else if constexpr (OwnsOne<T>) {
    return can_hold_tensor<typename T::element_type, Depth - 1>();
  } else if constexpr (ListsItsTypes<T>) {
    return any_can_hold_tensor<Depth - 1>(static_cast<const T*>(nullptr));
  } else if constexpr (RangeOfNodes<T>) {
    return can_hold_tensor<ElementOf<T>, Depth - 1>();
  } else if constexpr (std::is_aggregate_v<T> && std::is_class_v<T>) {
    return aggregate_holds_tensor<T, Depth - 1>();
  } else {
    return false;
  }
}

}  // namespace spillway::detail
