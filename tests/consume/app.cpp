// A user's program: it runs more tensors than its budget holds through a store, and checks them.
// Usage: app SWAP_DIR [MODEL]. With FULL it also streams the model, through spillway.hpp.
#include <algorithm>
#include <cstdio>
#include <string>
#include <vector>

#if defined(SINGLE_HEADER)
#include <spillway.hpp>
#elif defined(FULL)
#include <spillway/spillway.hpp>
#else
#include <spillway/store/tensor_store.hpp>
#include <spillway/swap/async_swapper.hpp>
#endif

using namespace spillway::literals;

int main([[maybe_unused]] int argc, char** argv) try {
  spillway::TensorStore<> store({.budget = 8_MiB, .swap_dirs = {argv[1]}});
  std::vector<spillway::TensorId> layers;
  for (int i = 0; i < 24; ++i) {
    layers.push_back(store.create(std::to_string(i), spillway::DType::f32, {512, 512}));
    const auto lease = store.overwrite(layers.back());
    std::ranges::fill(lease.view().as<float>(), static_cast<float>(i));
  }
  double sum = 0;
  for (int pass = 0; pass < 3; ++pass) {
    const auto step = store.step();
    for (const auto layer : layers) {
      const auto lease = store.read(layer);
      sum += static_cast<double>(lease.view().as<float>().back());
    }
  }
  const auto stats = store.stats();
  std::printf("sum %g, %s its budget\n", sum, stats.peak_bytes <= 8_MiB ? "within" : "over");
#ifdef SPILLWAY_WITH_LIBURING
  std::puts("with liburing");
#endif

#ifdef FULL
  const auto model = spillway::attach_safetensors(store, argv[argc - 1]);
  Eigen::Index elements = 0;
  for (const auto& tensor : model.tensors) {
    const auto lease = store.read(store.find(tensor.name));
    elements += spillway::as_matrix<float>(lease.view()).array().isFinite().count();
  }
  std::printf("model of %zu tensors, %td finite elements\n", model.tensors.size(), elements);
#else
  spillway::AsyncSwapper<> swapper({.dirs = {argv[1]}});
  std::string back(5, ' ');
  swapper.swap_out("key", std::as_bytes(std::span("spill", 5)));
  swapper.wait(swapper.swap_in("key", std::as_writable_bytes(std::span(back))));
  std::printf("swapped %s\n", back.c_str());
#endif
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
