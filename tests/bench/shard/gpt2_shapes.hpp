#pragma once

#include <vector>

#include <spillway/core/shape.hpp>

namespace spillway {

/// The parameters of GPT-2 small.
inline std::vector<Shape> gpt2_shapes() {
  std::vector<Shape> shapes{{50257, 768}, {1024, 768}, {768}, {768}};
  for (int layer = 0; layer < 12; ++layer) {
    shapes.insert(shapes.end(), {{768}, {768}, {768, 2304}, {2304}, {768, 768}, {768}});
    shapes.insert(shapes.end(), {{768}, {768}, {768, 3072}, {3072}, {3072, 768}, {768}});
  }
  return shapes;
}

}  // namespace spillway
