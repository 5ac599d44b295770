#pragma once

#include <set>

#include <spillway/checkpoint/checkpoint.hpp>

#include "support/store.hpp"

namespace spillway::test {

namespace fs = std::filesystem;

inline constexpr const char* shard_file = "shard-00001-model-00001-of-00001.safetensors";

inline std::string contents(const fs::path& path) {
  std::ifstream in(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(in), {}};
}

inline std::set<std::string> names_in(const fs::path& folder) {
  std::set<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder)) names.insert(entry.path().filename());
  return names;
}

/// Tensors whose every byte tells which version of them this is.
struct Versioned {
  explicit Versioned(StoreOptions options = {.budget = unlimited}, std::int64_t rows = 5)
      : store(std::move(options)) {
    optimizer.add(store.create("w", DType::f32, {rows, 3}));
    optimizer.add(store.create("bïas", DType::bf16, {3}));
    extra = {{store.create("mask", DType::u8, {7})},
             {store.create("count", DType::i64, {})},
             {store.create("none", DType::f16, {0, 2})}};
  }

  template <class Visit>
  void for_each_tile(std::uint64_t version, Visit visit) {
    std::uint64_t count = 100 * version;
    const auto next = [&] { return static_cast<std::byte>(++count % 251); };
    for (const std::vector<TiledTensor>& tensors : {optimizer.tensors(), extra}) {
      for (const TiledTensor& tensor : tensors) {
        if (detail::is_optional(detail::role_of(store, tensor.id))) continue;  // Not in version 1.
        for (const TensorId tile : detail::tiles_of(store, tensor.id, 1000)) visit(tile, next);
      }
    }
  }
  void become(std::uint64_t version) {
    for_each_tile(version, [&](TensorId tile, auto next) {
      const auto lease = store.overwrite(tile);
      std::ranges::generate(lease.bytes(), next);
    });
    optimizer.restore(10 * version);
  }
  bool is(std::uint64_t version) {
    bool same = optimizer.steps() == 10 * version;
    for_each_tile(version, [&](TensorId tile, auto next) {
      const auto lease = store.read(tile);
      for (const std::byte byte : lease.bytes()) same = byte == next() && same;
    });
    return same;
  }

  static TrainingState state(std::uint64_t version) {
    return {version, {UINT64_MAX - version, 77}, {{"note", "a \"quoted\"\nline"}}, 10 * version};
  }
  fs::path save(const fs::path& dir, std::uint64_t version, std::size_t keep = unlimited) {
    become(version);
    return save_checkpoint(store, dir, optimizer, state(version), {keep, extra});
  }
  /// The version that was loaded whole, or 0.
  std::uint64_t load(const fs::path& path) {
    const TrainingState loaded = load_checkpoint(store, path, optimizer, {extra});
    return loaded == state(loaded.step) && is(loaded.step) ? loaded.step : 0;
  }

  TensorStore<> store;
  Optimizer<TensorStore<>, AdamW> optimizer{store, {}};
  std::vector<TiledTensor> extra;
};

}  // namespace spillway::test
