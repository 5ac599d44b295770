// The suite that every IoBackend passes.
#include <thread>

#include <spillway/io/auto_io.hpp>
#include <spillway/io/detail/file.hpp>

#include "support/files.hpp"
#include "support/test.hpp"

using namespace spillway;
using namespace spillway::test;

namespace {

template <class Backend>
std::vector<IoCompletion> run(Backend& backend, const std::vector<IoRequest>& requests) {
  backend.submit(requests);
  std::vector<IoCompletion> completions(requests.size());
  for (std::size_t count = 0; count < completions.size();) {
    count +=
        backend.reap(std::span(completions)
                         .subspan(count, std::min<std::size_t>(7, completions.size() - count)));
  }
  std::sort(completions.begin(), completions.end(), [](auto a, auto b) { return a.tag < b.tag; });
  return completions;
}

}  // namespace

#ifdef SPILLWAY_WITH_LIBURING
TEMPLATE_TEST_CASE("a backend keeps its contract", "", ThreadPoolIo, AutoIo, IoUring) {
#else
TEMPLATE_TEST_CASE("a backend keeps its contract", "", ThreadPoolIo, AutoIo) {
#endif
  if (error_of([] { return TestType(); })) return report_skip("this machine refuses io_uring");
  TestType first;
  TestType backend = std::move(first);
  CHECK_FALSE(backend.info().name.empty());
  const TempDir dir;
  const detail::File file(dir.path(), detail::File::Mode::scratch, DirectIo::never);

  SECTION("the most requests at once, each from two pieces of memory") {
    auto written = random_bytes(max_io_requests * 100, 1);
    std::vector<std::byte> read(written.size());
    for (const Direction direction : {Direction::write, Direction::read}) {
      std::byte* memory = direction == Direction::write ? written.data() : read.data();
      std::vector<iovec> pieces(2 * max_io_requests);
      std::vector<IoRequest> requests;
      for (std::uint32_t tag = 0; tag < max_io_requests; ++tag) {
        const std::size_t i = tag;
        pieces[2 * i] = {memory + 100 * i + 30, 70};
        pieces[2 * i + 1] = {memory + 100 * i, 30};
        requests.push_back({direction, file.fd(), 100 * i, {&pieces[2 * i], 2}, tag});
      }
      std::uint32_t tag = 0;
      for (const IoCompletion& completion : run(backend, requests)) {
        REQUIRE(completion.tag == tag++);
        REQUIRE(completion.result == 100);
      }
    }
    CHECK(same_bytes(read, written));
  }

  SECTION("failures and the end of a file are completions") {
    std::byte byte{};
    const iovec piece{&byte, 1};
    const auto completions = run(backend, {{Direction::read, -1, 0, {&piece, 1}, 0},
                                           {Direction::read, file.fd(), 1_GiB, {&piece, 1}, 1}});
    CHECK(completions[0].result == -EBADF);
    CHECK(completions[1].result == 0);
  }

  SECTION("wake ends a reap, before it or during it") {
    std::array<IoCompletion, 1> out;
    backend.wake();
    CHECK(backend.reap(out) == 0);
    const std::jthread waker([&] { backend.wake(); });
    CHECK(backend.reap(out) == 0);
  }
}

TEST_CASE("a pool needs threads") {
  check_error(Errc::invalid_argument, [] { return ThreadPoolIo({.threads = 0}); }, "threads");
}
