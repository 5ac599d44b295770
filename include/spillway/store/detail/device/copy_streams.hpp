#pragma once

#include <array>
#include <deque>
#include <optional>

#include <spillway/store/detail/device/block_order.hpp>
#include <spillway/store/detail/device/pinned_pages.hpp>
#include <spillway/store/detail/host/host_store.hpp>

namespace spillway::detail {

/// The two side streams, one for each direction, and the copies that they have been given. A copy
/// keeps its host block in place until it has run, and so does an engine's work on one, which
/// counts as a copy on a third way. The store's lock covers every call.
template <class Acc>
class CopyStreams {
  using Stream = typename Acc::Stream;
  using Event = typename Acc::Event;

 public:
  using Fence = typename Fences<Acc>::Fence;

  CopyStreams(const Acc& acc, Fences<Acc>& fences, BlockOrder<Acc>& order, TierStats& stats,
              HostTier& host)
      : acc_(acc), fences_(fences), order_(order), stats_(stats), host_(host) {
    host_.pool.set_watcher([this](std::span<std::byte> memory, bool mapped) {
      if (mapped) return pinned_.add(memory);
      acc_.synchronize();
      pinned_.remove(memory);
    });
  }
  CopyStreams(const CopyStreams&) = delete;
  CopyStreams& operator=(const CopyStreams&) = delete;
  /// The drive's transfers must have ended.
  ~CopyStreams() {
    order_.drain();
    if (!way_of(StreamRole::engine).copies.empty()) {
      on_failure([&] { acc_.synchronize(); }, [](const Error&) {});
    }
    host_.pool.set_watcher(nullptr);
  }

  bool busy() const {
    return std::any_of(ways_.begin(), ways_.end(), [](auto& way) { return !way.copies.empty(); });
  }
  /// What has been queued to the device, and is not known to have run.
  std::uint64_t bytes_on_the_way() { return way_of(StreamRole::to_device).queued_bytes; }
  PinnedPages<Acc>& pinned() { return pinned_; }

  /// Queues a copy of `piece` between two placed blocks. The host's part should be pinned.
  void copy(Block& host, Block& device, Extent piece, StreamRole role) {
    const bool down = role == StreamRole::to_host;
    Way& way = way_of(role);
    order_.begin_use(device, !down, way.stream, role);
    follow_copies(host, down, way.stream, role);
    Copy& copy = way.copies.emplace_back(Copy{&host, piece.bytes, ++serial_, down});
    way.queued_bytes += piece.bytes;
    host_.begin_copy(host, down);
    const auto mark = [&] {
      copy.end = fences_.mark(way.stream, role);
      order_.end_use(device, !down, copy.end);
    };
    try {
      send(copy, host.bytes_of(piece), device.bytes_of(piece).data(), role);
    } catch (...) {
      copy.stopwatch.reset();
      mark();  // A part of it may have been queued.
      throw;
    }
    mark();
    (down ? stats_.totals.bytes_written : stats_.totals.bytes_read) += piece.bytes;
  }

  /// The same between two blocks on the device.
  void copy_across(Block& from, Block& to, Extent piece) {
    const StreamRole role = StreamRole::to_device;
    const Stream& stream = way_of(role).stream;
    order_.begin_use(from, false, stream, role);
    order_.begin_use(to, true, stream, role);
    acc_.copy({to.bytes_of(piece).data(), from.bytes_of(piece).data(), piece.bytes}, stream);
    const Fence end = fences_.mark(stream, role);
    order_.end_use(from, false, end);
    order_.end_use(to, true, end);
  }

  void clear(Block& device, Extent piece) {
    const StreamRole role = StreamRole::to_device;
    const Stream& stream = way_of(role).stream;
    order_.begin_use(device, true, stream, role);
    acc_.clear(device.bytes_of(piece).data(), piece.bytes, stream);
    order_.end_use(device, true, fences_.mark(stream, role));
  }

  /// Makes `stream` wait for the copies that it must not overtake, to read or to write `host`.
  void follow_copies(const Block& host, bool writes, const Stream& stream, StreamRole role) {
    if ((writes ? host.copies : host.filling) == 0) return;
    for (const StreamRole other : roles) {
      const bool in_order = other != StreamRole::engine;
      if (other == role && in_order) continue;
      std::deque<Copy>& copies = way_of(other).copies;
      for (auto copy = copies.rbegin(); copy != copies.rend(); ++copy) {
        if (copy->host != &host || !(writes || copy->fills)) continue;
        fences_.wait(copy->end, stream, role);
        if (in_order || copy->fills) break;
      }
    }
  }
  /// Keeps `host` in place for the work that is on an engine's stream now.
  void end_engine_use(Block& host, bool writes, const Stream& stream) noexcept {
    const Fence end = fences_.mark(stream, StreamRole::engine);
    const auto add = [&] {
      way_of(StreamRole::engine).copies.push_back({&host, 0, ++serial_, writes, end});
    };
    if (with_memory(add)) return host_.begin_copy(host, writes);
    on_failure([&] { acc_.synchronize(stream); }, [](const Error&) {});
  }

  /// Queues the copies between `host` and as many bytes of the device: one for each pinned mapping.
  void copy_pinned(std::span<std::byte> host, std::byte* device, bool down, const Stream& stream) {
    while (!host.empty()) {
      const std::size_t bytes = pinned_.front(host);
      acc_.copy(
          down ? CopyRequest{host.data(), device, bytes} : CopyRequest{device, host.data(), bytes},
          stream);
      host = host.subspan(bytes);
      device += bytes;
    }
  }

  /// These two wait, and need no room on the host. The first brings a piece to the caller's memory.
  void copy_out(Block& device, Extent piece, std::byte* to) {
    const Stream& stream = way_of(StreamRole::to_host).stream;
    order_.begin_use(device, false, stream, StreamRole::to_host);
    acc_.copy({to, device.bytes_of(piece).data(), piece.bytes}, stream);
    acc_.synchronize(stream);
  }
  /// The second lets the copies into a tensor's host blocks land.
  void settle_host(const Tensor& tensor) {
    if (tensor.filling == 0) return;
    acc_.synchronize(way_of(StreamRole::to_host).stream);
    for (const Copy& use : way_of(StreamRole::engine).copies) fences_.synchronize(use.end);
    retire();
  }

  /// Lets go of the host blocks whose copies have run. Returns whether there were any.
  bool retire() {
    bool any = false;
    for (const StreamRole role : roles) {
      for (Way& way = way_of(role);
           !way.copies.empty() && fences_.passed(way.copies.front().end);) {
        Copy copy = std::move(way.copies.front());
        way.copies.pop_front();
        way.queued_bytes -= copy.bytes;
        host_.end_copy(*copy.host, copy.fills);
        if (copy.stopwatch) measure(copy, role);
        any = true;
      }
    }
    return any;
  }

  /// The end of the oldest copy, if it is `busy`.
  Fence next_end() const {
    const auto serial = [](const Way& way) {
      return way.copies.empty() ? UINT64_MAX : way.copies.front().serial;
    };
    const auto older = [&](const Way& a, const Way& b) { return serial(a) < serial(b); };
    return std::min_element(ways_.begin(), ways_.end(), older)->copies.front().end;
  }

  void update_gauges() {
    stats_.reads.update(way_of(StreamRole::to_device).busy_seconds);
    stats_.writes.update(way_of(StreamRole::to_host).busy_seconds);
  }

 private:
  /// Timed events are dear, so after the first few copies only one in this many has them.
  static constexpr std::uint64_t timed_copies = 31;

  static constexpr std::array roles{StreamRole::engine, StreamRole::to_device, StreamRole::to_host};

  struct Stopwatch {
    Event start;
    Event stop;
  };

  struct Copy {
    Block* host;
    std::uint64_t bytes;
    std::uint64_t serial;
    bool fills;
    Fence end{};
    std::optional<Stopwatch> stopwatch{};
  };

  struct Way {
    Stream stream;
    std::deque<Copy> copies{};
    std::uint64_t count = 0;
    std::uint64_t queued_bytes = 0;
    double busy_seconds = 0;  ///< Of the copies that were timed.
  };

  Way& way_of(StreamRole role) { return ways_[static_cast<std::size_t>(role)]; }

  Stopwatch take_stopwatch() {
    const EventOptions timed{.timed = true};
    if (stopwatches_.empty()) return {acc_.create_event(timed), acc_.create_event(timed)};
    Stopwatch stopwatch = std::move(stopwatches_.back());
    stopwatches_.pop_back();
    return stopwatch;
  }

  void send(Copy& copy, std::span<std::byte> host, std::byte* device, StreamRole role) {
    Way& way = way_of(role);
    if (++way.count < timed_copies || way.count % timed_copies == 0) {
      acc_.record(copy.stopwatch.emplace(take_stopwatch()).start, way.stream);
    }
    copy_pinned(host, device, copy.fills, way.stream);
    if (copy.stopwatch) acc_.record(copy.stopwatch->stop, way.stream);
  }

  void measure(Copy& copy, StreamRole role) {
    const double seconds = acc_.elapsed_seconds(copy.stopwatch->start, copy.stopwatch->stop);
    way_of(role).busy_seconds += seconds;
    (role == StreamRole::to_host ? stats_.writes : stats_.reads).note_transfer(copy.bytes, seconds);
    stopwatches_.push_back(std::move(*copy.stopwatch));
  }

  const Acc& acc_;
  Fences<Acc>& fences_;
  BlockOrder<Acc>& order_;
  TierStats& stats_;
  HostTier& host_;
  PinnedPages<Acc> pinned_{acc_};
  std::array<Way, 3> ways_{Way{Stream{}}, Way{acc_.create_stream()}, Way{acc_.create_stream()}};
  std::vector<Stopwatch> stopwatches_;
  std::uint64_t serial_ = 0;
};

}  // namespace spillway::detail
