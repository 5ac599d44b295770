#pragma once

#include <cstddef>
#include <memory>
#include <new>
#include <utility>

#include <spillway/core/tensor_view.hpp>

namespace spillway {

/// A view and, unless its memory is borrowed, a share in what owns it. Copies are the same data.
/// What it allocates is outside any store's budget.
struct DenseTensor {
  TensorView view{nullptr, DType::f32, {0}};
  std::shared_ptr<const void> owner{};
  bool requires_grad = false;  ///< spillway only carries this, for the engine's autograd.
  bool flattened = false;      ///< The memory is part of a flat FSDP parameter.

  /// Uninitialised host memory, aligned to 64 bytes.
  static DenseTensor allocate(DType dtype, const Shape& shape) {
    constexpr std::align_val_t alignment{64};
    void* const data = ::operator new(dtype.bytes(shape.elements()), alignment);
    std::shared_ptr<void> memory(data, [](void* start) { ::operator delete(start, alignment); });
    return {{data, dtype, shape}, std::move(memory)};
  }
};

}  // namespace spillway
