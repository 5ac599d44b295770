// What the ranks of an optimizer must agree on.
#include <spillway/checkpoint/sharded.hpp>
#include <spillway/optim/all_ranks.hpp>
#include <spillway/store/fully_shard.hpp>

#include "support/shared_dir.hpp"

using namespace spillway;
using namespace spillway::test;

namespace {

using Store = ShardedStore<World>;
using Floats = std::vector<float>;

/// Weights halve in each step in which they have a gradient of zeros.
constexpr Sgd halving{.learning_rate = 0.5, .weight_decay = 1};

void fill_own(Store& store, TensorId id, float value) {
  const auto lease = store.overwrite(store.local(id));
  std::ranges::fill(lease.view().as<float>(), value);
}

Floats gathered(Store& store, TensorId id) {
  const auto lease = store.read(id);
  const auto values = lease.view().as<float>();
  return {values.begin(), values.end()};
}

TEST_CASE("a parameter is left alone unless some rank has a gradient for it", "[ranks]") {
  const auto check = [](const World& sharded_over, bool takes_norm, auto... sum) {
    Store store({.budget = 1_MiB}, FullyShard(sharded_over));
    Optimizer optimizer(store, halving, {.skip_non_finite = takes_norm}, sum...);
    std::vector<TensorId> ids{store.create("used", DType::f32, {8}),
                              store.create_local("replica", DType::f32, {8}),
                              store.create("unused", DType::f32, {8})};
    for (std::size_t i = 0; i < ids.size(); ++i) {  // Each rank adds them in its own order.
      const TensorId id = ids[(i + static_cast<std::size_t>(world().rank())) % ids.size()];
      fill_own(store, id, 1);
      optimizer.add(id);
    }
    if (world().rank() == 0) fill_own(store, optimizer.gradient(ids[0]), 0);
    if (world().rank() == world().size() - 1) fill_own(store, optimizer.gradient(ids[1]), 0);
    optimizer.step();
    CHECK(gathered(store, ids[0]) == Floats(8, 0.5));
    CHECK(gathered(store, ids[1]) == Floats(8, 0.5));
    CHECK(gathered(store, ids[2]) == Floats(8, 1));
  };
  for (const bool takes_norm : {true, false}) {
    check(world(), takes_norm);
    check(world().split({.color = world().rank() % 2}), takes_norm, AllRanks(world()));
  }
}

TEST_CASE("a step that one rank refuses is refused on all, and then taken once", "[ranks]") {
  Store store({.budget = 1_MiB}, FullyShard(world()));
  Optimizer optimizer(store, halving);
  const TensorId weights = store.create("w", DType::f32, {8});
  fill_own(store, weights, 1);
  fill_own(store, optimizer.add(weights), 0);
  {
    const ReadLease lease = world().rank() == 0 ? store.read(store.local(weights)) : ReadLease();
    check_error(Errc::busy, [&] { optimizer.step(); }, "'w");
  }
  {
    const ReadLease lease = store.read(weights);
    check_error(Errc::busy, [&] { optimizer.step(); }, "'w");
  }
  optimizer.begin_step();
  check_error(Errc::busy, [&] { gathered(store, weights); }, "finish_step");
  optimizer.finish_step();
  CHECK(gathered(store, weights) == Floats(8, 0.5));
}

/// "early" misses its second step, and "scalar", which only rank 0 keeps, its first two.
struct Uneven {
  explicit Uneven(const World& comm) : store({.budget = 1_MiB}, FullyShard(comm)) {
    for (const TensorId id : ids) {
      const std::size_t first = optimizer.tensors().size();
      optimizer.add(id, {.gradient_dtype = DType::bf16});
      const TensorPart own = parts_of(comm, store, {{id}})[0];
      const std::vector<TiledTensor> all = optimizer.tensors();
      for (const TiledTensor& tensor : std::span(all).subspan(first)) {
        parts.push_back({store.info(tensor.id).name, own.layout, own.rank, tensor});
      }
    }
  }

  void add(TensorId id) {
    const std::vector<detail::Bf16> ones(5, detail::Bf16::from(1));
    store.accumulate(optimizer.gradient(id), {ones.data(), DType::bf16, store.info(id).shape},
                     ReduceOp::max);
  }
  Floats finish() {
    add(ids[1]);
    optimizer.step();
    return {gathered(store, ids[0])[4], gathered(store, ids[1])[0]};
  }

  Store store;
  Optimizer<Store, AdamW> optimizer{store, {.learning_rate = 1, .weight_decay = 0}};
  std::array<TensorId, 2> ids{store.create("early", DType::f32, {5}),
                              store.create("scalar", DType::f32, {})};
  std::vector<TensorPart> parts;  ///< Each with its parameter's layout.
};

TEST_CASE("counts and waiting gradients resume on other ranks", "[ranks]") {
  const SharedDir dir;
  Uneven run(world());
  run.add(run.ids[0]);
  run.optimizer.step();
  run.optimizer.step();
  run.add(run.ids[0]);
  save_sharded(world(), run.store, dir.path() / "optimizer", run.optimizer);
  save_sharded(world(), run.store, dir.path() / "parts", run.parts, {.optimizer_steps = 2});
  const Floats expected = run.finish();
  CHECK(std::abs(expected[0] + 2) + std::abs(expected[1] + 1) < 1e-5F);

  if (const std::optional<World> comm = first_ranks(std::min(3, world().size()))) {
    Uneven whole(*comm), listed(*comm);
    load_sharded(*comm, whole.store, dir.path() / "parts", whole.optimizer);
    CHECK(whole.finish() == expected);
    load_sharded(*comm, listed.store, dir.path() / "optimizer", listed.parts);
    listed.optimizer.restore(2);
    CHECK(listed.finish() == expected);
  }
  dir.close();
}

}  // namespace
