// Short ways to put bytes into a store and to compare what it holds.
#pragma once

#include <algorithm>
#include <vector>

#include <spillway/store/tensor_store.hpp>

#include "support/files.hpp"

namespace spillway::test {

template <class Store>
void fill(Store& store, TensorId id, std::uint64_t seed) {
  const auto lease = store.overwrite(id);
  fill_random(lease.bytes(), seed);
}

template <class Store>
bool holds(Store& store, TensorId id, std::span<const std::byte> expected) {
  const auto lease = store.read(id);
  return detail::is_aligned(lease.bytes().data(), 64) && same_bytes(lease.bytes(), expected);
}

/// Whether it holds what `fill` wrote with this seed.
template <class Store>
bool holds(Store& store, TensorId id, std::uint64_t seed) {
  const auto lease = store.read(id);
  return same_bytes(lease.bytes(), random_bytes(lease.bytes().size(), seed));
}

/// Byte tensors "t0", "t1"... that lie end to end in one file, from an odd offset.
struct Weights {
  template <class Store>
  Weights(Store& store, const TempDir& dir, const std::vector<std::size_t>& sizes) {
    std::vector<std::byte> file(13);
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      const auto& bytes = contents.emplace_back(random_bytes(sizes[i], i));
      file.insert(file.end(), bytes.begin(), bytes.end());
    }
    path = dir.write("weights.bin", file);
    drop_from_cache(path);
    std::uint64_t offset = 13;
    for (const std::size_t size : sizes) {
      ids.push_back(store.attach(detail::concat('t', ids.size()), DType::u8, {size}, path, offset));
      offset += size;
    }
  }

  template <class Store>
  bool check(Store& store, std::size_t i) const {
    return holds(store, ids[i], contents[i]);
  }
  template <class Store>
  bool check_all(Store& store) const {
    bool right = true;
    for (std::size_t i = 0; i < ids.size(); ++i) right = check(store, i) && right;
    return right;
  }

  std::filesystem::path path;
  std::vector<TensorId> ids;
  std::vector<std::vector<std::byte>> contents;
};

}  // namespace spillway::test
