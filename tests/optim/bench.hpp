#pragma once

#include <cmath>
#include <map>
#include <random>

#include <spillway/optim/optimizer.hpp>

#include "support/faulty_io.hpp"
#include "support/store.hpp"
#include "support/test.hpp"

namespace spillway::test::optim {

using Store = TensorStore<CpuAccelerator, FaultyIo>;
using Floats = std::vector<float>;
inline constexpr float infinity = std::numeric_limits<float>::infinity();

inline Floats random_floats(std::int64_t count, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  Floats values(static_cast<std::size_t>(count));
  for (float& value : values) value = static_cast<float>(random() >> 40) * 0x1p-23F - 1;
  return values;
}

inline std::vector<std::byte> encoded(const Floats& values, DType dtype) {
  std::vector<std::byte> bytes(dtype.bytes(std::ssize(values)));
  if (dtype != DType::f32) detail::FloatArray<std::byte>{bytes.data(), dtype}.narrow(0, values);
  if (dtype == DType::f32) std::ranges::copy(std::as_bytes(std::span(values)), bytes.begin());
  return bytes;
}

/// A store with ways to move floats in and out, in ranges that are not the optimizer's.
struct Bench {
  explicit Bench(std::size_t budget = unlimited)
      : store({.budget = budget, .swap_dirs = {dir.path()}}, FaultyIo(faults)) {}

  template <class Visit>
  void for_each_range(TensorId id, Visit visit) {
    const TensorInfo info = store.info(id);
    std::size_t offset = 0;
    for (const TensorId range : detail::tiles_of(
             store, id,
             detail::rows_in(std::min(50_KiB, store.budget_bytes() / 6), info.dtype, info.shape))) {
      visit(range, offset);
      offset += info.dtype.bytes(store.info(range).shape.elements());
    }
  }

  void add(TensorId id, const Floats& values) {
    const auto bytes = encoded(values, store.info(id).dtype);
    for_each_range(id, [&](TensorId range, std::size_t offset) {
      const TensorInfo info = store.info(range);
      store.accumulate(range, {bytes.data() + offset, info.dtype, info.shape}, ReduceOp::sum);
    });
  }

  void set(TensorId id, const Floats& values) {
    const auto bytes = encoded(values, store.info(id).dtype);
    for_each_range(id, [&](TensorId range, std::size_t offset) {
      const auto lease = store.overwrite(range);
      std::memcpy(lease.bytes().data(), bytes.data() + offset, lease.bytes().size());
    });
  }

  TensorId make(const std::string& name, Shape shape, const Floats& values,
                DType dtype = DType::f32) {
    const TensorId id = store.create(name, dtype, shape);
    set(id, values);
    return id;
  }

  Floats get(TensorId id) {
    Floats values;
    for_each_range(id, [&](TensorId range, std::size_t) {
      const auto lease = store.read(range);
      Floats spare(static_cast<std::size_t>(lease.view().shape().elements()));
      const detail::FloatArray<const std::byte> array{lease.bytes().data(), lease.view().dtype()};
      const float* first = array.widened(0, spare);
      values.insert(values.end(), first, first + spare.size());
    });
    return values;
  }

  /// A checkpoint format of the user's own, which knows nothing of what the tensors are.
  struct Snapshot {
    std::map<std::string, Floats> tensors;
    std::uint64_t steps = 0;

    friend bool operator==(const Snapshot&, const Snapshot&) = default;
  };
  template <class Optimizer>
  Snapshot snapshot(const Optimizer& optimizer) {
    Snapshot saved{{}, optimizer.steps()};
    for (const auto& [id, tile_rows] : optimizer.tensors())
      saved.tensors[store.info(id).name] = get(id);
    return saved;
  }
  template <class Optimizer>
  void restore(Optimizer& optimizer, const Snapshot& saved) {
    for (const auto& [id, tile_rows] : optimizer.tensors())
      set(id, saved.tensors.at(store.info(id).name));
    optimizer.restore(saved.steps);
  }

  TempDir dir;
  FaultPlan faults;
  Store store;
};

}  // namespace spillway::test::optim
