// All-gathers and reduce-scatters every parameter of GPT-2 small, against bare MPI on the same
// bytes. Usage: mpirun -n 2 bench-collectives [gather|reduce]
#include <cstring>
#include <memory>

#include <spillway/accel/cpu_accelerator.hpp>

#include "race.hpp"

namespace {

using namespace spillway;

struct Parameter : bench::CutParameter {
  std::span<std::byte> full{};
  std::span<std::byte> reduced{};
};

bool run(bool gathers, bool reductions) {
  const MpiComm comm(MPI_COMM_WORLD);
  std::vector<Parameter> parameters;
  std::size_t total = 0;
  for (const Shape& shape : gpt2_shapes()) {
    total += parameters.emplace_back(Parameter{{shape, comm}}).size_bytes();
  }
  const auto memory =
      std::make_shared<CpuAccelerator::Buffer>(CpuAccelerator().allocate({.bytes = 2 * total}));
  std::memset(memory->data(), 0, memory->size());
  for (std::byte* next = memory->data(); Parameter & p : parameters) {
    p.full = {next, p.size_bytes()};
    p.reduced = {next + total, p.part_bytes[p.rank]};
    next += p.size_bytes();
  }

  const auto each = [&](auto move) {
    return [&parameters, move] { std::for_each(parameters.begin(), parameters.end(), move); };
  };
  const auto bare_gather =
      each([](const Parameter& p) { p.bare_gather(MPI_IN_PLACE, p.full.data()); });
  const auto bare_reduce =
      each([](const Parameter& p) { p.bare_reduce(p.full.data(), p.reduced.data()); });
  const auto gather = [&](const std::shared_ptr<const void>& owner) {
    return each([&comm, owner](const Parameter& p) {
      const GatherBuffer buffer{p.full, p.part_bytes};
      comm.wait(comm.all_gather({.buffers = {&buffer, 1}, .owner = owner}));
    });
  };
  const auto reduce = [&](const std::shared_ptr<const void>& owner) {
    return each([&comm, owner](const Parameter& p) {
      comm.wait(comm.reduce_scatter(
          {.input = p.full, .output = p.reduced, .part_bytes = p.part_bytes, .owner = owner}));
    });
  };
  const bool gathered = !gathers || bench::race(comm,
                                                {{"MPI_Allgatherv", bare_gather},
                                                 {"all_gather, no owner", gather({})},
                                                 {"all_gather, with an owner", gather(memory)}},
                                                1, 15);
  const bool reduced =
      !reductions || bench::race(comm,
                                 {{"MPI_Reduce_scatter", bare_reduce},
                                  {"reduce_scatter, no owner", reduce({})},
                                  {"reduce_scatter, with an owner", reduce(memory)}},
                                 1, 7);
  return gathered && reduced;
}

}  // namespace

int main(int argc, char** argv) { return bench::race_main(argc, argv, run); }
