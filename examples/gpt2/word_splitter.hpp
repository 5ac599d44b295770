// GPT-2's pre-tokenizer: cuts text into the words that merges never cross.
#pragma once

#ifndef PCRE2_CODE_UNIT_WIDTH
#define PCRE2_CODE_UNIT_WIDTH 8
#endif
#include <pcre2.h>

#include <memory>
#include <new>
#include <string>
#include <string_view>

#include <spillway/core/error.hpp>

namespace gpt2 {

class WordSplitter {
 public:
  WordSplitter() {
    // Unicode's White_Space. PCRE2's own \s also takes U+180E, which transformers' does not.
    const std::string space = R"(\t-\r\x{85}\p{Z})";
    const std::string pattern = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\p{L}\p{N})" +
                                space + "]+|[" + space + "]+(?![^" + space + "])|[" + space + "]+";
    int error = 0;
    PCRE2_SIZE where = 0;
    pattern_.reset(pcre2_compile(units(pattern), pattern.size(), PCRE2_UTF | PCRE2_ANCHORED, &error,
                                 &where, nullptr),
                   pcre2_code_free);
    if (!pattern_) fail(error);
  }

  /// Calls `on_word` with pieces that add up to `text`. A byte that is not UTF-8 is a word alone.
  template <class OnWord>
  void split(std::string_view text, OnWord&& on_word) const {
    const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(
        pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
    if (!match) throw std::bad_alloc();
    const auto find = [&](std::string_view subject, std::uint32_t options) {
      return pcre2_match(pattern_.get(), units(subject), subject.size(), 0, options, match.get(),
                         nullptr);
    };

    while (!text.empty()) {
      // PCRE2 validates all of its subject on each call, so let it do that once for each valid run.
      const int checked = find(text, 0);
      const bool invalid = checked <= PCRE2_ERROR_UTF8_ERR1 && checked >= PCRE2_ERROR_UTF8_ERR21;
      std::string_view run = invalid ? text.substr(0, pcre2_get_startchar(match.get())) : text;
      text.remove_prefix(run.size());
      while (!run.empty()) {
        if (const int result = find(run, PCRE2_NO_UTF_CHECK); result < 0) fail(result);
        const std::size_t size = pcre2_get_ovector_pointer(match.get())[1];
        on_word(run.substr(0, size));
        run.remove_prefix(size);
      }
      if (invalid) {
        on_word(text.substr(0, 1));
        text.remove_prefix(1);
      }
    }
  }

 private:
  static PCRE2_SPTR units(std::string_view text) {
    return reinterpret_cast<PCRE2_SPTR>(text.data());
  }

  [[noreturn]] static void fail(int error) {
    std::string why(256, '\0');
    pcre2_get_error_message(error, reinterpret_cast<PCRE2_UCHAR*>(why.data()), why.size());
    throw spillway::Error(spillway::Errc::invalid_argument,
                          std::string("splitting text into words: PCRE2 says: ") + why.c_str());
  }

  std::shared_ptr<pcre2_code> pattern_;
};

}  // namespace gpt2
