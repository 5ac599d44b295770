#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include <spillway/swap/detail/key_index.hpp>
#include <spillway/swap/detail/ticket_office.hpp>
#include <spillway/swap/detail/write_gate.hpp>

namespace spillway::detail {

/// Gives values keys, and makes the calls on one key take effect in order without waiting for one
/// another. Thread-safe.
class KeyTable {
 public:
  KeyTable(TransferQueue& queue, SwapSpace& space, TicketOffice& tickets, const IoOptions& io)
      : queue_(queue),
        space_(space),
        tickets_(tickets),
        gate_(queue, space, 3 * io.in_flight_bytes) {}

  /// If memory runs out, it throws having changed nothing, or else the job fails.
  JobPtr write(std::string_view key, std::span<const std::byte> source, bool borrowed) {
    const auto to_copy = borrowed ? source.first(0) : source;  // Fetched while records are made.
    prefetch_page(to_copy, 0);
    JobPtr job = make_job(Direction::write, "swap_out", key);
    auto value = std::make_shared<SwapSpace::Value>(space_, source.size());
    if (!borrowed) gate_.begin_copy(*job, *value);
    prefetch_page(to_copy, 4_KiB);
    try {
      const auto lock = lock_briefly(mutex_);
      Slot& slot = slots_.find_or_add(key);
      slot.attempts.push_back({job, value, {}});
      job->finish = [this, &slot](Job& ended) { end_write(slot, ended); };
      job->records = {slot.value.get(), value.get(), &slot.value};
    } catch (...) {
      value.reset();
      if (!borrowed) gate_.end(source.size());
      throw;
    }
    if (borrowed) {
      gate_.begin_borrowed(job, std::move(value), source);
    } else {
      prefetch_page(to_copy, 8_KiB);
      if (!with_memory([&] { space_.plan_write(*job, value, source); })) {
        job->abandon(out_of_memory());
      }
      queue_.submit_staged(job, [&](const Part& part) { SwapSpace::stage(*value, part); });
    }
    return job;
  }

  /// Reads from `start`, or the whole value if that is not given.
  JobPtr read(std::string_view key, std::optional<std::uint64_t> start,
              std::span<std::byte> destination) {
    JobPtr job = make_job(Direction::read, "swap_in", key);
    auto lock = lock_briefly(mutex_);
    const auto [value, attempt] = current(key, job->operation);
    if (start ? *start > value->bytes() || destination.size() > value->bytes() - *start
              : destination.size() != value->bytes()) {
      fail(Errc::mismatch, job->label(), ": it holds ", value->bytes(), " bytes, but ",
           destination.size(), " were asked for", start ? concat(" at offset ", *start) : "");
    }
    job->records = {value.get()};
    Read read{job, start.value_or(0), destination};
    job->finish = [this](Job& ended) {
      tickets_.note_outcome(ended);
      ended.owner.reset();
      gate_.end_read();
    };
    if (attempt != nullptr) {
      attempt->reads.push_back(std::move(read));
      queue_.admit(*job);
      lock.unlock();
      queue_.send_held();
      return job;
    }
    lock.unlock();
    start_read(read, value);
    return job;
  }

  std::size_t size_bytes(std::string_view key) {
    const std::lock_guard lock(mutex_);
    return current(key, "size_bytes").first->bytes();
  }

  bool contains(std::string_view key) {
    const std::lock_guard lock(mutex_);
    return find(key) != nullptr;
  }

  void erase(std::string_view key) {
    const std::lock_guard lock(mutex_);
    std::unique_ptr<Slot> slot = slots_.remove(key);
    if (!slot) return;
    set_value(*slot, nullptr);
    if (slot->writing()) slot->erased.swap(slot);
  }

  /// The keys, and the bytes that are safely stored under them.
  std::pair<std::size_t, std::uint64_t> totals() {
    const std::lock_guard lock(mutex_);
    return {stored_keys_, stored_bytes_};
  }

 private:
  using ValuePtr = SwapSpace::ValuePtr;

  struct Read {
    JobPtr job;
    std::uint64_t start;
    std::span<std::byte> destination;
  };
  /// A write that is under way, or has failed, in which case it has no value.
  struct Attempt {
    JobPtr job;
    ValuePtr value;
    std::vector<Read> reads;  ///< They start when it ends.
    bool superseded = false;  ///< A later write has already succeeded.
  };
  struct Slot : KeyedItem {
    using KeyedItem::KeyedItem;

    ValuePtr value;
    std::unique_ptr<Slot> erased;  ///< An erased slot owns itself until its writes end.
    OneOrMore<Attempt> attempts;   ///< Oldest first.

    bool writing() const {
      return std::any_of(attempts.begin(), attempts.end(),
                         [](const Attempt& a) { return a.value != nullptr; });
    }
  };

  /// The slot of a key that has a value or may get one, with its reported failures forgotten.
  Slot* find(std::string_view key) {
    Slot* slot = slots_.find(key);
    if (slot == nullptr) return nullptr;
    slot->attempts.erase_if([](const Attempt& a) { return !a.value && a.job->reported; });
    return slot->value || !slot->attempts.empty() ? slot : nullptr;
  }

  /// What a read of `key` sees now, and the write that it must wait for, if any.
  std::pair<ValuePtr, Attempt*> current(std::string_view key, const char* operation) {
    const auto label = [&] { return concat(operation, " '", key, '\''); };
    Slot* slot = find(key);
    if (slot == nullptr) fail(Errc::unknown_tensor, label(), ": nothing is stored under this key");
    if (slot->attempts.empty() || slot->attempts.back().superseded) return {slot->value, nullptr};
    Attempt& last = slot->attempts.back();
    if (!last.value) throw with_context(*last.job->error, label());
    return {last.value, &last};
  }

  /// Returns the earlier value.
  ValuePtr set_value(Slot& slot, ValuePtr value) {
    if (slot.value) --stored_keys_, stored_bytes_ -= slot.value->bytes();
    slot.value.swap(value);
    if (slot.value) ++stored_keys_, stored_bytes_ += slot.value->bytes();
    return value;
  }

  void start_read(const Read& read, const ValuePtr& value) {
    gate_.begin_read();
    if (!read.job->error &&
        !with_memory([&] { space_.plan_read(*read.job, value, read.start, read.destination); })) {
      read.job->abandon(out_of_memory());
    }
    queue_.submit(read.job, Urgency::demand);
  }

  void end_write(Slot& slot, Job& job) {
    auto lock = lock_briefly(mutex_);
    Attempt* const attempt = std::find_if(slot.attempts.begin(), slot.attempts.end(),
                                          [&](const Attempt& a) { return a.job.get() == &job; });
    const std::vector<Read> reads = std::move(attempt->reads);
    ValuePtr value = std::move(attempt->value);
    ValuePtr earlier;
    if (!job.error && !attempt->superseded) {
      if (!slot.erased) earlier = set_value(slot, value);
      std::for_each(slot.attempts.begin(), attempt + 1, [](Attempt& a) { a.superseded = true; });
    }
    slot.attempts.erase_if([](const Attempt& a) { return a.superseded && !a.value; });
    const std::unique_ptr<Slot> gone = slot.writing() ? nullptr : std::move(slot.erased);
    lock.unlock();

    tickets_.note_outcome(job);
    for (const Read& read : reads) {
      if (job.error) read.job->set_error(*job.error);
      start_read(read, value);
    }
    // Room that is no longer needed goes to the writes that wait.
    const std::size_t bytes = value->bytes();
    if (job.staged) job.remains = earlier;
    earlier = value = nullptr;
    job.owner.reset();
    gate_.end(bytes);
  }

  TransferQueue& queue_;
  SwapSpace& space_;
  TicketOffice& tickets_;
  WriteGate gate_;
  std::mutex mutex_;
  KeyIndex<Slot> slots_;
  std::size_t stored_keys_ = 0;
  std::uint64_t stored_bytes_ = 0;
};

}  // namespace spillway::detail
