#pragma once

#include <algorithm>
#include <cmath>
#include <memory>
#include <unordered_map>
#include <vector>

#include <spillway/core/detail/lazy.hpp>
#include <spillway/plan/trace.hpp>
#include <spillway/store/detail/tensor.hpp>

namespace spillway::detail {

/// The accesses of one step, in order. An op is a run of leases with no release between them, and
/// lasts until the next such run.
template <class = Lazy>
struct BasicRecording {
  /// A longer step is served on demand.
  static constexpr std::size_t max_accesses = std::size_t{1} << 18;
  static constexpr std::uint32_t never = UINT32_MAX;

  struct Access {
    std::uint64_t key;
    Mode mode;
    std::uint32_t op;
    std::uint32_t last_op = never;  ///< The last one that it was held for.
    std::size_t footprint;
    std::shared_ptr<const std::string> name;
    std::int64_t first_row;
    std::int64_t end_row;
  };
  struct Op {
    double seconds = 0;
    std::size_t other_bytes = 0;  ///< Memory in use that the recording does not explain.
  };
  struct Discard {
    std::uint64_t key;
    std::uint32_t op;
  };

  std::vector<Access> accesses;
  std::vector<Op> ops;
  std::vector<Discard> discards;

  /// Empties it, with room for a step like `model`, so that recording one allocates nothing.
  void restart(const BasicRecording& model) {
    const auto reset = [](auto& list, std::size_t like) {
      list.clear();
      if (list.capacity() < std::max<std::size_t>(1024, like + like / 8))
        list.reserve(2 * like + 1024);
    };
    reset(accesses, model.accesses.size());
    reset(ops, model.ops.size());
    reset(discards, model.discards.size());
  }

  double seconds() const {
    double total = 0;
    for (const Op& op : ops) total += op.seconds;
    return total;
  }
  std::size_t other_bytes() const {
    std::size_t most = 0;
    for (const Op& op : ops) most = std::max(most, op.other_bytes);
    return most;
  }

  bool same_accesses(const BasicRecording& other) const {
    return std::equal(accesses.begin(), accesses.end(), other.accesses.begin(),
                      other.accesses.end(), [](const Access& a, const Access& b) {
                        return a.key == b.key && a.mode == b.mode && a.op == b.op;
                      });
  }

  /// From 0 for the same accesses in the same order, to 1 for nothing in common: the share of
  /// bytes, in either, whose access follows one that it does not follow in the other.
  double distance_to(const BasicRecording& other) const {
    if (same_accesses(other)) return 0;
    std::unordered_map<std::uint64_t, double> balance;
    double total = 0;
    for (const auto& [recording, sign] : {std::pair{this, 1.0}, {&other, -1.0}}) {
      std::uint64_t before = 0;
      for (const Access& access : recording->accesses) {
        const auto bytes = static_cast<double>(access.footprint + 1);
        balance[before * 0x9E3779B97F4A7C15 + access.key + static_cast<unsigned>(access.mode)] +=
            sign * bytes;
        before = access.key;
        total += bytes;
      }
    }
    double unmatched = 1;  // They differ at least in where leases end.
    for (const auto& [pair, bytes] : balance) unmatched += std::abs(bytes);
    return std::min(1.0, unmatched / total);
  }

  /// The trace, without its link. `keys` gets the key of each of its tensors.
  Trace to_trace(std::size_t budget_bytes, std::vector<std::uint64_t>& keys) const {
    Trace trace{.budget_bytes = budget_bytes, .ops = std::vector<TraceOp>(ops.size())};
    std::unordered_map<std::uint64_t, std::uint32_t> indices;
    std::vector<std::uint32_t> next_op;  // For each tensor, the first op that does not list it yet.
    std::vector<std::size_t> held_bytes(ops.size());
    keys.clear();
    for (const Access& access : accesses) {
      const auto [found, added] =
          indices.try_emplace(access.key, static_cast<std::uint32_t>(keys.size()));
      const std::uint32_t tensor = found->second;
      if (added) {
        keys.push_back(access.key);
        next_op.push_back(0);
        trace.tensors.push_back(
            {label_of(*access.name, access.first_row, access.end_row), access.footprint});
      }
      if (trace.ops[access.op].name.empty()) trace.ops[access.op].name = trace.tensors[tensor].name;
      const auto last_op = std::min(access.last_op, static_cast<std::uint32_t>(ops.size() - 1));
      for (std::uint32_t i = std::max(access.op, next_op[tensor]); i <= last_op; ++i) {
        TraceOp& op = trace.ops[i];
        const bool fresh = access.mode == Mode::overwrite && i == access.op;
        (fresh                       ? op.overwrites
         : access.mode == Mode::read ? op.reads
                                     : op.updates)
            .push_back(tensor);
        held_bytes[i] += trace.tensors[tensor].bytes;
      }
      next_op[tensor] = std::max(next_op[tensor], last_op + 1);
    }
    for (const Discard& discard : discards) {
      const auto found = indices.find(discard.key);
      if (found == indices.end()) continue;
      auto& dead = trace.ops[std::min<std::size_t>(discard.op, ops.size() - 1)].discards;
      if (std::find(dead.begin(), dead.end(), found->second) == dead.end())
        dead.push_back(found->second);
    }
    for (std::size_t i = 0; i < ops.size(); ++i) {
      trace.ops[i].seconds = ops[i].seconds;
      // The step did run, so what was in use beside the op's tensors did fit, or could be evicted.
      trace.ops[i].peak_bytes =
          std::min(ops[i].other_bytes, budget_bytes - std::min(budget_bytes, held_bytes[i]));
    }
    return trace;
  }
};
using Recording = BasicRecording<>;

}  // namespace spillway::detail
