// The double of NCCL is as strict as it says.
#include <array>
#include <chrono>
#include <thread>

#include "cuda/nccl/nccl_support.hpp"

namespace spillway::test {

TEST_CASE("The double of NCCL refuses what NCCL forbids", "[ranks][double]") {
  const NcclSession session;
  const auto group = gpu_ranks(1);
  if (!group) return;
  const detail::NcclLink link(detail::share_nccl_ids(*group, true)[0], {});
  const CudaAccelerator gpu;
  const auto device = gpu.allocate({.bytes = 64});
  std::byte* const at = device.data();
  std::array<std::byte, 8> host{};
  const auto refused = [&](const std::vector<detail::NcclCall>& calls, const char* words) {
    check_error(Errc::communication, [&] { link.launch(calls, nullptr); }, "invalid usage");
    const std::vector<std::string> misuses = fake_nccl::take_misuses();
    REQUIRE(misuses.size() == 1);
    CHECK(misuses[0].find(words) != std::string::npos);
  };
  using Kind = detail::NcclCall::Kind;
  const detail::NcclCall sound{Kind::all_gather, {at, at, 8}};
  refused({sound}, "still in progress");
  REQUIRE(link.ready());
  refused({{Kind::all_gather, {at, host.data(), 8}}}, "not in the memory");
  refused({{Kind::all_gather, {at + 4, at, 8}}}, "in place");
  refused({{Kind::all_reduce, {at + 2, at + 2, 8}, 0, DType::f32}}, "unaligned");
  refused({{Kind::broadcast, {at, at, 8}, 1}}, "no such rank");
  refused({sound, sound}, "writes what another uses");
  CudaAccelerator().set_device(1);
  refused({sound}, "current device");
}

TEST_CASE("On the double of NCCL, ranks that differ hang until they abort", "[ranks][double]") {
  const NcclSession session;
  const auto group = gpu_ranks(2);
  if (!group) return;
  const auto rank = static_cast<std::size_t>(group->rank());
  detail::NcclLink link(detail::share_nccl_ids(*group, rank == 0)[0], {rank, 2});
  while (!link.ready()) std::this_thread::yield();
  const auto stream = CudaAccelerator().create_stream();
  const DeviceBytes device(std::vector<std::byte>(8), stream);
  std::byte* const at = device.span().data();
  const detail::NcclCall call{detail::NcclCall::Kind::broadcast, {at, at, 4 + 4 * rank}};
  link.launch({&call, 1}, stream.native());
  REQUIRE(link.ready());
  group->wait(group->barrier());
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
  CHECK(fake_cuda::pending(stream.native()) != 0);
  link.abort();
  CHECK(device.read(stream)[0] != std::byte{});
}

}  // namespace spillway::test
