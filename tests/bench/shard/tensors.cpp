// Times redistribute, sync_module_states, state_dict and recursive_to on one model, each beside the
// bare MPI call or the memcpy that moves the same bytes. Prints milliseconds as JSON.
// Usage: mpirun -n 2 bench-tensors small|large|gpt2
#include <cstring>

#include <spillway/accel/cpu_accelerator.hpp>
#include <spillway/shard/dtensor.hpp>
#include <spillway/tree/recursive_to.hpp>
#include <spillway/tree/sync.hpp>

#include "../print.hpp"
#include "race.hpp"

namespace {

using namespace spillway;
using Distributed = DTensor<MpiComm>;

struct Layer {
  BOOST_HANA_DEFINE_STRUCT(Layer, (DenseTensor, weight));
};

/// Host memory under a device's name, so that recursive_to has to copy.
struct SecondMemory : CpuAccelerator {
  Device device() const { return {DeviceKind::cuda, 0}; }
};

std::vector<Shape> shapes_of(std::string_view model) {
  if (model == "small") return std::vector<Shape>(1000, {32, 32});
  if (model == "large") return std::vector<Shape>(4, {4096, 4096});
  if (model == "gpt2") return gpt2_shapes();
  throw std::runtime_error("name a model: small, large or gpt2");
}

void run(const std::vector<Shape>& shapes) {
  const MpiComm comm(MPI_COMM_WORLD);
  const DeviceMesh mesh(comm, {comm.size()});
  std::vector<Layer> model;
  std::vector<bench::CutParameter> cuts;
  std::vector<Distributed> terms;
  std::vector<Distributed> replicas;
  std::vector<Distributed> rows;
  for (const Shape& shape : shapes) {
    const DenseTensor whole = DenseTensor::allocate(DType::f32, shape);
    std::memset(whole.view.data(), 0, whole.view.size_bytes());
    model.push_back({whole});
    cuts.emplace_back(shape, comm);
    terms.push_back(Distributed::from_local(whole, mesh, {Partial{}}, shape));
    replicas.push_back(Distributed::from_local(whole, mesh, {Replicate{}}, shape));
    rows.push_back(replicas.back().redistribute({Shard{0}}));
  }

  const auto redistribute = [](const std::vector<Distributed>& tensors, Placement to) {
    return [&tensors, to] {
      for (const Distributed& tensor : tensors) tensor.redistribute({to});
    };
  };
  // Like the call that it stands beside, it puts each result in new memory.
  using Cut = const bench::CutParameter&;
  const auto bare = [&](bool whole, auto move) {
    return [&, whole, move] {
      for (std::size_t i = 0; i < model.size(); ++i) {
        const Shape shape{whole ? shapes[i].elements() : cuts[i].counts[0]};
        move(cuts[i], model[i].weight.view.data(), DenseTensor::allocate(DType::f32, shape).view);
      }
    };
  };
  const auto gather = [](Cut cut, const void* from, const TensorView& to) {
    cut.bare_gather(from, to.data());
  };
  const auto scatter = [](Cut cut, const void* from, const TensorView& to) {
    cut.bare_reduce(from, to.data());
  };
  const auto reduce = [](Cut, const void* from, const TensorView& to) {
    MPI_Allreduce(from, to.data(), static_cast<int>(to.shape()[0]), MPI_FLOAT, MPI_SUM,
                  MPI_COMM_WORLD);
  };
  const auto exchange = [&](Cut cut, const void* from, const TensorView& to) {
    const int each = cut.counts[0] / comm.size();
    MPI_Alltoall(from, each, MPI_FLOAT, to.data(), each, MPI_FLOAT, MPI_COMM_WORLD);
  };
  const auto copy = [](Cut, const void* from, const TensorView& to) {
    std::memcpy(to.data(), from, to.size_bytes());
  };
  const auto broadcast_all = [&] {
    for (const Layer& layer : model) {
      const TensorView& view = layer.weight.view;
      MPI_Bcast(view.data(), static_cast<int>(view.size_bytes()), MPI_BYTE, 0, MPI_COMM_WORLD);
    }
  };
  const SecondMemory device;
  const auto copy_all = [&] {
    std::vector<CpuAccelerator::Buffer> copies;
    for (const Layer& layer : model) {
      const TensorView& view = layer.weight.view;
      copies.push_back(device.allocate({.bytes = view.size_bytes()}));
      std::memcpy(copies.back().data(), view.data(), view.size_bytes());
    }
  };
  std::vector<bench::Contender> contenders{
      {"rows to whole", redistribute(rows, Replicate{})},
      {"bare rows to whole", bare(true, gather)},
      {"terms to rows", redistribute(terms, Shard{0})},
      {"bare terms to rows", bare(false, scatter)},
      {"terms to whole", redistribute(terms, Replicate{})},
      {"bare terms to whole", bare(true, reduce)},
      {"rows to columns", redistribute(rows, Shard{-1})},
      {"bare rows to columns", bare(false, exchange)},
      {"whole to columns", redistribute(replicas, Shard{-1})},
      {"bare whole to columns", bare(false, copy)},
      {"sync_module_states", [&] { sync_module_states(comm, state_dict(model)); }},
      {"bare sync_module_states", broadcast_all},
      {"state_dict", [&] { state_dict(model); }},
      {"recursive_to, in place", [&] { recursive_to(device, model, Device()); }},
      {"recursive_to, copying", [&] { recursive_to(device, model, device.device()); }},
      {"bare recursive_to, copying", copy_all}};
  bench::time_in_turns(contenders, 1, 5);

  nlohmann::ordered_json figures;
  for (const auto& one : contenders) figures[one.name] = bench::median(one.seconds) * 1e3;
  if (comm.rank() == 0) bench::print(figures);
}

}  // namespace

int main(int argc, char** argv) {
  return bench::race_main(argc, argv, [&](bool, bool) {
    run(shapes_of(argc > 1 ? argv[1] : ""));
    return true;
  });
}
