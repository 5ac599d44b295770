// Keyword arguments, and their flat form for code that passes only positional ones.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <iterator>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include <boost/hana/ext/std/tuple.hpp>
#include <boost/hana/transform.hpp>

#include <spillway/tree/ordered_dict.hpp>

namespace spillway {

namespace detail {

/// A string literal as a template argument.
template <std::size_t Size>
struct Keyword {
  std::array<char, Size> letters{};

  constexpr Keyword(const char (&text)[Size]) { std::copy_n(text, Size, letters.begin()); }
  constexpr std::string_view view() const { return {letters.data(), Size - 1}; }
};

}  // namespace detail

template <detail::Keyword Key, class T>
struct Kwarg {
  static constexpr std::string_view key = Key.view();
  T value;

  friend bool operator==(const Kwarg&, const Kwarg&) = default;
};

/// `kwarg<"mask">(mask)`
template <detail::Keyword Key, class T>
constexpr Kwarg<Key, T> kwarg(T value) {
  return {std::move(value)};
}

template <detail::Keyword... Keys>
struct KwargKeys {
  static constexpr std::array<std::string_view, sizeof...(Keys)> names{Keys.view()...};

  static constexpr std::size_t index_of(std::string_view name) {
    return static_cast<std::size_t>(std::find(names.begin(), names.end(), name) - names.begin());
  }
};

namespace detail {

template <detail::Keyword... Keys>
constexpr bool distinct_keys() {
  [[maybe_unused]] std::size_t index = 0;
  return ((KwargKeys<Keys...>::index_of(Keys.view()) == index++) && ...);
}

/// Moves an item out of a tuple, unless it is a reference.
template <std::size_t Index, class Tuple>
constexpr std::tuple_element_t<Index, Tuple>&& take_item(Tuple& tuple) {
  return std::get<Index>(std::move(tuple));
}

}  // namespace detail

/// The value of one of a tuple of Kwargs: `get_kwarg<"mask">(kwargs)`.
template <detail::Keyword Key, detail::Keyword... Keys, class... Values>
constexpr const auto& get_kwarg(const std::tuple<Kwarg<Keys, Values>...>& kwargs) {
  constexpr std::size_t index = KwargKeys<Keys...>::index_of(Key.view());
  static_assert(index < sizeof...(Keys), "spillway: there is no keyword argument of that name");
  return std::get<index>(kwargs).value;
}

/// Returns {the arguments and then the keyword arguments' values as one tuple, their KwargKeys}.
template <class... Args, detail::Keyword... Keys, class... Values>
constexpr auto pack_kwargs(std::tuple<Args...> args, std::tuple<Kwarg<Keys, Values>...> kwargs) {
  static_assert(detail::distinct_keys<Keys...>(), "spillway: a keyword argument is given twice");
  auto values =
      boost::hana::transform(std::move(kwargs), [](auto one) { return std::move(one.value); });
  return std::pair(std::tuple_cat(std::move(args), std::move(values)), KwargKeys<Keys...>());
}

/// The reverse: {a tuple of arguments, a tuple of Kwargs}.
template <class... Flat, detail::Keyword... Keys>
constexpr auto unpack_kwargs(std::tuple<Flat...> flat, KwargKeys<Keys...>) {
  static_assert(sizeof...(Keys) <= sizeof...(Flat), "spillway: there are more keys than arguments");
  static_assert(detail::distinct_keys<Keys...>(), "spillway: a keyword argument is given twice");
  if constexpr (sizeof...(Keys) <= sizeof...(Flat)) {
    constexpr std::size_t positional = sizeof...(Flat) - sizeof...(Keys);
    return [&]<std::size_t... Arg, std::size_t... Key>(std::index_sequence<Arg...>,
                                                       std::index_sequence<Key...>) {
      using All = std::tuple<Flat...>;
      return std::pair(
          std::tuple<std::tuple_element_t<Arg, All>...>(detail::take_item<Arg>(flat)...),
          std::make_tuple(kwarg<Keys>(detail::take_item<positional + Key>(flat))...));
    }(std::make_index_sequence<positional>(), std::make_index_sequence<sizeof...(Keys)>());
  }
}

/// The same for keys that are known only at run time.
template <class T>
std::pair<std::vector<T>, std::vector<std::string>> pack_kwargs(std::vector<T> args,
                                                                OrderedDict<T> kwargs) {
  std::vector<std::string> keys;
  for (const auto& item : kwargs) {
    keys.push_back(item.first);
    args.push_back(std::move(kwargs.at(item.first)));
  }
  return {std::move(args), std::move(keys)};
}

/// A key that is repeated keeps its first place and its last value.
template <class T>
std::pair<std::vector<T>, OrderedDict<T>> unpack_kwargs(std::vector<T> flat,
                                                        const std::vector<std::string>& keys) {
  if (keys.size() > flat.size()) {
    detail::fail(Errc::invalid_argument, "unpack_kwargs: ", keys.size(), " keys for ", flat.size(),
                 " arguments; pass what pack_kwargs returned");
  }
  const auto first = flat.end() - std::ssize(keys);
  OrderedDict<T> kwargs;
  for (auto value = first; const std::string& key : keys) kwargs.set(key, std::move(*value++));
  flat.erase(first, flat.end());
  return {std::move(flat), std::move(kwargs)};
}

}  // namespace spillway
