// `spillway-gpt2 seed`: a model of GPT-2's shape with seeded weights, for machines with no network.
#pragma once

#include <vector>

#include <spillway/accel/generator.hpp>

#include "gpt2/config.hpp"
#include "gpt2/float_file.hpp"

namespace gpt2 {

inline void write_seeded_model(const std::filesystem::path& dir, const Config& config) {
  const std::int64_t width = config.width;
  FloatFile::Listing tensors{{"wte.weight", {config.vocabulary, width}},
                             {"wpe.weight", {config.positions, width}}};
  const auto add = [&](const std::string& name, spillway::Shape weight) {
    tensors.emplace_back(name + ".weight", weight);
    tensors.emplace_back(name + ".bias", spillway::Shape{weight[weight.rank() - 1]});
  };
  for (std::int64_t layer = 0; layer < config.layers; ++layer) {
    const std::string at = "h." + std::to_string(layer) + ".";
    add(at + "ln_1", {width});
    add(at + "attn.c_attn", {width, 3 * width});
    add(at + "attn.c_proj", {width, width});
    add(at + "ln_2", {width});
    add(at + "mlp.c_fc", {width, config.inner});
    add(at + "mlp.c_proj", {config.inner, width});
  }
  add("ln_f", {width});

  std::filesystem::create_directories(dir);
  FloatFile file(dir / "model.safetensors", tensors);
  spillway::Generator random(2);
  std::vector<float> values;
  std::int64_t written = 0;
  for (const auto& [name, shape] : tensors) {
    const float mean = shape.rank() == 1 && name.ends_with(".weight") ? 1 : 0;
    for (const std::int64_t end = written + shape.elements(); written < end;
         written += std::ssize(values)) {
      values.resize(static_cast<std::size_t>(std::min<std::int64_t>(end - written, 1 << 18)));
      for (float& value : values)
        value = mean + (static_cast<float>(random() >> 40) * 0x1p-24F - 0.5F) / 8;
      file.write(written, values);
    }
  }
  const nlohmann::json json = {{"model_type", "gpt2"},           {"n_layer", config.layers},
                               {"n_head", config.heads},         {"n_embd", width},
                               {"n_inner", config.inner},        {"n_positions", config.positions},
                               {"vocab_size", config.vocabulary}};
  if (!(std::ofstream(dir / "config.json") << json.dump(2) << std::endl)) {  // NOLINT(*-endl)
    throw std::runtime_error("cannot write config.json in '" + dir.string() + "'");
  }
  file.finish();
}

inline void seed_command(const std::filesystem::path& dir) {
  if (std::filesystem::exists(dir / "model.safetensors") ||
      std::filesystem::exists(dir / "config.json")) {
    throw std::runtime_error("'" + dir.string() + "' already holds a model; choose another folder");
  }
  write_seeded_model(dir, Config{});
}

}  // namespace gpt2
