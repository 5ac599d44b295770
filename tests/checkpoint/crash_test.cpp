// Saves and replacements that fail, or are killed, at each of their system calls.
#include <spillway/checkpoint/safetensors.hpp>
#include <spillway/swap/async_swapper.hpp>

#include "checkpoint/versioned.hpp"
#include "support/isolated.hpp"
#include "support/system_calls.hpp"

using namespace spillway;
using namespace spillway::test;

namespace {

enum class Failure { once, for_good, kill };

struct Outcome {
  bool reached = false;  ///< The chosen call was made.
  bool succeeded = false;
  std::string failed_call{};
};

/// Runs `action` until its `nth` call, where `beside` runs and the failure strikes.
template <class Action, class Beside>
Outcome fail_at(std::size_t nth, Failure failure, Action action, Beside beside) {
  Outcome outcome;
  const auto run = [&] {
    std::size_t calls = 0;
    const WatchedCalls watched([&](const SystemCall& call) {
      if (calls++ != nth) return outcome.reached && failure == Failure::for_good ? ENOSPC : 0;
      outcome = {true, false, call.label()};
      beside();
      if (failure == Failure::kill) ::raise(SIGKILL);
      return EIO;
    });
    outcome.succeeded = !error_of(action);
  };
  if (failure != Failure::kill) return run(), outcome;
  const pid_t child = ::fork();
  if (child == 0) ::_exit((run(), outcome.succeeded ? 0 : 1));
  int status = 0;
  ::waitpid(child, &status, 0);
  REQUIRE((status == 0 || (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL)));
  return {status != 0, status == 0};
}

/// The syncs and renames that `action` makes, without their random digits.
template <class Action>
std::vector<std::string> commits_of(Action action) {
  std::vector<std::string> log;
  const WatchedCalls watched([&](const SystemCall& call) {
    const std::string label = call.label();
    if (call.name != "sync" && call.name != "rename") return 0;
    const std::size_t end =
        call.path.filename().native().starts_with('.') ? label.rfind('-') : label.find('#');
    if (log.empty() || log.back() != label.substr(0, end)) log.push_back(label.substr(0, end));
    return 0;
  });
  action();
  return log;
}

TEST_CASE("a save syncs its files and folders before and after it renames") {
  const TempDir dir;
  Versioned model;
  model.save(dir.path() / "state", 1);
  CHECK(commits_of([&] { model.save(dir.path() / "state", 2, 1); }) ==
        std::vector<std::string>{"sync " + std::string(shard_file), "sync manifest.json",
                                 "sync .checkpoint-partial", "rename checkpoint-000002",
                                 "sync state", "rename .checkpoint-retired"});
}

TEST_CASE(
    "a save that fails or is killed at any call, beside a reader and a writer, is whole or "
    "absent") {
  const Failure failure = GENERATE(Failure::once, Failure::for_good, Failure::kill);
  std::set<std::uint64_t> versions;
  int refused_writers = 0;
  for (std::size_t nth = 0;; ++nth) {
    const TempDir dir;
    Versioned().save(dir.path(), 1);
    const auto beside = [&] {
      expect(Versioned().load(dir.path()) != 0);
      const auto error = error_of([&] { return Versioned().save(dir.path(), 7, 1); });
      expect(!error || error->code() == Errc::busy);
      refused_writers += error ? 1 : 0;
    };
    const Outcome outcome =
        fail_at(nth, failure, [&] { return Versioned().save(dir.path(), 2, 1); }, beside);
    INFO("at call " << nth << ' ' << outcome.failed_call);

    const std::uint64_t version = Versioned().load(dir.path());
    versions.insert(version);
    for (const fs::path& path : list_checkpoints(dir.path()).complete)
      CHECK(Versioned().load(path) != 0);
    CHECK(list_checkpoints(dir.path()).incomplete.empty());
    if (outcome.succeeded) CHECK(version == 2);
    if (failure == Failure::once && !outcome.succeeded) CHECK(version != 2);
    if (outcome.failed_call.starts_with("sync") || outcome.failed_call.starts_with("write"))
      CHECK(!outcome.succeeded);

    Versioned().save(dir.path(), 3, 1);
    CHECK(Versioned().load(dir.path()) == 3);
    CHECK(names_in(dir.path()).size() == 1);
    if (!outcome.reached) break;
  }
  CHECK(versions == std::set<std::uint64_t>{1, 2, 7});
  CHECK((failure == Failure::kill || refused_writers > 10));
}

TEST_CASE("a replaced file is old or new after a failure at any call, and leaves no pile behind") {
  const Failure failure = GENERATE(Failure::once, Failure::for_good, Failure::kill);
  const bool by_swapper = GENERATE(false, true);
  const TempDir dir;
  const fs::path path = dir.path() / "file";
  const auto replace = [&](std::uint64_t seed) {
    if (by_swapper) {
      AsyncSwapper<> swapper({.dirs = {dir.path()}, .staging_bytes = 1_MiB});
      const std::vector<std::byte> bytes = random_bytes(5000, seed);
      const ConstTensorView tensor(bytes.data(), DType::u8, {5000});
      return swapper.wait(swapper.swap_out_files({&path, 1}, {&tensor, 1}));
    }
    TensorStore<> store({.budget = unlimited});
    fill(store, store.create("w", DType::u8, {5000}), seed);
    write_safetensors(store, path, {{store.find("w")}});
  };
  const auto holds = [&](std::uint64_t seed) {
    const std::string text = contents(path);
    return text.size() >= 5000 &&
           same_bytes(std::as_bytes(std::span(text)).last(5000), random_bytes(5000, seed));
  };
  replace(0);
  const std::vector<std::string> commits = commits_of([&] { replace(0); });
  REQUIRE(commits.size() >= 2);
  CHECK((commits[0].starts_with("sync") && commits[1] == "rename file"));
  for (std::uint64_t nth = 0, old = 0;; ++nth) {
    const Outcome outcome = fail_at(nth, failure, [&] { replace(nth + 1); }, [] {});
    INFO("at call " << nth << ' ' << outcome.failed_call);
    if (holds(nth + 1)) old = nth + 1;
    CHECK(holds(outcome.succeeded ? nth + 1 : old));
    int with_data = 0;
    for (const auto& entry : fs::directory_iterator(dir.path()))
      with_data += entry.file_size() != 0;
    CHECK(with_data <= 2);
    if (!outcome.reached) break;
  }
  CHECK(names_in(dir.path()) == std::set<std::string>{"file"});
}

TEST_CASE("a save on a full disk is no_space, and the last checkpoint still loads") {
  const TempDir dir;
  const auto fill_up = [&](auto shrink_room) {
    Versioned model({.budget = unlimited}, 20'000);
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
