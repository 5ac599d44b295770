// An NVIDIA GPU as an Accelerator. It uses the runtime's host API only, so any compiler builds it.
#pragma once

#include <cuda_runtime_api.h>
#include <nvtx3/nvToolsExt.h>

#include <array>
#include <atomic>
#include <concepts>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include <spillway/accel/accelerator.hpp>
#include <spillway/accel/detail/cuda_call.hpp>
#include <spillway/accel/detail/cuda_handles.hpp>
#include <spillway/accel/detail/cuda_memory.hpp>

static_assert(CUDART_VERSION >= 12000, "spillway: CudaAccelerator needs CUDA 12 or later");

namespace spillway {

/// Each call works on the accelerator's device, and leaves the thread's current device as it was.
/// Failures throw `device`, but for a refusal of memory, which is `over_budget`.
class CudaAccelerator {
  using Scope = detail::CudaDeviceScope;

 public:
  static constexpr bool is_discrete = true;
  static constexpr bool is_synchronized = false;
  static constexpr bool uses_host_timers = false;
  static constexpr bool resolves_data_dependencies = false;
  static constexpr bool handles_memory_backpressure = false;
  static constexpr std::string_view communication_backend = "nccl";
  static constexpr std::array<std::string_view, 1> visible_devices_variables{
      "CUDA_VISIBLE_DEVICES"};

  using Stream = detail::CudaStream;  ///< Converts from a cudaStream_t; `native()` gives it back.
  using Event = detail::CudaEvent;    ///< `Event(cudaEvent_t)` borrows; `native()` gives it back.
  using Graph = detail::CudaGraph;
  using Buffer = detail::OwnedBlock<detail::CudaAllocator, detail::CudaBlock>;
  using Registration = Buffer;

  /// On the calling thread's current device.
  CudaAccelerator() {
    device_count();
    int index = 0;
    detail::check_cuda(cudaGetDevice(&index), "CudaAccelerator");
    shared_->device = index;
  }
  explicit CudaAccelerator(int index) {
    check_index("CudaAccelerator", index);
    shared_->device = index;
  }
  // Declared so that a move copies: a handle is never empty.
  CudaAccelerator(const CudaAccelerator&) = default;
  CudaAccelerator& operator=(const CudaAccelerator&) = default;

  static bool is_available() noexcept {
    int count = 0;
    return detail::cuda_succeeded(cudaGetDeviceCount(&count)) && count > 0;
  }

  Device device() const { return {DeviceKind::cuda, current_device()}; }
  std::string device_name() const { return detail::concat("cuda:", current_device()); }
  int device_count() const {
    int count = 0;
    detail::check_cuda(cudaGetDeviceCount(&count), "looking for a CUDA device");
    return count;
  }
  int current_device() const { return shared_->device; }

  /// Moves this accelerator, its copies and the calling thread to a device. Streams, events and
  /// buffers stay with the one they were made on, so choose before making any, or a store.
  void set_device(int index) const {
    check_index("set_device", index);
    detail::check_cuda(cudaSetDevice(index), "set_device(", index, ')');
    shared_->device = index;
  }

  /// Whether the device has arithmetic for the type. Any type can be stored and copied.
  bool supports(DType dtype) const {
    if (dtype == DType::bf16) return compute_capability() >= 80;
    if (dtype == DType::f8_e4m3 || dtype == DType::f8_e5m2) return compute_capability() >= 89;
    return detail::has_plain_arithmetic(dtype);
  }

  /// Runs on the host. A kernel gets the same values from a GeneratorState, by `value_at`.
  Generator& generator() const { return shared_->generator; }

  /// Never ordered with the default stream, except by events.
  Stream create_stream() const {
    const int index = current_device();
    const Scope scope(index);
    cudaStream_t native = nullptr;
    detail::check_cuda(cudaStreamCreateWithFlags(&native, cudaStreamNonBlocking), "create_stream");
    Stream stream;
    stream.stream_ = {native, detail::CudaDeleter<cudaStreamDestroy>{index}};
    return stream;
  }

  /// A thread that waits for an untimed event sleeps, which leaves its core to the optimizer.
  Event create_event(EventOptions options = {}) const {
    const int index = current_device();
    const Scope scope(index);
    const unsigned flags =
        options.timed ? cudaEventDefault : cudaEventDisableTiming | cudaEventBlockingSync;
    cudaEvent_t native = nullptr;
    detail::check_cuda(cudaEventCreateWithFlags(&native, flags), "create_event");
    Event event;
    event.event_ = {native, {index}};
    return event;
  }

  void copy(const CopyRequest& request, const Stream& stream) const {
    if (request.bytes == 0) return;
    const Scope scope(current_device());
    detail::check_cuda(cudaMemcpyAsync(request.to, request.from, request.bytes, cudaMemcpyDefault,
                                       stream.native()),
                       "copying ", request.bytes, " bytes");
  }

  void clear(void* to, std::size_t bytes, const Stream& stream) const {
    if (bytes == 0) return;
    const Scope scope(current_device());
    detail::check_cuda(cudaMemsetAsync(to, 0, bytes, stream.native()), "clearing ", bytes,
                       " bytes");
  }

  /// CUDA may run all host functions on one thread, so `work` must not wait for other work.
  template <std::invocable Work>
  void enqueue(Work&& work, const Stream& stream) const {
    const Scope scope(current_device());
    detail::launch_host_function(std::make_unique<std::decay_t<Work>>(std::forward<Work>(work)),
                                 stream.native());
  }

  void record(Event& event, const Stream& stream) const {
    if (!event.event_) event = create_event();
    const Scope scope(current_device());
    detail::check_cuda(cudaEventRecord(event.native(), stream.native()), "recording an event");
  }

  void wait(const Event& event, const Stream& stream) const {
    if (!event.event_) return;
    const Scope scope(current_device());
    detail::check_cuda(cudaStreamWaitEvent(stream.native(), event.native(), cudaEventWaitDefault),
                       "making a stream wait for an event");
  }

  bool is_done(const Event& event) const {
    if (!event.event_) return true;
    const Scope scope(current_device());
    const cudaError_t result = cudaEventQuery(event.native());
    if (result != cudaErrorNotReady) detail::check_cuda(result, "polling an event");
    return detail::cuda_succeeded(result);
  }

  double elapsed_seconds(const Event& start, const Event& end) const {
    float milliseconds = 0;
    cudaError_t result = cudaErrorInvalidResourceHandle;
    if (start.event_ && end.event_) {
      const Scope scope(current_device());
      result = cudaEventElapsedTime(&milliseconds, start.native(), end.native());
      if (!detail::cuda_succeeded(result) && result == cudaErrorNotReady) {
        synchronize(start);
        synchronize(end);
        result = cudaEventElapsedTime(&milliseconds, start.native(), end.native());
      }
    }
    if (!detail::cuda_succeeded(result) && result == cudaErrorInvalidResourceHandle) {
      detail::fail_untimed_events();
    }
    detail::check_cuda(result, "elapsed_seconds");
    return static_cast<double>(milliseconds) / 1000;
  }

  void synchronize(const Event& event) const {
    if (!event.event_) return;
    const Scope scope(current_device());
    detail::check_cuda(cudaEventSynchronize(event.native()), "waiting for an event");
  }
  void synchronize(const Stream& stream) const {
    const Scope scope(current_device());
    detail::check_cuda(cudaStreamSynchronize(stream.native()), "waiting for a stream");
  }
  void synchronize() const {
    const Scope scope(current_device());
    detail::check_cuda(cudaDeviceSynchronize(), "waiting for the device");
  }

  /// Calls `work` once, with the accelerator's device current. The default stream cannot be
  /// captured, so `work` then gets another: it must queue on the stream that it is given.
  template <std::invocable<const Stream&> Work>
  Graph capture(Work&& work, const Stream& stream) const {
    const int index = current_device();
    const Scope scope(index);
    const Stream captured = stream == Stream() ? create_stream() : stream;
    detail::check_cuda(cudaStreamBeginCapture(captured.native(), cudaStreamCaptureModeThreadLocal),
                       "capture");
    detail::CudaHandle<cudaGraph_t, cudaGraphDestroy> nodes;
    const auto end = [&] {
      cudaGraph_t native = nullptr;
      const cudaError_t result = cudaStreamEndCapture(captured.native(), &native);
      nodes = {native, {index}};
      return result;
    };
    try {
      std::forward<Work>(work)(captured);
    } catch (...) {
      detail::cuda_succeeded(end());
      throw;
    }
    detail::check_cuda(end(), "capture");
    cudaGraphExec_t native = nullptr;
    detail::check_cuda(cudaGraphInstantiate(&native, nodes.get(), 0), "capture");
    Graph graph;
    graph.graph_ = {native, {index}};
    return graph;
  }

  /// Whether work that is queued on `stream` now goes into a graph, be it the engine's own.
  bool is_capturing(const Stream& stream) const {
    const Scope scope(current_device());
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    detail::check_cuda(cudaStreamIsCapturing(stream.native(), &status), "looking at a stream");
    return status != cudaStreamCaptureStatusNone;
  }

  void replay(const Graph& graph, const Stream& stream) const {
    if (!graph.graph_) detail::fail(Errc::invalid_argument, "replay: the graph is empty");
    const Scope scope(current_device());
    detail::check_cuda(cudaGraphLaunch(graph.native(), stream.native()), "replay");
  }

  /// NVTX ranges, which Nsight Systems shows.
  void push_range(std::string_view name) const { nvtxRangePushA(std::string(name).c_str()); }
  void pop_range() const noexcept { nvtxRangePop(); }

  /// Destroying a pinned buffer may wait for the whole device. So may destroying a device buffer,
  /// unless it fits in a cache of 64 MiB.
  [[nodiscard]] Buffer allocate(const AllocationRequest& request) const {
    return {{shared_, &shared_->allocator}, shared_->allocator.allocate(request, current_device())};
  }
  /// `memory` must be writable, share no page with pinned memory and outlive the registration,
  /// whose destructor may wait for the whole device. It is not counted in `memory_stats`.
  [[nodiscard]] Registration pin(std::span<std::byte> memory) const {
    return {{shared_, &shared_->allocator}, shared_->allocator.pin(memory, current_device())};
  }
  bool is_pinned(const void* address) const { return shared_->allocator.is_pinned(address); }
  bool on_accelerator(const ConstTensorView& view) const { return view.device() == device(); }

  MemoryStats memory_stats() const { return shared_->allocator.stats(); }
  void reset_peaks() const { shared_->allocator.reset_peaks(); }
  void empty_cache() const { shared_->allocator.empty_cache(); }

  /// Of the device, which other processes may be using too.
  std::size_t total_bytes() const { return device_memory().total; }
  std::size_t available_bytes() const { return device_memory().available; }

 private:
  struct Shared {
    detail::CudaAllocator allocator;
    Generator generator;
    std::atomic<int> device = 0;
  };

  struct DeviceMemory {
    std::size_t available = 0;
    std::size_t total = 0;
  };

  void check_index(const char* operation, int index) const {
    const int count = device_count();
    if (index < 0 || index >= count) {
      detail::fail(Errc::invalid_argument, operation, ": there is no CUDA device ", index,
                   " among the ", count, " that CUDA_VISIBLE_DEVICES leaves, which count from 0");
    }
  }

  int compute_capability() const {
    const auto attribute = [&](cudaDeviceAttr which) {
      int value = 0;
      detail::check_cuda(cudaDeviceGetAttribute(&value, which, current_device()), "supports");
      return value;
    };
    return 10 * attribute(cudaDevAttrComputeCapabilityMajor) +
           attribute(cudaDevAttrComputeCapabilityMinor);
  }

  DeviceMemory device_memory() const {
    const Scope scope(current_device());
    DeviceMemory memory;
    detail::check_cuda(cudaMemGetInfo(&memory.available, &memory.total), "measuring device memory");
    return memory;
  }

  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
};

static_assert(Accelerator<CudaAccelerator> && detail::PinsMemory<CudaAccelerator>);

}  // namespace spillway
