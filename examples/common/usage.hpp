// Mistakes in a command line that only show once the program knows its files.
#pragma once

#include <filesystem>
#include <stdexcept>
#include <string>
#include <utility>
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

/// Where writing to `path` would make a file, even through a link to one that is not there yet.
inline std::filesystem::path destination(std::filesystem::path path) {
  std::error_code absent;
  for (int links = 0; links < 40 && std::filesystem::is_symlink(path, absent); ++links) {
    path = path.parent_path() / std::filesystem::read_symlink(path, absent);
  }
  return std::filesystem::weakly_canonical(std::filesystem::absolute(path, absent), absent);
}

/// Refuses two outputs that are one file, or one that is the file behind standard output. Each is a
/// flag and its path, which is empty if it was not given.
inline void check_outputs_differ(std::vector<std::pair<std::string, std::string>> outputs) {
  std::erase_if(outputs, [](const auto& output) { return output.second.empty(); });
  outputs.emplace_back("standard output", "/dev/stdout");
  for (auto one = outputs.begin(); one != outputs.end(); ++one) {
    const auto& [flag, path] = *one;
    for (auto other = one + 1; other != outputs.end(); ++other) {
      std::error_code absent;
      const bool same =
          std::filesystem::exists(path, absent)
              ? std::filesystem::is_regular_file(path, absent) &&
                    std::filesystem::equivalent(path, other->second, absent)
              : !destination(path).empty() && destination(path) == destination(other->second);
      if (!same) continue;
      throw UsageError(flag + " and " + other->first + " both go to '" + path +
                       "'; give each a file of its own");
    }
  }
}

}  // namespace cli
