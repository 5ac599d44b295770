// Checks that ranks hold the same model. Each is collective, and where it fails, every rank throws
// `mismatch`, which names the tensor and the rank.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <numeric>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <spillway/comm/detail/together.hpp>
#include <spillway/shard/layout.hpp>
#include <spillway/tree/detail/agree.hpp>
#include <spillway/tree/state_dict.hpp>

namespace spillway {

template <Communicator Comm>
class DTensor;

struct ParamShape {
  std::string name{};
  Shape shape{};
  std::vector<std::int64_t> strides{};  ///< In elements. Empty means row-major.
};

/// Compares the count, shapes and strides. As in PyTorch, types and names may differ.
template <Communicator Comm>
void verify_param_shapes(const Comm& comm, std::span<const ParamShape> params) {
  std::vector<detail::Described> items;
  for (const ParamShape& param : params) {
    std::vector<std::int64_t> row_major(param.shape.rank(), 1);
    for (std::size_t dim = row_major.size(); dim-- > 1;) {
      row_major[dim - 1] = row_major[dim] * std::max<std::int64_t>(param.shape[dim], 1);
    }
    std::string facts = to_string(param.shape);
    if (!param.strides.empty() && param.strides != row_major) {
      facts += " with strides";
      for (const std::int64_t stride : param.strides) facts += detail::concat(' ', stride);
    }
    items.push_back({param.name, facts});
  }
  detail::require_agreement(comm, "verify_param_shapes", items);
}

/// The same for the entries that are not buffers, which are matched by name.
template <Communicator Comm>
void verify_param_shapes(const Comm& comm, const StateDict& state) {
  std::vector<detail::Described> items;
  state.for_each_by_key([&](const std::string& name, const StateEntry& entry) {
    if (!entry.is_buffer) items.push_back({name, to_string(entry.view.shape())});
  });
  detail::require_agreement(comm, "verify_param_shapes", items, detail::Matched::by_name);
}

namespace detail {

/// Blames the first of `ranks` that differs from most of them, so one bad replica is named even if
/// it is the first.
template <class HashOf>
void require_equal_replicas(std::string_view name, const std::vector<int>& ranks, HashOf hash_of) {
  std::map<std::uint64_t, std::size_t> votes;
  for (const int rank : ranks) ++votes[hash_of(rank)];
  if (votes.size() == 1) return;
  const int usual = *std::max_element(ranks.begin(), ranks.end(), [&](int a, int b) {
    return votes[hash_of(a)] < votes[hash_of(b)];
  });
  const int odd = *std::find_if(ranks.begin(), ranks.end(),
                                [&](int rank) { return hash_of(rank) != hash_of(usual); });
  fail(Errc::mismatch, "verify_replicas: '", name, "' on rank ", odd, " differs from rank ", usual,
       ", whose data ", votes[hash_of(usual)], " of ", ranks.size(),
       " replicas hold; sync them, or look for an update that is not the same on every rank");
}

}  // namespace detail

/// Compares the types, shapes and bits of the host tensors of each name, the last by a 64-bit hash.
template <Communicator Comm>
void verify_replicas(const Comm& comm, const StateDict& state) {
  const std::size_t count = state.size();
  const auto size = static_cast<std::size_t>(comm.size());
  std::vector<detail::Described> items;
  state.for_each_by_key([&](const std::string& name, const StateEntry& entry) {
    items.push_back({name, detail::facts_of(entry.view)});
  });
  detail::require_agreement(comm, "verify_replicas", items, detail::Matched::by_name);

  std::vector<std::uint64_t> hashes(count * size);
  std::size_t at = static_cast<std::size_t>(comm.rank()) * count;
  state.for_each_by_key([&](const std::string&, const StateEntry& entry) {
    hashes[at++] = detail::checksum(entry.view.bytes());
  });
  const std::vector<std::size_t> parts(size, count * sizeof(std::uint64_t));
  const GatherBuffer buffer{std::as_writable_bytes(std::span(hashes)), parts};
  comm.wait(comm.all_gather({.buffers = {&buffer, 1}, .label = "verify_replicas"}));
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  // In the model's order, since the first tensor that differs is nearest to the cause.
  for (const auto& item : state) {
    const auto before = [&](const detail::Described& other) { return other.name < item.first; };
    const auto index = static_cast<std::size_t>(
        std::partition_point(items.begin(), items.end(), before) - items.begin());
    detail::require_equal_replicas(item.first, ranks, [&](int rank) {
      return hashes[static_cast<std::size_t>(rank) * count + index];
    });
  }
}

/// Compares the parts that the tensor's Replicate placements say are equal. Ranks are the mesh's.
template <Communicator Comm>
void verify_replicas(const DTensor<Comm>& tensor, std::string_view name) {
  const Layout& layout = tensor.layout();
  const std::string label = detail::concat("verify_replicas of ", to_string(layout));
  std::uint64_t own = 0;
  detail::together(tensor.mesh().comm(), label,
                   [&] { own = detail::checksum(tensor.local().view.bytes()); });
  const std::vector<std::uint64_t> hashes = gather_values(tensor.mesh().comm(), own, label);
  std::map<int, std::vector<int>> groups;
  for (int rank = 0; rank < layout.ranks(); ++rank) {
    groups[layout.first_replica(rank)].push_back(rank);
  }
  for (const auto& group : groups) {
    detail::require_equal_replicas(
        name, group.second, [&](int rank) { return hashes[static_cast<std::size_t>(rank)]; });
  }
}

}  // namespace spillway
