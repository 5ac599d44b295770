// Runs one group's collectives on one CUDA stream, and watches them.
//
// All of a collective is queued by the call that starts it, the host's share as host functions. So
// the order in which NCCL is called never depends on timing, and the scratch needs no lock.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <deque>
#include <future>
#include <memory>
#include <mutex>
#include <new>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <spillway/accel/cuda_accelerator.hpp>
#include <spillway/comm/detail/nccl_header.hpp>
#include <spillway/comm/detail/nccl_link.hpp>
#include <spillway/comm/detail/nccl_waiting.hpp>

namespace spillway::detail {

class NcclEngine {
  /// CUDA blocks, with no timeout, once about a thousand launches are queued on a stream.
  static constexpr std::size_t max_steps = 128;
  static constexpr std::size_t max_pending = 64;
  /// How long a rank that is leaving waits for the others to hear from it.
  static constexpr double farewell_seconds = 5;

 public:
  /// `how` makes an NcclLink.
  template <class... How>
  static std::shared_ptr<NcclEngine> create(double timeout_seconds, const How&... how) {
    std::shared_ptr<NcclEngine> made(new NcclEngine(timeout_seconds, how...), &release);
    made->guarded([&] { made->wait_until([&] { return made->link_.ready(); }); });
    return made;
  }

  Seat seat() const { return link_.seat(); }
  int device() const { return link_.device(); }
  double timeout_seconds() const { return timeout_seconds_; }
  void set_timeout(double seconds) { timeout_seconds_ = seconds; }
  const NcclScratch& scratch() const { return scratch_; }

  /// Allocates `bytes` on each side. Nothing may be pending.
  void set_scratch(std::size_t bytes, std::size_t sum_bytes) {
    guarded([&] {
      pinned_ = {};
      device_ = {};
      pinned_ = gpu_.allocate({.bytes = bytes, .kind = MemoryKind::pinned});
      device_ = gpu_.allocate({.bytes = bytes + 2 * sum_bytes});
      gpu_.empty_cache();
      scratch_ = {pinned_.data(), device_.data(), bytes, device_.data() + bytes, sum_bytes};
      check_cuda(cudaMemsetAsync(device_.data(), 0, device_.size(), stream_.native()),
                 "clearing the scratch");
    });
  }

  CommTicket start(const NcclHeader& header, std::vector<NcclRound> rounds,
                   std::shared_ptr<const void> owner) {
    guarded([&] {
      wait_until([&] { return pending_.size() < max_pending; });
      pending_.push_back({header.text.data(), std::move(owner), rounds.size() + 1});
      const std::uint64_t id = last_id();
      const std::span<NcclHeader> headers = headers_of(id);
      headers[seat().rank] = header;
      headers[seat().rank].seal = header.seal_for({id});
      queue(id, header_round(headers), true);
      for (NcclRound& round : rounds) queue(id, std::move(round), false);
    });
    return {last_id()};
  }

  void progress(CommTicket goal = {UINT64_MAX}) {
    if (!failure_ && pending_.empty()) return;
    guarded([&] {
      if (!retire(goal)) note_stall();
    });
  }

  bool is_done(CommTicket ticket) {
    check_ticket(ticket, last_id());
    if (ticket.id > done_id_) progress(ticket);
    return ticket.id <= done_id_;
  }

  void wait(CommTicket ticket) {
    check_ticket(ticket, last_id());
    if (ticket.id <= done_id_) return;
    guarded([&] { wait_until([&] { return ticket.id <= done_id_; }, ticket); });
  }

  void start_after(const CudaStream& other) {
    check_not_capturing(other);
    guarded([&] {
      gpu_.record(entry_, other);
      gpu_.wait(entry_, stream_);
    });
  }

  /// An event would release the stream after a failure too, on to whatever the buffers hold. Only
  /// the host can tell the two apart.
  void wait(CommTicket ticket, const CudaStream& other) {
    check_not_capturing(other);
    wait(ticket);
  }

  /// The notice takes the place of this rank's next header, so the others get it with theirs.
  void abandon(const Error& reason) {
    if (failure_) return;
    const double timeout = std::exchange(timeout_seconds_, farewell());
    try {
      wait(start({NcclHeader::Kind::notice, reason.what()}, {}, nullptr));
    } catch (const Error&) {  // Heard or not, the notice has ended the communicator.
      failure_ = reason;
    }
    timeout_seconds_ = timeout;
    drain();
  }

 private:
  struct Pending {
    std::string description;
    std::shared_ptr<const void> owner;
    std::size_t steps_left;
  };

  struct Step {
    std::uint64_t id;
    NcclRound round;
    bool is_header;
    const CudaEvent* event = nullptr;  ///< Null until all of the round is queued.
  };

  template <class... How>
  explicit NcclEngine(double timeout_seconds, const How&... how)
      : link_(how...), timeout_seconds_(timeout_seconds) {}

  /// An engine whose stream cannot be drained is never freed.
  static void release(NcclEngine* engine) noexcept {
    if (!engine->shut_down()) return;
    const std::future<void> freed = release_aside(engine->device(), [engine] { delete engine; });
    if (freed.valid()) freed.wait_for(std::chrono::seconds(2));
  }

  std::uint64_t last_id() const { return done_id_ + pending_.size(); }
  double farewell() const { return std::min(timeout_seconds_, farewell_seconds); }
  std::size_t header_bytes() const { return seat().size * sizeof(NcclHeader); }

  std::span<NcclHeader> headers_of(std::uint64_t id) const {
    std::byte* const slot = pinned_headers_.data() + id % max_pending * header_bytes();
    return {reinterpret_cast<NcclHeader*>(slot), seat().size};
  }

  NcclRound header_round(std::span<NcclHeader> headers) const {
    std::byte* const host = std::as_writable_bytes(headers).data();
    std::byte* const all = device_headers_.data();
    const std::size_t own = seat().rank * sizeof(NcclHeader);
    return {.upload = {all + own, host + own, sizeof(NcclHeader)},
            .calls = {{NcclCall::Kind::all_gather, {all, all + own, sizeof(NcclHeader)}}},
            .downloads = {{host, all, header_bytes()}}};
  }

  /// Tying a capturing stream to this one would draw the collectives into its graph.
  void check_not_capturing(const CudaStream& other) const {
    if (gpu_.is_capturing(other)) fail_capturing("NcclComm");
  }

  template <class Work>
  void guarded(Work work) {
    if (failure_) throw Error(*failure_);
    try {
      const CudaDeviceScope scope(device());
      work();
      return;
    } catch (const Error& error) {
      failure_ = explained(error);
    } catch (const std::bad_alloc&) {
      failure_ = Error(Errc::communication, "NcclComm ran out of memory in a collective");
    }
    if (!drain()) {
      failure_ = Error(failure_->code(),
                       concat(failure_->what(), "; its stream is still busy, so do not reuse ",
                              "the device memory of its collectives"));
    }
    throw Error(*failure_);
  }

  void queue(std::uint64_t id, NcclRound work, bool is_header) {
    wait_until([&] { return steps_.size() < max_steps; });
    Step& step = steps_.emplace_back(Step{id, std::move(work), is_header});
    const NcclRound& round = step.round;
    if (!round.packs.empty()) gpu_.enqueue([&] { on_host(round.packs, std::nullopt); }, stream_);
    gpu_.copy(round.upload, stream_);
    if (!round.calls.empty()) {
      launching_ = true;
      link_.launch(round.calls, stream_.native());
      wait_until([&] { return link_.ready(); });
      launching_ = false;
    }
    for (const CopyRequest& download : round.downloads) gpu_.copy(download, stream_);
    if (round.fold || !round.unpacks.empty()) {
      gpu_.enqueue([&] { on_host(round.unpacks, round.fold); }, stream_);
    }
    gpu_.copy(round.result, stream_);
    CudaEvent& event = events_[steps_queued_++ % max_steps];
    gpu_.record(event, stream_);
    step.event = &event;
  }

  void on_host(const std::vector<CopyRequest>& copies, const std::optional<HostFold>& fold) {
    const std::lock_guard lock(host_mutex_);
    if (host_closed_) return;
    for (const auto& [to, from, bytes] : copies) std::memcpy(to, from, bytes);
    if (fold) fold->run();
  }

  bool has_run(const Step& step) const {
    return step.event != nullptr && gpu_.is_done(*step.event);
  }

  /// Of a step that has run: false if its headers are damaged. Throws if they disagree.
  bool passes(const Step& step) const {
    if (!step.is_header) return true;
    if (!are_intact(headers_of(step.id), {step.id})) return false;
    check_agreement(headers_of(step.id), seat().rank);
    return true;
  }

  /// Retires the steps that have run, up to `goal`. Returns whether there were any.
  bool retire(CommTicket goal) {
    std::size_t count = 0;
    while (count < steps_.size() && steps_[count].id <= goal.id && has_run(steps_[count])) ++count;
    link_.ready();  // After the events: a kernel that has failed looks like one that has run.
    for (std::size_t i = 0; i < count; ++i) {
      if (!passes(steps_.front())) fail(Errc::communication, "NCCL delivered damaged data");
      steps_.pop_front();
      if (--pending_.front().steps_left != 0) continue;
      pending_.pop_front();
      ++done_id_;
    }
    if (count != 0) idle_.restart();
    return count != 0;
  }

  template <class Condition>
  void wait_until(Condition condition, CommTicket goal = {UINT64_MAX}) {
    idle_.restart();
    while (!condition()) {
      if (retire(goal)) continue;
      note_stall();
      idle_.pause();
    }
  }

  /// A rank that has seen a mismatch or sent a notice aborts, which NCCL may report here first.
  Error explained(Error error) const {
    try {
      for (const Step& step : steps_) {
        if (!has_run(step) || !passes(step)) break;
      }
    } catch (const Error& cause) {
      error = cause;
    }
    if (error.code() == Errc::mismatch) return error;
    return with_context(error, pending_.empty() ? "NcclComm" : pending_.front().description);
  }

  void note_stall() {
    if (!idle_.exceeds(timeout_seconds_)) return;
    fail(Errc::communication, "rank ", seat().rank, " timed out after ", timeout_seconds_,
         " s; look for a rank that died, hangs or skipped a call, or raise timeout_seconds");
  }

  /// A stream whose device has failed runs nothing more.
  bool is_busy() const noexcept {
    const CudaDeviceScope scope(device(), std::nothrow);
    const cudaError_t state = cudaStreamQuery(stream_.native());
    return !cuda_succeeded(state) && state == cudaErrorNotReady;
  }

  /// Stops all work. Returns whether the stream is idle, and so has let go of every buffer.
  bool drain() noexcept {
    {
      const std::lock_guard lock(host_mutex_);
      host_closed_ = true;
    }
    link_.abort();
    // The stream may look idle while NCCL's thread has yet to put a kernel on it.
    if (launching_ && !link_.has_aborted(farewell_seconds)) return false;
    for (idle_.restart(); is_busy(); idle_.pause()) {
      if (!link_.owned() || idle_.exceeds(std::max(timeout_seconds_, farewell_seconds)))
        return false;
    }
    for (Pending& pending : pending_) pending.owner.reset();
    return true;
  }

  bool shut_down() noexcept {
    try {
      progress();
      if (pending_.empty() && link_.owned()) {
        timeout_seconds_ = farewell();
        guarded([&] {
          link_.finalize();
          wait_until([&] { return link_.ready(); });
          link_.destroy(farewell());
        });
      }
    } catch (const std::exception&) {  // `guarded` has stopped the work, and waited for it.
      return !is_busy() && drain();
    }
    return drain();
  }

  NcclLink link_;
  double timeout_seconds_;
  CudaAccelerator gpu_{link_.device()};
  CudaStream stream_ = gpu_.create_stream();
  CudaEvent entry_;  ///< A wait takes the mark that an event has at the call, so one is enough.
  std::array<CudaEvent, max_steps> events_;
  std::size_t steps_queued_ = 0;

  CudaAccelerator::Buffer pinned_headers_ =
      gpu_.allocate({.bytes = max_pending * header_bytes(), .kind = MemoryKind::pinned});
  CudaAccelerator::Buffer device_headers_ = gpu_.allocate({.bytes = header_bytes()});
  CudaAccelerator::Buffer pinned_;
  CudaAccelerator::Buffer device_;
  NcclScratch scratch_;

  std::deque<Pending> pending_;
  std::deque<Step> steps_;
  std::uint64_t done_id_ = 0;
  bool launching_ = false;

  std::mutex host_mutex_;
  bool host_closed_ = false;  ///< Host functions touch nothing any more.

  IdleClock idle_;
  std::optional<Error> failure_;
};

}  // namespace spillway::detail
