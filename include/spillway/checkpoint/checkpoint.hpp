// Saves and resumes training. docs/checkpoints.md has the promises and the format.
#pragma once

#include <filesystem>
#include <vector>

#include <spillway/checkpoint/detail/restore.hpp>
#include <spillway/checkpoint/detail/series.hpp>
#include <spillway/optim/optimizer.hpp>

namespace spillway {

struct SaveOptions {
  /// How many checkpoints to leave, this one among them. Older ones go once it is durable.
  std::size_t keep = unlimited;
  /// Saved too: buffers and frozen weights, say.
  std::vector<TiledTensor> extra_tensors{};
};

struct LoadOptions {
  std::vector<TiledTensor> extra_tensors{};
  /// Lets the checkpoint hold more than is loaded, as to take only the weights of a training run.
  bool subset = false;
};

/// The checkpoints in a folder, oldest first.
struct CheckpointListing {
  std::vector<std::filesystem::path> complete{};
  /// Those that lack a file or a part of one, as after a copy that was cut off.
  std::vector<std::filesystem::path> incomplete{};
};

/// A folder that does not exist has none. Tensor data is not read.
inline CheckpointListing list_checkpoints(const std::filesystem::path& dir) {
  CheckpointListing listing;
  std::vector<std::uint64_t> numbers = detail::checkpoint_numbers(dir);
  std::reverse(numbers.begin(), numbers.end());
  for (const std::uint64_t number : numbers) {
    const std::filesystem::path path = dir / detail::checkpoint_name(number);
    (detail::is_incomplete(path) ? listing.incomplete : listing.complete).push_back(path);
  }
  return listing;
}

namespace detail {

inline std::vector<TiledTensor> joined(std::vector<TiledTensor> tensors,
                                       const std::vector<TiledTensor>& more) {
  tensors.insert(tensors.end(), more.begin(), more.end());
  return tensors;
}

template <class Optimizer>
TrainingState with_steps_of(const Optimizer& optimizer, TrainingState state,
                            const std::filesystem::path& dir) {
  if (optimizer.in_step()) {
    fail(Errc::invalid_argument, "saving a checkpoint in '", dir,
         "': the optimizer is in the middle of a step; call finish_step first");
  }
  state.optimizer_steps = optimizer.steps();
  return state;
}

/// `manifest` comes with all but its tensors and files.
template <class Disk, class Store>
std::filesystem::path save(Disk& disk, Store& store, const std::filesystem::path& dir,
                           const std::vector<TiledTensor>& tensors, Manifest manifest,
                           const SaveOptions& options) {
  try {
    if (options.keep == 0) fail(Errc::invalid_argument, "keep is 0, but must be at least 1");
    refuse_sharded(store, joined(tensors, options.extra_tensors), "save_sharded");
    const std::vector<NamedBox> boxes = boxes_of(store, joined(tensors, options.extra_tensors));
    for (const NamedBox& box : boxes) manifest.tensors[box.name] = Manifest::describe(box);

    PendingCheckpoint pending(disk, dir);
    // As PyTorch's distributed checkpoint names the file of rank 0.
    constexpr const char* name = "shard-00001-model-00001-of-00001.safetensors";
    OutputFile file(disk, pending.folder() / name);
    manifest.files.push_back(safetensors::write(store, file, boxes, {{"format", "pt"}}));
    manifest.files.back().name = name;
    file.sync();
    file.keep();
    std::filesystem::path path = pending.commit(manifest);
    pending.prune(options.keep);
    return path;
  } catch (const Error& error) {
    throw with_context(error, concat("saving a checkpoint in '", dir, '\''));
  }
}

template <class Store>
Manifest load(Store& store, std::filesystem::path path, const std::vector<TiledTensor>& tensors,
              const LoadOptions& options, bool into_optimizer = false) {
  try {
    if (const CheckpointListing listing = list_checkpoints(path); !listing.complete.empty()) {
      path = listing.complete.back();
    } else if (!listing.incomplete.empty()) {
      path = listing.incomplete.back();  // To say what it lacks.
    } else if (std::error_code ignored;
               !std::filesystem::exists(path / Manifest::file_name, ignored)) {
      throw Error(Errc::io, "there is none; give a folder that a save has finished in", ENOENT);
    }
    refuse_sharded(store, joined(tensors, options.extra_tensors), "load_sharded");
    return restore(store, path, boxes_of(store, joined(tensors, options.extra_tensors)),
                   {options.subset, into_optimizer});
  } catch (const Error& error) {
    throw with_context(error, concat("loading the checkpoint in '", path, '\''));
  }
}

}  // namespace detail

/// Adds a checkpoint to `dir`, which is created if need be, and returns its path once it is
/// durable. A failure or a crash at any point leaves the older ones whole. The tensors must not
/// change until it returns.
template <class Store>
std::filesystem::path save_checkpoint(Store& store, const std::filesystem::path& dir,
                                      const std::vector<TiledTensor>& tensors,
                                      const TrainingState& state = {},
                                      const SaveOptions& options = {}) {
  detail::PosixDisk disk;
  return detail::save(disk, store, dir, tensors, {.state = state}, options);
}

/// The same, of an optimizer's parameters, state and step count.
template <class Store, class Rule, class Sum>
std::filesystem::path save_checkpoint(Store& store, const std::filesystem::path& dir,
                                      const Optimizer<Store, Rule, Sum>& optimizer,
                                      const TrainingState& state = {},
                                      const SaveOptions& options = {}) {
  return save_checkpoint(store, dir, optimizer.tensors(),
                         detail::with_steps_of(optimizer, state, dir), options);
}

/// Copies a checkpoint, or the newest complete one in a folder, into tensors of the same names.
/// Before anything changes, it throws `mismatch` for tensors that are missing, unexpected or of
/// another type or shape, and `corrupt` for a wrong checksum.
template <class Store>
TrainingState load_checkpoint(Store& store, const std::filesystem::path& path,
                              const std::vector<TiledTensor>& tensors,
                              const LoadOptions& options = {}) {
  return detail::load(store, path, tensors, options).state;
}

/// The same, into an optimizer to which every parameter has been added. Its settings stay.
template <class Store, class Rule, class Sum>
TrainingState load_checkpoint(Store& store, const std::filesystem::path& path,
                              Optimizer<Store, Rule, Sum>& optimizer,
                              const LoadOptions& options = {}) {
  TrainingState state = detail::load(store, path, optimizer.tensors(), options, true).state;
  optimizer.restore(state.optimizer_steps.value_or(0));
  return state;
}

}  // namespace spillway
