// Streams every tensor of a model, three times, through 256 MiB of memory.
#include <cstdio>

#include <spillway/spillway.hpp>

using namespace spillway::literals;

int main(int argc, char** argv) try {
  spillway::TensorStore<> store({.budget = 256_MiB});
  const auto model = spillway::attach_safetensors(store, argc > 1 ? argv[1] : "gpt2");
  for (int pass = 0; pass < 3; ++pass) {
    auto step = store.step();  // Recorded the first time, and prefetched after that.
    double sum = 0;
    for (const auto& tensor : model.tensors) {
      auto lease = store.read(store.find(tensor.name));  // In memory until it goes out of scope.
      sum += spillway::as_matrix<float>(lease.view()).sum();
    }
    std::printf("sum %g, stalled %.3f s so far\n", sum, store.stats().stall_seconds);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
