// The matrix products, and the arithmetic of the forward pass. Each row of a matrix is one token.
#pragma once

#include <Eigen/Core>

namespace gpt2 {

using Matrix = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
using Out = Eigen::Ref<Matrix>;
using In = const Eigen::Ref<const Matrix>&;
using VectorIn = const Eigen::Ref<const Eigen::RowVectorXf>&;

/// out += a b
void add_product(Out out, In a, In b);
/// out = a b', for the same inner width.
void product_with_transpose(Out out, In a, In b);
/// out += a' b
void add_transposed_product(Out out, In a, In b);

void layer_norm(Out out, In x, VectorIn weight, VectorIn bias, float epsilon);
/// The tanh form.
void gelu(Out x);
/// Turns scores into weights. The rows are the last positions, and none sees a later one.
void causal_softmax(Out scores, float scale);

}  // namespace gpt2
