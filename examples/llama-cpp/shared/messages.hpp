#pragma once

#include <cstdio>
#include <stdexcept>
#include <string>
#include <system_error>

namespace spillway_llama {

inline void say(const std::string& text) {
  std::fputs(("spillway: " + text + '\n').c_str(), stderr);
}

/// Throws for a system call that has just failed.
inline void check_call(bool succeeded, const char* what) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), what);
}

}  // namespace spillway_llama
