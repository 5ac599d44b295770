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
    for (const auto& [key, value] : items) {
      if (!insert(key, value)) {
        detail::fail(Errc::invalid_argument, "OrderedDict: the key '", key, "' is given twice");
      }
    }
  }

  /// A key that is already there keeps its place.
  void set(std::string key, T value) {
    if (T* const present = find(key)) {
      *present = std::move(value);
    } else {
      insert(std::move(key), std::move(value));
    }
  }

  /// Returns false, and changes nothing, if the key is already there.
  bool insert(std::string key, T value) {
    const auto [place, added] = places_.try_emplace(key, items_.size());
    if (!added) return false;
    try {
      items_.emplace_back(std::move(key), std::move(value));
    } catch (...) {
      places_.erase(place);
      throw;
    }
    return true;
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

  /// Calls `visit(key, value)` in the sorted order of the keys.
  template <class Visit>
  void for_each_by_key(Visit visit) const {
    for (const auto& [key, place] : places_) visit(key, items_[place].second);
  }

 private:
  std::vector<Item> items_;
  std::map<std::string, std::size_t, std::less<>> places_;
};

/// Renames every key that starts with `old_prefix`, all at once, so that none is renamed twice.
/// Renamed keys move to the end. If one would land on a key that stays, it throws and changes
/// nothing.
template <class T>
void replace_by_prefix(OrderedDict<T>& dict, std::string_view old_prefix,
                       std::string_view new_prefix) {
  if (old_prefix == new_prefix) {
    detail::fail(Errc::invalid_argument, "replace_by_prefix: both prefixes are '", old_prefix,
                 "'; they must differ");
  }
  const auto renamed = [&](const std::string& key) {
    return detail::concat(new_prefix, key.substr(old_prefix.size()));
  };
  for (const auto& item : dict) {
    if (!item.first.starts_with(old_prefix)) continue;
    const std::string key = renamed(item.first);
    if (key.starts_with(old_prefix) || dict.find(key) == nullptr) continue;
    detail::fail(Errc::invalid_argument, "replace_by_prefix: '", item.first, "' would replace '",
                 key, "'; rename that key first");
  }
  OrderedDict<T> result;
  for (const auto& item : dict) {
    if (!item.first.starts_with(old_prefix)) result.set(item.first, std::move(dict.at(item.first)));
  }
  for (const auto& item : dict) {
    if (!item.first.starts_with(old_prefix)) continue;
    result.set(renamed(item.first), std::move(dict.at(item.first)));
  }
  dict = std::move(result);
}

}  // namespace spillway
