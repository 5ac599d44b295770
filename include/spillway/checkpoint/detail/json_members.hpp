#pragma once

#include <string>

#include <nlohmann/json.hpp>

#include <spillway/core/shape.hpp>

namespace spillway::detail {

inline std::string json_text(const nlohmann::json& json) {
  try {
    return json.dump();
  } catch (const nlohmann::json::exception&) {
    fail(Errc::invalid_argument, "names and metadata must be UTF-8; encode other bytes as text");
  }
}

inline nlohmann::json json_of(const Shape& shape) {
  return std::vector<std::int64_t>(shape.begin(), shape.end());
}

/// The text of an object, a member at a time: a document of many tensors takes ten times as much.
class JsonMembers {
 public:
  explicit JsonMembers(const char* separator = ",") : separator_(separator) {}

  void add(const std::string& key, const nlohmann::json& value) {
    add_text(json_text(key) + ':' + json_text(value));
  }
  void add(const std::string& key, const JsonMembers& object) {
    add_text(json_text(key) + ":{");
    text_.reserve(text_.size() + object.text_.size() + spare_bytes);
    text_.append(object.text_).append("}");
  }
  /// Any number of members, as `text` gives them.
  void add_text(std::string_view members) {
    if (!members.empty()) text_.append(text_.empty() ? "" : separator_).append(members);
  }

  /// Without the braces.
  const std::string& text() const { return text_; }
  std::string take() { return std::move(text_); }

 private:
  /// Room for what closes a long text, which would otherwise double it.
  static constexpr std::size_t spare_bytes = 64;

  const char* separator_;
  std::string text_;
};

}  // namespace spillway::detail
