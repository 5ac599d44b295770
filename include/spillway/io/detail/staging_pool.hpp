#pragma once

#include <algorithm>
#include <list>
#include <span>
#include <vector>

#include <spillway/core/bytes.hpp>

namespace spillway::detail {

struct StagingBuffer {
  std::span<std::byte> memory;
  bool supplied = false;  ///< It is the caller's memory, not the swapper's.
  std::size_t used_bytes = 0;
  std::size_t slices = 0;  ///< Handed out and not yet returned. None means that it is free.

  bool fits(std::size_t bytes) const { return bytes <= memory.size() - used_bytes; }
  std::byte* slice(std::size_t bytes) {
    ++slices;
    used_bytes += bytes;
    return memory.data() + (used_bytes - bytes);
  }
};

/// Buffers that go free, filling, in flight and free again, each on its own. No locks or I/O.
class StagingPool {
 public:
  /// Cuts `memory` into equal buffers of at most about `buffer_bytes`.
  void add(std::span<std::byte> memory, std::size_t buffer_bytes, std::size_t alignment,
           bool supplied) {
    const std::size_t count = std::max<std::size_t>(1, memory.size() / buffer_bytes);
    const std::size_t each = round_down(memory.size() / count, alignment);
    free_.reserve(buffers_.size() + count);  // So that freeing one allocates nothing.
    for (std::size_t i = 0; i < count && each != 0; ++i) {
      free_.push_back(
          &buffers_.emplace_back(StagingBuffer{memory.subspan(i * each, each), supplied}));
    }
  }

  bool empty() const { return buffers_.empty(); }
  std::size_t total_bytes() const {
    std::size_t bytes = 0;
    for (const StagingBuffer& buffer : buffers_) bytes += buffer.memory.size();
    return bytes;
  }

  /// A free buffer, from which the caller takes a slice at once, or null. The one freed last comes
  /// first, since it may still be in the CPU's cache.
  StagingBuffer* take() {
    if (free_.empty()) return nullptr;
    StagingBuffer* buffer = free_.back();
    free_.pop_back();
    return buffer;
  }

  /// A buffer with room for a slice that the I/O thread takes at once, or null. Small requests
  /// share one, so that many of them can be in flight.
  StagingBuffer* with_room(std::size_t bytes) {
    if (shared_ == nullptr || !shared_->fits(bytes)) shared_ = take();
    return shared_;
  }

  /// The buffer that writes are being packed into, or null.
  StagingBuffer* filling() const { return filling_; }
  void set_filling(StagingBuffer* buffer) { filling_ = buffer; }

  void return_slice(StagingBuffer& buffer) {
    if (--buffer.slices != 0) return;
    if (filling_ == &buffer) filling_ = nullptr;
    if (shared_ == &buffer) shared_ = nullptr;
    buffer.used_bytes = 0;
    free_.push_back(&buffer);
  }

  /// Removes the supplied buffers that are free. Returns whether that was all of them.
  bool remove_supplied() {
    std::erase_if(free_, [](const StagingBuffer* buffer) { return buffer->supplied; });
    buffers_.remove_if([](const StagingBuffer& b) { return b.supplied && b.slices == 0; });
    return std::none_of(buffers_.begin(), buffers_.end(),
                        [](const StagingBuffer& buffer) { return buffer.supplied; });
  }

 private:
  std::list<StagingBuffer> buffers_;
  std::vector<StagingBuffer*> free_;
  StagingBuffer* filling_ = nullptr;
  StagingBuffer* shared_ = nullptr;
};

}  // namespace spillway::detail
