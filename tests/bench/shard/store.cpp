// Reads every parameter of GPT-2 small from a sharded store and accumulates a gradient for each,
// against bare MPI doing the same from the same shards.
// Usage: mpirun -n 2 bench-sharded-store [GATHER_SIZE]
#include <algorithm>
#include <cstdio>
#include <cstring>
#include <functional>
#include <vector>

#include <spillway/comm/mpi_comm.hpp>
#include <spillway/store/fully_shard.hpp>

#include "gpt2_shapes.hpp"

namespace {

using namespace spillway;

struct Parameter {
  Shape shape;
  TensorId weights;
  TensorId gradient;
  std::vector<int> counts{};
  std::vector<int> offsets{};
};

struct Contender {
  const char* name;
  std::function<void(const Parameter&)> run;
  std::vector<double> seconds{};
};

/// Interleaves the contenders, the first of which is the baseline. Returns the last one's share.
double race(const char* title, std::vector<Contender> contenders, ShardedStore<MpiComm>& store,
            const std::vector<Parameter>& parameters, bool print) {
  for (int repeat = 0; repeat < 9; ++repeat) {
    for (Contender& contender : contenders) {
      MPI_Barrier(MPI_COMM_WORLD);
      const Timer timer;
      {
        const auto step = store.step(detail::concat(title, contender.name));
        for (const Parameter& parameter : parameters) contender.run(parameter);
      }
      MPI_Barrier(MPI_COMM_WORLD);
      if (repeat >= 2) contender.seconds.push_back(timer.seconds());  // After the plan is made.
    }
  }
  double share = 0;
  for (Contender& contender : contenders) {
    std::sort(contender.seconds.begin(), contender.seconds.end());
    share = contenders.front().seconds[3] / contender.seconds[3];
    if (!print) continue;
    std::printf("%-15s %-20s %7.1f ms  %.2f of bare MPI's speed\n", title, contender.name,
                contender.seconds[3] * 1e3, share);
  }
  return share;
}

bool run(std::size_t gather_bytes) {
  const MpiComm comm(MPI_COMM_WORLD);
  const auto own = static_cast<std::size_t>(comm.rank());
  ShardedStore<MpiComm> store({.budget = unlimited},
                              FullyShard(comm, {.gather_bytes = gather_bytes}));
  std::vector<Parameter> parameters;
  std::int64_t largest = 0;
  for (const Shape& shape : gpt2_shapes()) {
    const auto create = [&](char kind) {
      const TensorId id = store.create(detail::concat(kind, parameters.size()), DType::f32, shape);
      static_cast<void>(store.update(store.local(id)));
      return id;
    };
    Parameter parameter{shape, create('w'), create('g')};
    for (int rank = 0; rank < comm.size(); ++rank) {
      const IndexRange rows = cut(shape[0], comm.size(), rank);
      parameter.offsets.push_back(static_cast<int>(rows.begin * shape.elements(1)));
      parameter.counts.push_back(static_cast<int>(rows.size() * shape.elements(1)));
    }
    parameters.push_back(parameter);
    largest = std::max(largest, shape.elements());
  }
  const auto full = CpuAccelerator().allocate({.bytes = DType::f32.bytes(largest)});
  std::memset(full.data(), 0, full.size());

  const auto bare_gather = [&](const Parameter& p) {
    const auto shard = store.read(store.local(p.weights));
    MPI_Allgatherv(shard.bytes().data(), p.counts[own], MPI_FLOAT, full.data(), p.counts.data(),
                   p.offsets.data(), MPI_FLOAT, MPI_COMM_WORLD);
  };
  const auto read = [&](const Parameter& p) {
    static_cast<void>(store.read(p.weights));
    // As an optimizer would, so that every step has to gather all of it again.
    static_cast<void>(store.update(store.local(p.weights)));
  };
  const auto bare_reduce = [&](const Parameter& p) {
    const auto shard = store.overwrite(store.local(p.gradient));
    MPI_Reduce_scatter(full.data(), shard.bytes().data(), p.counts.data(), MPI_FLOAT, MPI_SUM,
                       MPI_COMM_WORLD);
  };
  const auto accumulate = [&](const Parameter& p) {
    store.accumulate(p.gradient, {full.data(), DType::f32, p.shape}, ReduceOp::sum);
  };
  const double gather_share = race("all-gather", {{"MPI_Allgatherv", bare_gather}, {"read", read}},
                                   store, parameters, own == 0);
  const double reduce_share =
      race("reduce-scatter", {{"MPI_Reduce_scatter", bare_reduce}, {"accumulate", accumulate}},
           store, parameters, own == 0);
  return std::min(gather_share, reduce_share) >= 0.9;
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  bool met = false;
  try {
    met = run(argc > 1 ? parse_bytes(argv[1]) : 0);
    if (!met) std::puts("below the target of 0.9");
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
  }
  MPI_Finalize();
  return met ? 0 : 1;
}
