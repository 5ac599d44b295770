// Which files a path means. Every reader asks here. docs/checkpoints.md has the rules.
#pragma once

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include <spillway/checkpoint/detail/safetensors_index.hpp>
#include <spillway/checkpoint/detail/series.hpp>

namespace spillway::detail {

/// In the metadata of each of our shards, from version 2 on.
inline constexpr const char* needs_manifest_key = "spillway.needs";

struct ModelFiles {
  std::filesystem::path path{};
  safetensors::Headers headers{};
  std::optional<Manifest> manifest{};  ///< Its files are those of `headers`, in order.
};

inline ModelFiles read_sealed(const std::filesystem::path& checkpoint) {
  ModelFiles model{.path = checkpoint, .manifest = read_whole_manifest(checkpoint)};
  for (const Manifest::File& file : model.manifest->files) {
    try {
      model.headers.read(checkpoint / file.name);
    } catch (const Error& error) {
      if (error.code() != Errc::bad_format) throw;
      report_damage(error.what());
    }
    if (model.headers.seen.back().header_checksum == file.header_checksum) continue;
    report_damage(concat("the header of ", shown(file.name), " does not match its checksum"));
  }
  return model;
}

namespace safetensors {

/// "NAME-00002-of-00004REST", taken apart.
struct ShardNumber {
  std::string_view head, digits, tail;  ///< `tail` begins at "-of-".
  std::size_t count = 0;
  std::string_view rest;

  static std::optional<ShardNumber> in(std::string_view name) {
    constexpr std::string_view of = "-of-";
    const std::size_t split = name.rfind(of);
    if (split == std::string_view::npos || split == 0) return std::nullopt;
    const std::size_t begin = name.find_last_not_of("0123456789", split - 1) + 1;
    std::size_t count = 0;
    const char* const end = name.data() + name.size();
    const char* const rest = std::from_chars(name.data() + split + of.size(), end, count).ptr;
    if (begin == split) return std::nullopt;
    return ShardNumber{name.substr(0, begin),
                       name.substr(begin, split - begin),
                       name.substr(split),
                       count,
                       {rest, end}};
  }
  std::string sibling(std::size_t number) const {
    return concat(head, padded(number, digits.size()), tail);
  }
};

/// A folder that has no manifest.
class ModelFolder {
 public:
  ModelFolder(std::filesystem::path folder, std::vector<std::string> names)
      : folder_(std::move(folder)), names_(std::move(names)) {
    std::size_t count = 0;
    for (const std::string& name : names_) {
      if (name.starts_with('.')) continue;  // Such as the "._model.safetensors" that macOS adds.
      const bool is_index = name.ends_with(".json") && name.find(".index.") != std::string::npos &&
                            name.find(".safetensors.") != std::string::npos;
      if (!is_index && !name.ends_with(".safetensors")) continue;
      Group& group = groups_[stem_of(name)];
      is_index ? void(group.index = name) : void(group.files.insert(name));
      if (++count > max_files) refuse_folder("it passes the limit of ", max_files, " files");
    }
  }

  Headers read(const std::string& variant) const {
    if (const std::string named = variant.empty() ? named_in_config() : ""; !named.empty()) {
      if (named.ends_with(".json")) return read_indexed(folder_ / named);
      return read_files({named});
    }
    const std::string suffix = variant.empty() ? "" : '.' + variant;
    // The order in which transformers looks.
    if (const auto model = groups_.find("model" + suffix); model != groups_.end()) {
      const std::string whole = model->first + ".safetensors";
      if (model->second.files.contains(whole)) return read_files({whole});
      if (!model->second.index.empty()) return read_indexed(folder_ / model->second.index);
    }

    std::vector<std::string> stems, indexed;
    for (const auto& [stem, group] : groups_) {
      if (variant.empty() ? is_variant(stem) : !stem.ends_with(suffix)) continue;
      (group.index.empty() ? stems : indexed).push_back(stem);
    }
    if (indexed.size() > 1) {
      refuse_folder("it has ", indexed.size(), " indexes; give the path of one, such as ",
                    shown(groups_.at(indexed[0]).index));
    }
    if (!indexed.empty()) return read_group(indexed[0]);
    std::set<std::string> files;
    for (const std::string& stem : stems) {
      files.insert(groups_.at(stem).files.begin(), groups_.at(stem).files.end());
    }
    if (files.empty() && !groups_.empty()) refuse_folder("it has no variant ", shown(variant));
    if (files.empty()) refuse_for_no_tensors();
    return read_files(files);
  }

  bool has_tensors() const { return !groups_.empty(); }

 private:
  /// The files that share a name but for their numbers.
  struct Group {
    std::set<std::string> files;
    std::string index;
  };

  template <class... Why>
  [[noreturn]] void refuse_folder(const Why&... why) const {
    refuse("reading safetensors '", folder_, "': ", why...);
  }

  /// "model.fp16" for "model.fp16-00001-of-00002.safetensors" and for its index.
  static std::string stem_of(std::string name) {
    if (const auto number = ShardNumber::in(name); number && number->head.ends_with('-')) {
      name = concat(number->head.substr(0, number->head.size() - 1), number->rest);
    }
    const bool is_index = name.ends_with(".json");
    for (const std::string_view word : {".json", ".index", ".safetensors"}) {
      const std::size_t at = name.rfind(word);
      if (at != std::string::npos && (is_index || word == ".safetensors"))
        name.erase(at, word.size());
    }
    return name;
  }

  /// Whether it is "PLAIN.WORD", and not just more tensors of PLAIN's.
  bool is_variant(const std::string& stem) const {
    const std::string plain = stem.substr(0, stem.rfind('.'));
    if (plain == stem || !groups_.contains(plain)) return false;
    try {
      std::vector<SafetensorsEntry> both = read_group(stem).tensors;
      for (SafetensorsEntry& tensor : read_group(plain).tensors) both.push_back(std::move(tensor));
      return find_namesakes(both).first != nullptr;
    } catch (const Error&) {
      return true;  // People fetch only the variant that they need.
    }
  }

  Headers read_group(const std::string& stem) const {
    const Group& group = groups_.at(stem);
    if (group.index.empty()) return read_files(group.files);
    // transformers would take the whole file, and diffusers the index.
    const std::string whole = stem + ".safetensors";
    const std::filesystem::path index = folder_ / group.index;
    if (group.files.contains(whole) &&
        !reading(index, [&] { return Index(index).files.contains(whole); })) {
      refuse_folder("it has both ", shown(whole), " and ", shown(group.index),
                    "; remove the stale one, or give the path of the one that you want");
    }
    return read_indexed(index);
  }

  Headers read_files(const std::set<std::string>& files) const {
    reading(folder_, [&] { check_series(files); });
    Headers headers;
    for (const std::string& name : files) headers.read(folder_ / name);
    reading(folder_, [&] { refuse_namesakes(headers); });
    return headers;
  }

  /// Every "NAME-0000i-of-0000n" needs all of its series, which counts from 0 or from 1.
  static void check_series(const std::set<std::string>& names) {
    std::set<std::pair<std::string_view, std::string_view>> checked;
    for (const std::string& name : names) {
      const auto number = ShardNumber::in(name);
      // A rank of PyTorch's writes only the files for which it has data.
      if (!number || is_shard_name(name) || !checked.emplace(number->head, number->tail).second)
        continue;
      const std::size_t first = names.contains(number->sibling(0)) ? 0 : 1;
      for (std::size_t i = 0; i < number->count; ++i) {
        if (!names.contains(number->sibling(first + i)))
          report_missing_shard(number->sibling(first + i));
      }
    }
  }

  std::string named_in_config() const {
    constexpr std::string_view key = "transformers_weights";
    const std::filesystem::path path = folder_ / "config.json";
    if (std::error_code none; !std::filesystem::is_regular_file(path, none)) return {};
    return reading(path, [&] {
      std::string text = InputFile(path).read(0, max_header_bytes);
      std::string name;
      if (text.find(key) == std::string::npos) return name;
      // Python writes these, though JSON lacks them.
      for (const std::string_view word : {" -Infinity", " Infinity", " NaN"}) {
        for (std::size_t at = 0; (at = text.find(word, at)) != std::string::npos;) {
          text.replace(at, word.size(), std::string(word.size() - 1, ' ') + '0');
        }
      }
      read_json(text, [&](const JsonField& root) { root.optional(key).read(name); });
      return name.empty() ? name : std::string(inner_file_name(name));
    });
  }

  [[noreturn]] void refuse_for_no_tensors() const {
    const auto refuse_if = [&](std::initializer_list<const char*> endings, const char* what) {
      for (const std::string& name : names_) {
        if (std::none_of(endings.begin(), endings.end(),
                         [&](auto end) { return name.ends_with(end); }))
          continue;
        refuse_folder("it has no .safetensors file, and ", shown(name), " is ", what);
      }
    };
    refuse_if({".distcp"},
              "a distributed checkpoint in PyTorch's own format; save it again with "
              "HuggingFaceStorageWriter, or convert it with "
              "torch.distributed.checkpoint.format_utils and safetensors.torch.save_file");
    refuse_if({".aria2", ".crdownload", ".incomplete", ".part"},
              "an unfinished download; let it finish");
    refuse_if({".bin", ".pt", ".pth", ".ckpt", ".pkl"},
              "named as a pickle; convert it with safetensors.torch.save_file");
    refuse_if({".gguf"}, "a GGUF file; get the model as safetensors");
    refuse_folder(
        "it has no .safetensors file; give the folder that holds the weights (in a Hugging Face "
        "cache, snapshots/REVISION)");
  }

  std::filesystem::path folder_;
  std::vector<std::string> names_;
  std::map<std::string, Group> groups_;
};

}  // namespace safetensors

/// Whether a file is a shard of ours. Those of version 1 do not say so.
inline bool needs_manifest(const SafetensorsFile& file) {
  if (!is_shard_name(file.path.filename().native())) return false;
  std::error_code ignored;
  const std::string folder = std::filesystem::canonical(folder_of(file.path), ignored).filename();
  const bool named_by_us =
      folder.starts_with("checkpoint-0") && !checkpoint_numbers({folder}).empty();
  return file.metadata.contains(needs_manifest_key) || named_by_us ||
         (file.metadata.contains("format") && !safetensors::holds_boxes(file));
}

inline ModelFiles read_model(const std::filesystem::path& path, const std::string& variant = {}) {
  ModelFiles model{.path = path};
  if (std::error_code reported_on_opening;
      !std::filesystem::is_directory(path, reported_on_opening)) {
    if (path.extension() == ".json") return {path, safetensors::read_indexed(path)};
    model.headers.read(path);
    return model;
  }
  std::vector<std::string> names = names_in(path);
  if (has_manifest(path, names)) return read_sealed(path);
  const safetensors::ModelFolder folder(path, std::move(names));
  if (const std::string newest = folder.has_tensors() ? "" : newest_checkpoint(path);
      !newest.empty()) {
    return read_sealed(path / newest);
  }
  if (!folder.has_tensors() && is_present(path / Manifest::file_name)) read_manifest(path);
  model.headers = folder.read(variant);
  const auto& files = model.headers.files;
  return std::any_of(files.begin(), files.end(), needs_manifest) ? read_sealed(path)
                                                                 : std::move(model);
}

}  // namespace spillway::detail
