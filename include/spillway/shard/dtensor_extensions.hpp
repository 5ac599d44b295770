// What FSDP needs in order to hold tensor-parallel parameters.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <variant>

#include <spillway/accel/accelerator.hpp>
#include <spillway/accel/cpu_accelerator.hpp>
#include <spillway/shard/dtensor.hpp>
#include <spillway/shard/sharded_tensor.hpp>

namespace spillway {

/// All of a DTensor but its data.
template <Communicator Comm>
struct DTensorSpec {
  DeviceMesh<Comm> mesh;
  Layout layout;
};

template <Accelerator Acc>
struct DTensorExtensionsOptions {
  typename Acc::Stream compute_stream{};
  int devices_per_node = 0;  ///< World rank r has device r modulo this. 0 asks the accelerator.
};

/// PyTorch's class of this name. Only `chunk_dtensor` and `all_gather_dtensor` communicate. The
/// calls that describe a DTensor take one on a 1-D mesh, and owners are world ranks. A term
/// of a Partial is not a shard, so those that give shards refuse one.
template <Accelerator Acc = CpuAccelerator>
class DTensorExtensions {
 public:
  explicit DTensorExtensions(const Acc& accelerator = {},
                             DTensorExtensionsOptions<Acc> options = {})
      : accelerator_(accelerator), options_(std::move(options)) {
    if (options_.devices_per_node == 0) options_.devices_per_node = accelerator_.device_count();
    if (options_.devices_per_node < 1) {
      detail::fail(Errc::invalid_argument, "DTensorExtensions: devices_per_node is ",
                   options_.devices_per_node, ", but must be positive");
    }
  }

  template <class Comm>
  static Comm communicator(const DTensor<Comm>& tensor) {
    if (tensor.mesh().shape().rank() != 1) {
      detail::fail(Errc::invalid_argument, "DTensorExtensions: ", to_string(tensor.layout()),
                   " is not on a 1-D mesh; use a sub-mesh, or ask its layout");
    }
    return tensor.mesh().comm();
  }

  template <class Comm>
  static Box box_for(const DTensor<Comm>& tensor, int mesh_rank) {
    static_cast<void>(communicator(tensor));
    return tensor.layout().box(mesh_rank);
  }
  template <class Comm>
  static Box local_box(const DTensor<Comm>& tensor) {
    return box_for(tensor, tensor.mesh().rank());
  }

  template <class Comm>
  static ShardMetadata shard_metadata(const DTensor<Comm>& tensor) {
    const Comm comm = communicator_of_shards(tensor);
    return {local_box(tensor), {comm.world_rank(comm.rank()), tensor.local().view.device()}};
  }

  /// A tensor that is not cut has one shard, which each rank calls its own.
  template <class Comm>
  ShardedTensorMetadata sharded_tensor_metadata(const DTensor<Comm>& tensor) const {
    const Comm comm = communicator_of_shards(tensor);
    const DenseTensor& local = tensor.local();
    ShardedTensorMetadata metadata{
        tensor.shape(), {.dtype = local.view.dtype(), .requires_grad = local.requires_grad}};
    const bool is_cut = detail::cut_dim(tensor.placements()[0]).has_value();
    for (int rank = 0; rank < comm.size(); ++rank) {
      if (!is_cut && rank != comm.rank()) continue;
      metadata.shards.push_back({box_for(tensor, rank), owner(comm, rank, local.view.device())});
    }
    return metadata;
  }

  /// Copies out this rank's rows among the ranks of `fsdp`, in order on the compute stream. As in
  /// `torch.chunk`, a rank past the last row has no shard, unless there are no rows at all.
  template <Communicator Comm>
  ShardedTensor chunk_tensor(const ConstTensorView& tensor, const Comm& fsdp) const {
    const Layout layout = fully_shard_layout(tensor.dtype(), tensor.shape(), {fsdp.size()});
    const bool pinned = accelerator_.is_pinned(tensor.data());
    ShardedTensor result{{tensor.shape(), {.dtype = tensor.dtype(), .pinned = pinned}}};
    for (int rank = 0; rank < fsdp.size(); ++rank) {
      const Box box = layout.box(rank);
      if (box.sizes[0] == 0 && tensor.shape()[0] != 0) break;
      result.metadata.shards.push_back({box, owner(fsdp, rank, tensor.device())});
      if (rank == fsdp.rank()) {
        result.local_shards.push_back(
            {result.metadata.shards.back(), copy_rows(tensor, box, pinned)});
      }
    }
    return result;
  }

  /// Nests a chunking by `fsdp` inside the tensor's one local shard.
  template <Communicator Comm>
  ShardedTensor chunk_tensor(const ShardedTensor& tensor, const Comm& fsdp) const {
    if (tensor.local_shards.size() != 1 ||
        !std::holds_alternative<DenseTensor>(tensor.local_shards[0].tensor)) {
      detail::fail(Errc::invalid_argument,
                   "chunk_tensor: a sharded tensor needs exactly one local shard, not yet nested, "
                   "but this one has ",
                   tensor.local_shards.size());
    }
    ShardedTensor result = tensor;
    auto& local = result.local_shards[0].tensor;
    local = std::make_shared<const ShardedTensor>(
        chunk_tensor(std::get<DenseTensor>(local).view, fsdp));
    result.metadata.properties.requires_grad = false;
    return result;
  }

  template <class Comm>
  ShardedTensor chunk_tensor(const DTensor<Comm>& tensor, const Comm& fsdp) const {
    return chunk_tensor(
        ShardedTensor{sharded_tensor_metadata(tensor), {{shard_metadata(tensor), tensor.local()}}},
        fsdp);
  }

  /// Cuts dim 0 of a tensor that every rank holds over dp. The root of `mesh` is (..., dp, tp).
  template <class Comm>
  static DTensor<Comm> chunk_dtensor(const ConstTensorView& tensor, const DeviceMesh<Comm>& mesh) {
    const DeviceMesh<Comm> root = root_of(mesh);
    return DTensor<Comm>::distribute(tensor, root, on_root(root, Shard{0}, Replicate{}),
                                     std::nullopt);
  }

  /// The same for a DTensor on tp. If tp cuts dim 0 too, the result is `[S(0), S(0)]`, so rows move
  /// between ranks and it is not the layout of `fully_shard_layout`. Fused sections stay in place.
  template <class Comm>
  static DTensor<Comm> chunk_dtensor(const DTensor<Comm>& tensor, const DeviceMesh<Comm>& mesh) {
    const DeviceMesh<Comm> root = root_of(mesh);
    if (tensor.mesh() != root[root.shape().rank() - 1]) {
      detail::fail(Errc::invalid_argument, "chunk_dtensor: ", to_string(tensor.layout()),
                   " is not on the last dim of the mesh ", to_string(root.shape()));
    }
    const Placement& tp = tensor.placements()[0];
    const Placements target =
        std::holds_alternative<FusedShard>(tp)
            ? fully_shard_layout(tensor.layout().dtype(), tensor.shape(), root.shape(), tp)
                  .placements()
            : on_root(root, Shard{0}, tp);
    return DTensor<Comm>::from_local({tensor.local().view}, root, on_root(root, Replicate{}, tp),
                                     tensor.shape())
        .redistribute(target);
  }

  /// Gathers over every mesh dim but the last, and returns this rank's tensor-parallel part.
  template <class Comm>
  static DenseTensor all_gather_dtensor(const DTensor<Comm>& tensor,
                                        const DeviceMesh<Comm>& parent_mesh) {
    if (parent_mesh != tensor.mesh()) {
      detail::fail(Errc::invalid_argument, "all_gather_dtensor: the parent mesh ",
                   to_string(parent_mesh.shape()), " is not that of ", to_string(tensor.layout()));
    }
    Placements target(tensor.placements().size() - 1, Replicate{});
    target.push_back(tensor.placements()[target.size()]);
    return tensor.redistribute(target).local();
  }

  /// The local tensor, now requiring a gradient, and what will make it a DTensor again.
  template <class Comm>
  static std::pair<DenseTensor, DTensorSpec<Comm>> pre_flatten_transform(
      const DTensor<Comm>& tensor) {
    DenseTensor local = tensor.local();
    local.requires_grad = true;
    return {std::move(local), {tensor.mesh(), tensor.layout()}};
  }
  /// A plain tensor needs nothing.
  static std::pair<DenseTensor, std::nullopt_t> pre_flatten_transform(DenseTensor tensor) {
    return {std::move(tensor), std::nullopt};
  }

  /// Wraps `tensor`, marked as flattened, without a copy. Later work on the compute stream runs
  /// after what is queued so far on the stream that fills the tensor.
  template <class Comm>
  DTensor<Comm> post_unflatten_transform(DenseTensor tensor, const DTensorSpec<Comm>& spec,
                                         const typename Acc::Stream& filled_on = {}) const {
    auto filled = accelerator_.create_event({});
    accelerator_.record(filled, filled_on);
    accelerator_.wait(filled, options_.compute_stream);
    tensor.flattened = true;
    return DTensor<Comm>::from_local(std::move(tensor), spec.mesh, spec.layout.placements(),
                                     spec.layout.shape());
  }

  /// The tensor whose local shards a checkpoint fills: the nested one if there is one, else this.
  static ShardedTensor pre_load_state_dict_transform(const ShardedTensor& tensor) {
    using Nested = std::shared_ptr<const ShardedTensor>;
    const Nested* const inner = tensor.local_shards.size() == 1
                                    ? std::get_if<Nested>(&tensor.local_shards[0].tensor)
                                    : nullptr;
    return inner != nullptr && *inner ? **inner : tensor;
  }

 private:
  template <class Comm>
  static Comm communicator_of_shards(const DTensor<Comm>& tensor) {
    const Comm comm = communicator(tensor);
    if (comm.size() > 1 && std::holds_alternative<Partial>(tensor.placements()[0])) {
      detail::fail(Errc::invalid_argument, "DTensorExtensions: ", to_string(tensor.layout()),
                   " is Partial, so a rank holds a term and not a shard; redistribute it first");
    }
    return comm;
  }

  template <class Comm>
  ShardOwner owner(const Comm& comm, int rank, Device like) const {
    const int world_rank = comm.world_rank(rank);
    const bool host = like.kind == DeviceKind::cpu;
    return {world_rank, {like.kind, host ? 0 : world_rank % options_.devices_per_node}};
  }

  DenseTensor copy_rows(const ConstTensorView& tensor, const Box& box, bool pinned) const {
    const DType& dtype = tensor.dtype();
    const std::size_t bytes = dtype.bytes(box.sizes.elements());
    const std::byte* const from =
        tensor.data() + dtype.bytes(box.offsets[0] * tensor.shape().elements(1));
    const bool host = tensor.device().kind == DeviceKind::cpu;
    DenseTensor copy;
    if (host && !pinned) {
      copy = DenseTensor::allocate(dtype, box.sizes);
    } else {
      const auto buffer = std::make_shared<typename Acc::Buffer>(accelerator_.allocate(
          {.bytes = bytes, .kind = host ? MemoryKind::pinned : MemoryKind::device}));
      copy = {{buffer->data(), dtype, box.sizes, host ? Device() : accelerator_.device()}, buffer};
    }
    accelerator_.copy({copy.view.data(), from, bytes}, options_.compute_stream);
    accelerator_.synchronize(options_.compute_stream);
    return copy;
  }

  template <class Comm>
  static DeviceMesh<Comm> root_of(const DeviceMesh<Comm>& mesh) {
    if (mesh.root().shape().rank() < 2) {
      detail::fail(Errc::invalid_argument, "chunk_dtensor: the root mesh is ",
                   to_string(mesh.root().shape()), ", but needs at least the dims dp and tp");
    }
    return mesh.root();
  }

  template <class Comm>
  static Placements on_root(const DeviceMesh<Comm>& root, const Placement& dp,
                            const Placement& tp) {
    Placements placements(root.shape().rank() - 2, Replicate{});
    placements.push_back(dp);
    placements.push_back(tp);
    return placements;
  }

  Acc accelerator_;
  DTensorExtensionsOptions<Acc> options_;
};

}  // namespace spillway
