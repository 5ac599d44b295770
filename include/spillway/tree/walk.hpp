// Finds the tensors in a nested value.
#pragma once

#include <concepts>
#include <cstddef>
#include <iterator>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <variant>

#include <boost/hana/accessors.hpp>
#include <boost/hana/adapt_struct.hpp>
#include <boost/hana/concept/struct.hpp>
#include <boost/hana/define_struct.hpp>
#include <boost/hana/for_each.hpp>
#include <boost/hana/string.hpp>

#include <spillway/shard/dense_tensor.hpp>
#include <spillway/tree/kwargs.hpp>
#include <spillway/tree/ordered_dict.hpp>

namespace spillway {
namespace detail {

template <class T, template <class...> class Template>
inline constexpr bool is_instance = false;
template <template <class...> class Template, class... Arguments>
inline constexpr bool is_instance<Template<Arguments...>, Template> = true;

template <class T>
concept OwnsOne = is_instance<T, std::unique_ptr> && std::is_class_v<typename T::element_type> &&
                  requires(T& pointer) {
                    *pointer;
                    sizeof(typename T::element_type);
                  };

template <class T>
inline constexpr bool is_kwarg = false;
template <detail::Keyword Key, class T>
inline constexpr bool is_kwarg<Kwarg<Key, T>> = true;

/// A range that could hold tensors: not one of numbers, nor one of itself, as a path is.
template <class T>
concept RangeOfNodes =
    requires(T& range) { std::begin(range) != std::end(range); } &&
    !std::is_arithmetic_v<std::iter_value_t<decltype(std::begin(std::declval<T&>()))>> &&
    !std::same_as<std::iter_value_t<decltype(std::begin(std::declval<T&>()))>, T>;

/// A tensor, or something that the walk enters.
template <class T>
concept TreeNode = std::derived_from<T, DenseTensor> || is_instance<T, BasicTensorView> ||
                   boost::hana::Struct<T>::value || is_kwarg<T> || is_instance<T, std::optional> ||
                   OwnsOne<T> || is_instance<T, std::variant> || is_instance<T, OrderedDict> ||
                   requires { typename T::mapped_type; } || RangeOfNodes<T> ||
                   is_instance<T, std::tuple> || is_instance<T, std::pair>;

template <class Visit>
class TreeWalker {
 public:
  explicit TreeWalker(Visit& visit) : visit_(visit) {}

  template <class Node>
  void walk(Node& node) {
    using T = std::remove_const_t<Node>;
    namespace hana = boost::hana;
    if constexpr (std::derived_from<T, DenseTensor> || is_instance<T, BasicTensorView>) {
      visit_(std::string_view(path_), node);
    } else if constexpr (hana::Struct<T>::value) {
      hana::for_each(hana::accessors<T>(), [&](auto member) {
        this->enter(hana::first(member).c_str(), hana::second(member)(node));
      });
    } else if constexpr (is_kwarg<T>) {
      walk(node.value);
    } else if constexpr (is_instance<T, std::optional> || OwnsOne<T>) {
      if (node) walk(*node);
    } else if constexpr (is_instance<T, std::variant>) {
      std::visit([this](auto& held) { this->walk(held); }, node);
    } else if constexpr (is_instance<T, OrderedDict>) {
      for (const auto& item : node) enter(item.first, node.at(item.first));
    } else if constexpr (requires { typename T::mapped_type; }) {
      for (std::size_t index = 0; auto& [key, value] : node) enter(key_name(key, index++), value);
    } else if constexpr (RangeOfNodes<T>) {
      for (std::size_t index = 0; auto& element : node) enter(index++, element);
    } else if constexpr (is_instance<T, std::tuple> || is_instance<T, std::pair>) {
      std::size_t index = 0;
      std::apply([&](auto&... each) { (this->enter(item_name(each, index++), each), ...); }, node);
    }
  }

 private:
  template <class Key>
  static std::string key_name(const Key& key, std::size_t index) {
    if constexpr (std::is_convertible_v<const Key&, std::string_view> || std::is_integral_v<Key>) {
      return concat(key);
    } else {
      return concat(index);
    }
  }

  template <class Item>
  static std::string item_name(const Item&, std::size_t index) {
    if constexpr (is_kwarg<Item>) {
      return concat(Item::key);
    } else {
      return concat(index);
    }
  }

  template <class Name, class Node>
  void enter(const Name& name, Node& child) {
    const std::size_t length = path_.size();
    if (length != 0) path_ += '.';
    append_piece(path_, name);
    walk(child);
    path_.resize(length);
  }

  Visit& visit_;
  std::string path_;
};

}  // namespace detail

/// Calls `visit(path, tensor)` for each DenseTensor or view in `tree`, in order, with paths such as
/// "layers.0.weight". It enters tuples, pairs, Kwargs, optionals, unique_ptrs, variants, maps,
/// other ranges, and structs declared with BOOST_HANA_DEFINE_STRUCT or BOOST_HANA_ADAPT_STRUCT.
/// Anything else, other pointers included, is passed over.
template <class Tree, class Visit>
void for_each_tensor(Tree& tree, Visit visit) {
  detail::TreeWalker<Visit>(visit).walk(tree);
}

}  // namespace spillway
