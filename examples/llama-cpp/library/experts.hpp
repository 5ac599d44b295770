#pragma once

#include <deque>
#include <span>
#include <vector>

#include "library/batch.hpp"
#include "library/tasks.hpp"

namespace spillway_llama {

/// Computes the experts' products of one graph. Once a router has chosen, all that its layer lacks
/// is fetched in the order of use, and what is in memory is computed meanwhile.
class Experts {
 public:
  Experts(Store& store, Workspace& workspace) : store_(store), workspace_(workspace) {}

  /// Computes the first task. The others are the rest of the graph's.
  void compute(std::span<const Task> tasks);

  std::uint64_t uses() const { return uses_; }
  std::uint64_t hits() const { return hits_; }

 private:
  struct Choice {
    std::int32_t expert;
    std::size_t token;
    std::size_t slot;
    friend auto operator<=>(const Choice&, const Choice&) = default;
  };
  /// A piece of one expert, and all who chose that.
  struct Part {
    const Piece* piece;
    std::span<const Choice> choices;
  };
  /// What is left to compute of one node.
  struct Product {
    const Task* task;
    std::deque<Part> cached{};
    std::deque<Part> missing{};
    std::size_t hinted = 0;  ///< Of the first that are missing.
  };
  /// Results that must be copied to their places when the batch has run.
  struct Scatter {
    Part part;
    const std::byte* from;
  };

  void route(std::span<const Task> tasks);
  void hint();
  void fill_batch(Product& product, const ggml_tensor& input);
  bool try_add(const Part& part, const ggml_tensor& node, const ggml_tensor& input);
  void run_batch(const Task& task);

  Store& store_;
  Workspace& workspace_;
  std::vector<Choice> choices_;
  std::vector<std::int32_t> zeros_;
  std::deque<Product> products_;
  std::size_t window_bytes_ = 0;
  std::vector<Scatter> scatters_;
  std::size_t leased_bytes_ = 0;
  std::size_t gathered_bytes_ = 0;
  std::uint64_t uses_ = 0;
  std::uint64_t hits_ = 0;
};

/// Brings every expert of these tasks into memory, chosen or not.
void read_all_experts(std::span<const Task> tasks, Store& store);

}  // namespace spillway_llama
