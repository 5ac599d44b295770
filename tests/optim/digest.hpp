// A short run of training whose every bit must be the same under any compiler flags.
#pragma once

#include <bit>
#include <random>

#include <spillway/core/detail/checksum.hpp>
#include <spillway/optim/optimizer.hpp>
#include <spillway/store/tensor_store.hpp>

namespace spillway::test::optim {

/// The suite, which has the usual flags, prints the new one when the arithmetic changes.
inline constexpr std::uint64_t expected_digest = 0x657e3c080d691307;

/// The third step's gradient has a NaN and the fifth's an infinity. Values come from integers
/// alone.
template <class Store>
std::uint64_t digest_of_training(std::size_t threads, bool state_on_host = false) {
  std::mt19937 random(1);
  std::string seen;
  const auto fill = [&](std::span<std::byte> bytes, std::uint32_t last_word) {
    for (std::size_t at = 0; at < bytes.size(); at += 4) {
      // Between 2^-7 and 2, as f32 or as two bf16.
      auto word = static_cast<std::uint32_t>((random() & 0x83FF83FF) | 0x3C003C00);
      if (last_word != 0 && at + 4 == bytes.size()) word = last_word;
      std::memcpy(&bytes[at], &word, 4);
    }
  };
  const auto train = [&](auto rule, const OptimizerOptions& options, DType dtype) {
    Store store({.budget = unlimited, .device_budget = 64_MiB});
    Optimizer optimizer(store, rule, options);
    const TensorId weights = store.create("w", dtype, {122, 301});
    const TensorId gradient = optimizer.add(weights);
    const auto write = [&](TensorId id, std::uint32_t last_word) {
      const auto lease = store.overwrite(id, {.host = true});
      fill(lease.bytes(), last_word);
    };
    write(weights, 0);
    for (int step = 1; step <= 6; ++step) {
      write(gradient, step == 3 ? 0x7FC00000 : step == 5 ? 0x7F800000 : 0);
      const UpdateReport report = optimizer.step({.gradient_scale = 0.3});
      seen += report.skipped ? "skipped"
                             : std::to_string(std::bit_cast<std::uint64_t>(report.gradient_norm));
    }
    for (const TiledTensor& tensor : optimizer.tensors()) {
      const auto lease = store.read(tensor.id, {.host = true});
      seen += std::to_string(detail::checksum(lease.bytes()));
    }
  };
  train(AdamW{.learning_rate = 0.01},
        {.max_gradient_norm = 7, .threads = threads, .state_on_host = state_on_host}, DType::bf16);
  train(Sgd{0.1, 0.9, 0, 0.05, true}, {.threads = threads, .state_on_host = state_on_host},
        DType::f32);
  return detail::checksum(seen);
}

}  // namespace spillway::test::optim
