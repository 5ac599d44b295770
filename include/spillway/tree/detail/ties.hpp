// Which tensors share memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <tuple>
#include <vector>

#include <spillway/core/tensor_view.hpp>

namespace spillway::detail {

inline std::uintptr_t start_of(const TensorView& tensor) {
  return reinterpret_cast<std::uintptr_t>(tensor.data());
}
inline std::uintptr_t end_of(const TensorView& tensor) {
  return start_of(tensor) + tensor.size_bytes();
}

/// Tensors that overlap, even by way of others, form a group.
struct Tie {
  std::size_t first = 0;      ///< The group's lowest index: its own, if a tensor is alone.
  std::ptrdiff_t offset = 0;  ///< In bytes, from the start of that one.
  bool covered = false;       ///< It lies inside another, which is not `covered`.
};

inline std::vector<Tie> find_ties(std::span<const TensorView> tensors) {
  std::vector<Tie> ties(tensors.size());
  // By address, and the longest first.
  std::vector<std::tuple<std::uintptr_t, std::size_t, std::size_t>> order;
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    ties[index].first = index;
    // The addresses of empty tensors say nothing, and may coincide on only some ranks.
    const std::size_t bytes = tensors[index].size_bytes();
    if (bytes != 0) order.emplace_back(start_of(tensors[index]), ~bytes, index);
  }
  std::sort(order.begin(), order.end());
  for (auto next = order.begin(); next != order.end();) {
    const auto group = next;
    std::size_t first = tensors.size();
    for (std::uintptr_t end = 0; next != order.end(); ++next) {
      const std::size_t index = std::get<2>(*next);
      if (next != group && start_of(tensors[index]) >= end) break;
      ties[index].covered = end_of(tensors[index]) <= end;
      end = std::max(end, end_of(tensors[index]));
      first = std::min(first, index);
    }
    for (const auto& [start, length, index] : std::span(group, next)) {
      ties[index].first = first;
      ties[index].offset = static_cast<std::ptrdiff_t>(start - start_of(tensors[first]));
    }
  }
  return ties;
}

}  // namespace spillway::detail
