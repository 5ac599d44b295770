// What one rank brings to a sharded checkpoint.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include <spillway/optim/tiling.hpp>
#include <spillway/shard/dtensor.hpp>

namespace spillway {

/// This rank's part of a tensor: what `layout` gives mesh rank `rank`.
struct TensorPart {
  std::string name;
  Layout layout;
  int rank = 0;
  /// Host memory, or a tensor of a store. Of a sharded one, it means this rank's rows.
  std::variant<TiledTensor, TensorView> data;
};

/// It shares the tensor's memory, so a load fills the tensor.
template <Communicator Comm>
TensorPart part_of(std::string name, const DTensor<Comm>& tensor) {
  return {std::move(name), tensor.layout(), tensor.mesh().rank(), tensor.local().view};
}

/// For whole tensors of a store that is sharded over `comm`, under their names there.
template <Communicator Comm, class Store>
std::vector<TensorPart> parts_of(const Comm& comm, Store& store,
                                 const std::vector<TiledTensor>& tensors) {
  std::vector<TensorPart> parts;
  for (const TiledTensor& tensor : tensors) {
    const TensorInfo info = store.info(tensor.id);
    if (comm.size() > 1 && !store.local_part(tensor.id).sharded) {
      detail::fail(Errc::invalid_argument, "tensor '", info.name,
                   "' is each rank's own; say how the ranks' tensors relate in a TensorPart");
    }
    const Placement placement = info.shape.rank() == 0 ? Placement(Replicate{}) : Shard{0};
    parts.push_back({info.name, Layout(info.dtype, info.shape, {comm.size()}, {placement}),
                     comm.rank(), tensor});
  }
  return parts;
}

}  // namespace spillway
