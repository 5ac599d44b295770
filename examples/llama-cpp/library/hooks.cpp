// The C interface, and the calls of ggml and llama.cpp that are wrapped. None takes a struct whose
// layout changes between versions.
#include <llama.h>
#include <spillway-llama.h>

#include <filesystem>

#include "library/host.hpp"
#include "library/runtime.hpp"
#include "shared/messages.hpp"

using spillway_llama::Runtime;
using spillway_llama::say;
namespace host = spillway_llama::host;

namespace {

/// For work that the host's call does not depend on.
template <class Work>
void if_started(Work work) noexcept {
  try {
    if (Runtime* const runtime = Runtime::get()) work(*runtime);
  } catch (const std::exception& error) {
    say(error.what());
  }
}

bool has_gpu(std::span<ggml_backend_t> backends) {
  return std::ranges::any_of(backends, [](ggml_backend_t backend) {
    return !HOST(ggml_backend_buft_is_host)(HOST(ggml_backend_get_default_buffer_type)(backend));
  });
}

}  // namespace

const char* spillway_llama_start(uint64_t budget_bytes) {
  thread_local std::string failure;
  try {
    Runtime::start(budget_bytes);
    return nullptr;
  } catch (const std::exception& error) {
    failure = std::string("spillway_llama_start: ") + error.what();
    return failure.c_str();
  }
}

spillway_llama_stats spillway_llama_get_stats() {
  spillway_llama::Totals totals;
  if_started([&](Runtime& runtime) { totals = runtime.totals(); });
  return {totals.largest_budget_bytes, totals.peak_bytes,  totals.bytes_read,
          totals.expert_uses,          totals.expert_hits, totals.stall_seconds};
}

// Buffers -----------------------------------------------------------------------------------------

/// The loader calls this before it reads any weight.
void ggml_backend_buffer_set_usage(ggml_backend_buffer_t buffer, ggml_backend_buffer_usage usage) {
  HOST(ggml_backend_buffer_set_usage)(buffer, usage);
  if (usage != GGML_BACKEND_BUFFER_USAGE_WEIGHTS) return;
  const bool are_a_models = host::is_libllama(__builtin_return_address(0));
  Runtime* const runtime = Runtime::get();
  if (runtime == nullptr) return are_a_models ? Runtime::note_model_before_start() : void();
  std::string refusal;
  try {
    return runtime->add_weights(buffer, are_a_models);
  } catch (const std::exception& error) {
    refusal = error.what();
  }
  say(refusal);
  host::fail_loading("spillway refused it: " + refusal);
}

llama_adapter_lora* llama_adapter_lora_init(llama_model* model, const char* path) {
  if_started([&](Runtime& runtime) {
    std::error_code absent;  // The host reports that.
    const std::uint64_t bytes = std::filesystem::file_size(path, absent);
    if (!absent) runtime.note_outside_budget(std::string("the adapter '") + path + "'", bytes);
  });
  return HOST(llama_adapter_lora_init)(model, path);
}

/// The KV cache is first touched here.
void ggml_backend_buffer_clear(ggml_backend_buffer_t buffer, uint8_t value) {
  if_started([&](Runtime& runtime) { runtime.before_filling(buffer); });
  HOST(ggml_backend_buffer_clear)(buffer, value);
}

void ggml_backend_buffer_free(ggml_backend_buffer_t buffer) {
  if (buffer != nullptr) if_started([&](Runtime& runtime) { runtime.remove_buffer(buffer); });
  HOST(ggml_backend_buffer_free)(buffer);
}

/// Hides repacking, which would copy every weight into memory.
void* ggml_backend_reg_get_proc_address(ggml_backend_reg_t registry, const char* name) {
  if (Runtime::get() != nullptr && std::string_view(name) == "ggml_backend_dev_get_extra_bufts" &&
      std::string_view(HOST(ggml_backend_reg_name)(registry)) == "CPU") {
    return nullptr;
  }
  return HOST(ggml_backend_reg_get_proc_address)(registry, name);
}

// The scheduler -----------------------------------------------------------------------------------

/// Offloading would copy a large batch's weights to the GPU straight from the mapping.
ggml_backend_sched_t ggml_backend_sched_new(ggml_backend_t* backends,
                                            ggml_backend_buffer_type_t* types, int count,
                                            size_t graph_size, bool parallel, bool op_offload) {
  if_started([&](Runtime& runtime) {
    if (!op_offload || !runtime.streams()) return;
    op_offload = false;
    static std::atomic<bool> said = false;
    if (!has_gpu({backends, static_cast<std::size_t>(count)}) || said.exchange(true)) return;
    say("weights on the GPU are left to llama.cpp; the others are streamed, and computed on the "
        "CPU as with --no-op-offload");
  });
  return HOST(ggml_backend_sched_new)(backends, types, count, graph_size, parallel, op_offload);
}

void ggml_backend_sched_free(ggml_backend_sched_t scheduler) {
  if_started([&](Runtime& runtime) { runtime.remove_scheduler(scheduler); });
  HOST(ggml_backend_sched_free)(scheduler);
}

void ggml_backend_sched_set_eval_callback(ggml_backend_sched_t scheduler,
                                          ggml_backend_sched_eval_callback callback, void* data) {
  if_started([&](Runtime& runtime) { runtime.set_callback(scheduler, {callback, data}); });
  HOST(ggml_backend_sched_set_eval_callback)(scheduler, callback, data);
}

ggml_status ggml_backend_sched_graph_compute_async(ggml_backend_sched_t scheduler,
                                                   ggml_cgraph* graph) {
  if (Runtime* const runtime = Runtime::get()) return runtime->compute(scheduler, graph);
  return HOST(ggml_backend_sched_graph_compute_async)(scheduler, graph);
}

// Contexts ----------------------------------------------------------------------------------------

/// That mode exists to read every expert.
extern "C" void llama_set_warmup(llama_context* context, bool warmup) {
  using Call = void (*)(llama_context*, bool);  // Newer headers deprecate it.
  static const auto real = reinterpret_cast<Call>(host::require("llama_set_warmup"));
  real(context, warmup && Runtime::get() == nullptr);
}

/// The server asks this just before it copies a conversation into its prompt cache.
size_t llama_state_seq_get_size_ext(llama_context* context, llama_seq_id sequence,
                                    llama_state_seq_flags flags) {
  const std::size_t bytes = HOST(llama_state_seq_get_size_ext)(context, sequence, flags);
  if_started([&](Runtime& runtime) { runtime.make_room(bytes); });
  return bytes;
}

uint32_t llama_n_ctx(const llama_context* context) {
  const std::uint32_t tokens = HOST(llama_n_ctx)(context);
  if_started([&](Runtime& runtime) { runtime.note_context(tokens, false); });
  return tokens;
}

void llama_free(llama_context* context) {
  if (context != nullptr) {
    if_started([&](Runtime& runtime) { runtime.note_context(HOST(llama_n_ctx)(context), true); });
  }
  HOST(llama_free)(context);
}
