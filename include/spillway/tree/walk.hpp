// Finds the tensors in a nested value.
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <boost/hana/for_each.hpp>
#include <boost/hana/string.hpp>

#include <spillway/tree/detail/key_name.hpp>
#include <spillway/tree/detail/nodes.hpp>

namespace spillway {
namespace detail {

enum class Walk {
  visiting,
  naming,    ///< A tensor whose path does not tell which it is gets refused.
  unsharing  ///< What others own too is copied before it is visited.
};

template <class Visit, Walk Kind = Walk::visiting>
class TreeWalker {
 public:
  explicit TreeWalker(Visit& visit) : visit_(visit) {}

  /// Once, however pointers lead back to it.
  template <class Node>
  void walk_owned(Node& node) {
    const std::pair<const void*, std::size_t> place(std::addressof(node), sizeof(Node));
    if (std::find(inside_.begin(), inside_.end(), place) != inside_.end()) return;
    inside_.push_back(place);
    walk(node);
    inside_.pop_back();
  }

 private:
  template <class Node>
  void walk(Node& node) {
    using T = std::remove_const_t<Node>;
    namespace hana = boost::hana;
    if constexpr (TreeLeaf<T>) {
      if (Kind == Walk::naming && unnamed_ != 0) {
        fail(Errc::invalid_argument, "state_dict: the '?' of '", path_,
             "' is a key with no name, or a place in a set with no fixed order; give the key's "
             "type a to_string, or use another container");
      }
      visit_(std::string_view(path_), node);
    } else if constexpr (hana::Struct<T>::value) {
      hana::for_each(hana::accessors<T>(), [&](auto member) {
        this->enter(hana::first(member).c_str(), hana::second(member)(node));
      });
    } else if constexpr (is_kwarg<T>) {
      walk(node.value);
    } else if constexpr (is_instance<T, std::optional>) {
      if (node) walk(*node);
    } else if constexpr (OwnsOne<T>) {
      if constexpr (Kind == Walk::unsharing && is_instance<T, std::shared_ptr>) {
        if constexpr (can_hold_tensor<T>()) unshare(node);
      } else if (node) {
        walk_owned(*node);
      }
    } else if constexpr (is_instance<T, std::variant>) {
      std::visit([this](auto& held) { this->walk(held); }, node);
    } else if constexpr (is_instance<T, OrderedDict>) {
      for (const auto& item : node) enter(item.first, node.at(item.first));
    } else if constexpr (requires { typename T::mapped_type; }) {
      if constexpr (!std::is_scalar_v<typename T::mapped_type>) walk_map(node);
    } else if constexpr (RangeOfNodes<T> && Unordered<T>) {
      for (auto& element : node) enter_key(std::nullopt, element);
    } else if constexpr (RangeOfNodes<T>) {
      for (std::size_t index = 0; auto& element : node) enter(index++, element);
    } else if constexpr (is_instance<T, std::tuple> || is_instance<T, std::pair>) {
      std::size_t index = 0;
      std::apply([&](auto&... each) { (this->enter(item_name(each, index++), each), ...); }, node);
    } else {
      static_assert(!can_hold_tensor<T>(),
                    "spillway: this struct holds a tensor, but the walk cannot see into it; "
                    "declare its members with BOOST_HANA_DEFINE_STRUCT");
    }
  }

  template <class Map>
  void walk_map(Map& map) {
    if constexpr (Unordered<std::remove_const_t<Map>>) {
      std::vector<
          std::pair<std::optional<std::string>, decltype(std::addressof(map.begin()->second))>>
          items;
      for (auto& [key, value] : map) items.emplace_back(key_name(key), std::addressof(value));
      std::sort(items.begin(), items.end(),
                [](const auto& a, const auto& b) { return a.first < b.first; });
      for (const auto& [name, value] : items) enter_key(name, *value);
    } else {
      for (auto& [key, value] : map) enter_key(key_name(key), value);
    }
  }

  template <class Pointee>
  void unshare(std::shared_ptr<Pointee>& pointer) {
    using T = std::remove_const_t<Pointee>;
    if (!pointer) return;
    auto& [original, copy] = copies_[{pointer.get(), sizeof(T)}];
    if (copy) return void(pointer = std::static_pointer_cast<T>(copy));
    if constexpr (!std::is_const_v<Pointee>) {
      if (pointer.use_count() == 1) return walk_owned(*pointer);
    }
    if constexpr (std::is_copy_constructible_v<T> &&
                  (std::is_final_v<T> || !std::is_polymorphic_v<T>)) {
      const auto made = std::make_shared<T>(*pointer);
      original = std::exchange(pointer, made);
      copy = made;
      walk_owned(*made);
    } else {
      fail(Errc::invalid_argument, "recursive_to: others own '", path_,
           "' too, and it cannot be copied; move its last owner into the call");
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

  template <class Node>
  void enter_key(const std::optional<std::string>& name, Node& child) {
    if (name) return enter(*name, child);
    ++unnamed_;
    enter('?', child);
    --unnamed_;
  }

  Visit& visit_;
  std::string path_;
  std::size_t unnamed_ = 0;  ///< How many steps of the path have no name.
  std::vector<std::pair<const void*, std::size_t>> inside_;
  std::map<std::pair<const void*, std::size_t>,
           std::pair<std::shared_ptr<const void>, std::shared_ptr<void>>>
      copies_;
};

}  // namespace detail

/// Calls `visit(path, tensor)` for each DenseTensor or view in `tree`, in order, with paths such as
/// "layers.0.weight". It enters tuples, pairs, Kwargs, optionals, smart pointers, variants, maps,
/// other ranges, and structs declared with BOOST_HANA_DEFINE_STRUCT or BOOST_HANA_ADAPT_STRUCT.
/// An undeclared aggregate that holds a tensor does not compile. Anything else is passed over.
///
/// A map's key goes into the path if it is text, a number, an enum (as its number), a tuple or a
/// range of those, or has a `to_string`. Any other shows as "?", as does a place in a set with no
/// fixed order. An unordered map is visited in the order of its paths.
template <class Tree, class Visit>
void for_each_tensor(Tree& tree, Visit visit) {
  detail::TreeWalker<Visit>(visit).walk_owned(tree);
}

}  // namespace spillway
