// The arithmetic that training adds to kernels.hpp. `d_x` is the loss's gradient with respect to x.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>

#include "gpt2/kernels.hpp"

namespace gpt2 {

using VectorOut = Eigen::Ref<Eigen::RowVectorXf>;

inline void sum_rows(VectorOut out, In x) {
  out.setZero();
  for (Eigen::Index row = 0; row < x.rows(); ++row) out += x.row(row);
}

/// Adds to `d_x` and sets `d_weight`. `d_out` is used up.
inline void layer_norm_backward(Out d_x, VectorOut d_weight, Out d_out, In x, VectorIn weight,
                                float epsilon) {
  d_weight.setZero();
  for (Eigen::Index row = 0; row < x.rows(); ++row) {
    const auto centred = x.row(row).array() - x.row(row).mean();
    const float scale = 1 / std::sqrt(centred.square().mean() + epsilon);
    const auto normed = centred * scale;
    auto d_normed = d_out.row(row).array();
    d_weight.array() += d_normed * normed;
    d_normed *= weight.array();
    d_x.row(row).array() +=
        scale * (d_normed - d_normed.mean() - normed * (d_normed * normed).mean());
  }
}

/// Turns the gradient of gelu(x) into that of x.
inline void gelu_backward(Out gradient, In x) {
  constexpr float root_2_over_pi = 0.7978845608028654F;
  constexpr float cubic = 0.044715F;
  Matrix spare(1, x.cols());
  auto tanh = spare.row(0).array();
  for (Eigen::Index row = 0; row < x.rows(); ++row) {
    const auto v = x.row(row).array();
    tanh = (root_2_over_pi * (v + cubic * v.cube())).tanh();
    gradient.row(row).array() *=
        0.5F * (1 + tanh + v * (1 - tanh.square()) * root_2_over_pi * (1 + 3 * cubic * v.square()));
  }
}

/// Causal attention over sequences of one length that lie end to end, a block of queries at a time.
/// The weights are not kept: the backward pass computes them again.
class Attention {
  /// One head's queries from row `first` up to `end`, which see the rows from `start` on.
  struct Block {
    Eigen::Index start, first, end, column, columns, width;

    auto queries(auto& all) const { return all.block(first, column, end - first, columns); }
    auto keys(auto& all) const { return all.block(start, width + column, end - start, columns); }
    auto values(auto& all) const {
      return all.block(start, 2 * width + column, end - start, columns);
    }
  };

 public:
  Attention(Eigen::Index length, Eigen::Index head_width)
      : length_(length),
        head_width_(head_width),
        weights_(block_rows, length),
        d_scores_(block_rows, length) {}

  static std::size_t bytes_for(Eigen::Index length) {
    return 2 * sizeof(float) * static_cast<std::size_t>(block_rows * length);
  }

  void forward(Out out, In query_key_value, float scale) {
    out.setZero();
    for_each_block(out, [&](const Block& block) {
      add_product(block.queries(out), weigh(block, query_key_value, scale),
                  block.values(query_key_value));
    });
  }

  void backward(Out d_query_key_value, In d_out, In query_key_value, float scale) {
    d_query_key_value.setZero();
    for_each_block(d_out, [&](const Block& block) {
      const Out weights = weigh(block, query_key_value, scale);
      add_transposed_product(block.values(d_query_key_value), weights, block.queries(d_out));

      auto d_scores = d_scores_.topLeftCorner(weights.rows(), weights.cols());
      product_with_transpose(d_scores, block.queries(d_out), block.values(query_key_value));
      for (Eigen::Index row = 0; row < weights.rows(); ++row) {
        const float mean = weights.row(row).dot(d_scores.row(row));
        d_scores.row(row) = scale * weights.row(row).array() * (d_scores.row(row).array() - mean);
      }
      add_product(block.queries(d_query_key_value), d_scores, block.keys(query_key_value));
      add_transposed_product(block.keys(d_query_key_value), d_scores,
                             block.queries(query_key_value));
    });
  }

 private:
  static constexpr Eigen::Index block_rows = 64;

  template <class Visit>
  void for_each_block(In out, Visit visit) const {
    for (Eigen::Index start = 0; start < out.rows(); start += length_) {
      for (Eigen::Index column = 0; column < out.cols(); column += head_width_) {
        for (Eigen::Index first = start; first < start + length_; first += block_rows) {
          const Eigen::Index end = std::min(first + block_rows, start + length_);
          visit(Block{start, first, end, column, head_width_, out.cols()});
        }
      }
    }
  }

  Out weigh(const Block& block, In query_key_value, float scale) {
    Out weights = weights_.topLeftCorner(block.end - block.first, block.end - block.start);
    product_with_transpose(weights, block.queries(query_key_value), block.keys(query_key_value));
    causal_softmax(weights, scale);
    return weights;
  }

  Eigen::Index length_;
  Eigen::Index head_width_;
  Matrix weights_;
  Matrix d_scores_;
};

/// Cross-entropy over a vocabulary that comes a tile at a time, so that the logits are never whole.
class TiledCrossEntropy {
 public:
  TiledCrossEntropy(std::span<const int> targets, Eigen::Index tiles)
      : targets_(targets),
        peaks_(std::ssize(targets), tiles),
        sums_(std::ssize(targets), tiles),
        log_totals_(std::ssize(targets)) {}

  static std::size_t bytes_for(Eigen::Index rows, Eigen::Index tiles) {
    return sizeof(float) * static_cast<std::size_t>(rows * (2 * tiles + 2));
  }

  /// Takes the logits of the ids from `first_id` on, and turns them into what `gradient` needs.
  void add(Eigen::Index tile, Eigen::Index first_id, Out logits) {
    for (Eigen::Index row = 0; row < logits.rows(); ++row) {
      if (const float* logit = at_target(logits, row, first_id)) target_logits_ += *logit;
      auto values = logits.row(row).array();
      peaks_(row, tile) = values.maxCoeff();
      values = (values - peaks_(row, tile)).exp();
      sums_(row, tile) = values.sum();
    }
  }

  /// The sum of the rows' losses, once every tile has been added.
  double finish() {
    for (Eigen::Index row = 0; row < peaks_.rows(); ++row) {
      const double peak = peaks_.row(row).maxCoeff();
      double total = 0;
      for (Eigen::Index tile = 0; tile < peaks_.cols(); ++tile) {
        total += sums_(row, tile) * std::exp(peaks_(row, tile) - peak);
      }
      log_totals_(row) = peak + std::log(total);
    }
    return log_totals_.sum() - target_logits_;
  }

  /// That of `weight` times the sum of the losses, from what `add` left.
  void gradient(Out d_logits, Eigen::Index tile, Eigen::Index first_id, In left,
                double weight) const {
    for (Eigen::Index row = 0; row < left.rows(); ++row) {
      const double share = std::exp(peaks_(row, tile) - log_totals_(row));
      d_logits.row(row) = left.row(row) * static_cast<float>(weight * share);
      if (float* target = at_target(d_logits, row, first_id)) *target -= static_cast<float>(weight);
    }
  }

 private:
  float* at_target(Out& tile, Eigen::Index row, Eigen::Index first_id) const {
    const Eigen::Index column = targets_[static_cast<std::size_t>(row)] - first_id;
    return column >= 0 && column < tile.cols() ? &tile(row, column) : nullptr;
  }

  std::span<const int> targets_;
  Matrix peaks_;
  Matrix sums_;
  Eigen::VectorXd log_totals_;
  double target_logits_ = 0;
};

}  // namespace gpt2
