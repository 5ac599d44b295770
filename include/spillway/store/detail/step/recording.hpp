#pragma once

#include <algorithm>
#include <cmath>
#include <memory>
#include <vector>

#include <spillway/plan/trace.hpp>
#include <spillway/store/detail/tier/range.hpp>

namespace spillway::detail {

struct RecordedAccess {
  static constexpr std::uint32_t never = UINT32_MAX;

  std::uint64_t key = 0;
  Mode mode = Mode::read;
  std::uint32_t op = 0;
  std::uint32_t last_op = never;  ///< The last one that it was held for.
  std::size_t size = 0;           ///< Of its block.
  Extent range{};
  std::shared_ptr<const TensorSpec> spec{};

  std::string label() const { return spec->label(range); }
};

using AccessList = std::vector<RecordedAccess>;
/// A finished step's list never changes, so plans share it, and it is read without the lock.
using SharedAccesses = std::shared_ptr<const AccessList>;

/// From 0 for the same accesses in the same order, to 1 for nothing in common: the share of bytes,
/// in either, whose access follows one that it does not follow in the other.
inline double distance_between(const AccessList& a, const AccessList& b) {
  const auto same = [](const RecordedAccess& x, const RecordedAccess& y) {
    return x.key == y.key && x.mode == y.mode && x.op == y.op;
  };
  if (std::equal(a.begin(), a.end(), b.begin(), b.end(), same)) return 0;
  std::vector<std::pair<std::uint64_t, double>> pairs;
  pairs.reserve(a.size() + b.size());
  double total = 0;
  for (const AccessList* list : {&a, &b}) {
    std::uint64_t before = 0;
    for (const RecordedAccess& access : *list) {
      const auto bytes = static_cast<double>(access.size + 1);
      pairs.emplace_back(
          before * 0x9E3779B97F4A7C15 + access.key + static_cast<unsigned>(access.mode),
          list == &a ? bytes : -bytes);
      before = access.key;
      total += bytes;
    }
  }
  std::sort(pairs.begin(), pairs.end());
  double unmatched = 1;  // They differ at least in where leases end.
  double balance = 0;
  for (std::size_t i = 0; i < pairs.size(); ++i) {
    balance += pairs[i].second;
    if (i + 1 == pairs.size() || pairs[i + 1].first != pairs[i].first) {
      unmatched += std::abs(std::exchange(balance, 0));
    }
  }
  return std::min(1.0, unmatched / total);
}

/// One step. An op is a run of leases with no release between them, and lasts until the next run.
struct Recording {
  /// A longer step is served on demand.
  static constexpr std::size_t max_accesses = std::size_t{1} << 18;

  struct Op {
    double seconds = 0;
    std::size_t other_bytes = 0;  ///< Memory in use that the accesses do not explain.
    std::uint64_t unplanned_bytes = 0;
  };
  struct Discard {
    std::uint64_t key;
    std::uint32_t op;
  };

  SharedAccesses accesses = std::make_shared<const AccessList>();
  std::vector<Op> ops;
  std::vector<Discard> discards;
  double unplanned_seconds = 0;  ///< The part of the ops' time that unrecorded accesses waited.

  struct Totals {
    double seconds = 0;
    double unplanned_seconds = 0;
    std::size_t other_bytes = 0;  ///< The most.
    std::uint64_t unplanned_bytes = 0;
  };
  Totals totals() const {
    Totals all{.unplanned_seconds = unplanned_seconds};
    for (const Op& op : ops) {
      all.seconds += op.seconds;
      all.other_bytes = std::max(all.other_bytes, op.other_bytes);
      all.unplanned_bytes += op.unplanned_bytes;
    }
    return all;
  }
};

}  // namespace spillway::detail
