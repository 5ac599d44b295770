#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include <spillway/accel/detail/common.hpp>

namespace spillway::detail {

/// Whose stream some work is on. An engine's streams cannot be told apart, so each may be another.
enum class StreamRole : std::uint8_t { engine, to_device, to_host };

/// Places in streams, on events that are recycled. The store's lock covers every call, and the end
/// of every Fence, none of which may outlive this.
template <class Acc>
class Fences {
 public:
  using Stream = typename Acc::Stream;
  struct Point {
    typename Acc::Event event;
    StreamRole role;
  };
  /// A null one has been passed.
  using Fence = std::shared_ptr<const Point>;

  explicit Fences(const Acc& acc) : acc_(acc) {}

  /// The end of what is queued on `stream`. Releases need this, so it never fails: where the device
  /// refuses the event, the next question about any fence waits for the whole device instead.
  Fence mark(const Stream& stream, StreamRole role) noexcept {
    try {
      if (spare_.empty()) {
        spare_.reserve(2 * (points_.size() + 1));
        points_.push_back(std::make_unique<Point>(Point{acc_.create_event(EventOptions{}), role}));
        spare_.push_back(points_.back().get());
      }
      Point* const point = spare_.back();
      acc_.record(point->event, stream);
      point->role = role;
      spare_.pop_back();
      return Fence(point, [this](Point* spent) { spare_.push_back(spent); });
    } catch (...) {
      note_unmarked_work();
      return nullptr;
    }
  }
  void note_unmarked_work() noexcept { unmarked_work_ = true; }

  /// Makes up for a failed `mark`, or throws.
  void recover() {
    if (!unmarked_work_) return;
    acc_.synchronize();
    unmarked_work_ = false;
  }

  /// Clears a fence that has been passed.
  bool passed(Fence& fence) {
    recover();
    if (fence && acc_.is_done(fence->event)) fence = nullptr;
    return !fence;
  }

  /// Holds back the later work of `stream`.
  void wait(Fence& fence, const Stream& stream, StreamRole role) {
    if (fence && fence->role == role && role != StreamRole::engine) return recover();
    if (!passed(fence)) acc_.wait(fence->event, stream);
  }

  /// Holds back the caller.
  void synchronize(const Fence& fence) {
    recover();
    if (fence) acc_.synchronize(fence->event);
  }

 private:
  const Acc& acc_;
  std::vector<std::unique_ptr<Point>> points_;
  std::vector<Point*> spare_;  ///< It has room for all of them.
  bool unmarked_work_ = false;
};

}  // namespace spillway::detail
