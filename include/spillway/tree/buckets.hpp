#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include <spillway/core/tensor_view.hpp>

namespace spillway {

/// Tensors of one type and device that travel as one buffer.
struct TensorBucket {
  std::vector<std::size_t> indices{};
  std::size_t bytes = 0;
  std::size_t limit_bytes = 0;
};

/// Each type and device has one open bucket, which closes after the tensor that makes it reach its
/// limit. The next takes the next limit, and the last limit repeats. Buckets come in the order of
/// their first tensors. No data is read.
inline std::vector<TensorBucket> assign_buckets(std::span<const TensorView> tensors,
                                                std::span<const std::size_t> limits_bytes) {
  if (limits_bytes.empty()) {
    detail::fail(Errc::invalid_argument, "assign_buckets: give at least one limit");
  }
  struct Kind {
    const TensorView* example;
    std::size_t closed = 0;
    std::optional<std::size_t> open{};
  };
  std::vector<Kind> kinds;
  std::vector<TensorBucket> buckets;
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    const TensorView& tensor = tensors[index];
    auto kind = std::find_if(kinds.begin(), kinds.end(), [&](const Kind& other) {
      return other.example->dtype() == tensor.dtype() && other.example->device() == tensor.device();
    });
    if (kind == kinds.end()) kind = kinds.insert(kind, {&tensor});
    if (!kind->open) {
      kind->open = buckets.size();
      buckets.push_back(
          {.limit_bytes = limits_bytes[std::min(kind->closed, limits_bytes.size() - 1)]});
    }
    TensorBucket& bucket = buckets[*kind->open];
    bucket.indices.push_back(index);
    bucket.bytes += tensor.size_bytes();
    if (bucket.bytes >= bucket.limit_bytes) {
      kind->open.reset();
      ++kind->closed;
    }
  }
  return buckets;
}

}  // namespace spillway
