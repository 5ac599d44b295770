// Keeps one rank's failure in a collective call from leaving the others to wait for their timeouts.
#pragma once

#include <exception>

#include <spillway/comm/communicator.hpp>
#include <spillway/core/error.hpp>

namespace spillway::detail {

/// Runs the checks with which a call begins, and communicates only if they throw. It then starts a
/// collective that is named for the error, and does not wait for it. If every rank has the same
/// error, the communicator goes on. If not, the others get a `mismatch` that quotes it.
template <Communicator Comm, class Check>
auto check_or_tell(const Comm& comm, Check check) {
  try {
    return check();
  } catch (const Error& error) {
    try {
      static_cast<void>(comm.all_gather({.label = concat("refused: ", error.what())}));
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the others know of that failure.
    }
    throw;
  }
}

/// Runs work that uses `comm`, and abandons it if this rank cannot finish.
template <Communicator Comm, class Work>
auto run_or_abandon(const Comm& comm, Work work) {
  try {
    return work();
  } catch (const std::exception& error) {
    comm.abandon(error.what());
    throw;
  }
}

}  // namespace spillway::detail
