// Command lines for the example programs and benchmarks.
#pragma once

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <filesystem>
#include <initializer_list>
#include <map>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include <spillway/core/bytes.hpp>

namespace cli {

struct UsageError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Reads `--name value`, `--name=value`, switches and plain words.
class Arguments {
 public:
  using Names = std::initializer_list<std::string_view>;

  Arguments(std::span<const std::string_view> words, Names options, Names switches = {},
            std::size_t max_words = 0) {
    const auto in = [](Names names, std::string_view name) {
      return std::find(names.begin(), names.end(), name) != names.end();
    };
    for (std::size_t i = 0; i < words.size(); ++i) {
      const std::string_view word = words[i];
      const std::string name(word.substr(0, word.find('=')));
      const bool joined = name.size() != word.size();
      if (in(options, name)) {
        if (!joined && (i + 1 == words.size() || words[i + 1].starts_with("--"))) {
          throw UsageError(name + " needs a value; write " + name + "=VALUE if it begins with --");
        }
        set(name, joined ? word.substr(name.size() + 1) : words[++i]);
      } else if (in(switches, word)) {
        set(name, "");
      } else if (word.starts_with('-') && word != "-") {
        throw UsageError("unknown option " + std::string(word));
      } else if (words_.size() < max_words) {
        words_.emplace_back(word);
      } else {
        throw UsageError("unexpected argument '" + std::string(word) + "'");
      }
    }
  }

  const std::vector<std::string>& words() const { return words_; }
  bool has(const std::string& name) const { return values_.contains(name); }

  const std::string& text(const std::string& name) const {
    if (!has(name)) throw UsageError(name + " is required");
    return values_.at(name);
  }
  std::string text(const std::string& name, const std::string& otherwise) const {
    return has(name) ? text(name) : otherwise;
  }

  /// A file to write, which must not be one of `inputs`, or lie in a folder among them.
  const std::string& output(const std::string& name,
                            const std::vector<std::filesystem::path>& inputs) const {
    const std::string& path = text(name);
    if (path.empty()) throw UsageError(name + " needs a value");
    std::error_code absent;
    if (std::filesystem::is_directory(path, absent)) {
      throw UsageError(name + ": '" + path + "' is a folder; name a file");
    }
    for (auto at = std::filesystem::canonical(path, absent); at.has_relative_path();
         at = at.parent_path()) {
      for (const std::filesystem::path& input : inputs) {
        if (!std::filesystem::equivalent(at, input, absent)) continue;
        throw UsageError(name + ": writing '" + path +
                         "' would replace an input; use another name");
      }
    }
    return path;
  }

  std::size_t bytes(const std::string& name) const {
    try {
      return spillway::parse_bytes(text(name));
    } catch (const spillway::Error& error) {
      throw UsageError(name + ": " + error.what());
    }
  }

  /// Numbers with commas between them, none below `least`.
  template <class T>
  std::vector<T> numbers(const std::string& name, T least) const {
    std::vector<T> values;
    const std::string_view all = text(name);
    for (std::size_t at = 0; at <= all.size();) {
      const std::size_t end = std::min(all.find(',', at), all.size());
      std::string_view item = all.substr(at, end - at);
      while (item.starts_with(' ')) item.remove_prefix(1);
      while (item.ends_with(' ')) item.remove_suffix(1);
      T value{};
      const auto [rest, error] = std::from_chars(item.data(), item.data() + item.size(), value);
      if (error != std::errc() || rest != item.data() + item.size() || !std::isfinite(value) ||
          value < least) {
        throw UsageError(name + ": '" + std::string(item) + "' is not a " +
                         (std::is_integral_v<T> ? "whole " : "") + "number of at least " +
                         std::to_string(static_cast<long long>(least)));
      }
      values.push_back(value);
      at = end + 1;
    }
    return values;
  }
  template <class T>
  T number(const std::string& name, T least) const {
    const std::vector<T> values = numbers(name, least);
    if (values.size() != 1) throw UsageError(name + " takes one number");
    return values.front();
  }
  template <class T>
  T number(const std::string& name, T least, T otherwise) const {
    return has(name) ? number(name, least) : otherwise;
  }

 private:
  void set(const std::string& name, std::string_view value) {
    if (!values_.emplace(name, value).second) throw UsageError(name + " is given twice");
  }

  std::map<std::string, std::string> values_;
  std::vector<std::string> words_;
};

/// False if an MPI launcher started this process as another rank.
inline bool is_rank_zero() {
  for (const char* name : {"OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK"}) {
    if (const char* rank = std::getenv(name)) return std::string_view(rank) == "0";
  }
  return true;
}

/// After an option, -h may be its value.
inline bool asks_for_help(std::span<const std::string_view> words) {
  bool after_option = false;
  for (const std::string_view word : words) {
    if (word == "--help" || (word == "-h" && !after_option)) return true;
    after_option = word.starts_with("--") && word.find('=') == std::string_view::npos;
  }
  return false;
}

/// Runs `body(words)` as a program: 0 for success, 1 for a failure, 2 for a wrong command line.
template <class Body>
int run(int argc, char** argv, const char* name, const char* usage, Body body) noexcept {
  try {
    const std::vector<std::string_view> words(argv + 1, argv + argc);
    if (asks_for_help(words)) {
      if (is_rank_zero()) std::fputs(usage, stdout);
    } else {
      body(std::span(words));
    }
    if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) {
      throw std::runtime_error("cannot write to standard output");
    }
    return 0;
  } catch (const UsageError& error) {
    std::fprintf(stderr, "%s: %s\n\n%s", name, error.what(), usage);
    return 2;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s: %s\n", name, error.what());
    return 1;
  }
}

}  // namespace cli
