// Turns what a step did into the planner's input.
#pragma once

#include <unordered_map>

#include <spillway/store/detail/step/recording.hpp>

namespace spillway::detail {

/// Which tensor of a trace each access is to, and the reverse.
struct TensorNumbers {
  explicit TensorNumbers(const AccessList& accesses) {
    of_access.reserve(accesses.size());
    for (const RecordedAccess& access : accesses) {
      const auto next = static_cast<std::uint32_t>(first_access.size());
      const auto [found, added] = of_key.try_emplace(access.key, next);
      if (added) first_access.push_back(static_cast<std::uint32_t>(of_access.size()));
      of_access.push_back(found->second);
    }
  }

  std::unordered_map<std::uint64_t, std::uint32_t> of_key;
  std::vector<std::uint32_t> of_access;
  std::vector<std::uint32_t> first_access;
};

/// How many ops may list one lease. A trace names every tensor that an op holds, so many long
/// leases would make it grow with the square of the step. Those then count as the ops' own memory.
inline std::size_t longest_listed_lease(const Recording& step) {
  std::size_t listed = 0;
  for (const RecordedAccess& access : *step.accesses) {
    listed += std::min<std::size_t>(access.last_op, step.ops.size() - 1) - access.op;
  }
  return listed <= 8 * step.accesses->size() + 65'536 ? unlimited : 8;
}

/// Fills in the tensors and ops of a trace that has its budget. Each op's own memory has
/// `set_aside_bytes` more, and `padding(size)` for each block that it holds.
template <class Padding>
void fill_trace(Trace& trace, const Recording& step, std::size_t set_aside_bytes, Padding padding) {
  const AccessList& accesses = *step.accesses;
  const TensorNumbers numbers(accesses);
  trace.ops.resize(step.ops.size());
  trace.tensors.reserve(numbers.first_access.size());
  for (const std::uint32_t first : numbers.first_access) {
    trace.tensors.push_back({accesses[first].label(), accesses[first].size});
  }

  const std::size_t longest = longest_listed_lease(step);
  std::vector<std::size_t> next_op(trace.tensors.size());  // The first that does not hold it yet.
  std::vector<std::size_t> listed_bytes(step.ops.size());
  std::vector<std::size_t> unlisted_change(step.ops.size() + 1);  // From the op before, wrapping.
  const auto hold_unlisted = [&](std::size_t begin, std::size_t end, std::size_t bytes) {
    unlisted_change[begin] += bytes;
    unlisted_change[end] -= bytes;
  };
  for (std::size_t i = 0; i < accesses.size(); ++i) {
    const RecordedAccess& access = accesses[i];
    const std::uint32_t tensor = numbers.of_access[i];
    if (trace.ops[access.op].name.empty()) trace.ops[access.op].name = trace.tensors[tensor].name;
    const std::size_t begin = std::max<std::size_t>(access.op, next_op[tensor]);
    const std::size_t end = std::min<std::size_t>(access.last_op, step.ops.size() - 1) + 1;
    if (begin >= end) continue;
    const std::size_t listed_end = end - begin > longest ? begin + 1 : end;
    for (std::size_t at = begin; at < listed_end; ++at) {
      TraceOp& op = trace.ops[at];
      const bool fresh = access.mode == Mode::overwrite && at == access.op;
      (fresh ? op.overwrites : access.mode == Mode::read ? op.reads : op.updates).push_back(tensor);
      listed_bytes[at] += access.size;
    }
    hold_unlisted(listed_end, end, access.size);
    hold_unlisted(begin, end, padding(access.size));
    next_op[tensor] = end;
  }

  // A range that is only read gets its contents through another, so it must be fetched regardless.
  std::vector<bool> written(trace.tensors.size());
  for (std::size_t i = 0; i < accesses.size(); ++i) {
    if (accesses[i].mode != Mode::read) written[numbers.of_access[i]] = true;
  }
  for (const Recording::Discard& discard : step.discards) {
    const auto found = numbers.of_key.find(discard.key);
    if (found == numbers.of_key.end() || !written[found->second]) continue;
    trace.ops[std::min<std::size_t>(discard.op, step.ops.size() - 1)].discards.push_back(
        found->second);
  }
  std::size_t unlisted = 0;
  for (std::size_t i = 0; i < step.ops.size(); ++i) {
    TraceOp& op = trace.ops[i];
    std::sort(op.discards.begin(), op.discards.end());
    op.discards.erase(std::unique(op.discards.begin(), op.discards.end()), op.discards.end());
    op.seconds = step.ops[i].seconds;
    op.unplanned_bytes = step.ops[i].unplanned_bytes;
    unlisted += unlisted_change[i];
    // The step did run, so what was in use beside the op's tensors did fit, or could be evicted.
    op.peak_bytes = std::min<std::uint64_t>(
        set_aside_bytes + unlisted + step.ops[i].other_bytes,
        trace.budget_bytes - std::min<std::uint64_t>(trace.budget_bytes, listed_bytes[i]));
  }
}

}  // namespace spillway::detail
