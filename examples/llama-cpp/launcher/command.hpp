// Prepares for a command to run with the library preloaded.
#pragma once

#include <cstdint>
#include <string>

namespace spillway_llama {

/// Throws for a program into which no library can be preloaded.
void check_preloadable(const std::string& program);

/// Changes this process's environment, for the command to inherit. A budget of 0 is automatic.
void set_environment(std::uint64_t budget_bytes, const std::string& ledger_path);

}  // namespace spillway_llama
