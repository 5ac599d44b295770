// The ranks that a test runs on: those of mpirun, or this process alone in a build without MPI.
//
// Every rank runs every test case, in one order. Tag those that call `world()` with [ranks].
#pragma once

#include <csignal>
#include <optional>
#include <string>

#include <spillway/comm/single_process.hpp>
#ifdef SPILLWAY_TEST_WITH_MPI
#include <spillway/comm/mpi_comm.hpp>
#endif

#include "support/test.hpp"

namespace spillway::test {

#ifdef SPILLWAY_TEST_WITH_MPI
using World = MpiComm;

/// MPI starts on the first call and ends with the process, so Catch2's own main serves.
inline const World& world() {
  struct Session {
    World comm;
    ~Session() { MPI_Finalize(); }
  };
  static const Session session{[] {
    int provided = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided);
    return World(MPI_COMM_WORLD, {.timeout_seconds = 600});
  }()};
  return session.comm;
}
#else
using World = SingleProcess;

inline const World& world() {
  static const World comm;
  return comm;
}
#endif

/// Kills this rank. The scripts look for its last words, since any failure ends a job.
inline void die() {
  std::puts("this rank dies now");
  std::fflush(stdout);
  std::raise(SIGKILL);
}

/// Says it once, not on every rank.
inline void report_skip_once(const std::string& reason) {
  if (world().rank() == 0) report_skip(reason.c_str());
}

/// A group of the first `count` ranks, and nothing on the others. Collective over the world. If
/// there are too few ranks, it says so and gives nothing on any.
inline std::optional<World> first_ranks(int count) {
  if (count > world().size()) {
    report_skip_once(detail::concat("what needs ", count, " ranks: there are ", world().size()));
    return std::nullopt;
  }
  const bool member = world().rank() < count;
  World group = world().split({.color = member ? 0 : 1});
  return member ? std::optional(group) : std::nullopt;
}

}  // namespace spillway::test
