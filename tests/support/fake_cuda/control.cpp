// The double's counts, planned failures and dropped waits.
#include <dlfcn.h>
#include <execinfo.h>

#include <algorithm>
#include <array>
#include <cstdio>

#include <spillway/core/error.hpp>

#include "support/fake_cuda/machine.hpp"

namespace spillway::test::fake_cuda {
namespace {

std::string describe(const std::vector<void*>& frames) {
  Dl_info module{};
  if (::dladdr(frames.front(), &module) == 0) return "unknown";
  std::string text = module.dli_fname;
  for (const void* const frame : frames) {
    std::array<char, 24> offset{};
    std::snprintf(offset.data(), offset.size(), " %#tx",
                  static_cast<const char*>(frame) - static_cast<char*>(module.dli_fbase) - 1);
    text += offset.data();
  }
  return text;
}

}  // namespace

Machine& machine() {
  static auto* const only = new Machine;
  return *only;
}

ThreadState& this_thread() {
  thread_local ThreadState state;
  return state;
}

void Machine::fault(std::string text) {
  if (faults.size() < 20) faults.push_back(std::move(text));
}

cudaError_t Machine::enter(const char* name) {
  ++calls[name];
  ++calls[""];
  if (this_thread().operation != nullptr) {
    fault(detail::concat(name, " was called from a stream's own work"));
    return cudaErrorNotPermitted;
  }
  if (options.devices == 0) return cudaErrorNoDevice;
  cudaError_t error = sticky_error;
  for (Failure& failure : failures) {
    if (failure.nth == 0 || (!failure.call.empty() && failure.call != name)) continue;
    if (--failure.nth != 0) continue;
    failed = true;
    error = failure.error;
    if (failure.sticky) sticky_error = error;
  }
  return error;
}

bool Machine::drops_wait(const char* call, void* from) {
  std::array<void*, 12> stack{};
  const auto end = stack.begin() + ::backtrace(stack.data(), stack.size());
  const auto caller = std::find(stack.begin(), end, from);
  const std::vector<void*> frames{from, end - caller > 1 ? caller[1] : from};
  const auto [site, is_new] = sites.try_emplace(frames);
  if (is_new) site->second = {sites.size(), call, describe(frames)};
  seen_sites.insert(site->second.id);
  return dropped_waits.contains(++counts.waits) || dropped_sites.contains(site->second.id);
}

void reset(const Options& options) {
  Machine& m = machine();
  Lock lock(m.mutex);
  m.finish_device(lock, -1);
  m.forget_dead_streams();
  m.options = options;
  m.counts = {.device_bytes = m.counts.device_bytes,
              .peak_device_bytes = m.counts.device_bytes,
              .pinned_bytes = m.counts.pinned_bytes,
              .peak_pinned_bytes = m.counts.pinned_bytes,
              .live_handles = m.counts.live_handles};
  m.calls.clear();
  m.faults.clear();
  m.failures.clear();
  m.failed = false;
  m.sticky_error = cudaSuccess;
  m.seen_sites.clear();
  m.dropped_sites.clear();
  m.dropped_waits.clear();
  m.first_stream = m.queues_made;
  this_thread() = {};
}

std::size_t pinnings_here() { return this_thread().pinnings; }

void finish() {
  Lock lock(machine().mutex);
  machine().finish_device(lock, -1);
}

Counts counts() {
  const Lock lock(machine().mutex);
  return machine().counts;
}

std::size_t calls(std::string_view name) {
  const Lock lock(machine().mutex);
  return machine().calls[std::string(name)];
}

std::vector<std::string> faults() {
  const Lock lock(machine().mutex);
  return machine().faults;
}

void fail(const Failure& failure) {
  const Lock lock(machine().mutex);
  machine().failures.push_back(failure);
}

bool has_failed() {
  const Lock lock(machine().mutex);
  return machine().failed;
}

std::vector<WaitSite> wait_sites() {
  const Lock lock(machine().mutex);
  std::vector<WaitSite> seen;
  for (const auto& [frames, site] : machine().sites) {
    if (machine().seen_sites.contains(site.id)) seen.push_back(site);
  }
  return seen;
}

void drop_waits_from(const WaitSite& site) {
  const Lock lock(machine().mutex);
  machine().dropped_sites.insert(site.id);
}

void drop_wait(std::size_t nth) {
  const Lock lock(machine().mutex);
  machine().dropped_waits.insert(machine().counts.waits + nth);
}

}  // namespace spillway::test::fake_cuda
