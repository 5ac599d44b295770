// What the programs add to CLI11: checks of values, and their exit statuses.
#pragma once

#include <fcntl.h>

#include <charconv>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <string>
#include <string_view>

#include <CLI/CLI.hpp>

#include <spillway/core/bytes.hpp>

#include "common/usage.hpp"

namespace cli {

/// A transform that reads a size such as 256MiB.
inline CLI::Validator size() {
  const auto read = [](std::string& text) -> std::string {
    try {
      text = std::to_string(spillway::parse_bytes(text));
      return {};
    } catch (const spillway::Error& error) {
      return error.what();
    }
  };
  return {read, "SIZE"};
}

/// A transform that takes only finite, decimal numbers. CLI11 alone reads 010 as eight.
template <class T>
CLI::Validator at_least(T least) {
  const auto read = [least](std::string& text) -> std::string {
    const char* const end = CLI::detail::trim(text).data() + text.size();
    T value{};
    const auto [rest, error] = std::from_chars(text.data(), end, value);
    if (error != std::errc() || rest != end || !std::isfinite(value) || value < least) {
      return "'" + text + "' is not a " + (std::is_integral_v<T> ? "whole " : "") +
             "number of at least " + std::to_string(static_cast<long long>(least));
    }
    if constexpr (std::is_integral_v<T>) text = std::to_string(value);
    return {};
  };
  return {read, ""};
}

/// A check that keeps a forgotten value from making the next option a file's name.
inline CLI::Validator path() {
  const auto check = [](const std::string& text) {
    return text.empty() || text.starts_with("--") ? "needs a value: a path" : "";
  };
  return {check, "PATH"};
}

/// The same for text, which may begin as an option does, unless it is one of `app`'s.
inline CLI::Validator text(const CLI::App& app) {
  const auto check = [&app](const std::string& value) {
    const bool is_option = value.starts_with("--") &&
                           app.get_option_no_throw(value.substr(0, value.find('='))) != nullptr;
    return is_option ? "needs a value: some text" : "";
  };
  return {check, ""};
}

/// Adds an option that takes "1,2,3" once. CLI11 alone joins repeats, and drops empty items.
template <class T>
void add_list(CLI::App& app, const char* name, std::vector<T>& to, const char* help) {
  const auto read = [name, &to](const std::string& list) {
    for (std::string item : CLI::detail::split(list + ' ', ',')) {
      const std::string fault = at_least(T{0})(item);
      if (!fault.empty() || !CLI::detail::lexical_cast(CLI::detail::trim(item), to.emplace_back()))
        throw CLI::ValidationError(name, fault);
    }
  };
  app.add_option_function<std::string>(name, read, help)->type_name("LIST");
}

/// False if an MPI launcher started this process as another rank.
inline bool is_rank_zero() {
  for (const char* name : {"OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK"}) {
    if (const char* rank = std::getenv(name)) return std::string_view(rank) == "0";
  }
  return true;
}

/// Keeps the program's files from taking the number of a closed standard stream, and with it what
/// is printed there. Using such a stream still fails.
inline void plug_closed_streams() {
  for (const int fd : {0, 1, 2}) {
    if (::fcntl(fd, F_GETFD) < 0) ::open("/dev/null", fd == 0 ? O_WRONLY : O_RDONLY);
  }
}

/// Runs `body(app)`, which adds its options and parses, as a program: 0 for success, 1 for a
/// failure, 2 for a wrong command line.
template <class Body>
int run(const char* name, const char* description, Body body) noexcept try {
  plug_closed_streams();
  CLI::App app(description, name);
  app.get_formatter()->label("Usage", "usage");
  const auto usage = [&] { return app.help("", CLI::AppFormatMode::All); };
  const auto refuse = [&](const std::exception& error) {
    std::fprintf(stderr, "%s: %s\n\n%s", name, error.what(), usage().c_str());
    return 2;
  };
  try {
    body(app);
  } catch (const CLI::CallForHelp&) {
    if (is_rank_zero()) std::fputs(usage().c_str(), stdout);
  } catch (const CLI::ParseError& error) {
    return refuse(error);
  } catch (const UsageError& error) {
    return refuse(error);
  }
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) {
    throw std::runtime_error("cannot write to standard output");
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s: %s\n", name, error.what());
  return 1;
}

}  // namespace cli
