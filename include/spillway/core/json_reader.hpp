// Reads JSON that nobody vouches for, with no document in memory. Each complaint names its field.
#pragma once

#include <algorithm>
#include <cmath>
#include <concepts>
#include <limits>
#include <map>
#include <optional>
#include <span>
#include <utility>

#include <spillway/core/detail/json_walker.hpp>

namespace spillway {

/// A place in a document. `read_json` gives the root to its visitor at each value, and at the end
/// of each object and list. A field that the reader is not in at that moment does nothing, so the
/// visitor just describes the whole document:
///
///     root["name"].read(name);
///     root.optional("ops").list(ops, [](JsonField op, Op& to) { op["reads"].read(to.reads); });
class JsonField {
 public:
  explicit JsonField(detail::JsonWalker& walker) : walker_(&walker) {}

  /// Whether the reader is at this field, or inside it.
  explicit operator bool() const { return walker_ != nullptr && missing_ == nullptr; }
  bool begins() const { return is_here() && !walker_->ending; }
  /// Of an object or a list.
  bool ends() const { return is_here() && walker_->ending; }
  /// Its name in its object, and its place in its list.
  const std::string& key() const { return walker_->keys[depth_ - 1]; }
  std::size_t index() const { return walker_->levels[depth_ - 1].index; }
  /// Where the reader is, from the root, and the value there. An object or a list is an empty one.
  std::span<const std::string> keys() const { return walker_->keys; }
  const nlohmann::json& value() const { return *walker_->value; }
  /// Whether that is the end of an object or a list.
  bool closing() const { return walker_->ending; }

  template <class... Why>
  [[noreturn]] void refuse(const Why&... why) const {
    std::string path = walker_->path(depth_);
    if (missing_ != nullptr) path += detail::concat(path.empty() ? "" : ".", missing_);
    detail::fail(Errc::bad_format, path.empty() ? "the document" : path, ' ', why...);
  }

  /// A member that may be absent or null. `name` must outlast the read.
  JsonField optional(std::string_view name) const {
    const JsonField member = members();
    if (!member || member.key() != name) return {};
    if (!member.begins()) return member;
    if (value().is_null()) return {};
    if (has_taken(name)) member.refuse("is given twice");
    walker_->levels[depth_].taken.push_back(name);
    return member;
  }
  /// One that must be there. Ask for a member once in each visit.
  JsonField operator[](const char* name) const {
    if (ends() && !has_taken(name)) return {walker_, depth_, name};
    return optional(name);
  }

  /// Whichever member of this object the reader is in.
  JsonField members() const {
    expect("an object", [&] { return value().is_object(); });
    return inner();
  }
  /// The same for a list.
  JsonField elements() const {
    expect("a list", [&] { return value().is_array(); });
    return inner();
  }
  /// Adds to `all` for each element, which `read_one(field, added)` describes.
  template <class T, class Read>
  void list(std::vector<T>& all, Read read_one) const {
    const JsonField element = elements();
    if (element.begins()) all.emplace_back();
    if (element) read_one(element, all.back());
  }

  /// Each of these returns whether it has just read.
  bool read(std::string& to) const {
    return take(to, "a string", [&] { return value().is_string(); });
  }
  bool read(bool& to) const {
    return take(to, "true or false", [&] { return value().is_boolean(); });
  }
  bool read(double& to) const {
    return take(to, "a number, 0 or more", [&] { return value().is_number() && real() >= 0; });
  }
  /// Accepts 4e9 and 7.0 too.
  template <std::integral T>
  bool read(T& to) const {
    constexpr int bits = std::numeric_limits<T>::digits;
    const char* const wanted = bits == 64   ? "a whole number, 0 or more and below 2^64"
                               : bits == 63 ? "a whole number, 0 or more and below 2^63"
                                            : "a whole number, 0 or more and below 2^32";
    static_assert(bits == 64 || bits == 63 || bits == 32);
    return take(to, wanted, [&] {
      if (value().is_number_unsigned()) return std::in_range<T>(value().get<std::uint64_t>());
      return value().is_number() && real() >= 0 && real() < std::ldexp(1, bits) &&
             real() == std::floor(real());
    });
  }
  template <class T>
  void read(std::optional<T>& to) const {
    if (walker_ != nullptr) read(to ? *to : to.emplace());
  }
  template <class T>
  void read(std::vector<T>& to) const {
    list(to, [](const JsonField& element, T& added) { element.read(added); });
  }
  template <class T>
  void read(std::map<std::string, T>& to) const {
    const JsonField member = members();
    if (member.begins() && to.contains(member.key())) member.refuse("is given twice");
    if (member) member.read(to[member.key()]);
  }

 private:
  JsonField(detail::JsonWalker* walker = nullptr, std::size_t depth = 0,
            const char* missing = nullptr)
      : walker_(walker), depth_(depth), missing_(missing) {}

  bool is_here() const { return *this && walker_->keys.size() == depth_; }
  JsonField inner() const {
    return *this && !is_here() ? JsonField(walker_, depth_ + 1) : JsonField();
  }
  double real() const { return value().get<double>(); }
  bool has_taken(std::string_view name) const {
    const auto& taken = walker_->levels[depth_].taken;
    return std::find(taken.begin(), taken.end(), name) != taken.end();
  }

  template <class Holds>
  bool expect(const char* wanted, Holds holds) const {
    if (missing_ != nullptr) refuse("is missing; it must be ", wanted);
    if (!begins()) return false;
    if (holds()) return true;
    refuse("is ",
           value().is_array()    ? "a list"
           : value().is_object() ? "an object"
                                 : value().dump(-1, ' ', true).substr(0, 60),
           "; it must be ", wanted);
  }
  template <class T, class Holds>
  bool take(T& to, const char* wanted, Holds holds) const {
    if (!expect(wanted, holds)) return false;
    to = value().get<T>();
    return true;
  }

  detail::JsonWalker* walker_;
  std::size_t depth_ = 0;
  const char* missing_ = nullptr;  ///< The member that the object at `depth_` has ended without.
};

/// Calls `visit(root)` as JsonField says. Throws `bad_format`. A byte-order mark is accepted.
template <class Visit>
void read_json(TextSource source, Visit visit, JsonLimits limits = {}) {
  detail::JsonWalker(std::move(source), limits, [&](detail::JsonWalker& walker) {
    visit(JsonField(walker));
  }).walk();
}
template <class Visit>
void read_json(std::string_view text, Visit visit, JsonLimits limits = {}) {
  read_json([&] { return std::exchange(text, {}); }, visit, limits);
}

}  // namespace spillway
