#pragma once

#include <algorithm>

#include <spillway/core/detail/pages.hpp>
#include <spillway/store/detail/tier/range.hpp>

namespace spillway::detail {

/// The arithmetic of the promise: an access succeeds whenever staging, the reservations and the
/// footprints of the leases held with it fit.
struct Budget {
  enum class Kind : std::uint8_t {
    host,
    /// Beside the drive's staging, it sets as much aside for `accumulate`, and as much again for a
    /// chunk on its way to or from the device, which therefore never waits for a lease.
    host_under_device,
    device
  };

  std::size_t total_bytes = 0;
  Kind kind = Kind::host;
  std::size_t first_bytes = total_bytes;  ///< What is set aside goes by this, for good.
  std::size_t set_aside_bytes = set_aside_for(first_bytes, kind);
  std::size_t reservation_bytes = 0;
  std::size_t leased_bytes = 0;

  /// These two grow more slowly than the budget, so a larger budget never leaves less.
  static constexpr std::size_t staging_for(std::size_t budget) {
    return std::clamp<std::size_t>(budget / 32, store_alignment, 8_MiB);
  }
  static constexpr std::size_t set_aside_for(std::size_t budget, Kind kind) {
    if (kind == Kind::device) return 0;
    // Each thing that is set aside takes whole pages, which may be larger than it is aligned to.
    std::size_t padding = largest_page_bytes - store_alignment;
    if (!std::is_constant_evaluated()) padding = page_bytes() - store_alignment;
    if (kind == Kind::host) return staging_for(budget) + padding;
    return std::clamp(budget / 10, 3 * staging_for(0), 3 * staging_for(unlimited)) + 3 * padding;
  }

  /// The smallest budget that leaves `bytes` beside what it sets aside.
  static constexpr std::size_t least_for(std::size_t bytes, Kind kind = Kind::host) {
    if (bytes > unlimited - set_aside_for(unlimited, kind)) return unlimited;
    std::size_t budget = bytes;
    while (budget - bytes < set_aside_for(budget, kind)) {
      budget = bytes + set_aside_for(budget, kind);
    }
    return budget;
  }

  std::size_t chunk_bytes() const { return round_down(staging_for(first_bytes), store_alignment); }
  /// The part of what is set aside that is allocated apart from tensors.
  std::size_t staging_bytes() const {
    if (kind != Kind::host_under_device) return set_aside_bytes;
    return 2 * (staging_for(first_bytes) + page_bytes() - store_alignment);
  }
  /// For tensors and reservations.
  std::size_t usable_bytes() const { return total_bytes - staging_bytes(); }
  /// For leases.
  std::size_t tensor_bytes() const { return total_bytes - set_aside_bytes - reservation_bytes; }
  /// Leases may hold more than a budget that has shrunk.
  std::size_t leasable_bytes() const {
    return tensor_bytes() - std::min(tensor_bytes(), leased_bytes);
  }
  bool fits(std::size_t bytes) const { return bytes <= leasable_bytes(); }

  /// `least` is a budget that would do.
  [[noreturn]] void refuse(std::string_view what, std::size_t bytes, std::size_t least,
                           std::string_view cure) const {
    const std::size_t unit = least < 1_MiB ? 1_KiB : 1_MiB;
    const char* const option = kind == Kind::device ? "device_budget" : "budget";
    fail(Errc::over_budget, what, " needs ", format_bytes(bytes), " beside ",
         format_bytes(leased_bytes), " of leases, ", format_bytes(reservation_bytes),
         " of reservations and ", format_bytes(set_aside_bytes), " of staging, which with padding ",
         "is over the ", option, " of ", format_bytes(total_bytes), ". A ", option, " of ", least,
         " bytes (", (least - 1) / unit + 1, unit == 1_KiB ? "KiB" : "MiB", ") would do", cure);
  }
};

constexpr std::size_t saturating_sum(std::size_t a, std::size_t b) {
  return a > unlimited - b ? unlimited : a + b;
}

}  // namespace spillway::detail
