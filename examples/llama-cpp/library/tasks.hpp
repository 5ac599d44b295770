// Which nodes of a graph read streamed weights, and how each gets them.
#pragma once

#include <string>
#include <vector>

#include "library/weights.hpp"

namespace spillway_llama {

struct Task {
  enum class Kind {
    whole,    ///< The host computes the node, on leases of whole weights.
    product,  ///< A matrix product on the CPU, piece by piece.
    blas,     ///< A matrix product for BLAS, whose weight is converted piece by piece.
    experts,
    rows,  ///< Embeddings.
  };
  struct Operand {
    int index;
    const Weight* weight;
  };

  ggml_tensor* node = nullptr;
  ggml_backend_t backend = nullptr;
  Kind kind = Kind::whole;
  std::vector<Operand> operands{};  ///< Only the first operand, for all kinds but `whole`.
  /// Whether the graph stops after this node. If not, its leases last until the next that does.
  bool stops = true;

  const Weight& weight() const { return *operands.front().weight; }
};

struct GraphTasks {
  std::vector<Task> tasks;
  std::string step_name;
  std::vector<spillway::StepAccess> accesses;
  std::size_t leased_bytes = 0;  ///< The most that is held at once.
  std::string largest;           ///< The weight that sets that, if one does.
};

GraphTasks find_tasks(ggml_backend_sched_t scheduler, ggml_cgraph* graph, Weights& weights,
                      Store& store);

/// The most that a lease takes of the budget.
std::size_t footprint_of(std::size_t bytes);

}  // namespace spillway_llama
