#pragma once

#include <ggml-backend.h>

#include <array>
#include <memory>
#include <vector>

#include "library/store.hpp"

namespace spillway_llama {

/// Memory for operands, which is kept from one use to the next.
class Scratch {
 public:
  /// Earlier contents are lost.
  std::byte* resize(std::size_t bytes);
  std::size_t capacity() const { return capacity_; }

 private:
  std::unique_ptr<std::byte[]> memory_;
  std::size_t capacity_ = 0;
};

/// A copy of a tensor that describes `rows` contiguous rows at `data`, of its width and type.
ggml_tensor matrix_like(const ggml_tensor& tensor, const void* data, std::int64_t rows);

/// Nodes of our own making, with the leases that they read. The host's backend computes them.
class Batch {
 public:
  static constexpr std::size_t most_nodes = 32;

  /// The host's status, when it has not computed a batch.
  struct Stopped {
    ggml_status status;
  };

  Batch();

  /// Returns the lease's memory, which stays until `clear`.
  const std::byte* hold(spillway::ReadLease lease);
  /// Copies the node, with these as its first operands.
  void add(const ggml_tensor& node, std::initializer_list<ggml_tensor> operands);
  /// Converts one matrix to the type of the other.
  void add_conversion(const ggml_tensor& from, ggml_tensor to);
  /// What a product with quantised weights would convert its input to, once for all their pieces.
  /// It is there when the batch has run.
  ggml_tensor add_input_of(const ggml_tensor& product, Scratch& scratch);

  std::size_t size() const { return size_; }
  void run(ggml_backend_t backend);
  void clear();

 private:
  std::unique_ptr<ggml_context, void (*)(ggml_context*)> context_;
  ggml_cgraph* graph_;
  std::array<std::array<ggml_tensor, 4>, most_nodes> nodes_{};  ///< Each before its operands.
  std::size_t size_ = 0;
  std::vector<spillway::ReadLease> leases_;
};

/// What one scheduler's graphs are computed with.
struct Workspace {
  Batch batch;
  Scratch input;
  Scratch gathered;
  Scratch converted;  ///< In place of the buffer that the BLAS backend would have.
};

}  // namespace spillway_llama
