// Tensors that begin as parts of files.
#include <sys/mman.h>

#include <spillway/store/attach_part.hpp>

#include "support/faulty_io.hpp"
#include "support/isolated.hpp"
#include "support/store.hpp"

using namespace spillway;
using namespace spillway::test;

namespace {

std::size_t cached_pages(const std::filesystem::path& path) {
  const std::size_t bytes = std::filesystem::file_size(path);
  const int file = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  void* const mapped = ::mmap(nullptr, bytes, PROT_NONE, MAP_SHARED, file, 0);
  std::vector<unsigned char> pages((bytes - 1) / detail::page_bytes() + 1);
  ::mincore(mapped, bytes, pages.data());
  ::munmap(mapped, bytes);
  ::close(file);
  return static_cast<std::size_t>(std::ranges::count_if(pages, [](auto page) { return page & 1; }));
}

}  // namespace

TEST_CASE("a tensor is made of extents of several files") {
  const TempDir dir;
  const auto one = random_bytes(30'000, 1), two = random_bytes(30'000, 2);
  const auto first = dir.write("one", one), second = dir.write("two", two);
  TensorStore<> store({.budget = 1_MiB});
  const TensorId id = store.attach("fused", DType::u8, {3, 10'000},
                                   {{second, 77, 10'000}, {first, 0, 0}, {first, 5, 20'000}});
  std::vector expected(&two[77], &two[10'077]);
  expected.insert(expected.end(), &one[5], &one[20'005]);
  CHECK(holds(store, store.rows(id, 1, 2), std::span(one).subspan(5, 10'000)));
  CHECK(holds(store, id, expected));
  CHECK(store.stats().bytes_read == 30'000);

  const auto attach = [&](const std::vector<FileExtent>& extents, std::size_t alignment = 64) {
    return [=, &store] { return store.attach("bad", DType::u8, {100}, extents, {alignment}); };
  };
  check_error(Errc::mismatch, attach({{first, 0, 99}}), "'bad'", "fewer");
  check_error(Errc::mismatch, attach({{first, 0, 2, UINT64_MAX / 2 + 51, 2}}), "more");
  check_error(Errc::invalid_argument, attach({{first, 0, 10, 10, 9}}), "stride");
  check_error(Errc::invalid_argument, attach({{first, 0, 10, 10, 3333}}), "pass the end");
  check_error(Errc::invalid_argument, attach({{first, 0, 100}}, 48), "alignment");
  check_error(Errc::io, attach({{first, 0, 50}, {dir.path() / "absent", 0, 50}}), "absent");
  CHECK(store.names() == std::vector<std::string>{"fused"});
}

TEST_CASE("a rank's part is attached by its layout, read in few requests and never swapped") {
  const TempDir dir;
  const Shape shape = GENERATE(Shape{2000, 24}, Shape{6, 40'000}, Shape{7, 12, 5});
  const auto file = random_bytes(8 + DType::i32.bytes(shape.elements()), 1);
  const auto path = dir.write("whole", file);
  if (GENERATE(false, true)) drop_from_cache(path);
  const Placements placements =
      GENERATE(Placements{Shard{0}, Shard{1}}, Placements{Shard{1}, Replicate{}},
               Placements{StridedShard{1, 3}, Replicate{}});
  const Layout layout(DType::i32, shape, {2, 2}, placements);
  for (int rank = 0; rank < 4; ++rank) {
    const Shape local = layout.local_shape(rank);
    std::vector<std::byte> expected(DType::i32.bytes(local.elements()));
    for (const LayoutPiece& piece : layout.pieces(rank)) {
      detail::Runs runs(DType::i32, {piece.box.sizes, piece.box.offsets, piece.local_offsets},
                        shape, local);
      for (; !runs.ended(); runs.advance(runs.bytes()))
        std::memcpy(&expected[runs.to()], &file[8 + runs.from()], runs.bytes());
    }
    TensorStore<> store({.budget = 2_MiB});
    const TensorId id = attach_part(store, "part", layout, rank, path, 8);
    const std::size_t row_bytes = DType::i32.bytes(local.elements(1));
    CHECK(
        holds(store, store.rows(id, 1, 3), std::span(expected).subspan(row_bytes, 2 * row_bytes)));
    CHECK(holds(store, id, expected));
    CHECK(store.stats().io.requests < 100);
  }
}

TEST_CASE("data at 32 modulo 64 stays where it lands, if that alignment will do") {
  const TempDir dir;
  const auto file = random_bytes(100'000, 1);
  const auto path = dir.write("model", file);
  drop_from_cache(path);
  TensorStore<> store({.budget = 1_MiB});
  const auto lease =
      store.read(store.attach("at 32", DType::u8, {90'000}, path, 96, {.alignment = 32}));
  CHECK(reinterpret_cast<std::uintptr_t>(lease.bytes().data()) % 4096 == 96);
  CHECK(same_bytes(lease.bytes(), std::span(file).subspan(96, 90'000)));
  const auto moved =
      store.read(store.attach("at 8", DType::u8, {90'000}, path, 104, {.alignment = 32}));
  CHECK(detail::is_aligned(moved.bytes().data(), 32));
  CHECK(same_bytes(moved.bytes(), std::span(file).subspan(104, 90'000)));
}

TEST_CASE("what is in the page cache is taken from there, and nothing is added") {
  const TempDir dir;
  const auto file = random_bytes(2_MiB + 13, 1);
  const auto path = dir.write("model", file);
  const DirectIo direct = GENERATE(DirectIo::prefer, DirectIo::never);
  const auto direct_requests = [&] {
    FaultPlan drive;
    std::atomic<int> count = 0;
    drive.set([&](std::size_t, const IoRequest& request) {
      count += (::fcntl(request.fd, F_GETFL) & O_DIRECT) != 0;
      return Fault::none;
    });
    TensorStore<CpuAccelerator, FaultyIo> store({.budget = 4_MiB, .io = {direct}}, FaultyIo(drive));
    CHECK(
        holds(store, store.attach("w", DType::u8, {2_MiB}, path, 13), std::span(file).subspan(13)));
    return count.load();
  };
  drop_from_cache(path);
  if (cached_pages(path) != 0) return report_skip("the page cache of a file system in memory");
  direct_requests();
  CHECK(cached_pages(path) <= 1);
  std::ifstream(path).ignore(4_MiB);
  const std::size_t warm = cached_pages(path);
  CHECK(direct_requests() == 0);
  CHECK(cached_pages(path) == warm);
}

TEST_CASE("a file that is rewritten after the attach is an error") {
  const TempDir dir;
  TensorStore<> store({.budget = 1_MiB});
  const Weights weights(store, dir, {5000, 5000});
  CHECK(weights.check(store, 0));
  dir.write("weights.bin", random_bytes(10'013, 99));
  std::filesystem::last_write_time(
      weights.path, std::filesystem::last_write_time(weights.path) + std::chrono::seconds(1));
  check_error(Errc::io, [&] { return store.read(weights.ids[1]); }, "weights.bin", "changed");
  CHECK(weights.check(store, 0));
}

TEST_CASE("more files than descriptors can be attached, and each stays the same file") {
  if (under_tsan) return report_skip("threads after a fork, under ThreadSanitizer");
  isolated("", [] {
    const TempDir dir;
    limit(RLIMIT_NOFILE, 128);
    TensorStore<> store({.budget = 4_MiB});
    std::vector<TensorId> ids;
    for (std::size_t i = 0; i < 300; ++i) {
      const std::string name = std::to_string(i);
      ids.push_back(
          store.attach(name, DType::u8, {5000}, dir.write(name, random_bytes(5000, i)), 0));
    }
    store.keep_open(dir.path() / "298");
    for (const char* name : {"298", "299"})
      std::filesystem::rename(dir.write("new", random_bytes(5000, 0)), dir.path() / name);
    for (const TensorId id : ids) store.prefetch(id);
    for (std::size_t i = 0; i < 299; ++i) expect(holds(store, ids[i], i));
    expect_error(Errc::io, [&] { return store.read(ids[299]); });
  });
}
