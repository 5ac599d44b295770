#pragma once

#include <spillway/store/detail/device/block_fitter.hpp>
#include <spillway/store/detail/device/device_transfers.hpp>
#include <spillway/store/detail/device/op_timer.hpp>

namespace spillway::detail {

template <class Acc>
using DeviceTier = PlannedTier<DevicePool<Acc>, DeviceTransfers<Acc>>;

/// Plans and times the device's steps, and passes those times on to the host's. The store's lock
/// covers every call.
template <class Acc>
class DeviceSteps {
 public:
  DeviceSteps(const Acc& acc, HostTier& host, DeviceTier<Acc>& device, CopyStreams<Acc>& copies)
      : acc_(acc), host_(host), device_(device), copies_(copies) {}

  static OpTimer<Acc>* timer_of(const OpenStep* step) {
    return step != nullptr && step->timed ? &extra_of(step->history.get())->timer : nullptr;
  }

  /// `planning_with(scheduler)` gives what a StepRunner plans with.
  template <class Scheduler, class Planning, class Call>
  OpenStep& begin(std::string_view name, std::span<const StepAccess> declared, Scheduler& scheduler,
                  Planning planning_with, Call& call) {
    const StepHistory* const known = device_.steps.planner.names.find(name);
    auto extra = known != nullptr && known->extra
                     ? std::static_pointer_cast<DeviceHistory>(known->extra)
                     : std::make_shared<DeviceHistory>(acc_);
    const bool timed = !extra->timer.in_step();
    if (timed) extra->timer.begin_step();
    OpenStep* step = nullptr;
    try {
      measure(name);
      std::optional<BlockCounts> quotas;
      const auto plan = [&](const Trace& trace, std::uint64_t budget_bytes) {
        BlockFitter<Scheduler> fitter{scheduler, device_.pool.shapes(), quotas.emplace()};
        return planning_with(fitter)(trace, budget_bytes);
      };
      step = &device_.steps.begin_step(name, declared, plan, call);
      step->history->extra = extra;
      if (quotas) extra->quotas = std::move(*quotas);
      device_.pool.set_quotas(step->cursor.plan() != nullptr ? extra->quotas : BlockCounts());
    } catch (...) {
      if (timed) extra->timer.end_step(false);
      if (step != nullptr) device_.steps.end_step(*step, false, call);
      throw;
    }
    step->timed = timed;
    return *step;
  }

  /// In the host's step, the device's ops take the time that they took on the device.
  void add_device_seconds(std::uint32_t op) {
    OpenStep* const step = host_.steps.current();
    if (step == nullptr) return;
    const std::vector<double>& seconds = extra_of(step->above->history.get())->timer.op_seconds();
    for (std::size_t& next = step->next_device_op; next <= op && next < seconds.size(); ++next) {
      step->recorder.add_seconds(seconds[next]);
    }
  }
  /// Its own clock counts only from a host lease to the next access.
  static void time_host_work(OpenStep* step, bool begins) {
    if (step == nullptr) return;
    std::exchange(step->host_at_work, begins) ? void(step->recorder.pause())
                                              : step->recorder.resume();
  }

  void measure(std::string_view name) {
    copies_.update_gauges();
    StepHistory* const history = device_.steps.planner.names.find(name);
    const DeviceHistory* const extra = extra_of(history);
    if (extra != nullptr && !extra->timer.op_seconds().empty())
      history->policy.retime(extra->timer.op_seconds());
  }

 private:
  /// What the device adds to the history of a step's name.
  struct DeviceHistory {
    explicit DeviceHistory(const Acc& acc) : timer(acc) {}
    OpTimer<Acc> timer;
    BlockCounts quotas;
  };

  static DeviceHistory* extra_of(const StepHistory* history) {
    return history == nullptr ? nullptr : static_cast<DeviceHistory*>(history->extra.get());
  }

  const Acc& acc_;
  HostTier& host_;
  DeviceTier<Acc>& device_;
  CopyStreams<Acc>& copies_;
};

}  // namespace spillway::detail
