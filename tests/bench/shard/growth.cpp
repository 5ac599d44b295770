// Times work that must grow in step with its input, at one size and at 8 times that.
// Usage: mpirun -n 2 bench-growth
#include <cstring>

#include <spillway/shard/dtensor.hpp>

#include "race.hpp"

namespace {

using namespace spillway;

/// `make(size)` gives the work. Returns whether it took at most 12 times as long.
template <class Make>
bool grows_in_step(const MpiComm& comm, const char* name, int size, Make make) {
  std::vector<bench::Contender> sizes{{"less", make(size)}, {"more", make(8 * size)}};
  bench::time_in_turns(sizes, 1, 9);
  const double more = bench::median(sizes[1].seconds);
  const double ratio = more / bench::median(sizes[0].seconds);
  if (comm.rank() == 0) {
    std::printf("%d, then %d %s: %.1f times, to %.2f ms (target: 8)\n", size, 8 * size, name, ratio,
                more * 1e3);
  }
  return ratio <= 12;
}

bool run(bool, bool) {
  const MpiComm comm(MPI_COMM_WORLD);
  const DeviceMesh mesh(comm, {comm.size(), 1});
  const bool pieces = grows_in_step(comm, "pieces kept by a redistribute", 1000, [&](int count) {
    const DenseTensor full = DenseTensor::allocate(DType::f32, {count * comm.size(), 4});
    std::memset(full.view.data(), 0, full.view.size_bytes());
    const StridedShard strided{0, count};
    const auto tensor = DTensor<MpiComm>::distribute(full.view, mesh, {strided, Replicate{}});
    return [=] { tensor.redistribute({strided, Shard{1}}); };
  });
  const bool queue = grows_in_step(comm, "queued all-gathers", 2000, [&](int count) {
    return [&comm, count] {
      std::vector<std::size_t> parts(static_cast<std::size_t>(comm.size()));
      parts[0] = sizeof(int);
      std::vector<int> values(static_cast<std::size_t>(count));
      CommTicket last;
      for (int& value : values) {
        const GatherBuffer buffer{std::as_writable_bytes(std::span(&value, 1)), parts};
        last = comm.all_gather({.buffers = {&buffer, 1}});
      }
      comm.wait(last);
    };
  });
  return pieces && queue;
}

}  // namespace

int main(int argc, char** argv) { return bench::race_main(argc, argv, run); }
