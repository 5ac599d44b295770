#include <spillway/io/check_backend.hpp>

#include "support/store.hpp"
#include "support/swapper.hpp"
#include "support/test.hpp"

using namespace spillway;
using namespace spillway::test;

namespace {

enum class Breach { none, unknown_tag, twice, throws, scrambles_all, never_ends };

/// Encrypts swap, after a fashion, and breaks one rule on request.
class OwnIo {
 public:
  explicit OwnIo(Breach breach = Breach::none) : breach_(breach) {}

  void submit(std::span<const IoRequest> requests) {
    if (breach_ == Breach::throws) throw std::runtime_error("it is tired");
    for (const IoRequest& request : requests) {
      const bool scrambles = request.for_swap || breach_ == Breach::scrambles_all;
      if (scrambles && request.direction == Direction::write) scramble(request);
      ended_.push_back(detail::perform(request));
      if (scrambles) scramble(request);
      if (breach_ == Breach::unknown_tag) ended_.back().tag += 1000;
      if (breach_ == Breach::twice) ended_.push_back(ended_.back());
      if (breach_ == Breach::never_ends) ended_.pop_back();
    }
  }
  std::size_t reap(std::span<IoCompletion> out) {
    if (ended_.empty()) return sleeper_.reap(out);
    std::size_t count = 0;
    for (; count < out.size() && !ended_.empty(); ended_.pop_back()) out[count++] = ended_.back();
    return count;
  }
  void wake() { sleeper_.wake(); }
  IoBackendInfo info() const { return {.name = "home-made"}; }

 private:
  static void scramble(const IoRequest& request) {
    for (const iovec& piece : request.memory) {
      for (std::byte& byte : std::span(static_cast<std::byte*>(piece.iov_base), piece.iov_len))
        byte = ~byte;
    }
  }

  Breach breach_;
  std::vector<IoCompletion> ended_;
  ThreadPoolIo sleeper_{{.threads = 1}};
};

}  // namespace

#ifdef SPILLWAY_WITH_LIBURING
TEMPLATE_TEST_CASE("a backend keeps its contract", "", ThreadPoolIo, AutoIo, IoUring) {
#else
TEMPLATE_TEST_CASE("a backend keeps its contract", "", ThreadPoolIo, AutoIo) {
#endif
  if (error_of([] { return TestType(); })) return report_skip("this machine refuses io_uring");
  const TempDir dir;
  CHECK(!error_of([&] { check_backend(TestType(), dir.path(), 600); }));
}

TEST_CASE("the contract's suite names what a backend gets wrong") {
  const TempDir dir;
  CHECK(!error_of([&] { check_backend(OwnIo(), dir.path(), 600); }));
  const auto check = [&](Breach breach, double seconds, const char* words) {
    check_error(
        Errc::io, [&] { check_backend(OwnIo(breach), dir.path(), seconds); }, "home-made", words);
  };
  check(Breach::unknown_tag, 600, "not in flight");
  check(Breach::twice, 600, "not in flight");
  check(Breach::scrambles_all, 600, "not for swap");
  check(Breach::never_ends, 0.01, "never completes");
}

TEST_CASE("a backend that breaks its contract in use is named in an error") {
  const TempDir dir;
  AsyncSwapper<OwnIo> swapper({.dirs = {dir.path()}},
                              OwnIo(GENERATE(Breach::unknown_tag, Breach::twice, Breach::throws)));
  const auto swap = [&] { swapper.wait(swapper.swap_out("k", random_bytes(5000, 1))); };
  error_of(swap);  // The first of two completions is sound.
  check_error(Errc::io, swap, "home-made", "broke its contract");
}

TEST_CASE("a backend that encrypts swap reads a model as it is") {
  const TempDir dir;
  TensorStore<CpuAccelerator, OwnIo> store({.budget = 1_MiB, .swap_dirs = {dir.path()}});
  const Weights weights(store, dir, {100'000, 5000});
  CHECK(weights.check_all(store));
  for (std::uint64_t i = 0; i < 8; ++i)
    fill(store, store.create(std::to_string(i), DType::u8, {256_KiB}), i);
  for (std::uint64_t i = 0; i < 8; ++i) CHECK(holds(store, store.find(std::to_string(i)), i));
  CHECK(store.stats().bytes_written != 0);
}

TEST_CASE("a pool needs threads") {
  check_error(Errc::invalid_argument, [] { return ThreadPoolIo({.threads = 0}); }, "threads");
}
