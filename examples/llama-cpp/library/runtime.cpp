#include "library/runtime.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include <spillway/core/bytes.hpp>

#include "library/host.hpp"
#include "shared/messages.hpp"

namespace spillway_llama {
namespace {

using spillway::format_bytes;

std::atomic<Runtime*> started = nullptr;
std::atomic<bool> has_loaded_unstreamed = false;

std::runtime_error forked() {
  return std::runtime_error(
      "this process was forked from one that had loaded a model, and cannot stream; fork before "
      "loading, or start a new program");
}

}  // namespace

Runtime::Runtime(std::uint64_t budget_bytes, const char* ledger_path)
    : budget_bytes_(budget_bytes),
      ledger_path_(ledger_path != nullptr ? std::optional<std::string>(ledger_path)
                                          : std::nullopt) {}

Runtime* Runtime::get() {
  static Runtime* const launched = []() -> Runtime* {
    const char* const budget = std::getenv(budget_variable);
    if (budget == nullptr) return nullptr;
    return new Runtime(std::strtoull(budget, nullptr, 10), std::getenv(ledger_variable));
  }();
  return launched != nullptr ? launched : started.load();
}

void Runtime::start(std::uint64_t budget_bytes) {
  if (!host::is_wrapped()) {
    throw std::runtime_error(
        "ggml's calls do not reach spillway-llama; link -lspillway-llama before -lllama and "
        "-lggml-base, which must be shared libraries");
  }
  if (budget_bytes != 0 && budget_bytes < least_budget_bytes) {
    throw std::runtime_error("a budget of " + format_bytes(budget_bytes) + " is too small; give " +
                             format_bytes(least_budget_bytes) + " or more, or 0 to have it chosen");
  }
  if (has_loaded_unstreamed) {
    throw std::runtime_error("a model has been loaded already; call spillway_llama_start first");
  }
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (started != nullptr) throw std::runtime_error("it has been started already; start it once");
  started = new Runtime(budget_bytes, nullptr);
}

void Runtime::note_model_before_start() { has_loaded_unstreamed = true; }

BudgetKeeper* Runtime::keeper() const {
  BudgetKeeper* const made = keeper_;
  return made != nullptr && process_ == ::getpid() ? made : nullptr;
}

BudgetKeeper& Runtime::make_keeper() {
  const std::lock_guard lock(mutex_);
  if (keeper_ == nullptr) {
    process_ = ::getpid();
    keeper_ = new BudgetKeeper(budget_bytes_, ledger_path_ ? ledger_path_->c_str() : nullptr);
  }
  if (keeper() == nullptr) throw forked();
  return *keeper_;
}

void Runtime::add_weights(ggml_backend_buffer_t buffer, bool are_a_models) {
  const std::uint64_t bytes = HOST(ggml_backend_buffer_get_size)(buffer);
  if (are_a_models) {
    const std::lock_guard lock(mutex_);
    loads_dry_ = bytes == 0;
  }
  if (bytes == 0 || weights_.has(buffer)) return;
  BudgetKeeper& keeper = make_keeper();
  try {
    adopt(buffer, bytes, are_a_models);
  } catch (const std::exception&) {
    keeper.with_totals([](Totals& totals) { ++totals.refusals; });
    throw;
  }
}

void Runtime::adopt(ggml_backend_buffer_t buffer, std::uint64_t bytes, bool are_a_models) {
  BudgetKeeper& keeper = *keeper_;
  if (!HOST(ggml_backend_buffer_is_host)(buffer)) {
    return keeper.with_totals([&](Totals& totals) { totals.device_bytes += bytes; });
  }
  if (const auto place = file_at(HOST(ggml_backend_buffer_get_base)(buffer))) {
    host::probe();
    keeper.add_mapped(bytes);
    try {
      weights_.add_buffer(buffer, *place);
    } catch (...) {
      keeper.remove(bytes, 0);
      throw;
    }
    return keeper.with_totals([&](Totals& totals) { totals.streamed_bytes += bytes; });
  }
  if (!are_a_models) return note_outside_budget("an encoder or other weights", bytes);
  keeper.add_copied(bytes);
  keeper.with_totals([&](Totals& totals) { totals.copied_bytes += bytes; });
  say("llama.cpp copies " + format_bytes(bytes) + " of weights into memory, where they take " +
      "their part of the budget; to stream them, " + host::how_to_map());
  const std::lock_guard lock(mutex_);
  copied_.insert(buffer);
}

void Runtime::note_outside_budget(const std::string& what, std::uint64_t bytes) {
  say("llama.cpp copies " + what + " into memory: " + format_bytes(bytes) +
      " that cannot be streamed, and come on top of the budget");
  make_room(bytes);
}

void Runtime::before_filling(ggml_backend_buffer_t buffer) {
  if (keeper() == nullptr || !HOST(ggml_backend_buffer_is_host)(buffer)) return;
  if (const std::lock_guard lock(mutex_); !filled_.insert(buffer).second) return;
  make_room(HOST(ggml_backend_buffer_get_size)(buffer));
}

void Runtime::remove_buffer(ggml_backend_buffer_t buffer) {
  BudgetKeeper* const own = keeper();
  if (own == nullptr) return;
  const std::uint64_t bytes = HOST(ggml_backend_buffer_get_size)(buffer);
  if (weights_.remove_buffer(buffer, own->store_if_made())) own->remove(bytes, 0);
  const std::lock_guard lock(mutex_);
  filled_.erase(buffer);
  if (copied_.erase(buffer) != 0) own->remove(0, bytes);
}

void Runtime::make_room(std::uint64_t bytes) {
  if (BudgetKeeper* const own = keeper()) own->make_room(bytes);
}

void Runtime::set_callback(ggml_backend_sched_t scheduler, EvalCallback callback) {
  const std::lock_guard lock(mutex_);
  schedulers_[scheduler].callback = callback;
}

void Runtime::remove_scheduler(ggml_backend_sched_t scheduler) {
  const std::lock_guard lock(mutex_);
  schedulers_.erase(scheduler);
}

ggml_status Runtime::compute(ggml_backend_sched_t scheduler, ggml_cgraph* graph) {
  if (!streams()) return HOST(ggml_backend_sched_graph_compute_async)(scheduler, graph);
  try {
    if (keeper() == nullptr) throw forked();
    return stream(scheduler, graph);
  } catch (const std::exception& error) {
    say(std::string("this request fails: ") + error.what());
    if (keeper() != nullptr) keeper()->with_totals([](Totals& totals) { ++totals.failed_graphs; });
    return GGML_STATUS_FAILED;
  }
}

ggml_status Runtime::stream(ggml_backend_sched_t scheduler, ggml_cgraph* graph) {
  BudgetKeeper& keeper = *keeper_;
  Store& store = keeper.store();
  const GraphTasks found = find_tasks(scheduler, graph, weights_, store);
  if (found.tasks.empty()) return HOST(ggml_backend_sched_graph_compute_async)(scheduler, graph);
  Scheduler& state = [&]() -> Scheduler& {
    const std::lock_guard lock(mutex_);
    return schedulers_[scheduler];
  }();
  if (!state.workspace) state.workspace = std::make_unique<Workspace>();

  const BudgetKeeper::Needs needs{found.leased_bytes, found.largest,
                                  state.growth_for(graph, found.tasks)};
  keeper.begin_graph(needs);
  const auto end = [&](BudgetKeeper* of) { of->end_graph(needs); };
  const std::unique_ptr<BudgetKeeper, decltype(end)> at_end(&keeper, end);
  // As llama.cpp itself would, so that a model which fits has its full speed from the first token.
  if (!std::exchange(state.has_run, true) && keeper.holds_everything())
    read_all_experts(found.tasks, store);
  spillway::Step step = store.step(found.step_name, found.accesses);
  GraphRun run(scheduler, state.callback, found.tasks, store, *state.workspace);
  const ggml_status status = run.run(graph);
  step.finish();
  keeper.with_totals([&](Totals& totals) {
    ++totals.graphs;
    totals.last_budget_bytes = totals.budget_bytes;
    totals.expert_uses += run.experts().uses();
    totals.expert_hits += run.experts().hits();
  });
  return status;
}

/// The host reserves its compute buffer for the worst case, and most of that is never touched. So
/// this counts the bytes that the graph's results cover, whenever it is the largest yet.
std::size_t Runtime::Scheduler::growth_for(ggml_cgraph* graph, const std::vector<Task>& tasks) {
  std::vector<std::pair<std::uintptr_t, std::size_t>> results;
  std::size_t graph_bytes = 0;
  for (int i = 0, nodes = HOST(ggml_graph_n_nodes)(graph); i < nodes; ++i) {
    const ggml_tensor* const node = HOST(ggml_graph_node)(graph, i);
    if (node->view_src != nullptr || node->buffer == nullptr) continue;
    if (!HOST(ggml_backend_buffer_is_host)(node->buffer)) continue;
    graph_bytes +=
        results.emplace_back(reinterpret_cast<std::uintptr_t>(node->data), HOST(ggml_nbytes)(node))
            .second;
  }
  if (graph_bytes <= largest_graph_bytes) return 0;
  largest_graph_bytes = graph_bytes;

  std::ranges::sort(results);
  std::size_t covered = 0;
  std::uintptr_t end = 0;
  for (const auto& [address, bytes] : results) {
    if (address + bytes > end) covered += address + bytes - std::max(address, end);
    end = std::max(end, address + bytes);
  }
  std::size_t converted = 0;
  for (const Task& task : tasks) {
    if (task.kind != Task::Kind::blas) continue;
    const auto elements = static_cast<std::size_t>(HOST(ggml_nelements)(task.node->src[0]));
    converted = std::max(converted, elements * sizeof(float));
  }
  // The last result is copied out, and the kernels have working memory.
  const std::size_t touched =
      covered + covered / 8 + converted + HOST(ggml_nbytes)(HOST(ggml_graph_node)(graph, -1));
  return touched -
         std::min(touched, std::exchange(touched_bytes, std::max(touched, touched_bytes)));
}

void Runtime::note_context(std::uint32_t tokens, bool is_freed) {
  const std::lock_guard lock(mutex_);
  if (loads_dry_) dry_context_tokens_ = std::max(dry_context_tokens_, tokens);
  if (loads_dry_ || is_freed) return;
  const std::uint32_t wanted = std::exchange(dry_context_tokens_, 0);
  if (tokens >= wanted || weights_.empty()) return;
  say("llama.cpp has cut the context from " + std::to_string(wanted) + " to " +
      std::to_string(tokens) + " tokens, since it plans memory for the whole model; to keep it, " +
      "pass -c " + std::to_string(wanted));
}

Totals Runtime::totals() {
  Totals copy;
  if (BudgetKeeper* const own = keeper())
    own->with_totals([&](const Totals& totals) { copy = totals; });
  return copy;
}

}  // namespace spillway_llama
