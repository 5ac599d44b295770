#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <vector>

#include <spillway/io/detail/job.hpp>
#include <spillway/plan/timeline.hpp>
#include <spillway/plan/trace.hpp>
#include <spillway/store/types.hpp>

namespace spillway::detail {

inline double seconds_between(Clock::time_point from, Clock::time_point to) {
  return std::chrono::duration<double>(to - from).count();
}

/// One direction of a link, as the store's own transfers found it.
class LinkGauge {
 public:
  void note_transfer(std::uint64_t bytes, double seconds) {
    bytes_ += static_cast<double>(bytes);
    ++transfers_;
    latency_seconds_ = std::min(latency_seconds_, seconds);
  }

  /// Ends a period, given the link's total busy time. Earlier periods then count for half.
  /// Transfers overlap, so their latencies explain at most `latency_share` of that time.
  void update(double total_busy_seconds, double latency_share = 0.25) {
    const double added = total_busy_seconds - std::exchange(seen_seconds_, total_busy_seconds);
    if (added <= 0 || transfers_ == 0) return;
    busy_seconds_ += added;
    latency_ = std::min(latency_seconds_, latency_share * busy_seconds_ / transfers_);
    seconds_per_byte_ = (busy_seconds_ - latency_ * transfers_) / bytes_;
    bytes_ /= 2;
    transfers_ /= 2;
    busy_seconds_ /= 2;
  }

  double seconds_per_byte() const { return seconds_per_byte_; }
  /// None until something has been measured.
  std::vector<LinkPoint> points() const {
    if (seconds_per_byte_ == 0) return {};
    const auto at = [&](std::uint64_t bytes) {
      return LinkPoint{bytes, latency_ + static_cast<double>(bytes) * seconds_per_byte_};
    };
    return {at(4_KiB), at(1_GiB)};
  }

 private:
  double bytes_ = 0;
  double transfers_ = 0;
  double busy_seconds_ = 0;
  double seen_seconds_ = 0;
  double latency_seconds_ = 1;  ///< Of the quickest transfer.
  double latency_ = 0;
  double seconds_per_byte_ = 0;
};

/// What a tier measures of itself: totals, its link, and on request a timeline.
class TierStats {
 public:
  StoreStats totals;
  LinkGauge reads;
  LinkGauge writes;

  void note_transfer(const Job& job, std::uint64_t bytes) noexcept {
    const bool read = job.direction == Direction::read;
    if (job.error) return void(++totals.failed_transfers);
    (read ? totals.bytes_read : totals.bytes_written) += bytes;
    (read ? reads : writes).note_transfer(bytes, seconds_between(job.started_at, job.finished_at));
    draw(
        read ? SpanKind::read : SpanKind::write, [&] { return job.subject; }, job.started_at,
        job.finished_at, bytes);
  }

  void note_memory(std::size_t bytes) noexcept {
    totals.used_bytes = bytes;
    totals.peak_bytes = std::max(totals.peak_bytes, bytes);
    if (!timeline_) return;
    with_memory(
        [&] { timeline_->memory.push_back({seconds_between(origin_, Clock::now()), bytes}); });
  }

  /// Adds a span called `name()`, if a timeline is being kept.
  template <class Name>
  void draw(SpanKind kind, Name name, Clock::time_point from, Clock::time_point to,
            std::uint64_t bytes = 0) noexcept {
    if (!timeline_) return;
    const auto at = [&](Clock::time_point time) {
      return std::max(0.0, seconds_between(origin_, time));
    };
    with_memory([&] { timeline_->spans.push_back({kind, name(), at(from), at(to), bytes}); });
  }

  void start_timeline() {
    timeline_.emplace();
    origin_ = Clock::now();
    note_memory(totals.used_bytes);
  }
  Timeline stop_timeline() { return std::exchange(timeline_, std::nullopt).value_or(Timeline{}); }

 private:
  std::optional<Timeline> timeline_;
  Clock::time_point origin_;
};

}  // namespace spillway::detail
