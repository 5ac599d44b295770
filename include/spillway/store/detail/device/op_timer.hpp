#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include <spillway/accel/accelerator.hpp>

namespace spillway::detail {

/// Times the ops of the steps of one name on the device, by events in the engine's streams. As in
/// Recorder, an op lasts until the next access, and what lies between `pause` and `resume` is not
/// the engine's.
///
/// Only some steps are timed, and their figures are read when the device has got there. A failure
/// costs that step's figures and nothing else.
template <class Acc>
class OpTimer {
  using Stream = typename Acc::Stream;
  using Event = typename Acc::Event;

 public:
  explicit OpTimer(const Acc& acc) : acc_(acc) {}

  /// Of the latest step that has been read.
  const std::vector<double>& op_seconds() const { return op_seconds_; }

  bool in_step() const { return in_step_; }

  void begin_step() {
    in_step_ = true;
    if (state_ == State::unread) attempt([&] { read(); });
    if (state_ == State::unread) return;
    state_ = ++steps_ <= 4 || steps_ % 8 == 0 ? State::timing : State::idle;
    ops_.clear();
    released_ = false;
  }
  void end_step(bool completed) noexcept {
    in_step_ = false;
    if (state_ == State::timing) state_ = completed && !ops_.empty() ? State::unread : State::idle;
  }

  void pause(const Stream& stream) { record(2 * ops_.size() + 1, stream); }
  void resume(const Stream& stream, std::uint32_t op) {
    record(2 * ops_.size() + 2, stream);
    if (state_ == State::timing) ops_.push_back(op);
    released_ = false;
  }
  /// The last op ends with its leases, because their streams may not outlive them.
  void note_release(const Stream& stream) noexcept {
    record(0, stream);
    released_ = released_ || state_ == State::timing;
  }

 private:
  enum class State { idle, timing, unread };

  template <class Action>
  void attempt(Action action) noexcept {
    try {
      action();
    } catch (...) {
      state_ = State::idle;
    }
  }

  void record(std::size_t index, const Stream& stream) noexcept {
    if (state_ != State::timing) return;
    attempt([&] {
      while (events_.size() <= index) events_.push_back(acc_.create_event({.timed = true}));
      acc_.record(events_[index], stream);
    });
  }

  /// The first plan needs figures, so for those it waits.
  void read() {
    for (std::size_t i = 0; i <= 2 * ops_.size() && !op_seconds_.empty(); ++i) {
      if (!acc_.is_done(events_[i])) return;
    }
    std::vector<double> seconds(*std::max_element(ops_.begin(), ops_.end()) + std::size_t{1});
    for (std::size_t i = 0; i < ops_.size() - (released_ ? 0 : 1); ++i) {
      const Event& end = events_[i + 1 == ops_.size() ? 0 : 2 * i + 3];
      seconds[ops_[i]] += std::max(0.0, acc_.elapsed_seconds(events_[2 * i + 2], end));
    }
    op_seconds_ = std::move(seconds);
    state_ = State::idle;
  }

  const Acc& acc_;
  State state_ = State::idle;
  bool in_step_ = false;
  std::uint64_t steps_ = 0;
  std::vector<Event> events_;       ///< The latest release, then each access's pause and resume.
  std::vector<std::uint32_t> ops_;  ///< Of each access.
  bool released_ = false;           ///< Since the last access.
  std::vector<double> op_seconds_;
};

}  // namespace spillway::detail
