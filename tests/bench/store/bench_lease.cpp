#include <spillway/store/tensor_store.hpp>

#include "bench/measure.hpp"
#include "bench/print.hpp"
#include "common/command_line.hpp"

using namespace spillway;

namespace {

constexpr const char* description =
    "Prints the nanoseconds to take and release a lease on a resident tensor, as JSON.";

void run(int count, std::size_t used) {
  TensorStore<> store({.budget = 1_GiB, .swap_dirs = {"."}});
  const TensorId table = store.create("table", DType::f32, {count / 2, 256});
  std::vector<TensorId> ids;
  for (int i = 0; i < count / 2; ++i) {
    ids.push_back(store.create(std::to_string(i), DType::f32, {256}));
    ids.push_back(store.rows(table, i, i + 1));
  }
  for (const TensorId id : ids) store.read(id).release();
  ids.resize(std::min(used, ids.size()));
  const auto nanoseconds = [&](const char* phase, auto lease) {
    std::vector<double> samples;
    for (std::size_t pass = 0; pass < 5 + 500'000 / ids.size(); ++pass) {
      std::optional<Step> step;
      if (phase != nullptr) step.emplace(store.step(phase));
      samples.push_back(bench::seconds_of([&] { std::for_each(ids.begin(), ids.end(), lease); }));
    }
    return bench::median(samples) * 1e9 / static_cast<double>(ids.size());
  };
  const auto read = [&](TensorId id) { store.read(id).release(); };
  const auto update = [&](TensorId id) { store.update(id).release(); };
  bench::print({{"read", nanoseconds(nullptr, read)},
                {"update", nanoseconds(nullptr, update)},
                {"read in a step", nanoseconds("r", read)},
                {"update in a step", nanoseconds("u", update)}});
}

}  // namespace

int main(int argc, char** argv) {
  return cli::run("bench-lease", description, [&](CLI::App& app) {
    int count = 1000;
    app.add_option("--tensors", count);
    std::size_t used = 1000;
    app.add_option("--used", used, "how many of them are leased in turn");
    app.parse(argc, argv);
    run(count, used);
  });
}
