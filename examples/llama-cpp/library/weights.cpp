#include "library/weights.hpp"

#include <algorithm>
#include <filesystem>

#include "library/host.hpp"
#include "shared/messages.hpp"

namespace spillway_llama {
namespace {

/// How many rows each piece of a matrix has.
///
/// ggml chooses a kernel, and with it the order of its sums, by the count of rows modulo 4. So
/// every piece has the count that the whole has, and is otherwise a multiple of the kernels' tiles.
std::vector<std::int64_t> cut(std::int64_t rows, std::size_t row_bytes, std::size_t piece_bytes) {
  const auto fitting =
      std::max<std::int64_t>(1, static_cast<std::int64_t>(piece_bytes / row_bytes));
  if (rows <= fitting) return {rows};
  const std::int64_t tile = fitting >= 256 ? 64 : fitting >= 64 ? 16 : 4;
  const std::int64_t odd = rows % 4;
  const std::int64_t tiles_a_piece = std::max<std::int64_t>(1, fitting / tile);
  std::int64_t count = (rows - 1) / (tiles_a_piece * tile) + 1;
  if (odd != 0) count = (count + 2) / 4 * 4 + 1;
  while (count > 1 && count * (tile + odd) > rows) count -= odd != 0 ? 4 : 1;
  const std::int64_t tiles = (rows - count * odd) / tile;
  std::vector<std::int64_t> pieces;
  for (std::int64_t i = 0; i < count; ++i) {
    pieces.push_back(((i + 1) * tiles / count - i * tiles / count) * tile + odd);
  }
  pieces.front() += rows - tiles * tile - count * odd;
  return pieces;
}

}  // namespace

void Weights::add_buffer(ggml_backend_buffer_t buffer, const FilePlace& place) {
  Buffer added{
      static_cast<const std::byte*>(HOST(ggml_backend_buffer_get_base)(buffer)), place, {}};
  added.file.reset(std::fopen(place.path.c_str(), "re"));
  if (!added.file) {
    const std::string cause = std::generic_category().message(errno);
    throw std::runtime_error("cannot open '" + place.path + "' to stream from it: " + cause +
                             "; keep the model in a file with a name");
  }
  const std::lock_guard lock(mutex_);
  buffers_.emplace(buffer, std::move(added));
}

bool Weights::remove_buffer(ggml_backend_buffer_t buffer, Store* store) {
  std::unique_lock lock(mutex_);
  const auto removed = buffers_.extract(buffer);
  lock.unlock();
  if (!removed) return false;
  for (const auto& [key, weight] : removed.mapped().weights) store->erase(weight.whole);
  return true;
}

bool Weights::has(ggml_backend_buffer_t buffer) const {
  const std::lock_guard lock(mutex_);
  return buffers_.contains(buffer);
}

bool Weights::empty() const {
  const std::lock_guard lock(mutex_);
  return buffers_.empty();
}

const Weight* Weights::find(const ggml_tensor& tensor, Store& store) {
  const std::lock_guard lock(mutex_);
  const auto buffer =
      buffers_.find((tensor.view_src != nullptr ? *tensor.view_src : tensor).buffer);
  if (buffer == buffers_.end() || HOST(ggml_is_empty)(&tensor)) return nullptr;
  auto& weights = buffer->second.weights;
  const bool contiguous = HOST(ggml_is_contiguous)(&tensor);
  const std::tuple<const void*, std::size_t, std::size_t, std::int64_t> key{
      tensor.data, HOST(ggml_nbytes)(&tensor),
      contiguous ? HOST(ggml_row_size)(tensor.type, tensor.ne[0]) : 0, tensor.ne[1]};
  auto found = weights.find(key);
  if (found == weights.end())
    found = weights.emplace(key, attach(tensor, buffer->second, store)).first;
  return &found->second;
}

Weight Weights::attach(const ggml_tensor& tensor, const Buffer& buffer, Store& store) {
  const std::size_t bytes = HOST(ggml_nbytes)(&tensor);
  const bool contiguous = HOST(ggml_is_contiguous)(&tensor);
  const std::size_t row_bytes = contiguous ? HOST(ggml_row_size)(tensor.type, tensor.ne[0]) : bytes;
  const auto rows = static_cast<std::int64_t>(bytes / row_bytes);
  const auto start = static_cast<std::uint64_t>(static_cast<std::byte*>(tensor.data) - buffer.base);

  const std::string held = "/proc/self/fd/" + std::to_string(::fileno(buffer.file.get()));
  std::error_code gone;
  const bool in_place = std::filesystem::equivalent(buffer.place.path, held, gone);
  const std::string name = tensor.name;
  Weight weight{name,
                store.attach(name + '#' + std::to_string(++attached_), rows, row_bytes,
                             in_place ? buffer.place.path : held, buffer.place.offset + start),
                bytes};
  if (!contiguous) return weight;

  const std::vector<std::int64_t> counts = cut(tensor.ne[1], row_bytes, store.piece_bytes());
  weight.pieces_a_matrix = counts.size();
  weight.largest_piece_bytes = static_cast<std::size_t>(std::ranges::max(counts)) * row_bytes;
  for (std::int64_t matrix = 0; matrix < rows; matrix += tensor.ne[1]) {
    std::int64_t first = 0;
    for (const std::int64_t count : counts) {
      weight.pieces.push_back({store.rows(weight.whole, matrix + first, count), first, count,
                               static_cast<std::size_t>(count) * row_bytes});
      first += count;
    }
  }
  return weight;
}

}  // namespace spillway_llama
