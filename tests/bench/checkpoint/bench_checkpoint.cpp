// Usage: bench-checkpoint DIR BUDGET TENSOR_BYTES TOTAL_BYTES
// Times a save, and a load into a new store. Neither touches the page cache.
#include <spillway/checkpoint/checkpoint.hpp>
#include <spillway/store/tensor_store.hpp>

#include "bench/print.hpp"
#include "support/files.hpp"

using namespace spillway;

int main(int argc, char** argv) try {
  if (argc != 5) throw std::invalid_argument("give DIR BUDGET TENSOR_BYTES TOTAL_BYTES");
  const test::TempDir dir(argv[1]);
  const std::size_t tensor_bytes = parse_bytes(argv[3]);
  const std::size_t count = parse_bytes(argv[4]) / tensor_bytes;
  nlohmann::ordered_json figures;
  for (const std::string action : {"save", "load"}) {
    TensorStore<> store({.budget = parse_bytes(argv[2]), .swap_dirs = {dir.path()}});
    std::vector<TiledTensor> tensors;
    for (std::size_t i = 0; i < count; ++i) {
      const Shape shape{tensor_bytes / 3000, 750};
      const TensorId id =
          store.create("layers." + std::to_string(i) + ".weight", DType::f32, shape);
      tensors.push_back({id});
      if (action == "load") continue;
      for (const TensorId tile : store.tiles(id, 4_MiB)) {
        const auto lease = store.overwrite(tile);
        test::fill_random(lease.bytes(), i);
      }
    }
    const StoreStats before = store.stats();
    const Timer timer;
    if (action == "save") save_checkpoint(store, dir.path(), tensors);
    if (action == "load") load_checkpoint(store, dir.path(), tensors);
    figures[action + "_seconds"] = timer.seconds();
    figures[action + "_swap_read"] = store.stats().bytes_read - before.bytes_read;
    figures[action + "_swap_written"] = store.stats().bytes_written - before.bytes_written;
  }
  figures["bytes"] = count * (tensor_bytes / 3000 * 3000);
  bench::print(figures);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
