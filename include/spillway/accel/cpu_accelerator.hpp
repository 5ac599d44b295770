#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include <spillway/accel/accelerator.hpp>
#include <spillway/accel/detail/host_allocator.hpp>
#include <spillway/accel/detail/host_info.hpp>

namespace spillway {

/// The host as an Accelerator. Work runs inside the call that queues it, so streams, events and
/// graphs order nothing and cost nothing, and code written for a device runs unchanged.
class CpuAccelerator {
  using Clock = std::chrono::steady_clock;

 public:
  static constexpr bool is_discrete = false;
  static constexpr bool is_synchronized = true;
  static constexpr bool uses_host_timers = true;
  static constexpr bool resolves_data_dependencies = true;
  static constexpr bool handles_memory_backpressure = true;
  static constexpr std::string_view communication_backend = "mpi";
  /// The CPU has no such variable of its own; launchers use CUDA's to hand each rank its share.
  static constexpr std::array<std::string_view, 1> visible_devices_variables{
      "CUDA_VISIBLE_DEVICES"};

  struct Stream {
    friend constexpr bool operator==(const Stream&, const Stream&) = default;
  };

  class Event {
    friend CpuAccelerator;
    bool timed_ = false;
    std::optional<Clock::time_point> time_;
  };

  using Buffer = detail::HostBuffer;

  CpuAccelerator() = default;
  // Declared so that a move copies: a handle is never empty.
  CpuAccelerator(const CpuAccelerator&) = default;
  CpuAccelerator& operator=(const CpuAccelerator&) = default;

  static constexpr bool is_available() { return true; }

  /// Index 0 whatever the current device, since all of them address the same memory.
  Device device() const { return {}; }
  std::string device_name() const { return "cpu"; }

  /// LOCAL_SIZE when that is positive, else the NUMA nodes that have cores.
  int device_count() const {
    const int local_size = index_from_environment("LOCAL_SIZE");
    return local_size > 0 ? local_size : detail::numa_node_count();
  }

  /// What `set_device` chose, else LOCAL_RANK, else 0.
  int current_device() const {
    const int chosen = shared_->chosen_device;
    return chosen >= 0 ? chosen : index_from_environment("LOCAL_RANK");
  }

  /// Binds no thread and no memory. Ranks may outnumber nodes, so there is no upper limit.
  void set_device(int index) const {
    if (index < 0) {
      detail::fail(Errc::invalid_argument, "set_device: devices count from 0, so there is no ",
                   index);
    }
    shared_->chosen_device = index;
  }

  /// Whether host kernels have arithmetic for the type. Any type can be stored and copied.
  bool supports(DType dtype) const {
    return dtype == DType::bf16 || detail::has_plain_arithmetic(dtype);
  }

  /// Starts from seed 0, and lives as long as any copy of this accelerator.
  Generator& generator() const { return shared_->generator; }

  Stream create_stream() const { return {}; }
  Event create_event(EventOptions options = {}) const {
    Event event;
    event.timed_ = options.timed;
    return event;
  }

  void copy(const CopyRequest& request, Stream) const {
    if (request.bytes != 0) std::memcpy(request.to, request.from, request.bytes);
  }
  template <std::invocable Work>
  void enqueue(Work&& work, Stream) const {
    std::forward<Work>(work)();
  }

  void record(Event& event, Stream) const {
    if (event.timed_) event.time_ = Clock::now();
  }
  void wait(const Event&, Stream) const {}
  bool is_done(const Event&) const { return true; }
  double elapsed_seconds(const Event& start, const Event& end) const {
    if (!start.time_ || !end.time_) detail::fail_untimed_events();
    return std::chrono::duration<double>(*end.time_ - *start.time_).count();
  }

  void synchronize(const Event&) const {}
  void synchronize(Stream) const {}
  void synchronize() const {}

  /// The graph is the function itself, which each replay calls.
  template <std::invocable<const Stream&> Work>
  Work capture(Work work, Stream) const {
    return work;
  }
  template <std::invocable<const Stream&> Graph>
  void replay(const Graph& graph, Stream stream) const {
    graph(stream);
  }

  /// Host profilers sample stacks and take no ranges.
  void push_range(std::string_view) const {}
  void pop_range() const noexcept {}

  [[nodiscard]] Buffer allocate(const AllocationRequest& request) const {
    return {{shared_, &shared_->allocator}, shared_->allocator.allocate(request)};
  }
  bool is_pinned(const void* address) const { return shared_->allocator.is_pinned(address); }
  bool on_accelerator(const ConstTensorView& view) const {
    return view.device().kind == DeviceKind::cpu;
  }

  MemoryStats memory_stats() const { return shared_->allocator.stats(); }
  void reset_peaks() const { shared_->allocator.reset_peaks(); }
  void empty_cache() const { shared_->allocator.empty_cache(); }

  /// These two honour cgroup limits, and read the system's figures anew on each call.
  std::size_t total_bytes() const { return detail::host_memory().total_bytes; }
  std::size_t available_bytes() const { return detail::host_memory().available_bytes; }
  /// All that the process has in memory, whoever allocated it.
  std::size_t resident_bytes() const { return detail::resident_bytes(); }

 private:
  struct Shared {
    detail::HostAllocator allocator;
    Generator generator;
    std::atomic<int> chosen_device = -1;
  };

  /// 0 when the variable is unset, empty, or -1, by which launchers mean "not distributed".
  static int index_from_environment(const char* name) {
    const char* const value = std::getenv(name);
    const std::string_view text = value != nullptr ? value : "";
    if (text == "-1") return 0;
    if (text.size() > 9 || text.find_first_not_of("0123456789") != std::string_view::npos) {
      detail::fail(Errc::invalid_argument, "the environment variable ", name, " is '", text,
                   "'; set it to a whole number from 0 to 999999999, or unset it");
    }
    return static_cast<int>(detail::procfs::number(text).value_or(0));
  }

  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
};

static_assert(Accelerator<CpuAccelerator>);

}  // namespace spillway
