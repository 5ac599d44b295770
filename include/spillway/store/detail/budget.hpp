#pragma once

#include <algorithm>

#include <spillway/store/detail/entry.hpp>

namespace spillway::detail {

/// The arithmetic of the promise: an access succeeds whenever staging, the reservations and the
/// footprints of the leases held with it fit.
struct Budget {
  std::size_t total_bytes = 0;
  std::size_t reservation_bytes = 0;
  std::size_t leased_bytes = 0;

  /// It grows more slowly than the budget, so a larger budget never leaves less.
  static constexpr std::size_t staging_for(std::size_t budget) {
    return std::clamp<std::size_t>(budget / 32, store_alignment, 8_MiB);
  }

  /// The smallest budget that leaves `bytes` beside its staging.
  static constexpr std::size_t least_for(std::size_t bytes) {
    if (bytes > unlimited - staging_for(unlimited)) return unlimited;
    std::size_t budget = bytes;
    while (budget - bytes < staging_for(budget)) budget = bytes + staging_for(budget);
    return budget;
  }

  std::size_t staging_bytes() const { return staging_for(total_bytes); }
  /// For tensors and reservations.
  std::size_t usable_bytes() const { return total_bytes - staging_bytes(); }
  std::size_t tensor_bytes() const { return usable_bytes() - reservation_bytes; }
  bool fits(std::size_t bytes) const { return bytes <= tensor_bytes() - leased_bytes; }

  [[noreturn]] void refuse(std::string_view what, std::size_t bytes, std::string_view cure) const {
    const std::size_t held = reservation_bytes + leased_bytes;
    const std::size_t least = least_for(bytes > unlimited - held ? unlimited : held + bytes);
    const std::size_t unit = least < 1_MiB ? 1_KiB : 1_MiB;
    fail(Errc::over_budget, what, " needs ", format_bytes(bytes), " beside ",
         format_bytes(leased_bytes), " of leases, ", format_bytes(reservation_bytes),
         " of reservations and ", format_bytes(staging_bytes()), " of staging, over the budget of ",
         format_bytes(total_bytes), ". A budget of ", least, " bytes (", (least - 1) / unit + 1,
         unit == 1_KiB ? "KiB" : "MiB", ") would do", cure);
  }
};

}  // namespace spillway::detail
