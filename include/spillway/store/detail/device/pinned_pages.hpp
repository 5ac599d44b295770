#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <span>
#include <utility>

#include <spillway/accel/accelerator.hpp>

namespace spillway::detail {

/// An accelerator that cannot pin memory that it did not allocate copies from it as it is.
template <class Acc>
auto pin_if_possible([[maybe_unused]] const Acc& acc,
                     [[maybe_unused]] std::span<std::byte> memory) {
  if constexpr (PinsMemory<Acc>) {
    return acc.pin(memory);
  } else {
    return false;
  }
}

/// A PageRuns' mappings, each of which is pinned whole when a copy first needs it.
template <class Acc>
class PinnedPages {
 public:
  explicit PinnedPages(const Acc& acc) : acc_(acc) {}

  void add(std::span<std::byte> memory) { mappings_[memory.data()].bytes = memory.size(); }

  /// Unpins each mapping that `memory` is part of, so no copy may be running.
  void remove(std::span<std::byte> memory) {
    while (!memory.empty()) {
      const auto found = mapping_of(memory);
      const std::span<std::byte> whole(found->first, found->second.bytes);
      const auto head = static_cast<std::size_t>(memory.data() - whole.data());
      const std::size_t cut = std::min(memory.size(), whole.size() - head);
      mappings_.erase(found);
      if (head != 0) add(whole.first(head));
      if (head + cut != whole.size()) add(whole.subspan(head + cut));
      memory = memory.subspan(cut);
    }
  }

  /// Pins the start of `memory`, and returns how much of it one copy may move.
  std::size_t pin_front(std::span<std::byte> memory) {
    auto& [start, mapping] = *mapping_of(memory);
    if (!mapping.pin) mapping.pin.emplace(pin_if_possible(acc_, {start, mapping.bytes}));
    return std::min(memory.size(), static_cast<std::size_t>(start + mapping.bytes - memory.data()));
  }

 private:
  struct Mapping {
    std::size_t bytes = 0;
    std::optional<decltype(pin_if_possible(std::declval<const Acc&>(), {}))> pin;
  };

  auto mapping_of(std::span<std::byte> memory) {
    return std::prev(mappings_.upper_bound(memory.data()));
  }

  const Acc& acc_;
  std::map<std::byte*, Mapping> mappings_;
};

}  // namespace spillway::detail
