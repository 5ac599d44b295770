#pragma once

#include <deque>
#include <exception>
#include <unordered_map>

#include "library/experts.hpp"

namespace spillway_llama {

struct EvalCallback {
  ggml_backend_sched_eval_callback function = nullptr;
  void* data = nullptr;
};

/// Has the host's scheduler compute one graph, with each streamed weight taken from the store.
///
/// The scheduler asks its eval callback about each node, and reports when it has run up to one that
/// was wanted. A node with whole weights is pointed at leases when it is asked about. Any other is
/// made a no-op, and is computed in pieces when the graph has come that far. The weights' own
/// tensors are never changed, since other contexts read them.
class GraphRun {
 public:
  GraphRun(ggml_backend_sched_t scheduler, EvalCallback chained, const std::vector<Task>& tasks,
           Store& store, Workspace& workspace);

  /// Throws what the store has thrown.
  ggml_status run(ggml_cgraph* graph);

  const Experts& experts() const { return experts_; }

 private:
  /// An operand of a node that stands on a lease for now.
  struct Stand {
    ggml_tensor** place;
    ggml_tensor* original;
    spillway::ReadLease lease;
    ggml_tensor copy;
  };

  bool ask(ggml_tensor* node);
  bool tell(ggml_tensor* node);
  void skip(ggml_tensor* node);
  void restore();

  void lease_whole(const Task& task);
  void multiply(const Task& task);
  void multiply_with_blas(const Task& task);
  void look_up_rows(const Task& task);

  ggml_backend_sched_t scheduler_;
  EvalCallback chained_;
  std::span<const Task> tasks_;
  std::unordered_map<const ggml_tensor*, std::size_t> index_of_;
  Store& store_;
  Workspace& workspace_;
  Experts experts_;

  std::deque<Stand> stands_;
  ggml_tensor* skipped_ = nullptr;
  ggml_op skipped_op_ = GGML_OP_NONE;
  bool chained_wants_ = false;
  std::exception_ptr failure_;
};

}  // namespace spillway_llama
