// What the benchmarks measure with.
#pragma once

#include <malloc.h>
#include <sys/resource.h>

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <string>
#include <vector>

#include <spillway/core/timer.hpp>

namespace bench {

inline double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

template <class Work>
double seconds_of(Work&& work) {
  const spillway::Timer timer;
  work();
  return timer.seconds();
}

/// Of all the process's threads, the kernel's workers among them.
inline double cpu_seconds() {
  rusage usage{};
  ::getrusage(RUSAGE_SELF, &usage);
  return static_cast<double>(usage.ru_utime.tv_sec + usage.ru_stime.tv_sec) +
         static_cast<double>(usage.ru_utime.tv_usec + usage.ru_stime.tv_usec) / 1e6;
}

inline double heap_bytes() {
  const auto heap = ::mallinfo2();
  return static_cast<double>(heap.uordblks + heap.hblkhd);
}

/// The number after `label` in a file such as /proc/self/io.
inline double proc_figure(const char* path, const std::string& label) {
  std::ifstream in(path);
  for (std::string word; in >> word && word != label;) {
  }
  double figure = 0;
  in >> figure;
  return figure;
}

}  // namespace bench
