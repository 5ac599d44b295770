// Counts and refuses allocations, in a program that links allocations.cpp.
#pragma once

#include <atomic>
#include <cstddef>

namespace spillway::test {

inline thread_local bool on_test_thread = false;
/// Whether it is the test's own thread whose allocations are counted, or the others'.
inline std::atomic<bool> counting_test_thread = false;
inline std::atomic<std::size_t> allocations = 0;
/// Those in this range are refused.
inline std::atomic<std::size_t> first_refused = 0;
inline std::atomic<std::size_t> end_of_refused = 0;

}  // namespace spillway::test
