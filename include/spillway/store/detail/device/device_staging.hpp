#pragma once

#include <mutex>

#include <spillway/accel/accelerator.hpp>
#include <spillway/core/reduce.hpp>
#include <spillway/io/detail/out_of_memory.hpp>

namespace spillway::detail {

/// A pinned buffer, for what goes between the host and device memory that is the caller's. Half
/// of it serves each direction.
template <class Acc>
class DeviceStaging {
 public:
  DeviceStaging(const Acc& acc, std::size_t buffer_bytes)
      : acc_(acc), buffer_(acc.allocate({.bytes = buffer_bytes, .kind = MemoryKind::pinned})) {}
  DeviceStaging(const DeviceStaging&) = delete;
  DeviceStaging& operator=(const DeviceStaging&) = delete;
  ~DeviceStaging() {
    on_failure([&] { unsettled_ ? acc_.synchronize() : acc_.synchronize(added_); },
               [](const Error&) {});
  }

  /// Fills `to` in the order of `stream`, with what `fill(offset, bytes)` puts in each piece.
  template <class Fill>
  void upload(const TensorView& to, const typename Acc::Stream& stream, Fill fill) {
    const std::lock_guard lock(mutex_);
    settle();
    for (std::size_t at = 0; at < to.size_bytes(); at += half()) {
      const std::span<std::byte> piece(buffer_.data(), std::min(half(), to.size_bytes() - at));
      fill(at, piece);
      unsettled_ = true;
      acc_.copy({to.data() + at, piece.data(), piece.size()}, stream);
      acc_.synchronize(stream);
      unsettled_ = false;
    }
  }

  /// Queues the adding of `term` to `total`, on the host but in the order of `stream`.
  void add(const TensorView& total, const DType& dtype, const std::byte* term, bool first,
           const typename Acc::Stream& stream) {
    const std::lock_guard lock(mutex_);
    settle();
    acc_.wait(added_, stream);
    unsettled_ = true;
    const std::size_t bytes = dtype.bytes(total.shape().elements());
    const std::size_t widening = total.dtype().block_bytes() / dtype.block_bytes();
    std::byte* const values = buffer_.data() + half();
    for (std::size_t at = 0; at < bytes; at += half()) {
      const std::size_t part = std::min(half(), bytes - at);
      const std::span sums(total.data() + at * widening, part * widening);
      acc_.copy({values, term + at, part}, stream);
      acc_.enqueue([=, type = total.dtype()] { add_term(type, sums, dtype, values, first); },
                   stream);
    }
    acc_.record(added_, stream);
    unsettled_ = false;
  }

 private:
  std::size_t half() const { return buffer_.size() / 2; }
  void settle() {
    if (unsettled_) acc_.synchronize();
    unsettled_ = false;
  }

  const Acc& acc_;
  std::mutex mutex_;
  typename Acc::Buffer buffer_;
  typename Acc::Event added_ = acc_.create_event(EventOptions{});
  bool unsettled_ = false;  ///< After a failure, a copy to the buffer may still be queued.
};

}  // namespace spillway::detail
