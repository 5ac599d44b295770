// Controls the test double of NCCL, which defines nccl.h's functions over the double of CUDA.
//
// Ranks are threads or processes of this machine. The double takes the least helpful course that
// NCCL allows:
// - A group runs late on its stream. It reads every input first, and writes every output last.
// - No group ends before all the ranks that it involves have reached it.
// - Ranks that differ in their calls, counts, types or grouping hang until they abort.
// - An aborted group spoils its outputs, even after ncclCommAbort has returned.
// - A non-blocking communicator queues every other group only once it has been polled, and its
//   first exchange with a peer only once that peer has asked for it too.
// - A sum starts at a rank that depends on the element's position and the count, and rounds at
//   every step. Only ncclSum and ncclAvg exist.
#pragma once

#include <nccl.h>

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace spillway::test::fake_nccl {

struct Behaviour {
  bool disagreement_hangs = true;   ///< Or else the group ends at once, with spoilt outputs.
  bool abort_synchronizes = false;  ///< Abort and destroy wait for the device, to free memory.
  bool reports_lost_peers = false;  ///< Waiting for a rank that has left is an ncclRemoteError.
  int version = NCCL_VERSION_CODE;
};

/// Everything below concerns this process. `reset` also clears the faults and the counts.
void reset(const Behaviour& behaviour = {});

/// Makes one call fail, after `skipped` others. Queries and ncclCommAbort never fail.
void fail_call(std::size_t skipped, ncclResult_t result = ncclSystemError);
bool fault_is_pending();

/// The next group to run sets its communicator's asynchronous error, and hangs or spoils its
/// output.
void fail_next_group(ncclResult_t result, bool hangs);

/// NCCL launches a non-blocking group from a thread of its own. That of one group, after `skipped`
/// others, is so slow that it launches only when an abort has begun, which then joins it.
void launch_late(std::size_t skipped);

std::size_t calls_of(std::string_view function);
std::size_t live_communicators();

/// The rules that were broken since the last call. Each also failed the call that broke it.
std::vector<std::string> take_misuses();

}  // namespace spillway::test::fake_nccl
