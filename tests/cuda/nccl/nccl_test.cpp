// NcclComm when all goes well.
#include <cmath>
#include <numeric>
#include <random>

#include "comm/communicator_suite.hpp"
#include "cuda/nccl/nccl_support.hpp"

using namespace spillway;
using namespace spillway::test;

namespace {

using Bytes = std::vector<std::byte>;
using Sizes = std::vector<std::size_t>;
using Buffers = std::vector<std::span<std::byte>>;

std::size_t total(const Sizes& parts) {
  return std::accumulate(parts.begin(), parts.end(), std::size_t{0});
}

/// What `start(comm, buffers)` makes of `data` on the device, with only streams to keep the order.
template <class Start>
std::vector<Bytes> on_device(const NcclComm& comm, std::vector<Bytes> data, Start start) {
  const CudaAccelerator gpu;
  const auto producer = gpu.create_stream();
  const auto consumer = gpu.create_stream();
  gpu::delay(producer.native());
  std::vector<DeviceBytes> memory;
  Buffers buffers(data.size());
  memory.reserve(data.size());
  for (std::size_t i = 0; i < data.size(); ++i) {
    buffers[i] = memory.emplace_back(data[i], producer).span();
  }
  comm.start_after(producer);
  const CommTicket ticket = start(comm, buffers);
  comm.wait(ticket, consumer);
  for (std::size_t i = 0; i < data.size(); ++i) data[i] = memory[i].read(consumer);
  comm.wait(ticket);
  return data;
}

template <class Comm, class Start>
std::vector<Bytes> on_host(const Comm& comm, std::vector<Bytes> data, Start start) {
  comm.wait(start(comm, Buffers(data.begin(), data.end())));
  return data;
}

/// Whether NCCL, on the device and on the host, leaves the same bits as `reference`.
template <class Start>
bool matches(const World& reference, const NcclComm& comm, const std::vector<Bytes>& data,
             Start start) {
  const std::vector<Bytes> expected = on_host(reference, data, start);
  const bool device_matches = on_device(comm, data, start) == expected;
  return on_host(comm, data, start) == expected && device_matches;
}

/// Floats are `exact` if no order of adding them rounds. Other types get any bits.
Bytes terms(const DType& dtype, std::size_t bytes, unsigned seed, bool exact = false) {
  Bytes data = random_bytes(bytes, seed);
  std::mt19937 random(seed);
  detail::visit_arithmetic(dtype, [&]<class T>(T value) {
    if constexpr (!std::is_integral_v<T>) {
      for (std::size_t at = 0; at < bytes; at += sizeof value) {
        const float number = exact ? static_cast<float>(random() % 8) * 3
                                   : std::ldexp(std::normal_distribution<float>()(random),
                                                static_cast<int>(random() % 10));
        if constexpr (std::is_arithmetic_v<T>) {
          value = number;
        } else {
          value = T::from(number);
        }
        std::memcpy(&data[at], &value, sizeof value);
      }
    }
  });
  return data;
}

Sizes even_parts(const NcclComm& comm) {
  return Sizes(static_cast<std::size_t>(comm.size()), 1000);
}
Sizes uneven_parts(const NcclComm& comm) {
  Sizes parts{1608, 0, 24};
  parts.resize(static_cast<std::size_t>(comm.size()));
  return parts;
}

auto gather(const std::vector<Sizes>& parts) {
  return [=](const auto& comm, const Buffers& data) {
    std::vector<GatherBuffer> buffers(data.size());
    for (std::size_t i = 0; i < data.size(); ++i) buffers[i] = {data[i], parts[i]};
    return comm.all_gather({.buffers = buffers});
  };
}

/// Into the second buffer or, if there is none, in place.
auto scatter(const Sizes& parts, const DType& dtype, ReduceOp op, bool accumulate) {
  return [=](const auto& comm, const Buffers& data) {
    const auto rank = static_cast<std::size_t>(comm.rank());
    const auto own = data[0].subspan(detail::part_offset(parts, rank), parts[rank]);
    return comm.reduce_scatter(
        {data[0], data.size() == 2 ? data[1] : own, parts, dtype, op, accumulate});
  };
}

void check_reductions(const World& group, const NcclComm& comm, const DType& dtype, ReduceOp op,
                      bool exact) {
  INFO(comm.size() << " ranks, " << dtype.name() << ", " << detail::name_of(op));
  const auto rank = static_cast<unsigned>(comm.rank());
  for (const Sizes& parts : {even_parts(comm), uneven_parts(comm)}) {
    const Bytes input = terms(dtype, total(parts), rank, exact);
    const Bytes output = terms(dtype, parts[rank], rank + 10, exact);
    CHECK(matches(group, comm, {input, output}, scatter(parts, dtype, op, true)));
    CHECK(matches(group, comm, {input}, scatter(parts, dtype, op, false)));
  }
  CHECK(matches(
      group, comm, {terms(dtype, 1000, rank, exact)},
      [&](const auto& any, const Buffers& data) { return any.all_reduce({data[0], dtype, op}); }));
}

}  // namespace

TEST_CASE("NcclComm keeps the contract on host memory", "[ranks]") {
  const NcclSession session;
  for (const int ranks : {1, 2, 3}) {
    INFO(ranks << " ranks");
    const auto group = gpu_ranks(ranks);
    if (!group) continue;
    const NcclComm comm = bootstrap_nccl(*group, {600, ranks == 2 ? 1_MiB : 8_KiB});
    CommunicatorSuite<NcclComm>::run(comm, ranks != 2, true);
  }
}

TEST_CASE("NcclComm moves device memory in stream order", "[ranks]") {
  const NcclSession session;
  for (const int ranks : {1, 2, 3}) {
    INFO(ranks << " ranks");
    const auto group = gpu_ranks(ranks);
    if (!group) continue;
    const NcclComm comm = bootstrap_nccl(*group, {600, 4_KiB});
    const auto rank = static_cast<std::size_t>(comm.rank());
    const std::vector<Sizes> parts{even_parts(comm), uneven_parts(comm),
                                   Sizes(even_parts(comm).size())};
    CHECK(
        matches(*group, comm,
                {random_bytes(total(parts[0]), rank), random_bytes(total(parts[1]), rank + 5), {}},
                gather(parts)));
    CHECK(
        matches(*group, comm, {random_bytes(5001, rank)}, [](const auto& any, const Buffers& data) {
          return any.broadcast({data[0], any.size() - 1});
        }));

    std::vector<Bytes> letters;
    for (std::size_t peer = 0; peer < parts[0].size(); ++peer) {
      letters.push_back(random_bytes((rank + 2 * peer + 1) % 3 * 701, rank * 3 + peer));
      letters.emplace_back((peer + 2 * rank + 1) % 3 * 701);
    }
    CHECK(matches(*group, comm, letters, [](const auto& any, const Buffers& data) {
      std::vector<std::span<const std::byte>> send;
      Buffers receive;
      for (std::size_t i = 0; i < data.size(); i += 2) {
        send.emplace_back(data[i]);
        receive.push_back(data[i + 1]);
      }
      return any.all_to_all({send, receive});
    }));
  }
}

TEST_CASE("NcclComm reduces to the same bits as MpiComm, whatever the scratch", "[ranks]") {
  const NcclSession session;
  for (const int ranks : {1, 3}) {
    const auto group = gpu_ranks(ranks);
    if (!group) continue;
    const NcclComm comm = bootstrap_nccl(*group, {600, 4_KiB});
    check_reductions(*group, comm, DType::f32, ReduceOp::sum, false);
    check_reductions(*group, comm, DType::i16, ReduceOp::min, false);
    check_reductions(*group, comm.split({.scratch_bytes = 1_MiB}), DType::bf16, ReduceOp::avg,
                     false);
  }
}

TEST_CASE("With device_sum_bytes, NCCL adds floats on the device", "[ranks]") {
  const NcclSession session;
  for (const int ranks : {1, 2, 3}) {
    const auto group = gpu_ranks(ranks);
    if (!group) continue;
    const NcclComm comm = bootstrap_nccl(*group, {600, 8_KiB, 512});
    CHECK(comm.scratch_bytes() == 9_KiB);
    check_reductions(*group, comm, ranks == 2 ? DType::f16 : DType::bf16, ReduceOp::sum, true);
    if (ranks == 1) continue;
    check_reductions(*group, comm, DType::f64, ranks == 2 ? ReduceOp::avg : ReduceOp::max, true);

    const Sizes parts = even_parts(comm);
    const auto seed = static_cast<unsigned>(comm.rank());
    const std::vector data{terms(DType::f32, total(parts), seed), terms(DType::f32, 1000, 9)};
    const auto add = scatter(parts, DType::f32, ReduceOp::avg, true);
    const NcclComm roomy = comm.split({.scratch_bytes = 1_MiB});
    CHECK(on_device(comm, data, add) == on_device(roomy, data, add));

    const DeviceBytes memory(data[0], {});
    check_error(
        Errc::invalid_argument, [&] { return comm.all_reduce({memory.span().subspan(1, 8)}); },
        "aligned to 4");
    CudaAccelerator().synchronize();
  }
}

TEST_CASE("NcclComm takes more work than its queues and NCCL's groups hold", "[ranks]") {
  const NcclSession session;
  const auto group = gpu_ranks(std::min(world().size(), 2));
  if (!group) return;
  const NcclComm comm = bootstrap_nccl(*group, {600, 4_KiB});
  const auto rank = static_cast<std::size_t>(comm.rank());

  Bytes large = random_bytes(300_KiB, rank);
  std::vector<int> counts(100, 1);
  CommTicket last = comm.broadcast({large});
  for (int& count : counts) {
    last = comm.all_reduce({std::as_writable_bytes(std::span(&count, 1)), DType::i32});
  }
  comm.wait(last);
  CHECK(same_bytes(large, random_bytes(300_KiB, 0)));
  CHECK(counts == std::vector(100, comm.size()));

  Sizes parts{1, 2};
  parts.resize(static_cast<std::size_t>(comm.size()));
  const std::size_t each = total(parts);
  CHECK(matches(*group, comm, {random_bytes(1100 * each, rank)},
                [&](const auto& any, const Buffers& data) {
                  std::vector<GatherBuffer> buffers(1100);
                  for (std::size_t i = 0; i < 1100; ++i)
                    buffers[i] = {data[0].subspan(i * each, each), parts};
                  return any.all_gather({buffers});
                }));
}

TEST_CASE("NcclComm works over the user's own communicator, and leaves it alone", "[ranks]") {
  const NcclSession session;
  for (const int ranks : {1, 3}) {
    const auto group = gpu_ranks(ranks);
    if (!group) continue;
    ncclComm_t own = nullptr;
    const ncclUniqueId id = detail::share_nccl_ids(*group, group->rank() == 0)[0];
    REQUIRE(ncclCommInitRank(&own, ranks, id, group->rank()) == ncclSuccess);
    NcclComm(own).abandon("of no concern to the user's");
    const NcclComm comm(own, {600, group->rank() == ranks - 1 ? 8_KiB : 1_MiB});
    CHECK(ncclCommDestroy(own) == ncclSuccess);
    CHECK(comm.rank() == group->rank());
    CHECK(comm.scratch_bytes() == 8_KiB);
    CHECK(comm.device_scratch_bytes() == 4_KiB);
    CHECK(gather_values(comm, comm.rank()).back() == ranks - 1);
  }
}

TEST_CASE("A fused gather is one group, in place, and never stalls the device", "[ranks][double]") {
  const NcclSession session({.schedule = fake_cuda::Schedule::lazy});
  const auto group = gpu_ranks(3);
  if (!group) return;
  const NcclComm comm = bootstrap_nccl(*group, {600, 4_KiB});
  const std::vector parts{Sizes(3, 100'000), Sizes{5, 0, 100'000}};
  const DeviceBytes even(Bytes(300'000), {});
  const DeviceBytes uneven(Bytes(100'005), {});
  const CudaAccelerator gpu;
  const auto consumer = gpu.create_stream();
  fake_nccl::reset();
  const fake_cuda::Counts before = fake_cuda::counts();

  comm.start_after({});
  const CommTicket ticket = gather(parts)(comm, {even.span(), uneven.span()});
  comm.wait(ticket, consumer);

  const fake_cuda::Counts after = fake_cuda::counts();
  CHECK(after.device_synchronizations == before.device_synchronizations);
  CHECK(after.pageable_copies == 0);
  CHECK(after.bytes_to_host - before.bytes_to_host == 3 * sizeof(detail::NcclHeader));
  CHECK(after.peak_device_bytes == before.peak_device_bytes);
  CHECK(fake_nccl::calls_of("ncclGroupEnd") == 2);  // The header's, and the data's.
  CHECK(fake_nccl::calls_of("ncclAllGather") == 2);
  CHECK(fake_nccl::calls_of("ncclBroadcast") == 2);
}

TEST_CASE("NcclComm keeps to its device, whichever is current", "[ranks][double]") {
  const NcclSession session;
  const NcclComm comm = bootstrap_nccl(world(), {600, 4_KiB});
  const int other = 1 - comm.device();
  CudaAccelerator().set_device(other);
  CHECK(gather_values(comm.split({}), comm.rank()).back() == comm.size() - 1);
  CHECK(CudaAccelerator().current_device() == other);
  const auto foreign = CudaAccelerator().allocate({.bytes = 8});
  check_error(
      Errc::invalid_argument, [&] { return comm.broadcast({{foreign.data(), 8}, 0, "w"}); }, "'w'",
      detail::concat("on device ", other));
}

TEST_CASE("Without its wait for the producer, NcclComm gives wrong data", "[ranks][double]") {
  const NcclSession session;
  const auto group = gpu_ranks(1);
  if (!group) return;
  const NcclComm comm = bootstrap_nccl(*group, {600, 4_KiB});
  const std::vector data{random_bytes(64, 1), Bytes(64)};
  const auto is_right = [&] {
    return on_device(comm, data, scatter({64}, DType::u8, ReduceOp::sum, true))[1] == data[0];
  };
  const fake_cuda::Options lazy{.schedule = fake_cuda::Schedule::lazy};
  fake_cuda::reset(lazy);
  CHECK(is_right());
  CHECK(fake_cuda::faults().empty());
  std::size_t dropped = 0;
  for (const fake_cuda::WaitSite& site : fake_cuda::wait_sites()) {
    if (site.call != "cudaStreamWaitEvent") continue;  // The others are this test's own.
    INFO(site.where);
    fake_cuda::reset(lazy);
    fake_cuda::drop_waits_from(site);
    CHECK_FALSE(is_right());
    ++dropped;
  }
  fake_cuda::reset();
  CHECK(dropped == 1);
}
