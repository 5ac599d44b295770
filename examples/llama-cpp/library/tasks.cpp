#include "library/tasks.hpp"

#include <unistd.h>

#include <algorithm>

#include "library/host.hpp"

namespace spillway_llama {
namespace {

bool is_computed(const ggml_tensor& node) {
  const std::int32_t flags = host::probe().compute_flags;
  if ((node.flags & flags) != flags || HOST(ggml_is_empty)(&node)) return false;
  const std::string_view op = HOST(ggml_op_name)(node.op);
  return op != "NONE" && op != "VIEW" && op != "RESHAPE" && op != "PERMUTE" && op != "TRANSPOSE";
}

Task::Kind kind_of(const Task& task, std::size_t piece_bytes) {
  const host::Probe& ops = host::probe();
  const ggml_tensor& node = *task.node;
  const Weight& weight = task.weight();
  if (task.backend == nullptr || task.operands.size() > 1 || task.operands.front().index != 0 ||
      weight.pieces.empty()) {
    return Task::Kind::whole;
  }
  const std::string_view backend = HOST(ggml_backend_name)(task.backend);
  const bool is_matrix = weight.pieces.size() == weight.pieces_a_matrix;
  // The second parameter is a hint that another operation gives the same result.
  if (node.op == ops.mul_mat && is_matrix && weight.pieces.size() > 1 && node.op_params[1] == 0) {
    if (backend == "CPU") return Task::Kind::product;
    if (backend == "BLAS" && node.src[0]->type != GGML_TYPE_F32) return Task::Kind::blas;
  }
  if (backend != "CPU") return Task::Kind::whole;
  if (node.op == ops.mul_mat_id) return Task::Kind::experts;
  const bool is_large = weight.bytes > std::min(piece_bytes / 8, 256_KiB);
  return node.op == ops.get_rows && is_matrix && is_large ? Task::Kind::rows : Task::Kind::whole;
}

/// Goes through the tasks as a run will, and notes their leases.
class Rehearsal {
 public:
  Rehearsal(GraphTasks& graph, std::size_t piece_bytes)
      : graph_(graph), piece_bytes_(piece_bytes) {}

  void add(Task& task) {
    const std::int64_t tokens = task.node->op == host::probe().mul_mat ? task.node->ne[1] : 1;
    most_tokens_ = std::max(most_tokens_, tokens);
    const Weight& weight = task.weight();
    if (task.kind == Task::Kind::whole) {
      for (const Task::Operand& operand : task.operands) {
        lease(operand.weight->whole, operand.weight->bytes, tokens, *operand.weight);
      }
      task.stops = held_bytes_ >= piece_bytes_ / 8;
    } else if (task.kind == Task::Kind::experts) {
      need(std::max(2 * piece_bytes_, footprint_of(weight.largest_piece_bytes)), weight);
    } else if (task.kind != Task::Kind::rows) {
      for (const Piece& piece : weight.pieces) {
        held_bytes_ = 0;
        lease(piece.id, piece.bytes, tokens, weight);
      }
    }
    if (task.stops) held_bytes_ = 0;
  }

  /// Graphs that read the same weights at about the same pace share a plan.
  std::string step_name() const {
    return (most_tokens_ >= 16 ? "prompt " : "decode ") + std::to_string(digest_);
  }

 private:
  void lease(TensorId id, std::size_t bytes, std::int64_t tokens, const Weight& weight) {
    constexpr double usual_bytes_a_second = 30e9;
    const double passes = std::max(1.0, static_cast<double>(tokens) / 4);
    graph_.accesses.push_back(
        {.id = id,
         .with_previous = held_bytes_ != 0,
         .seconds = passes * static_cast<double>(bytes) / usual_bytes_a_second});
    digest_ = digest_ * 31 + reinterpret_cast<std::uintptr_t>(&weight);
    need(held_bytes_ += footprint_of(bytes), weight);
  }
  void need(std::size_t bytes, const Weight& weight) {
    if (bytes <= graph_.leased_bytes) return;
    graph_.leased_bytes = bytes;
    graph_.largest = weight.name;
  }

  GraphTasks& graph_;
  std::size_t piece_bytes_;
  std::size_t held_bytes_ = 0;
  std::int64_t most_tokens_ = 1;
  std::uint64_t digest_ = 0;
};

}  // namespace

std::size_t footprint_of(std::size_t bytes) {
  static const auto page_bytes = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
  return bytes + 4_KiB + page_bytes;
}

GraphTasks find_tasks(ggml_backend_sched_t scheduler, ggml_cgraph* graph, Weights& weights,
                      Store& store) {
  GraphTasks found;
  Rehearsal rehearsal(found, store.piece_bytes());
  for (int i = 0, nodes = HOST(ggml_graph_n_nodes)(graph); i < nodes; ++i) {
    Task task{HOST(ggml_graph_node)(graph, i)};
    for (int index = 0; index < GGML_MAX_SRC; ++index) {
      const ggml_tensor* const operand = task.node->src[index];
      if (operand == nullptr || (operand->op != GGML_OP_NONE && operand->view_src == nullptr))
        continue;
      if (!is_computed(*task.node)) break;
      if (const Weight* weight = weights.find(*operand, store))
        task.operands.push_back({index, weight});
    }
    if (task.operands.empty()) continue;
    task.backend = HOST(ggml_backend_sched_get_tensor_backend)(scheduler, task.node);
    task.kind = kind_of(task, store.piece_bytes());
    rehearsal.add(task);
    found.tasks.push_back(std::move(task));
  }
  found.step_name = rehearsal.step_name();
  return found;
}

}  // namespace spillway_llama
