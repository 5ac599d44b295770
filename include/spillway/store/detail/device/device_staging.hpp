#pragma once

#include <array>
#include <mutex>

#include <spillway/accel/accelerator.hpp>
#include <spillway/core/reduce.hpp>

namespace spillway::detail {

/// A pinned buffer, for what goes between the host and device memory that is the caller's.
template <class Acc>
class DeviceStaging {
 public:
  DeviceStaging(const Acc& acc, std::size_t buffer_bytes)
      : acc_(acc), buffer_(acc.allocate({.bytes = buffer_bytes, .kind = MemoryKind::pinned})) {}

  /// Fills `to` in the order of `stream`, with what `fill(offset, bytes)` puts in each piece.
  template <class Fill>
  void upload(const TensorView& to, const typename Acc::Stream& stream, Fill fill) {
    const std::lock_guard lock(mutex_);
    if (unsettled_) acc_.synchronize();
    for (std::size_t at = 0; at < to.size_bytes(); at += buffer_.size()) {
      const std::span<std::byte> piece(buffer_.data(),
                                       std::min(buffer_.size(), to.size_bytes() - at));
      fill(at, piece);
      unsettled_ = true;
      acc_.copy({to.data() + at, piece.data(), piece.size()}, stream);
      acc_.synchronize(stream);
      unsettled_ = false;
    }
  }

  /// Adds on the host, to one half of the buffer while the other is being filled. `term` has as
  /// many elements as `total`, and is read in the order of `stream`.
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
        add_term(total.dtype(), total.bytes().subspan(at * widening, part(at).size() * widening),
                 dtype, part(at).data());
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
