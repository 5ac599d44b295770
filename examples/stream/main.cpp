// Streams every tensor of a model, of any type and size, three times through 256 MiB of memory.
#include <cstdio>

#include <spillway/spillway.hpp>

using namespace spillway::literals;

int main(int argc, char** argv) try {
  spillway::TensorStore<> store({.budget = 256_MiB});
  const auto model = spillway::attach_safetensors(store, argc > 1 ? argv[1] : "gpt2");
  for (int pass = 0; pass < 3; ++pass) {
    auto step = store.step();  // Recorded the first time, and prefetched after that.
    std::size_t sum = 0;
    for (const auto& tensor : model.tensors) {
      for (auto tile : store.tiles(store.find(tensor.name), 16_MiB)) {
        auto lease = store.read(tile);  // In memory until it goes out of scope.
        for (std::byte byte : lease.bytes()) sum += std::to_integer<std::size_t>(byte);
      }
    }
    std::printf("sum %zu, stalled %.3f s so far\n", sum, store.stats().stall_seconds);
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
