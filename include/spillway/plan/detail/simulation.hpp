// Runs any plan against its trace: checks every rule, and finds the step time and the peak.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include <spillway/core/error.hpp>
#include <spillway/plan/cost_model.hpp>
#include <spillway/plan/detail/check_trace.hpp>
#include <spillway/plan/plan.hpp>
#include <spillway/plan/timeline.hpp>
#include <spillway/plan/trace.hpp>

namespace spillway::detail::planning {

template <CostModel Model>
class Simulation {
 public:
  /// The trace has been checked. Throws `invalid_argument`, here or later, if the plan breaks a
  /// rule.
  Simulation(const Trace& trace, const Plan& plan, const Model& model)
      : trace_(trace), plan_(plan), model_(model), tensors_(trace.tensors.size()) {
    for (const std::uint32_t tensor : plan.resident()) hold(tensor, "is resident twice");
    run_step(nullptr);  // After one step, the same tensors are dirty and dead as ever after.
    warm_ = true;
  }

  /// Runs until the steps repeat, and returns their mean time. They can alternate in length.
  double settle() {
    constexpr std::size_t max_steps = 64;
    struct Clocks {
      double now, link_lag, total_lag;
    };
    std::vector<Clocks> history;
    while (history.size() < max_steps) {
      run_step(nullptr);
      Clocks clocks{now_, std::max(0.0, link_free_ - now_), 0};
      for (const State& state : tensors_) clocks.total_lag += std::max(0.0, state.ready - now_);
      for (std::size_t period = 1; period <= history.size(); ++period) {
        const Clocks& earlier = history[history.size() - period];
        const double elapsed = now_ - earlier.now;
        if (std::abs(clocks.link_lag - earlier.link_lag) <= 1e-10 * elapsed &&
            std::abs(clocks.total_lag - earlier.total_lag) <= 1e-9 * (elapsed + clocks.total_lag)) {
          return elapsed / static_cast<double>(period);
        }
      }
      history.push_back(clocks);
    }
    // A backlog that is still growing hides how slow the link is.
    constexpr std::size_t half = max_steps / 2;
    return std::max(link_seconds_, (now_ - history[half - 1].now) / static_cast<double>(half));
  }

  std::uint64_t peak_bytes() const { return peak_bytes_; }

  /// Runs one more step. Its times start at 0, and the transfers it issues may end after it.
  Timeline record_step() {
    Timeline timeline;
    const double start = now_;
    run_step(&timeline);
    for (TimelineSpan& span : timeline.spans) {
      span.start_seconds -= start;
      span.end_seconds -= start;
    }
    for (MemorySample& sample : timeline.memory) sample.seconds -= start;
    return timeline;
  }

 private:
  struct State {
    /// When its last transfer, in either direction, ends.
    double ready = 0;
    bool held = false;
    bool unused = false;
    bool dirty = false;
    bool dead = false;
    /// Its next use is an overwrite.
    bool replaced = false;
  };

  [[noreturn]] void refuse(std::uint32_t tensor, const char* problem) const {
    fail(Errc::invalid_argument, "the plan does not fit the trace: before op ", op_, ", tensor ",
         tensor, " ('", tensor < tensors_.size() ? trace_.tensors[tensor].name : "", "') ",
         problem);
  }

  State& state(std::uint32_t tensor) {
    if (tensor >= tensors_.size()) refuse(tensor, "is not in the trace");
    return tensors_[tensor];
  }

  void hold(std::uint32_t tensor, const char* if_held) {
    if (state(tensor).held) refuse(tensor, if_held);
    tensors_[tensor].held = true;
    held_bytes_ += trace_.tensors[tensor].bytes;
  }

  /// Queues a transfer on the link and returns when it ends.
  double transfer(std::uint64_t bytes, Direction direction, std::uint32_t first,
                  std::size_t count) {
    if (bytes == 0) return std::max(link_free_, now_);
    const double start = std::max(link_free_, now_);
    const double seconds = transfer_seconds(model_, bytes, direction);
    link_free_ = start + seconds;
    link_seconds_ += seconds;
    if (timeline_ != nullptr) {
      const std::string& name = trace_.tensors[first].name;
      timeline_->spans.push_back({direction == Direction::read ? SpanKind::read : SpanKind::write,
                                  count == 1 ? name : concat(name, " and ", count - 1, " more"),
                                  start, link_free_, bytes});
    }
    return link_free_;
  }

  void wait_for(std::uint32_t tensor) {
    const double ready = tensors_[tensor].ready;
    if (ready <= now_) return;
    if (timeline_ != nullptr) {
      const TraceTensor& cause = trace_.tensors[tensor];
      timeline_->spans.push_back({SpanKind::stall, cause.name, now_, ready, cause.bytes});
    }
    now_ = ready;
  }

  void fetch(const std::vector<std::uint32_t>& group) {
    const auto moves = [&](std::uint32_t t) { return !tensors_[t].dead && !tensors_[t].replaced; };
    std::uint64_t bytes = 0;
    std::size_t count = 0;
    std::uint32_t first = 0;
    for (const std::uint32_t tensor : group) {
      hold(tensor, "is fetched but already held");
      tensors_[tensor].unused = true;
      if (!moves(tensor)) continue;
      if (count++ == 0) first = tensor;
      bytes += trace_.tensors[tensor].bytes;
    }
    if (count == 0) return;
    const double arrival = transfer(bytes, Direction::read, first, count);
    for (const std::uint32_t tensor : group) {
      if (moves(tensor)) tensors_[tensor].ready = arrival;
    }
  }

  void act(const PlanAction& action) {
    for (const std::uint32_t tensor : action.write) {
      State& written = state(tensor);
      if (!written.held) refuse(tensor, "is written but not held");
      if (!written.dirty && warm_) refuse(tensor, "is written but not dirty");
      written.dirty = false;
      written.ready = transfer(trace_.tensors[tensor].bytes, Direction::write, tensor, 1);
    }
    for (const std::uint32_t tensor : action.release) {
      State& released = state(tensor);
      if (!released.held) refuse(tensor, "is released but not held");
      if (released.unused) refuse(tensor, "is released before any op has used it since its fetch");
      if (released.dirty) refuse(tensor, "is released while dirty");
      wait_for(tensor);
      released.held = false;
      held_bytes_ -= trace_.tensors[tensor].bytes;
    }
    for (const auto& group : action.fetch) fetch(group);
  }

  void run(const TraceOp& op) {
    const std::uint64_t used_bytes = held_bytes_ + op.peak_bytes;
    peak_bytes_ = std::max(peak_bytes_, used_bytes);
    if (timeline_ != nullptr) timeline_->memory.push_back({now_, used_bytes});
    for_each_use(op, [&](std::uint32_t tensor) {
      State& used = tensors_[tensor];
      if (!used.held) refuse(tensor, "is used but neither held nor in flight");
      wait_for(tensor);
      used.unused = used.dead = false;
      used.replaced = next_use_replaces_[use_++] != 0;
    });
    for (const std::uint32_t tensor : op.updates) tensors_[tensor].dirty = true;
    for (const std::uint32_t tensor : op.overwrites) tensors_[tensor].dirty = true;
    for (const std::uint32_t tensor : op.discards) {
      tensors_[tensor].dirty = false;
      tensors_[tensor].dead = true;
    }
    if (timeline_ != nullptr) {
      timeline_->spans.push_back({SpanKind::compute, op.name, now_, now_ + op.seconds, 0});
    }
    now_ += op.seconds;
  }

  void run_step(Timeline* timeline) {
    timeline_ = timeline;
    link_seconds_ = 0;
    use_ = 0;
    auto action = plan_.actions().begin();
    for (op_ = 0; op_ <= trace_.ops.size(); ++op_) {
      if (action != plan_.actions().end() && action->before_op == op_) act(*action++);
      if (op_ < trace_.ops.size()) run(trace_.ops[op_]);
    }
    op_ = trace_.ops.size();
    if (action != plan_.actions().end()) {
      fail(Errc::invalid_argument, "the plan does not fit the trace: before_op ", action->before_op,
           " must increase strictly and lie in 0..", op_);
    }
    peak_bytes_ = std::max(peak_bytes_, held_bytes_);
    std::vector<std::uint8_t> resident(tensors_.size());
    for (const std::uint32_t tensor : plan_.resident()) resident[tensor] = 1;
    for (std::uint32_t tensor = 0; tensor < tensors_.size(); ++tensor) {
      if (tensors_[tensor].held == (resident[tensor] != 0)) continue;
      refuse(tensor, "must be held at the end of the step if it is resident, and only then");
    }
  }

  /// For each use in the step, in order, whether the tensor's next use is an overwrite.
  static std::vector<std::uint8_t> find_replacements(const Trace& trace) {
    std::size_t uses = 0;
    for (const TraceOp& op : trace.ops) for_each_use(op, [&](std::uint32_t) { ++uses; });
    std::vector<std::uint8_t> replaces(uses);
    std::vector<std::size_t> last_use(trace.tensors.size(), uses);
    for (int lap = 0; lap < 2; ++lap) {
      std::size_t use = 0;
      for (const TraceOp& op : trace.ops) {
        for (const std::uint32_t tensor : op.overwrites) {
          if (last_use[tensor] < uses) replaces[last_use[tensor]] = 1;
        }
        for_each_use(op, [&](std::uint32_t tensor) { last_use[tensor] = use++; });
      }
    }
    return replaces;
  }

  const Trace& trace_;
  const Plan& plan_;
  const Model& model_;
  std::vector<State> tensors_;
  std::vector<std::uint8_t> next_use_replaces_ = find_replacements(trace_);
  Timeline* timeline_ = nullptr;
  std::size_t op_ = 0;
  std::size_t use_ = 0;
  bool warm_ = false;
  double now_ = 0;
  double link_free_ = 0;
  /// How long the link has worked in this step.
  double link_seconds_ = 0;
  std::uint64_t held_bytes_ = 0;
  std::uint64_t peak_bytes_ = 0;
};

/// The same plan with its predicted step time and peak.
template <CostModel Model>
Plan with_prediction(const Trace& trace, const Plan& plan, const Model& model) {
  Simulation simulation(trace, plan, model);
  const double seconds = simulation.settle();
  return {plan.resident(), plan.actions(), seconds, simulation.peak_bytes()};
}

}  // namespace spillway::detail::planning
