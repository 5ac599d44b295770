// The double's streams: a thread for each that has work, and the order between them.
#include <algorithm>
#include <stdexcept>
#include <thread>
#include <utility>

#include <spillway/accel/generator.hpp>

#include "support/fake_cuda/machine.hpp"

namespace spillway::test::fake_cuda {
namespace {

bool is_done(const Mark& mark) { return !mark.queue || mark.queue->done >= mark.position; }

/// Most operations start at once, so that streams drift apart.
std::chrono::microseconds delay_of(const Machine& m, const Queue& queue) {
  const Options& options = m.options;
  const std::uint64_t stream = queue.legacy ? 0 : queue.id - m.first_stream + 1;
  if (options.schedule == Schedule::lazy) return {};
  const auto bits = Generator::value_at({options.seed, (stream << 32) + queue.done});
  return std::chrono::microseconds(
      bits % 4 == 0 ? bits / 4 % (options.max_delay_microseconds + 1ULL) : 0);
}

void run_next(Machine& m, Lock& lock, Queue& queue) {
  Operation operation = std::move(queue.operations.front());
  queue.operations.pop_front();
  for (const Mark& mark : operation.after) {
    m.want(mark);
    m.progress.wait(lock, [&] { return is_done(mark); });
  }
  if (operation.work) {
    const auto delay = delay_of(m, queue);
    const bool runs = m.sticky_error == cudaSuccess;
    const bool counted = runs && !operation.may_block;
    if (counted) ++m.running;
    lock.unlock();
    std::this_thread::sleep_for(delay);
    this_thread().operation = &operation;
    if (runs) operation.work();
    operation.work = nullptr;
    this_thread().operation = nullptr;
    lock.lock();
    if (counted) --m.running;
  }
  queue.polls.erase(++queue.done);
  m.progress.notify_all();
}

/// The order of the bus is one of time alone, which a program must not count on. So it adds nothing
/// to the clocks.
void join_uploads(Machine& m, Queue& queue, Operation& copy) {
  std::erase_if(m.uploads, [](const Upload& upload) { return is_done(upload.mark); });
  m.counts.bytes_ahead_of_last_copy = 0;
  for (const auto& [mark, obstacle, bytes] : m.uploads) {
    if (mark.queue->device != queue.device) continue;
    m.counts.bytes_ahead_of_last_copy += bytes;
    if (mark.queue.get() != &queue && mark.queue->done >= obstacle) copy.after.push_back(mark);
  }
  m.uploads.push_back(
      {{queue.shared_from_this(), queue.queued + 1}, queue.last_obstacle, copy.uploaded_bytes});
}

void serve(const std::shared_ptr<Queue>& queue) {
  Machine& m = machine();
  Lock lock(m.mutex);
  this_thread().queue = queue.get();
  const auto has_work = [&] { return queue->done < queue->wanted; };
  for (;;) {
    queue->wake.wait(lock, [&] { return has_work() || queue->destroyed; });
    if (!has_work()) break;
    run_next(m, lock, *queue);
  }
  queue->has_thread = false;
}

}  // namespace

Queue& Machine::create_queue(int device) {
  // A stream is forgotten once the host has seen its end, which every later operation then follows.
  std::erase_if(queues, [&](const auto& entry) {
    const Queue& queue = *entry.second;
    const auto seen = host_clock.find(queue.id);
    return queue.destroyed && (seen != host_clock.end() ? seen->second : 0) == queue.queued;
  });
  const auto queue = std::make_shared<Queue>();
  queue->id = queues_made++;
  queue->device = device;
  return *(queues[queue.get()] = queue);
}

Queue* Machine::find_queue(cudaStream_t stream) {
  if (stream == nullptr || stream == cudaStreamLegacy) {
    for (const auto& [handle, queue] : queues) {
      if (queue->legacy && queue->device == this_thread().device) return queue.get();
    }
    Queue& queue = create_queue(this_thread().device);
    queue.legacy = true;
    return &queue;
  }
  const auto found = queues.find(stream);
  if (found != queues.end() && !found->second->destroyed) return found->second.get();
  fault("a stream was used that does not exist");
  return nullptr;
}

cudaError_t Machine::submit(Queue& queue, Operation operation) {
  if (queue.capture) {
    if (queue.capture->ruined) return cudaErrorStreamCaptureInvalidated;
    if (&queue != queue.capture->origin.get()) queue.capture->unjoined.insert(&queue);
    queue.capture->graph.operations.push_back(std::move(operation));
    return cudaSuccess;
  }
  for (const auto& [handle, other] : queues) {
    const bool ordered = queue.legacy ? other->blocking : queue.blocking && other->legacy;
    if (!ordered || other->device != queue.device) continue;
    if (other->capture) {
      other->capture->ruined = true;
      return cudaErrorStreamCaptureImplicit;
    }
    operation.after.push_back(other->end().mark);
    merge(operation.clock, other->clock);
  }
  if (!operation.after.empty() || operation.may_block) queue.last_obstacle = queue.queued + 1;
  if (operation.uploaded_bytes != 0) join_uploads(*this, queue, operation);
  merge(queue.clock, operation.clock);
  merge(queue.clock, host_clock);
  queue.clock[queue.id] = ++queue.queued;
  if (operation.work) operation.clock = queue.clock;
  queue.operations.push_back(std::move(operation));
  if (options.schedule == Schedule::delayed) want(queue.end().mark);
  return cudaSuccess;
}

void Machine::want(const Mark& mark) {
  if (!mark.queue || mark.queue->wanted >= mark.position) return;
  Queue& queue = *mark.queue;
  queue.wanted = mark.position;
  if (!std::exchange(queue.has_thread, true)) std::thread(serve, mark.queue).detach();
  queue.wake.notify_one();
}

void Machine::forget_dead_streams() {
  std::set<std::size_t> alive;
  for (const auto& [handle, queue] : queues) {
    if (!queue->destroyed) alive.insert(queue->id);
  }
  std::erase_if(queues, [](const auto& entry) { return entry.second->destroyed; });
  std::erase_if(host_clock, [&](const auto& entry) { return !alive.contains(entry.first); });
  for (const auto& [handle, queue] : queues) queue->clock = host_clock;
  for (auto& [address, region] : regions) region.accesses.clear();
}

void Machine::observe(const Point& point) { merge(host_clock, point.clock); }

void Machine::finish(Lock& lock, const Point& point) {
  want(point.mark);
  progress.wait(lock, [&] { return is_done(point.mark); });
  observe(point);
}

void Machine::finish_device(Lock& lock, int device) {
  std::vector<Point> ends;
  for (const auto& [handle, queue] : queues) {
    if (device < 0 || queue->device == device) ends.push_back(queue->end());
  }
  for (const Point& end : ends) want(end.mark);
  for (const Point& end : ends) finish(lock, end);
}

bool Machine::poll(const Point& point) {
  const Mark& mark = point.mark;
  if (is_done(mark)) {
    observe(point);
    return true;
  }
  if (++mark.queue->polls[mark.position] >= options.patience) want(mark);
  return false;
}

Mark launch(cudaStream_t stream, std::function<void()> kernel) {
  Machine& m = machine();
  const Lock lock(m.mutex);
  Queue* const queue = m.find_queue(stream);
  if (queue == nullptr || queue->device != this_thread().device) {
    throw std::logic_error("a kernel needs a live stream of the thread's current device");
  }
  if (m.submit(*queue, {.name = "a kernel", .work = std::move(kernel), .may_block = true}) !=
      cudaSuccess) {
    throw std::logic_error("a kernel was launched against the rules of a capture");
  }
  return queue->end().mark;
}

void hurry(const Mark& mark) {
  const Lock lock(machine().mutex);
  machine().want(mark);
}

int device_of(cudaStream_t stream) {
  const Lock lock(machine().mutex);
  const Queue* const queue = machine().find_queue(stream);
  return queue != nullptr ? queue->device : -1;
}

std::size_t pending(cudaStream_t stream) {
  const Lock lock(machine().mutex);
  const Queue* const queue = machine().find_queue(stream);
  return queue != nullptr ? queue->queued - queue->done : 0;
}

}  // namespace spillway::test::fake_cuda
