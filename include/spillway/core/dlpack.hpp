// Passes tensors to and from PyTorch, JAX, NumPy and others through DLPack, without a copy.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <memory>
#include <span>
#include <type_traits>
#include <utility>

#include <dlpack/dlpack.h>

#include <spillway/core/tensor_view.hpp>

namespace spillway {
namespace detail::dlpack {

struct TypeCode {
  DType dtype;
  std::uint8_t code;
};

// Codes from 6 on are numbers, because older headers have no names for them. Types of under a byte
// are left out: DLPack's users do not agree on how those are packed.
inline constexpr auto type_codes = std::to_array<TypeCode>({
    {DType::f32, kDLFloat},   {DType::f16, kDLFloat},   {DType::f64, kDLFloat},
    {DType::bf16, kDLBfloat}, {DType::c64, kDLComplex}, {DType::i8, kDLInt},
    {DType::i16, kDLInt},     {DType::i32, kDLInt},     {DType::i64, kDLInt},
    {DType::u8, kDLUInt},     {DType::u16, kDLUInt},    {DType::u32, kDLUInt},
    {DType::u64, kDLUInt},    {DType::boolean, 6},      {DType::f8_e4m3, 10},
    {DType::f8_e4m3fnuz, 11}, {DType::f8_e5m2, 12},     {DType::f8_e5m2fnuz, 13},
    {DType::f8_e8m0, 14},
});

inline DLDataType export_type(const DType& dtype) {
  for (const TypeCode& each : type_codes) {
    if (each.dtype != dtype) continue;
    return {each.code, static_cast<std::uint8_t>(8 * dtype.block_bytes()), 1};
  }
  fail(Errc::invalid_argument, "to_dlpack: DLPack has no type for ", dtype.name(),
       "; export a view of its bytes as u8");
}

inline DType import_type(DLDataType type) {
  for (const TypeCode& each : type_codes) {
    if (each.code == type.code && 8 * each.dtype.block_bytes() == type.bits && type.lanes == 1) {
      return each.dtype;
    }
  }
  fail(Errc::invalid_argument, "from_dlpack: no DType has code ", type.code, ", ", type.bits,
       " bits and ", type.lanes, " lanes; convert the tensor, or pass its bytes as uint8");
}

/// cudaPointerGetAttributes, if the program links CUDA's runtime. This header needs none of CUDA's.
int cuda_pointer_attributes(void* attributes,
                            const void* address) __asm__("cudaPointerGetAttributes")
    __attribute__((weak));

/// DLPack says 0 for all managed memory.
inline int device_of_managed(const void* address) {
  alignas(void*) std::array<int, 64> attributes{};  // They begin with the kind and the device.
  if (&cuda_pointer_attributes != nullptr && cuda_pointer_attributes(&attributes, address) == 0 &&
      attributes[1] >= 0) {
    return attributes[1];
  }
  fail(Errc::invalid_argument,
       "from_dlpack: CUDA's runtime does not say which device this managed ",
       "memory belongs to; link the program with it, or copy the tensor to plain device memory");
}

inline Device import_device(const DLDevice& device, const void* data) {
  // An older header's enum may be too narrow for a newer producer's value.
  const auto type = std::bit_cast<std::int32_t>(device.device_type);
  if (type == kDLCPU || type == kDLCUDAHost) return {};
  if (type == kDLCUDAManaged && data != nullptr) return {DeviceKind::cuda, device_of_managed(data)};
  if (type == kDLCUDA || type == kDLCUDAManaged) return {DeviceKind::cuda, device.device_id};
  fail(Errc::invalid_argument, "from_dlpack: device type ", type,
       " is neither the host nor CUDA; copy the tensor to one of them");
}

inline void check_row_major(const Shape& shape, const std::int64_t* strides) {
  if (strides == nullptr || shape.elements() == 0) return;
  for (std::size_t dim = 0; dim < shape.rank(); ++dim) {
    if (shape[dim] == 1 || strides[dim] == shape.elements(dim + 1)) continue;
    fail(Errc::invalid_argument, "from_dlpack: dim ", dim, " of a tensor of ", to_string(shape),
         " has stride ", strides[dim], ", not ", shape.elements(dim + 1),
         "; make the tensor contiguous first");
  }
}

template <class Managed>
inline constexpr bool is_versioned = requires(Managed managed) { managed.version; };

/// A managed tensor, with what its pointers point to.
template <class Managed, class Owner>
struct Export {
  Export(const ConstTensorView& view, Owner kept) : owner(std::move(kept)) {
    const Shape& shape = view.shape();
    for (std::size_t dim = 0; dim < shape.rank(); ++dim) {
      sizes[dim] = shape[dim];
      strides[dim] = std::max<std::int64_t>(shape.elements(dim + 1), 1);
    }
    const bool on_host = view.device().kind == DeviceKind::cpu;
    managed.dl_tensor = {
        .data = view.size_bytes() == 0 ? nullptr : const_cast<std::byte*>(view.data()),
        .device = {on_host ? kDLCPU : kDLCUDA, view.device().index},
        .ndim = static_cast<int>(shape.rank()),
        .dtype = export_type(view.dtype()),
        .shape = sizes.data(),
        .strides = strides.data(),
        .byte_offset = 0};
    managed.manager_ctx = this;
    managed.deleter = [](Managed* self) { delete static_cast<Export*>(self->manager_ctx); };
  }

  Owner owner;
  Managed managed{};
  std::array<std::int64_t, Shape::max_rank> sizes{};
  std::array<std::int64_t, Shape::max_rank> strides{};
};

struct CallDeleter {
  template <class Managed>
  void operator()(Managed* managed) const noexcept {
    if (managed != nullptr && managed->deleter != nullptr) managed->deleter(managed);
  }
};

}  // namespace detail::dlpack

/// Owns a `DLManagedTensor` or `DLManagedTensorVersioned`. `release()` it to its consumer.
template <class Managed = DLManagedTensor>
using DlpackPtr = std::unique_ptr<Managed, detail::dlpack::CallDeleter>;

/// Exports `view`. `owner` is whatever keeps its memory alive, and is destroyed when the consumer
/// lets go, on that thread. The consumer must not write through a const view, which only
/// `DLManagedTensorVersioned` can tell it. Types that DLPack lacks are `invalid_argument`.
template <class Managed = DLManagedTensor, class Byte, class Owner>
DlpackPtr<Managed> to_dlpack(BasicTensorView<Byte> view, Owner owner) {
  auto* const made = new detail::dlpack::Export<Managed, Owner>(view, std::move(owner));
#ifdef DLPACK_MAJOR_VERSION
  if constexpr (detail::dlpack::is_versioned<Managed>) {
    made->managed.version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
    made->managed.flags = std::is_const_v<Byte> ? DLPACK_FLAG_BITMASK_READ_ONLY : 0;
  }
#endif
  return DlpackPtr<Managed>(&made->managed);
}

/// Exports a lease, which lasts until the consumer lets go. Only a versioned tensor can say that it
/// is read-only, so for the other kind a read lease is copied, within its store's budget.
template <class Managed = DLManagedTensor, class Lease>
  requires requires(const Lease& lease) { ConstTensorView(lease.view()); }
DlpackPtr<Managed> to_dlpack(Lease lease) {
  const auto view = lease.view();
  if constexpr (std::same_as<decltype(view), const ConstTensorView> &&
                !detail::dlpack::is_versioned<Managed> && requires { lease.copy(); }) {
    return to_dlpack<Managed>(lease.copy());
  } else {
    return to_dlpack<Managed>(view, std::move(lease));
  }
}

/// A view of a tensor that stays its producer's. It must be dense and row-major, on the host or a
/// CUDA device; any other is `invalid_argument`.
inline TensorView from_dlpack(const DLTensor& tensor) {
  if (tensor.ndim < 0 || (tensor.ndim > 0 && tensor.shape == nullptr)) {
    detail::fail(Errc::invalid_argument, "from_dlpack: a tensor of ", tensor.ndim,
                 " dims has no valid shape");
  }
  const Shape shape(
      std::span<const std::int64_t>(tensor.shape, static_cast<std::size_t>(tensor.ndim)));
  detail::dlpack::check_row_major(shape, tensor.strides);
  auto* const data = static_cast<std::byte*>(tensor.data);
  if (data == nullptr && shape.elements() != 0) {
    detail::fail(Errc::invalid_argument, "from_dlpack: a tensor of ", to_string(shape),
                 " has no data");
  }
  return {data == nullptr ? data : data + tensor.byte_offset,
          detail::dlpack::import_type(tensor.dtype), shape,
          detail::dlpack::import_device(tensor.device, data)};
}

/// A tensor taken over from its producer, whose deleter runs when the last copy of this has gone.
class DlpackTensor {
 public:
  /// Takes `managed` over even if it throws.
  template <class Managed>
  explicit DlpackTensor(Managed* managed)
      : owner_(managed, detail::dlpack::CallDeleter()), view_(from_dlpack(checked(managed))) {}

  ConstTensorView view() const { return view_; }
  /// Throws `invalid_argument` if the producer marked the tensor read-only.
  TensorView writable_view() const {
    if (read_only_) {
      detail::fail(Errc::invalid_argument,
                   "this DLPack tensor is read-only; use view(), or copy it");
    }
    return view_;
  }

 private:
  template <class Managed>
  const DLTensor& checked(const Managed* managed) {
    if (managed == nullptr) detail::fail(Errc::invalid_argument, "from_dlpack: the tensor is null");
#ifdef DLPACK_MAJOR_VERSION
    if constexpr (detail::dlpack::is_versioned<Managed>) {
      if (managed->version.major != DLPACK_MAJOR_VERSION) {
        detail::fail(Errc::invalid_argument, "from_dlpack: the tensor is of DLPack ",
                     managed->version.major, ", but this was built with ", DLPACK_MAJOR_VERSION,
                     "; ask its producer for that version");
      }
      read_only_ = (managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0;
    }
#endif
    return managed->dl_tensor;
  }

  std::shared_ptr<void> owner_;
  bool read_only_ = false;  // Before `view_`, whose initializer sets it.
  TensorView view_;
};

}  // namespace spillway
