// The state of the double, shared by its own sources. One mutex guards all of it.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <set>

#include "support/fake_cuda/control.hpp"

namespace spillway::test::fake_cuda {

using Lock = std::unique_lock<std::mutex>;

/// For each stream, by id, how many of its operations are known to come earlier.
using Clock = std::map<std::size_t, std::uint64_t>;

/// A mark, and all that is ordered before it.
struct Point {
  Mark mark{};
  Clock clock{};
};

struct Operation {
  const char* name = "";
  std::function<void()> work{};
  std::vector<Mark> after{};
  Clock clock{};
  bool may_block = false;
  std::size_t uploaded_bytes = 0;
};

/// Captured work replays in the order of its capture, which honours every dependency in it.
struct Graph {
  std::vector<Operation> operations;
  std::vector<std::shared_ptr<void>> owned;
};

struct Capture {
  Graph graph;
  std::shared_ptr<Queue> origin;
  const void* thread = nullptr;
  cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
  std::set<Queue*> unjoined;
  bool ruined = false;
  bool ended = false;
};

struct Queue : std::enable_shared_from_this<Queue> {
  std::size_t id = 0;
  int device = 0;
  bool legacy = false;
  bool blocking = false;  ///< Ordered with the legacy stream.
  bool destroyed = false;
  bool has_thread = false;
  std::deque<Operation> operations;
  std::uint64_t queued = 0;
  std::uint64_t wanted = 0;
  std::uint64_t done = 0;
  std::uint64_t last_obstacle = 0;  ///< The latest operation that may take any time.
  Clock clock;                      ///< Of the last operation queued.
  std::map<std::uint64_t, unsigned> polls;
  std::shared_ptr<Capture> capture;
  std::condition_variable wake;

  Point end() { return {{shared_from_this(), queued}, clock}; }
};

struct Upload {
  Mark mark;
  std::uint64_t obstacle = 0;  ///< Of its stream, when it was queued.
  std::size_t bytes = 0;
};

struct Access {
  std::size_t begin = 0;
  std::size_t end = 0;
  bool writes = false;
  std::size_t stream = 0;
  std::uint64_t position = 0;
  const char* name = "";
};

/// A device allocation, or pinned host memory.
struct Region {
  std::byte* address = nullptr;
  std::size_t bytes = 0;
  int device = -1;                         ///< Negative on the host.
  std::unique_ptr<std::byte[]> storage{};  ///< Null if the caller registered its own memory.
  int pinned_by = 0;
  std::vector<Access> accesses{};
};

struct ThreadState {
  int device = 0;
  cudaError_t last_error = cudaSuccess;
  cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
  Queue* queue = nullptr;  ///< With `operation`, what a stream's thread is running.
  const Operation* operation = nullptr;
  std::size_t pinnings = 0;
};
ThreadState& this_thread();

struct Machine {
  std::mutex mutex;
  std::condition_variable progress;
  Options options;
  Counts counts;
  std::map<std::string, std::size_t, std::less<>> calls;
  std::vector<std::string> faults;

  std::vector<Failure> failures;
  bool failed = false;
  cudaError_t sticky_error = cudaSuccess;
  std::size_t running =
      0;  ///< Copies and host functions under way. Kernels may block, and do not count.

  std::map<std::vector<void*>, WaitSite> sites;
  std::set<std::size_t> seen_sites;
  std::set<std::size_t> dropped_sites;
  std::set<std::size_t> dropped_waits;

  std::size_t queues_made = 0;
  std::size_t first_stream = 0;  ///< The first since `reset`, so that a seed repeats its delays.
  std::map<const void*, std::shared_ptr<Queue>> queues;  ///< Destroyed ones stay until finished.
  std::vector<std::shared_ptr<Capture>> captures;
  std::vector<Upload> uploads;  ///< Copies to a device that have yet to run.
  Clock host_clock;             ///< What any host thread has seen finish.

  std::map<const std::byte*, Region, std::greater<>> regions;

  void fault(std::string text);

  // queues.cpp
  Queue& create_queue(int device);
  /// Null, with a fault, for a dead handle.
  Queue* find_queue(cudaStream_t stream);
  /// Queues the operation, or adds it to the stream's capture.
  cudaError_t submit(Queue& queue, Operation operation);
  void want(const Mark& mark);
  void finish(Lock& lock, const Point& point);
  /// With a negative index, of every device.
  void finish_device(Lock& lock, int device);
  bool poll(const Point& point);
  /// Keeps clocks short. All work must have finished.
  void forget_dead_streams();
  void observe(const Point& point);

  // memory.cpp
  bool is_device_address(const void* address) const;
  /// The region that holds all of these bytes, if any.
  Region* find_region(const void* address, std::size_t bytes);
  bool overlaps_region(const void* address, std::size_t bytes) const;
  static std::size_t charge_for(std::size_t bytes);
  std::size_t bytes_on(int device) const;
  bool can_pin(std::size_t bytes) const {
    return bytes <= options.pinnable_bytes && counts.pinned_bytes <= options.pinnable_bytes - bytes;
  }
  std::byte* take_device_addresses(std::size_t bytes);
  void add_region(Region region);
  void remove_region(Region& region);
  /// The data behind an address, for the running operation. Checks the access for races.
  std::span<std::byte> access(const void* address, std::size_t bytes, bool writes);

  // control.cpp
  /// Counts a call, and gives the error that it is to fail with.
  cudaError_t enter(const char* name);
  /// Whether the wait that `call`, returning to `from`, is about to make is to be left out.
  bool drops_wait(const char* call, void* from);
};

/// Never destroyed, so that static objects can use it.
Machine& machine();

inline void merge(Clock& into, const Clock& from) {
  for (const auto& [stream, position] : from) into[stream] = std::max(into[stream], position);
}

}  // namespace spillway::test::fake_cuda
