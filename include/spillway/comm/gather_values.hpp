#pragma once

#include <cstddef>
#include <span>
#include <string_view>
#include <type_traits>
#include <vector>

#include <spillway/comm/communicator.hpp>

namespace spillway {

/// Every rank's `value`, in rank order. Collective, and blocks.
template <Communicator Comm, class T>
  requires std::is_trivially_copyable_v<T> && (!std::is_same_v<T, bool>)
std::vector<T> gather_values(const Comm& comm, const T& value, std::string_view label = {}) {
  std::vector<T> values(static_cast<std::size_t>(comm.size()), value);
  const std::vector<std::size_t> parts(values.size(), sizeof(T));
  const GatherBuffer buffer{std::as_writable_bytes(std::span(values)), parts};
  comm.wait(comm.all_gather({.buffers = {&buffer, 1}, .label = label}));
  return values;
}

}  // namespace spillway
