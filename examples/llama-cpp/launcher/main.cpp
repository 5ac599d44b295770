// spillway-llama [--budget SIZE] [--stats FILE] COMMAND...
#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>

#include <CLI/CLI.hpp>

#include <spillway/core/bytes.hpp>

#include "launcher/command.hpp"
#include "launcher/report.hpp"
#include "launcher/supervisor.hpp"
#include "shared/messages.hpp"

namespace {

using namespace spillway_llama;

struct Options {
  std::uint64_t budget_bytes = 0;
  std::string stats_path;
  std::vector<std::string> command;
};

std::uint64_t read_budget(const std::string& text) {
  std::uint64_t bytes = 0;
  try {
    bytes = spillway::parse_bytes(text);
  } catch (const spillway::Error& error) {
    throw CLI::ValidationError("--budget", error.what());
  }
  if (bytes < least_budget_bytes) {
    throw CLI::ValidationError("--budget", spillway::format_bytes(bytes) + " is too small; give " +
                                               spillway::format_bytes(least_budget_bytes) +
                                               " or more, with a unit");
  }
  return std::min<std::uint64_t>(bytes, std::uint64_t{1} << 60);  // So that sums cannot overflow.
}

/// The command begins at the first word that is no option or value of ours, and is not parsed.
Options parse(CLI::App& app, std::vector<std::string> words) {
  Options options;
  const auto set_budget = [&](const std::string& text) {
    options.budget_bytes = read_budget(text);
  };
  app.add_option_function<std::string>(
         "--budget", set_budget, "Memory for weights, such as 4GiB (default: what is available)")
      ->type_name("SIZE");
  const auto is_path = [](const std::string& text) {
    return text.empty() || text.starts_with("--") ? "needs a value: a path" : "";
  };
  app.add_option("--stats", options.stats_path, "Write the run's figures there, as JSON")
      ->type_name("FILE")
      ->check(is_path);
  app.add_option("COMMAND", options.command, "A program of llama.cpp, or one that runs it");

  auto first = words.begin();
  while (first != words.end() && first->starts_with('-') && *first != "--") {
    const bool has_value =
        (*first == "--budget" || *first == "--stats") && first + 1 != words.end();
    first += has_value ? 2 : 1;
  }
  app.parse(std::vector(std::make_reverse_iterator(first), words.rend()));
  options.command.assign(first != words.end() && *first == "--" ? first + 1 : first, words.end());
  if (options.command.empty()) throw CLI::RequiredError("COMMAND");
  return options;
}

/// Opens it before the run, so that a wrong path costs no time. It is emptied only afterwards.
int open_stats(const std::string& path) {
  std::string magic(4, '\0');
  if (std::filesystem::is_regular_file(path)) std::ifstream(path).read(magic.data(), 4);
  if (magic == "GGUF")
    throw std::runtime_error("--stats: '" + path + "' is a model; use another name");
  const int fd = ::open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
  check_call(fd >= 0, ("--stats: cannot write '" + path + "'").c_str());
  return fd;
}

/// Whether the path is one such as /dev/stdout, whose file holds what others have written.
bool names_a_stream(const std::string& path) {
  return path.starts_with("/dev/std") || path.starts_with("/dev/fd/") || path.starts_with("/proc/");
}

void write_stats(int fd, const std::string& path, const std::string& json) {
  std::error_code not_a_file;
  if (!names_a_stream(path)) std::filesystem::resize_file(path_of_descriptor(fd), 0, not_a_file);
  check_call(::write(fd, json.data(), json.size()) == std::ssize(json),
             ("--stats: cannot write '" + path + "'").c_str());
}

[[noreturn]] void launch(const Options& options) {
  // Keeps our files from taking the number of a closed stream. The command finds it closed again.
  for (const int fd : {0, 1, 2}) {
    if (::fcntl(fd, F_GETFD) < 0) ::open("/dev/null", O_RDONLY | O_CLOEXEC);
  }
  check_preloadable(options.command.front());
  const int stats = options.stats_path.empty() ? -1 : open_stats(options.stats_path);
  Ledger ledger;
  Totals& totals = ledger.page().totals;
  totals.last_budget_bytes = totals.largest_budget_bytes = options.budget_bytes;
  set_environment(options.budget_bytes, ledger.path());
  int status = 0;
  try {
    status = supervise(options.command);
  } catch (const CannotRun& cause) {
    say("cannot run '" + options.command.front() +
        "': " + std::generic_category().message(cause.error));
    std::exit(cause.error == ENOENT ? 127 : 126);
  }
  if (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL) {
    say("the command was killed; if memory ran out, pass a smaller -c or --budget");
  }
  say(summary_of(totals));
  try {
    if (stats >= 0) write_stats(stats, options.stats_path, json_of(totals));
  } catch (const std::exception& error) {
    say(error.what());
    if (status == 0) std::exit(EXIT_FAILURE);
  }
  end_as(status);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc > 0 && argv[0] == std::string_view(witness_name)) return witness();
  CLI::App app("Runs llama.cpp on a model larger than memory.", "spillway-llama");
  app.get_formatter()->label("Usage", "usage");
  try {
    launch(parse(app, {argv + std::min(argc, 1), argv + argc}));
  } catch (const CLI::CallForHelp&) {
    std::fputs(app.help().c_str(), stdout);
    return EXIT_SUCCESS;
  } catch (const CLI::ParseError& error) {
    say(error.what() + ("\n\n" + app.help()));
    return 2;
  }
} catch (const std::exception& error) {
  say(error.what());
  return EXIT_FAILURE;
}
