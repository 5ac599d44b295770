#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <memory>
#include <new>
#include <utility>

#include <spillway/core/detail/pages.hpp>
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
    std::size_t bytes = dtype.bytes(shape.elements());
    void* const data = ::operator new(bytes, alignment);
    // Faulting small pages in takes several times as long as filling them.
    constexpr std::size_t huge = detail::huge_page_bytes;
    if (void* inner = data; std::align(huge, huge, inner, bytes) != nullptr) {
      ::madvise(inner, detail::round_down(bytes, huge), MADV_HUGEPAGE);
    }
    std::shared_ptr<void> memory(data, [](void* start) { ::operator delete(start, alignment); });
    return {{data, dtype, shape}, std::move(memory)};
  }
};

}  // namespace spillway
