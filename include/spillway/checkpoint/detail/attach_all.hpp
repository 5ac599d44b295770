// Attaches the tensors of a model's files, all or none.
#pragma once

#include <concepts>
#include <vector>

#include <spillway/store/detail/host/file_facts.hpp>
#include <spillway/store/types.hpp>

namespace spillway::detail {

template <class Store>
concept AttachesFiles = requires(Store& store, DType dtype, Shape shape,
                                 const std::filesystem::path& file, std::string_view name) {
  { store.contains(name) } -> std::convertible_to<bool>;
  store.erase(store.attach(name, dtype, shape, file, std::uint64_t{0}));
};

/// Each of `listing.tensors` has a name, dtype, shape, file and offset, and each of `listing.files`
/// a path and an entry in `facts`. `options` has a prefix and an alignment.
template <AttachesFiles Store, class Listing, class Options>
void attach_all(Store& store, const Listing& listing, std::vector<FileFacts> facts,
                const Options& options, const char* format) {
  for (const auto& tensor : listing.tensors) {
    if (!store.contains(options.prefix + tensor.name)) continue;
    fail(Errc::invalid_argument, "attaching ", format, " '", listing.files[tensor.file].path,
         "': the store already has a tensor ", shown(options.prefix + tensor.name),
         "; erase it first, or give a prefix");
  }
  std::vector<AttachOptions> how;
  how.reserve(facts.size());
  for (FileFacts& file : facts) {
    how.push_back({options.alignment, std::make_shared<const FileFacts>(std::move(file))});
  }
  const auto attach = [&](const auto& tensor) {
    const std::string name = options.prefix + tensor.name;
    const std::filesystem::path& path = listing.files[tensor.file].path;
    if constexpr (requires {
                    store.attach(name, tensor.dtype, tensor.shape, path, tensor.offset, how[0]);
                  }) {
      return store.attach(name, tensor.dtype, tensor.shape, path, tensor.offset, how[tensor.file]);
    } else {  // A store of the user's own.
      return store.attach(name, tensor.dtype, tensor.shape, path, tensor.offset);
    }
  };
  std::vector<decltype(attach(listing.tensors.front()))> attached;
  attached.reserve(listing.tensors.size());
  try {
    for (const auto& tensor : listing.tensors) attached.push_back(attach(tensor));
  } catch (...) {
    for (const auto& id : attached) store.erase(id);
    throw;
  }
}

}  // namespace spillway::detail
