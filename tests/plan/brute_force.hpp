// The best plan for a tiny trace without discards, by trying them all. It shares only the
// simulation with the planner.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <tuple>
#include <vector>

#include <spillway/plan/cost_model.hpp>
#include <spillway/plan/detail/simulation.hpp>

namespace spillway::test {

/// Between two uses a tensor is kept, or is released and fetched at any two boundaries. A write
/// starts right after the use. The fetches at one boundary go in order of next use, fused in any
/// way.
class BruteForce {
 public:
  BruteForce(const Trace& trace, std::uint64_t budget_bytes)
      : trace_(trace),
        model_(trace.link, trace.write_link),
        budget_bytes_(budget_bytes),
        ops_(trace.ops.size()) {
    const auto has = [](const std::vector<std::uint32_t>& list, std::uint32_t tensor) {
      return std::find(list.begin(), list.end(), tensor) != list.end();
    };
    const auto changes = [&](std::size_t op, std::uint32_t tensor) {
      return has(trace.ops[op % ops_].updates, tensor) ||
             has(trace.ops[op % ops_].overwrites, tensor);
    };
    const auto uses = [&](std::size_t op, std::uint32_t tensor) {
      return changes(op, tensor) || has(trace.ops[op % ops_].reads, tensor);
    };
    for (std::size_t op = 0; op < ops_; ++op) {
      for (std::uint32_t tensor = 0; tensor < trace.tensors.size(); ++tensor) {
        if (!uses(op, tensor)) continue;
        std::size_t next = op + 1;
        while (!uses(next, tensor)) ++next;
        absences_.push_back({tensor, op, next, changes(op, tensor)});
      }
    }
  }

  double best_seconds() {
    choose(0);
    return best_seconds_;
  }

 private:
  /// The tensor is out of memory for ops `release` to `fetch - 1`, counted on into the next step.
  struct Absence {
    std::uint32_t tensor;
    std::size_t use;
    std::size_t next_use;
    bool changed;
    std::size_t release = 0;
    std::size_t fetch = 0;
  };

  void choose(std::size_t index) {
    if (index == absences_.size()) return try_choice();
    Absence& absence = absences_[index];
    absence.release = absence.fetch = 0;
    choose(index + 1);
    for (absence.release = absence.use + 1; absence.release < absence.next_use; ++absence.release) {
      for (absence.fetch = absence.release + 1; absence.fetch <= absence.next_use;
           ++absence.fetch) {
        choose(index + 1);
      }
      if (trace_.write_link.empty()) break;  // With no write to wait for, later is never better.
    }
  }

  bool held(std::uint32_t tensor, std::size_t op) const {
    bool used = false;
    for (const Absence& absence : absences_) {
      if (absence.tensor != tensor) continue;
      used = true;
      for (const std::size_t at : {op, op + ops_}) {
        if (absence.release <= at && at < absence.fetch) return false;
      }
    }
    return used;
  }

  void try_choice() {
    std::vector<std::uint32_t> resident;
    for (std::size_t op = 0; op < ops_; ++op) {
      std::uint64_t bytes = trace_.ops[op].peak_bytes;
      for (std::uint32_t tensor = 0; tensor < trace_.tensors.size(); ++tensor) {
        if (!held(tensor, op)) continue;
        bytes += trace_.tensors[tensor].bytes;
        if (op + 1 == ops_) resident.push_back(tensor);
      }
      if (bytes > budget_bytes_) return;
    }

    std::vector<PlanAction> actions(ops_);
    std::vector<bool> dirty(trace_.tensors.size());
    for (const bool warm : {false, true}) {
      for (const Absence& absence : absences_) {
        if (absence.changed) dirty[absence.tensor] = true;
        if (absence.fetch == 0) continue;
        if (warm && dirty[absence.tensor]) {
          actions[(absence.use + 1) % ops_].write.push_back(absence.tensor);
        }
        if (warm) actions[absence.release % ops_].release.push_back(absence.tensor);
        dirty[absence.tensor] = false;
      }
    }
    std::vector<Absence> fetched = absences_;
    std::erase_if(fetched, [](const Absence& absence) { return absence.fetch == 0; });
    const auto key = [&](const Absence& absence) {
      return std::tuple(absence.fetch % ops_, absence.next_use - absence.fetch, absence.tensor);
    };
    std::sort(fetched.begin(), fetched.end(), [&](auto& a, auto& b) { return key(a) < key(b); });
    for (std::uint32_t op = 0; op < ops_; ++op) actions[op].before_op = op;
    fuse(resident, actions, fetched, 0);
  }

  void fuse(const std::vector<std::uint32_t>& resident, std::vector<PlanAction>& actions,
            const std::vector<Absence>& fetched, std::size_t index) {
    if (index == fetched.size()) {
      const Plan plan(resident, actions);
      const double seconds = detail::planning::Simulation(trace_, plan, model_).settle();
      best_seconds_ = std::min(best_seconds_, seconds);
      return;
    }
    auto& groups = actions[fetched[index].fetch % ops_].fetch;
    if (!groups.empty()) {
      groups.back().push_back(fetched[index].tensor);
      fuse(resident, actions, fetched, index + 1);
      groups.back().pop_back();
    }
    groups.push_back({fetched[index].tensor});
    fuse(resident, actions, fetched, index + 1);
    groups.pop_back();
  }

  const Trace& trace_;
  LatencyBandwidth model_;
  std::uint64_t budget_bytes_;
  std::size_t ops_;
  std::vector<Absence> absences_;
  double best_seconds_ = std::numeric_limits<double>::infinity();
};

}  // namespace spillway::test
