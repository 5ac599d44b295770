#include "library/batch.hpp"

#include "library/host.hpp"

namespace spillway_llama {

std::byte* Scratch::resize(std::size_t bytes) {
  if (bytes > capacity_) {
    capacity_ = 0;
    memory_.reset();
    memory_ = std::make_unique_for_overwrite<std::byte[]>(bytes);
    capacity_ = bytes;
  }
  return memory_.get();
}

ggml_tensor matrix_like(const ggml_tensor& tensor, const void* data, std::int64_t rows) {
  ggml_tensor matrix = tensor;
  matrix.data = const_cast<void*>(data);
  matrix.ne[1] = rows;
  matrix.ne[2] = matrix.ne[3] = 1;
  matrix.nb[0] = HOST(ggml_type_size)(tensor.type);
  matrix.nb[1] = HOST(ggml_row_size)(tensor.type, tensor.ne[0]);
  matrix.nb[2] = matrix.nb[3] = matrix.nb[1] * static_cast<std::size_t>(rows);
  return matrix;
}

Batch::Batch()
    : context_(
          HOST(ggml_init)({HOST(ggml_graph_overhead_custom)(most_nodes, false), nullptr, true}),
          HOST(ggml_free)),
      graph_(HOST(ggml_new_graph_custom)(context_.get(), most_nodes, false)) {}

const std::byte* Batch::hold(spillway::ReadLease lease) {
  return leases_.emplace_back(std::move(lease)).bytes().data();
}

void Batch::add(const ggml_tensor& node, std::initializer_list<ggml_tensor> operands) {
  auto& copies = nodes_.at(size_++);
  copies[0] = node;
  std::size_t index = 0;
  for (const ggml_tensor& operand : operands) {
    copies[0].src[index] = &(copies.at(index + 1) = operand);
    ++index;
  }
  HOST(ggml_graph_add_node)(graph_, copies.data());
}

void Batch::add_conversion(const ggml_tensor& from, ggml_tensor to) {
  to.op = host::probe().copy;
  to.flags = host::probe().compute_flags;
  std::ranges::fill(to.src, nullptr);
  std::ranges::fill(to.op_params, 0);
  add(to, {from, to});
}

ggml_tensor Batch::add_input_of(const ggml_tensor& product, Scratch& scratch) {
  ggml_tensor input = *product.src[1];
  const ggml_type type = host::activation_type(product.src[0]->type);
  if (!HOST(ggml_is_quantized)(type) || input.type != GGML_TYPE_F32 ||
      !HOST(ggml_is_contiguous)(&input)) {
    return input;
  }
  const std::int64_t rows = HOST(ggml_nrows)(&input);
  const ggml_tensor from = matrix_like(input, input.data, rows);
  input.type = type;
  input.nb[0] = HOST(ggml_type_size)(type);
  input.nb[1] = HOST(ggml_row_size)(type, input.ne[0]);
  input.nb[2] = input.nb[1] * static_cast<std::size_t>(input.ne[1]);
  input.nb[3] = input.nb[2] * static_cast<std::size_t>(input.ne[2]);
  input.data = scratch.resize(HOST(ggml_nbytes)(&input));
  add_conversion(from, matrix_like(input, input.data, rows));
  return input;
}

void Batch::run(ggml_backend_t backend) {
  if (size_ == 0) return;
  const ggml_status status = HOST(ggml_backend_graph_compute)(backend, graph_);
  clear();
  if (status != GGML_STATUS_SUCCESS) throw Stopped{status};
}

void Batch::clear() {
  HOST(ggml_graph_clear)(graph_);
  size_ = 0;
  leases_.clear();
}

}  // namespace spillway_llama
