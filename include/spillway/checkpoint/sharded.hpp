// Checkpoints that many ranks write together, and any other mesh loads. docs/checkpoints.md has the
// promises and the format.
//
// Calls that take a communicator are collective over it, and a failure on one rank throws on all.
// Every rank lists the same tensors in the same order, and sees the same folder.
#pragma once

#include <vector>

#include <spillway/checkpoint/checkpoint.hpp>
#include <spillway/shard/dtensor.hpp>

namespace spillway {

namespace detail {
template <class Store>
concept AnyStore = std::same_as<Store, NoStore> || requires(Store& store) { store.budget_bytes(); };
}  // namespace detail

/// It shares the tensor's memory, so a load fills the tensor.
template <Communicator Comm>
TensorPart part_of(std::string name, const DTensor<Comm>& tensor) {
  return {std::move(name), tensor.layout(), tensor.mesh().rank(), tensor.local().view};
}

/// The whole tensors of a sharded checkpoint, or of the newest in a folder, by name. Not
/// collective, and reads only headers.
inline std::vector<TensorInfo> list_sharded(const std::filesystem::path& path) {
  return detail::with_newest(SingleProcess(), path, "listing", [&](const std::string& name) {
    const detail::SavedTensors saved(detail::open_checkpoint(path, name, false));
    std::vector<TensorInfo> tensors;
    tensors.reserve(saved.tensors().size());
    for (const detail::SavedTensor& tensor : saved.tensors()) {
      tensors.push_back({std::string(tensor.name()), tensor.dtype(), tensor.shape()});
    }
    return tensors;
  });
}

/// As `save_checkpoint`, with each rank writing its own parts and its own state. The checkpoint
/// appears only when all of them are durable.
template <Communicator Comm, detail::AnyStore Store>
std::filesystem::path save_sharded(const Comm& comm, Store& store, const std::filesystem::path& dir,
                                   const std::vector<TensorPart>& parts,
                                   const TrainingState& state = {},
                                   const SaveOptions& options = {}) {
  const detail::PartList<Store> all(store, parts, {}, options.extra_tensors, comm.rank(),
                                    comm.size());
  return detail::save(comm, all, dir, [&] { return state; }, options.keep);
}

/// The same, of parts that are all in memory.
template <Communicator Comm>
std::filesystem::path save_sharded(const Comm& comm, const std::filesystem::path& dir,
                                   const std::vector<TensorPart>& parts,
                                   const TrainingState& state = {},
                                   const SaveOptions& options = {}) {
  detail::NoStore store;
  return save_sharded(comm, store, dir, parts, state, options);
}

/// The same, of an optimizer whose store is sharded over `comm`.
template <Communicator Comm, class Store, class Rule, class Sum>
std::filesystem::path save_sharded(const Comm& comm, Store& store, const std::filesystem::path& dir,
                                   const Optimizer<Store, Rule, Sum>& optimizer,
                                   const TrainingState& state = {},
                                   const SaveOptions& options = {}) {
  const detail::PartList<Store> all(store, {}, optimizer.tensors(), options.extra_tensors,
                                    comm.rank(), comm.size());
  return detail::save(
      comm, all, dir, [&] { return detail::with_steps_of(optimizer, state); }, options.keep);
}

/// As `load_checkpoint`, whatever mesh saved it, and also from a model or a folder that PyTorch's
/// distributed checkpoint wrote. Nothing changes until all checks have passed on all ranks.
template <Communicator Comm, detail::AnyStore Store>
TrainingState load_sharded(const Comm& comm, Store& store, const std::filesystem::path& path,
                           const std::vector<TensorPart>& parts, const LoadOptions& options = {}) {
  const detail::PartList<Store> all(store, parts, {}, options.extra_tensors, comm.rank(),
                                    comm.size());
  return detail::load(comm, all, path, options, {});
}

template <Communicator Comm>
TrainingState load_sharded(const Comm& comm, const std::filesystem::path& path,
                           const std::vector<TensorPart>& parts, const LoadOptions& options = {}) {
  detail::NoStore store;
  return load_sharded(comm, store, path, parts, options);
}

template <Communicator Comm, class Store, class Rule, class Sum>
TrainingState load_sharded(const Comm& comm, Store& store, const std::filesystem::path& path,
                           Optimizer<Store, Rule, Sum>& optimizer,
                           const LoadOptions& options = {}) {
  const detail::PartList<Store> all(store, {}, optimizer.tensors(), options.extra_tensors,
                                    comm.rank(), comm.size());
  TrainingState state = detail::load(comm, all, path, options, {.optimizer_steps = true});
  optimizer.restore(state.optimizer_steps.value_or(0));
  return state;
}

/// As `write_safetensors`, of tensors that are sharded over `comm`. They are gathered a tile at a
/// time, and rank 0 writes the file.
template <Communicator Comm, class Store>
void write_gathered_safetensors(const Comm& comm, Store& store, const std::filesystem::path& path,
                                const std::vector<TiledTensor>& tensors,
                                const std::map<std::string, std::string>& metadata = {
                                    {"format", "pt"}}) {
  try {
    const std::vector<std::size_t> budgets = gather_values(comm, store.budget_bytes(), "budgets");
    detail::PartList<Store> parts(store, {}, tensors, {});
    parts.gather(*std::min_element(budgets.begin(), budgets.end()));
    detail::together(comm, "writing safetensors", [&] {
      detail::write_model(parts, comm.rank() == 0 ? &path : nullptr, metadata, true);
    });
  } catch (const Error& error) {
    throw detail::with_context(error, detail::concat("writing safetensors '", path, '\''));
  }
}

}  // namespace spillway
