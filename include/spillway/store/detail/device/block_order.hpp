#pragma once

#include <deque>
#include <unordered_map>

#include <spillway/io/detail/out_of_memory.hpp>
#include <spillway/store/detail/device/fences.hpp>
#include <spillway/store/detail/tier/block.hpp>

namespace spillway::detail {

/// The order of the work that uses each piece of device memory, whichever block has it now: whoever
/// writes to it next waits, in stream order, for its earlier holders.
template <class Acc>
class BlockOrder {
  using Stream = typename Acc::Stream;
  using Fence = typename Fences<Acc>::Fence;

 public:
  BlockOrder(const Acc& acc, Fences<Acc>& fences) : acc_(acc), fences_(fences) {}

  /// Makes `stream` wait for the work that it must not overtake, to read or to write `block`.
  void begin_use(const Block& block, bool writes, const Stream& stream, StreamRole role) {
    if (block.memory == nullptr) return;
    Uses& uses = uses_[block.memory];
    while (!uses.reads.empty() && fences_.passed(uses.reads.front())) uses.reads.pop_front();
    // Each read has waited for the write before it.
    if (!writes || uses.reads.empty()) return fences_.wait(uses.written, stream, role);
    for (Fence& read : uses.reads) fences_.wait(read, stream, role);
  }

  /// `end` is past all the work that `begin_use` was called for.
  void end_use(const Block& block, bool writes, const Fence& end) noexcept {
    const auto found = uses_.find(block.memory);
    if (found == uses_.end()) return;
    Uses& uses = found->second;
    if (writes) {
      uses.reads.clear();
      uses.written = end;
    } else if (!with_memory([&] { uses.reads.push_back(end); })) {
      fences_.note_unmarked_work();
    }
  }

  /// Waits for the work on memory that is about to be freed.
  void retire(const std::byte* memory) {
    const auto found = uses_.find(memory);
    if (found == uses_.end()) return;
    wait_for(found->second);
    uses_.erase(found);
  }

  /// Waits for all the work, as far as the device allows.
  void drain() noexcept {
    try {
      for (const auto& [memory, uses] : uses_) wait_for(uses);
    } catch (...) {
      try {
        acc_.synchronize();
      } catch (...) {  // NOLINT(bugprone-empty-catch): a device that has failed runs nothing more.
      }
    }
  }

 private:
  struct Uses {
    Fence written{};
    std::deque<Fence> reads{};  ///< Since then.
  };

  void wait_for(const Uses& uses) {
    fences_.synchronize(uses.written);
    for (const Fence& read : uses.reads) fences_.synchronize(read);
  }

  const Acc& acc_;
  Fences<Acc>& fences_;
  std::unordered_map<const std::byte*, Uses> uses_;
};

}  // namespace spillway::detail
