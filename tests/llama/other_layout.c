/* Answers as a ggml would whose tensors have their names further on. */
#include <ggml.h>

const char* ggml_get_name(const struct ggml_tensor* tensor) { return tensor->name + 8; }
