// Bytes in a store, and strided windows on them that leave as DLPack tensors.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include <spillway/core/dlpack.hpp>
#include <spillway/store/tensor_store.hpp>

#ifdef SPILLWAY_FOR_CUDA
#include <spillway/accel/cuda_accelerator.hpp>
#endif

namespace binding {

#ifdef SPILLWAY_FOR_CUDA
using Store = spillway::TensorStore<spillway::CudaAccelerator>;

inline std::shared_ptr<Store> open_store(const spillway::StoreOptions& options, int device) {
  return std::make_shared<Store>(options, spillway::CudaAccelerator(device));
}
inline Store::Access access_on(std::uintptr_t stream, bool record) {
  return {.stream = std::bit_cast<cudaStream_t>(stream), .record = record};
}
#else
using Store = spillway::TensorStore<>;

inline std::shared_ptr<Store> open_store(const spillway::StoreOptions& options, int /*device*/) {
  return std::make_shared<Store>(options);
}
inline Store::Access access_on(std::uintptr_t /*stream*/, bool record) {
  return {.record = record};
}
#endif

/// Rows of bytes, which are erased with their last handle, window or lease.
class Bytes {
 public:
  Bytes(std::shared_ptr<Store> store, spillway::TensorId id) : store_(std::move(store)), id_(id) {}
  Bytes(const Bytes&) = delete;
  Bytes& operator=(const Bytes&) = delete;
  ~Bytes() {
    try {
      store_->erase(id_);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a forked child owns none.
    }
  }

  Store& store() const { return *store_; }
  spillway::TensorId id() const { return id_; }
  spillway::TensorId range(std::int64_t begin, std::int64_t end) const {
    return store_->elements(id_, begin, end);
  }

 private:
  std::shared_ptr<Store> store_;
  spillway::TensorId id_;
};

/// A strided tensor that begins `skip_bytes` into a range.
struct Window : std::enable_shared_from_this<Window> {
  std::shared_ptr<Bytes> bytes;
  spillway::TensorId range;
  std::size_t skip_bytes = 0;
  DLDataType type{};
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;

  /// The lease lasts as long as the tensor, so no alias of it can dangle.
  spillway::DlpackPtr<> lease(spillway::AccessMode mode, const Store::Access& access) {
    Store& store = bytes->store();
    if (mode == spillway::AccessMode::read) return exported(store.read(range, access));
    if (mode == spillway::AccessMode::update) return exported(store.update(range, access));
    return exported(store.overwrite(range, access));
  }

  /// Makes reads of the range throw until it is written again.
  void abandon(const Store::Access& access) const {
    struct Unwritten {};
    try {
      const auto lease = bytes->store().overwrite(range, access);
      throw Unwritten();
    } catch (const Unwritten&) {  // NOLINT(bugprone-empty-catch): it has ended the lease.
    }
  }

 private:
  template <class Lease>
  spillway::DlpackPtr<> exported(Lease lease) {
    struct Owner {
      std::shared_ptr<Window> window;
      Lease lease;  // Ends before the window lets go of its bytes.
    };
    const auto view = lease.view();
    auto managed = spillway::to_dlpack(view, Owner{shared_from_this(), std::move(lease)});
    DLTensor& tensor = managed->dl_tensor;
    tensor.data = static_cast<std::byte*>(tensor.data) + skip_bytes;
    tensor.dtype = type;
    tensor.ndim = static_cast<int>(shape.size());
    tensor.shape = shape.data();
    tensor.strides = strides.data();
    return managed;
  }
};

}  // namespace binding
