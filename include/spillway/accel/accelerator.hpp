// The Accelerator concept: what spillway needs from the device that computes.
#pragma once

#include <concepts>
#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <spillway/accel/generator.hpp>
#include <spillway/core/tensor_view.hpp>

namespace spillway {

enum class MemoryKind {
  device,  ///< Where the accelerator computes.
  pinned   ///< Host memory that asynchronous copies may use.
};

struct AllocationRequest {
  std::size_t bytes = 0;
  std::size_t alignment = 64;  ///< In bytes, a power of two.
  MemoryKind kind = MemoryKind::device;
};

/// Either side may be host or device memory. They do not overlap.
struct CopyRequest {
  void* to = nullptr;
  const void* from = nullptr;
  std::size_t bytes = 0;
};

struct EventOptions {
  bool timed = false;  ///< Needed by `elapsed_seconds`, and makes recording dearer.
};

/// Counts what an accelerator and its copies allocated, of both kinds.
struct MemoryStats {
  std::size_t allocated_bytes = 0;  ///< The sizes of the live buffers.
  std::size_t reserved_bytes = 0;   ///< Held from the system: those, their padding and the cache.
  std::size_t peak_allocated_bytes = 0;
  std::size_t peak_reserved_bytes = 0;
  std::size_t pinned_bytes = 0;  ///< The part of `allocated_bytes` that is MemoryKind::pinned.
  std::size_t locked_bytes = 0;  ///< The part of `pinned_bytes` that the system agreed to lock.
};

namespace detail {

template <class A>
concept DescribesDevice = requires(const A acc, int index, DType dtype) {
  typename std::bool_constant<A::is_discrete>;
  typename std::bool_constant<A::is_synchronized>;
  typename std::bool_constant<A::uses_host_timers>;
  typename std::bool_constant<A::resolves_data_dependencies>;
  typename std::bool_constant<A::handles_memory_backpressure>;
  { A::communication_backend } -> std::convertible_to<std::string_view>;
  { A::visible_devices_variables } -> std::convertible_to<std::span<const std::string_view>>;
  { A::is_available() } -> std::same_as<bool>;
  { acc.device() } -> std::same_as<Device>;
  { acc.device_name() } -> std::same_as<std::string>;
  { acc.device_count() } -> std::same_as<int>;
  { acc.current_device() } -> std::same_as<int>;
  acc.set_device(index);
  { acc.supports(dtype) } -> std::same_as<bool>;
  { acc.generator() } -> std::same_as<Generator&>;
};

template <class A>
concept OrdersWork = std::semiregular<typename A::Stream> && std::movable<typename A::Event> &&
                     requires(const A acc, const typename A::Stream stream, typename A::Event event,
                              const typename A::Event recorded, void (*host_work)(),
                              void (*stream_work)(const typename A::Stream&)) {
                       { acc.create_stream() } -> std::same_as<typename A::Stream>;
                       { acc.create_event(EventOptions{}) } -> std::same_as<typename A::Event>;
                       acc.copy(CopyRequest{}, stream);
                       acc.enqueue(host_work, stream);
                       acc.record(event, stream);
                       acc.wait(recorded, stream);
                       { acc.is_done(recorded) } -> std::same_as<bool>;
                       { acc.elapsed_seconds(recorded, recorded) } -> std::same_as<double>;
                       acc.synchronize(recorded);
                       acc.synchronize(stream);
                       acc.synchronize();
                       acc.replay(acc.capture(stream_work, stream), stream);
                       acc.push_range(std::string_view());
                       { acc.pop_range() } noexcept;
                     };

template <class A>
concept ManagesMemory =
    std::movable<typename A::Buffer> && requires(const A acc, const typename A::Buffer buffer,
                                                 const void* address, const ConstTensorView view) {
      { acc.allocate(AllocationRequest{}) } -> std::same_as<typename A::Buffer>;
      { buffer.data() } -> std::same_as<std::byte*>;
      { buffer.size() } -> std::same_as<std::size_t>;
      { acc.is_pinned(address) } -> std::same_as<bool>;
      { acc.on_accelerator(view) } -> std::same_as<bool>;
      { acc.memory_stats() } -> std::same_as<MemoryStats>;
      { acc.total_bytes() } -> std::same_as<std::size_t>;
      { acc.available_bytes() } -> std::same_as<std::size_t>;
      acc.reset_peaks();
      acc.empty_cache();
    };

template <class A>
concept PinsMemory = requires(const A acc, std::span<std::byte> memory) {
  { acc.pin(memory) } -> std::same_as<typename A::Registration>;
};

template <class A>
concept ClearsMemory = requires(const A acc, void* to, const typename A::Stream stream) {
  acc.clear(to, std::size_t{}, stream);
};

}  // namespace detail

/// A cheap handle to a device. Copies share the counters, cache, generator and current device;
/// accelerators constructed apart share nothing. Calls are thread-safe, and failures throw Error.
///
/// Device
/// - `is_discrete`: device memory is not host memory, and is reached only by `copy`.
/// - `is_synchronized`: work is done when the call that queued it returns.
/// - `is_available()` never throws. `device()` is the tag for views of device memory.
///
/// Order
/// - `Stream{}` is the default stream, and a copy of a Stream is the same queue. Work on one stream
///   runs in order. Between streams there is no order but that made by `record` and `wait`.
/// - `copy` and `enqueue` (of a host function, which neither throws nor calls the accelerator) may
///   return before the work runs, so its memory stays valid and untouched until it has.
///   Host memory that is not pinned may be read as early as the call, and may make it block.
/// - `record` marks the work queued on a stream so far, replacing the event's earlier mark. `wait`
///   holds a stream's later work for the mark that the event has now, without blocking the caller.
///   An event that was never recorded is done. One thread at a time records an event.
/// - `elapsed_seconds` waits for two timed, recorded events; others are `invalid_argument`.
/// - `capture(work, stream)` makes a graph of what `work(stream)` queues, none of which happens
///   until `replay`. `work` may be called once or at every replay, so it queues the same each time.
///
/// Memory
/// - A Buffer owns uninitialised memory, and may outlive the accelerator. Destroy it only once the
///   work that uses it is done. One of no bytes, or default-constructed, holds null.
/// - `allocate` throws `over_budget` when the system refuses. A limit on locked memory alone does
///   not fail it: `locked_bytes` shows what was granted.
/// - `is_pinned` is true of every address inside this accelerator's live pinned buffers.
/// - After `empty_cache`, only live buffers are reserved. `reset_peaks` lowers the peaks to now.
/// - Optional: `pin(memory)` pins host memory of the caller's until the move-only Registration that
///   it returns is destroyed. One side of a copy lies within one registration, or outside them all.
/// - Optional: `clear(to, bytes, stream)` queues the writing of zeros to device memory.
/// - Optional: `is_capturing(stream)` lets a store refuse leases on a stream that is in a capture.
template <class A>
concept Accelerator = std::copyable<A> && detail::DescribesDevice<A> && detail::OrdersWork<A> &&
                      detail::ManagesMemory<A> && std::default_initializable<typename A::Buffer>;

/// Names a scope in the accelerator's profiler. Ranges nest within a thread.
template <Accelerator Acc>
class ProfilerRange {
 public:
  ProfilerRange(const Acc& accelerator, std::string_view name) : accelerator_(accelerator) {
    accelerator_.push_range(name);
  }
  ProfilerRange(const Acc&&, std::string_view) = delete;
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
  ~ProfilerRange() { accelerator_.pop_range(); }

 private:
  const Acc& accelerator_;
};

/// The environment variables, as names and values, that show a child process only `devices`.
template <Accelerator Acc>
std::vector<std::pair<std::string, std::string>> visible_devices_environment(
    std::span<const int> devices) {
  std::string list;
  for (const int index : devices) list += detail::concat(list.empty() ? "" : ",", index);
  std::vector<std::pair<std::string, std::string>> environment;
  environment.reserve(std::size(Acc::visible_devices_variables));
  for (const std::string_view name : Acc::visible_devices_variables) {
    environment.emplace_back(name, list);
  }
  return environment;
}

}  // namespace spillway
