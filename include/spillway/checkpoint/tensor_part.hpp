// What one rank brings to a sharded checkpoint.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include <spillway/comm/communicator.hpp>
#include <spillway/optim/detail/roles.hpp>
#include <spillway/optim/tiling.hpp>
#include <spillway/shard/layout.hpp>

namespace spillway {

/// This rank's part of a tensor: what `layout` gives mesh rank `rank`.
struct TensorPart {
  std::string name;
  Layout layout;
  int rank = 0;
  /// Host memory, or a tensor of a store. Of a sharded one, it means this rank's rows.
  std::variant<TiledTensor, TensorView> data;
};

namespace detail {

template <class Store>
TensorPart part_in_store(Store& store, const TiledTensor& tensor, int rank, int ranks) {
  TensorInfo info = store.info(tensor.id);
  const bool is_count = role_of(store, tensor.id) == Role::count;
  if (ranks > 1 && !is_count && !store.local_part(tensor.id).sharded) {
    fail(Errc::invalid_argument, "tensor '", info.name,
         "' is each rank's own; say how the ranks' tensors relate in a TensorPart");
  }
  const Placement placement =
      is_count || info.shape.rank() == 0 ? Placement(Replicate{}) : Shard{0};
  return {std::move(info.name), Layout(info.dtype, info.shape, {ranks}, {placement}), rank, tensor};
}

}  // namespace detail

/// For whole tensors of a store that is sharded over `comm`, under their names there.
template <Communicator Comm, class Store>
std::vector<TensorPart> parts_of(const Comm& comm, Store& store,
                                 const std::vector<TiledTensor>& tensors) {
  std::vector<TensorPart> parts;
  parts.reserve(tensors.size());
  for (const TiledTensor& tensor : tensors) {
    parts.push_back(detail::part_in_store(store, tensor, comm.rank(), comm.size()));
  }
  return parts;
}

}  // namespace spillway
