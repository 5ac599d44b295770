#pragma once

#include <string>

#include "shared/ledger.hpp"

namespace spillway_llama {

/// One line on how the run went.
std::string summary_of(const Totals& totals);
std::string json_of(const Totals& totals);

}  // namespace spillway_llama
