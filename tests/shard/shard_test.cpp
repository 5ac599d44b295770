#include <cstring>
#include <random>
#include <vector>

#include <spillway/shard/static_placements.hpp>

#include "shard/conformance.hpp"
#include "support/files.hpp"
#include "support/lazy_device.hpp"

using namespace spillway;
using namespace spillway::test;

namespace {

constexpr DType q256("q256", 256, 144);

static_assert(cut(5, 4, 2) == IndexRange{4, 5} && cut(5, 4, 3) == IndexRange{5, 5});
static_assert(cut(INT64_MAX, 2, 1).end == INT64_MAX);
static_assert(fully_shard_layout(DType::f32, {6}, {2, 2}, Shard{0}).box(1) == Box{{3}, {2}});
static_assert(StaticPlacements<Shard{0}, Shard{-1}>::layout(DType::f32, {5, 4}, {2, 3}).box(5) ==
              Box{{3, 4}, {2, 0}});
#ifndef _GLIBCXX_DEBUG
static_assert(StaticPlacements<FusedShard{0, {8, 4, 4}}>::layout(DType::f32, {16, 2}, {2})
                  .local_shape(1) == Shape{8, 2});
#endif

std::vector<std::int64_t> rows_of(const Layout& layout, int rank) {
  std::vector<std::int64_t> rows;
  for (const LayoutPiece& piece : layout.pieces(rank)) {
    CHECK(piece.local_offsets[0] == std::ssize(rows));
    for (std::int64_t i = 0; i < piece.box.sizes[0]; ++i) rows.push_back(piece.box.offsets[0] + i);
  }
  return rows;
}

/// The test's mesh on its ranks, and null on the others or if there are too few.
const Mesh* mesh_if_possible(const Shape& shape) {
  try {
    return mesh_of(shape);
  } catch (const SkippedCase&) {
    report_skip_once("a mesh of " + to_string(shape) + ": there are too few ranks");
    return nullptr;
  }
}

/// Any legal placements. `partial` is what a mesh dim that cuts nothing may be instead of R.
Layout random_layout(std::mt19937& random, DType dtype, const Shape& shape, const Shape& mesh,
                     const Placement& partial) {
  while (true) {
    Placements placements;
    while (placements.size() < mesh.rank()) {
      const auto dim = static_cast<int>(random() % shape.rank());
      const std::int64_t size = shape[static_cast<std::size_t>(dim)];
      const std::array<Placement, 6> choices{
          Replicate{},
          partial,
          Shard{dim},
          Shard{dim},
          StridedShard{dim, 1 << random() % 3},
          FusedShard{dim, {size / 2, size / 4, size - size / 2 - size / 4}}};
      placements.push_back(choices[random() % choices.size()]);
    }
    if (!error_of([&] { Layout(dtype, shape, mesh, placements); })) {
      return {dtype, shape, mesh, placements};
    }
  }
}

/// A rank's part, taken one element at a time.
std::vector<float> part_of_arange(const Layout& layout, int rank, float scale) {
  const Shape local = layout.local_shape(rank);
  std::vector<float> values(static_cast<std::size_t>(local.elements()));
  for (const LayoutPiece& piece : layout.pieces(rank)) {
    for (std::int64_t i = 0; i < piece.box.sizes.elements(); ++i) {
      std::int64_t global = 0;
      std::int64_t at = 0;
      for (std::size_t dim = 0; dim < local.rank(); ++dim) {
        const std::int64_t index = i / piece.box.sizes.elements(dim + 1) % piece.box.sizes[dim];
        global = global * layout.shape()[dim] + piece.box.offsets[dim] + index;
        at = at * local[dim] + piece.local_offsets[dim] + index;
      }
      values.at(static_cast<std::size_t>(at)) = static_cast<float>(global) * scale;
    }
  }
  return values;
}

/// Counts how often its runs are looked at.
struct CountedRuns : std::vector<IndexRange> {
  CountedRuns() = default;
  CountedRuns(std::int64_t count, std::int64_t length, std::int64_t step) {
    for (std::int64_t i = 0; i < count; ++i) push_back({i * step, i * step + length});
  }
  IndexRange operator[](std::size_t index) const {
    ++looks;
    return at(index);
  }
  mutable std::size_t looks = 0;
};

template <class T>
DenseTensor tensor_of(DType dtype, const std::vector<T>& values) {
  DenseTensor tensor = DenseTensor::allocate(dtype, {values.size()});
  std::memcpy(tensor.view.data(), values.data(), tensor.view.size_bytes());
  return tensor;
}

}  // namespace

TEST_CASE("Fused sections are each cut on their own") {
  using Rows = std::vector<std::int64_t>;
  const FusedShard qkv{0, {8, 4, 4}};
  const Layout tp(DType::f32, {16, 3}, {2}, {qkv});
  CHECK(rows_of(tp, 0) == Rows{0, 1, 2, 3, 8, 9, 12, 13});
  CHECK(rows_of(tp, 1) == Rows{4, 5, 6, 7, 10, 11, 14, 15});
  check_error(Errc::invalid_argument, [&] { tp.box(0); }, "several boxes");

  const Layout both = fully_shard_layout(DType::f32, {16, 3}, {3, 2}, qkv);
  CHECK(to_string(both.placements()) == "[SS(0,2), F(0,8,4,4)]");
  CHECK(rows_of(both, 0) == Rows{0, 1, 2});
  CHECK(rows_of(both, 2) == Rows{3, 8, 9});
  CHECK(both.box(5) == Box{{14, 0}, {2, 3}});

  CHECK(rows_of({DType::f32, {10}, {2}, {StridedShard{0, 2}}}, 1) == Rows{3, 4, 8, 9});
  const Placements backwards{StridedShard{0, 4}, StridedShard{0, 2}, Shard{0}};
  CHECK(rows_of({DType::f32, {8}, {2, 2, 2}, backwards}, 0b110) == Rows{3});
}

TEST_CASE("No cut splits a block") {
  const Layout columns(q256, {2, 768}, {4}, {Shard{1}});
  for (int rank = 0; rank < 4; ++rank) {
    CHECK(columns.box(rank) == Box{{0, rank * 256}, {2, rank < 3 ? 256 : 0}});
  }
  CHECK(columns.local_bytes(1) == 2 * 144);
  // A block that spans two rows keeps them together.
  CHECK(Layout(q256, {6, 128}, {2}, {Shard{0}}).local_shape(0) == Shape{4, 128});
}

TEST_CASE("Impossible layouts are refused") {
  const auto refused = [](DType dtype, Shape shape, Shape mesh, const Placements& placements,
                          const char* words) {
    check_error(Errc::invalid_argument, [&] { Layout(dtype, shape, mesh, placements); }, words);
  };
  refused(q256, {6, 128}, {2}, {Shard{1}}, "splitting a block of 256");
  refused(q256, {512}, {2}, {FusedShard{0, {128, 384}}}, "128 would split a block");
  refused(DType::f32, {9}, {2}, {FusedShard{0, {4, 4}}}, "add up to 9");
  refused(DType::f32, {8}, {2}, {FusedShard{0, {9, -1}}}, "add up to 8");
  refused(DType::f32, {8}, {2, 2}, {Shard{0}, FusedShard{0, {4, 4}}}, "StridedShard");
  refused(DType::f32, {8}, {2}, {StridedShard{0, 0}}, "positive");
  refused(DType::f32, {8}, {2}, {Shard{-2}}, "f32 [8] as [S(-2)] on mesh [2]");
  refused(DType::f32, {8}, {0}, {Shard{0}}, "ranks");
  check_error(Errc::invalid_argument, [] { cut(5, 2, 2); }, "no part 2");
  check_error(
      Errc::invalid_argument, [] { Layout(DType::f32, {8}, {2}, {Shard{0}}).box(2); }, "no rank 2");
}

TEST_CASE("The first replicas hold each element once") {
  for (unsigned seed = 0; seed < seed_count(200); ++seed) {
    std::mt19937 random(seed);
    const Shape mesh{1 + random() % 4, 1 + random() % 3, 2};
    const Layout layout =
        random_layout(random, DType::f32, {random() % 20, random() % 7}, mesh, Replicate{});
    INFO(to_string(layout));
    std::vector<float> held;
    for (int rank = 0; rank < layout.ranks(); ++rank) {
      const std::vector<float> part = part_of_arange(layout, rank, 1);
      if (layout.first_replica(rank) == rank) held.insert(held.end(), part.begin(), part.end());
    }
    std::sort(held.begin(), held.end());
    CHECK(held == values_of(arange(layout.shape())));
  }
}

TEST_CASE("Lists of runs are cut and compared in one pass") {
  const CountedRuns held(1000, 2, 4);
  const CountedRuns wanted(1000, 1, 2);
  CHECK((detail::runs_at(held, wanted) == CountedRuns(1000, 1, 4)));
  CHECK(detail::shared_runs(held, wanted).size() == 500);
  CHECK(held.looks + wanted.looks <= 8000);
  CHECK(detail::shared_runs(held, held).size() == 1);
}

TEST_CASE("Unflattening orders the compute stream after the gather") {
  const LazyDevice device;
  const auto compute = device.create_stream();
  const auto gather = device.create_stream();
  const DTensorExtensions<LazyDevice> extensions(device, {.compute_stream = compute});
  const DeviceMesh mesh(SingleProcess(), {1});
  const DenseTensor local = arange({2});
  const DTensorSpec<SingleProcess> spec{mesh, {DType::f32, {2}, {1}, {Shard{0}}}};

  device.enqueue([&] { local.view.as<float>()[0] = 7; }, gather);
  const auto tensor = extensions.post_unflatten_transform(local, spec, gather);
  float seen = 0;
  device.enqueue([&] { seen = values_of(tensor.local())[0]; }, compute);
  CHECK(device.queued(gather) == 1);
  device.synchronize(compute);
  CHECK(seen == 7);

  CHECK_FALSE(extensions.pre_flatten_transform(local).first.requires_grad);
  check_error(
      Errc::mismatch, [&] { extensions.post_unflatten_transform(arange({3}), spec); }, "has [3]");
}

TEST_CASE("Recorded placements", "[ranks]") {
  run_recorded_cases("placements.jsonl", [](const Json& c) { return on_mesh(c, check_placement); });
}

TEST_CASE("Recorded redistributions", "[ranks]") {
  run_recorded_cases("redistribute.jsonl",
                     [](const Json& c) { return on_mesh(c, check_redistribute); });
}

TEST_CASE("Recorded FSDP extensions", "[ranks]") {
  run_recorded_cases("fsdp_extensions.jsonl", check_extension);
}

TEST_CASE("A mesh has named dims and sub-meshes", "[ranks]") {
  const auto group = first_ranks(8);
  if (!group) return;
  const int rank = group->rank();
  const Mesh mesh(*group, {2, 2, 2}, {"replicate", "dp", "tp"});
  CHECK(mesh.coordinate(mesh.dim("dp")) == rank / 2 % 2);
  CHECK(gather_values(mesh["dp"].comm(), rank) == std::vector{rank & 5, rank | 2});

  const Mesh turned = mesh.submesh({"tp", "replicate"});
  const int dp = rank & 2;
  CHECK(gather_values(turned.comm(), rank) == std::vector{dp, dp + 4, dp + 1, dp + 5});
  CHECK(turned.names() == std::vector<std::string>{"tp", "replicate"});
  CHECK((turned.root() == mesh && turned["tp"] == mesh["tp"] && mesh["tp"] != mesh["dp"]));
  const auto tensor = Distributed::distribute(arange({4}).view, turned, {Shard{0}, Shard{0}});
  CHECK(values_of(tensor.local()) == std::vector{static_cast<float>(rank % 2 * 2 + (rank >> 2))});

  check_error(Errc::invalid_argument, [&] { mesh["pp"]; }, "'pp'", "'replicate' 'dp' 'tp'");
  check_error(Errc::invalid_argument, [&] { mesh.submesh({"dp", "dp"}); }, "twice");
  check_error(Errc::invalid_argument, [&] { Mesh(*group, {3, 2}); }, "6 places for 8");
  check_error(Errc::invalid_argument, [&] { Mesh(*group, {4, 2}, {"a", "a"}); }, "different");
  check_error(Errc::mismatch, [&] { Mesh(*group, rank == 3 ? Shape{2, 4} : Shape{4, 2}); });
  const char* const odd = rank == 3 ? "replicate" : "dp";
  check_error(Errc::mismatch, [&] { Mesh(*group, {4, 2}, {odd, "tp"}); }, "'replicate' 'tp'");
  check_error(Errc::mismatch, [&] { mesh.submesh({odd, "tp"}); }, "submesh 'replicate' 'tp'");
}

TEST_CASE("TP and then FSDP on dim 0 gathers in order", "[ranks]") {
  const Mesh* const mesh = mesh_if_possible({2, 2});
  if (mesh == nullptr) return;
  const Layout layout = fully_shard_layout(DType::f32, {6}, {2, 2}, Shard{0});
  const auto tensor = Distributed::distribute(arange({6}).view, *mesh, layout.placements());
  const std::vector<std::vector<float>> parts{{0, 1}, {3, 4}, {2}, {5}};
  CHECK(values_of(tensor.local()) == parts[static_cast<std::size_t>(mesh->rank())]);
  CHECK(values_of(tensor.full_tensor()) == values_of(arange({6})));

  const auto qkv =
      Distributed::distribute(arange({16}).view, (*mesh)[1], {FusedShard{0, {8, 4, 4}}});
  const Distributed chunked = Extensions::chunk_dtensor(qkv, (*mesh)[0]);
  if (mesh->rank() == 2) CHECK(values_of(chunked.local()) == std::vector<float>{8, 9, 12, 13});
  CHECK(values_of(Extensions::all_gather_dtensor(chunked, *mesh)) == values_of(qkv.local()));
}

TEST_CASE("Any layout becomes any other", "[ranks]") {
  for (const Shape& shape : {Shape{3}, Shape{2, 2}, Shape{2, 1, 2}}) {
    const Mesh* const mesh = mesh_if_possible(shape);
    for (unsigned seed = 0; mesh != nullptr && seed < seed_count(60); ++seed) {
      std::mt19937 random(seed);
      const Shape sizes{1 + random() % 13, random() % 6, 1 + random() % 3};
      const Layout from = random_layout(random, DType::f32, sizes, shape, Partial{});
      const Layout to = random_layout(random, DType::f32, sizes, shape, Replicate{});
      INFO(to_string(from) << " to " << to_string(to));
      float terms = 1;
      for (std::size_t dim = 0; dim < shape.rank(); ++dim) {
        if (from.placements()[dim] == Placement(Partial{})) terms *= static_cast<float>(shape[dim]);
      }
      std::vector<float> own = part_of_arange(from, mesh->rank(), 1);
      const TensorView view(own.data(), DType::f32, from.local_shape(mesh->rank()));
      const auto tensor = Distributed::from_local({view}, *mesh, from.placements());
      CHECK(values_of(tensor.redistribute(to.placements()).local()) ==
            part_of_arange(to, mesh->rank(), terms));
    }
  }
}

TEST_CASE("A StridedShard of many pieces is kept", "[ranks]") {
  const Mesh* const mesh = mesh_if_possible({2, 2});
  if (mesh == nullptr) return;
  const StridedShard strided{0, 8000};
  const DenseTensor full = arange({32'000, 2});
  const auto tensor = Distributed::distribute(full.view, *mesh, {strided, Shard{1}}, std::nullopt);
  for (const Placement& second : {Placement(Replicate{}), Placement(StridedShard{0, 8000})}) {
    const Distributed moved = tensor.redistribute({strided, second});
    const std::vector<float> values = values_of(moved.local());
    const int first_row =
        mesh->coordinate(0) * 2 + (values.size() == 16'000 ? mesh->coordinate(1) : 0);
    CHECK(values.front() == static_cast<float>(2 * first_row));
    CHECK((values_of(moved.full_tensor()) == values_of(full)));
  }
}

TEST_CASE("Partials on several mesh dims give the bits of a 1-D mesh", "[ranks]") {
  const Mesh* const line = mesh_if_possible({4});
  const Mesh* const square = mesh_if_possible({2, 2});
  const Mesh* const cube = mesh_if_possible({2, 2, 2});
  const auto halves = [](const std::vector<float>& values) {
    std::vector<detail::F16> rounded(values.size());
    std::transform(values.begin(), values.end(), rounded.begin(), detail::F16::from);
    return tensor_of(DType::f16, rounded);
  };
  const auto same = [](const DenseTensor& a, const DenseTensor& b) {
    return same_bytes(a.view.bytes(), b.view.bytes());
  };
  const auto terms = [&](int rank) {
    return halves({rank % 2 == 0 ? 60000.0F : -60000.0F, rank < 2 ? 60000.0F : -60000.0F,
                   rank == 0 ? 2048.0F : 1.0F, rank == 1 ? 2048.0F : 1.0F});
  };
  const DenseTensor sum = halves({0, 0, 2051, 2051});
  if (cube != nullptr) {
    const DenseTensor own = terms(cube->coordinate(0) * 2 + cube->coordinate(2));
    const auto tensor =
        Distributed::from_local(own, *cube, {Partial{}, Replicate{}, Partial{}}, {4});
    CHECK(same(tensor.full_tensor(), sum));
    CHECK(same(tensor.redistribute({Shard{0}, Replicate{}, Shard{0}}).full_tensor(), sum));
  }
  if (square == nullptr) return;
  const int rank = square->rank();
  const auto tensor = Distributed::from_local(terms(rank), *square, {Partial{}, Partial{}}, {4});
  for (const Placements& to : {Placements{Replicate{}, Replicate{}}, Placements{Shard{0}, Shard{0}},
                               Placements{Replicate{}, Shard{0}}}) {
    CHECK(same(tensor.redistribute(to).full_tensor(), sum));
  }
  const Partial avg{ReduceOp::avg};
  CHECK(same(Distributed::from_local(terms(rank), *square, {Partial{}, avg}, {4}).full_tensor(),
             halves({0, 0, 1025.5F, 1025.5F})));

  std::mt19937 random(static_cast<unsigned>(rank));
  std::vector<float> floats{rank % 2 == 0 ? 3e38F : -3e38F};
  while (floats.size() < 50) floats.push_back(std::normal_distribution<float>()(random));
  const DenseTensor own = tensor_of(DType::f32, floats);
  CHECK(same(Distributed::from_local(own, *square, {avg, avg}, {50}).full_tensor(),
             Distributed::from_local(own, *line, {avg}, {50}).full_tensor()));
}

TEST_CASE("Booleans reduce by OR and AND", "[ranks]") {
  const Mesh* const mesh = mesh_if_possible({2});
  if (mesh == nullptr) return;
  using Truths = std::vector<std::uint8_t>;
  const auto own =
      tensor_of(DType::boolean, mesh->rank() == 0 ? Truths{0, 1, 0, 1} : Truths{0, 0, 1, 1});
  const auto any = Distributed::from_local(own, *mesh, {Partial{ReduceOp::max}}, {4});
  const auto all = Distributed::from_local(own, *mesh, {Partial{ReduceOp::min}}, {4});
  CHECK(same_bytes(any.full_tensor().view.bytes(),
                   tensor_of(DType::boolean, Truths{0, 1, 1, 1}).view.bytes()));
  CHECK(same_bytes(all.redistribute({Shard{0}}).full_tensor().view.bytes(),
                   tensor_of(DType::boolean, Truths{0, 0, 0, 1}).view.bytes()));
}

TEST_CASE("A term of a Partial never passes for a shard", "[ranks]") {
  const Mesh* const mesh = mesh_if_possible({2, 2});
  if (mesh == nullptr) return;
  const DenseTensor term = arange({1}, static_cast<float>(1 + mesh->coordinate(1)));
  const auto tensor = Distributed::from_local(term, (*mesh)[1], {Partial{}}, {1});
  const Extensions extensions;
  check_error(
      Errc::invalid_argument, [&] { extensions.chunk_tensor(tensor, mesh->comm(0)); }, "Partial");
  check_error(Errc::invalid_argument, [&] { extensions.shard_metadata(tensor); }, "Partial");
  check_error(
      Errc::invalid_argument, [&] { extensions.sharded_tensor_metadata(tensor); }, "Partial");
  CHECK(values_of(Extensions::chunk_dtensor(tensor, *mesh).full_tensor()) == std::vector{3.0F});
}

TEST_CASE("What is wrong on one rank reaches the whole mesh", "[ranks]") {
  const auto group = first_ranks(4);
  if (!group) return;
  const bool odd = group->rank() == 0;
  // Rank 0 alone may know the fault as its own. A rank that hears nothing gets a timeout.
  const auto all_hear = [&](const char* cause, auto call) {
    const Mesh mesh(group->split({.timeout_seconds = 60}), {2, 2}, {"dp", "tp"});
    const auto error = error_of([&] { call(mesh); });
    group->wait(group->barrier());
    REQUIRE(error.has_value());
    INFO(error->what());
    CHECK((odd || error->code() == Errc::mismatch));
    CHECK(std::string_view(error->what()).find(cause) != std::string_view::npos);
  };
  const auto reduce = [&](DType dtype, Device device, const Placement& second) {
    return [=](const Mesh& mesh) {
      const DenseTensor memory = arange({2});
      const DenseTensor local =
          odd ? DenseTensor{{memory.view.data(), dtype, {2}, device}} : memory;
      Distributed::from_local(local, mesh, {Partial{}, Shard{0}}, {4})
          .redistribute({Replicate{}, second});
    };
  };
  all_hear("i32", reduce(DType::i32, {}, Replicate{}));
  all_hear("i32", reduce(DType::i32, {}, Shard{0}));
  all_hear("no arithmetic", reduce(DType::f8_e4m3, {}, Replicate{}));
  all_hear("device memory", reduce(DType::f32, {DeviceKind::cuda, 0}, Replicate{}));
  all_hear("no dim 1", [&](const Mesh& mesh) {
    Distributed::distribute(arange(odd ? Shape{4} : Shape{2, 2}).view, mesh, {Shard{0}, Shard{1}});
  });
  all_hear("from rank 1", [&](const Mesh& mesh) {
    Distributed::distribute(arange({1}).view, mesh, {Shard{0}, Shard{0}}, odd ? 1 : 0);
  });
  all_hear("'pp'", [&](const Mesh& mesh) { mesh.submesh({odd ? "pp" : "dp", "tp"}); });
  all_hear("3 places", [&](const Mesh& mesh) { Mesh(mesh.comm(), {odd ? 3 : 4}); });
}

TEST_CASE("Quantised blocks move whole", "[ranks]") {
  const Mesh* const mesh = mesh_if_possible({4});
  if (mesh == nullptr) return;
  const std::vector<std::byte> data = random_bytes(5 * 3 * 144, 1);
  const ConstTensorView full(mesh->rank() == 3 ? data.data() : nullptr, q256, {5, 768});
  const auto columns = Distributed::distribute(full, *mesh, {Shard{1}}, 3);
  if (mesh->rank() == 1) {
    CHECK(same_bytes(columns.local().view.bytes().subspan(144, 144), {&data[4 * 144], 144}));
  }
  CHECK(same_bytes(columns.redistribute({Shard{0}}).full_tensor().view.bytes(), data));
}

TEST_CASE("Ranks that disagree on a tensor all fail", "[ranks]") {
  const auto group = first_ranks(3);
  if (!group) return;
  const Mesh mesh(*group, {3});
  const DenseTensor part = arange({group->rank() + 1});
  check_error(
      Errc::mismatch, [&] { Distributed::from_local(part, mesh, {Shard{0}}); }, "rank 0 has [1]");
  const DenseTensor full = arange(group->rank() == 1 ? Shape{6, 3} : Shape{3, 6});
  check_error(
      Errc::mismatch, [&] { Distributed::distribute(full.view, mesh, {Shard{0}}); }, "[6, 3]");
}

TEST_CASE("Shard metadata has the properties, and a device for each rank", "[ranks]") {
  const Mesh* const mesh = mesh_if_possible({3, 2});
  if (mesh == nullptr) return;
  const LazyDevice device;
  const DTensorExtensions<LazyDevice> extensions(device, {.devices_per_node = 4});
  const DenseTensor memory = arange({3, 2});
  const DenseTensor local{.view = {memory.view.data(), DType::i32, {3, 2}, device.device()},
                          .requires_grad = true};
  const auto tensor = Distributed::from_local(local, (*mesh)[1], {Shard{1}}, {3, 4});
  CHECK(extensions.sharded_tensor_metadata(tensor).properties ==
        TensorProperties{DType::i32, StorageLayout::strided, true});

  const ShardedTensor outer = extensions.chunk_tensor(tensor, mesh->comm(0));
  CHECK_FALSE(outer.metadata.properties.requires_grad);
  const ShardedTensor inner = extensions.pre_load_state_dict_transform(outer);
  const int tp = mesh->coordinate(1);
  CHECK(inner.metadata.shards.at(1).owner == ShardOwner{2 + tp, {DeviceKind::cuda, 2 + tp}});
  CHECK(inner.metadata.shards.at(2).owner == ShardOwner{4 + tp, {DeviceKind::cuda, tp}});
  const TensorView rows = std::get<DenseTensor>(inner.local_shards.at(0).tensor).view;
  CHECK(rows.device() == device.device());
  CHECK(same_bytes(
      {rows.data(), rows.size_bytes()},
      memory.view.bytes().subspan(static_cast<std::size_t>(mesh->coordinate(0)) * 8, 8)));

  check_error(
      Errc::invalid_argument, [&] { extensions.chunk_tensor(outer, mesh->comm(0)); }, "nested");
  check_error(Errc::invalid_argument, [&] { tensor.full_tensor(); }, "from the host");
}
