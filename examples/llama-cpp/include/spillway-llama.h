/* Streams llama.cpp's weights from the drive, within a budget of memory.
 *
 * Link with -lspillway-llama before -lllama, and call spillway_llama_start before loading a model.
 * Then use llama.h as ever. A model that cannot be kept within the budget fails to load, and a read
 * error fails llama_decode. The cause goes to standard error. */
#ifndef SPILLWAY_LLAMA_H
#define SPILLWAY_LLAMA_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Running totals. */
struct spillway_llama_stats {
  uint64_t budget_bytes; /* The largest that it has been. */
  uint64_t peak_bytes;
  uint64_t bytes_read;
  uint64_t expert_uses; /* Pieces of experts that were chosen, */
  uint64_t expert_hits; /* and how many of them were in memory by then. */
  double stall_seconds;
};

/* A budget of 0 follows the memory that is available. Under the launcher, the launcher's budget
 * holds instead. Returns NULL, or the cause of failure, which lasts until this thread calls again.
 */
const char* spillway_llama_start(uint64_t budget_bytes);

/* All zeros until a model has been loaded. */
struct spillway_llama_stats spillway_llama_get_stats(void);

#ifdef __cplusplus
}
#endif

#endif
