#include <random>

#include <spillway/checkpoint/safetensors.hpp>
#include <spillway/checkpoint/sharded.hpp>

#include "cuda/sharded/rig.hpp"
#include "support/shared_dir.hpp"

namespace spillway::test {
namespace {

using Rig = ShardedRig;

TEST_CASE("Uneven, empty and 0-d tensors are gathered on the device and the host", "[ranks]") {
  const NcclSession session;
  const std::optional<NcclComm> comm = sharding_ranks();
  if (!comm) return;
  Rig rig(*comm, 4_MiB, 4_MiB);
  const std::size_t scratch_bytes = rig.store.stats().device.used_bytes;
  CHECK(scratch_bytes != 0);
  for (const Shape& shape : {Shape{5, 3}, Shape{1, 7}, Shape{}, Shape{0, 4}, Shape{4, 0}}) {
    const TensorId id = rig.add(shape, 1, rig.first_stream);
    rig.expect(id, 1, rig.second_stream);
    rig.expect(id, 1, rig.host);
    rig.set(id, 2, rig.host);
    rig.expect(id, 2, {});
    if (shape == Shape{5, 3}) {
      for (const Rig::Access& access : {rig.first_stream, rig.host}) {
        const auto whole = rig.store.read(id, access);
        rig.expect(rig.store.rows(id, 1, 4), 2, rig.second_stream);
        check_error(Errc::busy, [&] { rig.set(id, 3, rig.host); }, "leased for reading");
      }
    }
    rig.store.erase(id);
  }
  CHECK(rig.right());
  CHECK(rig.store.stats().device.used_bytes == scratch_bytes);
}

TEST_CASE("Any budgets, streams and calls show the latest values on the device", "[ranks]") {
  for (unsigned seed = 0; seed < seed_count(3); ++seed) {
    const NcclSession session({.seed = seed, .max_delay_microseconds = 50});
    const std::optional<NcclComm> comm = sharding_ranks();
    if (!comm) return;
    const unsigned turn = static_cast<unsigned>(comm->rank()) + seed;
    const std::size_t host_budget = turn % 2 == 0 ? 128_KiB : 4_MiB;
    const std::size_t device_budget = 80_KiB << (2 * (turn % 3));
    Rig rig(*comm, host_budget, device_budget);
    const std::size_t room = device_budget - rig.store.stats().device.used_bytes;
    const std::array accesses{rig.first_stream, rig.second_stream, Rig::Access{}, rig.host};
    std::mt19937 shared(seed);
    std::mt19937 own(seed + 100 * turn + 100);
    std::vector<float> firsts(12, 0);
    std::vector<TensorId> layers(firsts.size());
    for (TensorId& id : layers) id = rig.add({5, 2000}, 0, accesses[own() % 4]);
    for (int repeat = 0; repeat < 4; ++repeat) {
      auto step = rig.store.step();
      for (std::size_t at = 0; at < layers.size(); ++at) {
        const std::size_t i = shared() % 8 == 0 ? shared() % layers.size() : at;
        const std::size_t other = shared() % layers.size();
        if (shared() % 8 == 0) rig.store.prefetch(layers[shared() % layers.size()]);
        if (shared() % 4 == 0) rig.set(layers[other], ++firsts[other], accesses[own() % 4]);
        if (own() % 8 == 0) rig.set(layers[i], firsts[i], accesses[own() % 4]);
        if (own() % 8 == 0) static_cast<void>(rig.store.reserve_device(room));
        const Rig::Access& stream = accesses[own() % 3];
        rig.expect(layers[i], firsts[i], shared() % 8 == 0 ? rig.host : stream);
      }
    }
    CHECK(rig.right());
    const StoreStats stats = rig.store.stats();
    CHECK(stats.peak_bytes <= host_budget);
    CHECK(stats.device.peak_bytes <= device_budget);
    CHECK(stats.gather_plans != 0);
  }
}

TEST_CASE("A steady step fuses gathers, and never stops the device", "[ranks][double]") {
  const NcclSession session;
  const std::optional<NcclComm> comm = sharding_ranks();
  if (!comm) return;
  constexpr std::size_t device_budget = 4_MiB;
  const std::size_t outside_bytes = fake_cuda::counts().device_bytes;
  Rig rig(*comm, 32_MiB, device_budget);
  std::vector<TensorId> layers;
  for (int i = 0; i < 8; ++i) {
    for (const Shape& shape : {Shape{6, 32768}, Shape{16}}) {
      layers.push_back(rig.add(shape, 0, rig.host));
    }
  }
  fake_cuda::Counts before;
  std::uint64_t gathers = 0;
  for (int repeat = 0; repeat < 7; ++repeat) {
    before = fake_cuda::counts();
    gathers = rig.store.stats().gathers;
    auto step = rig.store.step();
    for (const TensorId id : layers) rig.expect(id, 0, rig.first_stream);
  }
  const fake_cuda::Counts after = fake_cuda::counts();
  CHECK(rig.store.stats().gathers - gathers <= layers.size() / 2 + 1);
  CHECK(after.device_synchronizations == before.device_synchronizations);
  CHECK(after.pageable_copies == before.pageable_copies);
  CHECK(after.bytes_to_host - before.bytes_to_host < 256_KiB);  // Votes, but no tensor.
  CHECK(after.peak_device_bytes - outside_bytes <= device_budget);
  CHECK(rig.right());
}

TEST_CASE("Terms on the device or the host are reduced into each rank's rows", "[ranks]") {
  const NcclSession session;
  const std::optional<NcclComm> comm = sharding_ranks();
  if (!comm) return;
  Rig rig(*comm, 1_MiB, 1_MiB);
  const auto rank = static_cast<float>(comm->rank());
  for (const Shape& shape : {Shape{5, 3000}, Shape{1, 3}}) {
    for (const Rig::Access& access : {rig.first_stream, rig.host}) {
      const TensorId grad = rig.store.create("g", DType::f32, shape);
      rig.accumulate(grad, 2 * rank, ReduceOp::avg, access);
      rig.expect(grad, static_cast<float>(comm->size() - 1), rig.second_stream);
      rig.store.erase(grad);
    }
  }
  const TensorId scalar = rig.add({}, 5, rig.second_stream);
  rig.accumulate(scalar, 1, ReduceOp::sum, rig.first_stream);
  rig.expect(scalar, static_cast<float>(5 + comm->size()), rig.host);
  const TensorId own = rig.store.create_local("own", DType::f32, {9});
  rig.accumulate(own, rank, ReduceOp::sum, rig.first_stream);
  rig.expect(own, rank, rig.second_stream);
  CHECK(rig.right());
}

/// Parameters whose gradients round, and differ between the ranks.
struct GpuTraining : Rig {
  GpuTraining(const NcclComm& comm, std::size_t host_budget, std::size_t device_budget)
      : Rig(comm, host_budget, device_budget),
        rank(comm.rank()),
        optimizer(store, AdamW{}, {.max_gradient_norm = 1}) {
    for (const std::int64_t rows : {301, 302, 303, 304, 305, 2}) {
      optimizer.add(ids.emplace_back(add({rows, 37}, 1, first_stream)));
    }
  }

  double step(const Access& where_terms_are) {
    const auto step = store.step();
    for (const TensorId id : ids) {
      static_cast<void>(store.read(id, first_stream));
      accumulate(optimizer.gradient(id), 0.1F * static_cast<float>(rank + 1), ReduceOp::avg,
                 where_terms_are);
    }
    return optimizer.step().gradient_norm;
  }

  std::vector<std::byte> contents(TensorId id) {
    const auto lease = store.read(id, second_stream);
    return gpu::download(second_stream.stream.native(), lease.view().data(),
                         lease.view().size_bytes());
  }
  std::vector<std::vector<std::byte>> state() {
    std::vector<std::vector<std::byte>> all;
    for (const TiledTensor& tensor : optimizer.tensors()) all.push_back(contents(tensor.id));
    return all;
  }

  int rank;
  Optimizer<ShardedGpuStore, AdamW> optimizer;
  std::vector<TensorId> ids;
};

TEST_CASE("Training on devices has the same bits at any budget, and resumes", "[ranks]") {
  const NcclSession session;
  const SharedDir dir;
  if (const std::optional<NcclComm> comm = sharding_ranks()) {
    GpuTraining tight(*comm, 256_KiB, 128_KiB);
    GpuTraining roomy(*comm, 16_MiB, 16_MiB);
    for (int step = 0; step < 3; ++step) {
      const double norm = tight.step(tight.first_stream);
      CHECK(norm == roomy.step(step == 1 ? roomy.host : roomy.second_stream));
    }
    const auto state = roomy.state();
    CHECK((tight.state() == state));
    CHECK_FALSE(same_bytes(tight.contents(tight.ids[0]), floats_from(1, std::int64_t{301} * 37)));
    CHECK(tight.store.stats().bytes_written > 0);

    save_sharded(*comm, tight.store, dir.path(), tight.optimizer);
    write_gathered_safetensors(*comm, tight.store, dir.path() / "w.safetensors", {{tight.ids[0]}});
    CHECK(tight.store.stats().peak_bytes <= 256_KiB);
    CHECK(tight.store.stats().device.peak_bytes <= 128_KiB);

    const NcclComm fewer = comm->split({.color = comm->rank() / 2});
    GpuTraining resumed(fewer, 1_MiB, 1_MiB);
    load_sharded(fewer, resumed.store, dir.path(), resumed.optimizer);
    CHECK((resumed.state() == state));

    const SafetensorsEntry saved = list_safetensors(dir.path() / "w.safetensors").tensors.at(0);
    const TensorId attached = resumed.store.attach("saved", saved.dtype, saved.shape,
                                                   dir.path() / "w.safetensors", saved.offset);
    CHECK(same_bytes(resumed.contents(attached), resumed.contents(resumed.ids[0])));
  }
  dir.close();
}

TEST_CASE("One rank's failure on a device is an error on every rank", "[ranks][double]") {
  const NcclSession session;
  const std::optional<NcclComm> comm = sharding_ranks();
  if (!comm) return;
  const bool victim = comm->rank() == comm->size() - 1;
  Rig rig(*comm, 1_MiB, 1_MiB);
  const std::size_t room = 1_MiB - rig.store.stats().device.used_bytes;
  const TensorId id = rig.add({6, 1000}, 1, rig.first_stream);
  const auto read = [&] { rig.expect(id, 1, rig.second_stream); };

  SECTION("no room, after which the store goes on") {
    const std::size_t spare = room - rig.store.footprint(id);
    Reservation taken = rig.store.reserve_device(victim ? room - 6 * 1000 * sizeof(float) + 1 : 0);
    check_error(Errc::over_budget, read, "w0");
    taken.release();
    taken = rig.store.reserve_device(spare);
    read();
  }
  SECTION("a copy that is refused, after which the store goes on") {
    if (victim) fake_cuda::fail({.call = "cudaMemcpyAsync"});
    check_error(Errc::device, read);
    read();
  }
  SECTION("a term on another device") {
    const ConstTensorView term(nullptr, DType::f32, {6, 1000}, {DeviceKind::cuda, 7});
    check_error(Errc::invalid_argument, [&] {
      victim ? rig.store.accumulate(id, term, ReduceOp::sum)
             : rig.accumulate(id, 0, ReduceOp::sum, rig.first_stream);
    });
    read();
  }
  SECTION("its drive") {
    const TensorId file =
        rig.store.attach("f", DType::u8, {12, 1000}, rig.dir.write("f", random_bytes(12000, 1)), 0);
    if (victim) rig.drive.fail_all(Direction::read, Fault::eio);
    check_error(Errc::io, [&] { return rig.store.read(file); }, "'f");
    if (victim) check_error(Errc::io, [&] { return rig.store.update(rig.store.local(file)); });
    if (!victim) check_error(Errc::communication, read, "Input/output error");
  }
  if (comm->size() > 1) {
    SECTION("a read of the other kind of memory") {
      check_error(Errc::mismatch, [&] { rig.expect(id, 1, victim ? rig.host : rig.first_stream); });
    }
  }
  CHECK(rig.right());
}

// On a busy machine the prefetch can time out too, which is the same error.
TEST_CASE("A rank that drops out with a gather on its way is an error", "[ranks][double]") {
  const NcclSession session;
  const std::optional<NcclComm> comm = sharding_ranks();
  if (!comm) return;
  if (comm->size() == 1) return report_skip("dropping out needs two ranks");
  const bool victim = comm->rank() == comm->size() - 1;
  const bool leaves = GENERATE(false, true);
  Rig rig(*comm, 1_MiB, 1_MiB, {.timeout_seconds = 1});
  const TensorId id = rig.add({6, 1000}, 1, rig.first_stream);
  if (victim && leaves) return void(error_of([&] { rig.store.prefetch(id); }));
  check_error(Errc::communication, [&] {
    rig.store.prefetch(id);
    if (victim) fake_nccl::fail_next_group(ncclSystemError, true);
    rig.expect(id, 1, rig.second_stream);
  });
  CHECK(rig.right());
}

/// `prepare(rig)` leaves work on the streams, and returns a call that must wait for it. This runs
/// that call without each of rank 0's waits in turn, and counts the runs that then go wrong.
template <class Prepare>
int waits_that_are_missed(const NcclComm& comm, Prepare prepare) {
  std::size_t waits = 0;
  const auto goes_wrong = [&](std::size_t dropped) {
    const int device = CudaAccelerator().current_device();
    fake_cuda::reset({.schedule = fake_cuda::Schedule::lazy, .patience = 64});
    CudaAccelerator().set_device(device);
    bool right = false;
    {
      Rig rig(comm, 1_MiB, 1_MiB);
      const auto call = prepare(rig);
      const std::size_t before = fake_cuda::counts().waits;
      if (comm.rank() == 0 && dropped != 0) fake_cuda::drop_wait(dropped);
      call();
      if (dropped == 0) waits = gather_values(comm, fake_cuda::counts().waits - before)[0];
      right = rig.right() && fake_cuda::faults().empty();
    }
    fake_cuda::reset();
    CudaAccelerator().set_device(device);
    return std::ranges::count(gather_values(comm, right ? 0 : 1), 1) != 0;
  };
  CHECK_FALSE(goes_wrong(0));
  int missed = 0;
  for (std::size_t nth = 1; nth <= waits; ++nth) missed += goes_wrong(nth) ? 1 : 0;
  return missed;
}

TEST_CASE("Each wait of a gather or a reduction is missed if it is dropped", "[ranks][double]") {
  const NcclSession session;
  const std::optional<NcclComm> comm = sharding_ranks();
  if (!comm) return;
  if (comm->size() == 1) return report_skip("one rank moves nothing that could be missed");
  const Shape shape{6, 100};

  // The copy of the rows waits for their writer and the last reader of its memory, and the gather
  // for that copy.
  CHECK(3 == waits_that_are_missed(*comm, [&](Rig& rig) {
          const TensorId id = rig.add(shape, 1, rig.host);
          rig.expect(id, 1, rig.first_stream);
          rig.set(id, 2, rig.second_stream);
          return [&rig, id] { rig.expect(id, 2, {}); };
        }));
  // Only another rank has changed its rows: the site waits for the reader, and the gather for it.
  CHECK(2 == waits_that_are_missed(*comm, [&](Rig& rig) {
          const TensorId id = rig.add(shape, 1, rig.host);
          rig.expect(id, 1, rig.first_stream);
          if (comm->rank() == 1) rig.set(id, 1, rig.host);
          return [&rig, id] { rig.expect(id, 1, {}); };
        }));
  // The term's stream waits for the rows' writer, and the reduction for that stream.
  CHECK(2 == waits_that_are_missed(*comm, [&](Rig& rig) {
          const TensorId id = rig.add(shape, 1, rig.second_stream);
          return [&rig, id] { rig.accumulate(id, 0, ReduceOp::sum, rig.first_stream); };
        }));
}

}  // namespace
}  // namespace spillway::test
