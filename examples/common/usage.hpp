// Mistakes in a command line that only show once the program knows its files.
#pragma once

#include <filesystem>
#include <stdexcept>
#include <string>
#include <vector>

namespace cli {

/// Ends the program with its usage and status 2.
struct UsageError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Refuses a file to write that is one of `inputs`, or lies in a folder among them.
inline void check_output(const std::string& flag, const std::string& path,
                         const std::vector<std::filesystem::path>& inputs) {
  std::error_code absent;
  if (std::filesystem::is_directory(path, absent)) {
    throw UsageError(flag + ": '" + path + "' is a folder; name a file");
  }
  for (auto at = std::filesystem::canonical(path, absent); at.has_relative_path();
       at = at.parent_path()) {
    for (const std::filesystem::path& input : inputs) {
      if (!std::filesystem::equivalent(at, input, absent)) continue;
      throw UsageError(flag + ": writing '" + path + "' would replace an input; use another name");
    }
  }
}

}  // namespace cli
