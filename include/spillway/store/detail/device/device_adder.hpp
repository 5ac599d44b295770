#pragma once

#include <array>
#include <mutex>

#include <spillway/accel/accelerator.hpp>
#include <spillway/core/reduce.hpp>

namespace spillway::detail {

/// Adds device memory to host memory, on the host. One half of a pinned buffer is being filled
/// while the other is added.
template <class Acc>
class DeviceAdder {
 public:
  DeviceAdder(const Acc& acc, std::size_t buffer_bytes)
      : acc_(acc), buffer_(acc.allocate({.bytes = buffer_bytes, .kind = MemoryKind::pinned})) {}

  /// `term` has as many elements as `total`, and is read in the order of `stream`.
  void add(const TensorView& total, const DType& dtype, const std::byte* term,
           const typename Acc::Stream& stream) {
    const std::lock_guard lock(mutex_);
    if (unsettled_) acc_.synchronize();
    unsettled_ = true;
    const std::size_t bytes = dtype.bytes(total.shape().elements());
    const std::size_t widening = total.dtype().block_bytes() / dtype.block_bytes();
    const std::size_t half = buffer_.size() / 2;
    const auto part = [&](std::size_t at) {
      return std::span(buffer_.data() + at % buffer_.size(), std::min(half, bytes - at));
    };
    const auto fetch = [&](std::size_t at) {
      if (at >= bytes) return;
      acc_.copy({part(at).data(), term + at, part(at).size()}, stream);
      acc_.record(filled_[at / half % 2], stream);
    };
    try {
      fetch(0);
      for (std::size_t at = 0; at < bytes; at += half) {
        fetch(at + half);
        acc_.synchronize(filled_[at / half % 2]);
        add_term(total.dtype(), total.bytes().subspan(at * widening, part(at).size() * widening), dtype, part(at).data());
      }
    } catch (const Error&) {
      acc_.synchronize(stream);  // The caller may free `term` next.
      unsettled_ = false;
      throw;
    }
    unsettled_ = false;
  }

 private:
  const Acc& acc_;
  std::mutex mutex_;
  typename Acc::Buffer buffer_;
  std::array<typename Acc::Event, 2> filled_{acc_.create_event(EventOptions{}),
                                             acc_.create_event(EventOptions{})};
  bool unsettled_ = false;  ///< After a failure, a copy to the buffer may still be queued.
};

}  // namespace spillway::detail
