#pragma once

#include <spillway/store/detail/step/recording.hpp>
#include <spillway/store/detail/tier/tensor.hpp>
#include <spillway/store/detail/tier/tier_stats.hpp>

namespace spillway::detail {

/// Writes down one open step of the host, the device or the gathers: its accesses, how long each
/// lease was held, and its compute time.
class Recorder {
 public:
  /// Ties a lease to its access. A default one stands for an access that was not recorded.
  struct Mark {
    Recorder* recorder = nullptr;
    std::uint32_t step = 0;
    std::uint32_t access = 0;

    explicit operator bool() const { return recorder != nullptr; }
  };

  /// Compute spans go to the timeline of `stats`, if it is given.
  explicit Recorder(TierStats* stats = nullptr) : stats_(stats) {}

  /// Makes room for a step like `model`, so that recording one allocates nothing.
  void begin(const Recording& model) {
    const auto room_for = [](std::size_t like) {
      return std::max<std::size_t>(1024, like + like / 8);
    };
    accesses_.reserve(room_for(model.accesses->size()));
    count_ = 0;
    ops_.clear();
    ops_.reserve(room_for(model.ops.size()));
    discards_.clear();
    discards_.reserve(room_for(model.discards.size()));
    ++step_;
    released_ = true;
    overflowed_ = false;
    early_ = {};
    unplanned_seconds_ = 0;
    resume();
  }

  /// Returns false if the step was too long to record.
  bool end() noexcept {
    pause();
    accesses_.erase(accesses_.begin() + static_cast<std::ptrdiff_t>(count_), accesses_.end());
    ++step_;  // Leases that outlive the step no longer belong to it.
    op().seconds += early_.seconds;
    op().unplanned_bytes += early_.unplanned_bytes;
    return !overflowed_;
  }

  const AccessList& accesses() const { return accesses_; }
  /// Of a step that has ended. It shares `same` accesses, if they are given.
  Recording recording(SharedAccesses same) const {
    return {same ? std::move(same) : std::make_shared<const AccessList>(accesses_), ops_, discards_,
            unplanned_seconds_};
  }

  /// The time from `pause` to `resume` is the store's, and not the engine's.
  Clock::time_point pause() noexcept {
    const Clock::time_point now = Clock::now();
    add_seconds(seconds_between(since_, now));
    if (stats_ != nullptr && count_ != 0) {
      stats_->draw(SpanKind::compute, [&] { return accesses_[count_ - 1].label(); }, since_, now);
    }
    return since_ = now;
  }
  void resume() noexcept { since_ = Clock::now(); }
  void add_seconds(double seconds) noexcept { op().seconds += seconds; }
  std::uint32_t current_op() const { return static_cast<std::uint32_t>(ops_.size() - 1); }

  Mark note_access(const Tensor& tensor, Extent range, std::size_t size, Mode mode) {
    overflowed_ = overflowed_ || count_ == Recording::max_accesses;
    if (overflowed_) return {};
    const auto op = static_cast<std::uint32_t>(ops_.size() - (released_ ? 0 : 1));
    if (released_ && ops_.size() == ops_.capacity()) ops_.reserve(2 * ops_.size());
    // The last step's entry mostly has this spec already, and then no count of it changes.
    RecordedAccess& access =
        count_ == accesses_.size() ? accesses_.emplace_back() : accesses_[count_];
    access = {tensor.key_of(range),  mode, op, RecordedAccess::never, size, range,
              std::move(access.spec)};
    access.spec = tensor.spec;
    if (std::exchange(released_, false)) ops_.emplace_back();
    return {this, step_, static_cast<std::uint32_t>(count_++)};
  }

  static void note_release(Mark mark) noexcept {
    if (!mark || mark.step != mark.recorder->step_) return;
    mark.recorder->accesses_[mark.access].last_op = mark.recorder->current_op();
    mark.recorder->released_ = true;
  }

  void note_discard(std::uint64_t key) noexcept {
    if (overflowed_ || discards_.size() == Recording::max_accesses) return;
    // Before the first op, it belongs to the end of the step before.
    with_memory(
        [&] { discards_.push_back({key, ops_.empty() ? RecordedAccess::never : current_op()}); });
    released_ = true;
  }

  void note_other_bytes(std::size_t bytes) noexcept {
    op().other_bytes = std::max(op().other_bytes, bytes);
  }

  /// An access that no plan foresees has had these bytes fetched.
  void note_unplanned_bytes(std::uint64_t bytes) noexcept { op().unplanned_bytes += bytes; }
  /// It has waited since a `pause`. No plan can hide that, so it counts as the op's time.
  void resume_after_unplanned(Clock::time_point paused) noexcept {
    resume();
    unplanned_seconds_ += seconds_between(paused, since_);
    add_seconds(seconds_between(paused, since_));
  }

 private:
  Recording::Op& op() { return ops_.empty() ? early_ : ops_.back(); }

  TierStats* stats_;
  AccessList accesses_;
  std::size_t count_ = 0;  ///< How many of those are this step's.
  std::vector<Recording::Op> ops_;
  std::vector<Recording::Discard> discards_;
  Recording::Op early_;  ///< Before the first access, which is after the last of a cycle.
  double unplanned_seconds_ = 0;
  std::uint32_t step_ = 0;
  bool released_ = true;
  bool overflowed_ = false;
  Clock::time_point since_;
};

}  // namespace spillway::detail
