// A mixture of experts, four times the size of its budget. Which experts a token needs is known
// only when its router has run, so they are hinted at and left out of the plan.
#include <array>
#include <cstdio>
#include <optional>
#include <random>
#include <vector>

#include <nlohmann/json.hpp>

#include <spillway/core/eigen.hpp>
#include <spillway/store/tensor_store.hpp>

#include "common/command_line.hpp"

using namespace spillway;

namespace {

constexpr int layer_count = 8;
constexpr int expert_count = 32;

struct Layer {
  TensorId shared;
  std::vector<TensorId> experts;
};

void run(const std::string& swap_dir, int tokens, int width, bool lru) {
  const std::size_t matrix_bytes = DType::f32.bytes(std::int64_t{width} * width);
  TensorStore<> store(
      {.budget = matrix_bytes * layer_count * (expert_count + 1) / 4, .swap_dirs = {swap_dir}});

  Generator random(1);
  const auto make = [&](const std::string& name) {
    const TensorId id = store.create(name, DType::f32, {width, width});
    const auto lease = store.overwrite(id);
    for (float& value : lease.view().as<float>())
      value = static_cast<float>(random() >> 56) - 127.5F;
    return id;
  };
  std::vector<Layer> layers;
  for (int i = 0; i < layer_count; ++i) {
    Layer& layer = layers.emplace_back(Layer{make("shared." + std::to_string(i)), {}});
    for (int e = 0; e < expert_count; ++e)
      layer.experts.push_back(make("expert." + std::to_string(i * expert_count + e)));
  }
  store.flush();

  // In place of a learned router: the nth most popular expert is chosen 1/n as often as the first.
  std::discrete_distribution<std::size_t> route(expert_count, 0, expert_count,
                                                [](double n) { return 1 / (n + 0.5); });
  Eigen::RowVectorXf x = Eigen::RowVectorXf::Ones(width);
  const StoreStats before = store.stats();
  const Timer timer;
  for (int token = 0; token < tokens; ++token) {
    const auto step = lru ? std::nullopt : std::optional(store.step("token"));
    for (const Layer& layer : layers) {
      const std::array chosen{layer.experts[route(random)], layer.experts[route(random)]};
      if (!lru)
        std::for_each(chosen.begin(), chosen.end(), [&](TensorId id) { store.prefetch(id); });

      const auto shared = store.read(layer.shared);  // Computed while the experts arrive.
      Eigen::RowVectorXf sum = x * as_matrix<float>(shared.view());
      for (const TensorId id : chosen) {
        const auto expert = store.read(id, {.record = lru});
        sum += x * as_matrix<float>(expert.view());
      }
      x = sum.normalized();
    }
  }
  const auto bytes_read = static_cast<double>(store.stats().bytes_read - before.bytes_read);
  const nlohmann::json report = {{"tokens_per_second", tokens / timer.seconds()},
                                 {"bytes_read_per_token", bytes_read / tokens},
                                 {"result", x.sum()}};
  std::puts(report.dump().c_str());
}

}  // namespace

int main(int argc, char** argv) {
  return cli::run("spillway-moe", "Experts in a quarter of their size.", [&](CLI::App& app) {
    std::string swap_dir;
    int tokens = 500;
    int width = 512;
    bool lru = false;
    app.add_option("--swap-dir", swap_dir)->check(cli::path())->required();
    app.add_option("--tokens", tokens)->transform(cli::at_least(1));
    app.add_option("--width", width)->transform(cli::at_least(64));
    app.add_flag("--lru", lru, "leaves out the hints and the steps, for a plain LRU cache");
    app.parse(argc, argv);
    run(swap_dir, tokens, width, lru);
  });
}
