// Text files as editors and shells save them.
#pragma once

#include <iconv.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <memory>
#include <string>
#include <string_view>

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

    using namespace std::string_view_literals;
    constexpr std::array<std::pair<std::string_view, const char*>, 5> marks{{
        {"\xEF\xBB\xBF"sv, "UTF-8"},
        {"\xFF\xFE\0\0"sv, "UTF-32LE"},
        {"\0\0\xFE\xFF"sv, "UTF-32BE"},
        {"\xFF\xFE"sv, "UTF-16LE"},
        {"\xFE\xFF"sv, "UTF-16BE"},
    }};
    for (const auto& [mark, encoding] : marks) {
      if (!raw_.starts_with(mark)) continue;
      raw_.erase(0, mark.size());
      encoding_ = encoding;
      break;
    }
    iconv_t opened = ::iconv_open("UTF-8", encoding_.c_str());
    if (reinterpret_cast<std::intptr_t>(opened) == -1) refuse("it is " + encoding_ + ", not UTF-8");
    converter_.reset(opened);
  }

  /// Appends the next piece to `text`. Returns false if there was none.
  bool append_to(std::string& text) {
    if (raw_.empty()) return false;
    std::string piece(2 * raw_.size(), '\0');
    char* from = raw_.data();
    char* to = piece.data();
    std::size_t unread = raw_.size();
    std::size_t room = piece.size();
    ::iconv(converter_.get(), &from, &unread, &to, &room);
    const bool invalid = unread != 0 && (errno != EINVAL || in_.eof());
    piece.resize(piece.size() - room);
    raw_.erase(0, raw_.size() - unread);

    for (const char c : piece) {
      if (c == '\0') refuse(place() + " has a zero byte, so this is not text; save it as UTF-8");
      if (std::exchange(after_return_, c == '\r') && c == '\n') continue;
      text += c == '\r' ? '\n' : c;
      if (text.back() == '\n') ++line_;
    }
    if (invalid) {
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

  struct Closer {
    void operator()(iconv_t converter) const { ::iconv_close(converter); }
  };

  void read_more() {
    const std::size_t kept = raw_.size();
    raw_.resize(kept + piece_bytes);
    in_.read(raw_.data() + kept, piece_bytes);
    if (in_.bad()) report_failure();
    raw_.resize(kept + static_cast<std::size_t>(in_.gcount()));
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
  std::string encoding_ = "UTF-8";
  std::unique_ptr<std::remove_pointer_t<iconv_t>, Closer> converter_;
  std::string raw_;  ///< Read, and not yet converted.
  bool after_return_ = false;
  std::size_t line_ = 1;
};

}  // namespace gpt2
