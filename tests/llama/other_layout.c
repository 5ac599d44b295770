/* Answers as a ggml would whose tensors have their names further on, where that harms no model. */
#include <ggml.h>

const char* ggml_get_name(const struct ggml_tensor* tensor) {
  return tensor->name + (tensor->name[0] == '\0' ? 8 : 0);
}
