// A server's loop. Two workers answer six conversations, whose KV caches grow, go to disk while
// they wait, and come back. Meanwhile a second model comes and goes, and the budget shrinks and
// grows.
#include <array>
#include <cstdio>
#include <future>
#include <vector>

#include <nlohmann/json.hpp>

#include <spillway/core/eigen.hpp>
#include <spillway/store/tensor_store.hpp>

#include "common/command_line.hpp"

using namespace spillway;

namespace {

using Store = TensorStore<>;
constexpr int layer_count = 4;
constexpr int width = 256;

struct Model {
  std::string name;
  std::vector<TensorId> layers{};
};

/// A real server would call `attach_safetensors(store, path, {.prefix = name})`.
Model load(Store& store, const std::string& name) {
  Model model{name};
  Generator random(name.size());
  for (int i = 0; i < layer_count; ++i) {
    model.layers.push_back(store.create(name + std::to_string(i), DType::f32, {width, width}));
    const auto lease = store.overwrite(model.layers.back());
    for (float& value : lease.view().as<float>())
      value = static_cast<float>(random() >> 56) - 127.5F;
  }
  return model;
}

struct Conversation {
  Eigen::RowVectorXf state;
  std::vector<TensorId> caches{};
  std::int64_t tokens = 0;
};

void decode(Store& store, const Model& model, Conversation& chat) {
  const auto step = store.step(model.name);  // One name for each model, whichever the conversation.
  const std::int64_t row = chat.tokens++;
  for (std::size_t i = 0; i < layer_count; ++i) {
    auto weights = store.read(model.layers[i]);
    const Eigen::RowVectorXf key = (chat.state * as_matrix<float>(weights.view())).normalized();
    weights.release();

    store.resize(chat.caches[i], row + 1);
    auto last = store.overwrite(store.rows(chat.caches[i], row, row + 1));
    as_matrix<float>(last.view()) = key;
    last.release();

    const auto cache = store.read(chat.caches[i]);
    const auto keys = as_matrix<float>(cache.view());
    chat.state = (key * keys.transpose() * keys).normalized();
  }
}

void serve(const std::string& swap_dir, std::size_t budget, int tokens) {
  Store store({.budget = budget, .swap_dirs = {swap_dir}});
  const Model main = load(store, "main/");
  std::vector<Conversation> chats;
  for (int c = 0; c < 6; ++c) {
    Conversation& chat = chats.emplace_back(Conversation{Eigen::RowVectorXf::Unit(width, c)});
    for (int i = 0; i < layer_count; ++i) {
      const std::string name = "chat " + std::to_string(c) + "/" + std::to_string(i);
      chat.caches.push_back(store.create_growing(name, DType::f32, {0, width}));
    }
  }

  const auto reply_to_all = [&](const Model& first, const Model& second) {
    const auto work = [&](const Model& model, std::size_t worker) {
      for (std::size_t c = worker; c < chats.size(); c += 2) {
        for (int token = 0; token < tokens; ++token) decode(store, model, chats[c]);
      }
    };
    auto other = std::async(std::launch::async, [&] { work(second, 1); });
    work(first, 0);
    other.get();
  };
  reply_to_all(main, main);
  reply_to_all(main, load(store, "second/"));
  store.erase_all("second/");
  store.set_budget(budget / 2);
  reply_to_all(main, main);
  const std::size_t used_when_halved = store.stats().used_bytes;
  store.set_budget(budget);
  reply_to_all(main, main);

  nlohmann::json report = {{"peak_bytes", store.stats().peak_bytes},
                           {"used_bytes_when_halved", used_when_halved}};
  for (const Conversation& chat : chats) report["results"].push_back(chat.state.sum());
  for (const StepStats& step : store.step_stats()) {
    report["models"][step.name] = {{"tokens", step.steps},
                                   {"seconds", step.seconds},
                                   {"bytes_read", step.bytes_read},
                                   {"demand_fetches", step.demand_fetches}};
  }
  std::puts(report.dump().c_str());
}

}  // namespace

int main(int argc, char** argv) {
  return cli::run(
      "spillway-serve", "Conversations that take turns in one budget.", [&](CLI::App& app) {
        std::string swap_dir;
        std::string budget = "4MiB";
        int tokens = 100;
        app.add_option("--swap-dir", swap_dir)->check(cli::path())->required();
        app.add_option("--budget", budget);
        app.add_option("--tokens", tokens, "in each reply")->transform(cli::at_least(1));
        app.parse(argc, argv);
        serve(swap_dir, parse_bytes(budget), tokens);
      });
}
