// Computes every rank's box of every parameter of Llama-3-70B on a 512 x 8 mesh.
#include <cstdio>
#include <utility>
#include <vector>

#include <spillway/core/timer.hpp>
#include <spillway/shard/layout.hpp>

namespace {

using namespace spillway;

bool run() {
  constexpr int width = 8192;
  constexpr int hidden = 28672;
  constexpr int vocabulary = 128256;
  std::vector<std::pair<Shape, Placement>> parameters{
      {{vocabulary, width}, Shard{0}}, {{vocabulary, width}, Shard{0}}, {{width}, Replicate{}}};
  for (int layer = 0; layer < 80; ++layer) {
    for (const int rows : {width, 1024, 1024, hidden, hidden}) {
      parameters.emplace_back(Shape{rows, width}, Shard{0});
    }
    for (const int columns : {width, hidden}) {
      parameters.emplace_back(Shape{width, columns}, Shard{1});
      parameters.emplace_back(Shape{width}, Replicate{});
    }
  }

  const Timer timer;
  std::int64_t held = 0;
  std::int64_t whole = 0;
  for (const auto& [shape, tp_placement] : parameters) {
    const Layout layout = fully_shard_layout(DType::bf16, shape, {512, 8}, tp_placement);
    for (int rank = 0; rank < layout.ranks(); ++rank) held += layout.box(rank).sizes.elements();
    whole += shape.elements() * (std::holds_alternative<Replicate>(tp_placement) ? 8 : 1);
  }
  const double seconds = timer.seconds();
  std::printf("%zu tensors on 4096 ranks, %.1f billion elements: %.3f s (target: under 1 s)\n",
              parameters.size(), static_cast<double>(held) / 1e9, seconds);
  return held == whole && seconds < 1;
}

}  // namespace

int main() {
  try {
    return run() ? 0 : 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
