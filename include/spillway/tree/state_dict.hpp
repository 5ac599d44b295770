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

namespace detail {

template <class Leaf>
StateEntry entry_of(const Leaf& leaf) {
  if constexpr (std::derived_from<Leaf, DenseTensor>) {
    return {leaf.view, std::derived_from<Leaf, ModuleBuffer>};
  } else {
    return {leaf};
  }
}

}  // namespace detail

/// Every tensor that `for_each_tensor` finds in `model`, by its path. Throws if a tensor has no
/// path of its own that would be the same in another process.
template <class Model>
StateDict state_dict(const Model& model) {
  static_assert(detail::TreeNode<Model>,
                "spillway: state_dict cannot see into this type; declare its members with "
                "BOOST_HANA_DEFINE_STRUCT");
  StateDict dict;
  auto add = [&]<class Leaf>(std::string_view path, const Leaf& leaf) {
    if (!dict.insert(std::string(path), detail::entry_of(leaf))) {
      detail::fail(Errc::invalid_argument, "state_dict: two tensors have the path '", path,
                   "'; rename a key that holds a dot");
    }
  };
  detail::TreeWalker<decltype(add), detail::Walk::naming>(add).walk_owned(model);
  return dict;
}

}  // namespace spillway
