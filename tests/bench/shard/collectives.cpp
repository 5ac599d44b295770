// All-gathers and reduce-scatters every parameter of GPT-2 small, against bare MPI on the same
// bytes. Usage: mpirun -n 2 bench-collectives [SCRATCH_SIZE]
#include <algorithm>
#include <cstdio>
#include <cstring>
#include <functional>
#include <memory>
#include <vector>

#include <spillway/accel/cpu_accelerator.hpp>
#include <spillway/comm/mpi_comm.hpp>

#include "gpt2_shapes.hpp"

namespace {

using namespace spillway;

struct Parameter {
  std::span<std::byte> full;
  std::span<std::byte> reduced;
  std::vector<std::size_t> part_bytes;
  std::vector<int> counts;
  std::vector<int> offsets;
};

struct Contender {
  const char* name;
  std::function<void(const Parameter&)> run;
  std::vector<double> seconds{};
};

/// Interleaves the contenders, the first of which is the baseline. Returns the last one's share.
double race(const char* title, std::vector<Contender> contenders,
            const std::vector<Parameter>& parameters, bool print) {
  for (int repeat = 0; repeat < 7; ++repeat) {
    for (Contender& contender : contenders) {
      MPI_Barrier(MPI_COMM_WORLD);
      const Timer timer;
      for (const Parameter& parameter : parameters) contender.run(parameter);
      MPI_Barrier(MPI_COMM_WORLD);
      contender.seconds.push_back(timer.seconds());
    }
  }
  double share = 0;
  for (Contender& contender : contenders) {
    std::sort(contender.seconds.begin(), contender.seconds.end());
    share = contenders.front().seconds[3] / contender.seconds[3];
    if (!print) continue;
    std::printf("%-15s %-24s %7.1f ms  %.2f of bare MPI's speed\n", title, contender.name,
                contender.seconds[3] * 1e3, share);
  }
  return share;
}

bool run(const MpiOptions& options) {
  const MpiComm comm(MPI_COMM_WORLD, options);
  const std::vector<Shape> shapes = gpt2_shapes();
  std::size_t total = 0;
  for (const Shape& shape : shapes) total += DType::f32.bytes(shape.elements());
  const auto memory =
      std::make_shared<CpuAccelerator::Buffer>(CpuAccelerator().allocate({.bytes = 2 * total}));
  std::memset(memory->data(), 0, memory->size());

  std::vector<Parameter> parameters;
  std::byte* next = memory->data();
  for (const Shape& shape : shapes) {
    Parameter& parameter = parameters.emplace_back();
    const std::int64_t step = (shape[0] + comm.size() - 1) / comm.size();
    for (int rank = 0; rank < comm.size(); ++rank) {
      const std::int64_t begin = std::min(rank * step, shape[0]) * shape.elements(1);
      const std::int64_t end = std::min((rank + 1) * step, shape[0]) * shape.elements(1);
      parameter.offsets.push_back(static_cast<int>(begin));
      parameter.counts.push_back(static_cast<int>(end - begin));
      parameter.part_bytes.push_back(DType::f32.bytes(end - begin));
    }
    parameter.full = {next, DType::f32.bytes(shape.elements())};
    parameter.reduced = {next + total, parameter.part_bytes[static_cast<std::size_t>(comm.rank())]};
    next += parameter.full.size();
  }

  const auto bare_gather = [](const Parameter& p) {
    MPI_Allgatherv(MPI_IN_PLACE, 0, MPI_FLOAT, p.full.data(), p.counts.data(), p.offsets.data(),
                   MPI_FLOAT, MPI_COMM_WORLD);
  };
  const auto bare_reduce = [](const Parameter& p) {
    MPI_Reduce_scatter(p.full.data(), p.reduced.data(), p.counts.data(), MPI_FLOAT, MPI_SUM,
                       MPI_COMM_WORLD);
  };
  const auto gather = [&](const std::shared_ptr<const void>& owner) {
    return [&comm, owner](const Parameter& p) {
      const GatherBuffer buffer{p.full, p.part_bytes};
      comm.wait(comm.all_gather({.buffers = {&buffer, 1}, .owner = owner}));
    };
  };
  const auto reduce = [&](const std::shared_ptr<const void>& owner) {
    return [&comm, owner](const Parameter& p) {
      comm.wait(comm.reduce_scatter(
          {.input = p.full, .output = p.reduced, .part_bytes = p.part_bytes, .owner = owner}));
    };
  };
  const double gather_share = race("all-gather",
                                   {{"MPI_Allgatherv", bare_gather},
                                    {"no owner", gather({})},
                                    {"with an owner", gather(memory)}},
                                   parameters, comm.rank() == 0);
  const double reduce_share = race("reduce-scatter",
                                   {{"MPI_Reduce_scatter", bare_reduce},
                                    {"no owner", reduce({})},
                                    {"with an owner", reduce(memory)}},
                                   parameters, comm.rank() == 0);
  return std::min(gather_share, reduce_share) >= 0.9;
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  bool met = false;
  try {
    met = run({.scratch_bytes = argc > 1 ? parse_bytes(argv[1]) : MpiOptions().scratch_bytes});
    if (!met) std::puts("below the target of 0.9 with an owner");
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
  }
  MPI_Finalize();
  return met ? 0 : 1;
}
