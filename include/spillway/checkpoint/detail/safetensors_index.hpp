// The files that a Hugging Face index names.
#pragma once

#include <filesystem>
#include <map>
#include <set>
#include <string>

#include <spillway/checkpoint/detail/safetensors_header.hpp>

namespace spillway::detail::safetensors {

/// Links may lead out of the folder, as all do in a Hugging Face cache, but names may not.
inline std::string_view inner_file_name(std::string_view name) {
  constexpr std::size_t max_name_bytes = 255;
  if (name.starts_with('/') || concat('/', name, '/').find("/../") != std::string::npos) {
    refuse("it names ", shown(name), ", which is outside its folder");
  }
  while (name.starts_with("./")) name.remove_prefix(2);
  if (name.empty() || name.size() > max_name_bytes || name.starts_with('/') ||
      name.find('\0') != std::string_view::npos) {
    refuse(shown(name), " is not a file name of 1 to ", max_name_bytes, " bytes");
  }
  return name;
}

/// An index's `weight_map`. The rest is ignored.
class Index {
 public:
  std::map<std::string, std::string_view> file_of_tensor;  ///< Views of `files`.
  std::set<std::string> files;                             ///< Relative to the index's folder.

  explicit Index(const std::filesystem::path& path) {
    const InputFile file(path);
    if (file.size() == 0) refuse("it is empty; download it again");
    refuse_placeholder(file.read(0, 64));
    if (file.size() > max_header_bytes) {
      refuse("it has ", file.size(), " bytes, past the limit of ", max_header_bytes);
    }
    read_json(file.pieces(0, file.size()), [&](const JsonField& root) { visit(root); });
    if (files.empty()) {
      refuse(
          "it has no weight_map that names a tensor, so it is not an index; give the model's "
          "folder or its .safetensors file");
    }
  }

 private:
  void visit(const JsonField& root) {
    const std::span<const std::string> keys = root.keys();
    const nlohmann::json& value = root.value();
    if (root.closing() || keys.empty() || keys[0] != "weight_map") return;
    if (keys.size() == 1) {
      if (std::exchange(seen_map_, true)) refuse("weight_map appears twice");
      if (!value.is_object()) refuse("weight_map is not a JSON object");
      return;
    }
    if (!value.is_string()) refuse("tensor ", shown(keys[1]), " has no file name");
    if (file_of_tensor.size() == max_tensors) {
      refuse("it passes the limit of ", max_tensors, " tensors");
    }
    if (!file_of_tensor.emplace(keys[1], add_file(value.get_ref<const std::string&>())).second) {
      refuse("tensor ", shown(keys[1]), " appears twice");
    }
  }

  std::string_view add_file(std::string_view name) {
    const std::string& kept = *files.emplace(inner_file_name(name)).first;
    if (files.size() > max_files) refuse("it passes the limit of ", max_files, " files");
    return kept;
  }

  bool seen_map_ = false;
};

[[noreturn]] inline void report_missing_shard(std::string_view name) {
  throw Error(Errc::io, concat("shard ", shown(name), " is missing; download it again"), ENOENT);
}

inline Headers read_indexed(const std::filesystem::path& path) {
  Index index = reading(path, [&] { return Index(path); });
  const std::vector<std::string_view> names(index.files.begin(), index.files.end());
  reading(path, [&] {
    for (const std::string_view name : names) {
      if (!is_present(path.parent_path() / name)) report_missing_shard(name);
    }
  });
  Headers headers;
  for (const std::string_view name : names) headers.read(path.parent_path() / name);
  reading(path, [&] {
    // Of two copies of a tensor, the index picks one. Tensors that it leaves out are kept.
    std::erase_if(headers.tensors, [&](const SafetensorsEntry& tensor) {
      const auto listed = index.file_of_tensor.find(tensor.name);
      return listed != index.file_of_tensor.end() && listed->second != names[tensor.file] &&
             !holds_boxes(headers.files[tensor.file]);
    });
    for (const SafetensorsEntry& tensor : headers.tensors) index.file_of_tensor.erase(tensor.name);
    if (!index.file_of_tensor.empty()) {
      const auto& [tensor, file] = *index.file_of_tensor.begin();
      refuse("it puts tensor ", shown(tensor), " in ", shown(file),
             ", which lacks it; download both from the same revision");
    }
    refuse_namesakes(headers);
  });
  return headers;
}

}  // namespace spillway::detail::safetensors
