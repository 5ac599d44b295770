#pragma once

#include <array>
#include <cerrno>
#include <cstdio>
#include <stdexcept>
#include <string>
#include <string_view>
#include <system_error>
#include <type_traits>

#include <spillway/version.hpp>

namespace spillway {

enum class Errc {
  invalid_argument = 1,
  unknown_tensor,
  over_budget,
  busy,
  io,
  no_space,
  corrupt,
  bad_format,
  mismatch,
  device,
  communication
};

/// Every failure that spillway reports. The message names the operation, the tensor or file, the
/// figures and the likely cure.
class Error : public std::runtime_error {
 public:
  Error(Errc code, const std::string& message, int os_error = 0)
      : std::runtime_error(message), code_(code), os_error_(os_error) {}

  Errc code() const noexcept { return code_; }
  /// The errno behind the failure, or 0.
  int os_error() const noexcept { return os_error_; }

 private:
  Errc code_;
  int os_error_;
};

namespace detail {

template <class Piece>
void append_piece(std::string& text, const Piece& piece) {
  if constexpr (std::is_floating_point_v<Piece>) {
    std::array<char, 32> digits{};
    std::snprintf(digits.data(), digits.size(), "%g", static_cast<double>(piece));
    text += digits.data();
  } else if constexpr (std::is_integral_v<Piece> && !std::is_same_v<Piece, char>) {
    text += std::to_string(piece);
  } else {
    text += piece;
  }
}

/// Joins strings, paths and numbers.
template <class... Pieces>
std::string concat(const Pieces&... pieces) {
  std::string text;
  (append_piece(text, pieces), ...);
  return text;
}

/// Text from a file as a message can show it: quoted, short and free of control characters.
inline std::string shown(std::string_view text) {
  std::size_t size = text.size() < 160 ? text.size() : 160;
  while (size > 0 && size < text.size() && (text[size] & 0xC0) == 0x80) --size;  // Whole UTF-8.
  std::string start(text.substr(0, size));
  for (char& c : start) c = static_cast<unsigned char>(c) < 0x20 || c == 0x7F ? '?' : c;
  return concat('\'', start, size < text.size() ? "...'" : "'");
}

template <class... Pieces>
[[noreturn]] void fail(Errc code, const Pieces&... pieces) {
  throw Error(code, concat(pieces...));
}

/// The Error for a failed system call: `no_space` where room ran out, else `io`.
inline Error os_failure(int number, std::string_view what) {
  const bool full = number == ENOSPC || number == EDQUOT || number == EFBIG;
  const char* cure = number == EFBIG ? "; raise the file-size limit (ulimit -f)"
                     : full          ? "; free some space or use another drive"
                                     : "";
  return {full ? Errc::no_space : Errc::io,
          concat(what, ": ", std::generic_category().message(number), cure), number};
}

/// The same failure, with `context` before its message.
inline Error with_context(const Error& error, std::string_view context) {
  return {error.code(), concat(context, ": ", error.what()), error.os_error()};
}

}  // namespace detail
}  // namespace spillway
