// NcclComm with bad input, ranks that disagree or stay away, and calls that fail.
#include <array>
#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <thread>

#include "cuda/nccl/nccl_support.hpp"

namespace spillway::test {

TEST_CASE("NcclComm refuses bad options, memory and streams, and goes on", "[ranks]") {
  const NcclSession session;
  const auto group = gpu_ranks(1);
  if (!group) return;
  const auto refused = [](auto action, const char* words) {
    check_error(Errc::invalid_argument, action, words);
  };
  refused([] { return NcclComm(ncclComm_t{}); }, "null");
  refused([] { return NcclComm(ncclUniqueId{}, 2, 2); }, "no rank 2");
  refused([&] { return bootstrap_nccl(*group, {.timeout_seconds = 0}); }, "positive");
  refused([&] { return bootstrap_nccl(*group, {.scratch_bytes = 100}); }, "at least 4096");
  refused([&] { return bootstrap_nccl(*group, {.device_sum_bytes = 100}); }, "multiple of 16");

  const NcclComm comm = bootstrap_nccl(*group, {600, 4_KiB});
  refused([&] { return comm.split({.timeout_seconds = -1}); }, "positive");
  const CudaAccelerator gpu;
  const auto device = gpu.allocate({.bytes = 8});
  std::vector<std::byte> host(8);
  const std::array parts{host.size()};
  refused([&] { return comm.reduce_scatter({{device.data(), 8}, host, parts}); }, "one kind");
  const CommTicket ticket = comm.barrier();
  gpu.capture(
      [&](const CudaAccelerator::Stream& stream) {
        refused([&] { comm.start_after(stream); }, "capturing");
        refused([&] { comm.wait(ticket, stream); }, "capturing");
      },
      gpu.create_stream());
  refused([&] { comm.wait({ticket.id + 1}, {}); }, "not this communicator's");
  comm.wait(comm.barrier());
}

// NCCL leaves the outcome of calls that differ undefined, so only the double runs this.
TEST_CASE("NCCL ranks that disagree all get a mismatch", "[ranks][double]") {
  const NcclSession session;
  const auto group = gpu_ranks(3);
  if (!group) return;
  const bool odd = group->rank() == 2;
  std::vector<std::byte> data(6000);
  const DeviceBytes device(data, {});
  CudaAccelerator().synchronize();
  for (const bool hangs : {true, false}) {
    fake_nccl::reset({.disagreement_hangs = hangs, .reports_lost_peers = hangs});
    const auto disagree = [&](auto start, auto... words) {
      const NcclComm comm = bootstrap_nccl(*group, {600, 8_KiB});
      check_error(Errc::mismatch, [&] { comm.wait(start(comm)); }, words...);
      group->wait(group->barrier());
    };
    using C = const NcclComm&;
    disagree([&](C c) { return odd ? c.barrier() : c.broadcast({data}); }, "barrier", "broadcast");
    disagree([&](C c) { return c.all_reduce({device.span().first(odd ? 8 : 6000)}); }, "of 8 bytes",
             "of 6000 bytes", "rank 2");
    disagree([&](C c) { return c.broadcast({data, 0, odd ? "a" : "b"}); }, "'a'", "'b'");
    disagree([&](C c) { return c.broadcast({odd ? device.span() : data}); },
             "rank 2 device memory");
    const std::array<std::size_t, 3> parts{odd ? 6000U : 0U, odd ? 0U : 6000U, 0};
    const GatherBuffer buffer{device.span(), parts};
    disagree([&](C c) { return c.all_gather({{&buffer, 1}}); }, "other parts");
    std::array<std::span<const std::byte>, 3> send{};
    const std::array<std::span<std::byte>, 3> receive{};
    if (odd) send[0] = data;
    disagree([&](C c) { return c.all_to_all({send, receive}); }, "more or less");
  }
  check_error(
      Errc::mismatch, [&] { return bootstrap_nccl(*group, {600, 4_KiB, odd ? 16U : 32U}); },
      "device_sum_bytes");
}

TEST_CASE("An NCCL rank that never joins is a timeout", "[ranks]") {
  const NcclSession session;
  const auto group = gpu_ranks(1);
  if (!group) return;
  const ncclUniqueId id = detail::share_nccl_ids(*group, true)[0];
  check_error(Errc::communication, [&] { return NcclComm(id, 0, 2, {0.1}); }, "timed out");
}

TEST_CASE("After a timeout, NcclComm frees its streams and touches nothing", "[ranks]") {
  const NcclSession session;
  const auto group = gpu_ranks(2);
  if (!group) return;
  const CudaAccelerator gpu;
  const auto stream = gpu.create_stream();
  const NcclComm parent = bootstrap_nccl(*group, {600, 8_KiB});
  for (const bool leaves : {false, true}) {
    std::optional comm = parent.split({.timeout_seconds = 0.2});
    if (group->rank() == 1 && leaves) comm.reset();
    if (group->rank() == 0) {
      const std::vector<std::byte> known = random_bytes(5000, 1);
      const DeviceBytes device(known, stream);
      const auto host = std::make_shared<std::vector<std::byte>>(known);
      comm->start_after(stream);
      const CommTicket first = comm->broadcast({device.span(), 1, "w"});
      const CommTicket second = comm->broadcast({*host, 1, "h", host});
      const auto poll = [&] {
        while (!comm->is_done(second)) std::this_thread::sleep_for(std::chrono::milliseconds(1));
      };
      // A stream is never let on to what a failed collective has left.
      if (leaves)
        check_error(Errc::communication, [&] { comm->wait(first, stream); }, "broadcast 'w'");
      check_error(Errc::communication, poll, "broadcast 'w'");
      check_error(Errc::communication, [&] { comm->start_after(stream); }, "broadcast 'w'");
      CHECK(host.use_count() == 1);
      CHECK(same_bytes(*host, known));
      // Through a stream that NcclComm does not hold, so that a late write would be a race.
      const auto other = gpu.create_stream();
      gpu::upload(other.native(), device.span().data(), known);
      gpu.synchronize(stream);
      CHECK(same_bytes(device.read(other), known));
    }
    group->wait(group->barrier());
  }
  parent.wait(parent.barrier());
}

TEST_CASE("An abort waits for a launch that NCCL's own thread has yet to make", "[ranks][double]") {
  const NcclSession session;
  const auto group = gpu_ranks(1);
  if (!group) return;
  const NcclComm comm = bootstrap_nccl(*group, {600, 4_KiB}).split({.timeout_seconds = 0.1});
  const std::vector<std::byte> known = random_bytes(64, 1);
  const DeviceBytes device(known, {});
  CudaAccelerator().synchronize();
  fake_nccl::launch_late(1);
  check_error(Errc::communication, [&] { return comm.broadcast({device.span()}); }, "timed out");
  gpu::upload(nullptr, device.span().data(), known);
  wait_until([] { return fake_nccl::live_communicators() == 0; });
  fake_cuda::finish();
  CHECK(same_bytes(device.read({}), known));
}

TEST_CASE("An old NCCL and NCCL_COMM_ID are refused by name", "[ranks][double]") {
  const NcclSession session;
  const auto group = gpu_ranks(1);
  if (!group) return;
  fake_nccl::reset({.version = 22501});
  check_error(Errc::invalid_argument, [&] { return bootstrap_nccl(*group); }, "NCCL 2.25", "2.26");
  fake_nccl::reset();
  ::setenv("NCCL_COMM_ID", "127.0.0.1:1", 1);
  check_error(Errc::invalid_argument, [&] { return bootstrap_nccl(*group); }, "NCCL_COMM_ID");
  check_error(
      Errc::invalid_argument, [] { return NcclComm(ncclUniqueId{}, 0, 1); }, "NCCL_COMM_ID");
  ::unsetenv("NCCL_COMM_ID");
}

TEST_CASE("A start waits for room in the queue, under the timeout", "[ranks]") {
  const NcclSession session;
  const auto group = gpu_ranks(2);
  if (!group) return;
  const NcclComm parent = bootstrap_nccl(*group, {600, 4_KiB});
  const NcclComm many = parent.split({.timeout_seconds = 0.1});
  const NcclComm lengthy = parent.split({.timeout_seconds = 0.1});
  if (group->rank() == 0) {
    for (int i = 0; i < 64; ++i) static_cast<void>(many.barrier());
    check_error(Errc::communication, [&] { return many.barrier(); }, "timed out");
    std::vector<std::byte> data(300_KiB);
    check_error(Errc::communication, [&] { return lengthy.broadcast({data}); }, "timed out");
  }
  group->wait(group->barrier());
}

TEST_CASE("One stuck communicator does not hold up the failure of another", "[ranks][double]") {
  const NcclSession session;
  const auto group = gpu_ranks(2);
  if (!group) return;
  fake_nccl::reset({.abort_synchronizes = true});
  const std::size_t handles = fake_cuda::counts().live_handles;
  {
    const NcclComm stuck = bootstrap_nccl(*group, {600, 4_KiB});
    const NcclComm comm = stuck.split({.timeout_seconds = 0.1});
    if (group->rank() == 0) {
      static_cast<void>(stuck.barrier());
      check_error(Errc::communication, [&] { comm.wait(comm.barrier()); }, "timed out");
    }
    group->wait(group->barrier());
  }
  // What had to wait for the stuck one is freed in the background.
  wait_until([&] {
    return fake_cuda::counts().live_handles <= handles && fake_nccl::live_communicators() == 0;
  });
}

TEST_CASE("A kernel that is stuck does not hold up the end of an NcclComm", "[ranks][double]") {
  const NcclSession session;
  const auto group = gpu_ranks(1);
  if (!group) return;
  fake_nccl::reset({.abort_synchronizes = true});
  const auto stream = CudaAccelerator().create_stream();
  const std::size_t handles = fake_cuda::counts().live_handles;
  std::atomic<bool> ended = false;
  {
    const NcclComm comm = bootstrap_nccl(*group, {600, 4_KiB}).split({.timeout_seconds = 0.1});
    // If the communicator's end waited for this kernel, neither would ever end.
    fake_cuda::launch(stream.native(), [&] { wait_until([&] { return ended.load(); }); });
  }
  ended = true;
  fake_cuda::finish();
  wait_until([&] {
    return fake_cuda::counts().live_handles <= handles && fake_nccl::live_communicators() == 0;
  });
}

TEST_CASE("A peer that has gone is an error at once, if NCCL notices", "[ranks][double]") {
  const NcclSession session;
  const auto group = gpu_ranks(2);
  if (!group) return;
  fake_nccl::reset({.reports_lost_peers = true});
  const NcclComm comm = bootstrap_nccl(*group, {600, 4_KiB});
  if (group->rank() == 1) return;
  check_error(Errc::communication, [&] { comm.wait(comm.barrier()); }, "barrier", "remote process");
}

TEST_CASE("A background error is never a finished ticket", "[ranks][double]") {
  const NcclSession session;
  const auto group = gpu_ranks(1);
  if (!group) return;
  for (const bool hangs : {true, false}) {
    const NcclComm comm = bootstrap_nccl(*group, {600, 4_KiB});
    const CommTicket done = comm.barrier();
    comm.wait(done);
    fake_nccl::fail_next_group(ncclSystemError, hangs);
    const auto late = [&] {
      const CommTicket ticket = comm.barrier();
      if (!hangs) fake_cuda::finish();
      comm.wait(ticket);
    };
    check_error(Errc::communication, late, "system call");
    check_error(Errc::communication, [&] { comm.progress(); }, "system call");
    CHECK(comm.is_done(done));
  }
  CHECK(fake_nccl::calls_of("ncclCommAbort") == 2);
}

TEST_CASE("A header that is old or spoilt is not believed", "[ranks]") {
  std::array<detail::NcclHeader, 1> headers{{{detail::NcclHeader::Kind::host, "barrier"}}};
  headers[0].seal = headers[0].seal_for({7});
  CHECK(detail::are_intact(headers, {7}));
  CHECK_FALSE(detail::are_intact(headers, {8}));
  headers[0].text.back() = 'x';
  CHECK_FALSE(detail::are_intact(headers, {7}));
}

TEST_CASE("Any call of NCCL or CUDA may fail", "[ranks][double]") {
  const NcclSession session;
  const auto group = gpu_ranks(1);
  if (!group) return;
  const std::vector<std::byte> known = random_bytes(40, 1);
  const auto attempt = [&] {
    std::vector<std::byte> copy(known.size());
    const std::array parts{known.size()};
    const std::optional<Error> error = error_of([&] {
      const NcclComm comm = bootstrap_nccl(*group, {600, 4_KiB});
      comm.start_after({});
      const CommTicket ticket = comm.reduce_scatter({known, copy, parts, DType::u8});
      comm.wait(ticket, {});
      comm.wait(ticket);
    });
    CHECK((error || copy == known));
    CHECK(fake_nccl::live_communicators() == 0);
    return error;
  };
  std::size_t errors = 0;
  for (std::size_t skipped = 0; !fake_nccl::fault_is_pending(); ++skipped) {
    fake_nccl::fail_call(skipped);
    if (const auto error = attempt()) errors += error->code() == Errc::communication;
  }
  CHECK(errors > 10);
  fake_nccl::reset();

  for (const char* call : {"cudaMalloc", "cudaHostRegister", "cudaStreamCreateWithFlags",
                           "cudaEventCreateWithFlags", "cudaEventRecord", "cudaMemcpyAsync",
                           "cudaMemsetAsync", "cudaLaunchHostFunc", "cudaPointerGetAttributes"}) {
    for (std::size_t nth = 1; nth == 1 || fake_cuda::has_failed(); ++nth) {
      INFO(call << ' ' << nth);
      CHECK(fake_cuda::faults().empty());
      fake_cuda::reset({.max_delay_microseconds = 0});
      fake_cuda::fail({call, nth});
      const auto error = attempt();
      CHECK((error && error->code() == Errc::device) == fake_cuda::has_failed());
    }
  }
  fake_cuda::reset();
  fake_cuda::fail({"cudaEventQuery", 1, cudaErrorIllegalAddress, true});
  const auto fatal = attempt();
  CHECK((fatal && fatal->code() == Errc::device));
}

TEST_CASE("Destroying an NcclComm finishes what a stream waits for", "[ranks]") {
  const NcclSession session;
  const auto group = gpu_ranks(2);
  if (!group) return;
  const auto stream = CudaAccelerator().create_stream();
  const DeviceBytes device(random_bytes(100, static_cast<unsigned>(group->rank())), stream);
  {
    const NcclComm comm = bootstrap_nccl(*group, {600, 4_KiB});
    gpu::delay(stream.native());
    comm.start_after(stream);
    comm.wait(comm.broadcast({device.span(), 1}), stream);
  }
  CHECK(same_bytes(device.read(stream), random_bytes(100, 1)));
}

}  // namespace spillway::test
