// File systems and limits that do not do what they seem to.
#include <sys/mman.h>

#include "support/faulty_io.hpp"
#include "support/isolated.hpp"
#include "support/store.hpp"
#include "support/swapper.hpp"
#include "support/system_calls.hpp"

using namespace spillway;
using namespace spillway::test;

namespace {

namespace fs = std::filesystem;

/// For an isolated child: runs a shell script in `dir`, with mounts that end with the child.
void set_up(const fs::path& dir, const char* script) {
  own_mounts();
  const std::string command =
      detail::concat("exec >/dev/null 2>&1; set -e; mkdir m; PATH=$PATH:/sbin; ", script);
  skip_unless(::chdir(dir.c_str()) == 0 && std::system(command.c_str()) == 0);
}

std::size_t cached_bytes(const fs::path& path) {
  const std::size_t size = fs::file_size(path), page = detail::page_bytes();
  const int fd = ::open(path.c_str(), O_RDONLY, 0);
  void* const mapping = ::mmap(nullptr, size, PROT_READ, MAP_SHARED, fd, 0);
  std::vector<unsigned char> pages(size / page + 1);
  expect(::mincore(mapping, size, pages.data()) == 0);
  ::munmap(mapping, size);
  ::close(fd);
  return page *
         static_cast<std::size_t>(std::ranges::count_if(pages, [](int p) { return (p & 1) != 0; }));
}

/// Swaps 96 MiB out and in, after which little of it may be in the page cache.
void expect_bounded_cache(DirectIo policy) {
  AsyncSwapper<> swapper({.dirs = {"m"}, .io = {.direct = policy}});
  const auto value = random_bytes(4_MiB, 1);
  for (int key = 0; key < 24; ++key) swapper.swap_out(std::to_string(key), value);
  swapper.flush();
  expect(cached_bytes(swap_file_in("m")) <= 32_MiB);
  for (int key = 0; key < 24; ++key) expect(holds(swapper, std::to_string(key), value));
  expect(swapper.stats().io.buffered && cached_bytes(swap_file_in("m")) <= 32_MiB);
}

/// Every tensor whose write was accepted must still be there when the disk has refused some.
void expect_nothing_lost(const fs::path& dir) {
  TensorStore<> store({.budget = 32_MiB, .swap_dirs = {dir}, .io = {.direct = DirectIo::never}});
  std::uint64_t made = 0;
  const auto error = error_of([&] {
    for (; made < 40; ++made)
      fill(store, store.create(std::to_string(made), DType::u8, {4_MiB}), made);
    store.flush();
  });
  expect(error && error->code() == Errc::no_space);
  while (made-- > 0) {
    expect(holds(store, store.find(std::to_string(made)), made));
    store.erase(store.find(std::to_string(made)));
  }
}

TEST_CASE("a write that the disk refuses later is not taken for done", "[large]") {
  const TempDir dir;
  isolated("a thin disk needs the root, a loop device and mkfs.ext4", [&] {
    set_up(dir.path(),
           "mkdir t; mount -t tmpfs -o size=64m none t; truncate -s 1G t/disk; "
           "mkfs.ext4 -q -O ^has_journal t/disk; mount -o loop,errors=continue t/disk m");
    expect_nothing_lost("m");
  });
}

TEST_CASE("an injected write-back error fails the write, and the memory is kept") {
  const TempDir dir;
  isolated("", [&] {
    const WatchedCalls watched([syncs = 0](const SystemCall& call) mutable {
      return call.name == "sync" && ++syncs > 3 ? ENOSPC : 0;
    });
    expect_nothing_lost(dir.path());
  });
}

TEST_CASE("direct I/O that a file system would ignore is known to be buffered", "[large]") {
  const TempDir dir;
  isolated("data=journal needs the root, a loop device and mkfs.ext4", [&] {
    set_up(dir.path(),
           "truncate -s 400M disk; mkfs.ext4 -q -b 4096 disk; mount -o loop,data=journal disk m");
    expect_error(Errc::io, [] {
      return AsyncSwapper<>({.dirs = {"m"}, .io = {.direct = DirectIo::require}});
    });
    expect_bounded_cache(DirectIo::prefer);
  });
}

TEST_CASE("the page cache stays bounded through overlayfs", "[large]") {
  const TempDir dir;
  isolated("overlayfs needs the root, a loop device and mkfs.ext4", [&] {
    set_up(dir.path(),
           "truncate -s 400M disk; mkfs.ext4 -q -b 4096 disk; mkdir b; mount -o loop disk b; mkdir "
           "b/l b/u b/w; "
           "mount -t overlay -o lowerdir=b/l,upperdir=b/u,workdir=b/w none m");
    expect_bounded_cache(DirectIo::never);
  });
}

TEST_CASE("on btrfs the quota holds, and a compressed file is known to be buffered", "[large]") {
  const TempDir dir;
  isolated("btrfs needs the root, a loop device and mkfs.btrfs", [&] {
    set_up(dir.path(),
           "truncate -s 1G disk; mkfs.btrfs -q disk; mount -o loop,compress-force=zlib disk m; "
           "yes | head -c 64M >m/model; sync -f m");
    drop_from_cache("m/model");
    TensorStore<> store({.budget = 16_MiB});
    const TensorId model = store.attach("model", DType::u8, {16, 4_MiB}, "m/model", 0);
    for (int row = 0; row < 16; ++row) store.read(store.rows(model, row, row + 1)).release();
    expect(store.stats().io.buffered && cached_bytes("m/model") <= 32_MiB);

    const auto before = fs::space("m").available;
    AsyncSwapper<> swapper({.dirs = {"m"}, .disk_quota_bytes = 64_MiB});
    for (std::uint64_t round = 0; round < 300; ++round) {
      const std::uint64_t key = round < 12 ? round : round * 7 % 12;
      swapper.wait(swapper.swap_out(
          std::to_string(key),
          random_bytes(round % 3 == 0 ? 4_MiB : 1_MiB + 8_KiB * (round % 50), round)));
    }
    expect(std::system("sync -f m") == 0 && before - fs::space("m").available <= 66_MiB);
  });
}

TEST_CASE("buffered writes work where no more threads may start") {
  const TempDir dir;
  fs::permissions(dir.path(), fs::perms::all);
  isolated("an ordinary user is needed", [&] {
    skip_unless(::chdir(dir.path().c_str()) == 0 && (::getuid() != 0 || ::setuid(65534) == 0));
    AsyncSwapper<> swapper({.dirs = {"."}, .io = {.direct = DirectIo::never}});
    limit(RLIMIT_NPROC, 1);
    const auto value = random_bytes(5_MiB, 1);
    swapper.wait(swapper.swap_out("k", value));
    expect(holds(swapper, "k", value));
    const auto error = error_of([] { return AsyncSwapper<>({.dirs = {"."}}); });
    expect(error && std::string_view(error->what()).find("RLIMIT_NPROC") != std::string_view::npos);
  });
}

TEST_CASE("a key reads its old value only once its own failure has been named") {
  const TempDir dir;
  AsyncSwapper<> swapper({.dirs = {dir.path()}, .disk_quota_bytes = 3_MiB});
  const auto old = random_bytes(1_MiB, 1), fresh = random_bytes(2_MiB, 2);
  for (const char* key : {"first", "second"}) swapper.wait(swapper.swap_out(key, old));
  for (const char* key : {"first", "second"}) swapper.swap_out(key, fresh, borrow);
  const auto error = error_of([&] { swapper.flush(); });
  REQUIRE(error.has_value());
  for (const char* key : {"first", "second"}) {
    const bool named = std::string_view(error->what()).find(key) != std::string_view::npos;
    CHECK(named == !error_of([&] { return holds(swapper, key, old); }));
  }
}

TEST_CASE("assigning some I/O options leaves the depth at its default") {
  const TempDir dir;
  FaultPlan plan;
  AsyncSwapper<FaultyIo> swapper({.dirs = {dir.path()}, .io = {.request_bytes = 32_MiB}},
                                 FaultyIo(plan));
  const detail::Pages memory(32_MiB);
  swapper.wait(swapper.swap_out("k", memory.bytes(), borrow));
  CHECK(plan.seen().size() == 1);
}

}  // namespace
