// Defines no symbol of NCCL's, so that it links beside the real library too.
#include <utility>

#include "support/fake_nccl/state.hpp"

namespace spillway::test::fake_nccl {

State& state() {
  static auto* const only = new State;  // Static communicators use it after main.
  return *only;
}

void reset(const Behaviour& behaviour) {
  const std::lock_guard lock(state().mutex);
  state().behaviour = behaviour;
  state().planned_result = ncclSuccess;
  state().group_fault = {};
  state().late_group = 0;
  state().calls.clear();
}

void fail_call(std::size_t skipped, ncclResult_t result) {
  const std::lock_guard lock(state().mutex);
  state().calls_to_skip = skipped;
  state().planned_result = result;
}

bool fault_is_pending() {
  const std::lock_guard lock(state().mutex);
  return state().planned_result != ncclSuccess;
}

void fail_next_group(ncclResult_t result, bool hangs) {
  const std::lock_guard lock(state().mutex);
  state().group_fault = {result, hangs};
}

void launch_late(std::size_t skipped) {
  const std::lock_guard lock(state().mutex);
  state().late_group = skipped + 1;
}

std::size_t calls_of(std::string_view function) {
  const std::lock_guard lock(state().mutex);
  const auto found = state().calls.find(function);
  return found == state().calls.end() ? 0 : found->second;
}

std::size_t live_communicators() { return state().live_communicators; }

std::vector<std::string> take_misuses() {
  const std::lock_guard lock(state().mutex);
  return std::exchange(state().misuses, {});
}

}  // namespace spillway::test::fake_nccl
