// Runs seeded tokens through llama.cpp, for the tests and the benchmark. It is built for each host.
//
// Usage: driver MODEL [SETTING=VALUE...] [ACTION=COUNT...]. Each action prints a line of JSON.
//   prompt=N   a prompt for each slot     decode=N  that many tokens for each slot
//   wait=1     reads a line               reload=1  frees the model and loads it again
#include <dlfcn.h>
#include <llama.h>
#include <spillway-llama.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <thread>
#include <vector>

namespace {

std::map<std::string, std::string> settings{
    {"threads", "1"},  {"ubatch", "512"},   {"context", "512"}, {"slots", "1"},
    {"contexts", "1"}, {"all_logits", "0"}, {"repack", "1"},    {"gpu_layers", "0"},
    {"cpu_moe", "0"},  {"twice", "0"},      {"logits", ""},     {"routes", ""},
    {"lora", ""},      {"embed", ""}};

int number(const char* name) { return std::stoi(settings.at(name)); }

std::FILE* open_for(const char* name, const std::string& ending = {}) {
  return settings.at(name).empty() ? nullptr : std::fopen((settings[name] + ending).c_str(), "w");
}

/// Writes down the router's choices, and can make a token's third expert its first one again.
bool watch_routes(ggml_tensor* node, bool asks, void*) {
  if (asks) return std::strncmp(node->name, "ffn_moe_topk-", 13) == 0;
  static std::FILE* const routes = open_for("routes");
  for (std::size_t token = 0; token < static_cast<std::size_t>(node->ne[1]); ++token) {
    auto* ids =
        reinterpret_cast<std::int32_t*>(static_cast<char*>(node->data) + token * node->nb[1]);
    if (number("twice") != 0) ids[2] = ids[0];
    for (int slot = 0; routes != nullptr && slot < node->ne[0]; ++slot) {
      std::fprintf(routes, "%s/%d\n", node->name, ids[slot]);
    }
  }
  return true;
}

llama_model* load(const char* path) {
  static const llama_model_tensor_buft_override experts_on_cpu[] = {
      {"_exps", ggml_backend_cpu_buffer_type()}, {nullptr, nullptr}};
  llama_model_params params = llama_model_default_params();
  params.use_extra_bufts = number("repack") != 0;
  params.n_gpu_layers = number("gpu_layers");
  if (number("cpu_moe") != 0) params.tensor_buft_overrides = experts_on_cpu;
  llama_model* const model = llama_model_load_from_file(path, params);
  if (model == nullptr) std::exit(3);
  return model;
}

class Context {
 public:
  Context(llama_model* model, int index)
      : vocabulary_(static_cast<std::size_t>(llama_vocab_n_tokens(llama_model_get_vocab(model)))),
        random_(static_cast<std::uint64_t>(index)),
        logits_(open_for("logits", std::to_string(index))) {
    llama_context_params params = llama_context_default_params();
    params.n_ctx = params.n_batch = static_cast<std::uint32_t>(number("context"));
    params.n_ubatch = static_cast<std::uint32_t>(number("ubatch"));
    params.n_seq_max = static_cast<std::uint32_t>(number("slots"));
    params.n_threads = params.n_threads_batch = number("threads");
    params.op_offload = number("repack") != 0;
    if (number("twice") != 0 || !settings["routes"].empty()) params.cb_eval = watch_routes;
    context_ = llama_init_from_model(model, params);
    if (context_ == nullptr) std::exit(4);
    if (settings["lora"].empty()) return;
    llama_adapter_lora* adapter = llama_adapter_lora_init(model, settings["lora"].c_str());
    float scale = 1;
    if (adapter == nullptr || llama_set_adapters_lora(context_, &adapter, 1, &scale) != 0)
      std::exit(5);
  }
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context() {
    llama_free(context_);
    if (logits_ != nullptr) std::fclose(logits_);
  }

  /// After a failure, the same call gives the same tokens again.
  int run(int tokens) {
    const int slots = number("slots");
    std::uint64_t random = random_;
    llama_batch batch = llama_batch_init(tokens * slots, 0, 1);
    for (int& i = batch.n_tokens; i < tokens * slots; ++i) {
      random = random * 6364136223846793005 + 1442695040888963407;
      batch.token[i] = static_cast<llama_token>((random >> 33) % vocabulary_);
      batch.pos[i] = position_ + i % tokens;
      batch.n_seq_id[i] = 1;
      batch.seq_id[i][0] = i / tokens;
      batch.logits[i] = number("all_logits") != 0 || i % tokens == tokens - 1 ? 1 : 0;
    }
    const int status = llama_decode(context_, batch);
    llama_synchronize(context_);
    for (int i = 0; status == 0 && logits_ != nullptr && i < batch.n_tokens; ++i) {
      if (batch.logits[i] == 0) continue;
      std::fwrite(llama_get_logits_ith(context_, i), sizeof(float), vocabulary_, logits_);
    }
    llama_batch_free(batch);
    if (status != 0) return status;
    position_ += tokens;
    random_ = random;
    return 0;
  }

 private:
  llama_context* context_ = nullptr;
  std::size_t vocabulary_;
  std::uint64_t random_;
  std::FILE* logits_;
  int position_ = 0;
};

/// The resident bytes of the process at its peak, and now of everything but mapped models.
void print_memory() {
  unsigned long peak = 0;
  unsigned long own = 0;
  bool in_model = false;
  for (const char* path : {"/proc/self/status", "/proc/self/smaps"}) {
    std::FILE* const file = std::fopen(path, "r");
    for (char line[4352]; std::fgets(line, sizeof line, file) != nullptr;) {
      unsigned long kib = 0;
      if (std::sscanf(line, "%lx-%lx", &kib, &kib) == 2)
        in_model = std::strstr(line, ".gguf") != nullptr;
      if (std::sscanf(line, "VmHWM: %lu", &kib) == 1) peak = kib << 10;
      if (std::sscanf(line, "Rss: %lu", &kib) == 1 && !in_model) own += kib << 10;
    }
    std::fclose(file);
  }
  std::printf(R"("process_peak_bytes": %lu, "process_own_bytes": %lu)", peak, own);
}

void report(int status, double seconds) {
  spillway_llama_stats stats{};
  if (void* const get = ::dlsym(RTLD_DEFAULT, "spillway_llama_get_stats")) {
    stats = reinterpret_cast<decltype(&spillway_llama_get_stats)>(get)();
  }
  std::printf(R"({"status": %d, "seconds": %f, "budget_bytes": %lu, "peak_bytes": %lu, )"
              R"("bytes_read": %lu, "expert_uses": %lu, "expert_hits": %lu, "stall_seconds": %f, )",
              status, seconds, stats.budget_bytes, stats.peak_bytes, stats.bytes_read,
              stats.expert_uses, stats.expert_hits, stats.stall_seconds);
  print_memory();
  std::puts("}");
  std::fflush(stdout);
}

/// Each context has a thread of its own.
int run_all(const std::vector<Context*>& contexts, int passes, int tokens) {
  std::vector<int> statuses(contexts.size());
  const auto run = [&](std::size_t i) {
    for (int pass = 0; pass < passes && statuses[i] == 0; ++pass)
      statuses[i] = contexts[i]->run(tokens);
  };
  std::vector<std::thread> threads;
  for (std::size_t i = 1; i < contexts.size(); ++i) threads.emplace_back(run, i);
  run(0);
  for (std::thread& thread : threads) thread.join();
  int worst = 0;
  for (const int status : statuses) worst = status != 0 ? status : worst;
  return worst;
}

}  // namespace

int main(int argc, char** argv) {
  std::vector<std::pair<std::string, int>> actions;
  for (int i = 2; i < argc; ++i) {
    const std::string name(argv[i], std::strcspn(argv[i], "="));
    const char* const value = argv[i] + name.size() + 1;
    if (settings.contains(name)) {
      settings[name] = value;
    } else {
      actions.emplace_back(name, std::atoi(value));
    }
  }
#ifdef EMBEDS_SPILLWAY
  if (const char* failure = spillway_llama_start(std::stoul(settings["embed"]))) {
    std::fprintf(stderr, "%s\n", failure);
    return 6;
  }
#endif
  ggml_backend_load_all();
  llama_backend_init();

  llama_model* model = nullptr;
  std::vector<Context*> contexts;
  const auto unload = [&] {
    for (const Context* context : contexts) delete context;
    contexts.clear();
    if (model != nullptr) llama_model_free(model);
  };
  const auto reload = [&] {
    unload();
    model = load(argv[1]);
    for (int i = 0; i < number("contexts"); ++i) contexts.push_back(new Context(model, i));
  };
  reload();
  for (const auto& [action, count] : actions) {
    const std::int64_t start = ggml_time_us();
    int status = 0;
    if (action == "prompt") status = run_all(contexts, 1, count);
    if (action == "decode") status = run_all(contexts, count, 1);
    if (action == "reload") reload();
    if (action == "wait") std::getchar();
    report(status, static_cast<double>(ggml_time_us() - start) / 1e6);
  }
  unload();
}
