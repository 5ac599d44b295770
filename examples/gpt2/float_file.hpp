#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <nlohmann/json.hpp>

#include <spillway/core/shape.hpp>
#include <spillway/io/atomic_file.hpp>

namespace gpt2 {

/// Writes a safetensors file of f32 tensors piece by piece and in any order, so that none is ever
/// whole in memory. It gets its name at `finish`.
class FloatFile {
 public:
  using Listing = std::vector<std::pair<std::string, spillway::Shape>>;

  FloatFile(const std::filesystem::path& path, const Listing& tensors) : file_(path) {
    nlohmann::json header = {{"__metadata__", {{"format", "pt"}}}};
    std::int64_t end = 0;
    for (const auto& [name, shape] : tensors) {
      const std::int64_t begin = std::exchange(end, end + 4 * shape.elements());
      header[name] = {{"dtype", "F32"},
                      {"shape", std::vector<std::int64_t>(shape.begin(), shape.end())},
                      {"data_offsets", {begin, end}}};
    }
    std::string text = header.dump();
    text.resize((text.size() + 7) / 8 * 8, ' ');
    const std::uint64_t length = text.size();
    file_.write(0, std::as_bytes(std::span(&length, 1)));
    file_.write(sizeof length, std::as_bytes(std::span(text)));
    data_start_ = sizeof length + length;
  }

  /// `element` counts from the start of the first tensor.
  void write(std::int64_t element, std::span<const float> values) {
    file_.write(data_start_ + 4 * static_cast<std::uint64_t>(element), std::as_bytes(values));
  }

  void finish() { file_.commit(); }

 private:
  spillway::AtomicFile file_;
  std::uint64_t data_start_ = 0;
};

}  // namespace gpt2
