// Turns nlohmann's stream of events into places and values, within limits.
#pragma once

#include <functional>
#include <iterator>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json.hpp>

#include <spillway/core/bytes.hpp>

namespace spillway {

/// Gives the next piece of a text, which lasts until the next call. An empty one is the end.
using TextSource = std::function<std::string_view()>;

struct JsonLimits {
  std::size_t depth = 32;
  std::size_t value_bytes = 16_MiB;  ///< Of a string or a number, with the blanks before it.
};

namespace detail {

class JsonWalker {
 public:
  using Json = nlohmann::json;

  /// An object or a list that is open.
  struct Level {
    bool is_list = false;
    std::size_t index = 0;                  ///< Of the present element.
    std::vector<std::string_view> taken{};  ///< The members that the reader has asked for and got.
  };

  JsonWalker(TextSource source, JsonLimits limits, std::function<void(JsonWalker&)> visit)
      : source_(std::move(source)), limits_(limits), visit_(std::move(visit)) {}

  void walk() {
    piece_ = source_();
    if (piece_.starts_with("\xFF\xFE") || piece_.starts_with("\xFE\xFF") ||
        piece_.substr(0, 2).find('\0') != std::string_view::npos) {
      fail(Errc::bad_format, "the text is UTF-16, UTF-32 or binary; save it as UTF-8");
    }
    Json::sax_parse(Input{this}, Input{}, this);
  }

  /// As in `ops[3].reads`.
  std::string path(std::size_t depth) const {
    constexpr std::size_t most = 6;
    std::string text;
    for (std::size_t i = 0; i < std::min(depth, most); ++i) {
      const std::string key = shown(keys[i].substr(0, 60));
      text += levels[i].is_list ? concat('[', levels[i].index, ']')
                                : concat(i == 0 ? "" : ".", key.substr(1, key.size() - 2));
    }
    return depth > most ? text + "..." : text;
  }

  std::vector<std::string> keys;  ///< From the root to the present value. Empty within a list.
  std::vector<Level> levels;      ///< One for each key, and one more for what is ending.
  const Json* value = nullptr;    ///< An object or a list is an empty one.
  bool ending = false;

  // nlohmann's SAX interface.
  bool null() { return scalar(nullptr, false); }
  bool boolean(bool truth) { return scalar(truth, false); }
  bool binary(const Json::binary_t&) { return false; }
  bool number_integer(std::int64_t number) { return scalar(number, true); }
  bool number_unsigned(std::uint64_t number) { return scalar(number, true); }
  bool number_float(double number, const std::string&) { return scalar(number, true); }
  bool string(std::string& text) {
    text_.get_ref<std::string&>().swap(text);
    return scalar(text_, true);
  }
  bool key(std::string& name) {
    keys.back().swap(name);
    token_bytes_ = token_blanks_ = token_marks_ = 0;
    return true;
  }
  bool start_object(std::size_t) { return open(object_); }
  bool start_array(std::size_t) { return open(list_); }
  bool end_object() { return close(object_); }
  bool end_array() { return close(list_); }
  bool parse_error(std::size_t, const std::string&, const std::exception& error) {
    std::string_view why = error.what();  // "[its id] what and where; last read: 'raw input'"
    why.remove_prefix(why.find(' ') + 1);
    refuse_text(why.substr(0, 200).substr(0, why.find(';')));
  }

 private:
  // The parser keeps all that it has read since the last string or number, and on an error spells
  // each control character of that in eight bytes.
  static constexpr std::size_t max_token_blanks = 65'536;
  static constexpr std::size_t max_token_marks = 1'000'000;

  /// A default one is the end.
  struct Input {
    using iterator_category = std::input_iterator_tag;
    using value_type = char;
    using difference_type = std::ptrdiff_t;
    using pointer = const char*;
    using reference = char;

    char operator*() const { return walker->piece_.front(); }
    Input& operator++() {
      walker->advance();
      return *this;
    }
    bool operator==(const Input& other) const { return ended() == other.ended(); }
    bool ended() const { return walker == nullptr || walker->piece_.empty(); }

    JsonWalker* walker = nullptr;
  };

  [[noreturn]] void refuse_text(std::string_view why) const {
    const std::string place = path(keys.size());
    fail(Errc::bad_format, "not valid JSON", place.empty() ? "" : " at ", place, ": ", why);
  }

  void advance() {
    const auto byte = static_cast<unsigned char>(piece_.front());
    if (++token_bytes_ > limits_.value_bytes || byte < 0x20) check_token(byte);
    ++position_;
    piece_.remove_prefix(1);
    if (piece_.empty()) piece_ = source_();
  }

  void check_token(unsigned char byte) {
    // The parser would take a zero for the end, and ignore the rest.
    if (byte == 0) refuse_text(concat("byte ", position_, " is zero"));
    if (token_bytes_ <= limits_.value_bytes && ++token_blanks_ <= max_token_blanks) return;
    fail(Errc::bad_format, "one value of the JSON passes the limit of ",
         token_bytes_ > limits_.value_bytes ? format_bytes(limits_.value_bytes)
                                            : concat(max_token_blanks, " line breaks and tabs"),
         ", at byte ", position_);
  }

  void emit(const Json& what, bool ends) {
    if (++token_marks_ > max_token_marks) {
      fail(Errc::bad_format, "the JSON passes the limit of ", max_token_marks,
           " brackets and words with no string or number among them, at byte ", position_);
    }
    value = &what;
    ending = ends;
    visit_(*this);
  }

  bool scalar(const Json& what, bool ends_token) {
    if (ends_token) token_bytes_ = token_blanks_ = token_marks_ = 0;
    emit(what, false);
    return next();
  }

  bool open(const Json& empty) {
    if (keys.size() == limits_.depth) {
      fail(Errc::bad_format, path(keys.size()), " is nested more than ", limits_.depth,
           " levels deep");
    }
    emit(empty, false);
    keys.emplace_back();
    levels.push_back({empty.is_array()});
    return true;
  }

  bool close(const Json& empty) {
    keys.pop_back();
    emit(empty, true);
    levels.pop_back();
    return next();
  }

  bool next() {
    if (!levels.empty()) ++levels.back().index;
    return true;
  }

  TextSource source_;
  JsonLimits limits_;
  std::function<void(JsonWalker&)> visit_;
  std::string_view piece_;
  std::uint64_t position_ = 0;
  std::size_t token_bytes_ = 0;
  std::size_t token_blanks_ = 0;
  std::size_t token_marks_ = 0;
  Json text_ = Json::value_t::string;
  Json object_ = Json::value_t::object;
  Json list_ = Json::value_t::array;
};

}  // namespace detail
}  // namespace spillway
