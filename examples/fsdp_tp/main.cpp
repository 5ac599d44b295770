// Trains an MLP block on an FSDP x TP mesh, and resumes it on any other:
//
//   mpirun -n 4 spillway-fsdp-tp --tp 2 --steps 20 --dir mlp
//   mpirun -n 3 spillway-fsdp-tp --tp 1 --steps 40 --dir mlp
//
// Tensor parallelism gives each TP rank some of the hidden units. What that leaves of each weight
// lives in a store that is sharded over the data-parallel ranks.
#include <cmath>
#include <cstdio>

#include <spillway/checkpoint/sharded.hpp>
#include <spillway/comm/mpi_comm.hpp>
#include <spillway/core/eigen.hpp>
#include <spillway/optim/all_ranks.hpp>
#include <spillway/store/fully_shard.hpp>

#include "common/command_line.hpp"

namespace {

using namespace spillway;
using Matrix = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

constexpr std::int64_t width = 16;
constexpr std::int64_t hidden = 50;
constexpr std::int64_t batch = 24;

/// A box of an endless matrix of scattered values, so that every mesh starts from the same ones.
Matrix scattered(std::int64_t seed, const Box& box) {
  return Matrix::NullaryExpr(
      box.sizes[0], box.sizes[1], [&](std::int64_t row, std::int64_t column) {
        const auto at =
            static_cast<double>((box.offsets[0] + row) * 97 + box.offsets[1] + column + seed);
        return static_cast<float>(std::sin(at * at));
      });
}

void train(const MpiComm& world, int tp, std::uint32_t last_step,
           const std::filesystem::path& dir) {
  const DeviceMesh mesh(world, {world.size() / tp, tp}, {"dp", "tp"});
  const MpiComm& dp_comm = mesh.comm(0);
  const MpiComm& tp_comm = mesh.comm(1);
  ShardedStore<MpiComm> store({.budget = 1_MiB}, FullyShard(dp_comm));
  Optimizer optimizer(store, AdamW{.learning_rate = 0.01}, {.max_gradient_norm = 1},
                      AllRanks(mesh.comm()));

  std::vector<TensorPart> parts;
  const auto add_weight = [&](const std::string& name, const Shape& shape, Shard tp_cut) {
    const Layout layout = fully_shard_layout(DType::f32, shape, mesh.shape(), tp_cut);
    const Shape tp_shape = Layout(DType::f32, shape, {tp}, {tp_cut}).local_shape(tp_comm.rank());
    const TensorId id = store.create(name, DType::f32, tp_shape);
    const auto own = store.overwrite(store.local(id));
    as_matrix<float>(own.view()) = 0.2F * scattered(tp_cut.dim, layout.box(mesh.rank()));
    const std::size_t first = optimizer.tensors().size();
    optimizer.add(id);
    const std::vector<TiledTensor> tensors = optimizer.tensors();
    for (const TiledTensor& tensor : std::span(tensors).subspan(first)) {  // It, and its state.
      parts.push_back({store.info(tensor.id).name, layout, mesh.rank(), tensor});
    }
    return id;
  };
  const TensorId up = add_weight("up", {width, hidden}, Shard{1});
  const TensorId down = add_weight("down", {hidden, width}, Shard{0});

  if (!list_checkpoints(dir).complete.empty()) {
    const auto steps = load_sharded(world, store, dir, parts).optimizer_steps;
    if (!steps) throw std::runtime_error("the checkpoint has no step count; use another --dir");
    optimizer.restore(*steps);
  }

  const IndexRange rows = cut(batch, dp_comm.size(), dp_comm.rank());
  const Matrix x = scattered(2, {{rows.begin, 0}, {rows.size(), width}});
  const Matrix target = x.cwiseAbs();
  const auto add_gradient = [&](TensorId weight, const Matrix& term) {
    store.accumulate(optimizer.gradient(weight),
                     {term.data(), DType::f32, {term.rows(), term.cols()}}, ReduceOp::sum);
  };
  for (auto at = optimizer.steps(); at < last_step; ++at) {
    auto step = store.step();
    auto w_up = store.read(up);
    auto w_down = store.read(down);
    const Matrix h = x.lazyProduct(as_matrix<float>(w_up.view())).array().tanh();
    Matrix y = h.lazyProduct(as_matrix<float>(w_down.view()));
    tp_comm.wait(tp_comm.all_reduce(
        {.bytes = std::as_writable_bytes(std::span(y.data(), y.data() + y.size()))}));

    const Matrix d_y = (y - target) * (2.0F / batch);
    const Matrix d_h = d_y.lazyProduct(as_matrix<float>(w_down.view()).transpose());
    add_gradient(down, h.transpose().lazyProduct(d_y));
    add_gradient(up, x.transpose().lazyProduct(Matrix(d_h.array() * (1 - h.array().square()))));
    w_up.release();
    w_down.release();
    optimizer.step();

    const double loss = store.sum_over_ranks((y - target).squaredNorm()) / batch;
    if (world.rank() == 0) std::printf("step %d: loss %.6f\n", static_cast<int>(at + 1), loss);
  }
  save_sharded(world, store, dir, parts, {.optimizer_steps = optimizer.steps()}, {.keep = 2});
}

}  // namespace

int main(int argc, char** argv) {
  return cli::run("spillway-fsdp-tp", "Trains an MLP under mpirun.", [&](CLI::App& app) {
    int tp = 1;
    std::uint32_t steps = 0;
    std::string dir;
    app.add_option("--tp", tp, "the mesh is RANKS/tp x tp")->transform(cli::at_least(1));
    app.add_option("--steps", steps, "the last step")->transform(cli::at_least(0U))->required();
    app.add_option("--dir", dir, "where it saves and resumes")->check(cli::path())->required();
    app.parse(argc, argv);
    int provided = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
    train(MpiComm(MPI_COMM_WORLD), tp, steps, dir);
    MPI_Finalize();  // Not after an error: it could wait for ever.
  });
}
