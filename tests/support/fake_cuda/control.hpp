// Steers the test double of the CUDA runtime, which a test links in place of cudart.
//
// Device addresses fault on the host: the data is elsewhere, and starts as `poison`. Each stream is
// a thread. Whatever the schedule, the double tracks which operations are ordered, so two that
// touch the same device or pinned bytes with no order between them, one of them writing, are a
// fault. Copies to a device that are free to start run first in, first out, across streams.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace spillway::test::fake_cuda {

inline constexpr std::byte poison{0xFF};  // A NaN in every floating-point type.

enum class Schedule {
  delayed,  ///< Work starts by itself, after delays drawn from the seed.
  lazy      ///< Work starts only when something waits for it, or has polled it `patience` times.
};

struct Options {
  Schedule schedule = Schedule::delayed;
  std::uint64_t seed = 0;
  int devices = 2;                          ///< 0 for a machine with a driver and no device.
  std::size_t device_bytes = 1ULL << 30;    ///< Of each device.
  std::size_t pinnable_bytes = 1ULL << 30;  ///< Pinning more than this fails.
  unsigned max_delay_microseconds = 200;
  unsigned patience = 16;
};

/// Finishes all queued work, then forgets faults, counts, planned failures and dropped waits, and
/// makes device 0 current on this thread. Live memory, streams and events stay.
void reset(const Options& options = {});

/// Finishes all queued work. Unlike cudaDeviceSynchronize, it is not counted and cannot fail.
void finish();

struct Counts {
  /// cudaDeviceSynchronize, and the calls that imply it: cudaFree, cudaFreeHost,
  /// cudaHostUnregister.
  std::size_t device_synchronizations = 0;
  std::size_t pageable_copies = 0;  ///< Asynchronous ones between a device and unpinned memory.
  std::size_t bytes_to_device = 0;
  std::size_t bytes_to_host = 0;
  /// Queued to a device on any stream, and not yet copied, when the latest such copy was queued.
  std::size_t bytes_ahead_of_last_copy = 0;
  std::size_t untouched_pinnings = 0;  ///< Registrations of pages that were not all resident.
  std::size_t waits = 0;  ///< cudaStreamWaitEvent, cudaEventSynchronize and cudaStreamSynchronize.
  std::size_t device_bytes = 0;  ///< What the driver would charge now, on all devices.
  std::size_t peak_device_bytes = 0;
  std::size_t pinned_bytes = 0;
  std::size_t peak_pinned_bytes = 0;
  std::size_t live_handles = 0;  ///< Allocations, registrations, streams, events and graphs.
};
Counts counts();
/// Calls of the function of this name, such as "cudaMalloc". With no name, of all that can fail.
std::size_t calls(std::string_view name = {});
/// The calls of cudaHostRegister that this thread has made.
std::size_t pinnings_here();

/// Misuse that CUDA would not report: races, use of freed or foreign memory, dead handles, and
/// CUDA calls from a host function. A sound test ends with none.
std::vector<std::string> faults();

struct Failure {
  std::string call{};   ///< A function's name, or empty for any.
  std::size_t nth = 1;  ///< Counted from now, and from 1.
  cudaError_t error = cudaErrorUnknown;
  /// As after a kernel's fault: every later call fails too, and queued work is thrown away.
  bool sticky = false;
};
/// The failed call has no effect.
void fail(const Failure& failure);
/// Whether a planned failure has happened.
bool has_failed();

/// A place in the program that has waited: the caller of the function that called CUDA. Inlining
/// moves and multiplies such places, so tests of them are compiled without it.
struct WaitSite {
  std::size_t id = 0;  ///< The same for the whole process.
  std::string call{};
  std::string where{};  ///< The arguments with which `addr2line -Cfie` names it.
};
/// Those seen since `reset`.
std::vector<WaitSite> wait_sites();
/// These make waits return success without waiting. `nth` counts from now, and from 1.
void drop_waits_from(const WaitSite& site);
void drop_wait(std::size_t nth);

struct Queue;
/// The work of a stream up to some operation.
struct Mark {
  std::shared_ptr<Queue> queue{};
  std::uint64_t position = 0;
};

/// Queues `kernel`, which runs on the stream's thread and may block. It makes no CUDA call and no
/// Catch2 assertion. Throws std::logic_error unless the stream is of the thread's current device.
Mark launch(cudaStream_t stream, std::function<void()> kernel);
/// Lets lazy work start without waiting for it, as a collective needs of its peers. Any thread.
void hurry(const Mark& mark);

/// Inside a kernel: the data behind device or pinned addresses. `write` may read too.
std::span<const std::byte> read(const void* address, std::size_t bytes);
std::span<std::byte> write(void* address, std::size_t bytes);

/// The device that holds all of these bytes, or -1.
int device_of(const void* address, std::size_t bytes = 1);
int device_of(cudaStream_t stream);
/// The operations on a stream that have not finished.
std::size_t pending(cudaStream_t stream);

}  // namespace spillway::test::fake_cuda
