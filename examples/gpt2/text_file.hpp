// Text files as editors and shells save them.
#pragma once

#include <unicode/ucnv.h>

#include <array>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>
#include <utility>

#include <spillway/core/error.hpp>

namespace gpt2 {

/// Reads a file or a pipe piece by piece, as UTF-8 with "\n" for every kind of line end. It may be
/// UTF-8, or UTF-16 or UTF-32 with a byte-order mark.
class TextFile {
 public:
  explicit TextFile(std::filesystem::path path) : path_(std::move(path)) {
    if (std::error_code ignored; std::filesystem::is_directory(path_, ignored)) {
      refuse("it is a folder; give a file");
    }
    in_.open(path_, std::ios::binary);
    if (!in_) report_failure();
    read_more();

    UErrorCode status = U_ZERO_ERROR;
    std::int32_t mark_bytes = 0;
    const char* const marked = ucnv_detectUnicodeSignature(
        raw_.data(), static_cast<std::int32_t>(raw_.size()), &mark_bytes, &status);
    // UTF-7's mark is plain text in UTF-8.
    const bool has_mark = marked != nullptr && std::string_view(marked) != "UTF-7";
    encoding_ = has_mark ? marked : "UTF-8";
    raw_.erase(0, has_mark ? static_cast<std::size_t>(mark_bytes) : 0);
    from_.adoptInstead(ucnv_open(encoding_.c_str(), &status));
    to_.adoptInstead(ucnv_open("UTF-8", &status));
    ucnv_setToUCallBack(from_.getAlias(), UCNV_TO_U_CALLBACK_STOP, nullptr, nullptr, nullptr,
                        &status);
    if (U_FAILURE(status)) refuse("it is " + encoding_ + "; save it as UTF-8");
  }
  TextFile(const TextFile&) = delete;
  TextFile& operator=(const TextFile&) = delete;

  /// Appends the next piece to `text`. Returns false if there was none.
  bool append_to(std::string& text) {
    if (ended_) return false;
    ended_ = in_.eof();
    std::string piece(4 * (raw_.size() + pivot_.size()), '\0');
    const char* from = raw_.data();
    char* to = piece.data();
    UErrorCode status = U_ZERO_ERROR;
    ucnv_convertEx(to_.getAlias(), from_.getAlias(), &to, to + piece.size(), &from,
                   from + raw_.size(), pivot_.data(), &pivot_read_, &pivot_written_,
                   pivot_.data() + pivot_.size(), /*reset=*/false, /*flush=*/ended_, &status);

    for (const char c : std::string_view(piece.data(), to)) {
      if (c == '\0') refuse(place() + " has a zero byte, so this is not text; save it as UTF-8");
      if (std::exchange(after_return_, c == '\r') && c == '\n') continue;
      text += c == '\r' ? '\n' : c;
      if (text.back() == '\n') ++line_;
    }
    if (U_FAILURE(status)) {
      refuse(place() + " is not valid " + encoding_ +
             "; save it as UTF-8, or convert it with `iconv -f ITS_ENCODING -t UTF-8`");
    }
    read_more();
    return true;
  }

  [[noreturn]] void refuse(const std::string& why) const {
    throw spillway::Error(spillway::Errc::bad_format, "'" + path_.string() + "': " + why);
  }

 private:
  static constexpr std::size_t piece_bytes = 1 << 16;

  void read_more() {
    raw_.resize(piece_bytes);
    in_.read(raw_.data(), piece_bytes);
    if (in_.bad()) report_failure();
    raw_.resize(static_cast<std::size_t>(in_.gcount()));
  }

  [[noreturn]] void report_failure() const {
    const int number = errno;
    throw spillway::Error(
        spillway::Errc::io,
        "cannot read '" + path_.string() + "': " + std::generic_category().message(number), number);
  }

  std::string place() const { return "line " + std::to_string(line_); }

  std::filesystem::path path_;
  std::ifstream in_;
  std::string encoding_;
  icu::LocalUConverterPointer from_;
  icu::LocalUConverterPointer to_;
  std::array<UChar, 1024> pivot_{};  ///< ICU converts by way of UTF-16.
  UChar* pivot_read_ = pivot_.data();
  UChar* pivot_written_ = pivot_.data();
  std::string raw_;  ///< Read, and not yet converted.
  bool ended_ = false;
  bool after_return_ = false;
  std::size_t line_ = 1;
};

}  // namespace gpt2
