#include <array>
#include <memory>

#include <spillway/core/dlpack.hpp>
#include <spillway/store/tensor_store.hpp>

#include "support/test.hpp"

using namespace spillway;
using namespace spillway::test;

namespace {

/// A producer's 2 x 3 floats, which begin one float into its memory.
template <class Managed = DLManagedTensor>
struct Produced {
  Produced() {
    managed.dl_tensor = {values.data(), {kDLCPU, 0},    2, {kDLFloat, 32, 1},
                         sizes.data(),  strides.data(), 4};
    managed.manager_ctx = &deletions;
    managed.deleter = [](Managed* self) { ++*static_cast<int*>(self->manager_ctx); };
  }
  Produced(const Produced&) = delete;

  std::array<float, 7> values{9, 0, 1, 2, 3, 4, 5};
  std::array<std::int64_t, 2> sizes{2, 3};
  std::array<std::int64_t, 2> strides{3, 1};
  int deletions = 0;
  Managed managed{};
};

TEST_CASE("an export is the same memory, and keeps its owner until it is deleted") {
  auto owner = std::make_shared<std::array<std::byte, 192>>();
  const auto& types = detail::dlpack::type_codes;
  for (const auto& type : types) {
    for (const Shape& shape : {Shape{}, Shape{5}, Shape{2, 1, 3, 4}}) {
      const TensorView view(owner->data(), type.dtype, shape, {DeviceKind::cuda, 3});
      const DlpackTensor back(to_dlpack(view, owner).release());
      CHECK(owner.use_count() == 2);
      CHECK(back.writable_view().data() == view.data());
      CHECK(back.view().dtype() == type.dtype);
      CHECK(back.view().shape() == shape);
      CHECK(back.view().device() == view.device());
    }
  }
  CHECK(from_dlpack(to_dlpack(TensorView(owner->data(), DType::f32, {3, 0}), owner)->dl_tensor)
            .shape() == Shape{3, 0});
  check_error(
      Errc::invalid_argument,
      [&] { return to_dlpack(TensorView(owner->data(), DType("q4_0", 32, 18), {32}), owner); },
      "q4_0", "u8");
  CHECK(owner.use_count() == 1);
}

TEST_CASE("an import heeds the offset, and runs the deleter once, after its last copy") {
  Produced<> produced;
  produced.managed.dl_tensor.strides = GENERATE(true, false) ? produced.strides.data() : nullptr;
  produced.managed.dl_tensor.device.device_type = GENERATE(kDLCPU, kDLCUDAHost);
  std::optional<DlpackTensor> copy;
  {
    const DlpackTensor tensor(&produced.managed);
    CHECK(tensor.view().as<float>().data() == &produced.values[1]);
    copy = tensor;
  }
  CHECK(produced.deletions == 0);
  copy.reset();
  CHECK(produced.deletions == 1);
}

TEST_CASE("an import that cannot be a view is refused, and deleted") {
  const auto refused = [](const char* word, void (*change)(DLTensor&)) {
    Produced<> produced;
    change(produced.managed.dl_tensor);
    check_error(Errc::invalid_argument, [&] { return DlpackTensor(&produced.managed); }, word);
    CHECK(produced.deletions == 1);
  };
  refused("contiguous", [](DLTensor& tensor) { tensor.strides[0] = 4; });
  refused("contiguous", [](DLTensor& tensor) { tensor.strides[1] = -1; });
  refused("4 lanes", [](DLTensor& tensor) { tensor.dtype.lanes = 4; });
  refused("128 bits", [](DLTensor& tensor) { tensor.dtype.bits = 128; });
  refused("device type 8", [](DLTensor& tensor) { tensor.device.device_type = kDLMetal; });
  refused("negative", [](DLTensor& tensor) { tensor.shape[0] = -2; });
  refused("-1 dims", [](DLTensor& tensor) { tensor.ndim = -1; });
  refused("at most 8", [](DLTensor& tensor) { tensor.ndim = 9; });
  refused("no data", [](DLTensor& tensor) { tensor.data = nullptr; });
  check_error(
      Errc::invalid_argument, [] { return DlpackTensor(static_cast<DLManagedTensor*>(nullptr)); },
      "null");
}

TEST_CASE("what a consumer writes to an exported read lease never reaches the store") {
  TensorStore<> store({.budget = 1_MiB});
  const TensorId id = store.create("w", DType::f32, {4096});
  const std::size_t room = store.leasable_bytes();
  const auto exported = to_dlpack(store.read(id));
  CHECK(store.leasable_bytes() == room - store.footprint(id));
  *static_cast<float*>(exported->dl_tensor.data) = 9;
  const auto lease = store.read(id);
  CHECK(lease.view().as<float>()[0] == 0);
}

TEST_CASE("a versioned tensor says whether it may be written") {
#ifdef DLPACK_MAJOR_VERSION
  using Versioned = DLManagedTensorVersioned;
  float value = 0;
  const TensorView view(&value, DType::f32, {});
  CHECK(DlpackTensor(to_dlpack<Versioned>(view, 0).release()).writable_view().data() ==
        view.data());
  const DlpackTensor read_only(to_dlpack<Versioned>(ConstTensorView(view), 0).release());
  check_error(Errc::invalid_argument, [&] { return read_only.writable_view(); }, "read-only");

  Produced<Versioned> later;
  later.managed.version = {DLPACK_MAJOR_VERSION + 1, 0};
  check_error(Errc::invalid_argument, [&] { return DlpackTensor(&later.managed); }, "DLPack 2");
  CHECK(later.deletions == 1);
#else
  report_skip("versioned DLPack tensors, which this dlpack.h is too old to have");
#endif
}

}  // namespace
