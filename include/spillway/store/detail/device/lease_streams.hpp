#pragma once

#include <optional>
#include <vector>

#include <spillway/accel/detail/common.hpp>
#include <spillway/io/detail/out_of_memory.hpp>
#include <spillway/store/detail/step/hold.hpp>

namespace spillway::detail {

/// The stream of each lease that has one. A lease that is released while its stream is capturing
/// stays here until the capture ends, since nothing can be waited for before that.
template <class Acc>
class LeaseStreams {
  using Stream = typename Acc::Stream;

 public:
  explicit LeaseStreams(const Acc& acc) : acc_(acc) {}

  /// After this, `add` and `remove` allocate nothing.
  void prepare() {
    if (!free_.empty()) return;
    free_.reserve(2 * (slots_.size() + 1));
    slots_.emplace_back();
    free_.push_back(static_cast<std::uint32_t>(slots_.size() - 1));
  }
  void add(Hold& hold, const Stream& stream) noexcept {
    hold.stream = free_.back();
    free_.pop_back();
    slots_[hold.stream].stream = stream;
  }
  const Stream& of(const Hold& hold) const { return slots_[hold.stream].stream; }
  Stream remove(const Hold& hold) noexcept {
    free_.push_back(hold.stream);
    return std::exchange(slots_[hold.stream].stream, Stream{});
  }

  /// Returns whether the release must wait.
  bool hold_if_capturing(const Hold& hold, bool abandoned) noexcept {
    Slot& slot = slots_[hold.stream];
    if (!capturing(slot)) return false;
    slot.held = hold;
    slot.abandoned = abandoned;
    ++held_;
    return true;
  }
  /// Calls `release(hold, abandoned)` for those whose capture has ended.
  template <class Release>
  void release_held(Release release) noexcept {
    for (auto slot = slots_.begin(); held_ != 0 && slot != slots_.end(); ++slot) {
      if (!slot->held || capturing(*slot)) continue;
      --held_;
      release(*std::exchange(slot->held, std::nullopt), slot->abandoned);
    }
  }

 private:
  struct Slot {
    Stream stream{};
    std::optional<Hold> held;
    bool abandoned = false;
  };

  bool capturing(const Slot& slot) const noexcept {
    bool found = false;
    on_failure([&] { found = is_capturing(acc_, slot.stream); }, [](const Error&) {});
    return found;
  }

  const Acc& acc_;
  std::vector<Slot> slots_;
  std::vector<std::uint32_t> free_;
  std::size_t held_ = 0;
};

}  // namespace spillway::detail
