#pragma once

#include <spillway/core/reduce.hpp>
#include <spillway/store/detail/catalog.hpp>

namespace spillway::detail {

/// The checks of `accumulate`, which are the same on any number of ranks.
template <class Core>
void check_addable(Core& core, TensorId grad, const ConstTensorView& full, ReduceOp op) {
  core.with_catalog([&](auto& catalog) {
    const Entry& entry = catalog.get(grad, "accumulate");
    const DType& dtype = entry.tensor->dtype;
    const auto refuse = [&](Errc code, const auto&... why) {
      fail(code, "accumulate '", label_of(entry), "': ", why...);
    };
    if (dtype != full.dtype() || entry.shape != full.shape()) {
      refuse(Errc::mismatch, "it is ", dtype.name(), to_string(entry.shape), ", but was given ",
             full.dtype().name(), to_string(full.shape()));
    }
    bool integer = false;
    if (!visit_arithmetic(dtype, [&]<class T>(T) { integer = std::is_integral_v<T>; })) {
      refuse(Errc::invalid_argument, dtype.name(), " cannot be added");
    }
    if (integer && op == ReduceOp::avg) {
      refuse(Errc::invalid_argument, dtype.name(), " has no avg; sum, and then divide");
    }
  });
}

}  // namespace spillway::detail
