// The store under an engine that has its own allocator, file format and quantised kernel. The
// weights are attached by their offsets in the engine's file, and one budget covers both sides.
#include <array>
#include <cstdint>
#include <cstdio>
#include <fstream>
#include <memory_resource>
#include <string>
#include <vector>

#include <spillway/store/tensor_store.hpp>

using namespace spillway::literals;

namespace engine {

constexpr std::size_t width = 1024;
constexpr std::size_t layers = 8;

/// 32 weights, each `scale` times its code.
struct Block {
  float scale;
  std::array<std::int8_t, 32> codes;
};
constexpr std::size_t row_blocks = width / 32;

// The file is a line of text and then the layers, so no layer starts at an aligned offset.
constexpr std::string_view magic = "engine-q8\n";
constexpr std::uint64_t offset_of(std::size_t layer) {
  return magic.size() + layer * width * row_blocks * sizeof(Block);
}

/// Each layer doubles its input, and moves it along by one place.
void write_model(const char* path) {
  std::ofstream file(path, std::ios::binary);
  file.exceptions(std::ios::failbit | std::ios::badbit);
  file << magic;
  for (std::size_t row = 0; row < layers * width; ++row) {
    std::array<Block, row_blocks> blocks{};
    const std::size_t column = (row + width - 1) % width;
    blocks[column / 32].scale = 1.0F / 32;
    blocks[column / 32].codes[column % 32] = 64;
    file.write(reinterpret_cast<const char*>(blocks.data()), sizeof blocks);
  }
  file.close();
}

void multiply(const Block* block, std::span<const float> in, std::span<float> out) {
  for (float& sum : out) {
    sum = 0;
    for (std::size_t first = 0; first < width; first += 32, ++block) {
      float part = 0;
      for (std::size_t i = 0; i < 32; ++i)
        part += static_cast<float>(block->codes[i]) * in[first + i];
      sum += block->scale * part;
    }
  }
}

}  // namespace engine

int main(int argc, char** argv) try {
  if (argc != 2 || argv[1][0] == '-' || std::filesystem::exists(argv[1])) {
    std::fputs("usage: spillway-engine NEW_FILE, to which it writes a model of 9 MiB\n", stderr);
    return 2;
  }
  engine::write_model(argv[1]);

  spillway::TensorStore<> store({.budget = 4_MiB});
  constexpr spillway::DType q8("q8", 32, sizeof(engine::Block));
  std::vector<spillway::TensorId> weights;
  for (std::size_t layer = 0; layer < engine::layers; ++layer) {
    weights.push_back(store.attach("layer." + std::to_string(layer), q8,
                                   {engine::width, engine::width}, argv[1],
                                   engine::offset_of(layer)));
  }

  // The engine's arena: the store keeps this much of the budget free, and never touches it.
  const auto reservation = store.reserve(256_KiB);
  std::vector<std::byte> memory(reservation.size_bytes());
  std::pmr::monotonic_buffer_resource arena(memory.data(), memory.size(),
                                            std::pmr::null_memory_resource());
  std::pmr::vector<float> x(engine::width, &arena);
  std::pmr::vector<float> y(engine::width, &arena);

  x[0] = 1;
  for (std::size_t token = 1; token <= 3; ++token) {
    const auto step = store.step();
    for (const auto weight : weights) {
      const auto lease = store.read(weight);  // Aligned, wherever it lies in the file.
      engine::multiply(reinterpret_cast<const engine::Block*>(lease.bytes().data()), x, y);
      x.swap(y);
    }
    const std::size_t place = token * engine::layers;
    std::printf("x[%zu] = %.0f\n", place, static_cast<double>(x[place]));
  }
  std::printf("peak %zu of %zu bytes\n", store.stats().peak_bytes, store.budget_bytes());
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
