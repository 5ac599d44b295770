// Reads safetensors checkpoints in place. docs/checkpoints.md has the rules and the limits.
#pragma once

#include <concepts>
#include <filesystem>
#include <string_view>
#include <vector>

#include <spillway/checkpoint/detail/safetensors_folder.hpp>

namespace spillway {

/// Lists and validates a safetensors file, a Hugging Face folder, or an index (a path that ends in
/// ".json"). Only headers are read. Throws `io` for what is missing or unreadable, and `bad_format`
/// for the rest.
inline SafetensorsListing list_safetensors(const std::filesystem::path& path) {
  std::error_code reported_on_opening;
  if (std::filesystem::is_directory(path, reported_on_opening)) {
    return detail::safetensors::read_folder(path);
  }
  if (path.extension() == ".json") return detail::safetensors::read_indexed(path);
  return detail::safetensors::read_headers({&path, 1});
}

namespace detail {
template <class Store>
concept AttachesFiles = requires(Store& store, const SafetensorsEntry& tensor,
                                 const std::filesystem::path& file, std::string_view name) {
  { store.contains(name) } -> std::convertible_to<bool>;
  store.erase(store.attach(name, tensor.dtype, tensor.shape, file, tensor.offset));
};
}  // namespace detail

/// Attaches every tensor that `list_safetensors(path)` lists under its own name, and returns the
/// listing. A name that the store already has is `invalid_argument`. After any failure the store
/// holds what it held before.
template <detail::AttachesFiles Store>
SafetensorsListing attach_safetensors(Store& store, const std::filesystem::path& path) {
  SafetensorsListing listing = list_safetensors(path);
  for (const SafetensorsEntry& tensor : listing.tensors) {
    if (!store.contains(tensor.name)) continue;
    detail::fail(Errc::invalid_argument, "attaching safetensors '", listing.files[tensor.file].path,
                 "': the store already has a tensor ", detail::shown(tensor.name),
                 "; erase it first, or use another store");
  }

  const auto attach = [&](const SafetensorsEntry& tensor) {
    return store.attach(tensor.name, tensor.dtype, tensor.shape, listing.files[tensor.file].path,
                        tensor.offset);
  };
  std::vector<decltype(attach(listing.tensors.front()))> attached;
  attached.reserve(listing.tensors.size());
  try {
    for (const SafetensorsEntry& tensor : listing.tensors) attached.push_back(attach(tensor));
  } catch (...) {
    for (const auto& id : attached) store.erase(id);
    throw;
  }
  return listing;
}

}  // namespace spillway
