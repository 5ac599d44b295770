// AdamW on tensors in memory. Prints billions of elements a second, as JSON.
#include <spillway/optim/optimizer.hpp>
#include <spillway/store/tensor_store.hpp>

#include "bench/measure.hpp"
#include "bench/print.hpp"
#include "common/command_line.hpp"

namespace {

double speed(std::int64_t elements, const spillway::OptimizerOptions& options) {
  spillway::TensorStore<> store({.budget = spillway::unlimited});
  spillway::Optimizer optimizer(store, spillway::AdamW{}, options);
  const auto gradient = optimizer.add(store.create("w", spillway::DType::f32, {elements}));
  const auto tiles = spillway::detail::tiles_of(store, gradient, optimizer.tensors()[0].tile_rows);
  std::vector<double> seconds;
  for (int step = 0; step < 8; ++step) {
    for (const spillway::TensorId tile : tiles) {
      const auto lease = store.overwrite(tile);
      std::ranges::fill(lease.view().as<float>(), 0.01F);
    }
    seconds.push_back(bench::seconds_of([&] { optimizer.step(); }));
  }
  return static_cast<double>(elements) / bench::median({seconds.begin() + 1, seconds.end()}) / 1e9;
}

}  // namespace

int main(int argc, char** argv) {
  return cli::run("bench-adamw", "Times AdamW in memory.", [&](CLI::App& app) {
    std::int64_t elements = 0;
    std::size_t threads = 0;
    app.add_option("--elements", elements)->transform(cli::at_least(1L))->required();
    app.add_option("--threads", threads)->transform(cli::at_least(1))->required();
    app.parse(argc, argv);
    bench::print({{"speed", speed(elements, {.skip_non_finite = false, .threads = threads})},
                  {"with_norm", speed(elements, {.threads = threads})}});
  });
}
