// Reads GGUF models in place. docs/checkpoints.md has the rules, and docs/limits.md the limits.
#pragma once

#include <set>

#include <spillway/checkpoint/detail/attach_all.hpp>
#include <spillway/checkpoint/detail/gguf_header.hpp>

namespace spillway {

struct GgufOptions {
  /// Goes before each name in the store, so that `erase_all(prefix)` detaches the model.
  std::string prefix{};
  /// As in AttachOptions. Most files align to 32, so 32 saves a move after each read.
  std::size_t alignment = 64;
};

namespace detail::gguf {

/// A model's files, which are one or the parts of a split.
class Model {
 public:
  explicit Model(const std::filesystem::path& path) {
    add(path);
    const std::int64_t count = split_key(listing.files[0], "split.count", 0);
    if (count > 1) add_parts(path, count);
    std::set<std::string_view> names;
    for (const GgufEntry& tensor : listing.tensors) {
      if (names.insert(tensor.name).second) continue;
      refuse(listing.files[tensor.file].path, "the model has two tensors named ",
             shown(tensor.name));
    }
  }

  GgufListing listing;
  std::vector<FileFacts> facts;

 private:
  static constexpr std::int64_t most_files = 10'000;

  static std::string context_of(const std::filesystem::path& path) {
    return concat("reading GGUF '", path, '\'');
  }
  template <class... Why>
  [[noreturn]] static void refuse(const std::filesystem::path& path, const Why&... why) {
    fail(Errc::bad_format, context_of(path), ": ", why...);
  }

  static std::int64_t split_key(const GgufFile& file, const char* key, std::int64_t otherwise) {
    const auto found = file.metadata.find(key);
    if (found == file.metadata.end()) return otherwise;
    const std::int64_t value = integer_of(found->second).value_or(-1);
    if (value < 0) refuse(file.path, key, " is not a count");
    return value;
  }

  static std::string ending_of(std::int64_t part, std::int64_t count) {
    std::array<char, 64> text{};
    std::snprintf(text.data(), text.size(), "-%05lld-of-%05lld.gguf", part + 1LL, count + 0LL);
    return text.data();
  }

  void add(const std::filesystem::path& path) try {
    const InputFile input(path);
    GgufFile file{path};
    for (GgufEntry& tensor : HeaderReader(input, limits_).read_into(file)) {
      tensor.file = listing.files.size();
      listing.tensors.push_back(std::move(tensor));
    }
    listing.files.push_back(std::move(file));
    facts.push_back({input.version()});
  } catch (const Error& error) {
    throw with_context(error, context_of(path));
  }

  /// `path` is the part that has been read, and may be any.
  void add_parts(const std::filesystem::path& path, std::int64_t count) {
    if (count > most_files) refuse(path, "it is past the limit of ", most_files, " files");
    const std::int64_t own = split_key(listing.files[0], "split.no", count);
    if (own >= count) refuse(path, "split.no does not name one of its ", count, " parts");
    const std::string ending = ending_of(own, count);
    if (!path.native().ends_with(ending)) {
      refuse(path, "it is part ", own + 1, " of ", count,
             ", and the others are found by name; give it ", "back its ending '", ending, '\'');
    }
    if (own != 0) {
      listing = {};
      facts = {};
      limits_ = {};
    }
    const std::string stem = path.native().substr(0, path.native().size() - ending.size());
    for (std::int64_t part = own == 0 ? 1 : 0; part < count; ++part) {
      const std::filesystem::path next = stem + ending_of(part, count);
      if (!is_present(next)) {
        throw Error(
            Errc::io,
            concat(context_of(path), ": its part '", next, "' is missing; download all ", count),
            ENOENT);
      }
      add(next);
      const GgufFile& file = listing.files.back();
      if (split_key(file, "split.no", -1) == part && split_key(file, "split.count", -1) == count)
        continue;
      refuse(next, "it is not part ", part + 1, " of ", count, ", as its name says");
    }
    const auto found = std::ssize(listing.tensors);
    for (const GgufFile& file : listing.files) {
      const std::int64_t stated = split_key(file, "split.tensors.count", found);
      if (stated == found) continue;
      refuse(file.path, "it is of a model with ", stated, " tensors, but the parts have ", found,
             "; they are of different models");
    }
  }

  Limits limits_;
};

}  // namespace detail::gguf

/// Lists and validates a GGUF file, or all parts of a split model from the path of any. Only
/// headers are read. Throws `io` for what is missing or unreadable, and `bad_format` for the rest.
inline GgufListing list_gguf(const std::filesystem::path& path) {
  return detail::gguf::Model(path).listing;
}

/// Attaches every tensor that `list_gguf(path)` lists under its own name, and returns the listing.
/// A name that the store already has is `invalid_argument`. After any failure the store holds what
/// it held before.
template <detail::AttachesFiles Store>
GgufListing attach_gguf(Store& store, const std::filesystem::path& path,
                        const GgufOptions& options = {}) {
  detail::gguf::Model model(path);
  detail::attach_all(store, model.listing, std::move(model.facts), options, "GGUF");
  return std::move(model.listing);
}

}  // namespace spillway
