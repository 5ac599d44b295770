// The contract of the Accelerator concept as checks that every model passes. Device memory is
// reached only by `copy`, and nothing is assumed done before it was waited for.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <thread>
#include <utility>
#include <vector>

#include <spillway/accel/accelerator.hpp>

#include "support/files.hpp"
#include "support/test.hpp"

namespace spillway::test {

template <Accelerator Acc>
void check_device(const Acc& acc) {
  CHECK(Acc::is_available());
  CHECK(acc.device_count() >= 1);
  CHECK(!acc.device_name().empty());
  CHECK((acc.device().kind != DeviceKind::cpu) == Acc::is_discrete);
  CHECK(acc.supports(DType::f32));
  CHECK(!acc.supports(DType("made_up", 32, 18)));

  const int last = acc.device_count() - 1;
  Acc(acc).set_device(last);
  CHECK(acc.current_device() == last);
  check_error(Errc::invalid_argument, [&] { acc.set_device(-1); }, "set_device", "-1");
  CHECK(acc.current_device() == last);

  const ProfilerRange outer(acc, "outer");
  const ProfilerRange inner(acc, "inner");
}

template <Accelerator Acc>
void check_generator(const Acc& acc) {
  acc.generator().seed(7);
  const auto first = acc.generator()();
  const GeneratorState saved = Acc(acc).generator().state();
  CHECK(saved == GeneratorState{.seed = 7, .offset = 1});
  const auto second = Acc(acc).generator()();
  CHECK(second != first);
  acc.generator().set_state(saved);
  CHECK(acc.generator()() == second);
  acc.generator().seed(7);
  CHECK(acc.generator()() == first);
}

template <Accelerator Acc>
void check_allocation(const Acc& acc) {
  for (const MemoryKind kind : {MemoryKind::device, MemoryKind::pinned}) {
    for (const std::size_t bytes : {std::size_t{1}, std::size_t{513}, 1_MiB + 1}) {
      for (const std::size_t alignment : {std::size_t{1}, std::size_t{256}, 4_KiB, 4_MiB}) {
        CAPTURE(kind, bytes, alignment);
        const auto buffer = acc.allocate({.bytes = bytes, .alignment = alignment, .kind = kind});
        CHECK(buffer.size() == bytes);
        CHECK(detail::is_aligned(buffer.data(), alignment));
        CHECK(acc.is_pinned(buffer.data()) == (kind == MemoryKind::pinned));
        CHECK(acc.is_pinned(buffer.data() + bytes - 1) == (kind == MemoryKind::pinned));
        CHECK(acc.memory_stats().pinned_bytes == (kind == MemoryKind::pinned ? bytes : 0));
      }
    }
    CHECK(acc.allocate({.kind = kind}).data() == nullptr);
    for (const std::size_t bytes : {unlimited, unlimited / 4}) {
      check_error(
          Errc::over_budget, [&] { (void)acc.allocate({.bytes = bytes, .kind = kind}); },
          "refused");
    }
  }
  check_error(
      Errc::invalid_argument, [&] { (void)acc.allocate({.bytes = 8, .alignment = 48}); },
      "power of two", "48");
  CHECK(acc.memory_stats().allocated_bytes == 0);

  float ordinary = 0;
  CHECK(!acc.is_pinned(&ordinary));
  CHECK(acc.on_accelerator(ConstTensorView(&ordinary, DType::f32, {})) == !Acc::is_discrete);
  const auto buffer = acc.allocate({.bytes = 4});
  CHECK(acc.on_accelerator(ConstTensorView(buffer.data(), DType::f32, {}, acc.device())));
}

template <Accelerator Acc>
void check_counters(const Acc& acc) {
  auto kept = acc.allocate({.bytes = 1000});
  {
    const auto large = Acc(acc).allocate({.bytes = 3_MiB});
    CHECK(acc.memory_stats().allocated_bytes == 3_MiB + 1000);
    CHECK(acc.memory_stats().reserved_bytes >= 3_MiB + 1000);
  }
  CHECK(acc.memory_stats().allocated_bytes == 1000);
  CHECK(acc.memory_stats().peak_allocated_bytes == 3_MiB + 1000);

  kept = acc.allocate({.bytes = 10});
  typename Acc::Buffer moved = std::move(kept);
  acc.reset_peaks();
  CHECK(acc.memory_stats().peak_allocated_bytes == 10);

  moved = {};
  acc.empty_cache();
  acc.reset_peaks();
  CHECK(acc.memory_stats().reserved_bytes == 0);
  CHECK(acc.memory_stats().peak_reserved_bytes == 0);
  CHECK(acc.available_bytes() > 0);
  CHECK(acc.available_bytes() <= acc.total_bytes());
}

template <Accelerator Acc>
void check_threads(const Acc& acc) {
  std::vector<std::thread> threads(4);
  for (std::thread& thread : threads) {
    thread = std::thread([acc] {
      for (std::size_t i = 0; i < 100; ++i) {
        const auto kind = i % 5 == 0 ? MemoryKind::pinned : MemoryKind::device;
        const auto buffer = acc.allocate({.bytes = 1 + i % 3 * 300_KiB, .kind = kind});
        acc.generator()();
        if (i % 16 == 0) acc.empty_cache();
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  acc.empty_cache();
  CHECK(acc.memory_stats().reserved_bytes == 0);
  CHECK(acc.generator().state().offset == 400);
}

template <Accelerator Acc>
void check_stream_order(const Acc& acc) {
  constexpr std::size_t size = 100'003;
  const auto source = acc.allocate({.bytes = size, .kind = MemoryKind::pinned});
  const auto result = acc.allocate({.bytes = size, .kind = MemoryKind::pinned});
  const auto device = acc.allocate({.bytes = size});
  const auto producer = acc.create_stream();
  const typename Acc::Stream consumer{};
  auto uploaded = acc.create_event({});
  auto downloaded = acc.create_event({});
  CHECK(acc.is_done(uploaded));
  acc.wait(uploaded, consumer);
  acc.copy({}, consumer);

  for (std::uint64_t seed = 0; seed < 3; ++seed) {  // Events are reused.
    acc.enqueue([&] { fill_random({source.data(), size}, seed); }, producer);
    acc.copy({.to = device.data(), .from = source.data(), .bytes = size}, producer);
    acc.record(uploaded, producer);
    acc.wait(uploaded, consumer);
    acc.copy({.to = result.data(), .from = device.data(), .bytes = size}, consumer);
    acc.record(downloaded, consumer);
    if constexpr (Acc::is_synchronized) CHECK(acc.is_done(downloaded));
    acc.synchronize(downloaded);
    CHECK(acc.is_done(uploaded));
    CHECK(same_bytes({result.data(), size}, random_bytes(size, seed)));
  }
}

template <Accelerator Acc>
void check_timing(const Acc& acc) {
  const auto stream = acc.create_stream();
  auto start = acc.create_event({.timed = true});
  auto end = acc.create_event({.timed = true});
  auto untimed = acc.create_event({});
  acc.record(start, stream);
  acc.record(untimed, stream);
  check_error(Errc::invalid_argument, [&] { acc.elapsed_seconds(start, end); }, "record");
  check_error(Errc::invalid_argument, [&] { acc.elapsed_seconds(start, untimed); }, "timed");
  acc.enqueue([] { std::this_thread::sleep_for(std::chrono::milliseconds(2)); }, stream);
  acc.record(end, stream);
  CHECK(acc.elapsed_seconds(start, end) >= 0.001);
}

template <Accelerator Acc>
void check_graph(const Acc& acc) {
  const auto host = acc.allocate({.bytes = 2, .kind = MemoryKind::pinned});
  const auto device = acc.allocate({.bytes = 1});
  std::byte& input = host.data()[0] = std::byte{1};
  std::byte& output = host.data()[1] = std::byte{0};
  const auto stream = acc.create_stream();
  const auto graph = acc.capture(
      [&](const typename Acc::Stream& on) {
        acc.copy({.to = device.data(), .from = &input, .bytes = 1}, on);
        acc.copy({.to = &output, .from = device.data(), .bytes = 1}, on);
      },
      stream);
  acc.synchronize();
  CHECK(output == std::byte{0});

  for (const std::byte value : {std::byte{7}, std::byte{9}}) {
    input = value;
    acc.replay(graph, stream);
    acc.synchronize(stream);
    CHECK(output == value);
  }
}

/// Call it from a TEST_CASE. `make` returns a new accelerator each time.
template <class Make>
void run_accelerator_suite(Make make) {
  SECTION("device") { check_device(make()); }
  SECTION("generator") { check_generator(make()); }
  SECTION("allocation") { check_allocation(make()); }
  SECTION("counters") { check_counters(make()); }
  SECTION("threads") { check_threads(make()); }
  SECTION("stream order") { check_stream_order(make()); }
  SECTION("timing") { check_timing(make()); }
  SECTION("graph") { check_graph(make()); }
  SECTION("accelerators share nothing, and a buffer outlives its own") {
    const auto buffer = make().allocate({.bytes = 1_MiB, .kind = MemoryKind::pinned});
    std::memset(buffer.data(), 1, buffer.size());
    CHECK(make().memory_stats().allocated_bytes == 0);
  }
}

}  // namespace spillway::test
