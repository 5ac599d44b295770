#include "gpt2/kernels.hpp"

#include <cmath>

namespace gpt2 {

// For one token, a product only streams `b` from memory. These loops read it in a few long runs,
// which the CPU prefetches better than Eigen's many short ones.

void add_product(Out out, In a, In b) {
  if (a.rows() != 1) {
    out.noalias() += a * b;
    return;
  }
  const auto term = [&](Eigen::Index i) { return a(0, i) * b.row(i); };
  const Eigen::Index run = b.rows() / 4;
  for (Eigen::Index i = 0; i < run; ++i) {
    out.row(0) += term(i) + term(i + run) + term(i + 2 * run) + term(i + 3 * run);
  }
  for (Eigen::Index i = 4 * run; i < b.rows(); ++i) out.row(0) += term(i);
}

void product_with_transpose(Out out, In a, In b) {
  if (a.rows() != 1) {
    out.noalias() = a * b.transpose();
    return;
  }
  for (Eigen::Index i = 0; i < b.rows(); ++i) out(0, i) = a.row(0).dot(b.row(i));
}

void add_transposed_product(Out out, In a, In b) { out.noalias() += a.transpose() * b; }

void layer_norm(Out out, In x, VectorIn weight, VectorIn bias, float epsilon) {
  for (Eigen::Index row = 0; row < x.rows(); ++row) {
    auto centred = out.row(row).array();
    centred = x.row(row).array() - x.row(row).mean();
    const float scale = 1 / std::sqrt(centred.square().mean() + epsilon);
    centred = centred * scale * weight.array() + bias.array();
  }
}

void gelu(Out x) {
  constexpr float root_2_over_pi = 0.7978845608028654F;
  auto v = x.array();
  v = 0.5F * v * (1 + (root_2_over_pi * (v + 0.044715F * v.cube())).tanh());
}

void causal_softmax(Out scores, float scale) {
  for (Eigen::Index row = 0; row < scores.rows(); ++row) {
    const Eigen::Index hidden = scores.rows() - 1 - row;
    auto seen = scores.row(row).head(scores.cols() - hidden).array();
    seen = ((seen - seen.maxCoeff()) * scale).exp();
    seen /= seen.sum();
    scores.row(row).tail(hidden).setZero();
  }
}

}  // namespace gpt2
