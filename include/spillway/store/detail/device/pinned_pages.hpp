#pragma once

#include <algorithm>
#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <utility>

#include <spillway/accel/accelerator.hpp>
#include <spillway/core/detail/pages.hpp>
#include <spillway/io/detail/out_of_memory.hpp>
#include <spillway/io/detail/thread.hpp>

namespace spillway::detail {

/// An accelerator that cannot pin memory that it did not allocate copies from it as it is.
template <class Acc>
auto pin_if_possible([[maybe_unused]] const Acc& acc,
                     [[maybe_unused]] std::span<std::byte> memory) {
  if constexpr (PinsMemory<Acc>) {
    return acc.pin(memory);
  } else {
    return false;
  }
}

/// A PageRuns' mappings. A thread pins each whole when a copy first wants it, and touches it before
/// that, since pinning untouched pages is slow and stalls every thread's launches meanwhile.
template <class Acc>
class PinnedPages {
 public:
  explicit PinnedPages(const Acc& acc) : acc_(acc) {
    if constexpr (PinsMemory<Acc>) thread_ = start_thread([this] { serve(); });
  }
  PinnedPages(const PinnedPages&) = delete;
  PinnedPages& operator=(const PinnedPages&) = delete;
  ~PinnedPages() {
    if (!thread_.joinable()) return;
    Lock lock(mutex_);
    stopping_ = true;
    lock.unlock();
    changed_.notify_all();
    thread_.join();
  }

  void add(std::span<std::byte> memory) {
    const Lock lock(mutex_);
    mappings_[memory.data()].bytes = memory.size();
  }

  /// Unpins each mapping that `memory` is part of, so no copy may be running.
  void remove(std::span<std::byte> memory) {
    Lock lock(mutex_);
    changed_.wait(lock, [&] { return wanted_ == 0; });
    while (!memory.empty()) {
      const auto found = mapping_of(memory);
      const std::span<std::byte> whole(found->first, found->second.bytes);
      const auto head = static_cast<std::size_t>(memory.data() - whole.data());
      const std::size_t cut = std::min(memory.size(), whole.size() - head);
      mappings_.erase(found);
      if (head != 0) mappings_[whole.data()].bytes = head;
      if (head + cut != whole.size())
        mappings_[&whole[head + cut]].bytes = whole.size() - head - cut;
      memory = memory.subspan(cut);
    }
  }

  /// Starts to pin what is not, and returns whether all is. A failure is thrown once.
  bool pin(std::span<std::byte> memory) {
    if (!PinsMemory<Acc>) return true;
    const Lock lock(mutex_);
    bool all = true;
    for (; !memory.empty(); memory = memory.subspan(front_of(memory))) {
      Mapping& mapping = mapping_of(memory)->second;
      if (mapping.pin) continue;
      if (mapping.failure) throw *std::exchange(mapping.failure, std::nullopt);
      all = false;
      if (std::exchange(mapping.wanted, true)) continue;
      ++wanted_;
      changed_.notify_all();
    }
    return all;
  }

  /// The count of pinnings that have ended, and whether more are under way.
  std::pair<std::uint64_t, bool> progress() {
    const Lock lock(mutex_);
    return {ended_, wanted_ != 0};
  }

  /// How much of the start of `memory` one copy may move.
  std::size_t front(std::span<std::byte> memory) {
    const Lock lock(mutex_);
    return front_of(memory);
  }

 private:
  using Lock = std::unique_lock<std::mutex>;
  using Pin = decltype(pin_if_possible(std::declval<const Acc&>(), {}));

  struct Mapping {
    std::size_t bytes = 0;
    bool wanted = false;
    std::optional<Pin> pin;
    std::optional<Error> failure;
  };

  auto mapping_of(std::span<std::byte> memory) {
    return std::prev(mappings_.upper_bound(memory.data()));
  }
  std::size_t front_of(std::span<std::byte> memory) {
    const auto& [start, mapping] = *mapping_of(memory);
    return std::min(memory.size(), static_cast<std::size_t>(start + mapping.bytes - memory.data()));
  }

  void serve() {
    // If this fails, pinning will too, and say so.
    on_failure([&] { acc_.set_device(acc_.current_device()); }, [](const Error&) {});
    Lock lock(mutex_);
    for (;;) {
      changed_.wait(lock, [&] { return stopping_ || wanted_ != 0; });
      if (stopping_) return;
      const auto next = std::find_if(mappings_.begin(), mappings_.end(),
                                     [](const auto& one) { return one.second.wanted; });
      const std::span memory(next->first, next->second.bytes);
      Mapping done{memory.size(), false, {}, {}};
      lock.unlock();
      touch(memory);
      on_failure([&] { done.pin.emplace(pin_if_possible(acc_, memory)); },
                 [&](const Error& error) { done.failure = error; });
      lock.lock();
      next->second = std::move(done);
      --wanted_;
      ++ended_;
      changed_.notify_all();
    }
  }

  const Acc& acc_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::byte*, Mapping> mappings_;
  std::size_t wanted_ = 0;
  std::uint64_t ended_ = 0;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace spillway::detail
