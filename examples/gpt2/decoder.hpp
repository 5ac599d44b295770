// GPT-2's forward pass with a KV cache. Every weight is leased from the store just as it is used.
#pragma once

#include <algorithm>
#include <functional>
#include <limits>
#include <span>
#include <vector>

#include <spillway/core/eigen.hpp>

#include "gpt2/kernels.hpp"
#include "gpt2/weights.hpp"

namespace gpt2 {

/// Receives logits a block at a time: from which position and which token id on.
using LogitsSink = std::function<void(std::int64_t position, std::int64_t token, In block)>;

template <class Store>
class Decoder {
 public:
  /// The most tokens in one pass. Like the tiles, it does not depend on the budget.
  static constexpr std::int64_t max_tokens = 128;

  /// Ready for `context` positions, and up to `tokens` of them in a pass. Unless the KV cache
  /// `can_spill`, the budget must hold all of it.
  Decoder(Store& store, const Config& config, std::int64_t context, std::int64_t tokens,
          bool can_spill)
      : store_(store), config_(config), weights_(find_weights(store, config)) {
    for (std::int64_t layer = 0; layer < config.layers; ++layer) {
      const TensorId whole = store.create("kv_cache." + std::to_string(layer), spillway::DType::f32,
                                          {context, 2 * config.width});
      auto& pages = cache_.emplace_back();
      for (std::int64_t first = 0; first < context; first += page_rows) {
        pages.push_back(store.rows(whole, first, std::min(context, first + page_rows)));
      }
    }
    tokens = std::min(tokens, max_tokens);
    // Eigen's sums depend on each row's alignment, which must not change with the context.
    const std::int64_t scores = (context + 15) / 16 * 16;
    const std::int64_t widest =
        std::max({3 * config.width, config.inner, weights_.head.tiles[0].rows});
    const std::size_t float_bytes = weights_.largest_lease_bytes * (weights_.has_16_bits ? 2 : 1);
    const auto activation_bytes =
        static_cast<std::size_t>(4 * tokens * (2 * config.width + widest + scores)) +
        (weights_.has_16_bits
             ? std::max(float_bytes, static_cast<std::size_t>(4 * tokens * config.width))
             : 0);
    // Eigen's products pack a copy of each operand, but not for a single token.
    const std::size_t packing_bytes =
        tokens == 1 ? 0 : float_bytes + static_cast<std::size_t>(4 * tokens * widest);
    check_budget(activation_bytes + packing_bytes, can_spill);
    activations_ = store.reserve(activation_bytes);
    packing_bytes_ = packing_bytes;
    x_.resize(tokens, config.width);
    normed_.resize(tokens, config.width);
    wide_.resize(tokens, widest);
    scores_.resize(tokens, scores);
  }

  /// What it has charged to the budget for its own memory.
  std::size_t reserved_bytes() const { return activations_.size_bytes() + packing_.size_bytes(); }

  /// Forgets every position from `position` on.
  void rewind(std::int64_t position) { position_ = position; }

  /// Runs the next tokens through the model, as one step of the store, and returns the likeliest
  /// one to follow them.
  int forward(std::span<const int> ids, const LogitsSink& sink = {}) {
    const auto tokens = std::ssize(ids);
    if (tokens == 1) packing_.release();
    if (tokens > 1 && packing_.size_bytes() == 0) packing_ = store_.reserve(packing_bytes_);
    auto step = store_.step(tokens == 1 ? "token" : "prompt");
    auto x = x_.topRows(tokens);
    auto normed = normed_.topRows(tokens);

    embed(x, ids);
    for (std::size_t layer = 0; layer < weights_.blocks.size(); ++layer) {
      const Block& block = weights_.blocks[layer];
      normalise(normed, x, block.attention_norm);
      auto query_key_value = wide_.topLeftCorner(tokens, 3 * config_.width).setZero();
      add_linear(query_key_value, normed, block.query_key_value);
      attend(normed, query_key_value, layer);
      add_linear(x, normed, block.attention_out);

      normalise(normed, x, block.mlp_norm);
      auto hidden = wide_.topLeftCorner(tokens, config_.inner).setZero();
      add_linear(hidden, normed, block.mlp_in);
      gelu(hidden);
      add_linear(x, hidden, block.mlp_out);
    }
    normalise(normed, x, weights_.final_norm);
    const int next = predict(normed, sink);

    position_ += tokens;
    step.finish();
    return next;
  }

 private:
  /// The cache is leased in pages, so that a step's accesses change only when a page is added.
  static constexpr std::int64_t page_rows = 64;

  template <class Lease>
  static auto matrix(const Lease& lease) {
    return spillway::as_matrix<float>(lease.view());
  }
  template <class Lease>
  static auto vector(const Lease& lease) {
    return spillway::as_vector<float>(lease.view());
  }

  void check_budget(std::size_t own_bytes, bool can_spill) const {
    std::size_t layer_bytes = 0;
    for (const TensorId page : cache_.front()) layer_bytes += store_.footprint(page);
    const std::size_t lease_bytes = weights_.largest_lease_bytes;
    const std::size_t spilling = Store::budget_for(own_bytes + std::max(layer_bytes, lease_bytes));
    const std::size_t resident =
        Store::budget_for(own_bytes + cache_.size() * layer_bytes + lease_bytes);
    if (store_.budget_bytes() >= (can_spill ? spilling : resident)) return;
    const auto size = [](std::size_t bytes) {
      return bytes < (1 << 20) ? std::to_string((bytes + 1023) >> 10) + "KiB"
                               : std::to_string((bytes + (1 << 20) - 1) >> 20) + "MiB";
    };
    throw spillway::Error(spillway::Errc::over_budget,
                          "a budget of " + spillway::format_bytes(store_.budget_bytes()) +
                              " is too small for this model and context; --budget " +
                              (can_spill ? size(spilling) + " would do"
                                         : size(resident) + " would do, or " + size(spilling) +
                                               " with --swap-dir for the KV cache"));
  }

  /// Which rows are needed depends on the tokens, so these accesses are left out of the plan.
  void embed(Out x, std::span<const int> ids) {
    const auto row = [&](TensorId table, std::int64_t i) { return store_.rows(table, i, i + 1); };
    const TensorId tokens = weights_.token_embedding.whole;
    const TensorId positions =
        store_.rows(weights_.position_embedding, position_, position_ + x.rows());
    store_.prefetch(positions);
    for (const int id : ids) store_.prefetch(row(tokens, id));
    for (std::size_t i = 0; i < ids.size(); ++i) {
      const Floats token(store_.read(row(tokens, ids[i]), {.record = false}));
      x.row(static_cast<Eigen::Index>(i)) = vector(token);
    }
    const Floats position(store_.read(positions, {.record = false}));
    x += matrix(position);
  }

  void normalise(Out out, In x, const Norm& norm) {
    const Floats weight(store_.read(norm.weight));
    const Floats bias(store_.read(norm.bias));
    layer_norm(out, x, vector(weight), vector(bias), config_.epsilon);
  }

  /// out += x W + b
  void add_linear(Out out, In x, const Linear& linear) {
    for (const Tile& tile : linear.weight.tiles) {
      const Floats weight(store_.read(tile.id));
      add_product(out, x.middleCols(tile.first_row, tile.rows), matrix(weight));
    }
    const Floats bias(store_.read(linear.bias));
    out.rowwise() += vector(bias);
  }

  void attend(Out out, In query_key_value, std::size_t layer) {
    const std::int64_t tokens = out.rows();
    const std::int64_t end = position_ + tokens;
    const std::int64_t width = config_.width;
    const auto page = [&](std::int64_t first) {
      return cache_[layer][static_cast<std::size_t>(first / page_rows)];
    };

    for (std::int64_t first = position_; first < end;) {
      const std::int64_t rows = std::min(end - first, page_rows - first % page_rows);
      const auto lease = store_.update(page(first));
      matrix(lease).middleRows(first % page_rows, rows) =
          query_key_value.block(first - position_, width, rows, 2 * width);
      first += rows;
    }
    std::vector<decltype(store_.read({}))> pages;
    for (std::int64_t first = 0; first < end; first += page_rows)
      pages.push_back(store_.read(page(first)));

    const std::int64_t head_width = config_.head_width();
    // Calls `use(scores, block)` with each page's keys or values, from a column on.
    const auto each_page = [&](std::int64_t column, auto use) {
      for (std::int64_t first = 0; first < end; first += page_rows) {
        const std::int64_t rows = std::min(page_rows, end - first);
        use(scores_.block(0, first, tokens, rows),
            matrix(pages[static_cast<std::size_t>(first / page_rows)])
                .block(0, column, rows, head_width));
      }
    };
    out.setZero();
    for (std::int64_t head = 0; head < width; head += head_width) {
      each_page(head, [&](auto scores, const auto& keys) {
        product_with_transpose(scores, query_key_value.middleCols(head, head_width), keys);
      });
      causal_softmax(scores_.topLeftCorner(tokens, end),
                     config_.attention_scale(static_cast<std::int64_t>(layer)));
      each_page(width + head, [&](auto scores, const auto& values) {
        add_product(out.middleCols(head, head_width), scores, values);
      });
    }
  }

  /// The last row is always computed alone, so that asking for the others cannot change it.
  int predict(In x, const LogitsSink& sink) {
    const std::int64_t last = x.rows() - 1;
    float best = -std::numeric_limits<float>::infinity();
    std::int64_t best_id = 0;
    for (const Tile& tile : weights_.head.tiles) {
      const Floats rows(store_.read(tile.id));
      auto logits = wide_.topLeftCorner(x.rows(), tile.rows);
      product_with_transpose(logits.bottomRows(1), x.bottomRows(1), matrix(rows));
      for (std::int64_t i = 0; i < tile.rows; ++i) {
        if (logits(last, i) <= best) continue;
        best = logits(last, i);
        if (std::isnan(best)) throw std::runtime_error("a logit is NaN; check the model's weights");
        best_id = tile.first_row + i;
      }
      if (!sink) continue;
      if (last > 0) product_with_transpose(logits.topRows(last), x.topRows(last), matrix(rows));
      sink(position_, tile.first_row, logits);
    }
    return static_cast<int>(best_id);
  }

  Store& store_;
  Config config_;
  Weights weights_;
  std::vector<std::vector<TensorId>> cache_;  ///< For each layer, its pages of keys beside values.
  std::int64_t position_ = 0;

  decltype(std::declval<Store&>().reserve(0)) activations_, packing_;
  std::size_t packing_bytes_ = 0;
  Matrix x_;
  Matrix normed_;
  Matrix wide_;  ///< In turn: queries, keys and values; the MLP's inner layer; a tile of logits.
  Matrix scores_;
};

}  // namespace gpt2
