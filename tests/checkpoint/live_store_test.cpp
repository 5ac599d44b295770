// Saving from, and attaching to, a store that is full or in use.
#include <thread>

#include <spillway/checkpoint/safetensors.hpp>

#include "support/isolated.hpp"
#include "support/system_calls.hpp"
#include "versioned.hpp"

using namespace spillway;
using namespace spillway::test;

TEST_CASE("a tensor that is written during a save fails it, and the older one stays") {
  const TempDir dir;
  Versioned model;
  model.save(dir.path(), 1);
  const fs::path file = dir.write("model.safetensors", "old");
  const WatchedCalls watched([&](const SystemCall& call) {
    if (call.name == "write") model.store.update(model.extra[0].id).release();
    return 0;
  });
  check_error(Errc::busy, [&] { return model.save(dir.path(), 2, 1); }, "another thread wrote");
  check_error(
      Errc::busy, [&] { write_safetensors(model.store, file, model.extra); },
      "another thread wrote");
  CHECK(contents(file) == "old");
  CHECK(Versioned().load(dir.path()) == 1);
}

TEST_CASE("a load that meets a lease changes nothing") {
  const TempDir dir;
  TensorStore<> store({.budget = 1_MiB});
  const std::vector<TiledTensor> tensors{{store.create("a", DType::u8, {100})},
                                         {store.create("b", DType::u8, {100})}};
  save_checkpoint(store, dir.path(), tensors);
  for (const TiledTensor& tensor : tensors) fill(store, tensor.id, 1);
  const auto lease = store.read(store.rows(tensors[1].id, 90, 100));
  check_error(Errc::busy, [&] { load_checkpoint(store, dir.path(), tensors); }, "'b'", "leased");
  for (const TiledTensor& tensor : tensors) CHECK(holds(store, tensor.id, 1));
}

TEST_CASE("a row that is larger than the budget is saved and loaded") {
  const TempDir dir;
  const auto bytes = random_bytes(4_MiB, 1);
  TensorStore<> store({.budget = 1_MiB, .swap_dirs = {dir.path()}});
  const Shape shape{1, 1, 1024, 1024};
  const TensorId id = store.attach("mask", DType::f32, shape, dir.write("raw", bytes), 0);
  write_safetensors(store, dir.path() / "out.safetensors", {{id}});
  CHECK(contents(dir.path() / "out.safetensors").ends_with(contents(dir.path() / "raw")));
  const fs::path saved = save_checkpoint(store, dir.path() / "run", {TiledTensor{id}});
  store.discard(id);
  load_checkpoint(store, saved, {TiledTensor{id}});
  std::vector<std::byte> found(bytes.size());
  store.copy_out(id, found);
  CHECK(found == bytes);
}

TEST_CASE("a store whose swap is full can still be saved") {
  const TempDir dir;
  TensorStore<> store({.budget = 1_MiB, .swap_dirs = {dir.path()}, .disk_quota_bytes = 1_MiB});
  std::vector<TiledTensor> tensors;
  check_error(Errc::no_space, [&] {
    for (std::size_t i = 0;; ++i) {
      const TensorId id = store.create(std::to_string(i), DType::u8, {248_KiB});
      fill(store, id, i);
      tensors.push_back({id});
    }
  });
  TensorStore<> other({.budget = 1_MiB});
  attach_safetensors(other, save_checkpoint(store, dir.path() / "run", tensors));
  for (std::size_t i = 0; i < tensors.size(); ++i)
    CHECK(holds(other, other.find(std::to_string(i)), i));
}

TEST_CASE("a file that is replaced while it is attached gives one version or an error") {
  const TempDir dir;
  const fs::path path = dir.path() / "model.safetensors", next = dir.path() / "next";
  TensorStore<> source({.budget = 1_MiB});
  const std::vector<TiledTensor> tensors{{source.create("a", DType::u8, {100})},
                                         {source.create("b", DType::u8, {100})}};
  for (int nth = 0; nth < 4; ++nth) {
    for (const std::uint64_t version : {1U, 2U}) {
      for (const TiledTensor& tensor : tensors) fill(source, tensor.id, version);
      write_safetensors(source, version == 1 ? path : next, tensors);
    }
    TensorStore<> store({.budget = 1_MiB});
    int opens = 0;
    const WatchedCalls watched([&](const SystemCall& call) {
      if (call.name == "open" && call.path == path && opens++ == nth) fs::rename(next, path);
      return 0;
    });
    const auto error = error_of([&] { return attach_safetensors(store, path); });
    CHECK(error.has_value() == (nth == 1));
    if (error) {
      CHECK(store.names().empty());
    } else {
      for (const char* name : {"a", "b"}) CHECK(holds(store, store.find(name), nth == 0 ? 2 : 1));
    }
  }
}

TEST_CASE("an attached checkpoint is checked against its checksums") {
  const TempDir dir;
  TensorStore<> source({.budget = 4_MiB});
  const TensorId id = source.create("w", DType::u8, {1000, 1000});
  fill(source, id, 1);
  const fs::path saved = save_checkpoint(source, dir.path(), {TiledTensor{id}});
  std::string shard = contents(saved / shard_file);
  shard[shard.size() - 500] ^= 1;
  std::ofstream(saved / shard_file, std::ios::binary) << shard;
  TensorStore<> store({.budget = 4_MiB});
  attach_safetensors(store, saved, {.prefix = "old/"});
  const TensorId attached = store.find("old/w");
  CHECK(holds(store, store.rows(attached, 0, 500), 1));
  check_error(
      Errc::corrupt, [&] { return store.read(store.rows(attached, 999, 1000)); }, shard_file);
  check_error(Errc::corrupt, [&] { return store.read(attached); });
}

TEST_CASE("1,100 shards load under 1,024 descriptors, and one that we replace stays readable") {
  isolated("", [] {
    const TempDir dir;
    const auto name = [](std::size_t i) {
      return detail::concat("model-", std::to_string(100'001 + i).substr(1),
                            "-of-01100.safetensors");
    };
    for (std::size_t i = 0; i < 1100; ++i) {
      std::string header =
          detail::concat(R"({"t)", i, R"(":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}})");
      header.resize(120, ' ');
      dir.write(name(i), std::string("\x78\0\0\0\0\0\0\0", 8) + header + static_cast<char>(i));
    }
    limit(RLIMIT_NOFILE, 1024);
    TensorStore<> store({.budget = 1_MiB});
    attach_safetensors(store, dir.path());
    write_safetensors(store, dir.path() / name(999), {{store.find("t0")}});
    for (std::size_t i = 0; i < 1100; ++i) {
      expect(
          holds(store, store.find(detail::concat('t', i)), std::array{static_cast<std::byte>(i)}));
    }
  });
}
