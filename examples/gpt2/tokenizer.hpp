// GPT-2's byte-level byte-pair encoding.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <compare>
#include <cstddef>
#include <filesystem>
#include <functional>
#include <queue>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <spillway/core/error.hpp>

#include "tokenizer_files.hpp"
#include "word_splitter.hpp"

namespace gpt2 {

/// Gives the ids that transformers gives, but for letters newer than PCRE2's Unicode tables, which
/// split words as punctuation does. Failures throw spillway::Error. Threads may share one.
class Tokenizer {
 public:
  /// Reads tokenizer.json, or else vocab.json and merges.txt.
  explicit Tokenizer(const std::filesystem::path& model_dir) {
    TokenizerFiles files(model_dir);
    tokens_ = std::move(files.tokens);
    added_ = std::move(files.added);
    add_prefix_space_ = files.add_prefix_space;

    const Spellings spellings(tokens_);
    for (std::size_t byte = 0; byte < 256; ++byte) byte_ids_[byte] = spellings.id(spelling(byte));
    if (const int id = spellings.id(end_of_text); id >= 0) added_.push_back({end_of_text, id});
    index_merges(files.merges, spellings, model_dir);

    unspell_tokens();
    for (const auto& [text, id] : added_) {
      const auto index = static_cast<std::size_t>(id);
      if (index >= tokens_.size()) tokens_.resize(index + 1);
      tokens_[index] = text;
    }
  }

  static bool present_in(const std::filesystem::path& model_dir) {
    return TokenizerFiles::present_in(model_dir);
  }

  /// Any bytes will do, valid UTF-8 or not, and decoding the ids gives them back.
  std::vector<int> encode(std::string_view text) const {
    std::vector<int> ids;
    std::size_t plain_start = 0;
    for (std::size_t at = 0; at < text.size();) {
      const AddedToken* const token = longest_added_token(text.substr(at));
      if (token == nullptr) {
        ++at;
        continue;
      }
      encode_plain(text.substr(plain_start, at - plain_start), ids);
      ids.push_back(token->id);
      plain_start = at += token->text.size();
    }
    encode_plain(text.substr(plain_start), ids);
    return ids;
  }

  /// The token's bytes, which may be part of a character. Empty for an id with no token, as in a
  /// model whose embedding is padded.
  std::string decode(int id) const {
    const auto index = static_cast<std::size_t>(id);
    return index < tokens_.size() ? tokens_[index] : std::string();
  }

 private:
  using AddedToken = TokenizerFiles::AddedToken;

  static constexpr const char* end_of_text = "<|endoftext|>";

  struct Merge {
    std::pair<int, int> parts;
    int rank;
    int result;

    friend auto operator<=>(const Merge&, const Merge&) = default;
  };

  /// Finds a token by the way that the files spell it. Open addressing over ids takes a fifth of
  /// the memory of a std::unordered_map.
  class Spellings {
   public:
    explicit Spellings(const std::vector<std::string>& tokens)
        : tokens_(tokens), slots_(std::bit_ceil(2 * tokens.size()), -1) {
      for (std::size_t i = 0; i < tokens.size(); ++i) {
        if (!tokens[i].empty()) slots_[slot_of(tokens[i])] = static_cast<int>(i);
      }
    }

    /// -1 if there is none.
    int id(std::string_view token) const { return slots_[slot_of(token)]; }

   private:
    std::size_t slot_of(std::string_view token) const {
      for (std::size_t probe = std::hash<std::string_view>()(token);; ++probe) {
        const std::size_t slot = probe & (slots_.size() - 1);
        const int held = slots_[slot];
        if (held < 0 || tokens_[static_cast<std::size_t>(held)] == token) return slot;
      }
    }

    const std::vector<std::string>& tokens_;
    std::vector<int> slots_;
  };

  /// The files spell a byte as its Latin-1 character if that is visible, and the 68 others as
  /// U+0100 onward.
  static std::size_t code_point(std::size_t byte) {
    if (byte <= ' ') return 0x100 + byte;
    if (byte >= 0x7F && byte <= 0xA0) return 0x121 + byte - 0x7F;
    return byte == 0xAD ? 0x143 : byte;
  }

  static std::string spelling(std::size_t byte) {
    const std::size_t point = code_point(byte);
    if (point < 0x80) return {static_cast<char>(point)};
    return {static_cast<char>(0xC0 | point >> 6), static_cast<char>(0x80 | (point & 0x3F))};
  }

  /// Turns each token into the bytes it spells. One that strays from the alphabet is plain text.
  void unspell_tokens() {
    std::array<int, 0x800> byte_of{};
    byte_of.fill(-1);
    for (std::size_t byte = 0; byte < 256; ++byte)
      byte_of[code_point(byte)] = static_cast<int>(byte);
    for (std::string& token : tokens_) {
      std::string bytes;
      std::size_t at = 0;
      while (at < token.size()) {
        const std::size_t lead = static_cast<unsigned char>(token[at]);
        const std::size_t next = static_cast<unsigned char>(token[at + 1]);
        const int byte = byte_of[lead < 0x80 ? lead : (lead & 0x1F) << 6 | (next & 0x3F)];
        if (lead >= 0xE0 || byte < 0) break;
        bytes += static_cast<char>(byte);
        at += lead < 0x80 ? 1 : 2;
      }
      if (at == token.size()) token = std::move(bytes);
    }
  }

  void index_merges(std::string_view lines, const Spellings& spellings,
                    const std::filesystem::path& model_dir) {
    merges_.reserve(static_cast<std::size_t>(std::count(lines.begin(), lines.end(), '\n')));
    for (int rank = 0; !lines.empty(); ++rank) {
      const std::string_view line = lines.substr(0, lines.find('\n'));
      lines.remove_prefix(std::min(lines.size(), line.size() + 1));
      const std::string_view left = line.substr(0, line.find(' '));
      const std::string_view right = line.substr(std::min(line.size(), left.size() + 1));
      const Merge merge{{spellings.id(left), spellings.id(right)},
                        rank,
                        spellings.id(std::string(left).append(right))};
      if (std::min({merge.parts.first, merge.parts.second, merge.result}) < 0) {
        throw spillway::Error(spillway::Errc::bad_format,
                              "reading the tokenizer in '" + model_dir.string() + "': merge " +
                                  std::to_string(rank + 1) + ", '" +
                                  std::string(line.substr(0, 80)) +
                                  "', does not join two of the vocabulary's tokens into a third; "
                                  "download the tokenizer's files again");
      }
      merges_.push_back(merge);
    }
    // Of a pair listed twice the later rank comes first, and counts, as in transformers.
    std::sort(merges_.begin(), merges_.end(), std::greater());
  }

  const Merge* find_merge(int left, int right) const {
    const std::pair parts(left, right);
    const auto found = std::partition_point(
        merges_.begin(), merges_.end(), [&](const Merge& merge) { return merge.parts > parts; });
    return found != merges_.end() && found->parts == parts ? &*found : nullptr;
  }

  const AddedToken* longest_added_token(std::string_view text) const {
    const AddedToken* best = nullptr;
    for (const AddedToken& token : added_) {
      const bool longer = best == nullptr || token.text.size() > best->text.size();
      if (longer && text.starts_with(token.text)) best = &token;
    }
    return best;
  }

  void encode_plain(std::string_view text, std::vector<int>& ids) const {
    std::string spaced;
    if (add_prefix_space_ && !text.empty() && text.front() != ' ') {
      text = spaced.append(" ").append(text);
    }
    splitter_.split(text, [&](std::string_view word) { encode_word(word, ids); });
  }

  int byte_id(char byte) const {
    const auto value = static_cast<unsigned char>(byte);
    if (byte_ids_[value] >= 0) return byte_ids_[value];
    throw spillway::Error(spillway::Errc::invalid_argument,
                          "encoding text: the vocabulary has no token for byte " +
                              std::to_string(value) + "; remove it from the text");
  }

  /// Applies the merge of lowest rank, leftmost first, until none is left. A linked list of the
  /// symbols and a heap of the candidates make that O(n log n).
  void encode_word(std::string_view word, std::vector<int>& ids) const {
    struct Symbol {
      int id;  // -1 once merged into its left neighbour.
      std::size_t previous;
      std::size_t next;
    };
    const std::size_t end = word.size();
    std::vector<Symbol> symbols(end);
    for (std::size_t i = 0; i < end; ++i)
      symbols[i] = {byte_id(word[i]), i == 0 ? end : i - 1, i + 1};

    const auto merge_at = [&](std::size_t at) {
      const bool paired = at != end && symbols[at].next != end;
      return paired ? find_merge(symbols[at].id, symbols[symbols[at].next].id) : nullptr;
    };
    using Candidate = std::pair<int, std::size_t>;  // A rank and a position.
    std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
    const auto propose = [&](std::size_t at) {
      if (const Merge* merge = merge_at(at)) candidates.emplace(merge->rank, at);
    };
    for (std::size_t at = 0; at < end; ++at) propose(at);

    while (!candidates.empty()) {
      const auto [rank, at] = candidates.top();
      candidates.pop();
      const Merge* const merge = merge_at(at);
      if (merge == nullptr || merge->rank != rank) continue;  // An earlier merge took a part.
      Symbol& left = symbols[at];
      symbols[left.next].id = -1;
      left.id = merge->result;
      left.next = symbols[left.next].next;
      if (left.next != end) symbols[left.next].previous = at;
      propose(left.previous);
      propose(at);
    }
    for (std::size_t at = 0; at != end; at = symbols[at].next) ids.push_back(symbols[at].id);
  }

  std::vector<std::string> tokens_;
  std::array<int, 256> byte_ids_{};
  std::vector<Merge> merges_;
  std::vector<AddedToken> added_;
  bool add_prefix_space_ = false;
  WordSplitter splitter_;
};

}  // namespace gpt2
