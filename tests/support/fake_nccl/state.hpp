// What control.hpp steers, and the double's C interface obeys.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <mutex>

#include "support/fake_nccl/control.hpp"

namespace spillway::test::fake_nccl {

struct GroupFault {
  ncclResult_t result = ncclSuccess;
  bool hangs = false;
};

struct State {
  std::mutex mutex;
  Behaviour behaviour;
  std::size_t calls_to_skip = 0;
  ncclResult_t planned_result = ncclSuccess;
  GroupFault group_fault;
  std::size_t late_group = 0;  ///< Counted from now, and from 1.
  std::map<std::string, std::size_t, std::less<>> calls;
  std::vector<std::string> misuses;
  std::atomic<std::size_t> live_communicators = 0;
};

State& state();

}  // namespace spillway::test::fake_nccl
