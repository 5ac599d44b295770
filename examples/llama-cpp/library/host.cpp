#include "library/host.hpp"

#include <dlfcn.h>
#include <ggml-cpu.h>
#include <link.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <vector>

#include "shared/messages.hpp"

namespace spillway_llama::host {
namespace {

constexpr const char* scheduler_call = "ggml_backend_sched_graph_compute_async";

const void* object_of(const void* address) {
  Dl_info info{};
  return address != nullptr && ::dladdr(address, &info) != 0 ? info.dli_fbase : nullptr;
}

bool is_ours(const void* address) { return object_of(address) == object_of(scheduler_call); }

std::vector<void*> definitions_of(const char* name) {
  using Paths = std::vector<std::string>;
  Paths paths;
  const auto note = [](dl_phdr_info* object, std::size_t, void* to) {
    static_cast<Paths*>(to)->emplace_back(object->dlpi_name);
    return 0;
  };
  ::dl_iterate_phdr(note, &paths);
  std::vector<void*> found;
  for (const std::string& path : paths) {
    void* const object = ::dlopen(path.c_str(), RTLD_NOLOAD | RTLD_LAZY);
    if (object == nullptr) continue;
    void* const symbol = ::dlsym(object, name);
    if (symbol != nullptr && !is_ours(symbol) && std::ranges::find(found, symbol) == found.end()) {
      found.push_back(symbol);  // Its library stays open, so that the address stays valid.
    } else {
      ::dlclose(object);
    }
  }
  return found;
}

void expect_layout(bool holds) {
  if (holds) return;
  throw std::runtime_error(
      "this llama.cpp lays out ggml_tensor differently from the headers that spillway-llama was "
      "built with; build spillway-llama again with -Dllama_include=DIR, naming this version's "
      "headers");
}

Probe run_probe() {
  if (definitions_of(scheduler_call).size() > 1) {
    throw std::runtime_error(
        "this process has two copies of ggml, whose calls cannot be told apart; run llama.cpp in a "
        "process of its own");
  }
  for (const char* name : {"ggml_graph_add_node", "ggml_graph_clear", "ggml_backend_dev_type"}) {
    if (find(name) != nullptr) continue;
    throw std::runtime_error(std::string("this llama.cpp lacks ") + name + "; use a newer one");
  }
  const std::unique_ptr<ggml_context, void (*)(ggml_context*)> owner(
      HOST(ggml_init)({1 << 16, nullptr, false}), HOST(ggml_free));
  ggml_context* const context = owner.get();
  const auto tensor = [&](ggml_type type, std::int64_t columns, std::int64_t rows) {
    return HOST(ggml_new_tensor_2d)(context, type, columns, rows);
  };
  ggml_tensor* const weights = tensor(GGML_TYPE_F32, 3, 5);
  expect_layout(HOST(ggml_get_name)(weights) == weights->name &&
                HOST(ggml_get_data)(weights) == weights->data && weights->data == weights + 1 &&
                weights->ne[1] == 5 && weights->nb[1] == 12);
  ggml_tensor* const input = tensor(GGML_TYPE_F32, 3, 1);
  ggml_tensor* const ids = tensor(GGML_TYPE_I32, 1, 1);
  ggml_tensor* const product = HOST(ggml_mul_mat)(context, weights, input);
  const ggml_tensor* const routed = HOST(ggml_mul_mat_id)(context, weights, input, ids);
  const ggml_tensor* const view = HOST(ggml_view_1d)(context, weights, 1, 4);
  expect_layout(routed->src[0] == weights && routed->src[2] == ids && view->view_src == weights &&
                weights->op == GGML_OP_NONE && routed->op != product->op &&
                std::string_view(HOST(ggml_op_name)(routed->op)) == "MUL_MAT_ID");
  HOST(ggml_build_forward_expand)(HOST(ggml_new_graph_custom)(context, 16, false), product);
  return {product->op, routed->op, HOST(ggml_get_rows)(context, weights, ids)->op,
          HOST(ggml_cpy)(context, input, tensor(GGML_TYPE_F16, 3, 1))->op, product->flags};
}

}  // namespace

void* find(const char* name) {
  if (void* const next = ::dlsym(RTLD_NEXT, name)) return next;
  const std::vector<void*> all = definitions_of(name);
  return all.empty() ? nullptr : all.front();
}

void* require(const char* name) {
  if (void* const found = find(name)) return found;
  say(std::string("this llama.cpp lacks ") + name + "; use another version");
  std::_Exit(EXIT_FAILURE);
}

bool is_wrapped() { return is_ours(::dlsym(RTLD_DEFAULT, scheduler_call)); }

bool is_libllama(const void* code) { return object_of(code) == object_of(find("llama_decode")); }

const Probe& probe() {
  static const Probe found = run_probe();
  return found;
}

ggml_type activation_type(ggml_type weights) {
  static const auto traits =
      reinterpret_cast<decltype(&ggml_get_type_traits_cpu)>(find("ggml_get_type_traits_cpu"));
  return traits != nullptr ? traits(weights)->vec_dot_type : GGML_TYPE_F32;
}

std::string how_to_map() {
  return find("llama_load_mode_name") != nullptr ? "pass --load-mode mmap"
                                                 : "leave out --no-mmap and --direct-io";
}

void fail_loading(const std::string& why) {
  // The host's C++ library catches it, so the same one must throw it.
  using Throw = void (*)(const char*);
  const auto thrower = reinterpret_cast<Throw>(find("_ZSt21__throw_runtime_errorPKc"));
  if (thrower != nullptr) thrower(why.c_str());
  throw std::runtime_error(why);
}

}  // namespace spillway_llama::host
