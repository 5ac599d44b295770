// Reads safetensors checkpoints in place. docs/checkpoints.md has the rules and the limits.
#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

#include <spillway/checkpoint/detail/attach_all.hpp>
#include <spillway/checkpoint/detail/saved_tensors.hpp>

namespace spillway {

struct SafetensorsOptions {
  /// "fp16" picks `model.fp16.safetensors` over `model.safetensors` in a folder.
  std::string variant{};
  /// Goes before each name in the store, so that `erase_all(prefix)` detaches the model.
  std::string prefix{};
  std::size_t alignment = 64;  ///< As in AttachOptions.
};

namespace detail {

/// A box of a tensor must not pass for the tensor.
inline void refuse_boxes(const ModelFiles& model) {
  const auto& files = model.headers.files;
  if (std::none_of(files.begin(), files.end(), safetensors::holds_boxes)) return;
  const auto refuse = [&](const std::string& what) {
    fail(Errc::bad_format, "reading safetensors '", model.path, "': ", what,
         " that several ranks saved in pieces, which cannot be read in place; give the whole "
         "folder to load_sharded");
  };
  if (const auto* twin = safetensors::find_namesakes(model.headers.tensors).first) {
    refuse(concat(shown(twin->name), " is a tensor"));
  }
  if (model.path == files[0].path && is_shard_name(model.path.filename().native())) {
    const std::vector<std::string> names = names_in(folder_of(model.path));
    if (std::count_if(names.begin(), names.end(), is_shard_name) > 1) refuse("it is of a model");
  }
  try {
    SavedTensors(ModelFiles(model));
  } catch (const Error& error) {
    refuse(concat(error.what(), ". It is of a model"));
  }
}

}  // namespace detail

/// Lists and validates a safetensors file, a Hugging Face folder, a checkpoint, or an index (a path
/// that ends in ".json"). Only headers are read. Throws `io` for what is missing or unreadable,
/// `corrupt` for a damaged checkpoint, and `bad_format` for the rest.
inline SafetensorsListing list_safetensors(const std::filesystem::path& path,
                                           const SafetensorsOptions& options = {}) {
  detail::ModelFiles model = detail::read_model(path, options.variant);
  detail::refuse_boxes(model);
  return {std::move(model.headers.tensors), std::move(model.headers.files)};
}

/// Attaches every tensor that `list_safetensors(path)` lists under its own name, and returns the
/// listing. A name that the store already has is `invalid_argument`. After any failure the store
/// holds what it held before.
template <detail::AttachesFiles Store>
SafetensorsListing attach_safetensors(Store& store, const std::filesystem::path& path,
                                      const SafetensorsOptions& options = {}) {
  detail::ModelFiles model = detail::read_model(path, options.variant);
  detail::refuse_boxes(model);
  std::vector<detail::FileFacts> facts;
  for (const auto& seen : model.headers.seen) facts.push_back({seen.version});
  if (model.manifest) detail::SavedTensors(detail::ModelFiles(model)).add_checksums(facts);
  SafetensorsListing listing{std::move(model.headers.tensors), std::move(model.headers.files)};
  detail::attach_all(store, listing, std::move(facts), options, "safetensors");
  return listing;
}

}  // namespace spillway
