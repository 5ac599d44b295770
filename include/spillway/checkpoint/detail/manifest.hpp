// manifest.json, which says what a checkpoint holds. docs/checkpoints.md defines the format.
#pragma once

#include <charconv>
#include <cinttypes>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include <spillway/checkpoint/safetensors_writer.hpp>
#include <spillway/checkpoint/training_state.hpp>

namespace spillway::detail {

struct Manifest {
  static constexpr const char* file_name = "manifest.json";
  static constexpr std::string_view format = "spillway-checkpoint";
  static constexpr std::uint64_t version = 1;

  /// A whole tensor, however the files divide it.
  struct Tensor {
    std::string dtype;  ///< As safetensors names it.
    std::vector<std::int64_t> shape;

    friend bool operator==(const Tensor&, const Tensor&) = default;
  };
  static Tensor describe(const NamedBox& whole) {
    return {safetensors::dtype_name(whole), {whole.shape.begin(), whole.shape.end()}};
  }

  TrainingState state{};
  std::map<std::string, Tensor> tensors{};
  std::vector<FileRecord> files{};
};

inline std::string to_hex(std::uint64_t value) {
  std::array<char, 17> digits{};
  std::snprintf(digits.data(), digits.size(), "%016" PRIx64, value);
  return digits.data();
}

inline std::uint64_t from_hex(const std::string& text) {
  std::uint64_t value = 0;
  std::from_chars(text.data(), text.data() + text.size(), value, 16);
  if (to_hex(value) != text) fail(Errc::bad_format, shown(text), " is not 16 hexadecimal digits");
  return value;
}

/// A manifest's first line, which holds the checksum of all the others.
inline std::string manifest_seal(std::string_view other_lines) {
  return concat("{\"xxh3\": \"", to_hex(checksum(std::as_bytes(std::span(other_lines)))), "\",\n");
}

inline std::string to_text(const Manifest& manifest) {
  using Json = nlohmann::json;
  const TrainingState& state = manifest.state;
  Json json = {
      {"format", Manifest::format},
      {"version", Manifest::version},
      {"step", state.step},
      {"generator",
       {{"seed", to_hex(state.generator.seed)}, {"offset", to_hex(state.generator.offset)}}},
      {"metadata", state.metadata},
      {"tensors", Json::object()},
      {"files", Json::object()}};
  if (state.optimizer_steps) json["optimizer_steps"] = *state.optimizer_steps;
  for (const auto& [name, tensor] : manifest.tensors) {
    json["tensors"][name] = {{"dtype", tensor.dtype}, {"shape", tensor.shape}};
  }
  for (const FileRecord& file : manifest.files) {
    Json& entry = json["files"][file.name] = {{"bytes", file.size_bytes},
                                              {"header_xxh3", to_hex(file.header_checksum)},
                                              {"chunk_bytes", file.chunk_bytes},
                                              {"xxh3", Json::object()}};
    for (const auto& [name, sums] : file.checksums) {
      std::string digits;
      for (const std::uint64_t sum : sums) digits += to_hex(sum);
      entry["xxh3"][name] = digits;
    }
  }
  const std::string other_lines = safetensors::json_text(json, 1).substr(2) + '\n';
  if (other_lines.size() + manifest_seal("").size() > safetensors::max_header_bytes) {
    fail(Errc::invalid_argument, "a manifest of ", other_lines.size(),
         " bytes could not be read back; keep large metadata in a tensor");
  }
  return manifest_seal(other_lines) + other_lines;
}

inline Manifest manifest_from(const nlohmann::json& json) {
  using Object = nlohmann::json::object_t;
  Manifest manifest;
  json.at("step").get_to(manifest.state.step);
  if (json.contains("optimizer_steps")) {
    manifest.state.optimizer_steps = json.at("optimizer_steps").get<std::uint64_t>();
  }
  json.at("metadata").get_to(manifest.state.metadata);
  const auto hex = [](const nlohmann::json& text) { return from_hex(text.get<std::string>()); };
  const nlohmann::json& generator = json.at("generator");
  manifest.state.generator = {hex(generator.at("seed")), hex(generator.at("offset"))};
  for (const auto& [name, tensor] : json.at("tensors").get_ref<const Object&>()) {
    tensor.at("dtype").get_to(manifest.tensors[name].dtype);
    tensor.at("shape").get_to(manifest.tensors[name].shape);
  }
  for (const auto& [name, file] : json.at("files").get_ref<const Object&>()) {
    if (name.find('/') != std::string::npos) {
      fail(Errc::bad_format, "it names ", shown(name), ", which is outside its folder");
    }
    FileRecord& record = manifest.files.emplace_back();
    record = {name, file.at("bytes").get<std::uint64_t>(), hex(file.at("header_xxh3")),
              file.at("chunk_bytes").get<std::uint64_t>()};
    if (record.chunk_bytes == 0) fail(Errc::bad_format, "chunk_bytes of ", shown(name), " is 0");
    for (const auto& [tensor, sums] : file.at("xxh3").get_ref<const Object&>()) {
      const auto& digits = sums.get_ref<const std::string&>();
      for (std::size_t at = 0; at < digits.size(); at += 16) {
        record.checksums[tensor].push_back(from_hex(digits.substr(at, 16)));
      }
    }
  }
  return manifest;
}

inline Manifest parse_manifest(std::string_view text) {
  const auto json = nlohmann::json::parse(text, nullptr, false);
  if (json.is_discarded()) fail(Errc::corrupt, "it is damaged: it is not JSON");
  try {
    if (json.at("format").get<std::string>() != Manifest::format) {
      fail(Errc::bad_format, "it is not that of a spillway checkpoint");
    }
    // The version comes first, since a later one may be sealed in another way.
    if (const auto version = json.at("version").get<std::uint64_t>();
        version != Manifest::version) {
      fail(Errc::bad_format, "its format is version ", version, ", but this build reads version ",
           Manifest::version, "; use a newer spillway");
    }
    if (!text.starts_with(manifest_seal(text.substr(text.find('\n') + 1)))) {
      fail(Errc::corrupt, "it is damaged or was edited: its checksum does not match");
    }
    return manifest_from(json);
  } catch (const nlohmann::json::exception& error) {
    fail(Errc::bad_format, "a field is missing or of the wrong type: ", shown(error.what()));
  }
}

/// Whether `text` is right as far as it goes, but lacks its end.
inline bool is_cut_off(const std::string& text) {
  if (text.ends_with("\n}\n")) return false;
  try {
    std::ignore = nlohmann::json::parse(text);
    return text.starts_with(manifest_seal(text.substr(text.find('\n') + 1) + '\n'));
  } catch (const nlohmann::json::parse_error& error) {
    return error.byte > text.size();
  } catch (const nlohmann::json::exception&) {
    return false;
  }
}

inline std::string read_manifest_text(const std::filesystem::path& checkpoint) {
  const InputFile file(checkpoint / Manifest::file_name);
  if (file.size() > safetensors::max_header_bytes) {
    fail(Errc::bad_format, "it passes the limit of ", safetensors::max_header_bytes, " bytes");
  }
  return file.read(0, file.size());
}

inline Manifest read_manifest(const std::filesystem::path& checkpoint) {
  try {
    return parse_manifest(read_manifest_text(checkpoint));
  } catch (const Error& error) {
    throw with_context(error, Manifest::file_name);
  }
}

}  // namespace spillway::detail
