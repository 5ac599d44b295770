// A tensor described by an explicit list of boxes and owners, as FSDP's state dicts hold it.
#pragma once

#include <memory>
#include <variant>
#include <vector>

#include <spillway/shard/cut.hpp>
#include <spillway/shard/dense_tensor.hpp>

namespace spillway {

/// `rank` is a world rank.
struct ShardOwner {
  int rank = 0;
  Device device{};

  friend bool operator==(const ShardOwner&, const ShardOwner&) = default;
};

struct ShardMetadata {
  Box box{};
  ShardOwner owner{};

  friend bool operator==(const ShardMetadata&, const ShardMetadata&) = default;
};

/// PyTorch's `layout`. Every tensor here is dense.
enum class StorageLayout { strided };

struct TensorProperties {
  DType dtype = DType::f32;
  StorageLayout layout = StorageLayout::strided;
  bool requires_grad = false;
  bool pinned = false;

  friend bool operator==(const TensorProperties&, const TensorProperties&) = default;
};

struct ShardedTensorMetadata {
  Shape shape{};
  TensorProperties properties{};
  std::vector<ShardMetadata> shards{};

  friend bool operator==(const ShardedTensorMetadata&, const ShardedTensorMetadata&) = default;
};

struct ShardedTensor;

/// Holds data, or is itself sharded again, with offsets that count from its own corner.
struct LocalShard {
  ShardMetadata metadata{};
  std::variant<DenseTensor, std::shared_ptr<const ShardedTensor>> tensor{};
};

struct ShardedTensor {
  ShardedTensorMetadata metadata{};
  std::vector<LocalShard> local_shards{};
};

/// Cuts `dim` by the cutting rule, a part for each owner.
struct ChunkShardingSpec {
  int dim = 0;
  std::vector<ShardOwner> owners{};
};

struct EnumerableShardingSpec {
  std::vector<ShardMetadata> shards{};
};

using ShardingSpec = std::variant<ChunkShardingSpec, EnumerableShardingSpec>;

/// Makes a chunk spec say that the shards of `rank` are on `device`, as when optimizer state has
/// been moved to the host. Other specs are left alone. Returns whether anything changed.
inline bool rewrite_spec_if_needed(ShardingSpec& spec, Device device, int rank) {
  auto* const chunks = std::get_if<ChunkShardingSpec>(&spec);
  if (chunks == nullptr) return false;
  bool changed = false;
  for (ShardOwner& owner : chunks->owners) {
    if (owner.rank != rank || owner.device == device) continue;
    owner.device = device;
    changed = true;
  }
  return changed;
}

}  // namespace spillway
