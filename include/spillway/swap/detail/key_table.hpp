#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include <spillway/swap/detail/swap_space.hpp>
#include <spillway/swap/ticket.hpp>

namespace spillway::detail {

/// Gives values keys, and makes the calls on one key take effect in order without waiting for one
/// another. Thread-safe.
class KeyTable {
 public:
  KeyTable(TransferQueue& queue, SwapSpace& space, TicketOffice& tickets)
      : queue_(queue), space_(space), tickets_(tickets) {}

  JobPtr write(std::string_view key, std::span<const std::byte> source, bool borrowed) {
    std::string label = concat("swap_out '", key, '\'');
    ValuePtr value = allocate(source.size(), label);
    JobPtr job = space_.write_job(value, source, std::move(label));
    {
      const std::lock_guard lock(mutex_);
      auto found = slots_.find(key);
      if (found == slots_.end()) {
        auto slot = std::make_shared<Slot>();
        slot->key = key;
        found = slots_.emplace(slot->key, slot).first;
      }
      found->second->attempts.push_back({job, std::move(value), {}});
      job->finish = [this, slot = found->second](Job& ended) { end_write(*slot, ended); };
    }
    if (borrowed) queue_.submit(job, Urgency::background);
    if (!borrowed) queue_.submit_staged(job);
    return job;
  }

  /// Reads from `start`, or the whole value if that is not given.
  JobPtr read(std::string_view key, std::optional<std::uint64_t> start,
              std::span<std::byte> destination) {
    std::string label = concat("swap_in '", key, '\'');
    std::unique_lock lock(mutex_);
    const auto [value, attempt] = current(key, label);
    if (start ? *start > value->bytes() || destination.size() > value->bytes() - *start
              : destination.size() != value->bytes()) {
      fail(Errc::mismatch, label, ": it holds ", value->bytes(), " bytes, but ", destination.size(),
           " were asked for", start ? concat(" at offset ", *start) : "");
    }
    JobPtr job = space_.read_job(value, start.value_or(0), destination, std::move(label));
    job->finish = [this](Job& ended) { tickets_.note_outcome(ended); };
    if (attempt != nullptr) {
      queue_.admit(*job);
      attempt->reads.push_back(job);
    }
    lock.unlock();
    if (attempt != nullptr) queue_.send_held();
    if (attempt == nullptr) queue_.submit(job, Urgency::demand);
    return job;
  }

  std::size_t size_bytes(std::string_view key) {
    const std::lock_guard lock(mutex_);
    return current(key, concat("size_bytes '", key, '\'')).first->bytes();
  }

  bool contains(std::string_view key) {
    const std::lock_guard lock(mutex_);
    const Slot* slot = find(key);
    return slot != nullptr;
  }

  void erase(std::string_view key) {
    const std::lock_guard lock(mutex_);
    const auto found = slots_.find(key);
    if (found == slots_.end()) return;
    const std::shared_ptr<Slot> slot = found->second;
    slots_.erase(found);
    slot->erased = true;
    set_value(*slot, nullptr);
  }

  /// The keys, and the bytes that are safely stored under them.
  std::pair<std::size_t, std::uint64_t> totals() {
    const std::lock_guard lock(mutex_);
    return {stored_keys_, stored_bytes_};
  }

 private:
  using ValuePtr = SwapSpace::ValuePtr;

  /// A write that is under way, or has failed, in which case it has no value.
  struct Attempt {
    JobPtr job;
    ValuePtr value;
    std::vector<JobPtr> reads;  ///< They start when it ends.
    bool superseded = false;    ///< A later write has already succeeded.
  };
  struct Slot {
    std::string key;
    ValuePtr value;
    std::vector<Attempt> attempts;  ///< Oldest first.
    bool erased = false;
  };

  ValuePtr allocate(std::size_t bytes, const std::string& label) {
    for (bool drained = false;; drained = true) {
      try {
        return space_.allocate(bytes);
      } catch (const Error& error) {
        if (drained) throw with_context(error, label);
      }
      queue_.drain();  // Overwrites under way free the room of their earlier values.
    }
  }

  /// The slot of a key that has a value or may get one, with its reported failures forgotten.
  Slot* find(std::string_view key) {
    const auto found = slots_.find(key);
    if (found == slots_.end()) return nullptr;
    Slot& slot = *found->second;
    std::erase_if(slot.attempts, [](const Attempt& a) { return !a.value && a.job->reported; });
    return slot.value || !slot.attempts.empty() ? &slot : nullptr;
  }

  /// What a read of `key` sees now, and the write that it must wait for, if any.
  std::pair<ValuePtr, Attempt*> current(std::string_view key, const std::string& label) {
    Slot* slot = find(key);
    if (slot == nullptr) fail(Errc::unknown_tensor, label, ": nothing is stored under this key");
    if (slot->attempts.empty() || slot->attempts.back().superseded) return {slot->value, nullptr};
    Attempt& last = slot->attempts.back();
    if (!last.value) throw with_context(*last.job->error, label);
    return {last.value, &last};
  }

  void set_value(Slot& slot, ValuePtr value) {
    if (slot.value) --stored_keys_, stored_bytes_ -= slot.value->bytes();
    slot.value = std::move(value);
    if (slot.value) ++stored_keys_, stored_bytes_ += slot.value->bytes();
  }

  void end_write(Slot& slot, Job& job) {
    std::unique_lock lock(mutex_);
    const auto attempt = std::find_if(slot.attempts.begin(), slot.attempts.end(),
                                      [&](const Attempt& a) { return a.job.get() == &job; });
    const std::vector<JobPtr> reads = std::move(attempt->reads);
    ValuePtr value = std::move(attempt->value);
    if (!job.error && !attempt->superseded) {
      if (!slot.erased) set_value(slot, std::move(value));
      std::for_each(slot.attempts.begin(), attempt + 1, [](Attempt& a) { a.superseded = true; });
    }
    std::erase_if(slot.attempts, [](const Attempt& a) { return a.superseded && !a.value; });
    if (slot.attempts.empty()) slot.attempts = std::vector<Attempt>();
    lock.unlock();

    tickets_.note_outcome(job);
    for (const JobPtr& read : reads) {
      if (job.error) read->set_error(*job.error), read->parts.clear();
      queue_.submit(read, Urgency::demand);
    }
  }

  TransferQueue& queue_;
  SwapSpace& space_;
  TicketOffice& tickets_;
  std::mutex mutex_;
  std::unordered_map<std::string_view, std::shared_ptr<Slot>> slots_;  // Keys are the slots' own.
  std::size_t stored_keys_ = 0;
  std::uint64_t stored_bytes_ = 0;
};

}  // namespace spillway::detail
