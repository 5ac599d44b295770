#include <spillway/checkpoint/checkpoint.hpp>

#include <set>

#include <spillway/checkpoint/safetensors.hpp>
#include <spillway/checkpoint/sharded.hpp>

#include "checkpoint/versioned.hpp"
#include "support/isolated.hpp"
#include "support/system_calls.hpp"

using namespace spillway;
using namespace spillway::test;

namespace {

using Store = TensorStore<>;

/// What this process has asked of read(2) and its kin, from the page cache or not.
struct ReadCounts {
  ReadCounts() {
    std::string skipped;
    std::ifstream("/proc/self/io") >> skipped >> bytes >> skipped >> skipped >> skipped >> calls;
  }
  std::size_t bytes = 0;
  std::size_t calls = 0;
};

TEST_CASE("a written safetensors file attaches with the same bytes") {
  const TempDir dir;
  Store store({.budget = 512_KiB, .swap_dirs = {dir.path()}});
  std::vector<TiledTensor> tensors;
  for (const auto& [name, dtype] : detail::safetensors::dtype_names) {
    tensors.push_back({store.create(name, dtype, {4, 3})});
    fill(store, tensors.back().id, tensors.size());
  }
  const TensorId large = store.create("large", DType::u8, {40, 50'001});
  for (int row = 0; row < 40; ++row) fill(store, store.rows(large, row, row + 1), 9);
  tensors.push_back({large});
  write_safetensors(store, dir.path() / "out.safetensors", tensors, {{"by", "me"}});
  CHECK(store.stats().peak_bytes <= 512_KiB);
  CHECK(names_in(dir.path()) == std::set<std::string>{"out.safetensors"});

  Store other({.budget = unlimited});
  const SafetensorsListing listing = attach_safetensors(other, dir.path() / "out.safetensors");
  CHECK(listing.files[0].metadata == std::map<std::string, std::string>{{"by", "me"}});
  CHECK(holds(other, other.rows(other.find("large"), 39, 40), 9));
  std::uint64_t seed = 0;
  for (const auto& [name, dtype] : detail::safetensors::dtype_names) {
    CHECK(other.info(other.find(name)).dtype == dtype);
    CHECK(holds(other, other.find(name), ++seed));
  }
  for (const SafetensorsEntry& entry : listing.tensors) {
    CHECK((entry.dtype.block_elements() > 1 || entry.offset % entry.dtype.block_bytes() == 0));
  }

  // Over the very file that the tensors are attached from.
  write_safetensors(other, dir.path() / "out.safetensors", {{other.find("large")}});
  CHECK(holds(other, other.rows(other.find("large"), 7, 8), 9));
  CHECK(list_safetensors(dir.path() / "out.safetensors").tensors.size() == 1);
}

TEST_CASE("what safetensors cannot hold is refused, and the old file stays") {
  const TempDir dir;
  const fs::path path = dir.write("out.safetensors", "old");
  Store store({.budget = unlimited});
  const auto refused = [&](const std::vector<TiledTensor>& tensors, const char* words) {
    check_error(
        Errc::invalid_argument, [&] { write_safetensors(store, path, tensors); }, "out.safetensors",
        words);
  };
  const TensorId plain = store.create("w", DType::f32, {2});
  refused({{plain}, {plain}}, "'w' is listed twice");
  refused({{store.create("q", DType("q4_0", 32, 18), {32})}}, "q4_0");
  refused({{store.create("__metadata__", DType::u8, {1})}}, "reserves");
  refused({{store.create("\xFF", DType::u8, {1})}}, "UTF-8");
  check_error(Errc::io, [&] { write_safetensors(store, dir.path() / "no" / "x", {}); }, "no/x");
  CHECK(contents(path) == "old");
  CHECK(names_in(dir.path()).size() == 1);
}

TEST_CASE("a checkpoint larger than the budget is saved and resumed") {
  const TempDir dir;
  const StoreOptions small{.budget = 512_KiB, .swap_dirs = {dir.path()}};
  Versioned saved(small, 60'000);
  const fs::path series = dir.path() / "run" / "state" / "";
  CHECK(saved.save(series, 1).filename() == "checkpoint-000001");
  saved.become(2);  // The checkpoint holds what was there when the save began.

  Versioned resumed(small, 60'000);
  CHECK(resumed.load(series) == 1);
  CHECK(Versioned({.budget = unlimited}, 60'000).load(series / "checkpoint-000001") == 1);
  CHECK(std::max(saved.store.stats().peak_bytes, resumed.store.stats().peak_bytes) <= 512_KiB);
  fs::remove_all(series);
  CHECK(resumed.is(1));
  check_error(Errc::io, [&] { resumed.load(series); }, "there is none");
}

TEST_CASE("a resumed run has the bits of one that never stopped") {
  const TempDir dir;
  const auto run = [&](std::uint64_t last_step, const char* resume, const char* save) {
    Store store({.budget = unlimited});
    Optimizer optimizer(store, AdamW{.learning_rate = 0.01});
    const TensorId gradient = optimizer.add(store.create("w", DType::bf16, {50}));
    Generator random(5);
    if (resume != nullptr) {
      random.set_state(load_checkpoint(store, dir.path() / resume, optimizer).generator);
    }
    while (optimizer.steps() < last_step) {
      std::array<float, 50> term{};
      for (float& value : term) value = static_cast<float>(random() % 100) - 50;
      store.accumulate(gradient, {term.data(), DType::f32, {50}}, ReduceOp::sum);
      optimizer.begin_step();
      check_error(
          Errc::invalid_argument, [&] { save_checkpoint(store, dir.path(), optimizer); },
          "finish_step");
      optimizer.finish_step();
    }
    const TrainingState state{.step = last_step, .generator = random.state()};
    return contents(save_checkpoint(store, dir.path() / save, optimizer, state) / shard_file);
  };
  const std::string straight = run(6, nullptr, "straight");
  for (const std::uint64_t stop : {0U, 3U}) {
    CHECK(run(stop, nullptr, "stopped") != straight);
    CHECK(run(6, "stopped", "stopped") == straight);
  }
}

TEST_CASE("a load names missing, unexpected and mismatched tensors, and changes nothing") {
  const TempDir dir;
  Versioned().save(dir.path(), 1);
  Versioned model({.budget = unlimited}, 6);
  model.extra[0] = {model.store.create("fresh", DType::u8, {7})};
  model.store.erase(model.extra[1].id);
  model.extra[1] = {model.store.create("count", DType::u64, {})};
  model.become(2);
  check_error(
      Errc::mismatch, [&] { model.load(dir.path()); }, "missing: 'fresh'", "unexpected: 'mask'",
      "'w' (saved as F32[5,3], wanted as F32[6,3])", "'count' (saved as I64[], wanted as U64[])");
  CHECK(model.is(2));
}

TEST_CASE("an optimizer loads only what has a step count, which a list can carry too") {
  const TempDir dir;
  Versioned model;
  model.become(1);
  const auto save_list = [&](const TrainingState& state) {
    save_checkpoint(model.store, dir.path(), model.optimizer.tensors(), state,
                    {.extra_tensors = model.extra});
  };
  save_list({.step = 1});
  model.become(2);
  check_error(Errc::mismatch, [&] { model.load(dir.path()); }, "step count");
  CHECK(model.is(2));
  save_list(Versioned::state(2));
  CHECK(Versioned().load(dir.path()) == 2);
}

TEST_CASE("a subset loads on request, and leaves the other tensors alone") {
  const TempDir dir;
  Versioned model;
  model.save(dir.path(), 1);
  model.become(2);
  const auto load_extras = [&](bool subset) {
    return load_checkpoint(model.store, dir.path(), model.extra, {.subset = subset});
  };
  check_error(Errc::mismatch, [&] { load_extras(false); }, "unexpected: 'b");
  CHECK(load_extras(true).optimizer_steps == 10U);
  CHECK(!model.is(1));
  load_checkpoint(model.store, dir.path(), model.optimizer, {.subset = true});
  CHECK(model.is(1));
}

TEST_CASE("a bit flipped anywhere in a checkpoint is found before anything changes") {
  const TempDir dir;
  Versioned model;
  const fs::path checkpoint = model.save(dir.path(), 1);
  model.become(2);
  for (const char* name : {shard_file, "manifest.json"}) {
    const std::string whole = contents(checkpoint / name);
    std::fstream file(checkpoint / name, std::ios::in | std::ios::out | std::ios::binary);
    for (std::size_t at = 0; at < whole.size(); at += name == shard_file ? 1 : 3) {
      const auto offset = static_cast<std::streamoff>(at);
      file.seekp(offset).put(static_cast<char>(whole[at] ^ (1 << at % 8))).flush();
      const auto error = error_of([&] { return model.load(checkpoint); });
      INFO(name << " at " << at);
      REQUIRE(error.has_value());
      REQUIRE((error->code() == Errc::corrupt || error->code() == Errc::bad_format));
      file.seekp(offset).put(whole[at]).flush();
    }
  }
  CHECK(model.is(2));

  std::string bytes = contents(checkpoint / shard_file);
  bytes.back() ^= 1;
  dir.write("checkpoint-000001/" + std::string(shard_file), bytes);
  check_error(Errc::corrupt, [&] { model.load(dir.path()); }, "'mask'", "checkpoint-000001");
}

TEST_CASE("a later format is refused by its version") {
  const TempDir dir;
  dir.write("manifest.json", R"({"format": "spillway-checkpoint", "version": 3})");
  check_error(Errc::bad_format, [&] { Versioned().load(dir.path()); }, "version 3", "newer");
}

TEST_CASE("a stored checkpoint of each version loads, and the last is what a save writes") {
  const fs::path stored = SPILLWAY_TESTS_DIR "/checkpoint/stored";
  for (const char* version : {"version-1", "version-2"}) {
    CHECK(Versioned().load(stored / version) == 3);
    CHECK(read_training_state(stored / version) == Versioned::state(3));
  }
  const TempDir dir;
  const fs::path fresh = Versioned().save(dir.path(), 3);
  if (const char* to = std::getenv("SPILLWAY_STORE_CHECKPOINT")) fs::copy(fresh, to);
  for (const char* name : {shard_file, "manifest.json"}) {
    CHECK(contents(fresh / name) == contents(stored / "version-2" / name));
  }
}

TEST_CASE("what could not be read back replaces nothing", "[large]") {
  const TempDir dir;
  const fs::path path = dir.write("out.safetensors", "old");
  Store store({.budget = unlimited});
  check_error(
      Errc::invalid_argument,
      [&] { write_safetensors(store, path, {}, {{"note", std::string(17_MiB, 'x')}}); },
      "read back", "16 MiB");
  CHECK(contents(path) == "old");

  const fs::path kept = save_checkpoint(store, dir.path(), {});
  std::vector<TensorPart> part;
  const Layout layout(DType::u8, {8}, {2}, {Shard{0}});
  std::vector<std::byte> half(layout.local_bytes(0));
  part.push_back({"w", layout, 0, TensorView(half.data(), DType::u8, layout.local_shape(0))});
  check_error(
      Errc::invalid_argument,
      [&] { save_sharded(SingleProcess(), dir.path(), part, {}, {.keep = 1}); },
      "not what the manifest lists");
  CHECK(list_checkpoints(dir.path()).complete == std::vector{kept});
}

TEST_CASE("a tensor that the manifest calls zeros is in no file") {
  const TempDir dir;
  Store store({.budget = unlimited});
  const fs::path saved = save_checkpoint(store, dir.path(), {});
  std::string lines = contents(saved / "manifest.json").substr(detail::manifest_seal(0).size());
  lines.insert(lines.find("\"tensors\":{") + 11,
               R"("z": {"dtype": "U8", "shape": [5], "zeros": true})");
  dir.write(saved.filename() / "manifest.json",
            detail::manifest_seal(detail::checksum(lines)) + lines);
  const TensorId id = store.create("z", DType::u8, {5});
  fill(store, id, 1);
  load_checkpoint(store, saved, {{id}});
  CHECK(holds(store, id, std::vector<std::byte>(5)));
}

TEST_CASE("a replaced file keeps its permissions, whatever the length of its name") {
  const TempDir dir;
  Store store({.budget = unlimited});
  for (const std::string& name :
       {std::string("out"), std::string(250, 'n'), std::string(255, 'n')}) {
    for (const auto permissions : {fs::perms(0600), fs::perms(0666), fs::perms(0640)}) {
      const fs::path path = dir.write(name, "old");
      fs::permissions(path, permissions);
      write_safetensors(store, path, {});
      CHECK(list_safetensors(path).tensors.empty());
      CHECK(fs::status(path).permissions() == permissions);
    }
  }
}

TEST_CASE("a budget that is full, with no swap folder, still saves and loads") {
  const TempDir dir;
  Store store({.budget = Store::budget_for(8_MiB)});
  const std::vector<TiledTensor> tensors{{store.create("w", DType::u8, {32, 256_KiB}), 1}};
  for (int row = 0; row < 32; ++row) fill(store, store.rows(tensors[0].id, row, row + 1), 1);
  save_checkpoint(store, dir.path(), tensors);
  store.discard(tensors[0].id);
  load_checkpoint(store, dir.path(), tensors);
  CHECK(holds(store, store.rows(tensors[0].id, 31, 32), 1));
}

TEST_CASE("a rank's columns are read in few requests, and its rows alone") {
  const TempDir dir;
  const Shape shape{8192, 1024};
  const DenseTensor whole = DenseTensor::allocate(DType::bf16, shape);
  fill_random(whole.view.bytes(), 1);
  const SingleProcess alone;
  save_sharded(alone, dir.path(),
               {{"w", Layout(DType::bf16, shape, {1}, {Replicate{}}), 0, whole.view}});
  for (const int dim : {0, 1}) {
    const Layout layout(DType::bf16, shape, {8}, {Shard{dim}});
    const DenseTensor part = DenseTensor::allocate(DType::bf16, layout.local_shape(3));
    const DenseTensor expected = DenseTensor::allocate(DType::bf16, layout.local_shape(3));
    detail::copy_box(expected.view, {0, 0}, whole.view, layout.box(3).offsets, layout.box(3).sizes);
    const WatchedCalls through_system_calls([](const SystemCall&) { return 0; });
    const ReadCounts before;
    load_sharded(alone, dir.path(), {{"w", layout, 3, part.view}});
    const ReadCounts after;
    CHECK(same_bytes(part.view.bytes(), expected.view.bytes()));
    if (before.calls == 0) return report_skip("this kernel does not count a process's reads");
    CHECK(after.calls - before.calls < 100);
    if (dim == 0) CHECK(after.bytes - before.bytes <= 2 * part.view.size_bytes() + 256_KiB);
  }
}

TEST_CASE("a run's folder has one owner at a time") {
  const TempDir dir;
  const fs::path run = dir.path() / "new" / "run";
  {
    const RunLock first(run);
    check_error(Errc::busy, [&] { const RunLock second(run); }, "another run", run.native());
    CHECK(Versioned().load(Versioned().save(run, 1)) == 1);
  }
  const RunLock again(run);
}

}  // namespace
