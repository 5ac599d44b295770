#pragma once

#include <spillway/store/tensor_store.hpp>

#include "support/files.hpp"

namespace bench {

/// Seeded bytes that the driver removes, made on first use.
class ModelFile {
 public:
  static constexpr std::size_t bytes = std::size_t{1} << 30;
  const std::filesystem::path path = "model.bin";

  ModelFile() {
    if (!std::filesystem::exists(path)) {
      std::ofstream file(path, std::ios::binary);
      for (std::size_t at = 0; at <= bytes; at += 1 << 20) {
        file.write(reinterpret_cast<const char*>(spillway::test::random_bytes(1 << 20, at).data()),
                   1 << 20);
      }
    }
    spillway::test::drop_from_cache(path);
  }

  /// Tensors of the sizes `size_of(i)`, end to end, and from the start again when the file ends.
  template <class Store, class SizeOf>
  std::vector<spillway::TensorId> attach(Store& store, std::size_t count, SizeOf size_of,
                                         std::size_t first = 0, std::size_t alignment = 64) const {
    std::vector<spillway::TensorId> ids;
    for (std::size_t i = 0, at = 0; i < count; at += size_of(i++)) {
      if (at + size_of(i) > bytes) at = 0;
      ids.push_back(store.attach(std::to_string(i), spillway::DType::u8, {size_of(i)}, path,
                                 first + at, {alignment}));
    }
    return ids;
  }
};

}  // namespace bench
