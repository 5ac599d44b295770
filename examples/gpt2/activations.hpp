// What the forward pass leaves for the backward pass, which takes it in the opposite order.
#pragma once

#include <string>
#include <vector>

#include <spillway/core/eigen.hpp>
#include <spillway/store/types.hpp>

#include "gpt2/kernels.hpp"

namespace gpt2 {

/// A stack of store tensors. The store writes out those that must make room, and one that is erased
/// first is never written.
template <class Store>
class Activations {
 public:
  explicit Activations(Store& store) : store_(store) {}

  void push(In values) {
    // Plans go by name, so a name recurs in each step, and always with the same size.
    const std::string name =
        "activation." + std::to_string(stack_.size()) + "." + std::to_string(values.rows());
    stack_.push_back(
        store_.create_local(name, spillway::DType::f32, {values.rows(), values.cols()}));
    const auto lease = store_.overwrite(stack_.back());
    spillway::as_matrix<float>(lease.view()) = values;
  }

  /// Calls `use` with the latest, and erases it.
  template <class Use>
  void pop(Use use) {
    {
      const auto lease = store_.read(stack_.back());
      use(spillway::as_matrix<float>(lease.view()));
    }
    store_.erase(stack_.back());
    stack_.pop_back();
  }

 private:
  Store& store_;
  std::vector<spillway::TensorId> stack_;
};

}  // namespace gpt2
