// Weights as f32, whichever float type the model was saved in.
#pragma once

#include <utility>

#include <spillway/core/eigen.hpp>

namespace gpt2 {

inline bool is_float(const spillway::DType& dtype) {
  using spillway::DType;
  return dtype == DType::f32 || dtype == DType::bf16 || dtype == DType::f16;
}

/// A lease of f32 values, or an exact copy of one of 16-bit values.
template <class Lease>
class Floats {
 public:
  explicit Floats(Lease lease) : lease_(std::move(lease)) {
    const spillway::ConstTensorView view = lease_.view();
    if (view.dtype() == spillway::DType::bf16) {
      wide_ = spillway::as_vector<Eigen::bfloat16>(view).cast<float>();
    } else if (view.dtype() == spillway::DType::f16) {
      wide_ = spillway::as_vector<Eigen::half>(view).cast<float>();
    }
  }

  spillway::ConstTensorView view() const {
    if (wide_.size() == 0) return lease_.view();
    return {wide_.data(), spillway::DType::f32, lease_.view().shape()};
  }

 private:
  Lease lease_;
  Eigen::RowVectorXf wide_;
};

}  // namespace gpt2
