// A store whose tensors are spread over ranks. docs/sharding.md is the manual.
#pragma once

#include <spillway/comm/single_process.hpp>
#include <spillway/store/detail/sharded/sharded_layer.hpp>
#include <spillway/store/tensor_store.hpp>

namespace spillway {

struct FullyShardOptions {
  /// The most that plans and hints keep in gathered copies. They also leave the budget to this
  /// rank's own tensors first, down to an eighth of it, or to half of a device budget.
  std::size_t gather_bytes = unlimited;
  double timeout_seconds = 0;  ///< 0 keeps the communicator's.
  /// If false, a group of one rank keeps its tensors as `Unsharded` does, and so copies nothing.
  bool shard_alone = true;
};

/// Each rank keeps the rows that `cut` gives it, and rank 0 keeps scalars. A read is an all-gather.
///
/// Making the store and `step` are collective. So are `read`, `prefetch` and `accumulate` of a
/// sharded id, which is written only through `local`. If one of these three fails on a rank, it
/// throws on all, except that an id which names nothing throws only where it was given. A failure
/// of the communicator is final.
///
/// A store on a discrete accelerator needs a StreamCommunicator, and gathers into device memory.
template <Communicator Comm>
class FullyShard {
 public:
  explicit FullyShard(const Comm& comm, FullyShardOptions options = {})
      : comm_(comm), options_(options) {}

  /// The communicator's scratch is the larger of this and its share of the staging.
  static constexpr std::size_t reserved_bytes = 4096;
  std::size_t staging_share(std::size_t staging_bytes) const {
    return comm_.size() == 1 ? 0 : detail::round_down(std::min(1_MiB, staging_bytes / 4), 4096);
  }

  template <class Store>
  using Layer = detail::ShardedLayer<FullyShard, Comm, Store>;

 private:
  template <class, Communicator, class>
  friend class detail::ShardedLayer;

  Comm comm_;
  FullyShardOptions options_;
};

template <Communicator Comm>
using ShardedStore = TensorStore<CpuAccelerator, AutoIo, FullyShard<Comm>>;

static_assert(ShardingPolicy<FullyShard<SingleProcess>>);

}  // namespace spillway
