// A swapper whose threads are refused memory.
#include <optional>

#include "support/allocations.hpp"
#include "support/swapper.hpp"
#include "support/test.hpp"

using namespace spillway;
using namespace spillway::test;

TEMPLATE_TEST_CASE("an I/O thread that is refused memory fails tickets, and nothing else", "",
                   AutoIo, ThreadPoolIo) {
  on_test_thread = true;
  const bool for_good = GENERATE(false, true);
  const TempDir dir;
  const auto earlier = random_bytes(150'000, 1);
  const auto later = random_bytes(earlier.size(), 2);
  const std::array<std::string, 6> keys{"a", "b", "c", "d", "e", "f"};
  std::size_t failures = 0;
  const auto succeeds = [&](auto action) {
    const auto error = error_of(action);
    if (error) ++failures;
    REQUIRE((!error || (error->code() == Errc::over_budget && error->os_error() == ENOMEM)));
    return !error;
  };
  for (std::size_t nth = 0;; ++nth) {
    INFO("allocation " << nth);
    // So little in flight that the I/O thread starts most of the writes, and the reads behind them.
    AsyncSwapper<TestType> swapper(
        {.dirs = {dir.path()},
         .staging_bytes = 256_KiB,
         .io = {for_good ? DirectIo::never : DirectIo::prefer, 128_KiB, 128_KiB}});
    for (const std::string& key : keys) swapper.swap_out(key, earlier);
    swapper.flush();

    std::vector read(keys.size(), std::vector<std::byte>(later.size()));
    std::vector<Ticket> writes(keys.size());
    std::vector<Ticket> reads(keys.size());
    std::vector<bool> started(keys.size());
    allocations = 0;
    first_refused = nth;
    end_of_refused = for_good ? unlimited : nth + 1;
    for (std::size_t i = 0; i < keys.size(); ++i) {
      writes[i] = swapper.swap_out(keys[i], later, borrow);
      started[i] = succeeds([&] { reads[i] = swapper.swap_in(keys[i], read[i]); });
    }
    const bool flushed = succeeds([&] { swapper.flush(); });
    end_of_refused = 0;
    const bool reached = allocations > nth;

    for (std::size_t i = 0; i < keys.size(); ++i) {
      const bool written = succeeds([&] { swapper.wait(writes[i]); });
      REQUIRE((written || !flushed));
      if (succeeds([&] { swapper.wait(reads[i]); }) && started[i]) {
        REQUIRE(same_bytes(read[i], later));
      }
      REQUIRE(holds(swapper, keys[i], written ? later : earlier));
    }
    if (!reached) break;
  }
  CHECK(failures > 0);
}

TEST_CASE("a caller that is refused memory loses no value, and strands no job") {
  on_test_thread = true;
  const bool for_good = GENERATE(false, true);
  const bool borrowing = GENERATE(false, true);
  const TempDir dir;
  const auto earlier = random_bytes(30'000, 1);
  const auto later = random_bytes(earlier.size(), 2);
  // Enough of them, in enough parts, that each of the queues has to grow.
  const std::array<std::string, 12> keys{"a", "b", "c", "d", "e", "f",
                                         "g", "h", "i", "j", "k", "l"};
  const std::size_t old_keys = keys.size() / 2;
  std::size_t failed_tickets = 0;
  for (std::size_t nth = 0;; ++nth) {
    INFO("allocation " << nth);
    AsyncSwapper<> swapper(
        {.dirs = {dir.path()}, .staging_bytes = 16_KiB, .io = {DirectIo::never, 8_KiB, 8_KiB}});
    for (std::size_t i = 0; i < old_keys; ++i) swapper.swap_out(keys[i], earlier, borrow);
    swapper.flush();

    std::vector<std::optional<Ticket>> writes(keys.size());
    const auto unless_refused = [](auto action) { detail::with_memory([&] { error_of(action); }); };
    counting_test_thread = true;
    allocations = 0;
    first_refused = nth;
    end_of_refused = for_good ? unlimited : nth + 1;
    for (std::size_t i = 0; i < keys.size(); ++i) {
      unless_refused([&] {
        writes[i] =
            borrowing ? swapper.swap_out(keys[i], later, borrow) : swapper.swap_out(keys[i], later);
      });
    }
    unless_refused([&] { swapper.flush(); });
    end_of_refused = 0;
    const bool reached = allocations > nth;
    counting_test_thread = false;

    for (std::size_t i = 0; i < keys.size(); ++i) {
      const std::optional<Ticket>& write = writes[i];
      const auto error = write ? error_of([&] { swapper.wait(*write); }) : std::nullopt;
      if (error) ++failed_tickets;
      REQUIRE((!error || error->os_error() == ENOMEM));
      const bool written = write && !error;
      REQUIRE(swapper.contains(keys[i]) == (written || i < old_keys));
      if (written || i < old_keys) REQUIRE(holds(swapper, keys[i], written ? later : earlier));
    }
    swapper.wait(swapper.swap_out(keys[0], later, borrow));
    if (!reached) break;
  }
  CHECK(failed_tickets > 0);
}
