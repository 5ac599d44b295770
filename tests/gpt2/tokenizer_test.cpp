#include "gpt2/tokenizer.hpp"

#include <array>
#include <cstdio>
#include <string>
#include <utility>
#include <vector>

#include "support/files.hpp"
#include "support/test.hpp"

using nlohmann::json;
using spillway::Errc;
using spillway::test::check_error;
using spillway::test::TempDir;
using namespace std::string_literals;

namespace {

using Pieces = std::vector<std::string>;

/// Each byte under its own value as id, then the merges' results from 256, then <|endoftext|>.
struct SmallVocabulary {
  SmallVocabulary() {
    int next_stand_in = 0x100;
    for (int byte = 0; byte < 256; ++byte) {
      const bool visible = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
      std::array<char, 16> escaped{};
      std::snprintf(escaped.data(), escaped.size(), R"("\u%04x")",
                    static_cast<unsigned>(visible ? byte : next_stand_in++));
      ids[json::parse(escaped.data()).get<std::string>()] = byte;
    }
    for (const auto& [left, right] : merges) {
      const std::size_t id = ids.size();
      ids[left + right] = id;
    }
    ids["<|endoftext|>"] = end_of_text;
  }

  void write_pair(const TempDir& dir, const std::string& start = "",
                  const std::string& line_end = "\n") const {
    std::string lines = start + "#version: 0.2" + line_end;
    for (const auto& [left, right] : merges) lines.append(left + ' ').append(right + line_end);
    dir.write("merges.txt", lines + line_end);
    dir.write("vocab.json", start + ids.dump() + line_end);
  }

  json single_file(bool merges_as_lists) const {
    json list = json::array();
    for (const auto& [left, right] : merges) {
      list.push_back(merges_as_lists ? json::array({left, right}) : json((left + ' ') += right));
    }
    return {{"normalizer", nullptr},
            {"pre_tokenizer", {{"type", "ByteLevel"}, {"add_prefix_space", false}}},
            {"post_processor", {{"type", "ByteLevel"}, {"add_prefix_space", true}}},
            {"model", {{"type", "BPE"}, {"vocab", ids}, {"merges", list}}}};
  }

  static constexpr int end_of_text = 266;
  const std::vector<std::pair<std::string, std::string>> merges{
      {"h", "e"}, {"Ġ", "t"},   {"Ġt", "he"}, {"b", "c"}, {"a", "b"},
      {"a", "a"}, {"aa", "aa"}, {"Ã", "©"},   {"#", "#"}, {"e", "!"}};
  json ids;
};

Pieces pieces_of(const gpt2::Tokenizer& tokenizer, std::string_view text) {
  Pieces pieces;
  for (const int id : tokenizer.encode(text)) pieces.push_back(tokenizer.decode(id));
  return pieces;
}

Pieces words_of(std::string_view text) {
  Pieces words;
  gpt2::WordSplitter().split(text, [&](std::string_view word) { words.emplace_back(word); });
  return words;
}

}  // namespace

TEST_CASE("text splits into GPT-2's words") {
  CHECK(words_of("I'll pay $3.50, he'S") ==
        Pieces{"I", "'ll", " pay", " $", "3", ".", "50", ",", " he", "'", "S"});
  CHECK(words_of("a   b\n\nc\r\n  ") == Pieces{"a", "  ", " b", "\n", "\n", "c", "\r\n  "});
  CHECK(words_of("naïve Привет世界٣½Ⅷx😀!") == Pieces{"naïve", " Привет世界", "٣½Ⅷ", "x", "😀!"});
  CHECK(words_of("e\u0301!") == Pieces{"e", "\u0301!"});
  CHECK(words_of("!\u00A0\u3000\u0085!") == Pieces{"!", "\u00A0\u3000", "\u0085", "!"});
  CHECK(words_of("!\u180E\x1C\0!"s) == Pieces{"!\u180E\x1C\0!"s});
  CHECK(words_of("ab\xFF\xC3 cd\xE2\x82") == Pieces{"ab", "\xFF", "\xC3", " cd", "\xE2", "\x82"});
}

TEST_CASE("every form of the files gives the same tokens") {
  const TempDir dir;
  const SmallVocabulary vocabulary;
  CHECK(!gpt2::Tokenizer::present_in(dir.path()));
  SECTION("vocab.json and merges.txt") { vocabulary.write_pair(dir); }
  SECTION("those saved on Windows") { vocabulary.write_pair(dir, "\xEF\xBB\xBF", "\r\n"); }
  SECTION("tokenizer.json") {
    dir.write("tokenizer.json", vocabulary.single_file(GENERATE(false, true)).dump(1));
  }
  REQUIRE(gpt2::Tokenizer::present_in(dir.path()));
  const gpt2::Tokenizer tokenizer(dir.path());

  CHECK(tokenizer.encode("").empty());
  CHECK(tokenizer.encode("he the\n") == std::vector<int>{256, 258, '\n'});
  CHECK(pieces_of(tokenizer, "abc") == Pieces{"a", "bc"});              // By rank.
  CHECK(pieces_of(tokenizer, "aaaaaaa") == Pieces{"aaaa", "aa", "a"});  // Then leftmost.
  CHECK(pieces_of(tokenizer, "e!###") == Pieces{"e", "!", "##", "#"});  // Within a word.
  CHECK(pieces_of(tokenizer, "éè") == Pieces{"é", "\xC3", "\xA8"});
  CHECK(tokenizer.encode("a <|endoftext|><|endoftext|> t") ==
        std::vector<int>{'a', ' ', 266, 266, 257});
  CHECK(tokenizer.encode("<|endoftext|").size() == 12);
  CHECK(tokenizer.decode(266) == "<|endoftext|>");
  CHECK(tokenizer.decode(267).empty());
  CHECK(tokenizer.decode(-1).empty());
}

TEST_CASE("any bytes come back from their tokens") {
  const TempDir dir;
  SmallVocabulary().write_pair(dir);
  const gpt2::Tokenizer tokenizer(dir.path());
  for (unsigned seed = 0; seed < spillway::test::seed_count(50); ++seed) {
    const auto bytes = spillway::test::random_bytes(500, seed);
    const std::string text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    std::string decoded;
    for (const std::string& piece : pieces_of(tokenizer, text)) decoded += piece;
    CHECK(decoded == text);
  }

  // Long enough that a quadratic step would run into the test's timeout.
  CHECK(tokenizer.encode(std::string(400'000, 'a')) == std::vector<int>(100'000, 262));
  CHECK(tokenizer.encode(std::string(400'000, ' ') + 't').size() == 400'000);
  CHECK(tokenizer.encode(std::string(100'000, '\xFF')) == std::vector<int>(100'000, 0xFF));
}

TEST_CASE("a fine-tuned model's added tokens and prefix space are honoured") {
  const TempDir dir;
  const SmallVocabulary vocabulary;
  SECTION("in tokenizer.json") {
    json file = vocabulary.single_file(true);
    file["added_tokens"] = {{{"id", 267}, {"content", "[é"}, {"lstrip", false}},
                            {{"id", 268}, {"content", "[é pad]"}}};
    file["pre_tokenizer"]["add_prefix_space"] = true;
    dir.write("tokenizer.json", file.dump());
  }
  SECTION("in files of their own") {
    vocabulary.write_pair(dir);
    dir.write("added_tokens.json", R"({"[é": 267, "[é pad]": 268})");
    dir.write("tokenizer_config.json", R"({"add_prefix_space": true})");
  }
  const gpt2::Tokenizer tokenizer(dir.path());
  CHECK(tokenizer.encode("the[é pad] the[é") == std::vector<int>{258, 268, 258, 267});
  CHECK(tokenizer.decode(268) == "[é pad]");
}

TEST_CASE("bad tokenizer files are named") {
  const TempDir dir;
  const SmallVocabulary vocabulary;
  const auto load = [&] { return gpt2::Tokenizer(dir.path()); };
  const auto check_bad = [&](const char* name, std::string_view text, const auto&... words) {
    vocabulary.write_pair(dir);
    dir.write(name, text);
    check_error(Errc::bad_format, load, dir.path().native(), words...);
  };
  dir.write("vocab.json", "{}");
  check_error(Errc::io, load, dir.path().native(), "merges.txt");

  check_bad("vocab.json", "{}", "vocab.json", "no vocabulary");
  check_bad("vocab.json", R"({"a": 0,)", "vocab.json", "JSON");
  check_bad("vocab.json", R"({"a": -1})", "'a'", "whole number");
  check_bad("vocab.json", R"({"a": 99999999999})", "'a'", "below");
  check_bad("vocab.json", R"({"a": 1, "b": 1})", "two tokens");
  check_bad("vocab.json", std::string(1000, '['), "nested");
  check_bad("merges.txt", "version https://git-lfs.github.com/spec/v1\n", "merges.txt", "Git LFS");
  check_bad("merges.txt", "\xFF\xFEh\0"s, "merges.txt", "UTF-16");
  check_bad("merges.txt", "h e\nx y\n", "merge 2", "'x y'");
  check_bad("merges.txt", "he\n", "merge 1");
  check_bad("tokenizer.json", R"({"model": {"type": "WordPiece"}})", "WordPiece");
  check_bad("tokenizer.json", R"({"normalizer": {"type": "NFC"}})", "NFC");
  check_bad("tokenizer.json", R"({"added_tokens": [{"id": 1}]})", "added token");

  dir.write("tokenizer.json", R"({"model": {"vocab": {"a": 0}}})");
  check_error(Errc::invalid_argument, [&] { load().encode("ab"); }, "byte 98");
}
