#include <spillway/checkpoint/checkpoint.hpp>

#include <set>

#include <spillway/checkpoint/safetensors.hpp>

#include "support/isolated.hpp"
#include "support/store.hpp"

using namespace spillway;
using namespace spillway::test;

namespace {

namespace fs = std::filesystem;
using Store = TensorStore<>;

constexpr const char* shard = "shard-00001-model-00001-of-00001.safetensors";

std::string contents(const fs::path& path) {
  std::ifstream in(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(in), {}};
}

std::set<std::string> names_in(const fs::path& folder) {
  std::set<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder)) names.insert(entry.path().filename());
  return names;
}

/// Tensors whose every byte tells which version of them this is.
struct Model {
  explicit Model(StoreOptions options = {.budget = unlimited}, std::int64_t rows = 5)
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
    for (const auto& box : detail::boxes_of(store, detail::joined(optimizer.tensors(), extra))) {
      for (const TensorId tile : box.tiles) visit(tile, next);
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

  Store store;
  Optimizer<Store, AdamW> optimizer{store, {}};
  std::vector<TiledTensor> extra;
};

/// Does what the real one does, until a chosen call.
struct FaultyDisk {
  using Real = detail::PosixDisk;
  enum class Failure { once, for_good, kill };

  long open(const fs::path& path, int flags) {
    const long fd = call("open", path, [&] { return Real::open(path, flags); });
    paths[fd] = path;
    return fd;
  }
  long resize(int fd, std::uint64_t bytes) {
    return call("resize", paths[fd], [&] { return Real::resize(fd, bytes); });
  }
  long write(int fd, std::span<const std::byte> bytes) {
    if (++writes % 3 == 0) return -EINTR;
    return call("write", paths[fd],
                [&] { return Real::write(fd, bytes.first(std::min(bytes.size(), most_bytes))); });
  }
  long write_behind(int fd, std::uint64_t settled) {
    return call("write_behind", paths[fd], [&] { return Real::write_behind(fd, settled); });
  }
  long sync(int fd) {
    return call("sync", paths[fd], [] { return 0L; });  // No power fails here, so spare the drive.
  }
  long rename(const fs::path& from, const fs::path& to) {
    return call("rename", to, [&] { return Real::rename(from, to); });
  }
  long make_folder(const fs::path& path) {
    return call("make_folder", path, [&] { return Real::make_folder(path); });
  }
  long remove(const fs::path& path) {
    return call("remove", path, [&] { return Real::remove(path); });
  }

  template <class Call>
  long call(const char* name, const fs::path& path, Call real) {
    const std::size_t number = log.size();
    log.push_back(detail::concat(name, ' ', path.filename()));
    if (number == fail_at && failure == Failure::kill) ::raise(SIGKILL);
    if (number == fail_at) return -EIO;
    return number > fail_at && failure == Failure::for_good ? -ENOSPC : real();
  }

  std::size_t fail_at = SIZE_MAX;
  Failure failure = Failure::once;
  std::size_t most_bytes = 400;
  std::size_t writes = 0;
  std::vector<std::string> log{};
  std::map<long, fs::path> paths{};
};

void save_through(FaultyDisk& disk, Model& model, const fs::path& dir, std::uint64_t version) {
  model.become(version);
  detail::save(disk, model.store, dir, model.optimizer.tensors(), {.state = Model::state(version)},
               {.keep = 1, .extra_tensors = model.extra});
}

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
  Model saved(small, 60'000);
  const fs::path series = dir.path() / "run" / "state" / "";
  CHECK(saved.save(series, 1).filename() == "checkpoint-000001");
  saved.become(2);  // The checkpoint holds what was there when the save began.

  Model resumed(small, 60'000);
  CHECK(resumed.load(series) == 1);
  CHECK(Model({.budget = unlimited}, 60'000).load(series / "checkpoint-000001") == 1);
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
    return contents(save_checkpoint(store, dir.path() / save, optimizer, state) / shard);
  };
  const std::string straight = run(6, nullptr, "straight");
  for (const std::uint64_t stop : {0U, 3U}) {
    CHECK(run(stop, nullptr, "stopped") != straight);
    CHECK(run(6, "stopped", "stopped") == straight);
  }
}

TEST_CASE("a load names missing, unexpected and mismatched tensors, and changes nothing") {
  const TempDir dir;
  Model().save(dir.path(), 1);
  Model model({.budget = unlimited}, 6);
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
  Model model;
  model.become(1);
  const auto save_list = [&](const TrainingState& state) {
    save_checkpoint(model.store, dir.path(), model.optimizer.tensors(), state,
                    {.extra_tensors = model.extra});
  };
  save_list({.step = 1});
  model.become(2);
  check_error(Errc::mismatch, [&] { model.load(dir.path()); }, "step count");
  CHECK(model.is(2));
  save_list(Model::state(2));
  CHECK(Model().load(dir.path()) == 2);
}

TEST_CASE("a subset loads on request, and leaves the other tensors alone") {
  const TempDir dir;
  Model model;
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
  Model model;
  const fs::path checkpoint = model.save(dir.path(), 1);
  model.become(2);
  for (const char* name : {shard, "manifest.json"}) {
    const std::string whole = contents(checkpoint / name);
    std::fstream file(checkpoint / name, std::ios::in | std::ios::out | std::ios::binary);
    for (std::size_t at = 0; at < whole.size(); at += name == shard ? 1 : 3) {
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

  std::string bytes = contents(checkpoint / shard);
  bytes.back() ^= 1;
  dir.write("checkpoint-000001/" + std::string(shard), bytes);
  check_error(Errc::corrupt, [&] { model.load(dir.path()); }, "'mask'", "checkpoint-000001");
}

TEST_CASE("chunks have the checksums of their bytes, however those arrive") {
  const std::vector<std::byte> data = random_bytes(3000, 1);
  const std::span bytes(data);
  for (const std::size_t size : {0U, 1U, 1000U, 1001U, 3000U}) {
    std::vector<std::uint64_t> expected;
    for (std::size_t at = 0; at == 0 || at < size; at += 1000) {
      expected.push_back(
          detail::checksum(bytes.subspan(at, std::min<std::size_t>(1000, size - at))));
    }
    for (const std::size_t piece : {7U, 500U, 2500U}) {
      detail::ChunkChecksums sums(1000);
      for (std::size_t at = 0; at < size; at += piece) {
        sums.add(bytes.subspan(at, std::min(piece, size - at)));
      }
      CHECK(sums.all() == expected);
    }
  }
  CHECK(detail::checksum_chunk_bytes(0) == 64_KiB);
  CHECK(detail::checksum_chunk_bytes(1024_GiB) == 4_MiB);
}

TEST_CASE("a later format is refused by its version") {
  const TempDir dir;
  dir.write("manifest.json", R"({"format": "spillway-checkpoint", "version": 2})");
  check_error(Errc::bad_format, [&] { Model().load(dir.path()); }, "version 2", "newer");
}

TEST_CASE("the stored checkpoint of version 1 loads, and is still what a save writes") {
  const fs::path stored = fs::path(SPILLWAY_TESTS_DIR "/checkpoint/stored") / "version-1";
  CHECK(Model().load(stored) == 3);
  const TempDir dir;
  const fs::path fresh = Model().save(dir.path(), 3);
  for (const char* name : {shard, "manifest.json"}) {
    CHECK(contents(fresh / name) == contents(stored / name));
  }
}

TEST_CASE("the newest complete checkpoint is the one that loads") {
  const TempDir dir;
  Model model;
  std::vector<fs::path> paths;
  for (const std::uint64_t version : {9U, 2U, 3U, 4U, 5U}) {
    paths.push_back(model.save(dir.path(), version));
  }
  dir.write("checkpoint-notes/keep.txt", "mine");
  fs::remove(paths[4] / "manifest.json");
  fs::remove(paths[3] / shard);
  fs::resize_file(paths[2] / shard, 100);
  CHECK(list_checkpoints(dir.path()).complete == std::vector{paths[0], paths[1]});
  CHECK(list_checkpoints(dir.path()).incomplete == std::vector{paths[2], paths[3], paths[4]});
  CHECK(model.load(dir.path()) == 2);
  check_error(Errc::io, [&] { model.load(paths[3]); }, shard);
  check_error(Errc::corrupt, [&] { model.load(paths[2]); }, "has 100 bytes");

  const fs::path newest = model.save(dir.path(), 6, 2);
  CHECK(list_checkpoints(dir.path()).complete == std::vector{paths[1], newest});
  CHECK(contents(dir.path() / "checkpoint-notes" / "keep.txt") == "mine");
}

TEST_CASE("a manifest that is cut off anywhere is passed over, and a damaged one is not") {
  const TempDir dir;
  Model model;
  model.save(dir.path(), 1);
  const fs::path newest = model.save(dir.path(), 2);
  std::string text = contents(newest / "manifest.json");
  for (std::size_t size = text.size(); size-- != 0;) {
    fs::resize_file(newest / "manifest.json", size);
    INFO(size);
    REQUIRE(detail::is_incomplete(newest));
    if (size == text.size() / 2) CHECK(model.load(dir.path()) == 1);
  }
  text[text.size() - 2] = ']';
  dir.write("checkpoint-000002/manifest.json", text);
  check_error(Errc::corrupt, [&] { model.load(dir.path()); }, "checkpoint-000002");
}

TEST_CASE("a save syncs its files and folders before and after it renames") {
  const TempDir dir;
  Model model;
  FaultyDisk disk;
  save_through(disk, model, dir.path() / "state", 1);
  disk.log.clear();
  save_through(disk, model, dir.path() / "state", 2);
  std::erase_if(disk.log, [](const std::string& call) {
    return !call.starts_with("sync") && !call.starts_with("rename");
  });
  CHECK(disk.log == std::vector<std::string>{"sync " + std::string(shard), "sync manifest.json",
                                             "sync .checkpoint-partial", "rename checkpoint-000002",
                                             "sync state", "rename .checkpoint-retired"});
}

TEST_CASE("a save that fails or is killed at any call leaves the old or the new checkpoint") {
  using Failure = FaultyDisk::Failure;
  const Failure failure = GENERATE(Failure::once, Failure::for_good, Failure::kill);
  std::set<std::uint64_t> outcomes;
  for (std::size_t call = 0;; ++call) {
    INFO("at call " << call);
    const TempDir dir;
    FaultyDisk sound;
    FaultyDisk disk{.fail_at = call, .failure = failure};
    const auto save = [&](FaultyDisk& through, std::uint64_t version) {
      Model model;
      return error_of([&] { save_through(through, model, dir.path(), version); });
    };
    REQUIRE(!save(sound, 1));

    std::optional<Error> error;
    int status = 0;
    if (failure != Failure::kill) {
      error = save(disk, 2);
    } else if (const pid_t child = ::fork(); child != 0) {
      ::waitpid(child, &status, 0);
    } else {
      ::_exit(save(disk, 2) ? 1 : 0);
    }
    REQUIRE((status == 0 || WIFSIGNALED(status)));

    const std::uint64_t version = Model().load(dir.path());
    outcomes.insert(version);
    for (const fs::path& path : list_checkpoints(dir.path()).complete)
      CHECK(Model().load(path) != 0);
    CHECK(list_checkpoints(dir.path()).incomplete.empty());
    if (!error && status == 0) CHECK(version == 2);
    if (failure == Failure::once && call < disk.log.size()) {
      const std::string& failed = disk.log[call];
      CHECK(error.has_value() != (failed.starts_with("remove") || failed.ends_with("retired")));
      if (error) CHECK(version == 1);
      if (failed.starts_with("sync")) CHECK(std::ranges::count(disk.log, failed) == 1);
    }

    REQUIRE(!save(sound, 3));
    CHECK(Model().load(dir.path()) == 3);
    CHECK(names_in(dir.path()).size() == 1);
    if (status == 0 && disk.log.size() <= (failure == Failure::kill ? 0 : call)) break;
  }
  CHECK(outcomes == std::set<std::uint64_t>{1, 2});
}

TEST_CASE("a file that is replaced is old or new after a failure at any call") {
  const TempDir dir;
  const std::vector<std::byte> fresh(17_MiB, std::byte{'n'});  // Enough to be written behind.
  for (std::size_t call = 0;; ++call) {
    const fs::path path = dir.write("file", "old");
    FaultyDisk disk{.fail_at = call, .most_bytes = 9_MiB};
    const auto error = error_of([&] {
      detail::replace_file(disk, path, [&](auto& file) {
        file.claim(fresh.size());
        file.append(fresh);
      });
    });
    const auto renamed = std::ranges::find(disk.log, "rename file") - disk.log.begin();
    CHECK(fs::file_size(path) == (call > static_cast<std::size_t>(renamed) ? fresh.size() : 3));
    CHECK(names_in(dir.path()).size() == 1);
    REQUIRE(error.has_value() == (call < disk.log.size()));
    if (error) continue;
    CHECK(std::ranges::count(disk.log, "write_behind .file.partial") == 1);
    break;
  }
}

TEST_CASE("200 saves that keep two leave descriptors and disk use flat") {
  const TempDir dir;
  Model model;
  model.save(dir.path(), 1, 2);
  const std::size_t descriptors = names_in("/proc/self/fd").size();
  for (std::uint64_t version = 2; version <= 200; ++version) model.save(dir.path(), version, 2);
  CHECK(names_in("/proc/self/fd").size() == descriptors);
  CHECK(names_in(dir.path()) == std::set<std::string>{"checkpoint-000199", "checkpoint-000200"});
  CHECK(model.load(dir.path() / "checkpoint-000199") == 199);
  check_error(Errc::invalid_argument, [&] { model.save(dir.path(), 1, 0); }, "keep is 0");
}

TEST_CASE("two saves in one folder do not mix") {
  const TempDir dir;
  detail::PosixDisk disk;
  const detail::PendingCheckpoint first(disk, dir.path());
  check_error(Errc::busy, [&] { Model().save(dir.path(), 1); }, "another save");
  CHECK(fs::exists(first.folder()));
}

TEST_CASE("a save on a full disk is no_space, and the last checkpoint still loads") {
  const TempDir dir;
  const auto fill_up = [&](auto shrink_room) {
    Model model({.budget = unlimited}, 20'000);
    model.save(dir.path(), 1);
    shrink_room();
    expect_error(Errc::no_space, [&] { model.save(dir.path(), 2, 1); });
    expect(model.load(dir.path()) == 1 && names_in(dir.path()).size() == 1);
  };
  isolated("a private tmpfs", [&] {
    mount_private(dir.path(), "tmpfs", "size=1m");
    fill_up([] {});
  });
  isolated("a file-size limit", [&] { fill_up([] { limit(RLIMIT_FSIZE, 100'000); }); });
}

}  // namespace
