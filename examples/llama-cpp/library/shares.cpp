#include "library/shares.hpp"

#include <algorithm>

namespace spillway_llama {

std::vector<std::uint64_t> divide(std::uint64_t budget_bytes, std::span<const Member> members) {
  constexpr double idle_after_seconds = 5;
  std::vector<std::uint64_t> shares;
  std::uint64_t left = budget_bytes;
  double latest = 0;
  for (const Member& member : members) {
    left -= std::min(left, shares.emplace_back(member.least_bytes));
    latest = std::max(latest, member.active_at);
  }
  const auto pour = [&](bool active, bool past_wants) {
    std::vector<std::pair<std::uint64_t, std::size_t>> rooms;
    for (std::size_t i = 0; i < members.size(); ++i) {
      const Member& member = members[i];
      if (member.wanted_bytes == 0 || (latest - member.active_at < idle_after_seconds) != active)
        continue;
      rooms.emplace_back(
          past_wants ? left : member.wanted_bytes - std::min(member.wanted_bytes, shares[i]), i);
    }
    std::ranges::sort(rooms);
    std::size_t waiting = rooms.size();
    for (const auto& [room, i] : rooms) {
      const std::uint64_t given = std::min(room, left / waiting--);
      shares[i] += given;
      left -= given;
    }
  };
  pour(true, false);
  pour(false, false);
  pour(true, true);
  return shares;
}

}  // namespace spillway_llama
