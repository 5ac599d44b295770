// Built with -ffast-math, which includes -ffinite-math-only, and with the CPU's fused multiply-add.
#include <cstdio>

#include "optim/digest.hpp"

int main() {  // NOLINT(bugprone-exception-escape)
  using namespace spillway::test::optim;
  const std::uint64_t digest = digest_of_training<spillway::TensorStore<>>(2);
  if (digest == expected_digest) return 0;
  std::printf("the digest is %s, and with the usual flags %s\n", std::to_string(digest).c_str(),
              std::to_string(expected_digest).c_str());
  return 1;
}
