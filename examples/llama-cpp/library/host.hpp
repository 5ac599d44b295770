// The program's own copy of llama.cpp and ggml. Nothing of it is linked, so any version will do.
#pragma once

#include <ggml-backend.h>

#include <string>
#include <string_view>

namespace spillway_llama::host {

/// The definition that a call would reach without this library, or null. It may be in a library
/// that was opened privately, as Python's are.
void* find(const char* name);
/// The same, but ends the process if there is none: only the host's own calls lead here.
void* require(const char* name);

#define HOST(function)                                                                       \
  ([] {                                                                                      \
    static const auto in_host =                                                              \
        reinterpret_cast<decltype(&(function))>(::spillway_llama::host::require(#function)); \
    return in_host;                                                                          \
  }())

/// Whether calls of ggml's scheduler come to this library.
bool is_wrapped();
/// Whether `code` is part of libllama.
bool is_libllama(const void* code);

/// What differs between versions of ggml, as nodes that the host has built show it.
struct Probe {
  ggml_op mul_mat, mul_mat_id, get_rows, copy;
  std::int32_t compute_flags;  ///< A node without these is skipped.
};
/// Throws if the host's `ggml_tensor` is not the one that this library was built with.
const Probe& probe();

/// The type to which the CPU converts activations before it multiplies them with `weights`, or
/// F32 if the host does not tell.
ggml_type activation_type(ggml_type weights);

/// What to pass to this host so that it maps its model.
std::string how_to_map();

/// Throws into the host's loader, which then reports that the model could not be loaded.
[[noreturn]] void fail_loading(const std::string& why);

}  // namespace spillway_llama::host
