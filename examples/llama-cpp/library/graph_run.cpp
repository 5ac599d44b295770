#include "library/graph_run.hpp"

#include <algorithm>
#include <numeric>

#include "library/host.hpp"

namespace spillway_llama {

GraphRun::GraphRun(ggml_backend_sched_t scheduler, EvalCallback chained,
                   const std::vector<Task>& tasks, Store& store, Workspace& workspace)
    : scheduler_(scheduler),
      chained_(chained),
      tasks_(tasks),
      index_of_(tasks.size()),
      store_(store),
      workspace_(workspace),
      experts_(store, workspace) {
  for (std::size_t i = 0; i < tasks.size(); ++i) index_of_.emplace(tasks[i].node, i);
}

ggml_status GraphRun::run(ggml_cgraph* graph) {
  const auto callback = [](ggml_tensor* node, bool asks, void* self) {
    auto& run = *static_cast<GraphRun*>(self);
    return asks ? run.ask(node) : run.tell(node);
  };
  const auto finish = [](GraphRun* run) {
    HOST(ggml_backend_sched_set_eval_callback)(run->scheduler_, run->chained_.function,
                                               run->chained_.data);
    run->restore();
    run->workspace_.batch.clear();
  };
  const std::unique_ptr<GraphRun, decltype(finish)> at_end(this);
  HOST(ggml_backend_sched_set_eval_callback)(scheduler_, callback, this);
  const ggml_status status = HOST(ggml_backend_sched_graph_compute_async)(scheduler_, graph);
  try {
    if (failure_) std::rethrow_exception(failure_);
  } catch (const Batch::Stopped& stopped) {
    return stopped.status;
  }
  return status;
}

/// After a failure, each of the scheduler's remaining splits ends at its first node.
bool GraphRun::ask(ggml_tensor* node) {
  if (!failure_) {
    chained_wants_ = chained_.function != nullptr && chained_.function(node, true, chained_.data);
    const auto found = index_of_.find(node);
    if (found == index_of_.end()) return chained_wants_;
    if (const Task& task = tasks_[found->second]; task.kind == Task::Kind::whole) {
      try {
        lease_whole(task);
        return task.stops || chained_wants_;
      } catch (...) {
        failure_ = std::current_exception();
      }
    }
  }
  skip(node);
  return true;
}

bool GraphRun::tell(ggml_tensor* node) {
  const bool is_left_to_us = node == skipped_;
  restore();
  if (is_left_to_us && !failure_) {
    try {
      const std::span<const Task> rest = tasks_.subspan(index_of_.at(node));
      const Task& task = rest.front();
      if (task.kind == Task::Kind::product) multiply(task);
      if (task.kind == Task::Kind::blas) multiply_with_blas(task);
      if (task.kind == Task::Kind::rows) look_up_rows(task);
      if (task.kind == Task::Kind::experts) experts_.compute(rest);
    } catch (...) {
      failure_ = std::current_exception();
    }
  }
  return !failure_ && (!chained_wants_ || chained_.function(node, false, chained_.data));
}

void GraphRun::skip(ggml_tensor* node) {
  skipped_ = node;
  skipped_op_ = std::exchange(node->op, GGML_OP_NONE);
}

void GraphRun::restore() {
  if (skipped_ != nullptr) std::exchange(skipped_, nullptr)->op = skipped_op_;
  for (const Stand& stand : stands_) *stand.place = stand.original;
  stands_.clear();
}

void GraphRun::lease_whole(const Task& task) {
  for (const auto& [index, weight] : task.operands) {
    ggml_tensor*& operand = task.node->src[index];
    Stand& stand =
        stands_.emplace_back(Stand{&operand, operand, store_.read(weight->whole), *operand});
    stand.copy.data = const_cast<std::byte*>(stand.lease.bytes().data());
    operand = &stand.copy;
  }
}

void GraphRun::multiply(const Task& task) {
  const ggml_tensor& node = *task.node;
  Batch& batch = workspace_.batch;
  const ggml_tensor input = batch.add_input_of(node, workspace_.input);
  for (const Piece& piece : task.weight().pieces) {
    ggml_tensor result = node;
    result.ne[0] = piece.rows;
    result.data =
        static_cast<std::byte*>(node.data) + static_cast<std::size_t>(piece.first_row) * node.nb[0];
    batch.add(result,
              {matrix_like(*node.src[0], batch.hold(store_.read(piece.id)), piece.rows), input});
    batch.run(task.backend);
  }
}

/// BLAS gets the whole matrix as floats, as it would make them, since its sums depend on the shape.
void GraphRun::multiply_with_blas(const Task& task) {
  const ggml_tensor& weights = *task.node->src[0];
  ggml_tensor floats = weights;
  floats.type = GGML_TYPE_F32;
  floats = matrix_like(floats, nullptr, weights.ne[1]);
  std::byte* const converted = workspace_.converted.resize(HOST(ggml_nbytes)(&floats));
  floats.data = converted;
  ggml_backend_t cpu = HOST(ggml_backend_sched_get_backend)(
      scheduler_, HOST(ggml_backend_sched_get_n_backends)(scheduler_) - 1);
  Batch& batch = workspace_.batch;
  for (const Piece& piece : task.weight().pieces) {
    const std::byte* const to =
        converted + static_cast<std::size_t>(piece.first_row) * floats.nb[1];
    batch.add_conversion(matrix_like(weights, batch.hold(store_.read(piece.id)), piece.rows),
                         matrix_like(floats, to, piece.rows));
    batch.run(cpu);
  }
  batch.add(*task.node, {floats});
  batch.run(task.backend);
}

void GraphRun::look_up_rows(const Task& task) {
  const ggml_tensor& node = *task.node;
  const ggml_tensor& table = *node.src[0];
  ggml_tensor ids = *node.src[1];
  std::vector<std::int64_t> rows(static_cast<std::size_t>(ids.ne[0]));
  for (std::size_t i = 0; i < rows.size(); ++i) {
    rows[i] =
        *reinterpret_cast<const std::int32_t*>(static_cast<std::byte*>(ids.data) + i * ids.nb[0]);
  }
  const std::size_t bytes = rows.size() * HOST(ggml_row_size)(table.type, table.ne[0]);
  std::byte* const gathered = workspace_.gathered.resize(bytes);
  store_.gather_rows(task.weight().whole, rows, {gathered, bytes});
  std::vector<std::int32_t> in_order(rows.size());
  std::iota(in_order.begin(), in_order.end(), 0);
  workspace_.batch.add(
      node, {matrix_like(table, gathered, ids.ne[0]), matrix_like(ids, in_order.data(), 1)});
  workspace_.batch.run(task.backend);
}

}  // namespace spillway_llama
