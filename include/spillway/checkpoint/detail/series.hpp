// A folder of numbered checkpoints, as a reader sees it while a save may be adding and pruning.
#pragma once

#include <algorithm>
#include <filesystem>
#include <vector>

#include <spillway/checkpoint/detail/manifest.hpp>

namespace spillway::detail {

inline std::string padded(std::uint64_t number, std::size_t width) {
  const std::string digits = std::to_string(number);
  return std::string(width - std::min(width, digits.size()), '0') + digits;
}

inline std::string checkpoint_name(std::uint64_t number) {
  return "checkpoint-" + padded(number, 6);
}

/// As PyTorch's distributed checkpoint names its files. Each count starts at 0.
inline std::string shard_name(int rank, std::size_t file, std::size_t files) {
  return concat("shard-", padded(static_cast<std::size_t>(rank) + 1, 5), "-model-",
                padded(file + 1, 5), "-of-", padded(files, 5), ".safetensors");
}
inline bool is_shard_name(std::string_view name) {
  return name.starts_with("shard-") && name.find("-model-") != std::string_view::npos &&
         name.ends_with(".safetensors");
}

/// Of the entries that are named as checkpoints, whoever wrote them. The highest is first.
inline std::vector<std::uint64_t> checkpoint_numbers(const std::vector<std::string>& names) {
  std::vector<std::uint64_t> numbers;
  for (const std::string& name : names) {
    std::uint64_t number = 0;
    std::from_chars(name.data() + (name.find('-') + 1), name.data() + name.size(), number);
    if (name == checkpoint_name(number) && number < INT64_MAX) numbers.push_back(number);
  }
  std::sort(numbers.rbegin(), numbers.rend());
  return numbers;
}

/// Whether a folder with these names has a manifest of ours, be it damaged.
inline bool has_manifest(const std::filesystem::path& folder,
                         const std::vector<std::string>& names) {
  if (!std::binary_search(names.begin(), names.end(), Manifest::file_name)) return false;
  if (std::any_of(names.begin(), names.end(), is_shard_name)) return true;
  return Manifest::start.starts_with(
      InputFile(folder / Manifest::file_name).read(0, Manifest::start.size()));
}

/// Whether it is plainly another program's. A copy of ours that was cut off may be empty.
inline bool is_foreign(const std::filesystem::path& checkpoint) {
  try {
    const std::vector<std::string> names = names_in(checkpoint);
    const auto is_hidden = [](const std::string& name) { return name.starts_with('.'); };
    return !std::all_of(names.begin(), names.end(), is_hidden) &&
           std::none_of(names.begin(), names.end(), is_shard_name) &&
           !has_manifest(checkpoint, names);
  } catch (const Error& error) {
    return error.os_error() == ENOTDIR;
  }
}

/// Whether it is a checkpoint itself, be it damaged, and not a folder of them.
inline bool is_checkpoint(const std::filesystem::path& folder) {
  const std::vector<std::string> names = names_in(folder);
  return std::any_of(names.begin(), names.end(), is_shard_name) || has_manifest(folder, names);
}

/// Damage inside a file is for a load to find.
inline bool is_whole(const std::filesystem::path& checkpoint) {
  try {
    read_whole_manifest(checkpoint);
    return true;
  } catch (const Error&) {
    return false;
  }
}

/// The names of a series' checkpoints, whole or not, newest first, and no more than `most`.
inline std::vector<std::string> checkpoints_in(const std::filesystem::path& series,
                                               std::size_t most = unlimited) {
  // A listing that a rename crosses may have neither name.
  std::vector<std::uint64_t> numbers = checkpoint_numbers(names_in(series));
  for (std::vector<std::uint64_t> before; before != numbers;) {
    before = std::exchange(numbers, checkpoint_numbers(names_in(series)));
  }
  std::vector<std::string> names;
  for (std::size_t i = 0; i < numbers.size() && names.size() < most; ++i) {
    const std::string name = checkpoint_name(numbers[i]);
    if (!is_foreign(series / name)) names.push_back(name);
  }
  return names;
}

/// Its name, or nothing if `path` is not a series.
inline std::string newest_checkpoint(const std::filesystem::path& path) {
  if (std::error_code reported_later; !std::filesystem::is_directory(path, reported_later))
    return {};
  const std::vector<std::string> names = checkpoints_in(path, 1);
  return names.empty() ? "" : names[0];
}

/// What a user whose newest checkpoint is damaged can do.
inline std::string way_back(const std::filesystem::path& series, const std::string& damaged) {
  for (const std::string& name : checkpoints_in(series)) {
    if (name == damaged || !is_whole(series / name)) continue;
    return concat(". The newest whole one before it is '", series / name,
                  "': to go back to that, give its path, or remove those after it");
  }
  return ". There is no whole one before it";
}

}  // namespace spillway::detail
