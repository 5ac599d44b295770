#pragma once

#include <cmath>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>

#include <nlohmann/json.hpp>

#include <spillway/core/error.hpp>

namespace gpt2 {

/// A model's sizes. The defaults are GPT-2 small's, as they are in transformers.
struct Config {
  std::int64_t layers = 12;
  std::int64_t heads = 12;
  std::int64_t width = 768;
  std::int64_t inner = 3072;
  std::int64_t positions = 1024;
  std::int64_t vocabulary = 50257;
  float epsilon = 1e-5F;
  bool scale_by_head = true;
  bool scale_by_layer = false;
  bool tied = true;

  std::int64_t head_width() const { return width / heads; }
  float attention_scale(std::int64_t layer) const {
    return (scale_by_head ? 1 / std::sqrt(static_cast<float>(head_width())) : 1) /
           (scale_by_layer ? static_cast<float>(layer + 1) : 1);
  }
};

inline std::string read_file(const std::filesystem::path& path) {
  std::ifstream in(path, std::ios::binary);
  if (in) return {std::istreambuf_iterator<char>(in), {}};
  const int number = errno;
  throw spillway::Error(
      spillway::Errc::io,
      "cannot read '" + path.string() + "': " + std::generic_category().message(number), number);
}

/// A config.json's text, made true of the one f32 file that training writes.
inline std::string as_exported(const std::string& text) {
  const auto original = nlohmann::ordered_json::parse(text);
  auto json = original;
  json.erase("transformers_weights");
  for (const char* key : {"dtype", "torch_dtype"}) {
    if (json.contains(key) && !json[key].is_null()) json[key] = "float32";
  }
  return json == original ? text : json.dump(2) + '\n';
}

/// Reads `config.json` in a model's folder.
inline Config read_config(const std::filesystem::path& dir) {
  const std::filesystem::path path = dir / "config.json";
  const auto refusal = [&](const std::string& why) {
    return spillway::Error(spillway::Errc::bad_format, "'" + path.string() + "': " + why);
  };
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored) && ignored != std::errc::permission_denied) {
    throw refusal("there is no such file; --model takes a folder with config.json and safetensors");
  }
  if (!ignored && std::filesystem::file_size(path, ignored) > (1 << 20))
    throw refusal("it is over 1 MiB");
  nlohmann::json json;
  try {
    json = nlohmann::json::parse(read_file(path));
  } catch (const nlohmann::json::exception& error) {
    throw refusal(std::string("it is not JSON: ") + error.what());
  }
  if (!json.is_object()) throw refusal("it must hold a JSON object");

  const auto field = [&]<class T>(const char* name, T otherwise) {
    if (!json.contains(name) || json[name].is_null()) return otherwise;
    try {
      return json[name].template get<T>();
    } catch (const nlohmann::json::exception&) {
      throw refusal(std::string(name) + " cannot be a " + json[name].type_name());
    }
  };
  const auto size = [&](const char* name, std::int64_t otherwise) {
    const double value = field(name, static_cast<double>(otherwise));
    if (value >= 1 && value <= (1 << 24) && value == std::floor(value)) {
      return static_cast<std::int64_t>(value);
    }
    throw refusal(std::string(name) + " must be a whole number from 1 to 16777216");
  };

  if (const auto type = field("model_type", std::string("gpt2")); type != "gpt2") {
    throw refusal("model_type is '" + type + "', but this program runs only 'gpt2'");
  }
  const auto activation = field("activation_function", std::string("gelu_new"));
  if (activation != "gelu_new" && activation != "gelu_pytorch_tanh" && activation != "gelu_fast") {
    throw refusal("activation_function is '" + activation + "', but only tanh GELU is built");
  }
  Config config;
  config.layers = size("n_layer", config.layers);
  config.heads = size("n_head", config.heads);
  config.width = size("n_embd", config.width);
  config.inner = size("n_inner", 4 * config.width);
  config.positions = size("n_positions", config.positions);
  config.vocabulary = size("vocab_size", config.vocabulary);
  config.epsilon = field("layer_norm_epsilon", config.epsilon);
  config.scale_by_head = field("scale_attn_weights", config.scale_by_head);
  config.scale_by_layer = field("scale_attn_by_inverse_layer_idx", config.scale_by_layer);
  config.tied = field("tie_word_embeddings", config.tied);
  if (config.width % config.heads != 0) throw refusal("n_embd must be a multiple of n_head");
  if (!(config.epsilon >= 0)) throw refusal("layer_norm_epsilon must not be negative");
  return config;
}

}  // namespace gpt2
