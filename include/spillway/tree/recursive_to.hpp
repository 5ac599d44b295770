// Moves the tensors of a nested input to a device.
#pragma once

#include <concepts>
#include <memory>
#include <optional>
#include <string_view>
#include <tuple>
#include <utility>

#include <spillway/accel/accelerator.hpp>
#include <spillway/tree/walk.hpp>

namespace spillway {

template <Accelerator Acc>
struct MoveStreams {
  typename Acc::Stream consumer{};  ///< Where the moved tensors will be used.
  /// Carries copies from the host, so that they overlap the consumer's earlier work.
  std::optional<typename Acc::Stream> side{};
};

namespace detail {

/// Owns a copy on the device, and its source, until the consumer has finished with them.
template <Accelerator Acc>
struct StreamedCopy {
  Acc accelerator;
  MoveStreams<Acc> streams;
  std::shared_ptr<const void> source;
  typename Acc::Buffer buffer{};
  bool only_on_side = false;  ///< The consumer does not yet wait for the copy.

  StreamedCopy(const Acc& on, const MoveStreams<Acc>& used, std::shared_ptr<const void> from)
      : accelerator(on), streams(used), source(std::move(from)) {}
  StreamedCopy(const StreamedCopy&) = delete;
  StreamedCopy& operator=(const StreamedCopy&) = delete;
  ~StreamedCopy() {
    try {
      accelerator.synchronize(only_on_side ? *streams.side : streams.consumer);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a failed device runs nothing more.
    }
  }
};

template <Accelerator Acc>
void move_tensor(const Acc& accelerator, DenseTensor& tensor, Device target,
                 const MoveStreams<Acc>& streams) {
  const TensorView from = tensor.view;
  if (from.device() == target) return;
  DenseTensor copy;
  if (target.kind == DeviceKind::cpu) {
    copy = DenseTensor::allocate(from.dtype(), from.shape());
    accelerator.copy({copy.view.data(), from.data(), from.size_bytes()}, streams.consumer);
    accelerator.synchronize(streams.consumer);
  } else {
    const auto held = std::make_shared<StreamedCopy<Acc>>(accelerator, streams, tensor.owner);
    held->buffer = accelerator.allocate({.bytes = from.size_bytes(), .alignment = 256});
    copy = {{held->buffer.data(), from.dtype(), from.shape(), target}, held};
    const CopyRequest request{copy.view.data(), from.data(), from.size_bytes()};
    if (streams.side && from.device().kind == DeviceKind::cpu) {
      auto copied = accelerator.create_event({});
      accelerator.copy(request, *streams.side);
      held->only_on_side = true;
      accelerator.record(copied, *streams.side);
      accelerator.wait(copied, streams.consumer);
      held->only_on_side = false;
    } else {
      accelerator.copy(request, streams.consumer);
    }
  }
  copy.requires_grad = tensor.requires_grad;
  tensor = std::move(copy);
}

template <class Tree>
bool has_no_items(const Tree& tree) {
  if constexpr (is_instance<Tree, std::optional>) {
    return !tree || has_no_items(*tree);
  } else if constexpr (is_instance<Tree, std::tuple>) {
    return std::tuple_size_v<Tree> == 0;
  } else if constexpr (requires { tree.empty(); }) {
    return tree.empty();
  } else {
    return false;
  }
}

}  // namespace detail

/// `tree` with every DenseTensor on `target`, which is the host or the accelerator's device. Those
/// already there are shared, not copied. `for_each_tensor` says what a tree may be. What a
/// `shared_ptr` leads to stays as it is for its other owners.
///
/// A copy on the host is complete on return. One on the device is ready in the consumer's order. It
/// keeps its source's owner, and dropping it waits for the consumer before either is freed. A
/// source with no owner must last until the consumer has reached the copy. A source on the host
/// must be complete at the call, since neither the side stream nor a pageable copy waits for it.
template <Accelerator Acc, class Tree>
Tree recursive_to(const Acc& accelerator, Tree tree, Device target,
                  const MoveStreams<Acc>& streams = {}) {
  if (target != Device() && target != accelerator.device()) {
    detail::fail(Errc::invalid_argument, "recursive_to: device ", target.index,
                 " is neither the host nor that of the accelerator '", accelerator.device_name(),
                 '\'');
  }
  auto move = [&]<class Leaf>(std::string_view, Leaf& leaf) {
    static_assert(std::derived_from<Leaf, DenseTensor> && !std::is_const_v<Leaf>,
                  "spillway: a view cannot own its copy, so recursive_to needs DenseTensor");
    if constexpr (std::derived_from<Leaf, DenseTensor>) {
      detail::move_tensor(accelerator, leaf, target, streams);
    }
  };
  detail::TreeWalker<decltype(move), detail::Walk::unsharing>(move).walk_owned(tree);
  return tree;
}

/// Moves a call's positional and keyword arguments. Gives nothing if there are none of either.
template <Accelerator Acc, class Inputs, class Kwargs>
std::optional<std::pair<Inputs, Kwargs>> to_kwargs(const Acc& accelerator, Inputs inputs,
                                                   Kwargs kwargs, Device target,
                                                   const MoveStreams<Acc>& streams = {}) {
  if (detail::has_no_items(inputs) && detail::has_no_items(kwargs)) return std::nullopt;
  return recursive_to(accelerator, std::pair<Inputs, Kwargs>(std::move(inputs), std::move(kwargs)),
                      target, streams);
}

}  // namespace spillway
