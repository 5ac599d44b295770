#pragma once

#include <spillway/core/reduce.hpp>
#include <spillway/store/detail/tier/tensor.hpp>

namespace spillway::detail {

/// The checks of `accumulate`, which are the same on any number of ranks.
inline void check_accumulate(const Range& total, const ConstTensorView& term, ReduceOp op) {
  const DType& dtype = total.spec().dtype;
  const auto refuse = [&](Errc code, const auto&... why) {
    fail(code, "accumulate '", total.label(), "': ", why...);
  };
  if (!can_add_to(dtype, term.dtype()) || total.shape() != term.shape()) {
    refuse(Errc::mismatch, "it is ", dtype.name(), to_string(total.shape()), ", but was given ",
           term.dtype().name(), to_string(term.shape()));
  }
  bool integer = false;
  if (!visit_arithmetic(dtype, [&]<class T>(T) { integer = std::is_integral_v<T>; })) {
    refuse(Errc::invalid_argument, dtype.name(), " cannot be added");
  }
  if (integer && op == ReduceOp::avg) {
    refuse(Errc::invalid_argument, dtype.name(), " has no avg; sum, and then divide");
  }
}

}  // namespace spillway::detail
