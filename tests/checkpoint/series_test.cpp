// A folder of checkpoints among damage, other programs' files, readers and other writers.
#include <atomic>

#include <spillway/checkpoint/safetensors.hpp>
#include <spillway/checkpoint/sharded.hpp>

#include "checkpoint/versioned.hpp"
#include "support/isolated.hpp"
#include "support/system_calls.hpp"

using namespace spillway;
using namespace spillway::test;

namespace {

using Names = std::set<std::string>;

TEST_CASE("pruning removes only what a save wrote") {
  const TempDir dir;
  const TempDir elsewhere;
  Versioned model;
  dir.write("checkpoint-100000/model.safetensors", "a Trainer's");
  dir.write("checkpoint-000007/manifest.json", R"({"by": "another program"})");
  dir.write("checkpoint-000008", "a file");
  dir.write(".checkpoint-partial/notes.txt", "mine");
  fs::create_directory_symlink(model.save(elsewhere.path(), 9), dir.path() / "checkpoint-000009");
  const fs::path annotated = model.save(dir.path(), 1, 2);
  dir.write(annotated.filename() / "eval.json", "mine");
  model.save(dir.path(), 2, 2);
  const std::vector kept{model.save(dir.path(), 3, 2), model.save(dir.path(), 4, 2)};

  CHECK(contents(dir.path() / "checkpoint-100000/model.safetensors") == "a Trainer's");
  CHECK(names_in(dir.path() / "checkpoint-000007") == Names{"manifest.json"});
  CHECK(contents(dir.path() / "checkpoint-000008") == "a file");
  CHECK(contents(dir.path() / ".checkpoint-partial/notes.txt") == "mine");
  CHECK(names_in(annotated) == Names{"eval.json"});
  CHECK(model.load(dir.path() / "checkpoint-000009") == 9);
  CHECK(list_checkpoints(dir.path()).complete ==
        std::vector{dir.path() / "checkpoint-000009", kept[0], kept[1]});
  CHECK(list_checkpoints(dir.path()).incomplete.empty());
  dir.write("checkpoint-200000/optimizer.pt", "a Trainer's");
  CHECK(model.load(dir.path()) == 4);
}

TEST_CASE("a damaged newest checkpoint is an error that names the one before") {
  const TempDir dir;
  Versioned model;
  const fs::path older = model.save(dir.path(), 1);
  const fs::path newest = model.save(dir.path(), 2);
  const int damage = GENERATE(0, 1, 2, 3, 4, 5);
  CAPTURE(damage);
  if (damage == 0) fs::resize_file(newest / shard_file, 100);
  if (damage == 1 || damage == 5) fs::remove(newest / "manifest.json");
  if (damage == 2 || damage == 5) fs::remove(newest / shard_file);
  if (damage == 3) fs::resize_file(newest / "manifest.json", 300);
  if (damage == 4) fs::resize_file(newest / "manifest.json", 0);
  model.become(3);
  const Errc code = damage == 2 ? Errc::io : Errc::corrupt;
  check_error(code, [&] { model.load(dir.path()); }, newest.native(), older.native());
  check_error(code, [&] { list_sharded(dir.path()); }, older.native());
  CHECK(model.is(3));
  CHECK(list_checkpoints(dir.path()).complete == std::vector{older});
  CHECK(list_checkpoints(dir.path()).incomplete == std::vector{newest});
  CHECK(model.load(older) == 1);

  // A loop that resumes where there is a complete one must not start afresh.
  fs::remove_all(older);
  CHECK(list_checkpoints(dir.path()).complete == std::vector{newest});
  check_error(code, [&] { model.load(dir.path()); }, "no whole one");
  model.save(dir.path(), 4, 1);
  CHECK(model.load(dir.path()) == 4);
  CHECK(fs::exists(newest));
}

TEST_CASE("a loop that is given one checkpoint's path does not start afresh") {
  const TempDir dir;
  const fs::path saved = Versioned().save(dir.path(), 1);
  CHECK(list_checkpoints(saved).complete == std::vector{saved});
  CHECK(list_checkpoints(saved).incomplete.empty());
  fs::remove(saved / GENERATE(as<std::string>(), "manifest.json", shard_file));
  CHECK(list_checkpoints(saved).complete == std::vector{saved});
  CHECK(list_checkpoints(saved).incomplete == std::vector{saved});
}

TEST_CASE("a manifest that is cut off anywhere is listed as incomplete") {
  const TempDir dir;
  const fs::path saved = Versioned().save(dir.path(), 1);
  for (auto size = fs::file_size(saved / "manifest.json"); size-- != 0;) {
    fs::resize_file(saved / "manifest.json", size);
    INFO(size);
    REQUIRE(list_checkpoints(dir.path()).incomplete.size() == 1);
  }
}

TEST_CASE("our shards do not load without their manifest") {
  const TempDir dir;
  const fs::path lost = dir.path() / "copy";
  const fs::path stored = SPILLWAY_TESTS_DIR "/checkpoint/stored/version-1";
  fs::copy(GENERATE(true, false) ? stored : Versioned().save(dir.path(), 1), lost);
  fs::remove(lost / "manifest.json");
  Versioned model;
  const auto parts = parts_of(SingleProcess(), model.store, model.extra);
  check_error(
      Errc::corrupt,
      [&] { load_sharded(SingleProcess(), model.store, lost, parts, {.subset = true}); },
      "manifest.json is missing");
  check_error(Errc::corrupt, [&] { list_safetensors(lost); }, "manifest.json is missing");
  CHECK(list_safetensors(lost / shard_file).tensors.size() >= 5);
}

TEST_CASE("a manifest of brackets is refused in little memory") {
  const TempDir dir;
  dir.write("manifest.json", std::string(10_MiB, GENERATE('[', '{', '\n')));
  isolated("", [&] {
    Versioned model;
    const std::size_t before = peak_resident_bytes();
    expect_error(Errc::bad_format, [&] { model.load(dir.path()); });
    expect(peak_resident_bytes() - before < 32_MiB);
  });
}

TEST_CASE("nothing is taken from a manifest that fails its checksum") {
  const TempDir dir;
  std::string text = contents(Versioned().save(dir.path(), 1) / "manifest.json");
  dir.write("manifest.json", text.insert(text.size() - 2, " "));
  int tensors = 0;
  const detail::ManifestVisitor count{.tensor = [&](auto&, auto&) { ++tensors; }};
  check_error(Errc::corrupt, [&] { detail::read_manifest(dir.path(), count); }, "checksum");
  CHECK(tensors == 0);
}

TEST_CASE("a save that keeps all opens no older checkpoint") {
  const TempDir dir;
  Versioned model;
  for (std::uint64_t version = 1; version <= 5; ++version) model.save(dir.path(), version);
  int opened = 0;
  const WatchedCalls watched([&](const SystemCall& call) {
    opened += call.path.native().find("/checkpoint-0") != std::string::npos && call.name == "open";
    return 0;
  });
  model.save(dir.path(), 6);
  CHECK(opened == 0);
}

TEST_CASE("each save has a new name, creates its files anew, and locks a regular file") {
  // Other machines remember names, and do not see a folder's lock. No such mount is made here.
  const TempDir dir;
  Names folders;
  int locks = 0;
  const WatchedCalls watched([&](const SystemCall& call) {
    if (call.name == "mkdir") CHECK(folders.insert(call.path).second);
    if (call.name == "lock") CHECK((++locks, fs::is_regular_file(call.path)));
    if (call.name == "open" && call.path.filename() == shard_file && (call.flags & O_CREAT) != 0) {
      CHECK((call.flags & O_EXCL) != 0);
    }
    // SMB refuses to rename a folder whose files are open.
    if (call.name == "rename") CHECK(open_files_under(dir.path() / ".checkpoint-partial") == 0);
    return 0;
  });
  for (const std::uint64_t version : {1U, 2U}) Versioned().save(dir.path(), version);
  CHECK(folders.size() == 2);
  CHECK(locks != 0);
}

TEST_CASE("a child that is forked during a save does not hold its lock") {
  const TempDir dir;
  pid_t child = -1;
  {
    const WatchedCalls watched([&](const SystemCall& call) {
      if (child < 0 && call.label() == "sync manifest.json") child = ::fork();
      while (child == 0) ::pause();
      return 0;
    });
    Versioned().save(dir.path(), 1);
  }
  REQUIRE(child > 0);
  CHECK(!error_of([&] { return Versioned().save(dir.path(), 2); }));
  ::kill(child, SIGKILL);
  ::waitpid(child, nullptr, 0);
}

TEST_CASE("a child that outlives a killed run does not hold its lock") {
  const TempDir dir;
  isolated("a private tmpfs", [&] {
    mount_private(dir.path(), "tmpfs", "size=1m");
    std::array<int, 2> until_the_end{};
    expect(::pipe(until_the_end.data()) == 0);
    const pid_t run = ::fork();
    if (run == 0) {
      const RunLock lock(dir.path());
      ::close(until_the_end[1]);
      if (char none = 0; ::fork() == 0)
        ::_exit(static_cast<int>(::read(until_the_end[0], &none, 1)));
      ::raise(SIGKILL);
    }
    ::waitpid(run, nullptr, 0);
    const RunLock next(dir.path());
  });
}

TEST_CASE("a lock keeps others out on overlayfs, as in a container") {
  const TempDir dir;
  isolated("a private overlayfs", [&] {
    mount_private(dir.path(), "tmpfs", "size=1m");
    fs::current_path(dir.path());
    for (const char* name : {"lower", "upper", "work", "run"}) fs::create_directory(name);
    mount_private("run", "overlay", "lowerdir=lower,upperdir=upper,workdir=work");
    for (int turn = 0; turn < 2; ++turn) {
      const RunLock first("run");
      expect_error(Errc::busy, [] { const RunLock second("run"); });
    }
  });
}

TEST_CASE("a load that a save overtakes at any call gets a whole checkpoint") {
  const TempDir dir;
  Versioned writer;
  const bool lists = GENERATE(false, true);
  for (std::uint64_t nth = 0, calls = 1; nth < calls; ++nth) {
    writer.save(dir.path(), 1, 1);
    calls = 0;
    const WatchedCalls watched([&](const SystemCall&) {
      if (calls++ == nth) writer.save(dir.path(), 2, 1);
      return 0;
    });
    INFO(nth);
    if (!lists) CHECK(Versioned().load(dir.path()) != 0);
    if (!lists) continue;
    const CheckpointListing listing = list_checkpoints(dir.path());
    CHECK((!listing.complete.empty() && listing.incomplete.empty()));
  }
}

TEST_CASE("loads beside a writer that keeps one each get a whole checkpoint") {
  const TempDir dir;
  Versioned writer;
  writer.save(dir.path(), 1, 1);
  std::atomic<bool> done = false;
  const std::jthread saving([&] {
    for (unsigned i = 0; i < seed_count(60); ++i) writer.save(dir.path(), 2 + i, 1);
    done = true;
  });
  for (Versioned reader; !done;) {
    REQUIRE(!list_checkpoints(dir.path()).complete.empty());
    REQUIRE(reader.load(dir.path()) != 0);
  }
}

TEST_CASE("what is logged to closed standard streams stays out of a checkpoint") {
  const TempDir dir;
  isolated("", [&] {
    for (const int fd : {0, 1, 2}) ::close(fd);
    {
      const WatchedCalls watched([](const SystemCall&) {
        for (const int fd : {0, 1, 2}) expect(::write(fd, "a log line\n", 11) < 0);
        return 0;
      });
      Versioned({.budget = 512_KiB, .swap_dirs = {dir.path()}}, 30'000).save(dir.path(), 1);
    }
    Versioned model({.budget = unlimited, .swap_dirs = {dir.path()}}, 30'000);
    expect(model.load(dir.path()) == 1);
    for (const int fd : {0, 1, 2}) expect(::fcntl(fd, F_GETFD) < 0);
  });
}

TEST_CASE("200 saves that keep two leave descriptors and disk use flat") {
  const TempDir dir;
  Versioned model;
  model.save(dir.path(), 1, 2);
  const std::size_t descriptors = names_in("/proc/self/fd").size();
  for (std::uint64_t version = 2; version <= 200; ++version) model.save(dir.path(), version, 2);
  CHECK(names_in("/proc/self/fd").size() == descriptors);
  CHECK(names_in(dir.path()) == Names{"checkpoint-000199", "checkpoint-000200"});
  CHECK(model.load(dir.path() / "checkpoint-000199") == 199);
  check_error(Errc::invalid_argument, [&] { model.save(dir.path(), 1, 0); }, "keep is 0");
}

}  // namespace
