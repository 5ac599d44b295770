#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include <spillway/accel/detail/common.hpp>
#include <spillway/core/detail/stamped_ptr.hpp>
#include <spillway/io/detail/thread.hpp>
#include <spillway/swap/detail/chunk_pipeline.hpp>

namespace spillway {

/// AsyncSwapper for tensors on a device. `staging_bytes` of pinned memory is all that it allocates.
///
/// A transfer follows the work already queued on the stream that it is given, and runs on a thread
/// and a stream of the swapper's own. Transfers run one at a time, in the order of the calls, which
/// are thread-safe. A tensor may be on the host too. Failures are reported as by AsyncSwapper.
template <Accelerator Acc, IoBackend Backend = AutoIo, std::size_t Alignment = 4096>
class DeviceSwapper {
  struct Outcome {
    bool copied = false;  ///< The source of a write is free.
    bool done = false;
    bool reported = false;
    std::exception_ptr failure;
  };

 public:
  using Stream = typename Acc::Stream;

  /// Stands for one call. It may be copied or dropped. A default one is complete.
  class Ticket {
    friend DeviceSwapper;
    const void* issuer_ = nullptr;
    std::shared_ptr<Outcome> outcome_;
  };

  DeviceSwapper(const SwapOptions& options, const Acc& accelerator, Backend backend = Backend())
      : state_(std::make_unique<State>(options, accelerator, std::move(backend))) {}

  /// Returns once `source` is free, which is after the stream's earlier work has run.
  Ticket swap_out(std::string_view key, const ConstTensorView& source, const Stream& stream) {
    Ticket ticket = swap_out(key, source, stream, borrow);
    std::unique_lock lock(state_->mutex);
    state_->changed.wait(lock, [&] { return ticket.outcome_->copied; });
    return ticket;
  }

  /// Returns at once. Queue nothing more that changes `source` until the ticket completes.
  Ticket swap_out(std::string_view key, const ConstTensorView& source, const Stream& stream,
                  Borrow) {
    Transfer transfer = prepare("swap_out", key, source, stream);
    transfer.source = source.data();
    const std::lock_guard lock(state_->mutex);
    ValuePtr earlier = find(key);
    const auto value = std::make_shared<Value>(
        *state_, detail::concat(key, ", write ", ++state_->writes), source.size_bytes());
    value->outcome = transfer.outcome;
    value->earlier = std::move(earlier);
    transfer.value = value;
    ValuePtr& latest = state_->values[std::string(key)];
    Ticket ticket = submit(std::move(transfer));
    latest = value;
    return ticket;
  }

  /// Returns at once. Queue nothing more that uses `destination` until the ticket completes; any
  /// stream may then. Throws `unknown_tensor` for a missing key, and `mismatch` for a wrong size.
  Ticket swap_in(std::string_view key, const TensorView& destination, const Stream& stream) {
    Transfer transfer = prepare("swap_in", key, destination, stream);
    transfer.destination = destination.data();
    const std::lock_guard lock(state_->mutex);
    transfer.value = find(key);
    if (!transfer.value) {
      detail::fail(Errc::unknown_tensor, transfer.label, ": nothing is stored under this key");
    }
    if (const auto failure = transfer.value->outcome->failure) std::rethrow_exception(failure);
    if (transfer.value->bytes != destination.size_bytes()) {
      detail::fail(Errc::mismatch, transfer.label, ": it holds ", transfer.value->bytes,
                   " bytes, but ", destination.size_bytes(), " were asked for");
    }
    return submit(std::move(transfer));
  }

  /// Returns when the ticket is complete, and throws its failure, each time it is called.
  void wait(const Ticket& ticket) {
    if (!names_a_call(ticket)) return;
    std::unique_lock lock(state_->mutex);
    Outcome& outcome = *ticket.outcome_;
    state_->changed.wait(lock, [&] { return outcome.done; });
    outcome.reported = true;
    if (outcome.failure) std::rethrow_exception(outcome.failure);
  }
  /// Whether `wait` would return or throw at once.
  bool is_done(const Ticket& ticket) const {
    const std::lock_guard lock(state_->mutex);
    return !names_a_call(ticket) || ticket.outcome_->done;
  }

  /// Waits for every call made so far, and throws the first failure not yet reported. Another
  /// call gives the next.
  void flush() {
    std::unique_lock lock(state_->mutex);
    if (!state_->transfers.empty()) {
      const auto last = state_->transfers.back().outcome;
      state_->changed.wait(lock, [&] { return last->done; });
    }
    for (const auto& outcome : state_->failed) {
      if (!std::exchange(outcome->reported, true)) std::rethrow_exception(outcome->failure);
    }
  }

  /// Forgets a key, if it is there. Reads already asked for still get their data.
  void erase(std::string_view key) {
    const std::lock_guard lock(state_->mutex);
    state_->values.erase(std::string(key));
  }
  bool contains(std::string_view key) const {
    const std::lock_guard lock(state_->mutex);
    return find(key) != nullptr;
  }

  /// The two waiting times are those of the swapper's thread for the drive.
  SwapStats stats() const {
    SwapStats stats = state_->pipeline.stats();
    stats.live_bytes = stats.keys = 0;
    const std::lock_guard lock(state_->mutex);
    for (const auto& entry : state_->values) {
      const Value* value = entry.second.get();
      while (value && (!value->outcome->done || value->outcome->failure)) {
        value = value->earlier.get();
      }
      if (value) ++stats.keys, stats.live_bytes += value->bytes;
    }
    return stats;
  }

 private:
  struct State;
  struct Value;
  using ValuePtr = std::shared_ptr<Value>;

  /// What one write stores. Its chunks go when no key, read or later write has need of them.
  struct Value {
    Value(State& owner, std::string unique, std::size_t size)
        : state(owner), name(std::move(unique)), bytes(size) {}
    Value(const Value&) = delete;
    Value& operator=(const Value&) = delete;
    ~Value() { erase_chunks(); }

    /// Earlier writes have ended by now. A failed one keeps only the last that succeeded.
    void settle(bool succeeded) {
      if (succeeded) earlier = nullptr;
      if (earlier && earlier->outcome->failure) earlier = ValuePtr(earlier->earlier);
    }

    void erase_chunks() noexcept {
      try {
        state.pipeline.erase(name, bytes);
      } catch (...) {  // NOLINT(bugprone-empty-catch): their room is only lost until the end.
      }
    }

    State& state;
    std::string name;
    std::size_t bytes;
    std::shared_ptr<Outcome> outcome;
    ValuePtr earlier;  ///< Kept until this write has succeeded.
  };

  struct Transfer {
    std::string label;
    bool writes;
    typename Acc::Event ready;
    std::shared_ptr<Outcome> outcome = std::make_shared<Outcome>();
    ValuePtr value{};
    const std::byte* source = nullptr;
    std::byte* destination = nullptr;
  };

  struct State {
    State(const SwapOptions& options, const Acc& on, Backend backend)
        : accelerator(on), pipeline(on, options, std::move(backend)) {}
    ~State() {
      announce([&] { stopping = true; });
      thread.join();
    }

    template <class Change>
    void announce(Change change) {
      const std::lock_guard lock(mutex);
      change();
      changed.notify_all();
    }

    void serve() {
      std::unique_lock lock(mutex);
      for (;;) {
        changed.wait(lock, [&] { return stopping || !transfers.empty(); });
        if (transfers.empty()) return;
        Transfer& transfer = transfers.front();
        std::exception_ptr failure = transfer.value->outcome->failure;
        lock.unlock();
        if (!failure) failure = attempt(transfer);
        if (failure && transfer.writes) transfer.value->erase_chunks();
        lock.lock();
        if (transfer.writes) transfer.value->settle(!failure);
        transfer.outcome->copied = transfer.outcome->done = true;
        transfer.outcome->failure = failure;
        std::erase_if(failed, [](const auto& outcome) { return outcome->reported; });
        if (failure) failed.push_back(transfer.outcome);
        transfers.pop_front();
        changed.notify_all();
      }
    }

    std::exception_ptr attempt(const Transfer& transfer) try {
      const Value& value = *transfer.value;
      if (!bound) accelerator.set_device(accelerator.current_device());
      bound = true;
      accelerator.synchronize(transfer.ready);
      if (transfer.writes) {
        pipeline.write(value.name, transfer.source, value.bytes,
                       [&] { announce([&] { transfer.outcome->copied = true; }); });
      } else {
        pipeline.read(value.name, transfer.destination, value.bytes);
      }
      return nullptr;
    } catch (const Error& error) {
      return std::make_exception_ptr(detail::with_context(error, transfer.label));
    } catch (...) {
      return std::current_exception();
    }

    Acc accelerator;
    detail::ChunkPipeline<Acc, Backend, Alignment> pipeline;
    std::mutex mutex;
    std::condition_variable changed;
    std::map<std::string, ValuePtr, std::less<>> values;  ///< The latest write of each key.
    std::deque<Transfer> transfers;                       ///< The first is under way.
    std::vector<std::shared_ptr<Outcome>> failed;
    std::uint64_t writes = 0;
    bool stopping = false;
    bool bound = false;  ///< The thread is on the accelerator's device, so never visits another.
    std::thread thread = detail::start_thread([this] { serve(); });
  };

  Transfer prepare(std::string_view operation, std::string_view key, const ConstTensorView& view,
                   const Stream& stream) const {
    const Acc& accelerator = state_->accelerator;
    std::string label = detail::concat(operation, " '", key, '\'');
    if (view.device() != Device() && !accelerator.on_accelerator(view)) {
      detail::fail(Errc::invalid_argument, label, ": the tensor is on device ", view.device().index,
                   ", but this swapper is for ", accelerator.device_name());
    }
    if (detail::is_capturing(accelerator, stream)) detail::fail_capturing(label);
    Transfer transfer{std::move(label), operation == "swap_out", accelerator.create_event({})};
    accelerator.record(transfer.ready, stream);
    return transfer;
  }

  Ticket submit(Transfer transfer) {
    Ticket ticket;
    ticket.issuer_ = &*state_;
    ticket.outcome_ = transfer.outcome;
    state_->transfers.push_back(std::move(transfer));
    state_->changed.notify_all();
    return ticket;
  }

  /// What a read of `key` sees: the latest write, unless its failure has been reported.
  ValuePtr find(std::string_view key) const {
    const auto found = state_->values.find(key);
    ValuePtr value = found != state_->values.end() ? found->second : nullptr;
    while (value && value->outcome->failure && value->outcome->reported) value = value->earlier;
    return value;
  }

  bool names_a_call(const Ticket& ticket) const {
    if (ticket.outcome_ && ticket.issuer_ != &*state_) {
      detail::fail(Errc::invalid_argument, "this ticket is another swapper's");
    }
    return ticket.outcome_ != nullptr;
  }

  detail::StampedPtr<State> state_;
};

}  // namespace spillway
