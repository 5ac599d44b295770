// An accelerator whose streams run as late as the contract allows: only when something waits.
#pragma once

#include <cstddef>
#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <utility>

#include <spillway/accel/cpu_accelerator.hpp>

namespace spillway::test {

/// Its memory is the host's, tagged as a device's, so a test can look at it through `data()`.
class LazyDevice : public CpuAccelerator {
 public:
  static constexpr bool is_discrete = true;
  static constexpr bool is_synchronized = false;

  struct Stream {
    std::size_t index = 0;
  };
  struct Event {
    Stream stream;
    std::size_t mark = 0;
  };

  Device device() const { return {DeviceKind::cuda, 0}; }

  Buffer allocate(const AllocationRequest& request) const {
    Buffer buffer = CpuAccelerator::allocate(request);
    if (request.bytes != 0) std::memset(buffer.data(), 0xFF, request.bytes);
    return buffer;
  }

  Stream create_stream() const {
    queues_->emplace_back();
    return {queues_->size() - 1};
  }
  Event create_event(EventOptions = {}) const { return {}; }

  void enqueue(std::function<void()> work, Stream stream) const {
    queue(stream).work.push_back(std::move(work));
  }
  void copy(const CopyRequest& request, Stream stream) const {
    enqueue([=] { CpuAccelerator().copy(request, {}); }, stream);
  }
  void record(Event& event, Stream stream) const {
    event = {stream, queue(stream).done + queued(stream)};
  }
  void wait(const Event& event, Stream stream) const {
    enqueue([queues = queues_.get(), event] { run(*queues, event); }, stream);
  }
  bool is_done(const Event& event) const { return queue(event.stream).done >= event.mark; }
  double elapsed_seconds(const Event&, const Event&) const { return 0; }

  void synchronize(const Event& event) const { run(*queues_, event); }
  void synchronize(Stream stream) const {
    run(*queues_, {stream, queue(stream).done + queued(stream)});
  }
  void synchronize() const {
    for (std::size_t index = 0; index < queues_->size(); ++index) synchronize(Stream{index});
  }

  template <class Work>
  Work capture(Work work, Stream) const {
    return work;
  }
  template <class Graph>
  void replay(const Graph& graph, Stream stream) const {
    graph(stream);
  }

  std::size_t queued(Stream stream) const { return queue(stream).work.size(); }

 private:
  struct Queue {
    std::deque<std::function<void()>> work;
    std::size_t done = 0;
  };

  Queue& queue(Stream stream) const { return queues_->at(stream.index); }

  static void run(std::deque<Queue>& queues, const Event& until) {
    for (Queue& one = queues[until.stream.index]; one.done < until.mark; ++one.done) {
      one.work.front()();
      one.work.pop_front();
    }
  }

  std::shared_ptr<std::deque<Queue>> queues_ = std::make_shared<std::deque<Queue>>(1);
};

static_assert(Accelerator<LazyDevice>);

}  // namespace spillway::test
