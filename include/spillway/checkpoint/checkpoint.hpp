// Saves and resumes training. docs/checkpoints.md has the promises and the format.
#pragma once

#include <filesystem>
#include <vector>

#include <spillway/checkpoint/detail/load.hpp>
#include <spillway/checkpoint/run_lock.hpp>
#include <spillway/checkpoint/safetensors_writer.hpp>
#include <spillway/comm/single_process.hpp>
#include <spillway/optim/optimizer.hpp>

namespace spillway {

/// The checkpoints in a folder, oldest first.
struct CheckpointListing {
  /// It is empty only where there is nothing to resume: if all are damaged, it has the newest of
  /// them, whose load says what is wrong.
  std::vector<std::filesystem::path> complete{};
  /// Those that lack a file or a part of one, or whose manifest cannot be read.
  std::vector<std::filesystem::path> incomplete{};
};

/// A folder that does not exist has none, and a checkpoint has itself. Tensor data is not read.
inline CheckpointListing list_checkpoints(const std::filesystem::path& dir) {
  for (std::vector<std::string> names = detail::checkpoints_in(dir);;) {
    CheckpointListing listing;
    for (auto name = names.rbegin(); name != names.rend(); ++name) {
      const std::filesystem::path path = dir / *name;
      (detail::is_whole(path) ? listing.complete : listing.incomplete).push_back(path);
    }
    if (names.empty() && detail::is_checkpoint(dir)) {
      (detail::is_whole(dir) ? listing.complete : listing.incomplete).push_back(dir);
    }
    if (listing.incomplete.empty()) return listing;
    // A save may just have pruned them.
    if (const auto before = std::exchange(names, detail::checkpoints_in(dir)); before != names)
      continue;
    if (listing.complete.empty()) listing.complete.push_back(listing.incomplete.back());
    return listing;
  }
}

/// Rank 0's state in a checkpoint, or in the newest of a folder, without loading any tensor.
inline TrainingState read_training_state(const std::filesystem::path& path) {
  return detail::with_newest(SingleProcess(), path, "reading", [&](const std::string& name) {
    return detail::open_checkpoint(path, name, true).manifest.value_or(detail::Manifest{}).state;
  });
}

namespace detail {

template <class Optimizer>
TrainingState with_steps_of(const Optimizer& optimizer, TrainingState state) {
  if (optimizer.in_step()) {
    fail(Errc::invalid_argument,
         "the optimizer is in the middle of a step; call finish_step first");
  }
  state.optimizer_steps = optimizer.steps();
  return state;
}

template <class Store>
PartList<Store> unsharded(Store& store, std::vector<TiledTensor> tensors,
                          const std::vector<TiledTensor>& more, const char* cure) {
  PartList<Store> parts(store, {}, std::move(tensors), more);
  parts.refuse_sharded(cure);
  return parts;
}

}  // namespace detail

/// Adds a checkpoint to `dir`, which is created if need be, and returns its path once it is
/// durable. A failure or a crash at any point leaves the older ones whole.
template <class Store>
std::filesystem::path save_checkpoint(Store& store, const std::filesystem::path& dir,
                                      const std::vector<TiledTensor>& tensors,
                                      const TrainingState& state = {},
                                      const SaveOptions& options = {}) {
  return detail::save(
      SingleProcess(), detail::unsharded(store, tensors, options.extra_tensors, "save_sharded"),
      dir, [&] { return state; }, options.keep);
}

/// The same, of an optimizer's parameters, state, gradients and step counts.
template <class Store, class Rule, class Sum>
std::filesystem::path save_checkpoint(Store& store, const std::filesystem::path& dir,
                                      const Optimizer<Store, Rule, Sum>& optimizer,
                                      const TrainingState& state = {},
                                      const SaveOptions& options = {}) {
  return detail::save(
      SingleProcess(),
      detail::unsharded(store, optimizer.tensors(), options.extra_tensors, "save_sharded"), dir,
      [&] { return detail::with_steps_of(optimizer, state); }, options.keep);
}

/// Copies a checkpoint, or the newest in a folder, into tensors of the same names. Before anything
/// changes, it throws `mismatch` for tensors that are missing, unexpected or of another type or
/// shape, and `corrupt` for a wrong checksum.
template <class Store>
TrainingState load_checkpoint(Store& store, const std::filesystem::path& path,
                              const std::vector<TiledTensor>& tensors,
                              const LoadOptions& options = {}) {
  return detail::load(SingleProcess(),
                      detail::unsharded(store, tensors, options.extra_tensors, "load_sharded"),
                      path, options, {.manifest = true});
}

/// The same, into an optimizer to which every parameter has been added. Its settings stay.
template <class Store, class Rule, class Sum>
TrainingState load_checkpoint(Store& store, const std::filesystem::path& path,
                              Optimizer<Store, Rule, Sum>& optimizer,
                              const LoadOptions& options = {}) {
  TrainingState state = detail::load(
      SingleProcess(),
      detail::unsharded(store, optimizer.tensors(), options.extra_tensors, "load_sharded"), path,
      options, {.manifest = true, .optimizer_steps = true});
  optimizer.restore(state.optimizer_steps.value_or(0));
  return state;
}

}  // namespace spillway
