// Runs a command so that, from outside, the launcher behaves as the command itself would.
#pragma once

#include <string>
#include <vector>

namespace spillway_llama {

/// The name under which the launcher starts itself to run `witness`.
inline constexpr const char* witness_name = "signal-witness";

/// Signals that go to a whole process group, as a terminal's do, reach the command by themselves
/// and must not be passed on again. This process is in the same group, and tells which those are.
int witness();

struct CannotRun {
  int error;
};

/// Returns the command's wait status, having passed signals on to it. Throws `CannotRun`.
int supervise(std::vector<std::string> command);

/// Ends this process as the command ended.
[[noreturn]] void end_as(int wait_status);

}  // namespace spillway_llama
