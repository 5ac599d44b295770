// The tokens to train on: from a text, or from a JSON file of batches.
#pragma once

#include <cmath>
#include <cstdint>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

#include "gpt2/text_file.hpp"
#include "gpt2/tokenizer.hpp"

namespace gpt2 {

/// A step takes the next `sequences` times `tokens` of the ids, which repeat as needed.
struct Corpus {
  std::vector<int> ids;
  std::int64_t sequences = 0;
  std::int64_t tokens = 0;

  std::uint64_t step_tokens() const { return static_cast<std::uint64_t>(sequences * tokens); }

  std::vector<int> batch_at(std::uint64_t position) const {
    std::vector<int> batch(step_tokens());
    for (int& id : batch) id = ids[position++ % ids.size()];
    return batch;
  }
};

/// Where text can be cut without changing its tokens: between a word and the blank after it.
inline std::size_t last_word_end(std::string_view text) {
  const std::size_t blank = text.find_last_of(" \n");
  return blank == std::string_view::npos ? 0 : text.find_last_not_of(" \t\n\v\f", blank) + 1;
}

/// At least the first `wanted` ids, or all that there are, which must be `least` or more. The rest
/// of a long file is not read.
inline std::vector<int> read_text_ids(const std::filesystem::path& path, const Tokenizer& tokenizer,
                                      std::uint64_t least, std::uint64_t wanted) {
  constexpr std::size_t longest_word = 1 << 20;
  TextFile file(path);
  std::vector<int> ids;
  std::string text;
  bool blank = true;
  for (bool more = true; more && ids.size() < std::max(least, wanted);) {
    more = file.append_to(text);
    blank = blank && text.find_first_not_of(" \t\n") == std::string::npos;
    const std::size_t end = more && text.size() < longest_word ? last_word_end(text) : text.size();
    const std::vector<int> part = tokenizer.encode(std::string_view(text).substr(0, end));
    ids.insert(ids.end(), part.begin(), part.end());
    text.erase(0, end);
  }
  if (blank) file.refuse("it is empty; give a file with text to train on");
  if (ids.size() < least) {
    file.refuse("it is too short: it has " + std::to_string(ids.size()) +
                " tokens, and one sequence takes " + std::to_string(least) +
                "; give more text, or lower --tokens");
  }
  return ids;
}

/// Reads {"train": [step][sequence][token]}, in which every step has the same shape.
inline Corpus read_batches(const std::filesystem::path& path) {
  TextFile file(path);
  std::string text;
  while (file.append_to(text)) {
  }
  nlohmann::json json;
  try {
    json = nlohmann::json::parse(text);
  } catch (const nlohmann::json::exception& error) {
    file.refuse(std::string("it is not JSON: ") + error.what());
  }
  if (!json.contains("train")) {
    file.refuse("it must be a JSON object whose \"train\" lists steps of sequences of token ids");
  }

  // The first list at each depth sets the size of the others.
  const auto check_list = [&](const nlohmann::json& list, const std::string& where,
                              std::int64_t& size, const char* of) {
    if (!list.is_array() || list.empty()) file.refuse(where + " must be a list of " + of);
    if (size == 0) size = std::ssize(list);
    if (size == std::ssize(list)) return;
    file.refuse(where + " has " + std::to_string(list.size()) + " " + of + ", but the first has " +
                std::to_string(size));
  };
  const auto at = [](const std::string& where, std::size_t index) {
    return where + "[" + std::to_string(index) + "]";
  };
  Corpus corpus;
  std::int64_t steps = 0;
  const nlohmann::json& train = json["train"];
  check_list(train, "train", steps, "steps");
  for (std::size_t step = 0; step < train.size(); ++step) {
    check_list(train[step], at("train", step), corpus.sequences, "sequences");
    for (std::size_t row = 0; row < train[step].size(); ++row) {
      const std::string where = at(at("train", step), row);
      check_list(train[step][row], where, corpus.tokens, "token ids");
      for (const nlohmann::json& id : train[step][row]) {
        const double value = id.is_number() ? id.get<double>() : -1;
        if (value < 0 || value > INT32_MAX || value != std::floor(value)) {
          file.refuse(where + " holds " +
                      (id.is_number() ? id.dump() : std::string("a JSON ") + id.type_name()) +
                      ", which is not a token id");
        }
        corpus.ids.push_back(static_cast<int>(value));
      }
    }
  }
  if (corpus.tokens < 2) file.refuse("a sequence needs at least 2 tokens");
  return corpus;
}

}  // namespace gpt2
