// spillway-plan: plans a recorded trace, with no model and no drive.
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <system_error>

#include <spillway/core/bytes.hpp>
#include <spillway/plan/chrome_trace.hpp>
#include <spillway/plan/json.hpp>
#include <spillway/plan/prefetch_scheduler.hpp>

#include "common/command_line.hpp"
#include "report.hpp"

namespace {

using namespace spillway;

struct Flags {
  std::string trace;
  std::optional<std::uint64_t> budget_bytes;
  std::string strategy = "joint";
  std::string timeline;
  std::string report;
};

Strategy parse_strategy(const std::string& name) {
  for (const auto& known : report::strategies) {
    if (name == known.name) return known.strategy;
  }
  throw cli::UsageError("there is no strategy '" + name + "'; use joint, deepcompile or demand");
}

[[noreturn]] void fail_on(const char* action, const std::string& path) {
  const int number = errno;
  throw std::system_error(number, std::generic_category(), action + path);
}

struct CloseFile {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using OpenFile = std::unique_ptr<std::FILE, CloseFile>;

Trace read_trace(const std::string& path) {
  const OpenFile opened(path == "-" ? nullptr : std::fopen(path.c_str(), "rb"));
  std::FILE* file = path == "-" ? stdin : opened.get();
  if (file == nullptr) fail_on("cannot open ", path);
  std::string text;
  std::array<char, 1 << 16> block{};
  // Enough for the reader to refuse an endless input.
  while (std::feof(file) == 0 && text.size() <= 128_MiB) {
    text.append(block.data(), std::fread(block.data(), 1, block.size(), file));
    if (std::ferror(file) != 0) fail_on("cannot read ", path);
  }
  try {
    return trace_from_json(text);
  } catch (const Error& error) {
    throw Error(error.code(), path + ": " + error.what());
  }
}

void write_all(std::FILE* file, const std::string& name, std::string_view text) {
  if (file == nullptr || std::fwrite(text.data(), 1, text.size(), file) != text.size() ||
      std::fflush(file) != 0) {
    fail_on("cannot write ", name);
  }
}

void write_file(const std::string& path, std::string_view text) {
  write_all(OpenFile(std::fopen(path.c_str(), "wb")).get(), path, text);
}

void run(const Flags& flags) {
  const std::string& path = flags.trace;
  const std::string input = path == "-" ? "/dev/stdin" : path;
  cli::check_output("--timeline", flags.timeline, {input});
  cli::check_output("--report", flags.report, {input});
  cli::check_outputs_differ({{"--timeline", flags.timeline}, {"--report", flags.report}});
  const Strategy strategy = parse_strategy(flags.strategy);
  const Trace trace = read_trace(path);
  if (trace.link.empty() && trace.write_link.empty()) {
    throw std::runtime_error(path +
                             ": link is missing; it must list two or more [bytes, seconds] points");
  }
  const report::Scheduler scheduler({.strategy = strategy});
  const std::uint64_t least_bytes = scheduler.least_budget(trace);
  if (!flags.budget_bytes && trace.budget_bytes == 0) {
    throw cli::UsageError("the trace has no budget_bytes; give --budget, of at least " +
                          std::to_string(least_bytes));
  }
  const std::uint64_t budget_bytes = flags.budget_bytes.value_or(trace.budget_bytes);
  const Plan plan = scheduler.plan(trace, budget_bytes);

  if (!flags.timeline.empty()) {
    write_file(flags.timeline, to_chrome_trace(scheduler.timeline(trace, plan), "predicted"));
  }
  if (!flags.report.empty()) {
    const std::string title = std::filesystem::path(path).filename();
    write_file(flags.report, report::page({title, trace, plan, budget_bytes, strategy}));
  }
  write_all(stdout, "the plan", to_json(plan));
  if (::isatty(STDERR_FILENO) != 0) {
    std::fprintf(stderr, "%s a step, with a peak of %s; the least budget is %s\n",
                 report::format_seconds(plan.step_seconds()).c_str(),
                 format_bytes(plan.peak_bytes()).c_str(), format_bytes(least_bytes).c_str());
  }
}

}  // namespace

int main(int argc, char** argv) {
  return cli::run("spillway-plan", "Plans a step, and prints the plan.", [&](CLI::App& app) {
    Flags flags;
    app.add_option("TRACE", flags.trace, "a JSON trace, or - for standard input")->required();
    app.add_option("--budget", flags.budget_bytes, "256MiB, say, or unlimited (the trace's own)")
        ->transform(cli::size());
    app.add_option("--strategy", flags.strategy, "joint (the default), deepcompile or demand");
    app.add_option("--timeline", flags.timeline, "writes the predicted step, for Perfetto")
        ->check(cli::path());
    app.add_option("--report", flags.report, "writes a page on step time, memory and stalls")
        ->check(cli::path());
    app.parse(argc, argv);
    run(flags);
  });
}
