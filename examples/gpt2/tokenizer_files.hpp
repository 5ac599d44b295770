// Reads a byte-level BPE vocabulary from either of the forms that Hugging Face publishes.
#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <spillway/core/json_reader.hpp>

namespace gpt2 {

/// What the files say, with tokens still spelled in the printable alphabet that they use for bytes.
class TokenizerFiles {
 public:
  struct AddedToken {
    std::string text{};
    int id = -1;
  };

  std::vector<std::string> tokens;  ///< By id. Empty where an id is unused.
  std::string merges;               ///< A line "left right" for each, the first to apply first.
  std::vector<AddedToken> added;    ///< Matched whole, before the text is split into words.
  bool add_prefix_space = false;

  static bool present_in(const std::filesystem::path& dir) {
    return has(dir / "tokenizer.json") || (has(dir / "vocab.json") && has(dir / "merges.txt"));
  }

  /// Prefers tokenizer.json, as transformers does.
  explicit TokenizerFiles(const std::filesystem::path& dir) : file_(dir) {
    if (!present_in(dir)) {
      throw spillway::Error(spillway::Errc::io,
                            "reading the tokenizer in '" + dir.string() +
                                "': it needs tokenizer.json, or vocab.json and merges.txt");
    }
    if (has(dir / "tokenizer.json")) {
      read_json(dir / "tokenizer.json", &TokenizerFiles::on_tokenizer_value);
    } else {
      read_merges(dir / "merges.txt");
      read_json(dir / "vocab.json", &TokenizerFiles::on_vocabulary_value);
    }
    if (tokens.empty()) refuse("it has no vocabulary");
    if (has(dir / "added_tokens.json")) {
      read_json(dir / "added_tokens.json", &TokenizerFiles::on_added_value);
    }
    if (has(dir / "tokenizer_config.json")) {
      read_json(dir / "tokenizer_config.json", &TokenizerFiles::on_config_value);
    }
  }

 private:
  using Json = nlohmann::json;
  using Keys = std::span<const std::string>;

  static constexpr int max_tokens = 1 << 20;

  static bool has(const std::filesystem::path& file) {
    std::error_code ignored;
    return std::filesystem::is_regular_file(file, ignored);
  }

  [[noreturn]] void refuse(const std::string& why) const {
    throw spillway::Error(spillway::Errc::bad_format,
                          "reading the tokenizer file '" + file_.string() + "': " + why);
  }

  std::ifstream open(const std::filesystem::path& file) {
    file_ = file;
    std::ifstream stream(file, std::ios::binary);
    if (!stream) refuse("it cannot be opened; check its permissions");
    std::string start(23, '\0');
    stream.read(start.data(), std::ssize(start));
    if (start == "version https://git-lfs") refuse("it is a Git LFS pointer; run `git lfs pull`");
    if (start.starts_with("\xFF\xFE") || start.starts_with("\xFE\xFF")) {
      refuse("it is UTF-16 text; save it as UTF-8");
    }
    stream.clear();
    stream.seekg(start.starts_with("\xEF\xBB\xBF") ? 3 : 0);
    return stream;
  }

  void read_merges(const std::filesystem::path& file) {
    std::ifstream stream = open(file);
    for (std::string line; std::getline(stream, line);) {
      line.erase(line.find_last_not_of(" \t\r") + 1);
      if (line.empty() || line.starts_with("#version")) continue;
      merges += line + '\n';
    }
  }

  /// Visits each scalar, and each object or list, as an empty one, when it ends. A document of a
  /// vocabulary would take ten times its file.
  void read_json(const std::filesystem::path& file,
                 void (TokenizerFiles::*on_value)(const Keys&, const Json&)) {
    std::ifstream stream = open(file);
    std::string piece(1 << 16, '\0');
    const auto next = [&] {
      stream.read(piece.data(), std::ssize(piece));
      return std::string_view(piece.data(), static_cast<std::size_t>(stream.gcount()));
    };
    try {
      spillway::read_json(next, [&](const spillway::JsonField& root) {
        if (root.closing() || root.value().is_primitive())
          (this->*on_value)(root.keys(), root.value());
      });
    } catch (const spillway::Error& error) {
      refuse(error.what());
    } catch (const std::invalid_argument& error) {
      refuse(error.what());
    }
  }

  int id_of(const std::string& token, const Json& id) const {
    if (!id.is_number_unsigned() || id.get<std::uint64_t>() >= max_tokens) {
      throw std::invalid_argument("the id of '" + token + "' is not a whole number below " +
                                  std::to_string(max_tokens));
    }
    return id.get<int>();
  }

  void add_token(const std::string& token, const Json& id) {
    const auto index = static_cast<std::size_t>(id_of(token, id));
    if (index >= tokens.size()) tokens.resize(index + 1);
    if (!tokens[index].empty())
      throw std::invalid_argument("two tokens have the id " + std::to_string(index));
    tokens[index] = token;
  }

  void on_vocabulary_value(const Keys& keys, const Json& value) {
    if (keys.size() == 1) add_token(keys[0], value);
  }

  void on_added_value(const Keys& keys, const Json& value) {
    if (keys.size() == 1 && !keys[0].empty()) added.push_back({keys[0], id_of(keys[0], value)});
  }

  void on_config_value(const Keys& keys, const Json& value) {
    if (keys.size() == 1 && keys[0] == "add_prefix_space") add_prefix_space = value == true;
  }

  void on_tokenizer_value(const Keys& keys, const Json& value) {
    if (keys.size() >= 3 && keys[0] == "model" && keys[1] == "vocab") {
      add_token(keys[2], value);
    } else if (keys.size() >= 3 && keys[0] == "model" && keys[1] == "merges") {
      // Old files have "left right", and new ones ["left", "right"].
      if (value.is_string()) merges += value.get_ref<const std::string&>();
      if (value.is_array() && merges.ends_with(' ')) merges.pop_back();
      merges += keys.size() == 3 ? '\n' : ' ';
    } else if (keys.size() >= 2 && keys[0] == "added_tokens") {
      on_added_token_value(keys, value);
    } else if (keys.size() == 2) {
      on_setting(keys[0] + '.' + keys[1], value);
    }
  }

  void on_added_token_value(const Keys& keys, const Json& value) {
    if (keys.size() == 2) {
      if (pending_.text.empty() || pending_.id < 0)
        throw std::invalid_argument("an added token lacks its content or id");
      added.push_back(std::exchange(pending_, {}));
    } else if (keys[2] == "content" && value.is_string()) {
      pending_.text = value.get<std::string>();
    } else if (keys[2] == "id") {
      pending_.id = id_of("an added token", value);
    } else {
      on_setting("added_tokens." + keys[2], value);
    }
  }

  /// Refuses the settings under which these tokens would be right but their use wrong.
  void on_setting(const std::string& name, const Json& value) {
    if (name == "pre_tokenizer.add_prefix_space") add_prefix_space = value == true;
    const bool differs =
        name == "normalizer.type" || (name == "model.type" && value != "BPE") ||
        (name == "pre_tokenizer.type" && value != "ByteLevel") ||
        (name == "pre_tokenizer.use_regex" && value == false) ||
        (value == true && (name == "model.ignore_merges" || name == "added_tokens.lstrip" ||
                           name == "added_tokens.rstrip" || name == "added_tokens.single_word"));
    if (differs)
      throw std::invalid_argument(name + " is " + value.dump() +
                                  ", so it is not a GPT-2 tokenizer");
  }

  std::filesystem::path file_;  // The one being read.
  AddedToken pending_;
};

}  // namespace gpt2
