// Copies one rank's model to the others. Each call is collective, blocks and takes host tensors.
#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <spillway/comm/detail/check_request.hpp>
#include <spillway/comm/detail/tell_others.hpp>
#include <spillway/comm/detail/together.hpp>
#include <spillway/core/bytes.hpp>
#include <spillway/tree/buckets.hpp>
#include <spillway/tree/detail/agree.hpp>
#include <spillway/tree/detail/ignored.hpp>
#include <spillway/tree/detail/ties.hpp>
#include <spillway/tree/state_dict.hpp>

namespace spillway {

struct SyncOptions {
  int source = 0;  ///< A rank of the communicator.
  /// Small tensors are packed, one bucket at a time. Large ones are sent from where they lie.
  std::size_t bucket_bytes = 1_MiB;
};

struct ModuleSyncOptions {
  int source = 0;
  std::size_t bucket_bytes = SyncOptions().bucket_bytes;
  /// Paths: "experts" spares "experts.0" too, and whatever is tied to it. One that matches nothing
  /// on any rank is refused.
  std::vector<std::string> ignore{};
  bool broadcast_buffers = true;
};

namespace detail {

/// From this size, copying a tensor twice costs more than a broadcast of its own.
inline constexpr std::size_t unpacked_tensor_bytes = 64_KiB;

template <Communicator Comm>
void broadcast_packed(const Comm& comm, std::span<const TensorView> tensors,
                      const SyncOptions& options, std::string_view label) {
  const std::vector<TensorBucket> buckets = assign_buckets(tensors, {&options.bucket_bytes, 1});
  std::size_t largest = 0;
  for (const TensorBucket& bucket : buckets) largest = std::max(largest, bucket.bytes);
  const DenseTensor flat = DenseTensor::allocate(DType::u8, {largest});
  for (const TensorBucket& bucket : buckets) {
    const auto copy = [&](bool pack) {
      std::byte* next = flat.view.data();
      for (const std::size_t index : bucket.indices) {
        const std::span<std::byte> own = tensors[index].bytes();
        std::copy_n(pack ? own.data() : next, own.size(), pack ? next : own.data());
        next += own.size();
      }
    };
    if (comm.rank() == options.source) copy(true);
    comm.wait(
        comm.broadcast({flat.view.bytes().first(bucket.bytes), options.source, label, flat.owner}));
    if (comm.rank() != options.source) copy(false);
  }
}

/// `names` are sorted, and there is one for each tensor.
template <Communicator Comm>
void sync_tensors(const Comm& comm, std::string_view operation, std::span<const TensorView> tensors,
                  std::optional<std::span<const std::string_view>> names,
                  const SyncOptions& options) {
  together(comm, concat(operation, " from rank ", options.source, " by ", options.bucket_bytes),
           [&] { check_rank(operation, options.source, static_cast<std::size_t>(comm.size())); });
  const std::vector<Tie> ties = find_ties(tensors);
  std::vector<Described> items;
  items.reserve(tensors.size());
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    items.push_back({std::string(names ? (*names)[index] : ""), facts_of(tensors[index])});
    const Tie& tie = ties[index];
    if (tie.first == index) continue;
    items.back().facts +=
        concat(" tied to ", names ? shown(items[tie.first].name) : concat("tensor ", tie.first),
               tie.offset == 0 ? "" : concat(" at byte ", tie.offset));
  }
  require_agreement(comm, operation, items, names ? Matched::by_name : Matched::by_place);

  std::vector<TensorView> small;
  small.reserve(tensors.size());
  std::vector<std::size_t> large;
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    const std::span<std::byte> bytes = tensors[index].bytes();  // Refuses before any has changed.
    if (ties[index].covered) continue;
    if (bytes.size() < unpacked_tensor_bytes) {
      small.push_back(tensors[index]);
    } else {
      large.push_back(index);
    }
  }
  run_or_abandon(comm, [&] {
    broadcast_packed(comm, small, options, operation);
    CommTicket last;
    for (const std::size_t index : large) {
      // They overlap in time, unless they might in memory.
      if (ties[index].first != index) comm.wait(last);
      last = comm.broadcast({tensors[index].bytes(), options.source, operation});
    }
    comm.wait(last);
  });
}

}  // namespace detail

/// If the ranks' lists differ in types, in shapes or in which tensors share memory, every rank
/// throws `mismatch` and nothing changes.
template <Communicator Comm>
void sync_params_and_buffers(const Comm& comm, std::span<const TensorView> tensors,
                             const SyncOptions& options = {}) {
  detail::sync_tensors(comm, "sync_params_and_buffers", tensors, std::nullopt, options);
}

/// The same for a state dict. Tensors are matched by name, in whatever order each rank has them.
template <Communicator Comm>
void sync_module_states(const Comm& comm, const StateDict& state,
                        const ModuleSyncOptions& options = {}) {
  std::vector<TensorView> tensors;
  std::vector<std::string_view> names;
  const auto choose = [&] {
    tensors.reserve(state.size());
    const detail::Ignored ignored(state, options.ignore);
    state.for_each_by_key([&](std::string_view name, const StateEntry& entry) {
      if (entry.is_buffer && !options.broadcast_buffers) return;
      if (ignored.spares(name, entry.view)) return;
      tensors.push_back(entry.view);
      names.push_back(name);
    });
    return ignored.unmatched();
  };
  detail::require_paths_somewhere(comm, state,
                                  detail::together(comm, "sync_module_states", choose));
  detail::sync_tensors(comm, "sync_module_states", tensors, names,
                       {options.source, options.bucket_bytes});
}

}  // namespace spillway
