// The calls to NCCL that a communicator makes, each of them checked.
#pragma once

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <chrono>
#include <cstddef>
#include <cstdlib>
#include <future>
#include <span>
#include <string_view>
#include <utility>

#include <spillway/accel/detail/cuda_call.hpp>
#include <spillway/comm/detail/nccl_schedule.hpp>
#include <spillway/comm/detail/nccl_waiting.hpp>
#include <spillway/core/error.hpp>

static_assert(NCCL_VERSION_CODE >= 22600, "spillway: NcclComm needs NCCL 2.26 or later");

namespace spillway::detail {

/// `ncclInProgress` is no failure: the outcome comes later, from ncclCommGetAsyncError.
inline void check_nccl(ncclResult_t result, std::string_view call) {
  if (result == ncclSuccess || result == ncclInProgress) return;
  const std::string_view reason = ncclGetLastError(nullptr);
  fail(Errc::communication, call, ": ", ncclGetErrorString(result), reason.empty() ? "" : ": ",
       reason);
}

inline void check_nccl_setup() {
  int version = 0;
  check_nccl(ncclGetVersion(&version), "ncclGetVersion");
  if (version < 22600) {
    fail(Errc::invalid_argument, "NcclComm: this is NCCL ", version / 10000, '.',
         version / 100 % 100,
         ", which can crash with two communicators on one thread; install 2.26 or later");
  }
  if (std::getenv("NCCL_COMM_ID") != nullptr) {
    fail(Errc::invalid_argument, "NcclComm: NCCL_COMM_ID gives every communicator the same id, so ",
         "their ranks would mix; unset it, and share an id or use bootstrap_nccl");
  }
}

inline ncclDataType_t nccl_type(const DType& dtype) {
  return dtype == DType::f64    ? ncclFloat64
         : dtype == DType::f32  ? ncclFloat32
         : dtype == DType::f16  ? ncclFloat16
         : dtype == DType::bf16 ? ncclBfloat16
                                : ncclUint8;
}

/// An ncclComm_t. One made here is non-blocking, so that no call waits for another rank and every
/// wait can time out. One that is borrowed is never aborted or destroyed.
class NcclLink {
 public:
  /// On the current device. Usable once `ready`.
  NcclLink(const ncclUniqueId& id, Seat seat) : seat_(seat), owned_(true) {
    check_nccl_setup();
    check_cuda(cudaGetDevice(&device_), "NcclComm: looking for a CUDA device");
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    const ncclResult_t result = ncclCommInitRankConfig(&comm_, static_cast<int>(seat.size), id,
                                                       static_cast<int>(seat.rank), &config);
    if (result != ncclSuccess && result != ncclInProgress && comm_ != nullptr) ncclCommAbort(comm_);
    check_nccl(result, "ncclCommInitRankConfig");
  }

  explicit NcclLink(ncclComm_t borrowed) : comm_(borrowed) {
    if (borrowed == nullptr) fail(Errc::invalid_argument, "NcclComm: the ncclComm_t is null");
    check_nccl_setup();
    if (!ready()) {
      fail(Errc::invalid_argument, "NcclComm: the ncclComm_t is still busy; first poll ",
           "ncclCommGetAsyncError until it no longer gives ncclInProgress");
    }
    int rank = 0;
    int size = 0;
    check_nccl(ncclCommUserRank(comm_, &rank), "ncclCommUserRank");
    check_nccl(ncclCommCount(comm_, &size), "ncclCommCount");
    check_nccl(ncclCommCuDevice(comm_, &device_), "ncclCommCuDevice");
    seat_ = {static_cast<std::size_t>(rank), static_cast<std::size_t>(size)};
  }

  NcclLink(const NcclLink&) = delete;
  NcclLink& operator=(const NcclLink&) = delete;
  ~NcclLink() {
    abort();
    if (released_.valid()) released_.wait();
  }

  Seat seat() const { return seat_; }
  int device() const { return device_; }
  bool owned() const { return owned_; }

  /// Whether the last call has taken effect. Until then its work is not on the stream, and no other
  /// call may follow. Throws what has gone wrong in the background.
  bool ready() const {
    ncclResult_t state = ncclSuccess;
    check_nccl(ncclCommGetAsyncError(comm_, &state), "ncclCommGetAsyncError");
    check_nccl(state, "NCCL failed in the background");
    return state == ncclSuccess;
  }

  void launch(std::span<const NcclCall> calls, cudaStream_t stream) const {
    check_nccl(ncclGroupStart(), "ncclGroupStart");
    try {
      for (const NcclCall& call : calls) add(call, stream);
    } catch (...) {
      ncclGroupEnd();  // An open group would swallow this thread's later calls.
      throw;
    }
    check_nccl(ncclGroupEnd(), "ncclGroupEnd");
  }

  /// Starts to flush what this rank still has to send. `destroy` may follow once `ready`.
  void finalize() const { check_nccl(ncclCommFinalize(comm_), "ncclCommFinalize"); }

  /// ncclCommDestroy blocks even a non-blocking communicator: it may wait for the node's other
  /// ranks, and it frees memory. If it fails, there is nothing left to try.
  void destroy(double patience_seconds) {
    released_ =
        release_aside(device_, [comm = std::exchange(comm_, nullptr)] { ncclCommDestroy(comm); });
    if (released_.valid()) released_.wait_for(std::chrono::duration<double>(patience_seconds));
  }

  /// Makes NCCL's kernels return soon, queued ones too, whatever they have done.
  void abort() noexcept {
    if (!owned_ || comm_ == nullptr) return;
    released_ =
        release_aside(device_, [comm = std::exchange(comm_, nullptr)] { ncclCommAbort(comm); });
  }
  /// Whether an abort has ended within this time. Only then can NCCL's own thread launch no more.
  bool has_aborted(double patience_seconds) const {
    return comm_ == nullptr &&
           (!released_.valid() || released_.wait_for(std::chrono::duration<double>(
                                      patience_seconds)) == std::future_status::ready);
  }

 private:
  void add(const NcclCall& call, cudaStream_t stream) const {
    const auto& [to, from, bytes] = call.data;
    const std::size_t count = bytes / call.dtype.block_bytes();
    const ncclDataType_t type = nccl_type(call.dtype);
    const ncclRedOp_t op = call.op == ReduceOp::avg ? ncclAvg : ncclSum;
    const int peer = static_cast<int>(call.peer);
    switch (call.kind) {
      case NcclCall::Kind::all_gather:
        return check_nccl(ncclAllGather(from, to, count, type, comm_, stream), "ncclAllGather");
      case NcclCall::Kind::broadcast:
        return check_nccl(ncclBroadcast(from, to, count, type, peer, comm_, stream),
                          "ncclBroadcast");
      case NcclCall::Kind::send:
        return check_nccl(ncclSend(from, count, type, peer, comm_, stream), "ncclSend");
      case NcclCall::Kind::receive:
        return check_nccl(ncclRecv(to, count, type, peer, comm_, stream), "ncclRecv");
      case NcclCall::Kind::all_reduce:
        return check_nccl(ncclAllReduce(from, to, count, type, op, comm_, stream), "ncclAllReduce");
      case NcclCall::Kind::reduce_scatter:
        return check_nccl(ncclReduceScatter(from, to, count, type, op, comm_, stream),
                          "ncclReduceScatter");
      case NcclCall::Kind::reduce:
        return check_nccl(ncclReduce(from, to, count, type, op, peer, comm_, stream), "ncclReduce");
    }
  }

  ncclComm_t comm_ = nullptr;
  Seat seat_;
  int device_ = 0;
  bool owned_ = false;
  std::future<void> released_;
};

}  // namespace spillway::detail
