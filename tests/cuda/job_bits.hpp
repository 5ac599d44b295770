// Runs the optimizer's device jobs on the host, against the host's own loops.
#pragma once

#include <random>
#include <stdexcept>
#include <vector>

#include <spillway/optim/detail/device_jobs.hpp>
#include <spillway/optim/detail/kernels.hpp>

namespace spillway::test {

/// Of any size that is finite, so that many results overflow or are subnormal. Every other one is
/// near the least normal number.
inline std::vector<float> hard_floats(std::size_t count, std::mt19937& random) {
  std::vector<float> values(count);
  for (float& value : values) {
    const auto bits = static_cast<std::uint32_t>(random());
    const std::uint32_t exponent = random() % 2 == 0   ? bits % 4
                                   : random() % 2 == 0 ? 120 + bits % 9
                                                       : bits % 255;
    value = std::bit_cast<float>((bits & 0x807FFFFF) | exponent << 23);
  }
  return values;
}

/// NaNs may differ in their payloads.
inline void require_same(const std::vector<float>& a, const std::vector<float>& b,
                         const char* what) {
  for (std::size_t i = 0; i < a.size(); ++i) {
    if (std::bit_cast<std::uint32_t>(a[i]) == std::bit_cast<std::uint32_t>(b[i])) continue;
    if (std::isnan(a[i]) && std::isnan(b[i])) continue;
    throw std::runtime_error(detail::concat(what, ' ', i, " differs from the host's"));
  }
}

template <class Ops, class Rule>
void check_update(const Rule& rule, double scale, const DType& dtype, std::mt19937& random) {
  using Update = detail::UpdateElement<Rule>;
  constexpr std::size_t count = 20'003;
  const detail::Kernel<Rule> kernel(rule, 3, scale);
  std::array<std::vector<float>, 3> host;
  for (auto& values : host) values = hard_floats(count, random);
  for (float& square : host[2]) square = std::abs(square);
  std::vector<float> gradients = hard_floats(count, random);
  std::vector<std::uint16_t> halves(dtype == DType::f32 ? 0 : count);
  const detail::FloatFormat format(dtype);
  for (std::size_t i = 0; i < halves.size(); ++i) halves[i] = format.half_of(host[i % 2][i]);
  gradients[0] =
      std::bit_cast<float>(0x00FFFFFF);  // Halved, it rounds up to the least normal number.
  host[0][0] = host[1][0] = 0;
  auto device = host;
  auto device_halves = halves;

  detail::update_elements(kernel,
                          {host[0].data(),
                           {reinterpret_cast<std::byte*>(gradients.data()), dtype},
                           {host[1].data(), host[2].data()},
                           {reinterpret_cast<std::byte*>(halves.data()), dtype},
                           !halves.empty()},
                          0, count);
  const detail::KernelArrays arrays{{{device[0].data()},
                                     {gradients.data()},
                                     {device_halves.data()},
                                     {device[1].data()},
                                     {device[2].data()}}};
  const Update job{kernel, format, format, true};
  for (std::size_t i = 0; i < count; ++i) job(Ops{}, arrays, i);
  for (std::size_t i = 0; i < host.size(); ++i) require_same(host[i], device[i], "updated value");
  for (std::size_t i = 0; i < halves.size(); ++i) {
    if (halves[i] != device_halves[i] && !std::isnan(host[0][i]))
      throw std::runtime_error("a rounded weight differs");
  }
}

template <class Ops>
void check_squares(std::size_t count, std::size_t group, std::mt19937& random) {
  std::vector<float> values(count);
  std::normal_distribution<float> normal;
  for (float& value : values) value = normal(random);
  detail::SquareSum host;
  for (std::size_t at = 0; at < count; at += group) {
    host.add_group({reinterpret_cast<std::byte*>(values.data())}, at, std::min(group, count - at));
  }
  const detail::SumSquares job{detail::FloatFormat(DType::f32), count, group};
  std::vector<double> sums(job.stretches());
  for (std::size_t i = 0; i < sums.size(); ++i) job(Ops{}, {{{values.data()}, {sums.data()}}}, i);
  detail::SquareSum device;
  for (const double sum : sums) device.add(sum);
  if (host.value() != device.value()) throw std::runtime_error("a sum of squares differs");
}

/// Throws at the first difference.
template <class Ops>
void check_job_bits() {
  std::mt19937 random(1);
  for (const DType& dtype : {DType::f32, DType::bf16, DType::f16}) {
    check_update<Ops>(AdamW{}, 0.3, dtype, random);
    check_update<Ops>(Sgd{0.1, 0.9, 0.2, 0.05}, 1, dtype, random);
    check_update<Ops>(Sgd{0.1, 0.9, 0, 0, true}, 0.5, dtype, random);
    check_update<Ops>(Sgd{1}, 0.5, dtype, random);
  }
  for (int i = 0; i < 100; ++i)
    check_squares<Ops>(1 + random() % 6000, 256 + random() % 5000, random);
}

}  // namespace spillway::test
