// What the commands share: the store's flags, and the report at the end.
#pragma once

#include <cstdio>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

#include <spillway/store/tensor_store.hpp>

#include "common/usage.hpp"
#include "gpt2/model_files.hpp"

namespace gpt2 {

/// From --budget and --swap-dir, which is created if it is missing.
inline spillway::StoreOptions store_options(const CommonOptions& flags) {
  spillway::StoreOptions options{.budget = flags.budget_bytes,
                                 .io = {.allow_swap_in_memory = flags.allow_swap_in_memory}};
  if (options.budget < spillway::TensorStore<>::budget_for(0)) {
    throw cli::UsageError("--budget is " + spillway::format_bytes(options.budget) +
                          "; give it a unit, as in 64MiB");
  }
  if (!flags.swap_dir.empty()) {
    std::error_code reported_by_the_store;
    std::filesystem::create_directories(options.swap_dirs.emplace_back(flags.swap_dir),
                                        reported_by_the_store);
  }
  return options;
}

/// From --backend.
inline spillway::AutoIo io_backend(const std::string& name) {
  if (name == "auto") return {};
  if (name == "threads") return spillway::AutoIo(spillway::ThreadPoolIo());
  spillway::AutoIo backend;
  if (backend.info().name != name) {
    const std::string why = backend.info().fallback;
    throw std::runtime_error(why.substr(0, why.rfind(';')));
  }
  return backend;
}

/// The fields of --json that every command has.
inline nlohmann::ordered_json json_report(const spillway::StoreStats& stats,
                                          const std::vector<double>& step_seconds) {
  return {{"step_seconds", step_seconds},         {"peak_bytes", stats.peak_bytes},
          {"bytes_read", stats.bytes_read},       {"bytes_written", stats.bytes_written},
          {"stall_seconds", stats.stall_seconds}, {"backend", stats.io.backend},
          {"direct_io", !stats.io.buffered}};
}

inline void print_summary(const spillway::StoreStats& stats, std::size_t budget_bytes) {
  using spillway::format_bytes;
  std::fprintf(stderr, "budget %s, peak %s; read %s, wrote %s, stalled %.2f s (%s, %s I/O)\n",
               format_bytes(budget_bytes).c_str(), format_bytes(stats.peak_bytes).c_str(),
               format_bytes(stats.bytes_read).c_str(), format_bytes(stats.bytes_written).c_str(),
               stats.stall_seconds, stats.io.backend.c_str(),
               stats.io.buffered ? "buffered" : "direct");
  for (const std::string& fallback : stats.io.fallbacks)
    std::fprintf(stderr, "note: %s\n", fallback.c_str());
}

}  // namespace gpt2
