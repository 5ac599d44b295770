// AdamW on tensors in memory. Prints billions of elements a second, as JSON.
#include <spillway/optim/optimizer.hpp>
#include <spillway/store/tensor_store.hpp>

#include "bench/measure.hpp"
#include "common/arguments.hpp"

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
  constexpr const char* usage = "usage: bench-adamw --elements N --threads N\n";
  return cli::run(argc, argv, "bench-adamw", usage, [](std::span<const std::string_view> words) {
    const cli::Arguments arguments(words, {"--elements", "--threads"});
    const auto elements = arguments.number<std::int64_t>("--elements", 1);
    const auto threads = arguments.number<std::size_t>("--threads", 1);
    std::printf("{\"speed\": %f, \"with_norm\": %f}\n",
                speed(elements, {.skip_non_finite = false, .threads = threads}),
                speed(elements, {.threads = threads}));
  });
}
