// Checkpoints that many ranks write together, and any other mesh loads. docs/checkpoints.md has the
// promises and the format.
//
// Calls that take a communicator are collective over it, and a failure on one rank throws on all.
// Every rank lists the same tensors in the same order, and sees the same folder.
#pragma once

#include <cstring>
#include <functional>
#include <optional>
#include <vector>

#include <spillway/checkpoint/checkpoint.hpp>
#include <spillway/checkpoint/detail/shard_io.hpp>
#include <spillway/comm/detail/together.hpp>
#include <spillway/tree/detail/agree.hpp>

namespace spillway {
namespace detail {

template <class Store>
concept AnyStore = requires(Store& store) { store.budget_bytes(); };

inline std::vector<NamedBox> wholes_of(const std::vector<TensorPart>& parts) {
  std::vector<NamedBox> wholes;
  wholes.reserve(parts.size());
  for (const TensorPart& part : parts) {
    wholes.push_back({part.name, part.layout.dtype(), part.layout.shape(), {}});
  }
  return wholes;
}

/// `parts`, and after them the store's `tensors`, once every rank is known to have the same.
template <Communicator Comm, class Store>
std::vector<TensorPart> agreed_parts(const Comm& comm, Store& store, std::vector<TensorPart> parts,
                                     const std::vector<TiledTensor>& tensors) {
  together(comm, "listing a checkpoint's tensors", [&] {
    if constexpr (!std::is_same_v<Store, NoStore>) {
      for (TensorPart& part : parts_of(comm, store, tensors)) parts.push_back(std::move(part));
    } else if (!tensors.empty()) {
      fail(Errc::invalid_argument, "extra_tensors are in a store; pass the store too");
    }
    check_parts(store, parts);
  });
  std::vector<Described> items;
  items.reserve(parts.size());
  for (const TensorPart& part : parts) {
    items.push_back({part.name, concat(shown(part.name), ' ', to_string(part.layout))});
  }
  require_agreement(comm, "the ranks' tensors differ", items);
  return parts;
}

/// Rank 0's `manifest` counts. It comes with all but its tensors and files.
template <class Disk, Communicator Comm, class Store>
std::filesystem::path save_parts(Disk& disk, const Comm& comm, Store& store,
                                 const std::filesystem::path& dir, std::vector<TensorPart> parts,
                                 const std::vector<TiledTensor>& tensors, Manifest manifest,
                                 const SaveOptions& options) {
  try {
    parts = agreed_parts(comm, store, std::move(parts), joined(tensors, options.extra_tensors));
    std::optional<PendingCheckpoint<Disk>> pending;
    const std::filesystem::path folder = together(comm, "starting a checkpoint", [&] {
      if (options.keep == 0) fail(Errc::invalid_argument, "keep is 0, but must be at least 1");
      return comm.rank() == 0 ? pending.emplace(disk, dir).folder().filename().native() : "";
    })[0];
    const std::vector<std::string> written = together(comm, "writing a checkpoint", [&] {
      return to_text({.files = write_parts(disk, store, dir / folder, comm.rank(), parts)});
    });
    return dir / together(comm, "committing a checkpoint", [&]() -> std::string {
             if (!pending) return {};
             for (const NamedBox& whole : wholes_of(parts)) {
               manifest.tensors[whole.name] = Manifest::describe(whole);
             }
             for (const std::string& text : written) {
               for (FileRecord& file : parse_manifest(text).files)
                 manifest.files.push_back(std::move(file));
             }
             const ShardFolder is_whole(pending->folder(), manifest);
             const std::filesystem::path path = pending->commit(manifest);
             pending->prune(options.keep);
             return path.filename();
           })[0];
  } catch (const Error& error) {
    throw with_context(error, concat("saving a checkpoint in '", dir, '\''));
  }
}

/// The name of the checkpoint to load from a series, or nothing if `path` is not one.
inline std::string newest_checkpoint(const std::filesystem::path& path) {
  const CheckpointListing listing = list_checkpoints(path);
  const auto& best = listing.complete.empty() ? listing.incomplete : listing.complete;
  return best.empty() ? "" : best.back().filename().native();
}

/// Of `name` in `path`. Only a folder that is not part of a series can do without one.
inline std::optional<Manifest> manifest_in(const std::filesystem::path& path,
                                           const std::string& name) {
  if (!name.empty() || safetensors::is_present(path / Manifest::file_name)) {
    return read_manifest(path / name);
  }
  if (std::error_code ignored;
      safetensors::is_present(path) && !std::filesystem::is_empty(path, ignored)) {
    return std::nullopt;
  }
  throw Error(Errc::io, "there is none; give a folder that a save has finished in", ENOENT);
}

/// For each part, whether the ranks that load it leave out some place of its mesh.
template <Communicator Comm>
std::vector<bool> loaded_in_part(const Comm& comm, const std::vector<TensorPart>& parts) {
  std::vector<int> places;
  places.reserve(parts.size());
  for (const TensorPart& part : parts) places.push_back(part.rank);
  const std::vector<std::string> all = together(comm, "placing a checkpoint's parts", [&] {
    return std::string(reinterpret_cast<const char*>(places.data()), places.size() * sizeof(int));
  });
  std::vector<bool> in_part;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    std::vector<bool> taken(static_cast<std::size_t>(parts[i].layout.ranks()));
    for (const std::string& theirs : all) {
      int place = 0;
      std::memcpy(&place, theirs.data() + i * sizeof(int), sizeof(int));
      taken.at(static_cast<std::size_t>(place)) = true;
    }
    in_part.push_back(std::find(taken.begin(), taken.end(), false) != taken.end());
  }
  return in_part;
}

template <Communicator Comm, class Store>
Manifest load_parts(const Comm& comm, Store& store, const std::filesystem::path& path,
                    std::vector<TensorPart> parts, const std::vector<TiledTensor>& tensors,
                    const LoadOptions& options, bool into_optimizer = false) {
  std::string name;
  try {
    parts = agreed_parts(comm, store, std::move(parts), joined(tensors, options.extra_tensors));
    name = together(comm, "finding a checkpoint",
                    [&] { return comm.rank() == 0 ? newest_checkpoint(path) : ""; })[0];
    const std::vector<bool> in_part = loaded_in_part(comm, parts);
    std::optional<ShardFolder> folder;
    together(comm, "checking a checkpoint", [&] {
      folder.emplace(path / name, manifest_in(path, name));
      check_loadable(folder->manifest(), wholes_of(parts), {options.subset, into_optimizer});
      verify_parts(store, *folder, parts, in_part);
    });
    together(comm, "reading a checkpoint", [&] { read_parts(store, *folder, parts); });
    return folder->manifest();
  } catch (const Error& error) {
    throw with_context(
        error, concat("loading the checkpoint in '", name.empty() ? path : path / name, '\''));
  }
}

}  // namespace detail

/// The whole tensors of a sharded checkpoint, or of the newest in a folder, by name. Not
/// collective, and reads only headers.
inline std::vector<TensorInfo> list_sharded(const std::filesystem::path& path) {
  try {
    const std::string name = detail::newest_checkpoint(path);
    const detail::ShardFolder folder(path / name, detail::manifest_in(path, name));
    std::vector<TensorInfo> tensors;
    for (const auto& [key, tensor] : folder.tensors()) {
      tensors.push_back({key, tensor.dtype, tensor.shape});
    }
    return tensors;
  } catch (const Error& error) {
    throw detail::with_context(error, detail::concat("listing the checkpoint in '", path, '\''));
  }
}

/// As `save_checkpoint`, with each rank writing its own parts. The checkpoint appears only when all
/// of them are durable. `state` is taken from rank 0.
template <Communicator Comm, detail::AnyStore Store>
std::filesystem::path save_sharded(const Comm& comm, Store& store, const std::filesystem::path& dir,
                                   const std::vector<TensorPart>& parts,
                                   const TrainingState& state = {},
                                   const SaveOptions& options = {}) {
  detail::PosixDisk disk;
  return detail::save_parts(disk, comm, store, dir, parts, {}, {.state = state}, options);
}

/// The same, of parts that are all in memory.
template <Communicator Comm>
std::filesystem::path save_sharded(const Comm& comm, const std::filesystem::path& dir,
                                   const std::vector<TensorPart>& parts,
                                   const TrainingState& state = {},
                                   const SaveOptions& options = {}) {
  detail::NoStore store;
  detail::PosixDisk disk;
  return detail::save_parts(disk, comm, store, dir, parts, {}, {.state = state}, options);
}

/// The same, of an optimizer whose store is sharded over `comm`.
template <Communicator Comm, class Store, class Rule, class Sum>
std::filesystem::path save_sharded(const Comm& comm, Store& store, const std::filesystem::path& dir,
                                   const Optimizer<Store, Rule, Sum>& optimizer,
                                   const TrainingState& state = {},
                                   const SaveOptions& options = {}) {
  detail::Manifest manifest;
  detail::together(comm, "saving an optimizer",
                   [&] { manifest.state = detail::with_steps_of(optimizer, state, dir); });
  detail::PosixDisk disk;
  return detail::save_parts(disk, comm, store, dir, {}, optimizer.tensors(), manifest, options);
}

/// As `load_checkpoint`, whatever mesh saved it, and also from a folder that PyTorch's distributed
/// checkpoint wrote. A missing shard is an error, and nothing changes until all checks have passed.
template <Communicator Comm, detail::AnyStore Store>
TrainingState load_sharded(const Comm& comm, Store& store, const std::filesystem::path& path,
                           const std::vector<TensorPart>& parts, const LoadOptions& options = {}) {
  return detail::load_parts(comm, store, path, parts, {}, options).state;
}

template <Communicator Comm>
TrainingState load_sharded(const Comm& comm, const std::filesystem::path& path,
                           const std::vector<TensorPart>& parts, const LoadOptions& options = {}) {
  detail::NoStore store;
  return detail::load_parts(comm, store, path, parts, {}, options).state;
}

template <Communicator Comm, class Store, class Rule, class Sum>
TrainingState load_sharded(const Comm& comm, Store& store, const std::filesystem::path& path,
                           Optimizer<Store, Rule, Sum>& optimizer,
                           const LoadOptions& options = {}) {
  TrainingState state =
      detail::load_parts(comm, store, path, {}, optimizer.tensors(), options, true).state;
  optimizer.restore(state.optimizer_steps.value_or(0));
  return state;
}

/// As `write_safetensors`, of tensors that are sharded over `comm`. They are gathered a tile at a
/// time, and rank 0 writes the file.
template <Communicator Comm, class Store>
void write_gathered_safetensors(const Comm& comm, Store& store, const std::filesystem::path& path,
                                std::vector<TiledTensor> tensors,
                                const std::map<std::string, std::string>& metadata = {
                                    {"format", "pt"}}) {
  /// Every rank must make every read, so a failed write waits for the end.
  struct PatientFile {
    detail::OutputFile<detail::PosixDisk>* file = nullptr;
    std::optional<Error> failure{};

    void claim(std::uint64_t bytes) {
      attempt([&] { file->claim(bytes); });
    }
    void append(std::span<const std::byte> bytes) {
      attempt([&] { file->append(bytes); });
    }
    void attempt(const std::function<void()>& call) {
      try {
        if (file != nullptr && !failure) call();
      } catch (const Error& error) {
        failure = error;
      }
    }
  };
  try {
    const std::vector<std::size_t> budgets = gather_values(comm, store.budget_bytes(), "budgets");
    const std::size_t tile_bytes =
        detail::default_tile_bytes(*std::min_element(budgets.begin(), budgets.end()));
    for (TiledTensor& tensor : tensors) {
      const TensorInfo info = store.info(tensor.id);
      if (tensor.tile_rows == 0)
        tensor.tile_rows = detail::rows_in(tile_bytes, info.dtype, info.shape);
    }
    detail::together(comm, "writing safetensors", [&] {
      bool gathered = false;
      const auto gather_into = [&](PatientFile file) {
        gathered = true;
        detail::safetensors::write(store, file, detail::boxes_of(store, tensors), metadata);
        if (file.failure) throw Error(*file.failure);
      };
      if (comm.rank() != 0) return gather_into({});
      try {
        detail::PosixDisk disk;
        detail::replace_file(disk, path, [&](auto& file) { gather_into({&file}); });
      } catch (const Error&) {
        if (!gathered) gather_into({});
        throw;
      }
    });
  } catch (const Error& error) {
    throw detail::with_context(error, detail::concat("writing safetensors '", path, '\''));
  }
}

}  // namespace spillway
