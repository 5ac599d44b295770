// What the benchmarks against bare MPI share.
#pragma once

#include <cstdio>
#include <functional>
#include <string>
#include <vector>

#include <spillway/comm/mpi_comm.hpp>
#include <spillway/shard/cut.hpp>

#include "../measure.hpp"
#include "gpt2_shapes.hpp"

namespace bench {

/// A parameter in f32, cut by rows over the ranks, with the bare calls that move it.
struct CutParameter {
  CutParameter(const spillway::Shape& whole, const spillway::MpiComm& comm)
      : shape(whole), rank(static_cast<std::size_t>(comm.rank())) {
    for (int part = 0; part < comm.size(); ++part) {
      const spillway::IndexRange rows = spillway::cut(shape[0], comm.size(), part);
      offsets.push_back(static_cast<int>(rows.begin * shape.elements(1)));
      counts.push_back(static_cast<int>(rows.size() * shape.elements(1)));
      part_bytes.push_back(spillway::DType::f32.bytes(counts.back()));
    }
  }

  std::size_t size_bytes() const { return spillway::DType::f32.bytes(shape.elements()); }
  void bare_gather(const void* own, void* full) const {
    MPI_Allgatherv(own, counts[rank], MPI_FLOAT, full, counts.data(), offsets.data(), MPI_FLOAT,
                   MPI_COMM_WORLD);
  }
  void bare_reduce(const void* full, void* own) const {
    MPI_Reduce_scatter(full, own, counts.data(), MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  }

  spillway::Shape shape;
  std::size_t rank;
  std::vector<int> counts;
  std::vector<int> offsets;
  std::vector<std::size_t> part_bytes;
};

struct Contender {
  std::string name;
  std::function<void()> pass;  ///< Over all the parameters.
  std::vector<double> seconds{};
};

/// Interleaves the contenders. The first `warm_up` passes are not counted.
inline void time_in_turns(std::vector<Contender>& contenders, int warm_up, int passes) {
  for (int pass = -warm_up; pass < passes; ++pass) {
    for (Contender& contender : contenders) {
      MPI_Barrier(MPI_COMM_WORLD);
      const double seconds = seconds_of([&] {
        contender.pass();
        MPI_Barrier(MPI_COMM_WORLD);
      });
      if (pass >= 0) contender.seconds.push_back(seconds);
    }
  }
}

/// Prints the medians of the contenders, the first of which is bare MPI. Returns whether all
/// reached 0.9 of its speed.
inline bool race(const spillway::MpiComm& comm, std::vector<Contender> contenders, int warm_up,
                 int passes) {
  time_in_turns(contenders, warm_up, passes);
  bool met = true;
  for (const Contender& contender : contenders) {
    const double share = median(contenders.front().seconds) / median(contender.seconds);
    const bool missed = share < 0.9;
    met = met && !missed;
    if (comm.rank() != 0) continue;
    std::printf("%-36s %7.1f ms  %.2f of bare MPI's speed%s\n", contender.name.c_str(),
                median(contender.seconds) * 1e3, share, missed ? ", below the target of 0.9" : "");
  }
  return met;
}

/// `run(gathers, reductions)` returns whether the targets were met. An argument, `gather` or
/// `reduce`, leaves out the other half.
template <class Run>
int race_main(int argc, char** argv, Run run) {
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
  const std::string_view only = argc > 1 ? argv[1] : "";
  bool met = false;
  try {
    met = run(only != "reduce", only != "gather");
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
  }
  MPI_Finalize();
  return met ? 0 : 1;
}

}  // namespace bench
