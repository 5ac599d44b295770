#pragma once

#include <ggml-backend.h>

#include <cstdio>
#include <map>
#include <mutex>
#include <tuple>
#include <vector>

#include "library/mapping.hpp"
#include "library/store.hpp"

namespace spillway_llama {

/// Rows of one matrix.
struct Piece {
  TensorId id;
  std::int64_t first_row = 0;
  std::int64_t rows = 0;
  std::size_t bytes = 0;
};

/// A tensor of the model, or a view of one, as the store has it.
struct Weight {
  std::string name;
  TensorId whole;
  std::size_t bytes = 0;
  std::size_t largest_piece_bytes = 0;
  std::size_t pieces_a_matrix = 0;
  std::vector<Piece> pieces{};  ///< None if its rows are not contiguous.

  std::span<const Piece> matrix(std::size_t index) const {
    return std::span(pieces).subspan(index * pieces_a_matrix, pieces_a_matrix);
  }
};

/// The host's buffers that are mapped files, and the weights in them. Thread-safe.
class Weights {
 public:
  void add_buffer(ggml_backend_buffer_t buffer, const FilePlace& place);
  /// Returns whether it was one of these. There is a store if any weight has been asked for.
  bool remove_buffer(ggml_backend_buffer_t buffer, Store* store);
  bool has(ggml_backend_buffer_t buffer) const;
  bool empty() const;

  /// Null unless it lies in one of the buffers. It is valid for as long as that.
  const Weight* find(const ggml_tensor& tensor, Store& store);

 private:
  struct Close {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };
  struct Buffer {
    const std::byte* base;
    FilePlace place;
    std::unique_ptr<std::FILE, Close> file;  ///< The path may come to name another.
    /// By address, size, size of a row and rows of a matrix.
    std::map<std::tuple<const void*, std::size_t, std::size_t, std::int64_t>, Weight> weights{};
  };

  Weight attach(const ggml_tensor& tensor, const Buffer& buffer, Store& store);

  mutable std::mutex mutex_;
  std::map<ggml_backend_buffer_t, Buffer> buffers_;
  std::size_t attached_ = 0;
};

}  // namespace spillway_llama
