#include <sys/mman.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <vector>

#include "comm/communicator_suite.hpp"
#include "support/ranks.hpp"

using namespace spillway;
using namespace spillway::test;

TEST_CASE("SingleProcess keeps the contract") {
  CommunicatorSuite<SingleProcess>::run({}, false);
  CommunicatorSuite<SingleProcess>::run({}, true);
}

#ifndef SPILLWAY_TEST_WITH_MPI
TEST_CASE("MpiComm", "[ranks]") { report_skip("MpiComm: this build has no MPI"); }
#else

namespace {

/// Unmapped when its last owner goes, so that any later use faults, even the kernel's.
std::shared_ptr<std::byte> map_pages(std::size_t bytes) {
  void* pages = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  REQUIRE(pages != MAP_FAILED);
  ::madvise(pages, bytes, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(pages), [bytes](std::byte* start) { ::munmap(start, bytes); }};
}

std::atomic<std::size_t> receives_posted = 0;

}  // namespace

// MPI's profiling interface.
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int MPI_Irecv(void* data, int count, MPI_Datatype type, int source, int tag,
                         MPI_Comm comm, MPI_Request* request) {
  ++receives_posted;
  return PMPI_Irecv(data, count, type, source, tag, comm, request);
}

TEST_CASE("MpiComm needs MPI to be running") {
  if (detail::mpi_is_running()) return report_skip("MpiComm before MPI_Init: MPI has started");
  check_error(Errc::invalid_argument, [] { MpiComm comm(MPI_COMM_WORLD); }, "MPI_Init");
}

TEST_CASE("MpiComm keeps the contract", "[ranks]") {
  for (const int ranks : {1, 2, 3, 5}) {
    INFO(ranks << " ranks");
    const auto group = first_ranks(ranks);
    if (!group) continue;
    CommunicatorSuite<MpiComm>::run(group->split({.scratch_bytes = 4096}), false);
    CommunicatorSuite<MpiComm>::run(group->split({.scratch_bytes = 8192}), true);
    if (ranks == 3) CommunicatorSuite<MpiComm>::run(*group, false);
  }
}

TEST_CASE("MpiComm works over the user's own communicator", "[ranks]") {
  const int rank = world().rank();
  MPI_Comm own = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &own);
  const MpiComm comm(own, {.scratch_bytes = rank < 2 ? 8_KiB : 1_MiB});
  MPI_Comm_free(&own);
  CHECK(comm.rank() == rank / 2);
  CHECK(comm.scratch_bytes() == 8_KiB);
  CHECK(gather_values(comm, rank).front() == rank % 2);

  const auto refused = [](MPI_Comm over, MpiOptions options, const char* words) {
    check_error(Errc::invalid_argument, [&] { MpiComm never(over, options); }, words);
  };
  refused(MPI_COMM_NULL, {}, "intra-communicator");
  refused(MPI_COMM_SELF, {.timeout_seconds = 0}, "positive");
  refused(MPI_COMM_SELF, {.scratch_bytes = 100}, "at least 4096");
}

TEST_CASE("MpiComm adds in rank order, and rounds 16-bit floats once", "[ranks]") {
  const auto comm = first_ranks(3);
  if (!comm) return;
  const auto rank = static_cast<std::size_t>(comm->rank());
  std::vector<float> floats(100, std::array{1e8F, -1e8F, 1.0F}[rank]);
  comm->wait(comm->all_reduce({.bytes = bytes_of(floats)}));
  CHECK(floats == std::vector(100, 1.0F));

  std::vector brain{detail::Bf16::from(rank == 0 ? 256 : 1)};
  comm->wait(comm->all_reduce({.bytes = bytes_of(brain), .dtype = DType::bf16}));
  CHECK(brain[0].to_float() == 258);

  std::vector halves{detail::F16::from(60000)};
  comm->wait(comm->all_reduce({bytes_of(halves), DType::f16, ReduceOp::avg}));
  CHECK(halves[0].to_float() == 60000);
}

TEST_CASE("However long the queue, only so many collectives are open", "[ranks]") {
  const auto comm = first_ranks(2);
  if (!comm) return;
  const std::array<std::size_t, 2> parts{sizeof(int), 0};
  std::vector<std::size_t> posted;
  for (const std::size_t count : {200U, 1600U}) {
    std::vector<int> sent(count);
    std::iota(sent.begin(), sent.end(), 1);
    std::vector<int> values = comm->rank() == 0 ? sent : std::vector<int>(count);
    receives_posted = 0;
    CommTicket last;
    for (int& value : values) {
      const GatherBuffer buffer{std::as_writable_bytes(std::span(&value, 1)), parts};
      last = comm->all_gather({.buffers = {&buffer, 1}});
    }
    posted.push_back(receives_posted);
    comm->wait(last);
    CHECK(values == sent);
  }
  CHECK(posted[0] > 0);
  CHECK(posted[1] == posted[0]);
}

TEST_CASE("A long gather with no owner lands at any alignment", "[ranks]") {
  const auto comm = first_ranks(2);
  if (!comm) return;
  const std::array<std::size_t, 2> parts{1_MiB + 13, 1_MiB + 256_KiB + 3};
  const std::vector<std::byte> whole = random_bytes(parts[0] + parts[1], 1);
  std::vector<std::byte> data = whole;
  const std::span bytes(data);
  const std::span other = comm->rank() == 0 ? bytes.last(parts[1]) : bytes.first(parts[0]);
  std::fill(other.begin(), other.end(), std::byte{});
  const GatherBuffer buffer{data, parts};
  comm->wait(comm->all_gather({.buffers = {&buffer, 1}}));
  CHECK(same_bytes(data, whole));
}

TEST_CASE("MpiComm moves more than 2 GiB in one call", "[ranks][large]") {
  const auto comm = first_ranks(2);
  if (!comm) return;
  constexpr std::size_t size = 2_GiB + 4099;
  const auto pages = map_pages(size);
  const std::span bytes(pages.get(), size);
  const std::array<std::size_t, 2> parts{size, 0};
  const GatherBuffer buffer{bytes, parts};
  for (const bool owned : {false, true}) {
    const std::array marks{std::size_t{0}, 2_GiB - 1, 2_GiB, size - 1};
    const auto mark = [&](std::size_t at) { return static_cast<std::byte>(at % 101 + 1 + owned); };
    for (const std::size_t at : marks) bytes[at] = comm->rank() == 0 ? mark(at) : std::byte{};
    comm->wait(owned ? comm->all_gather({.buffers = {&buffer, 1}, .owner = pages})
                     : comm->broadcast({.bytes = bytes}));
    for (const std::size_t at : marks) CHECK(bytes[at] == mark(at));
  }
}

TEST_CASE("Ranks that disagree all get a mismatch", "[ranks]") {
  const auto group = first_ranks(3);
  if (!group) return;
  const bool odd = group->rank() == 2;
  std::vector<std::byte> data(600'000);
  const auto disagree = [&](auto start, auto... words) {
    const MpiComm comm = group->split({});
    check_error(
        Errc::mismatch,
        [&] {
          comm.wait(start(comm));
          comm.wait(comm.barrier());
        },
        words...);
    group->wait(group->barrier());
  };
  using C = const MpiComm&;
  disagree([&](C c) { return odd ? c.barrier() : c.broadcast({data}); }, "barrier", "broadcast");
  disagree([&](C c) { return c.all_reduce({std::span(data).first(odd ? 8 : 600'000)}); },
           "of 8 bytes", "of 600000 bytes", "rank 2");
  disagree([&](C c) { return c.all_reduce({data, odd ? DType::f16 : DType::bf16}); }, "bf16");
  disagree([&](C c) { return c.broadcast({data, 0, odd ? "a" : "b"}); }, "'a'", "'b'");
  const std::array<std::size_t, 3> parts{odd ? 600'000U : 0U, odd ? 0U : 600'000U, 0};
  const GatherBuffer buffer{data, parts};
  disagree([&](C c) { return c.all_gather({{&buffer, 1}}); }, "other parts");
  // Rank 1 is no party to this one, and hears of it from the others.
  std::array<std::span<const std::byte>, 3> send{};
  const std::array<std::span<std::byte>, 3> receive{};
  if (odd) send[0] = data;
  disagree([&](C c) { return c.all_to_all({send, receive}); }, "600000");
}

TEST_CASE("A rank that never comes is named in a timeout", "[ranks]") {
  const auto group = first_ranks(3);
  if (!group) return;
  const MpiComm comm = group->split({.timeout_seconds = group->rank() == 0 ? 0.1 : 60});
  if (group->rank() != 2) {
    const auto poll = [&] {
      for (const CommTicket ticket = comm.barrier(); !comm.is_done(ticket);)
        std::this_thread::yield();
    };
    check_error(Errc::communication, poll, "barrier: rank 0 timed out", "waiting for rank 2");
  }
  group->wait(group->barrier());
}

TEST_CASE("Time spent away from the communicator is not a timeout", "[ranks]") {
  const auto group = first_ranks(2);
  if (!group) return;
  const MpiComm comm = group->split({.timeout_seconds = 0.05});
  if (group->rank() == 0) {
    const CommTicket ticket = comm.barrier();
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    CHECK_FALSE(comm.is_done(ticket));
  }
  group->wait(group->barrier());
}

TEST_CASE("After a timeout, a late rank reaches no memory that was freed", "[ranks]") {
  const auto group = first_ranks(2);
  if (!group) return;
  constexpr std::size_t size = 4_MiB;
  const std::array<std::size_t, 2> parts{size / 2, size / 2};
  for (const bool owned : {false, true}) {
    std::optional comm = group->split({.timeout_seconds = 0.1});
    auto pages = map_pages(size);
    const std::weak_ptr<std::byte> watch = pages;
    const GatherBuffer buffer{{pages.get(), size}, parts};
    const auto gather = [&] {
      comm->wait(comm->all_gather({.buffers = {&buffer, 1}, .owner = owned ? pages : nullptr}));
    };
    if (group->rank() == 0) {
      check_error(Errc::communication, gather, "timed out");
      comm.reset();
      pages.reset();
      CHECK(watch.expired() == !owned);
      if (!owned) {  // Keeps the addresses from being reused, which would hide a stray access.
        CHECK(::mmap(buffer.bytes.data(), size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) !=
              MAP_FAILED);
      }
    }
    group->wait(group->barrier());
    if (group->rank() == 1) check_error(Errc::communication, gather);
    group->wait(group->barrier());
  }
}

TEST_CASE("A rank that never constructs its MpiComm is a timeout", "[.][absent]") {
  if (world().rank() == 0) {
    check_error(
        Errc::communication, [] { MpiComm comm(MPI_COMM_WORLD, {.timeout_seconds = 0.1}); },
        "not every rank");
  }
  world().wait(world().barrier());
}

// dead_rank.sh judges this one. Nobody may finalise MPI, which would wait for the dead rank.
TEST_CASE("A rank dies inside a collective", "[.][dies]") {
  const MpiComm comm = world().split({.timeout_seconds = 1});
  std::vector<float> values(4_MiB);
  world().wait(world().barrier());
  const auto error = error_of([&] {
    const CommTicket ticket = comm.all_reduce({.bytes = bytes_of(values)});
    if (comm.rank() == 1) die();
    comm.wait(ticket);
  });
  if (error && error->code() == Errc::communication) std::printf("survivor: %s\n", error->what());
  std::fflush(stdout);
  std::_Exit(0);
}

#endif
