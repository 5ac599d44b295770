#pragma once

#include <concepts>
#include <string>
#include <string_view>

#include <spillway/shard/dense_tensor.hpp>
#include <spillway/tree/ordered_dict.hpp>
#include <spillway/tree/walk.hpp>

namespace spillway {

/// Marks a member of a model as state that is not trained, such as a running mean.
struct ModuleBuffer : DenseTensor {};

struct StateEntry {
  TensorView view;
  bool is_buffer = false;
};

/// Views of a model's tensors by name. A tied tensor is there under each of its names.
using StateDict = OrderedDict<StateEntry>;

/// Every tensor that `for_each_tensor` finds in `model`, by its path.
template <class Model>
StateDict state_dict(const Model& model) {
  static_assert(detail::TreeNode<Model>,
                "spillway: state_dict cannot see into this type; declare its members with "
                "BOOST_HANA_DEFINE_STRUCT");
  StateDict dict;
  for_each_tensor(model, [&]<class Leaf>(std::string_view path, const Leaf& leaf) {
    if (dict.find(path) != nullptr) {
      detail::fail(Errc::invalid_argument, "state_dict: two tensors have the path '", path,
                   "'; rename a key that holds a dot");
    }
    if constexpr (std::derived_from<Leaf, DenseTensor>) {
      dict.set(std::string(path), {leaf.view, std::derived_from<Leaf, ModuleBuffer>});
    } else {
      dict.set(std::string(path), {leaf});
    }
  });
  return dict;
}

}  // namespace spillway
