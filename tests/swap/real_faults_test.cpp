// Faults that the kernel really gives.
#include <sys/syscall.h>

#include "support/isolated.hpp"
#include "support/store.hpp"
#include "support/swapper.hpp"

using namespace spillway;
using namespace spillway::test;

namespace {

/// Fills a swapper and a store until there is no room, and then shows that nothing was lost.
void run_out_of_room(const std::filesystem::path& dir) {
  {
    AsyncSwapper<> swapper({.dirs = {dir}, .io = {.allow_swap_in_memory = true}});
    const auto value = random_bytes(1_MiB, 1);
    int stored = 0;
    expect_error(Errc::no_space, [&] {
      for (; stored < 100; ++stored) swapper.wait(swapper.swap_out(std::to_string(stored), value));
    });
    expect(stored >= 5);
    expect_error(Errc::no_space,
                 [&] { swapper.wait(swapper.swap_out("0", random_bytes(1_MiB, 2))); });
    for (int key = 0; key < stored; ++key) expect(holds(swapper, std::to_string(key), value));
    swapper.erase("1");
    swapper.wait(swapper.swap_out("again", value));
    expect(holds(swapper, "again", value));
  }
  TensorStore<> store({.budget = 3_MiB, .swap_dirs = {dir}, .io = {.allow_swap_in_memory = true}});
  std::uint64_t stored = 0;
  expect_error(Errc::no_space, [&] {
    for (; stored < 100; ++stored)
      fill(store, store.create(std::to_string(stored), DType::u8, {1_MiB}), stored);
  });
  while (stored-- > 0) {  // Those in memory first, which makes room for the others.
    expect(holds(store, store.find(std::to_string(stored)), stored));
    store.erase(store.find(std::to_string(stored)));
  }
}

}  // namespace

TEST_CASE("a full disk loses nothing") {
  const TempDir dir;
  isolated("a full disk needs a mount namespace", [&] {
    mount_private(dir.path(), "tmpfs", "size=6m");
    run_out_of_room(dir.path());
  });
}

TEST_CASE("a file-size limit loses nothing, and raises no signal") {
  const TempDir dir;
  isolated("", [&] {
    limit(RLIMIT_FSIZE, 5_MiB + 100);
    run_out_of_room(dir.path());
  });
}

TEST_CASE("a file-size limit that is lowered under a claimed file fails the write") {
  const TempDir dir;
  isolated("", [&] {
    AsyncSwapper<> swapper({.dirs = {dir.path()}});
    const auto value = random_bytes(1_MiB, 1);
    swapper.wait(swapper.swap_out("k", value));
    limit(RLIMIT_FSIZE, 1_MiB + 5000);
    expect_error(Errc::no_space,
                 [&] { swapper.wait(swapper.swap_out("k", random_bytes(1_MiB, 2))); });
    expect(holds(swapper, "k", value));
  });
}

TEST_CASE("a read-only folder is refused at once") {
  const TempDir dir;
  isolated("a read-only folder needs a mount namespace", [&] {
    mount_private(dir.path(), "tmpfs", "size=1m", MS_RDONLY);
    expect(error_of([&] { return AsyncSwapper<>({.dirs = {dir.path()}}); })->os_error() == EROFS);
  });
}

TEST_CASE("a swap folder in memory is refused, unless it is meant") {
  const TempDir dir;
  const char* type = GENERATE("tmpfs", "ramfs");
  isolated("a folder in memory needs a mount namespace", [&] {
    mount_private(dir.path(), type, "");
    expect_error(Errc::invalid_argument, [&] { return AsyncSwapper<>({.dirs = {dir.path()}}); });
    expect_error(Errc::invalid_argument,
                 [&] { return TensorStore<>({.budget = 8_MiB, .swap_dirs = {dir.path()}}); });
    AsyncSwapper<> swapper({.dirs = {dir.path()}, .io = {.allow_swap_in_memory = true}});
    const auto value = random_bytes(100'001, 1);
    swapper.swap_out("k", value);
    expect(holds(swapper, "k", value));
    expect(swapper.stats().io.swap_in_memory && !swapper.stats().io.fallbacks.empty());
    if (type != std::string_view("ramfs")) return;  // It refuses direct I/O at open.
    expect(swapper.stats().io.buffered);
    expect_error(Errc::io, [&] {
      return AsyncSwapper<>({.dirs = {dir.path()}, .io = {.direct = DirectIo::require}});
    });
  });
}

TEST_CASE("where seccomp refuses io_uring, threads move the same bytes") {
  const TempDir dir;
  const unsigned call = GENERATE(unsigned{SYS_io_uring_setup}, unsigned{SYS_io_uring_enter});
  isolated("refusing io_uring needs seccomp", [&] {
    forbid(call);
    AsyncSwapper<> swapper({.dirs = {dir.path()}});
    const auto value = random_bytes(1_MiB + 1, 1);
    swapper.swap_out("k", value);
    expect(holds(swapper, "k", value));
    const IoStats stats = swapper.stats().io;
    expect(stats.backend == "threads" && stats.fallbacks.at(0).starts_with("io_uring"));
  });
}

TEST_CASE("a 64 MiB pool works for an ordinary user who may lock 64 KiB") {
  const TempDir dir;
  std::filesystem::permissions(dir.path(), std::filesystem::perms::all);
  isolated("an ordinary user is needed", [&] {
    expect(::chdir(dir.path().c_str()) == 0);
    limit(RLIMIT_MEMLOCK, 64_KiB);
    skip_unless(::getuid() != 0 || ::setuid(65534) == 0);
    AsyncSwapper<> swapper({.dirs = {"."}, .staging_bytes = 64_MiB});
    const auto value = random_bytes(70_MiB, 1);
    swapper.swap_out("k", value);
    expect(holds(swapper, "k", value));
  });
}

TEST_CASE("destruction waits for what is in flight") {
  const TempDir dir;
  const detail::Pages source(32_MiB);
  const detail::Pages destination(32_MiB);
  fill_random(source.bytes(), 1);
  Ticket outlives;
  {
    AsyncSwapper<> swapper({.dirs = {dir.path()}});
    swapper.swap_out("k", source.bytes(), borrow);
    outlives = swapper.swap_in("k", destination.bytes());
    swapper.swap_out("held back", source.bytes().first(10));
  }
  CHECK(same_bytes(destination.bytes(), source.bytes()));
  {
    TensorStore<> store({.budget = 64_MiB, .swap_dirs = {dir.path()}});
    const Weights weights(store, dir, std::vector<std::size_t>(16, 1_MiB));
    for (const TensorId id : weights.ids) store.prefetch(id);
  }
  CHECK(swap_file_in(dir.path()).empty());
}

TEST_CASE("a tensor over 2 GiB is read at an offset over 4 GiB, and swapped", "[large]") {
  const TempDir dir;
  if (std::filesystem::space(dir.path()).available < 8_GiB ||
      CpuAccelerator().available_bytes() < 6_GiB) {
    return report_skip("a tensor over 2 GiB needs 8 GiB of disk and 6 GiB of memory");
  }
  constexpr std::size_t size = 2_GiB + 4099;
  constexpr std::size_t offset = 4_GiB + 7;
  const auto path = dir.write("sparse", "");
  std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
  constexpr std::array marks{0UL, 1_GiB - 1, 2_GiB - 1, 2_GiB, size - 1};
  for (const std::size_t at : marks) file.seekp(static_cast<std::streamoff>(offset + at)).put('x');
  file.close();
  const auto is_marked = [&](std::span<const std::byte> bytes) {
    return std::all_of(marks.begin(), marks.end(),
                       [&](std::size_t at) { return bytes[at] == std::byte{'x'}; }) &&
           bytes[size - 2] == std::byte{0};
  };

  TensorStore<> store({.budget = 3_GiB});
  const auto lease = store.update(store.attach("large", DType::u8, {size}, path, offset));
  CHECK(is_marked(lease.bytes()));
  AsyncSwapper<> swapper({.dirs = {dir.path()}});
  swapper.swap_out("first", lease.bytes(), borrow);
  swapper.wait(swapper.swap_out("second", lease.bytes(), borrow));  // It ends past 4 GiB.
  swapper.flush();
  for (const std::size_t at : marks) lease.bytes()[at] = std::byte{1};
  swapper.wait(swapper.swap_in("second", lease.bytes()));
  CHECK(is_marked(lease.bytes()));
}
