#pragma once

#include <span>
#include <vector>

#include "shared/ledger.hpp"

namespace spillway_llama {

/// Divides a budget among processes. Each gets its least. Then those that have computed lately
/// share evenly, as far as they have a use for it, and the idle keep what is left.
std::vector<std::uint64_t> divide(std::uint64_t budget_bytes, std::span<const Member> members);

}  // namespace spillway_llama
