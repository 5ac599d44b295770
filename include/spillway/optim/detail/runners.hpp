// Where an optimizer's arithmetic runs: on the host's threads, or in an accelerator's kernels.
#pragma once

#include <memory>
#include <mutex>

#include <spillway/accel/accelerator.hpp>
#include <spillway/core/detail/pages.hpp>
#include <spillway/io/detail/out_of_memory.hpp>
#include <spillway/optim/detail/device_jobs.hpp>
#include <spillway/optim/detail/kernels.hpp>
#include <spillway/optim/detail/workers.hpp>
#include <spillway/optim/options.hpp>
#include <spillway/store/lease.hpp>

namespace spillway::detail {

template <class Store>
using AcceleratorOf = std::remove_cvref_t<decltype(std::declval<Store&>().accelerator())>;

template <class Store>
class HostRunner {
  using Access = typename Store::Access;

 public:
  HostRunner(Store&, const OptimizerOptions& options) : workers_(options.threads) {}

  /// For gradients and weights, and for moments and masters.
  static Access access() { return {.host = true, .pending = true}; }
  static Access state_access() { return access(); }

  template <class Rule>
  void update(const Kernel<Rule>& kernel, const TileMemory& tile, std::size_t count) {
    workers_.run(count, piece_elements, [&](std::size_t first, std::size_t end) {
      update_elements(kernel, tile, first, end);
    });
  }

  /// `total` has them after `wait`.
  void add_squares(const FloatArray<const std::byte>& values, std::size_t count, std::size_t group,
                   const std::shared_ptr<SquareSum>& total) {
    std::mutex mutex;
    workers_.run(count, round_up(piece_elements, group), [&](std::size_t first, std::size_t end) {
      const FloatMode mode;
      SquareSum part;
      for (; first < end; first += group)
        part.add_group(values, first, std::min(group, end - first));
      const std::lock_guard lock(mutex);
      total->merge(part);
    });
  }
  static void wait() {}

 private:
  /// What a thread takes at a time: some tens of microseconds of work.
  static constexpr std::size_t piece_elements = std::size_t{1} << 15;

  Workers workers_;
};

/// The same calls, which only queue their work. It has a stream of its own, so the engine's kernels
/// wait for no more than the tensors that they lease.
template <class Store>
class DeviceRunner {
  using Access = typename Store::Access;
  using Acc = AcceleratorOf<Store>;

 public:
  DeviceRunner(Store& store, const OptimizerOptions& options)
      : store_(store), state_on_host_(options.state_on_host) {}
  DeviceRunner(const DeviceRunner&) = delete;
  DeviceRunner& operator=(const DeviceRunner&) = delete;
  ~DeviceRunner() {
    on_failure([&] { wait(); }, [](const Error&) {});
  }

  Access access() const { return {.stream = stream_, .pending = true}; }
  Access state_access() const {
    return {.stream = stream_, .host = state_on_host_, .pending = true, .queued = state_on_host_};
  }

  template <class Rule>
  void update(const Kernel<Rule>& kernel, const TileMemory& tile, std::size_t count) {
    using Update = UpdateElement<Rule>;
    const Update job{kernel, FloatFormat(tile.gradients.dtype), FloatFormat(tile.halves.dtype),
                     tile.refresh_master};
    const bool has_master = tile.halves.data != nullptr;
    KernelArrays arrays;
    std::array<std::span<std::byte>, max_states + 1> state;
    arrays[Update::weights] = {tile.weights, count * sizeof(float), true};
    arrays[Update::gradients] = array_of(tile.gradients, count);
    if (has_master) {
      arrays[Update::halves] = {tile.halves.data, count * tile.halves.dtype.block_bytes(), true};
      state.back() = std::as_writable_bytes(std::span(tile.weights, count));
    }
    for (std::size_t i = 0; i < kernel.states(); ++i) {
      arrays[Update::states + i] = {tile.states[i], count * sizeof(float), true};
      state[i] = std::as_writable_bytes(std::span(tile.states[i], count));
    }
    const auto launch = [&] { acc_.launch(job, count, arrays, stream_); };
    state_on_host_ ? store_.while_pinned(state, launch) : launch();
  }

  /// A kernel sums each stretch, and the host adds those sums exactly.
  void add_squares(const FloatArray<const std::byte>& values, std::size_t count, std::size_t group,
                   const std::shared_ptr<SquareSum>& total) {
    SumSquares job{FloatFormat(values.dtype), count, group};
    while (job.first_stretch < job.stretches()) {
      const std::span sums(
          reinterpret_cast<double*>(sums_.data()),
          std::min(sums_.size() / sizeof(double), job.stretches() - job.first_stretch));
      acc_.launch(job, sums.size(),
                  {{array_of(values, count), {sums.data(), sums.size_bytes(), true}}}, stream_);
      acc_.enqueue(
          [sums, total] {
            for (const double sum : sums) total->add(sum);
          },
          stream_);
      job.first_stretch += sums.size();
    }
  }
  void wait() const { acc_.synchronize(stream_); }

 private:
  static KernelArray array_of(const FloatArray<const std::byte>& values, std::size_t count) {
    return {const_cast<std::byte*>(values.data), count * values.dtype.block_bytes()};
  }
  std::size_t sums_bytes() const {
    return round_up(std::min<std::size_t>(store_.budget_bytes() / 256, 256_KiB), page_bytes());
  }

  Store& store_;
  bool state_on_host_;
  Acc acc_ = store_.accelerator();
  typename Acc::Stream stream_ = acc_.create_stream();
  Reservation sums_charge_ = store_.reserve(sums_bytes());
  typename Acc::Buffer sums_ = acc_.allocate({.bytes = sums_bytes(), .kind = MemoryKind::pinned});
};

template <class Store>
inline constexpr bool runs_on_device = RunsKernels<AcceleratorOf<Store>>;

template <class Store>
using Runner = std::conditional_t<runs_on_device<Store>, DeviceRunner<Store>, HostRunner<Store>>;

}  // namespace spillway::detail
