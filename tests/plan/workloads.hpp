// Seeded traces for the planner's tests and benchmark.
#pragma once

#include <cstdint>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include <spillway/core/bytes.hpp>
#include <spillway/plan/trace.hpp>

namespace spillway::test {

inline std::uint32_t add_tensor(Trace& trace, std::string name, std::uint64_t bytes) {
  trace.tensors.push_back({std::move(name), bytes});
  return static_cast<std::uint32_t>(trace.tensors.size() - 1);
}

/// A drive with 80 us of latency, which reads 4 GB/s and writes 3.
inline Trace trace_on_a_drive() {
  return {.link = {{4'000'000, 1.08e-3}, {400'000'000, 100.08e-3}},
          .write_link = {{3'000'000, 1.08e-3}, {300'000'000, 100.08e-3}}};
}

/// Each op reads a weight of 1 to 4 MiB and a bias, and takes `op_seconds`.
inline Trace inference_trace(std::uint32_t ops, double op_seconds) {
  Trace trace = trace_on_a_drive();
  for (std::uint32_t i = 0; i < ops; ++i) {
    const std::string name = "layer" + std::to_string(i);
    trace.ops.push_back({.name = name,
                         .seconds = op_seconds,
                         .peak_bytes = 1_MiB,
                         .reads = {add_tensor(trace, name + ".weight", (1 + i % 4) * 1_MiB),
                                   add_tensor(trace, name + ".bias", 4_KiB)}});
  }
  return trace;
}

/// Forward, backward and an Adam sweep over `layers` weights of 2 MiB: three ops for each.
/// Activations and gradients are overwritten, read once and discarded.
inline Trace training_trace(std::uint32_t layers, double forward_seconds) {
  Trace trace = trace_on_a_drive();
  trace.ops.resize(3 * layers);
  for (std::uint32_t i = 0; i < layers; ++i) {
    const std::string name = "layer" + std::to_string(i);
    const std::uint32_t weight = add_tensor(trace, name + ".weight", 2_MiB);
    const std::uint32_t gradient = add_tensor(trace, name + ".gradient", 2_MiB);
    const std::uint32_t moments = add_tensor(trace, name + ".moments", 4_MiB);
    const std::uint32_t activation = add_tensor(trace, name + ".activation", 3_MiB);
    trace.ops[i] = {
        .name = name, .seconds = forward_seconds, .reads = {weight}, .overwrites = {activation}};
    trace.ops[2 * layers - 1 - i] = {.name = "bwd." + name,
                                     .seconds = 2 * forward_seconds,
                                     .reads = {weight, activation},
                                     .overwrites = {gradient},
                                     .discards = {activation}};
    trace.ops[2 * layers + i] = {.name = "adam." + name,
                                 .seconds = 0.5e-3,
                                 .reads = {gradient},
                                 .updates = {weight, moments},
                                 .discards = {gradient}};
  }
  return trace;
}

struct RandomShape {
  std::uint32_t tensors = 0;
  std::uint32_t ops = 0;
  bool writes = false;
};

/// Each op uses up to three tensors. Sizes, peaks and times may be 0, and the link runs from free
/// of latency to bound by it.
inline Trace random_trace(unsigned seed, RandomShape shape) {
  std::mt19937 engine(seed);
  const auto below = [&](std::uint32_t count) {
    return static_cast<std::uint32_t>(engine() % count);
  };
  const double latency = below(4) * 0.3;
  Trace trace{.link = {{100, latency + 0.1}, {1000, latency + 1}}};
  if (shape.writes) trace.write_link = {{100, latency + 0.2}, {1000, latency + 2}};
  for (std::uint32_t i = 0; i < shape.tensors; ++i) {
    add_tensor(trace, "t" + std::to_string(i), below(20) == 0 ? 0 : 1 + below(1000));
  }
  const std::uint32_t backward = below(2 * shape.ops);
  for (std::uint32_t i = 0; i < shape.ops; ++i) {
    TraceOp op{.name = (i < backward ? "op" : "bwd.op") + std::to_string(i),
               .seconds = below(10) * 0.15,
               .peak_bytes = below(3) == 0 ? below(1000) : 0};
    std::uint32_t tensor = below(shape.tensors);
    for (std::uint32_t uses = below(4); uses > 0 && tensor < shape.tensors; --uses) {
      const std::uint32_t kind = shape.writes ? below(4) : 0;
      (kind < 2 ? op.reads : kind == 2 ? op.updates : op.overwrites).push_back(tensor);
      tensor += 1 + below(shape.tensors / 4 + 1);
    }
    if (shape.writes && below(3) == 0) op.discards.push_back(below(shape.tensors));
    trace.ops.push_back(std::move(op));
  }
  return trace;
}

inline std::uint64_t total_bytes(const Trace& trace) {
  std::uint64_t bytes = 0;
  for (const TraceTensor& tensor : trace.tensors) bytes += tensor.bytes;
  return bytes;
}

inline double compute_seconds(const Trace& trace) {
  double seconds = 0;
  for (const TraceOp& op : trace.ops) seconds += op.seconds;
  return seconds;
}

}  // namespace spillway::test
