#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <nlohmann/json.hpp>

#include <spillway/core/shape.hpp>

namespace gpt2 {

/// Writes a safetensors file of f32 tensors piece by piece and in any order, so that none is ever
/// whole in memory. It gets its name at `finish`.
class FloatFile {
 public:
  using Listing = std::vector<std::pair<std::string, spillway::Shape>>;

  FloatFile(std::filesystem::path path, const Listing& tensors)
      : path_(replaceable(std::move(path))),
        partial_(path_.string() + ".partial"),
        out_(partial_, std::ios::binary) {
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
    for (int shift = 0; shift < 64; shift += 8) out_.put(static_cast<char>(text.size() >> shift));
    out_ << text;
    data_start_ = 8 + std::ssize(text);
    check();
  }
  FloatFile(const FloatFile&) = delete;
  FloatFile& operator=(const FloatFile&) = delete;
  ~FloatFile() {
    std::error_code gone_after_finish;
    std::filesystem::remove(partial_, gone_after_finish);
  }

  /// `element` counts from the start of the first tensor.
  void write(std::int64_t element, std::span<const float> values) {
    out_.seekp(data_start_ + 4 * element);
    out_.write(reinterpret_cast<const char*>(values.data()), 4 * std::ssize(values));
    check();
  }

  void finish() {
    out_.close();
    check();
    std::filesystem::rename(partial_, path_);
  }

 private:
  /// The rename would put a plain file in the place of a pipe or a device.
  static std::filesystem::path replaceable(std::filesystem::path path) {
    if (std::error_code absent; std::filesystem::is_other(path, absent)) {
      throw std::runtime_error("cannot write '" + path.string() + "': it is not a plain file");
    }
    return path;
  }

  void check() const {
    if (out_) return;
    const int number = errno;
    throw spillway::Error(
        spillway::Errc::io,
        "cannot write '" + path_.string() + "': " + std::generic_category().message(number),
        number);
  }

  std::filesystem::path path_;
  std::filesystem::path partial_;
  std::ofstream out_;
  std::int64_t data_start_ = 0;
};

}  // namespace gpt2
