// The functions of nccl.h, with the rules that their callers must keep.
// NOLINTBEGIN(readability-identifier-naming)
#include <nccl.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <random>
#include <thread>
#include <utility>

#include <spillway/core/bytes.hpp>

#include "support/fake_nccl/member.hpp"

using namespace spillway;
using namespace spillway::test;
using namespace spillway::test::fake_nccl;

struct ncclComm {
  std::shared_ptr<Member> member;
  bool blocking = true;
  bool finalized = false;
  std::size_t groups = 0;
  /// The rest of the last call, which returns whether it has finished.
  std::function<bool()> in_progress{};
  std::thread launcher{};

  ncclResult_t poll() {
    if (in_progress && in_progress()) in_progress = nullptr;
    const ncclResult_t error = member->error;
    return error == ncclSuccess && in_progress ? ncclInProgress : error;
  }

  ncclResult_t carry_out(std::function<bool()> rest) {
    in_progress = std::move(rest);
    if (!blocking) return ncclInProgress;
    while (poll() == ncclInProgress) std::this_thread::sleep_for(std::chrono::microseconds(100));
    return member->error;
  }
};

namespace {

struct OpenGroup {
  int depth = 0;
  ncclResult_t failure = ncclSuccess;
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
  std::optional<Group> group{};
};
// A pointer, since static communicators make calls after this thread's objects have gone.
thread_local OpenGroup* open_group = nullptr;

/// Counts the call, and gives its planned failure.
ncclResult_t enter(const char* function) {
  const std::lock_guard lock(state().mutex);
  ++state().calls[function];
  if (state().planned_result == ncclSuccess || state().calls_to_skip-- != 0) return ncclSuccess;
  return std::exchange(state().planned_result, ncclSuccess);
}

ncclResult_t misuse(const char* function, const char* rule) {
  const std::lock_guard lock(state().mutex);
  state().misuses.push_back(detail::concat(function, ": ", rule));
  return ncclInvalidUsage;
}

std::optional<DType> dtype_of(ncclDataType_t type) {
  const DType types[] = {DType::i8,  DType::u8,  DType::i32, DType::u32, DType::i64,
                         DType::u64, DType::f16, DType::f32, DType::f64, DType::bf16};
  const auto index = static_cast<std::size_t>(type);
  return index < std::size(types) ? std::optional(types[index]) : std::nullopt;
}

bool overlap(std::span<const std::byte> a, std::span<const std::byte> b) {
  return !a.empty() && !b.empty() && std::less()(a.data(), b.data() + b.size()) &&
         std::less()(b.data(), a.data() + a.size());
}

/// The rule that `call` would break by joining `group`, or null.
const char* broken_rule(const Member& member, const Group& group, const Call& call) {
  if (call.peer >= member.size) return "there is no such rank";
  if (group.calls.size() == 2048) return "a group takes at most 2048 calls";
  if (call.op != ncclSum && call.op != ncclAvg) return "the double has only ncclSum and ncclAvg";
  const std::span<const std::byte> input = group.input(call);
  const std::span<const std::byte> output = group.output(call);
  for (const auto bytes : {input, output}) {
    if (bytes.empty()) continue;
    if (fake_cuda::device_of(bytes.data(), bytes.size()) != member.device) {
      return "a buffer is not in the memory of the communicator's device";
    }
    if (!detail::is_aligned(bytes.data(), call.dtype.block_bytes())) return "a buffer is unaligned";
  }
  const std::size_t own = member.rank * call.bytes();
  if (overlap(input, output) && input.data() + (call.kind == Kind::reduce_scatter ? own : 0) !=
                                    output.data() + (call.kind == Kind::all_gather ? own : 0)) {
    return "the buffers overlap, but not as a call in place needs";
  }
  for (const Call& other : group.calls) {
    if (overlap(output, group.output(other)) || overlap(output, group.input(other)) ||
        overlap(input, group.output(other))) {
      return "one call of a group writes what another uses";
    }
  }
  return nullptr;
}

ncclResult_t join_group(const char* function, Call call, ncclDataType_t type, ncclComm_t comm,
                        cudaStream_t stream) {
  if (const ncclResult_t planned = enter(function); planned != ncclSuccess) return planned;
  if (comm == nullptr || comm->finalized) return misuse(function, "the communicator has ended");
  if (comm->in_progress) return misuse(function, "the call before is still in progress");
  if (comm->member->error != ncclSuccess) return comm->member->error;
  const Member& member = *comm->member;
  if (fake_cuda::device_of(stream) != member.device ||
      fake_cuda::device_of(cudaStream_t{}) != member.device) {
    return misuse(function, "the stream or the current device is not the communicator's");
  }
  OpenGroup& open = *open_group;
  if (!open.group) {
    open.group.emplace(member.rank, member.size);
    open.comm = comm;
    open.stream = stream;
  }
  if (open.comm != comm || open.stream != stream) {
    return misuse(function, "a group of the double has one communicator and one stream");
  }
  if (!dtype_of(type)) return misuse(function, "the double does not know this type");
  call.dtype = *dtype_of(type);
  if (const char* rule = broken_rule(member, *open.group, call)) return misuse(function, rule);
  open.group->add(call);
  return ncclSuccess;
}

/// Whether the peers that `group` sends to and receives from have ever asked for this rank.
bool is_connected(const Member& member, const Group& group) {
  bool connected = true;
  for (const Call& call : group.calls) {
    if (!call.is_collective()) connected = member.wire.connect(call.peer) && connected;
  }
  return connected;
}

ncclResult_t close_group(ncclResult_t planned) {
  if (open_group->failure == ncclSuccess) open_group->failure = planned;
  if (--open_group->depth != 0) return planned;
  const std::unique_ptr<OpenGroup> open(std::exchange(open_group, nullptr));
  if (open->failure != ncclSuccess || !open->group) return open->failure;

  std::unique_lock lock(state().mutex);
  const auto launch = [member = open->comm->member, group = *open->group, stream = open->stream,
                       behaviour = state().behaviour,
                       fault = std::exchange(state().group_fault, {})] {
    if (!is_connected(*member, group)) return false;
    ++member->unfinished_groups;
    fake_cuda::launch(stream, [=] { member->run(group, behaviour, fault); });
    return true;
  };
  const bool late = state().late_group != 0 && --state().late_group == 0;
  lock.unlock();
  if (late) {
    open->comm->launcher = std::thread([launch, member = open->comm->member] {
      while (!member->wire.has_left(member->rank)) member->wire.doze();
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
      cudaSetDevice(member->device);
      launch();
    });
    return open->comm->carry_out([] { return false; });
  }
  return open->comm->groups++ % 2 == 0 && launch() ? ncclSuccess : open->comm->carry_out(launch);
}

void start_group() {
  if (open_group == nullptr) open_group = new OpenGroup;
  ++open_group->depth;
}

ncclResult_t add(const char* function, Kind kind, const void* from, void* to, std::size_t count,
                 ncclDataType_t type, ncclRedOp_t op, int peer, ncclComm_t comm,
                 cudaStream_t stream) {
  start_group();
  const Call call{kind, from, to, count, DType::u8, op, static_cast<std::size_t>(peer)};
  return close_group(join_group(function, call, type, comm, stream));
}

void synchronize_if_told() {
  std::unique_lock lock(state().mutex);
  const bool synchronizes = state().behaviour.abort_synchronizes;
  lock.unlock();
  if (synchronizes) fake_cuda::finish();
}

ncclResult_t release(ncclComm_t comm) {
  comm->member->wire.leave();
  delete comm;
  --state().live_communicators;
  return ncclSuccess;
}

}  // namespace

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError    ? "a remote process has gone"
         : result == ncclSystemError  ? "a system call failed"
         : result == ncclInvalidUsage ? "invalid usage"
                                      : "some other result";
}
const char* ncclGetLastError(ncclComm_t) { return ""; }

ncclResult_t ncclGetVersion(int* version) {
  const std::lock_guard lock(state().mutex);
  *version = state().behaviour.version;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  detail::concat("/spillway-nccl-", ::getpid(), '-', std::random_device()())
      .copy(id->internal, sizeof id->internal - 1);
  return enter(__func__);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  *comm = nullptr;
  if (const ncclResult_t planned = enter(__func__); planned != ncclSuccess) return planned;
  if (rank < 0 || rank >= size) return misuse(__func__, "there is no such rank");
  if (id.internal[0] != '/') return misuse(__func__, "the id is not from ncclGetUniqueId");
  if (config != nullptr && config->magic != 0xcafebeef) {
    return misuse(__func__, "the configuration lacks NCCL_CONFIG_INITIALIZER");
  }
  const auto member = std::make_shared<Member>(id.internal, static_cast<std::size_t>(rank),
                                               static_cast<std::size_t>(size),
                                               fake_cuda::device_of(cudaStream_t{}));
  *comm = new ncclComm{member, config == nullptr || config->blocking != 0};
  ++state().live_communicators;
  return (*comm)->carry_out([member] {
    if (!member->wire.everyone_joined()) return false;
    if (member->wire.shares_device()) {
      member->error = misuse("ncclCommInitRank", "two ranks share a device");
    }
    return true;
  });
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(comm, size, id, rank, nullptr);
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  if (const ncclResult_t planned = enter(__func__); planned != ncclSuccess) return planned;
  if (comm->in_progress || std::exchange(comm->finalized, true)) {
    return misuse(__func__, "the communicator is busy or has ended");
  }
  return comm->carry_out([member = comm->member] { return member->unfinished_groups == 0; });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  const ncclResult_t planned = enter(__func__);
  if (comm->in_progress || comm->member->unfinished_groups != 0) {
    misuse(__func__, "it would block, since the communicator is busy");
  }
  synchronize_if_told();
  release(comm);
  return planned;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  comm->member->wire.leave();
  std::unique_lock lock(state().mutex);
  ++state().calls[__func__];
  lock.unlock();
  if (comm->launcher.joinable()) comm->launcher.join();
  synchronize_if_told();
  return release(comm);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  if (comm == nullptr) return misuse(__func__, "the communicator has ended");
  *error = comm->poll();
  return ncclSuccess;
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int* count) {
  *count = static_cast<int>(comm->member->size);
  return ncclSuccess;
}
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
  *rank = static_cast<int>(comm->member->rank);
  return ncclSuccess;
}
ncclResult_t ncclCommCuDevice(const ncclComm_t comm, int* device) {
  *device = comm->member->device;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  const ncclResult_t planned = enter(__func__);
  if (planned == ncclSuccess) start_group();
  return planned;
}
ncclResult_t ncclGroupEnd() {
  if (open_group == nullptr) return misuse(__func__, "no group is open");
  return close_group(enter(__func__));
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return add(__func__, Kind::send, from, nullptr, count, type, ncclSum, peer, comm, stream);
}
ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add(__func__, Kind::receive, nullptr, to, count, type, ncclSum, peer, comm, stream);
}
ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return add(__func__, Kind::broadcast, from, to, count, type, ncclSum, root, comm, stream);
}
ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return add(__func__, Kind::all_gather, from, to, count, type, ncclSum, 0, comm, stream);
}
ncclResult_t ncclReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return add(__func__, Kind::reduce, from, to, count, type, op, root, comm, stream);
}
ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return add(__func__, Kind::all_reduce, from, to, count, type, op, 0, comm, stream);
}
ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return add(__func__, Kind::reduce_scatter, from, to, count, type, op, 0, comm, stream);
}
// NOLINTEND(readability-identifier-naming)
