// One measurement of the store for each case, as JSON. bench_calls.py drives it.
#include <map>
#include <numeric>
#include <random>
#include <sstream>

#include <spillway/checkpoint/checkpoint.hpp>

#include "bench/measure.hpp"
#include "bench/print.hpp"
#include "common/command_line.hpp"
#include "model_file.hpp"
#include "store/soak.hpp"
#include "support/lazy_device.hpp"

using namespace spillway;

namespace {

using Figures = nlohmann::ordered_json;
using Store = TensorStore<>;

double ratio(std::size_t a, std::size_t b) {
  return static_cast<double>(a) / static_cast<double>(b);
}
auto all_of(std::size_t bytes) {
  return [=](std::size_t) { return bytes; };
}

/// Tokens that each take 8 of 128 experts, of three tensors each, in `layers` layers.
template <class AnyStore>
void route(AnyStore& store, const std::vector<TensorId>& ids, std::size_t layers, int tokens) {
  std::mt19937 random(1);
  std::discrete_distribution<std::size_t> choice(128, 0, 128, [](double n) { return 1 / (n + 4); });
  for (std::size_t turn = 0; turn < layers * static_cast<std::size_t>(tokens); ++turn) {
    std::vector<TensorId> chosen;
    for (int i = 0; i < 8; ++i)
      std::copy_n(&ids[3 * (turn % layers * 128 + choice(random))], 3, std::back_inserter(chosen));
    for (const TensorId id : chosen) store.prefetch(id);
    for (const TensorId id : chosen) store.read(id, {.record = false}).release();
  }
}

template <class AnyStore>
std::size_t ready_bytes(AnyStore& store, const std::vector<TensorId>& ids) {
  std::size_t bytes = 0;
  for (const TensorId id : ids)
    bytes += store.is_ready(id) ? DType::u8.bytes(store.info(id).shape[0]) : 0;
  return bytes;
}

Figures experts() {
  Store store({.budget = 400_MiB});
  const auto ids = bench::ModelFile().attach(store, 5 * 128 * 3, [](std::size_t i) -> std::size_t {
    return i % 3 == 2 ? 1'290'240 : 884'736;
  });
  route(store, ids, 5, 60);
  const StoreStats stats = store.stats();
  return {
      {"remapped", ratio(stats.remapped_bytes, stats.bytes_read)},
      {"filled", ratio(ready_bytes(store, ids), store.budget_bytes() - store.reserved_bytes())}};
}

Figures device_experts() {
  TensorStore<test::LazyDevice> store({.budget = 64_MiB, .device_budget = 256_MiB});
  const auto ids = bench::ModelFile().attach(store, 128 * 3, all_of(3_MiB));
  route(store, ids, 1, 20);
  return {{"filled", ratio(ready_bytes(store, ids), 256_MiB)}};
}

/// Sizes are scaled by 1/32.
Figures routes(const std::string& path) {
  Figures hits;
  for (const std::size_t mebibytes : {1000U, 1500U, 2000U, 3000U, 4000U}) {
    std::ifstream file(path);
    std::string line, kind;
    std::size_t layer = 0, bytes = 0, hit = 0, all = 0;
    const auto scaled = [](std::size_t size) { return detail::round_up(size / 32, 4096); };
    std::map<std::size_t, std::size_t> sizes;  // So that the budget is padded as they are.
    while (file >> kind >> layer >> bytes && std::getline(file, line)) sizes[layer] = bytes;
    double padding = 0;
    for (const auto& [index, size] : sizes)
      padding += ratio(scaled(size), size) / ratio(sizes.size(), 1);
    Store store({.budget = Store::budget_for(
                     static_cast<std::size_t>(ratio(mebibytes * 1_MiB, 1) * padding))});
    for (file = std::ifstream(path); std::getline(file, line);) {
      std::istringstream words(line);
      words >> kind >> layer >> bytes;
      for (std::size_t expert = 0; words >> expert;) {
        const std::string name = detail::concat(layer, '.', expert);
        const bool known = store.contains(name);
        const TensorId id = known ? store.find(name)
                                  : store.attach(name, DType::u8, {scaled(bytes)}, "model.bin", 0);
        if (kind == "decode") ++all, hit += store.is_ready(id) ? 1U : 0U;
        store.read(id, {.record = false}).release();
      }
    }
    hits[std::to_string(mebibytes)] = 100 * ratio(hit, all);
  }
  return hits;
}

/// Each access works for as long as a drive of `gbps` takes to bring it.
Figures first_step(double gbps) {
  Store store({.budget = 256_MiB});
  const auto ids = bench::ModelFile().attach(store, 256, all_of(4_MiB));
  const double work = 4_MiB / gbps / 1e9;
  std::vector<StepAccess> declared;
  for (const TensorId id : ids) declared.push_back({id});
  const double seconds = bench::seconds_of([&] {
    const auto step = store.step("prompt", declared);
    for (const TensorId id : ids) {
      const auto lease = store.read(id);
      for (const Timer timer; timer.seconds() < work;) {
      }
    }
  });
  return {{"seconds", seconds}, {"compute_seconds", 256 * work}};
}

Figures gather() {
  constexpr std::int64_t count = bench::ModelFile::bytes / 3_KiB;
  Store store({.budget = 256_MiB});
  const TensorId table =
      store.attach("table", DType::u8, {count, 3_KiB}, bench::ModelFile().path, 0);
  std::mt19937 random(std::random_device{}());
  std::vector<std::int64_t> rows(1000);
  std::vector<std::byte> to(rows.size() * 3_KiB);
  std::vector<double> seconds(9);
  for (double& one : seconds) {
    std::ranges::generate(rows, [&] { return static_cast<std::int64_t>(random() % count); });
    one = bench::seconds_of(
        [&] { store.gather_rows(table, rows, {to.data(), DType::u8, {1000, 3_KiB}}); });
  }
  return {{"rows_per_second", 1000 / bench::median(seconds)}};
}

/// GPT-2's caches: 24 tensors with rows of 3 KiB, beside 48 MiB of weights.
Figures conversations() {
  constexpr std::int64_t first = 900, last = 1000;
  Store store(
      {.budget = Store::budget_for(48_MiB + 24 * last * 3_KiB * 17 / 16), .swap_dirs = {"."}});
  const auto weights = bench::ModelFile().attach(store, 24, all_of(2_MiB));
  std::vector<TensorId> caches;
  for (int i = 0; i < 4 * 24; ++i) {
    test::fill(store,
               caches.emplace_back(
                   store.create_growing(detail::concat("kv", i), DType::u8, {first, 3_KiB})),
               1);
  }
  StoreStats before;
  for (std::int64_t rows = first + 1; rows <= last;
       rows += rows == first + 3 ? last - first - 15 : 1) {
    const std::int64_t had = store.info(caches[0]).shape[0];
    if (rows == last - 9) before = store.stats();
    for (std::size_t chat = 0; chat < 4; ++chat) {
      const auto step = store.step("decode");
      for (std::size_t i = 0; i < 24; ++i) {
        const TensorId cache = caches[24 * chat + i];
        store.read(weights[i]).release();
        store.resize(cache, rows);
        test::fill(store, store.rows(cache, had, rows), 2);
        store.read(cache).release();
      }
    }
  }
  const StoreStats after = store.stats();
  return {{"demand_fetches", ratio(after.demand_fetches - before.demand_fetches, 40)},
          {"bytes_read", ratio(after.bytes_read - before.bytes_read, 40)},
          {"bytes_written", ratio(after.bytes_written - before.bytes_written, 40)}};
}

Figures warm() {
  const bench::ModelFile file;
  const int fd = ::open(file.path.c_str(), O_RDONLY | O_CLOEXEC);
  const auto plain = [&] {
    const detail::Pages memory(file.bytes + 1_MiB);
    return bench::seconds_of([&] {
      for (std::size_t at = 0; at <= file.bytes; at += 1_MiB) {
        if (::pread(fd, &memory.bytes()[at], 1_MiB, static_cast<off_t>(at)) < 0)
          throw std::runtime_error("pread");
      }
    });
  };
  plain();
  const double pread_seconds = plain();
  ::close(fd);
  Store store({.budget = 2_GiB});
  const auto ids = file.attach(store, 256, all_of(4_MiB), 8);
  const double seconds = bench::seconds_of([&] {
    const auto step = store.step();
    for (const TensorId id : ids) store.read(id).release();
  });
  return {{"seconds", seconds}, {"pread_seconds", pread_seconds}};
}

Figures streaming_cpu(std::size_t offset, std::size_t alignment) {
  Store store({.budget = 64_MiB});
  const auto ids = bench::ModelFile().attach(store, 256, all_of(3600_KiB), offset, alignment);
  double before = 0;
  for (int pass = 0; pass < 4; ++pass) {
    if (pass == 2) before = bench::cpu_seconds();
    const auto step = store.step();
    for (const TensorId id : ids) store.read(id).release();
  }
  return {{"cpu_seconds", bench::cpu_seconds() - before}};
}

Figures soak() {
  test::Soak run;
  Figures figures;
  for (const char* part : {"first", "second", "third", "fourth", "last"}) {
    const double before = bench::cpu_seconds();
    run.run(2'000'000);
    figures[detail::concat(part, ", CPU us")] = (bench::cpu_seconds() - before) / 2;
    figures[detail::concat(part, ", heap MiB")] = bench::heap_bytes() / 1_MiB;
  }
  if (run.wrong != 0 || !run.within_budget()) throw std::runtime_error("the soak went wrong");
  return figures;
}

Figures many_tensors() {
  const test::TempDir dir;
  Store store({.budget = 16_MiB, .swap_dirs = {dir.path()}});
  std::vector<TiledTensor> tensors;
  for (int i = 0; i < 100'000; ++i) {
    const std::string name = detail::concat("model.layers.", i, ".weight");
    test::fill(store, tensors.emplace_back(TiledTensor{store.create(name, DType::f32, {1024})}).id,
               1);
  }
  Figures peaks;
  const auto note = [&](const char* phase) {
    peaks[phase] = bench::proc_figure("/proc/self/status", "VmHWM:") / 1024;
  };
  note("filled");
  const auto saved = save_checkpoint(store, dir.path(), tensors);
  note("saved");
  load_checkpoint(store, saved, tensors);
  note("loaded");
  for (int pass = 0; pass < 2; ++pass) {
    const auto step = store.step();
    for (const TiledTensor& tensor : tensors) store.read(tensor.id).release();
  }
  note("planned");
  return peaks;
}

}  // namespace

int main(int argc, char** argv) {
  return cli::run("bench-calls", "Runs one case in the working directory.", [&](CLI::App& app) {
    std::string name;
    std::string word;
    const std::map<std::string, std::function<Figures()>> cases{
        {"experts", experts},
        {"device-experts", device_experts},
        {"routes", [&] { return bench::ModelFile(), routes(word); }},
        {"first-step", [&] { return first_step(std::stod(word)); }},
        {"gather", gather},
        {"conversations", conversations},
        {"warm", warm},
        {"aligned", [] { return streaming_cpu(0, 64); }},
        {"at-32", [&] { return streaming_cpu(32, std::stoul(word)); }},
        {"soak", soak},
        {"many-tensors", many_tensors}};
    app.add_option("case", name)->check(CLI::IsMember(cases))->required();
    app.add_option("argument", word);
    app.parse(argc, argv);
    bench::print(cases.at(name)());
  });
}
