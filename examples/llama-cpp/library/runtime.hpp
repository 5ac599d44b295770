#pragma once

#include <sys/types.h>

#include <map>
#include <set>

#include "library/budget_keeper.hpp"
#include "library/graph_run.hpp"

namespace spillway_llama {

/// What the wrapped calls do. There is one for a process, which is never destroyed, because the
/// host may compute or free a model while it exits. Thread-safe.
class Runtime {
 public:
  /// Null unless the launcher or `start` has asked for streaming.
  static Runtime* get();
  /// Throws if it is too late, or calls would not come here.
  static void start(std::uint64_t budget_bytes);
  static void note_model_before_start();

  /// Throws if they can neither be streamed nor be kept within the budget.
  void add_weights(ggml_backend_buffer_t buffer, bool are_a_models);
  /// For weights that the host always copies.
  void note_outside_budget(const std::string& what, std::uint64_t bytes);
  void before_filling(ggml_backend_buffer_t buffer);
  void remove_buffer(ggml_backend_buffer_t buffer);
  bool streams() const { return !weights_.empty(); }
  void make_room(std::uint64_t bytes);

  void set_callback(ggml_backend_sched_t scheduler, EvalCallback callback);
  void remove_scheduler(ggml_backend_sched_t scheduler);
  ggml_status compute(ggml_backend_sched_t scheduler, ggml_cgraph* graph);

  /// To notice a context that `--fit` has cut: it first loads the model dry, with the one it wants.
  void note_context(std::uint32_t tokens, bool is_freed);

  Totals totals();

 private:
  struct Scheduler {
    EvalCallback callback;
    std::unique_ptr<Workspace> workspace;
    std::size_t largest_graph_bytes = 0;
    std::size_t touched_bytes = 0;
    bool has_run = false;

    std::size_t growth_for(ggml_cgraph* graph, const std::vector<Task>& tasks);
  };

  Runtime(std::uint64_t budget_bytes, const char* ledger_path);
  /// Null until there are weights, and in a forked child.
  BudgetKeeper* keeper() const;
  BudgetKeeper& make_keeper();
  void adopt(ggml_backend_buffer_t buffer, std::uint64_t bytes, bool are_a_models);
  ggml_status stream(ggml_backend_sched_t scheduler, ggml_cgraph* graph);

  const std::uint64_t budget_bytes_;
  const std::optional<std::string> ledger_path_;
  Weights weights_;
  std::atomic<BudgetKeeper*> keeper_ = nullptr;
  pid_t process_ = 0;

  std::mutex mutex_;
  std::map<ggml_backend_sched_t, Scheduler> schedulers_;
  std::set<ggml_backend_buffer_t> copied_;
  std::set<ggml_backend_buffer_t> filled_;
  bool loads_dry_ = false;
  std::uint32_t dry_context_tokens_ = 0;
};

}  // namespace spillway_llama
