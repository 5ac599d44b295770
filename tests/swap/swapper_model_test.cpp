// Seeded random programs against a plain map, on a sound drive and on a failing one.
#include <list>
#include <map>
#include <random>
#include <thread>

#include "support/faulty_io.hpp"
#include "support/swapper.hpp"
#include "support/test.hpp"

using namespace spillway;
using namespace spillway::test;

namespace {

using Bytes = std::vector<std::byte>;

/// One thread's keys. Nothing is waited for until `settle`, so calls on a key overlap.
template <class Swapper>
bool agrees_with_map(Swapper& swapper, unsigned seed, int moves) {
  struct Read {
    Bytes expected;
    detail::Pages memory;
    std::span<std::byte> destination;
  };
  std::mt19937 random(seed);
  std::map<std::string, Bytes> model;
  std::list<Read> reads;
  std::list<detail::Pages> lent;
  std::vector<Ticket> tickets;
  bool right = true;
  const auto settle = [&] {
    for (const Ticket& ticket : std::exchange(tickets, {})) swapper.wait(ticket);
    for (const Read& read : std::exchange(reads, {}))
      right = right && same_bytes(read.destination, read.expected);
    lent.clear();
  };
  for (int move = 0; move < moves; ++move) {
    const std::string key = detail::concat(seed, '.', random() % 5);
    const std::size_t skew = random() % 2 * (random() % 4096);
    const auto kind = random() % 16;
    right = right && swapper.contains(key) == model.contains(key);
    if (kind < 7) {
      const std::size_t size =
          random() % 2 == 0 ? random() % 9000 : random() % 64 * 4096 + random() % 2;
      const Bytes& value = model[key] = random_bytes(size, random());
      const auto source = lent.emplace_back(size + skew, 4096).bytes().subspan(skew);
      std::copy(value.begin(), value.end(), source.begin());
      tickets.push_back(kind < 4 ? swapper.swap_out(key, source)
                                 : swapper.swap_out(key, source, borrow));
      if (kind < 4) lent.pop_back();
    } else if (kind < 13 && model.contains(key)) {
      const Bytes& value = model[key];
      const std::size_t offset = kind < 11 ? 0 : random() % (value.size() + 1);
      const auto part = std::span(value).subspan(
          offset, kind < 11 ? value.size() : random() % (value.size() - offset + 1));
      Read& read = reads.emplace_back(
          Read{{part.begin(), part.end()}, detail::Pages(part.size() + skew, 4096), {}});
      read.destination = read.memory.bytes().subspan(skew);
      tickets.push_back(swapper.swap_in(key, read.destination, offset));
    } else if (kind == 13) {
      swapper.erase(key);
      model.erase(key);
    } else if (kind == 14) {
      swapper.flush();
    } else {
      settle();
    }
  }
  settle();
  return right;
}

/// Writes and reads with the Nth request failing, for every N. `expected` is the only error
/// allowed.
void sweep(Fault fault, bool for_good, std::optional<Errc> expected) {
  constexpr std::array<std::size_t, 4> sizes{100, 200'000, 8192, 70'000};
  const bool silent = expected == Errc::corrupt;
  std::size_t errors = 0;
  for (std::size_t nth = 0;; ++nth) {
    INFO("fault " << static_cast<int>(fault) << " at " << nth << (for_good ? " for good" : ""));
    const TempDir dir;
    FaultPlan plan;
    AsyncSwapper<FaultyIo> swapper({.dirs = {dir.path()}, .staging_bytes = 128_KiB},
                                   FaultyIo(plan));
    std::map<std::string, Bytes> model;
    const auto succeeds = [&](auto action) {
      const auto error = error_of(action);
      if (error) REQUIRE(error->code() == expected);
      errors += error ? 1U : 0U;
      return !error;
    };
    const auto write_all = [&](std::size_t round) {
      std::map<std::string, std::pair<Bytes, Ticket>> writes;
      for (const std::size_t size : sizes) {
        const std::string key = std::to_string(size);
        auto& [value, ticket] = writes[key] = {random_bytes(size, size + round), {}};
        ticket =
            round % 2 == 0 ? swapper.swap_out(key, value) : swapper.swap_out(key, value, borrow);
      }
      for (const auto& write : writes) {
        if (succeeds([&] { swapper.wait(write.second.second); }))
          model[write.first] = write.second.first;
      }
    };
    const auto check_all = [&] {
      bool readable = true;
      for (const auto& item : model) {
        bool right = true;
        readable = succeeds([&] { right = holds(swapper, item.first, item.second); }) && readable;
        REQUIRE(right);
      }
      return readable;
    };

    plan.fail_at(nth, fault, for_good);
    for (std::size_t round = 0; round < 2; ++round) {
      write_all(round);
      check_all();
    }
    const bool reached = plan.seen().size() > nth;
    plan.clear();
    REQUIRE((check_all() || silent));
    write_all(2);
    REQUIRE(check_all());
    swapper.flush();
    REQUIRE(swapper.stats().keys == sizes.size());
    if (!reached) break;
  }
  CHECK((errors > 0) == expected.has_value());
}

}  // namespace

TEMPLATE_TEST_CASE("the swapper agrees with a plain map on several threads", "", AutoIo, FaultyIo) {
  for (unsigned seed = 0; seed < seed_count(6); ++seed) {
    INFO("seed " << seed);
    const TempDir dir;
    FaultPlan plan;
    const SwapOptions options{.dirs = std::vector(1 + seed % 2, dir.path()),
                              .staging_bytes = std::array{4_KiB, 64_KiB, 4_MiB}[seed % 3]};
    auto swapper = [&] {
      if constexpr (std::is_same_v<TestType, FaultyIo>) {
        return AsyncSwapper<FaultyIo>(options, FaultyIo(plan));
      } else {
        return AsyncSwapper<TestType>(options);
      }
    }();
    std::array<bool, 3> right{};
    {
      std::vector<std::jthread> threads;
      threads.reserve(3);
      for (unsigned i = 0; i < 3; ++i) {
        threads.emplace_back([&, i] { right[i] = agrees_with_map(swapper, 3 * seed + i, 150); });
      }
    }
    REQUIRE(right == std::array{true, true, true});
  }
}

TEST_CASE("under the swapper, a fault in any request gives the right bytes or its own error") {
  const bool for_good = GENERATE(false, true);
  for (const Fault fault : loud_faults)
    sweep(fault, for_good, fault == Fault::eio ? Errc::io : Errc::no_space);
  for (const Fault fault : silent_faults) sweep(fault, for_good, Errc::corrupt);
  for (const Fault fault : passing_faults) {
    const bool stuck =
        for_good && fault != Fault::short_transfer && fault != Fault::ragged_transfer;
    sweep(fault, for_good, stuck ? std::optional(Errc::io) : std::nullopt);
  }
}
