#include "library/experts.hpp"

#include <algorithm>
#include <cstring>

#include "library/host.hpp"

namespace spillway_llama {
namespace {

/// Small enough to stay in the processor's cache.
constexpr std::size_t batch_gathered_bytes = 1_MiB;
/// The store forgets a hint after 256 accesses.
constexpr std::size_t most_hints = 96;

std::byte* row_of(const ggml_tensor& tensor, std::size_t slot, std::size_t token) {
  return static_cast<std::byte*>(tensor.data) +
         slot % static_cast<std::size_t>(tensor.ne[1]) * tensor.nb[1] + token * tensor.nb[2];
}

/// One row for each of `tokens`, as the operands of an experts' product are laid out.
ggml_tensor column_like(const ggml_tensor& tensor, const void* data, std::size_t tokens) {
  ggml_tensor column = matrix_like(tensor, data, 1);
  column.ne[2] = static_cast<std::int64_t>(tokens);
  column.nb[3] = column.nb[2] * tokens;
  return column;
}

std::size_t aligned(std::size_t bytes) { return (bytes + 63) / 64 * 64; }

}  // namespace

void Experts::compute(std::span<const Task> tasks) {
  const Task& task = tasks.front();
  if (products_.empty() || products_.front().task != &task) route(tasks);
  const ggml_tensor input = workspace_.batch.add_input_of(*task.node, workspace_.input);
  if (zeros_.size() > 1) workspace_.batch.run(task.backend);  // Its rows are about to be gathered.
  Product& product = products_.front();
  while (!product.cached.empty() || !product.missing.empty()) {
    hint();
    fill_batch(product, input);
    run_batch(task);
  }
  products_.pop_front();
  hint();
}

void Experts::route(std::span<const Task> tasks) {
  const ggml_tensor& ids = *tasks.front().node->src[2];
  choices_.clear();
  for (std::size_t token = 0; token < static_cast<std::size_t>(ids.ne[1]); ++token) {
    for (std::size_t slot = 0; slot < static_cast<std::size_t>(ids.ne[0]); ++slot) {
      const std::byte* const id =
          static_cast<std::byte*>(ids.data) + token * ids.nb[1] + slot * ids.nb[0];
      choices_.push_back({*reinterpret_cast<const std::int32_t*>(id), token, slot});
    }
  }
  std::ranges::sort(choices_);

  products_.clear();
  zeros_.clear();
  std::size_t all_bytes = 0;
  std::size_t all_parts = 0;
  for (const Task& task : tasks) {
    if (task.kind != Task::Kind::experts) continue;
    if (task.node->src[2] != &ids) break;
    if (choices_.front().expert < 0 || choices_.back().expert >= task.node->src[0]->ne[2]) {
      throw std::runtime_error("the router chose an expert that '" + task.weight().name +
                               "' does not have; the model may be damaged");
    }
    Product& product = products_.emplace_back(Product{&task});
    for (auto first = choices_.begin(), last = first; first != choices_.end(); first = last) {
      last = std::find_if(first, choices_.end(),
                          [&](auto& one) { return one.expert != first->expert; });
      zeros_.resize(std::max(zeros_.size(), static_cast<std::size_t>(last - first)));
      for (const Piece& piece : task.weight().matrix(static_cast<std::size_t>(first->expert))) {
        (store_.is_ready(piece.id) ? product.cached : product.missing)
            .push_back({&piece, {first, last}});
        all_bytes += piece.bytes;
        ++all_parts;
      }
    }
    hits_ += product.cached.size();
  }
  uses_ += all_parts;

  const std::size_t budget = store_.budget_bytes();
  window_bytes_ = std::min(budget / 8, 32_MiB);
  // Or else the missing ones might take their place.
  if (all_bytes <= budget / 4 && all_parts <= 2 * most_hints) {
    for (const Product& product : products_) {
      for (const Part& part : product.cached) store_.prefetch(part.piece->id);
    }
  }
  hint();
}

void Experts::hint() {
  std::size_t bytes = 0;
  std::size_t parts = 0;
  for (Product& product : products_) {
    for (std::size_t i = 0; i < product.missing.size(); ++i) {
      if (bytes >= window_bytes_ || ++parts > most_hints) return;
      const Piece& piece = *product.missing[i].piece;
      bytes += piece.bytes;
      if (i < product.hinted) continue;
      store_.prefetch(piece.id);
      ++product.hinted;
    }
  }
}

/// What has arrived goes first, since that makes room for more reads.
void Experts::fill_batch(Product& product, const ggml_tensor& input) {
  const ggml_tensor& node = *product.task->node;
  const auto take_missing = [&] {
    if (!try_add(product.missing.front(), node, input)) return false;
    product.missing.pop_front();
    product.hinted -= std::min<std::size_t>(product.hinted, 1);
    return true;
  };
  while (!product.missing.empty() && store_.is_ready(product.missing.front().piece->id)) {
    if (!take_missing()) return;
  }
  for (; !product.cached.empty(); product.cached.pop_front()) {
    const Part& part = product.cached.front();
    if (!store_.is_ready(part.piece->id)) {
      product.missing.push_back(part);
      --hits_;
    } else if (!try_add(part, node, input)) {
      return;
    }
  }
  if (leased_bytes_ == 0) take_missing();
}

bool Experts::try_add(const Part& part, const ggml_tensor& node, const ggml_tensor& input) {
  const Piece& piece = *part.piece;
  const std::size_t tokens = part.choices.size();
  const std::size_t in_bytes = HOST(ggml_row_size)(input.type, input.ne[0]);
  const std::size_t out_bytes = static_cast<std::size_t>(piece.rows) * node.nb[0];
  const std::size_t gathered =
      tokens == 1 ? 0 : aligned(tokens * in_bytes) + aligned(tokens * out_bytes);
  Batch& batch = workspace_.batch;
  if (leased_bytes_ != 0 && (batch.size() == Batch::most_nodes ||
                             leased_bytes_ + footprint_of(piece.bytes) > 2 * store_.piece_bytes() ||
                             gathered_bytes_ + gathered > batch_gathered_bytes)) {
    return false;
  }
  const std::byte* const weights = batch.hold(store_.read_unplanned(piece.id));
  leased_bytes_ += footprint_of(piece.bytes);

  // All of an expert's tokens go into one node, because ggml chooses a kernel by their count.
  const Choice& first = part.choices.front();
  std::byte* in = row_of(input, first.slot, first.token);
  std::byte* out = row_of(node, first.slot, first.token) +
                   static_cast<std::size_t>(piece.first_row) * node.nb[0];
  if (tokens > 1) {
    in = workspace_.gathered.resize(std::max(batch_gathered_bytes, gathered)) + gathered_bytes_;
    out = in + aligned(tokens * in_bytes);
    gathered_bytes_ += gathered;
    for (std::size_t i = 0; i < tokens; ++i) {
      std::memcpy(in + i * in_bytes, row_of(input, part.choices[i].slot, part.choices[i].token),
                  in_bytes);
    }
    scatters_.push_back({part, out});
  }
  ggml_tensor result = node;
  result.ne[0] = piece.rows;
  ggml_tensor ids = *node.src[2];
  ids.ne[0] = 1;
  batch.add(column_like(result, out, tokens),
            {matrix_like(*node.src[0], weights, piece.rows), column_like(input, in, tokens),
             matrix_like(ids, zeros_.data(), static_cast<std::int64_t>(tokens))});
  return true;
}

void Experts::run_batch(const Task& task) {
  workspace_.batch.run(task.backend);
  const ggml_tensor& node = *task.node;
  for (auto [part, from] : scatters_) {
    const std::size_t start = static_cast<std::size_t>(part.piece->first_row) * node.nb[0];
    const std::size_t bytes = static_cast<std::size_t>(part.piece->rows) * node.nb[0];
    for (const Choice& choice : part.choices) {
      std::memcpy(row_of(node, choice.slot, choice.token) + start, from, bytes);
      from += bytes;
    }
  }
  scatters_.clear();
  leased_bytes_ = gathered_bytes_ = 0;
}

void read_all_experts(std::span<const Task> tasks, Store& store) {
  for (const Task& task : tasks) {
    if (task.kind != Task::Kind::experts) continue;
    const std::vector<Piece>& pieces = task.weight().pieces;
    for (std::size_t next = 0, hinted = 0; next < pieces.size(); ++next) {
      while (hinted < std::min(pieces.size(), next + most_hints))
        store.prefetch(pieces[hinted++].id);
      store.read_unplanned(pieces[next].id);
    }
  }
}

}  // namespace spillway_llama
