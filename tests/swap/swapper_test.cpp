// The swapper's contract, one promise at a time.
#include <sys/mman.h>

#include <random>
#include <set>
#include <thread>

#include "support/faulty_io.hpp"
#include "support/swapper.hpp"
#include "support/test.hpp"

using namespace spillway;
using namespace spillway::test;

namespace {

std::uint64_t blocks_bytes(const std::filesystem::path& path) {
  struct stat status{};
  REQUIRE(::stat(path.c_str(), &status) == 0);
  return static_cast<std::uint64_t>(status.st_blocks) * 512;
}

std::string text_of(const std::filesystem::path& path) {
  std::ifstream in(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(in), {}};
}

}  // namespace

TEMPLATE_TEST_CASE("every size makes the round trip, copied or borrowed, aligned or not", "",
                   AsyncSwapper<>, (AsyncSwapper<ThreadPoolIo, 512>)) {
  const TempDir dir;
  TestType swapper({.dirs = {dir.path()}, .staging_bytes = 2_MiB});
  const detail::Pages memory(29'000'000);
  fill_random(memory.bytes(), 1);
  for (const std::size_t size : {0UL, 1UL, 513UL, 4_KiB, 64_KiB + 1, 10_MiB, 28'824'000UL}) {
    for (const std::size_t skew : {0UL, 3UL}) {
      INFO(size << " bytes, off by " << skew);
      const auto source = memory.bytes().subspan(skew, size);
      swapper.swap_out("copied", source);
      swapper.swap_out("borrowed", source, borrow);
      CHECK(holds(swapper, "copied", source, skew));
      CHECK(holds(swapper, "borrowed", source, skew));
      CHECK(swapper.size_bytes("copied") == size);
    }
  }
  CHECK(std::filesystem::is_empty(dir.path()));
}

TEST_CASE("misuse of a swapper is refused") {
  const TempDir dir;
  AsyncSwapper<> swapper({.dirs = {dir.path()}});
  std::vector<std::byte> bytes(10);
  swapper.flush();
  swapper.wait({});
  const Ticket ticket = swapper.swap_out("a", bytes);
  swapper.wait(ticket);
  swapper.wait(ticket);
  CHECK(swapper.is_done(ticket));
  check_error(Errc::unknown_tensor, [&] { swapper.swap_in("b", bytes); }, "'b'");
  check_error(
      Errc::mismatch, [&] { swapper.swap_in("a", std::span(bytes).first(9)); }, "'a'", "10", "9");
  check_error(Errc::mismatch, [&] { swapper.swap_in("a", bytes, 1); }, "offset 1");
  check_error(Errc::mismatch, [&] { swapper.swap_in("a", bytes, unlimited); });
  swapper.erase("a");
  swapper.erase("a");
  CHECK_FALSE(swapper.contains("a"));

  AsyncSwapper<> nowhere({});
  check_error(Errc::invalid_argument, [&] { nowhere.swap_out("a", bytes); }, "dirs");
  check_error(Errc::invalid_argument, [&] { nowhere.wait(ticket); }, "another");
  check_error(Errc::io, [&] { AsyncSwapper<>({.dirs = {dir.path() / "missing"}}); }, "missing");
  check_error(
      Errc::invalid_argument, [&] { AsyncSwapper<>({.staging_bytes = 100}); }, "staging_bytes");
  check_error(
      Errc::invalid_argument, [&] { AsyncSwapper<>({.io = {.request_bytes = 0}}); },
      "request_bytes");
}

TEST_CASE("calls on one key take effect in order, without waiting") {
  const TempDir dir;
  FaultPlan plan;
  AsyncSwapper<FaultyIo> swapper({.dirs = {dir.path()}}, FaultyIo(plan));
  std::array<std::vector<std::byte>, 3> seen;
  {
    const auto stalled = plan.stall();
    for (std::size_t i = 0; i < seen.size(); ++i) {
      swapper.swap_out("k", random_bytes(70'000 * (i + 1), i));
      seen[i].resize(70'000 * (i + 1));
      CHECK_FALSE(swapper.is_done(swapper.swap_in("k", seen[i])));
    }
    swapper.erase("k");
  }
  swapper.flush();
  for (std::size_t i = 0; i < seen.size(); ++i)
    CHECK(same_bytes(seen[i], random_bytes(seen[i].size(), i)));
  CHECK_FALSE(swapper.contains("k"));
  CHECK(swapper.stats().live_bytes == 0);
}

TEST_CASE(
    "a failed write is thrown by reads until it is reported, and then the earlier value is back") {
  const TempDir dir;
  FaultPlan plan;
  AsyncSwapper<FaultyIo> swapper({.dirs = {dir.path()}}, FaultyIo(plan));
  const auto earlier = random_bytes(100'000, 1);
  swapper.wait(swapper.swap_out("old", earlier));
  plan.fail_all(Direction::write, Fault::eio);
  const Ticket ticket = swapper.swap_out("old", random_bytes(100'000, 2));
  swapper.swap_out("new", earlier);
  for (int attempt = 0; attempt < 3; ++attempt) {
    check_error(
        Errc::io, [&] { holds(swapper, "old", earlier); }, "swap_in 'old'", "swap_out 'old'");
  }
  CHECK(error_of([&] { swapper.wait(ticket); })->os_error() == EIO);
  CHECK(holds(swapper, "old", earlier));
  check_error(Errc::io, [&] { swapper.wait(ticket); });
  check_error(Errc::io, [&] { swapper.flush(); }, "'new'");
  swapper.flush();
  CHECK_FALSE(swapper.contains("new"));
}

TEST_CASE("small tensors share transfers both ways") {
  const TempDir dir;
  FaultPlan plan;
  AsyncSwapper<FaultyIo> swapper({.dirs = {dir.path()}}, FaultyIo(plan));
  const auto source = random_bytes(100 * 5000, 1);
  std::vector<std::byte> destination(source.size());
  for (std::size_t i = 0; i < 100; ++i)
    swapper.swap_out(std::to_string(i), std::span(source).subspan(i * 5000, 5000));
  swapper.flush();
  CHECK(plan.seen().size() == 1);
  {
    const auto stalled = plan.stall();
    for (std::size_t i = 0; i < 100; ++i)
      swapper.swap_in(std::to_string(i), std::span(destination).subspan(i * 5000, 5000));
  }
  swapper.flush();
  CHECK(plan.seen().size() < 20);
  CHECK(same_bytes(source, destination));
}

TEST_CASE("partial reads give any stretch, and move little more") {
  const TempDir dir;
  AsyncSwapper<> swapper({.dirs = {dir.path()}});
  const auto value = random_bytes(3_MiB + 77, 1);
  swapper.swap_out("v", value);
  std::mt19937 random(2);
  for (int turn = 0; turn < 50; ++turn) {
    const std::size_t offset = turn == 0 ? value.size() : random() % value.size();
    std::vector<std::byte> part(std::min<std::size_t>(random() % 200'000, value.size() - offset));
    const auto before = swapper.stats().io.bytes_read;
    swapper.wait(swapper.swap_in("v", part, offset));
    REQUIRE(same_bytes(part, std::span(value).subspan(offset, part.size())));
    REQUIRE(swapper.stats().io.bytes_read - before <= part.size() + 128_KiB);
  }
}

TEST_CASE("a zeroed stretch of a swap file is corrupt, and names its tensor") {
  const TempDir dir;
  AsyncSwapper<> swapper({.dirs = {dir.path()}});
  const auto value = random_bytes(1_MiB, 1);
  swapper.swap_out("victim", value);
  swapper.wait(swapper.swap_out("bystander", value));
  swapper.flush();
  {
    std::fstream file(swap_file_in(dir.path()), std::ios::in | std::ios::out | std::ios::binary);
    REQUIRE(file.seekp(300_KiB) << std::string(4_KiB, '\0'));
  }
  check_error(Errc::corrupt, [&] { holds(swapper, "victim", value); }, "'victim'", "checksum");
  CHECK(holds(swapper, "bystander", value));
}

TEST_CASE("a streamed copy is exact at any size and alignment") {
  const auto bytes = random_bytes(70'000, 1);
  const detail::Pages memory(bytes.size());
  for (std::size_t size = 0; size < bytes.size(); size += size < 2200 ? 1 : 997) {
    INFO(size << " bytes");
    const auto source = std::span(bytes).subspan(1, size);
    const auto copy = memory.bytes().subspan(size % 3 == 0 ? 1 : 0, size);
    std::memset(memory.bytes().data(), 0, size + 2);
    detail::stream_copy(copy.data(), source.data(), size);
    detail::stream_fence();
    REQUIRE((same_bytes(copy, source) && copy.data()[size] == std::byte{0}));
  }
}

TEST_CASE("the key index agrees with a set through growth and removals") {
  detail::KeyIndex<detail::KeyedItem> index;
  std::set<std::string> model;
  std::mt19937 random(4);
  for (std::size_t turn = 0; turn < 20'000; ++turn) {
    const std::string key = std::to_string(random() % (12 + turn / 20));
    REQUIRE((index.find(key) != nullptr) == model.contains(key));
    if (random() % 3 == 0) {
      REQUIRE((index.remove(key) != nullptr) == (model.erase(key) == 1));
    } else {
      REQUIRE(index.find_or_add(key).key == *model.insert(key).first);
    }
  }
}

TEST_CASE("data is striped evenly over the folders, which swappers can share") {
  const TempDir a;
  const TempDir b;
  AsyncSwapper<> swapper({.dirs = {a.path(), b.path()}});
  const auto value = random_bytes(24_MiB, 1);
  swapper.wait(swapper.swap_out("k", value));
  for (const TempDir* dir : {&a, &b}) {
    CHECK(blocks_bytes(swap_file_in(dir->path())) >= 12_MiB);
    CHECK(blocks_bytes(swap_file_in(dir->path())) <= 17_MiB);
  }
  AsyncSwapper<> neighbour({.dirs = {a.path()}});
  neighbour.wait(neighbour.swap_out("k", random_bytes(1_MiB, 2)));
  CHECK(holds(swapper, "k", value));
}

TEST_CASE("disk use stays near the live data through churn, and falls with it") {
  const TempDir dir;
  AsyncSwapper<> swapper({.dirs = {dir.path()}, .staging_bytes = 1_MiB});
  const auto source = random_bytes(8_MiB, 1);
  std::mt19937 random(3);
  for (std::size_t turn = 0; turn < 2000; ++turn) {  // Sizes grow, so no old hole fits a new value.
    swapper.swap_out(std::to_string(random() % 100),
                     std::span(source).first(1 + random() % (100 * turn + 1)));
  }
  swapper.flush();
  CHECK(swapper.stats().keys == 100);
  CHECK(swapper.stats().disk_bytes <= swapper.stats().live_bytes * 5 / 4 + 6_MiB);
  for (int key = 100; key < 116; ++key) swapper.swap_out(std::to_string(key), source);
  swapper.flush();
  for (int key = 0; key < 116; ++key) swapper.erase(std::to_string(key));
  CHECK(swapper.stats().disk_bytes <= 64_MiB);
  CHECK(blocks_bytes(swap_file_in(dir.path())) <= swapper.stats().disk_bytes + 1_MiB);
}

TEST_CASE("a batch of borrowed overwrites needs little more room than its data") {
  const TempDir dir;
  AsyncSwapper<> swapper({.dirs = {dir.path()}, .disk_quota_bytes = 11_MiB});
  const auto value = random_bytes(1_MiB, 1);
  for (int turn = 0; turn < 30; ++turn) swapper.swap_out(std::to_string(turn % 10), value, borrow);
  swapper.flush();
  const auto too_large = random_bytes(2_MiB, 2);
  const Ticket refused = swapper.swap_out("0", too_large, borrow);
  check_error(Errc::no_space, [&] { swapper.wait(refused); }, "'0'", "quota");
  CHECK(holds(swapper, "0", value));
}

TEST_CASE("a borrowed write waits for the room that a read still holds") {
  const TempDir dir;
  FaultPlan plan;
  AsyncSwapper<FaultyIo> swapper({.dirs = {dir.path()}, .disk_quota_bytes = 1_MiB}, FaultyIo(plan));
  const auto value = random_bytes(1_MiB, 1);
  std::vector<std::byte> read(1_MiB);
  swapper.wait(swapper.swap_out("a", value));
  {
    const auto stalled = plan.stall();
    swapper.swap_in("a", read);
    swapper.erase("a");
    swapper.swap_out("b", value, borrow);
  }
  swapper.flush();
  CHECK(holds(swapper, "b", read));
}

TEST_CASE("large and small writes on two threads share a single buffer") {
  const TempDir dir;
  const detail::Pages memory(64_KiB);
  AsyncSwapper<> swapper({.dirs = {dir.path()}, .staging_bytes = 0});
  swapper.add_buffers(std::array{memory.bytes()});
  const auto value = random_bytes(256_KiB, 1);
  for (int round = 0; round < 100; ++round) {
    const std::jthread large([&] { swapper.swap_out("large", value); });
    swapper.swap_out("small", std::span(value).first(4_KiB));
  }
  CHECK(holds(swapper, "large", value));
}

TEST_CASE("an alignment above the request size works") {
  const TempDir dir;
  AsyncSwapper<AutoIo, 2_MiB> swapper({.dirs = {dir.path()}});
  const auto value = random_bytes(3_MiB, 1);
  swapper.swap_out("k", value);
  CHECK(holds(swapper, "k", value));
}

TEST_CASE("the quota is hard, and can be used to the last block") {
  const TempDir dir;
  AsyncSwapper<> swapper({.dirs = {dir.path()}, .disk_quota_bytes = 3_MiB});
  const auto value = random_bytes(1_MiB, 1);
  for (int turn = 0; turn < 20; ++turn) swapper.swap_out(turn % 2 == 0 ? "a" : "b", value);
  swapper.swap_out("c", value);
  check_error(
      Errc::no_space, [&] { swapper.swap_out("a", std::span(value).first(1)); }, "'a'", "quota");
  CHECK(holds(swapper, "a", value));
  CHECK(swapper.stats().disk_bytes == 3_MiB);
}

TEST_CASE("the caller's buffers are checked, used and given back") {
  const TempDir dir;
  AsyncSwapper<> swapper({.dirs = {dir.path()}, .staging_bytes = 0});
  const auto value = random_bytes(10_MiB + 5, 1);
  check_error(Errc::invalid_argument, [&] { swapper.swap_out("k", value); }, "add_buffers");
  const detail::Pages memory(2_MiB);
  const std::vector buffers{memory.bytes().first(1_MiB), memory.bytes().last(1_MiB)};
  for (const auto unsuitable :
       {buffers[1].subspan(1), buffers[1].first(4096), buffers[0].last(64_KiB)}) {
    check_error(Errc::invalid_argument,
                [&] { swapper.add_buffers(std::array{buffers[0], unsuitable}); });
  }
  CHECK_FALSE(swapper.has_buffers());

  swapper.add_buffers(buffers);
  CHECK(swapper.has_buffers());
  CHECK(swapper.stats().staging_bytes == 2_MiB);
  const Ticket ticket = swapper.swap_out("k", value);
  CHECK(swapper.release_buffers().back().data() == buffers.back().data());
  CHECK(swapper.is_done(ticket));
  check_error(Errc::invalid_argument, [&] { holds(swapper, "k", value, 1); }, "staging");
  swapper.add_buffers(std::span(buffers).first(1));
  CHECK(holds(swapper, "k", value, 1));
}

TEST_CASE("typed tensors go out and in as batches, under keys or in DeepSpeed's files") {
  const TempDir dir;
  AsyncSwapper<> swapper({.dirs = {dir.path()}, .staging_bytes = 256_KiB});
  const auto source = random_bytes(1'200'010, 1);
  std::vector<std::byte> destination(source.size());
  const std::vector<ConstTensorView> out{{source.data(), DType::bf16, {5}},
                                         {&source[10], DType::f32, {300, 1000}},
                                         {nullptr, DType::u8, {0}}};
  const std::vector<TensorView> in{{destination.data(), DType::bf16, {5}},
                                   {&destination[10], DType::f32, {300, 1000}},
                                   {nullptr, DType::u8, {0}}};

  SECTION("keys") {
    const std::vector<std::string> keys{"a", "b", "c"};
    swapper.swap_out_tensors(keys, out);
    swapper.wait(swapper.swap_in_tensors(keys, in));
    check_error(
        Errc::invalid_argument, [&] { swapper.swap_in_tensors(std::span(keys).first(1), in); },
        "3 tensors");
  }
  SECTION("files") {
    const std::vector paths{dir.path() / "a.swp", dir.path() / "b.swp", dir.path() / "c.swp"};
    dir.write("a.swp", std::string(5000, 'x'));
    swapper.swap_out_files(paths, out, {.alignment_elements = 256});
    swapper.wait(swapper.swap_in_files(paths, in, {.alignment_elements = 256}));
    CHECK(text_of(paths[0]) ==
          std::string(reinterpret_cast<const char*>(source.data()), 10) + std::string(502, '\0'));
    CHECK(std::filesystem::file_size(paths[1]) == 300'032 * 4);
    check_error(
        Errc::mismatch, [&] { swapper.swap_in_files(paths, in); }, "a.swp", "alignment_elements");
  }
  CHECK(same_bytes(source, destination));
}

TEST_CASE("a failed write leaves the earlier tensor file, and nothing else") {
  const TempDir dir;
  FaultPlan plan;
  AsyncSwapper<FaultyIo> swapper({}, FaultyIo(plan));
  const std::array paths{dir.write("t", "old!")};
  float value = 1;
  const TensorView view(&value, DType::f32, {});
  plan.fail_all(Direction::write, Fault::enospc);
  swapper.swap_out_files(paths, std::array{ConstTensorView(view)});
  check_error(Errc::no_space, [&] { swapper.swap_in_files(paths, std::array{view}); });
  check_error(Errc::no_space, [&] { swapper.flush(); });
  swapper.wait(swapper.swap_in_files(paths, std::array{view}));
  CHECK(same_bytes(view.bytes(), std::as_bytes(std::span("old!", 4))));
  CHECK(std::distance(std::filesystem::directory_iterator(dir.path()), {}) == 1);
}

TEST_CASE("a transfer delivered in 4 KiB pieces with EINTR between is exact") {
  const TempDir dir;
  FaultPlan plan;
  AsyncSwapper<FaultyIo> swapper({.dirs = {dir.path()}}, FaultyIo(plan));
  plan.set([](std::size_t n, const IoRequest&) {
    return n % 2 == 0 ? Fault::eintr : Fault::short_transfer;
  });
  const auto value = random_bytes(1_MiB, 1);
  swapper.swap_out("k", value);
  CHECK(holds(swapper, "k", value));
  CHECK(swapper.stats().io.retries >= 1000);
}

TEST_CASE("direct I/O that is refused at the first read falls back, unless it is required") {
  const TempDir dir;
  FaultPlan plan;
  const auto value = random_bytes(1_MiB, 1);
  const auto direct = GENERATE(DirectIo::prefer, DirectIo::require);
  if (AsyncSwapper<>({.dirs = {dir.path()}}).stats().io.buffered)
    return report_skip("no direct I/O here");
  AsyncSwapper<FaultyIo> swapper({.dirs = {dir.path()}, .io = {.direct = direct}}, FaultyIo(plan));
  swapper.wait(swapper.swap_out("k", value));
  plan.fail_at(0, Fault::einval, false);
  if (direct == DirectIo::require)
    check_error(Errc::io, [&] { holds(swapper, "k", value); }, "direct I/O");
  CHECK(holds(swapper, "k", value));
  CHECK(swapper.stats().io.buffered == (direct == DirectIo::prefer));
}

TEST_CASE("buffered I/O leaves little in the page cache") {
  const TempDir dir;
  AsyncSwapper<> swapper({.dirs = {dir.path()}, .io = {.direct = DirectIo::never}});
  if (swapper.stats().io.swap_in_memory) return report_skip("the test folder is on tmpfs");
  const auto value = random_bytes(8_MiB, 1);
  for (int key = 0; key < 16; ++key) swapper.swap_out(std::to_string(key), value);
  for (int key = 0; key < 16; ++key) REQUIRE(holds(swapper, std::to_string(key), value));
  const detail::File file(swap_file_in(dir.path()), detail::File::Mode::read, DirectIo::never);
  void* mapping = ::mmap(nullptr, 128_MiB, PROT_READ, MAP_SHARED, file.fd(), 0);
  std::vector<unsigned char> cached(128_MiB / detail::page_bytes());
  REQUIRE(::mincore(mapping, 128_MiB, cached.data()) == 0);
  ::munmap(mapping, 128_MiB);
  CHECK(static_cast<std::size_t>(std::count(cached.begin(), cached.end(), 1)) *
            detail::page_bytes() <=
        48_MiB);
}
