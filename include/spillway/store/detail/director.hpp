#pragma once

#include <deque>
#include <map>
#include <string>
#include <thread>

#include <spillway/store/detail/phase.hpp>
#include <spillway/store/detail/recorder.hpp>
#include <spillway/store/detail/residency.hpp>

namespace spillway::detail {

/// Runs steps: records them, has them planned, and turns plans and hints into prefetches and
/// evictions. Nothing it does is needed for the right data. The store's lock covers every call.
template <class Residency>
class Director {
 public:
  /// Plans leave up to `slack_bytes` to transfers.
  Director(Catalog& catalog, Residency& residency, Meter& meter, std::uint64_t slack_bytes)
      : catalog_(catalog),
        residency_(residency),
        meter_(meter),
        slack_bytes_(slack_bytes),
        recorder_(meter) {}

  template <class Scheduler>
  void begin_step(std::string_view name, Scheduler& scheduler) {
    if (open_) {
      fail(Errc::busy, "step '", name, "': another step is open; finish it first");
    }
    auto found = phases_.find(name);
    if (found == phases_.end()) found = phases_.emplace(name, Phase{}).first;
    Phase& phase = found->second;
    const Phase::Conditions now{residency_.budget().usable_bytes(), meter_.reads.seconds_per_byte(),
                                meter_.writes.seconds_per_byte()};
    const bool plan = phase.needs_plan(now);
    if (plan) {
      std::vector<std::uint64_t> keys;
      const Trace recorded = trace_of(phase, keys);
      phase.adopt(std::move(keys), scheduler.plan(recorded, recorded.budget_bytes), now);
      ++meter_.totals.plans;
    }
    if (phase_ != nullptr) phase_->followed_by_itself = phase_ == &phase;
    const bool carry_on = phase_ == &phase && on_course_ && !plan && script_ == phase.script();
    const bool had_script = script_ != nullptr;
    phase_ = &phase;
    script_ = phase.script();
    if (!carry_on && (had_script || script_ != nullptr)) want_resident();
    if (script_ != nullptr) script_->restart(carry_on);
    meter_.totals.predicted_step_seconds = script_ != nullptr ? script_->plan().step_seconds() : 0;
    on_course_ = false;
    recorder_.begin(phase.latest());
    thread_ = std::this_thread::get_id();
    open_ = true;
    strayed_ = false;
  }

  void end_step(bool completed) {
    open_ = false;
    Recording* recording = recorder_.end();
    expire_hints(0);
    if (!completed) return;
    ++meter_.totals.steps;
    if (recording != nullptr) phase_->absorb(*recording);
    if (script_ == nullptr) return;
    const bool join = joins_free();
    script_->finish([&](const PlanAction& action) { act(action); });
    if (join) residency_.join_free();
    on_course_ = !strayed_;
    fetch_for_script();
  }

  Trace trace(std::string_view name) const {
    const auto found = phases_.find(name);
    if (found == phases_.end()) {
      fail(Errc::invalid_argument, "trace: no step named '", name, "' has been run");
    }
    std::vector<std::uint64_t> keys;
    return trace_of(found->second, keys);
  }

  /// Replaces the op times of a phase's latest step.
  void retime(std::string_view name, std::span<const double> op_seconds) {
    const auto found = phases_.find(name);
    if (found != phases_.end()) found->second.retime(op_seconds);
  }

  /// Something that the plan may count on is gone, so the next step checks all that it needs.
  void note_loss() {
    strayed_ = true;
    on_course_ = false;
  }

  bool follows_plan() const { return script_ != nullptr; }
  bool plan_moves_data() const { return follows_plan() && !script_->plan().actions().empty(); }

  bool on_step_thread() const { return open_ && thread_ == std::this_thread::get_id(); }
  Recorder& recorder() { return recorder_; }

  /// Notes the access to an entry that has just been pinned, and carries out the plan up to it.
  Recorder::Mark note_access(Entry& entry, Mode mode, bool record) {
    ++accesses_;
    expire_hints(hint_life_accesses);
    // What cannot be written out cannot be planned either: it counts as memory in other use.
    const bool plannable = residency_.can_write() || (mode == Mode::read && !entry.dirty());
    Recorder::Mark mark;
    if (record && plannable && on_step_thread()) {
      mark = recorder_.note_access(entry, mode);
      if (mark.step != 0 && entry.recorded_leases++ == 0) recorded_bytes_ += entry.footprint;
      const bool expected =
          script_ != nullptr &&
          script_->follow(entry.key, mode, [&](const PlanAction& action) { act(action); });
      if (script_ != nullptr && !expected) ++meter_.totals.off_plan_accesses, strayed_ = true;
      if (expected) entry.wanted = true;
    }
    if (!hints_.empty()) end_hint(entry, mark.step != 0 && script_ != nullptr);
    return mark;
  }

  void note_release(Entry& entry, Recorder::Mark mark) {
    if (mark.step == 0) return;
    if (--entry.recorded_leases == 0) recorded_bytes_ -= entry.footprint;
    recorder_.note_release(mark);
  }

  void note_discard(const Entry& entry) {
    if (on_step_thread()) recorder_.note_discard(entry);
  }

  /// Call when leases, reservations or hints have grown.
  void note_memory() {
    if (!open_) return;
    const Budget& budget = residency_.budget();
    const std::size_t unrecorded = budget.leased_bytes - recorded_bytes_;
    const std::size_t stuck = residency_.can_write() ? 0 : residency_.dirty_bytes();
    recorder_.note_other_bytes(budget.reservation_bytes + hinted_bytes_ +
                               std::max(unrecorded, stuck));
  }

  void hint(Entry& entry) {
    if (entry.wanted || entry.leased() || !residency_.prefetch(entry)) return;
    hints_.push_back({entry.id, entry.footprint, accesses_});
    hinted_bytes_ += entry.footprint;
    note_memory();
  }

  /// Starts the plan's fetches that are due and have room.
  void fetch_ahead() {
    if (open_ && script_ != nullptr) fetch_for_script();
  }

 private:
  /// A hinted entry is kept until it is used, the step ends, or this many accesses have passed.
  static constexpr std::uint64_t hint_life_accesses = 256;

  struct Hint {
    TensorId id;
    std::size_t footprint;
    std::uint64_t access;
  };

  Trace trace_of(const Phase& phase, std::vector<std::uint64_t>& keys) const {
    Trace trace = phase.latest().to_trace(residency_.budget().usable_bytes(), keys);
    trace.slack_bytes = std::min(slack_bytes_, trace.budget_bytes / 4);
    if (residency_.budget().kind == Budget::Kind::device) trace.link_index = device_link;
    trace.link = meter_.reads.points();
    trace.write_link = meter_.writes.points();
    if (trace.link.empty()) trace.link = trace.write_link;
    return trace;
  }

  Entry* entry_of(std::uint32_t tensor) const { return catalog_.with_key(script_->key_of(tensor)); }

  /// Makes what the plan holds between steps wanted, and everything else ordinary cache.
  void want_resident() {
    catalog_.for_each_entry([&](Entry& entry) {
      if (entry.wanted) residency_.set_wanted(entry, false);
    });
    if (script_ == nullptr) return;
    for (const std::uint32_t tensor : script_->plan().resident()) {
      if (Entry* entry = entry_of(tensor)) residency_.set_wanted(*entry, true);
    }
  }

  void act(const PlanAction& action) {
    for (const std::uint32_t tensor : action.write) {
      if (Entry* entry = entry_of(tensor)) residency_.write_back(*entry);
    }
    for (const std::uint32_t tensor : action.release) {
      if (Entry* entry = entry_of(tensor)) residency_.evict(*entry);
    }
  }

  /// A plan's first step leaves the room for transfers in scraps, between the tensors that it
  /// keeps. So it fetches nothing for the next step, and ends by joining that room into one piece.
  bool joins_free() const {
    return !script_->has_finished() && plan_moves_data() && residency_.can_join_free();
  }

  void fetch_for_script() {
    script_->fetch_due(phase_->followed_by_itself && !joins_free(), [&](std::uint64_t key) {
      Entry* entry = catalog_.with_key(key);
      return entry == nullptr || residency_.prefetch(*entry);
    });
  }

  void end_hint(Entry& entry, bool planned) {
    const auto hint =
        std::find_if(hints_.begin(), hints_.end(), [&](const Hint& h) { return h.id == entry.id; });
    if (hint == hints_.end()) return;
    entry.wanted = entry.wanted && planned;
    hinted_bytes_ -= hint->footprint;
    hints_.erase(hint);
  }

  void expire_hints(std::uint64_t life_accesses) {
    for (; !hints_.empty() && accesses_ - hints_.front().access >= life_accesses;
         hints_.pop_front()) {
      hinted_bytes_ -= hints_.front().footprint;
      if (Entry* entry = catalog_.try_get(hints_.front().id)) residency_.set_wanted(*entry, false);
    }
  }

  Catalog& catalog_;
  Residency& residency_;
  Meter& meter_;
  std::uint64_t slack_bytes_;
  Recorder recorder_;
  std::map<std::string, Phase, std::less<>> phases_;
  Phase* phase_ = nullptr;  ///< Of the open step, or else the last one. So is the script.
  Script* script_ = nullptr;
  std::thread::id thread_;
  bool open_ = false;
  bool strayed_ = false;
  bool on_course_ = false;  ///< The last step ended as its script said.
  std::size_t recorded_bytes_ = 0;
  std::deque<Hint> hints_;
  std::size_t hinted_bytes_ = 0;
  std::uint64_t accesses_ = 0;
};

}  // namespace spillway::detail
