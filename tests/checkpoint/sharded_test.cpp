#include <csignal>
#include <set>

#include <spillway/checkpoint/safetensors.hpp>
#include <spillway/checkpoint/sharded.hpp>
#include <spillway/optim/all_ranks.hpp>
#include <spillway/store/fully_shard.hpp>

#include "support/files.hpp"
#include "support/recorded_cases.hpp"
#include "support/sha256.hpp"
#include "support/shared_dir.hpp"
#include "support/system_calls.hpp"

using namespace spillway;
using namespace spillway::test;

namespace {

namespace fs = std::filesystem;
using Store = ShardedStore<World>;
using Distributed = DTensor<World>;

Distributed counting(const DeviceMesh<World>& mesh, const Shape& shape,
                     const Placements& placements, float first) {
  return Distributed::distribute(arange(shape, first).view, mesh, placements);
}

bool counts_from(const Distributed& tensor, float first) {
  return values_of(tensor.full_tensor()) == values_of(arange(tensor.shape(), first));
}

/// Loads "w" onto all ranks, cut on its last dim, and says whether it counts from `first`.
bool loads_as(const fs::path& path, const Shape& shape, float first) {
  const Distributed w = counting(DeviceMesh(world(), {world().size()}), shape, {Shard{-1}}, -99);
  try {
    load_sharded(world(), path, {part_of("w", w)});
  } catch (const Error&) {
    CHECK(counts_from(w, -99));
    throw;
  }
  return counts_from(w, first);
}

TEST_CASE("PyTorch's folders load exactly on 1, 3 and 4 ranks", "[ranks]") {
  std::set<fs::path> folders;
  for (const auto& entry : fs::directory_iterator(data_dir() / "conformance/checkpoints")) {
    const std::string name = entry.path().filename();
    if (entry.is_directory() && (name.starts_with("dcp_") || name.starts_with("by_hand_"))) {
      folders.insert(entry.path());
    }
  }
  CHECK_FALSE(folders.empty());
  for (const int ranks : {1, 3, 4}) {
    const std::optional<World> comm = first_ranks(ranks);
    if (!comm) continue;
    const DeviceMesh mesh(*comm, ranks == 4 ? Shape{2, 2} : Shape{ranks, 1});
    for (const fs::path& folder : folders) {
      INFO(folder << " on " << ranks);
      Store store({.budget = 4_MiB}, FullyShard(*comm));
      std::vector<TiledTensor> tensors;
      std::map<std::string, Distributed> distributed;
      std::vector<TensorPart> parts;
      for (const auto& [name, dtype, shape, first_row] : list_sharded(folder)) {
        tensors.push_back({store.create(name, dtype, shape), 2});
        const Placements placements = shape.rank() == 0 ? Placements{Replicate{}, Replicate{}}
                                                        : Placements{Shard{-1}, Shard{0}};
        const Distributed tensor =
            Distributed::distribute(DenseTensor::allocate(dtype, shape).view, mesh, placements);
        parts.push_back(part_of(name, distributed.emplace(name, tensor).first->second));
      }
      load_sharded(*comm, store, folder, parts_of(*comm, store, tensors));
      load_sharded(*comm, folder, parts);
      const Json expected = Json::parse(std::ifstream(folder / "expected.json"))["tensors"];
      CHECK(expected.size() == tensors.size());
      for (const Json& tensor : expected) {
        const auto name = tensor["name"].get<std::string>();
        const auto lease = store.read(store.find(name));
        CHECK(lease.view().shape() == shape_from(tensor["shape"]));
        CHECK(sha256(lease.bytes()) == tensor["sha256"].get<std::string>());
        CHECK(same_bytes(distributed.at(name).full_tensor().view.bytes(), lease.bytes()));
      }
    }
  }
}

/// A file with one box of a tensor that counts from 0.
std::string probe_file(const Json& file, std::int64_t width) {
  const Shape sizes = shape_from(file["sizes"]);
  const DenseTensor values =
      arange(sizes, file["offsets"][0].get<float>() * static_cast<float>(width));
  Json header = {{"w", {{"dtype", "F32"}, {"shape", file["sizes"]}}}};
  header["w"]["data_offsets"] = {0, values.view.size_bytes()};
  const std::string kind = file.value("metadata", "");
  const Json info = {{kind == "omits_tensor" ? "v" : "w", {{"saved_offsets", file["offsets"]}}}};
  if (kind != "none") {
    header["__metadata__"]["DCP_SHARDING_INFO"] = kind == "object" ? info : Json(info.dump());
  }
  const std::string text = header.dump();
  std::string length(8, '\0');
  for (std::size_t i = 0; i < 8; ++i) length[i] = static_cast<char>(text.size() >> (8 * i));
  return length + text +
         std::string(reinterpret_cast<const char*>(values.view.data()), values.view.size_bytes());
}

TEST_CASE("Reader probes: gaps and missing shards are errors", "[ranks]") {
  std::ifstream probes(data_dir() / "conformance/checkpoints/dcp_reader_probes.jsonl");
  REQUIRE(probes.is_open());
  for (std::string line; std::getline(probes, line);) {
    Json probe = Json::parse(line);
    INFO(probe["about"]);
    const Shape shape = shape_from(probe["shape"]);
    bool loads = probe.value("right", probe).value("loads_correctly", false);
    if (probe.contains("mesh")) {  // PyTorch saved these boxes at the wrong offsets.
      const Layout layout =
          fully_shard_layout(DType::f32, shape, shape_from(probe["mesh"]), Shard{0});
      for (int rank = 0; Json & file : probe["files"]) {
        file["offsets"] = json_of(layout.box(rank).offsets);
        file["sizes"] = json_of(layout.box(rank++).sizes);
      }
    }
    // An empty box holds no data, so it cannot hide or add any, as it does in PyTorch.
    loads = loads || probe["files"].back()["sizes"][0] == 0;
    const SharedDir dir;
    dir.edit([&](const TempDir& own) {
      for (const Json& file : probe["files"]) {
        own.write(file["file"].get<std::string>(), probe_file(file, shape[1]));
      }
    });
    bool right = false;
    const auto error = error_of([&] { return right = loads_as(dir.path(), shape, 0); });
    CHECK(right == loads);
    CHECK(error.has_value() != loads);
    dir.close();
  }
}

/// Saves "w", cut by rows over all ranks.
fs::path save_counting(const fs::path& dir, const Shape& shape, float first) {
  const Distributed w = counting(DeviceMesh(world(), {world().size()}), shape, {Shard{0}}, first);
  return save_sharded(world(), dir, {part_of("w", w)}, {.step = 7}, {.keep = 2});
}

void flip_bit(const fs::path& path, std::size_t bytes_from_end) {
  const auto offset = -static_cast<std::streamoff>(bytes_from_end);
  std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
  const int byte = file.seekg(offset, std::ios::end).get();
  file.seekp(offset, std::ios::end).put(static_cast<char>(byte ^ 1));
}

TEST_CASE("Saved on every rank, it loads on fewer, and any damage is an error", "[ranks]") {
  const SharedDir dir;
  const Shape shape{2 * world().size() - 1, 5};
  for (const fs::path& path : {dir.path(), dir.path() / "absent"}) {
    check_error(Errc::io, [&] { return loads_as(path, shape, 3); }, "there is none");
  }
  const fs::path saved = save_counting(dir.path(), shape, 3);
  for (const int ranks : {4, 3, 1}) {
    if (const std::optional<World> comm = first_ranks(ranks)) {
      const Distributed w = counting(DeviceMesh(*comm, {ranks}), shape, {Shard{0}}, 0);
      CHECK(load_sharded(*comm, dir.path(), {part_of("w", w)}).step == 7);
      CHECK(counts_from(w, 3));
    }
  }
  const auto load = [&] { return loads_as(dir.path(), shape, 3); };
  check_error(Errc::mismatch, [&] { return loads_as(saved, {3, 3}, 3); }, "wanted as F32[3,3]");
  for (int rank = 1; rank <= world().size(); ++rank) {
    const std::string name =
        detail::concat("shard-0000", rank, "-model-00001-of-00001.safetensors");
    dir.edit([&](const TempDir&) { fs::rename(saved / name, saved / "aside"); });
    check_error(Errc::io, load, name);
    const auto flip_last_bit = [&](const TempDir&) { flip_bit(saved / name, 1); };
    dir.edit([&](const TempDir&) { fs::rename(saved / "aside", saved / name); });
    dir.edit(flip_last_bit);
    check_error(Errc::corrupt, load, name, "checksum");
    dir.edit(flip_last_bit);
  }
  CHECK(load());
  dir.close();
}

TEST_CASE("Each rank resumes with its own state", "[ranks]") {
  if (world().size() == 1) return report_skip("states that differ need two ranks");
  const SharedDir dir;
  const auto part_on = [](const World& comm) {
    return counting(DeviceMesh(comm, {comm.size()}), {9}, {Shard{0}}, 0);
  };
  const std::uint64_t seed = 100 + static_cast<std::uint64_t>(world().rank());
  const TrainingState state{.step = 5, .generator = {seed, 1}};
  const Distributed w = part_on(world());
  save_sharded(world(), dir.path(), {part_of("w", w)}, state);
  CHECK(load_sharded(world(), dir.path(), {part_of("w", w)}) == state);
  if (const std::optional<World> fewer = first_ranks(world().size() - 1)) {
    const Distributed v = part_on(*fewer);
    const auto load = [&](const LoadOptions& options) {
      return load_sharded(*fewer, dir.path(), {part_of("w", v)}, options);
    };
    check_error(Errc::mismatch, [&] { return load({}); }, "ranks whose states differ");
    CHECK(load({.state_of_rank = 1}).generator.seed == 101);
  }
  dir.close();
}

TEST_CASE("Rows and columns of one saved box load, and all of it is verified", "[ranks]") {
  const SharedDir dir;
  const Shape shape{4096, 1024};
  constexpr std::size_t total_bytes = 16_MiB;
  if (const std::optional<World> alone = first_ranks(1)) {
    save_sharded(*alone, dir.path(),
                 {part_of("w", counting(DeviceMesh(*alone, {1}), shape, {Shard{0}}, 0))});
  }
  world().wait(world().barrier());
  const auto blank = [&](int dim) {
    const Layout layout(DType::f32, shape, {world().size()}, {Shard{dim}});
    return std::pair(layout, DenseTensor::allocate(DType::f32, layout.local_shape(world().rank())));
  };
  const auto load = [&](const auto& target) {
    load_sharded(world(), dir.path(), {{"w", target.first, world().rank(), target.second.view}});
  };
  for (const int dim : {0, 1}) {
    const auto target = blank(dim);
    load(target);
    const Box box = target.first.box(world().rank());
    CHECK(target.second.view.as<float>()[0] ==
          static_cast<float>(box.offsets[0] * 1024 + box.offsets[1]));
  }

  const fs::path file =
      dir.path() / "checkpoint-000001/shard-00001-model-00001-of-00001.safetensors";
  for (const std::size_t from_end : {total_bytes, total_bytes / 2, total_bytes / 3, 64_KiB + 1}) {
    dir.edit([&](const TempDir&) { flip_bit(file, from_end); });
    check_error(Errc::corrupt, [&] { load(blank(static_cast<int>(from_end % 2))); }, "checksum");
    dir.edit([&](const TempDir&) { flip_bit(file, from_end); });
  }
  dir.close();
}

TEST_CASE("Ranks that all load the same part of a mesh each verify it", "[ranks]") {
  const SharedDir dir;
  const Shape shape{4, 6};
  const Distributed w = counting(DeviceMesh(world(), {world().size()}), shape, {Replicate{}}, 0);
  const fs::path saved = save_sharded(world(), dir.path(), {part_of("w", w)});
  dir.edit(
      [&](const TempDir&) { flip_bit(saved / "shard-00001-model-00001-of-00001.safetensors", 1); });
  const Layout layout(DType::f32, shape, {2}, {Shard{1}});
  const DenseTensor part = DenseTensor::allocate(DType::f32, layout.local_shape(0));
  for (const int place : {0, 1}) {
    check_error(
        Errc::corrupt, [&] { load_sharded(world(), saved, {{"w", layout, place, part.view}}); },
        "checksum");
  }
  dir.close();
}

TEST_CASE("A communicator that orders the ranks otherwise than the store is refused", "[ranks]") {
  if (world().size() == 1) return report_skip("another order needs two ranks");
  const SharedDir dir;
  for (const Shape& shape : {Shape{2 * world().size()}, Shape{}}) {
    Store store({.budget = 1_MiB}, FullyShard(world().split({.key = -world().rank()})));
    const auto parts = parts_of(world(), store, {{store.create("w", DType::f32, shape)}});
    check_error(
        Errc::invalid_argument, [&] { save_sharded(world(), store, dir.path(), parts); },
        "other rows");
  }
  dir.close();
}

TEST_CASE("A part that is loaded without the rest of its mesh is verified too", "[ranks]") {
  const TempDir dir;
  const SingleProcess alone;
  const Shape shape{4, 6};
  const DenseTensor values = arange(shape, 0);
  const fs::path saved = save_sharded(
      alone, dir.path(), {{"w", Layout(DType::f32, shape, {1}, {Replicate{}}), 0, values.view}});
  const auto load = [&](const Placement& placement, int rank) {
    const Layout layout(DType::f32, shape, {2}, {placement});
    const DenseTensor part = DenseTensor::allocate(DType::f32, layout.local_shape(rank));
    load_sharded(alone, saved, {{"w", layout, rank, part.view}});
    return part.view.as<float>().back();
  };
  CHECK(load(Shard{1}, 0) == 20);
  flip_bit(saved / "shard-00001-model-00001-of-00001.safetensors", 1);
  for (const Placement& placement : {Placement(Replicate{}), Placement(Shard{1})}) {
    for (const int rank : {0, 1}) {
      check_error(Errc::corrupt, [&] { return load(placement, rank); }, "checksum");
    }
  }
}

/// Saves tensors with every kind of placement, and checks that they load on another mesh.
fs::path save_assorted(const fs::path& dir) {
  const int columns = world().size() % 2 == 0 ? 2 : 1;
  const DeviceMesh mesh(world(), {world().size() / columns, columns});
  const std::map<std::string, Distributed> tensors{
      {"empty", counting(mesh, {0, 3}, {Shard{0}, Shard{1}}, 0)},
      {"fused_columns", counting(mesh, {3, 16}, {Shard{0}, FusedShard{1, {8, 4, 4}}}, 0)},
      {"fused_rows", counting(mesh, {16, 2}, {Replicate{}, FusedShard{0, {8, 4, 4}}}, 0)},
      {"replicated", counting(mesh, {4}, {Replicate{}, Replicate{}}, 0)},
      {"scalar", counting(mesh, {}, {Replicate{}, Replicate{}}, 0)},
      {"strided", counting(mesh, {7, 2}, {StridedShard{0, columns}, Shard{0}}, 0)}};
  const DeviceMesh line(world(), {world().size()});
  std::vector<TensorPart> parts;
  std::vector<TensorPart> targets;
  std::vector<Distributed> loaded;
  for (const auto& [name, tensor] : tensors) {
    parts.push_back(part_of(name, tensor));
    Placement placement = Replicate{};
    if (tensor.shape().rank() == 2) placement = FusedShard{1, {1, tensor.shape()[1] - 1}};
    targets.push_back(
        part_of(name, loaded.emplace_back(counting(line, tensor.shape(), {placement}, -99))));
  }
  fs::path saved = save_sharded(world(), dir, parts);
  load_sharded(world(), saved, targets);
  for (const Distributed& tensor : loaded) CHECK(counts_from(tensor, 0));
  return saved;
}

TEST_CASE("Fused, strided, replicated, empty and 0-d tensors survive a save", "[ranks]") {
  const SharedDir dir;
  save_assorted(dir.path());
  dir.close();
}

TEST_CASE("Leaves a checkpoint for pytorch_reads.py", "[.][for-pytorch]") {
  save_assorted("assorted");
}

/// Calls `strike` at the nth write, flush or rename, and fails that call.
WatchedCalls failing_at(int nth, void (*strike)() = [] {}) {
  return WatchedCalls([=](const SystemCall& call) mutable {
    const bool counts = call.name == "write" || call.name == "sync" || call.name == "rename";
    return counts && nth-- == 0 && (strike(), true) ? EIO : 0;
  });
}

TEST_CASE("A save that fails on one rank fails on all, and leaves the last one", "[ranks]") {
  const SharedDir dir;
  const Shape shape{world().size(), 3};
  for (const int victim : {0, world().size() - 1}) {
    save_counting(dir.path(), shape, 1);
    int nth = 0;
    for (;; ++nth) {
      const auto error = error_of([&] {
        const WatchedCalls watched = failing_at(world().rank() == victim ? nth : -1);
        return save_counting(dir.path(), shape, 2);
      });
      CHECK(loads_as(dir.path(), shape, error ? 1 : 2));
      if (!error) break;
      CHECK(error->os_error() == EIO);
    }
    CHECK(nth >= 2);
  }
  save_counting(dir.path(), shape, 1);
  CHECK(std::distance(fs::directory_iterator(dir.path()), {}) == 2);
  dir.close();
}

// These two are run by dead_rank.sh, one after the other.
TEST_CASE("A rank dies in the middle of a save", "[.][dies-in-save]") {
  save_counting("series", {6, 3}, 1);
  const WatchedCalls watched = failing_at(world().rank() == 1 ? 1 : -1, die);
  save_counting("series", {6, 3}, 2);
}
TEST_CASE("The checkpoint from before the death loads", "[.][after-death]") {
  CHECK(loads_as("series", {6, 3}, 1));
  save_counting("series", {6, 3}, 3);
  CHECK(loads_as("series", {6, 3}, 3));
}

TEST_CASE("Ranks that list different tensors save nothing", "[ranks]") {
  if (world().size() == 1) return report_skip("disagreement needs two ranks");
  const SharedDir dir;
  const Distributed w = counting(DeviceMesh(world(), {world().size()}), {4}, {Shard{0}}, 0);
  const auto save = [&] {
    return save_sharded(world(), dir.path(), {part_of(world().rank() == 1 ? "v" : "w", w)});
  };
  check_error(Errc::mismatch, save, "'v'", "rank 1");
  CHECK(list_checkpoints(dir.path()).complete.empty());
  dir.close();
}

TEST_CASE("The gradient norm counts replicas once", "[ranks]") {
  Store store({.budget = 4_MiB}, FullyShard(world()));
  const auto norm_by = [&](auto optimizer) {
    const std::string suffix = std::to_string(store.names().size());
    const std::array<float, 3> terms{3, 0, 4};
    const TensorId sharded = optimizer.add(store.create("s" + suffix, DType::f32, {2}));
    const TensorId replicated = optimizer.add(store.create_local("r" + suffix, DType::f32, {1}),
                                              {.replica = world().rank() != 0});
    store.accumulate(sharded, {terms.data(), DType::f32, {2}}, ReduceOp::avg);
    store.accumulate(replicated, {&terms[2], DType::f32, {1}}, ReduceOp::avg);
    return optimizer.step().gradient_norm;
  };
  CHECK(norm_by(Optimizer(store, Sgd{})) == 5);
  CHECK(norm_by(Optimizer(store, Sgd{}, {}, AllRanks(world()))) == 5);
}

/// Three parameters, with gradients that are the same on any number of ranks.
struct Training {
  Training(const World& group, std::size_t budget, const fs::path& swap_dir)
      : store({.budget = budget, .swap_dirs = {swap_dir}}, FullyShard(group)),
        optimizer(store, AdamW{}, {.max_gradient_norm = 1}) {
    for (const Shape& shape : {Shape{1001, 37}, Shape{2}, Shape{}}) {
      optimizer.add(ids.emplace_back(store.create(to_string(shape), DType::f32, shape)));
    }
  }

  double step() {
    for (const TensorId id : ids) {
      for (const TensorId tile : detail::tiles_of(store, optimizer.gradient(id), 100)) {
        const DenseTensor term =
            arange(store.info(tile).shape, static_cast<float>(optimizer.steps()) + 0.1F);
        store.accumulate(tile, term.view, ReduceOp::max);
      }
    }
    return optimizer.step().gradient_norm;
  }

  std::vector<std::string> hashes() {
    std::vector<std::string> all;
    for (const TiledTensor& tensor : optimizer.tensors()) {
      for (const TensorId tile : detail::tiles_of(store, tensor.id, 100)) {
        const auto lease = store.read(tile);
        all.push_back(sha256(lease.bytes()));
      }
    }
    return all;
  }

  Store store;
  Optimizer<Store, AdamW> optimizer;
  std::vector<TensorId> ids;
};

TEST_CASE("An optimizer's shards spill, save, and resume on other ranks", "[ranks]") {
  const SharedDir dir;
  Training tight(world(), 64_KiB, dir.path());
  Training roomy(world(), 64_MiB, dir.path());
  for (int step = 0; step < 2; ++step) CHECK(tight.step() == roomy.step());
  const std::vector<std::string> hashes = roomy.hashes();
  CHECK(tight.hashes() == hashes);
  CHECK(tight.store.sum_over_ranks(static_cast<double>(tight.store.stats().bytes_written)) > 0);

  save_sharded(world(), tight.store, dir.path() / "state", tight.optimizer);
  CHECK(tight.store.stats().peak_bytes <= 64_KiB);
  check_error(
      Errc::invalid_argument,
      [&] { return save_checkpoint(tight.store, dir.path(), tight.optimizer); }, "save_sharded");
  for (const int ranks : {3, 1}) {
    if (const std::optional<World> comm = first_ranks(ranks)) {
      Training resumed(*comm, 128_KiB, dir.path());
      load_sharded(*comm, resumed.store, dir.path() / "state", resumed.optimizer);
      CHECK(resumed.optimizer.steps() == 2);
      CHECK(resumed.hashes() == hashes);
    }
  }
  const auto weights = parts_of(world(), tight.store, {{tight.ids[0]}});
  CHECK(load_sharded(world(), tight.store, dir.path() / "state", weights, {.subset = true})
            .optimizer_steps == 2U);
  save_sharded(world(), tight.store, dir.path() / "list",
               parts_of(world(), tight.store, tight.optimizer.tensors()));
  check_error(
      Errc::mismatch,
      [&] { load_sharded(world(), tight.store, dir.path() / "list", tight.optimizer); },
      "step count");

  const auto write = [&](const fs::path& path) {
    write_gathered_safetensors(world(), tight.store, path, {{tight.ids[0]}});
  };
  check_error(Errc::io, [&] { write(dir.path() / "absent/w.safetensors"); }, "absent");
  write(dir.path() / "w.safetensors");
  Store reader({.budget = 1_MiB}, FullyShard(world()));
  attach_safetensors(reader, dir.path() / "w.safetensors");
  const auto written = reader.read(reader.find("[1001, 37]"));
  const auto trained = roomy.store.read(roomy.ids[0]);
  CHECK(same_bytes(written.bytes(), trained.bytes()));
  dir.close();
}

}  // namespace
