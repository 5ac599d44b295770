#pragma once

#include <cstddef>
#include <functional>
#include <initializer_list>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <spillway/core/error.hpp>

namespace spillway {

/// Values by name, in the order in which the names were first set, like a Python dict.
template <class T>
class OrderedDict {
 public:
  using Item = std::pair<std::string, T>;

  OrderedDict() = default;
  OrderedDict(std::initializer_list<Item> items) {
    for (const auto& [key, value] : items) set(key, value);
  }

  /// A key that is already there keeps its place.
  void set(std::string key, T value) {
    if (T* const present = find(key)) {
      *present = std::move(value);
      return;
    }
    items_.emplace_back(key, std::move(value));
    places_.emplace(std::move(key), items_.size() - 1);
  }

  /// Null if there is no such key.
  const T* find(std::string_view key) const {
    const auto found = places_.find(key);
    return found == places_.end() ? nullptr : &items_[found->second].second;
  }
  T* find(std::string_view key) { return const_cast<T*>(std::as_const(*this).find(key)); }

  const T& at(std::string_view key) const {
    const T* const value = find(key);
    if (value == nullptr) detail::fail(Errc::unknown_tensor, "the dict has no key '", key, '\'');
    return *value;
  }
  T& at(std::string_view key) { return const_cast<T&>(std::as_const(*this).at(key)); }

  std::size_t size() const { return items_.size(); }
  bool empty() const { return items_.empty(); }
  auto begin() const { return items_.begin(); }
  auto end() const { return items_.end(); }

 private:
  std::vector<Item> items_;
  std::map<std::string, std::size_t, std::less<>> places_;
};

/// Renames every key that starts with `old_prefix`, all at once, so that none is renamed twice.
/// Renamed keys move to the end. One that lands on a key that is not renamed replaces its value.
template <class T>
void replace_by_prefix(OrderedDict<T>& dict, std::string_view old_prefix,
                       std::string_view new_prefix) {
  if (old_prefix == new_prefix) {
    detail::fail(Errc::invalid_argument, "replace_by_prefix: both prefixes are '", old_prefix,
                 "'; they must differ");
  }
  OrderedDict<T> result;
  for (const auto& item : dict) {
    if (!item.first.starts_with(old_prefix)) result.set(item.first, std::move(dict.at(item.first)));
  }
  for (const auto& item : dict) {
    if (!item.first.starts_with(old_prefix)) continue;
    result.set(detail::concat(new_prefix, item.first.substr(old_prefix.size())),
               std::move(dict.at(item.first)));
  }
  dict = std::move(result);
}

}  // namespace spillway
