// The runtime's functions for streams, events and graphs.
#include <algorithm>
#include <utility>

#include "support/fake_cuda/call.hpp"

using namespace spillway::test::fake_cuda;

namespace {

using Time = std::chrono::steady_clock::time_point;

struct Event {
  int device = 0;
  bool timed = false;
  Point point{};
  std::shared_ptr<Time> time{};
  std::shared_ptr<Capture> capture{};  ///< If it was last recorded in one.
  std::set<Queue*> joins{};            ///< The captured streams whose work it follows.
};

/// The live objects of one kind. The machine's mutex guards them.
template <class Object>
std::map<const void*, std::shared_ptr<Object>>& live() {
  static auto* const objects = new std::map<const void*, std::shared_ptr<Object>>;
  return *objects;
}

template <class Handle, class Object>
cudaError_t create(Machine& m, Handle* handle, Object object) {
  const auto made = std::make_shared<Object>(std::move(object));
  live<Object>()[made.get()] = made;
  ++m.counts.live_handles;
  *handle = reinterpret_cast<Handle>(made.get());
  return cudaSuccess;
}

template <class Object>
std::shared_ptr<Object> find(Machine& m, const void* handle) {
  const auto found = live<Object>().find(handle);
  if (found != live<Object>().end()) return found->second;
  m.fault("an event or a graph was used that does not exist");
  return nullptr;
}

template <class Object>
cudaError_t destroy(const char* name, const void* handle) {
  std::shared_ptr<Object> object;  // Outlives the lock, as it may own the caller's objects.
  return call(name, [&](Machine& m, Lock&) {
    object = find<Object>(m, handle);
    if (!object) return cudaErrorInvalidResourceHandle;
    live<Object>().erase(handle);
    --m.counts.live_handles;
    return cudaSuccess;
  });
}

/// Runs `body(machine, lock, point)` for a call that asks after an event from the host.
template <class Body>
cudaError_t event_call(const char* name, cudaEvent_t handle, Body body) {
  return unsafe_call(name, [&](Machine& m, Lock& lock) {
    const auto event = find<Event>(m, handle);
    if (!event) return cudaErrorInvalidResourceHandle;
    if (!event->capture) return body(m, lock, Point(event->point));
    event->capture->ruined = true;
    return cudaErrorCapturedEvent;
  });
}

/// Likewise for a stream.
template <class Body>
cudaError_t end_call(const char* name, cudaStream_t stream, Body body) {
  return stream_call(name, stream, [&](Machine& m, Lock& lock, Queue& queue) {
    if (queue.capture) queue.capture->ruined = true;
    if (queue.capture || is_forbidden_by_capture(m)) return cudaErrorStreamCaptureUnsupported;
    return body(m, lock, queue);
  });
}

cudaError_t wait_in_capture(Queue& queue, const Event& event) {
  if (event.capture && event.capture->ended) return cudaErrorInvalidValue;
  if (queue.capture && queue.capture != event.capture) {
    queue.capture->ruined = true;
    return event.capture ? cudaErrorStreamCaptureMerge : cudaErrorStreamCaptureIsolation;
  }
  if (queue.legacy) return cudaErrorStreamCaptureImplicit;
  queue.capture = event.capture;
  if (&queue == queue.capture->origin.get()) {
    for (Queue* const joined : event.joins) queue.capture->unjoined.erase(joined);
  }
  return cudaSuccess;
}

}  // namespace

// The toolkit's header gives these C linkage, and their names.
// NOLINTBEGIN(readability-identifier-naming)

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return call(__func__, [&](Machine& m, Lock&) {
    Queue& queue = m.create_queue(this_thread().device);
    queue.blocking = (flags & cudaStreamNonBlocking) == 0;
    ++m.counts.live_handles;
    *stream = reinterpret_cast<cudaStream_t>(&queue);
    return cudaSuccess;
  });
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  return cudaStreamCreateWithFlags(stream, cudaStreamDefault);
}

/// A priority is only a hint, so it changes nothing here.
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return call(__func__, [&](Machine&, Lock&) {
    if (least != nullptr) *least = 0;
    if (greatest != nullptr) *greatest = -5;
    return cudaSuccess;
  });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return stream_call(__func__, stream, [&](Machine& m, Lock&, Queue& queue) {
    if (queue.legacy) return cudaErrorInvalidResourceHandle;
    queue.destroyed = true;
    queue.wake.notify_one();
    --m.counts.live_handles;
    return cudaSuccess;
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  void* const from = __builtin_return_address(0);
  return end_call(__func__, stream, [&](Machine& m, Lock& lock, Queue& queue) {
    if (m.drops_wait("cudaStreamSynchronize", from)) return cudaSuccess;
    // The legacy stream is not idle before the blocking streams are.
    const cudaError_t result = queue.legacy ? m.submit(queue, {}) : cudaSuccess;
    if (result == cudaSuccess) m.finish(lock, queue.end());
    return result;
  });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return end_call(__func__, stream, [](Machine& m, Lock&, Queue& queue) {
    return m.poll(queue.end()) ? cudaSuccess : cudaErrorNotReady;
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t handle, unsigned) {
  void* const from = __builtin_return_address(0);
  return stream_call(__func__, stream, [&](Machine& m, Lock&, Queue& queue) {
    const auto event = find<Event>(m, handle);
    if (!event) return cudaErrorInvalidResourceHandle;
    if (m.drops_wait("cudaStreamWaitEvent", from)) return cudaSuccess;
    if (!event->capture && !event->point.mark.queue) return cudaSuccess;
    if (event->capture || queue.capture) return wait_in_capture(queue, *event);
    return m.submit(queue, {.after = {event->point.mark}, .clock = event->point.clock});
  });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  return stream_call(__func__, stream, [&](Machine& m, Lock&, Queue& queue) {
    queue.last_obstacle = queue.queued + 1;
    return m.submit(queue, {"a host function", [=] { function(data); }});
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return call(__func__, [&](Machine& m, Lock&) {
    return create(m, event, Event{this_thread().device, (flags & cudaEventDisableTiming) == 0});
  });
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return cudaEventCreateWithFlags(event, cudaEventDefault);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) { return destroy<Event>(__func__, event); }

cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t stream) {
  return stream_call(__func__, stream, [&](Machine& m, Lock&, Queue& queue) {
    const auto event = find<Event>(m, handle);
    if (!event || event->device != queue.device) return cudaErrorInvalidResourceHandle;
    event->capture = queue.capture;
    if (queue.capture) {
      event->joins = {&queue};
      return queue.capture->ruined ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
    }
    Operation marker{.name = "an event"};
    if (event->timed) {
      event->time = std::make_shared<Time>();
      marker.work = [time = event->time] { *time = std::chrono::steady_clock::now(); };
    }
    const cudaError_t result = m.submit(queue, std::move(marker));
    if (result == cudaSuccess) event->point = queue.end();
    return result;
  });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return event_call(__func__, event, [](Machine& m, Lock&, const Point& point) {
    return m.poll(point) ? cudaSuccess : cudaErrorNotReady;
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  void* const from = __builtin_return_address(0);
  return event_call(__func__, event, [&](Machine& m, Lock& lock, const Point& point) {
    if (!m.drops_wait("cudaEventSynchronize", from)) m.finish(lock, point);
    return cudaSuccess;
  });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return call("cudaEventElapsedTime", [&](Machine& m, Lock&) {
    const auto first = find<Event>(m, start);
    const auto last = find<Event>(m, end);
    if (!first || !last || !first->time || !last->time || first->device != last->device) {
      return cudaErrorInvalidResourceHandle;
    }
    if (first->capture || last->capture) return cudaErrorCapturedEvent;
    if (!m.poll(first->point) || !m.poll(last->point)) return cudaErrorNotReady;
    *milliseconds = std::chrono::duration<float, std::milli>(*last->time - *first->time).count();
    return cudaSuccess;
  });
}

/// It only swaps a value of the thread's, so it is neither counted nor made to fail.
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, this_thread().mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return stream_call(__func__, stream, [&](Machine& m, Lock&, Queue& queue) {
    if (queue.legacy) return cudaErrorStreamCaptureUnsupported;
    if (queue.capture) return cudaErrorIllegalState;
    queue.capture = m.captures.emplace_back(std::make_shared<Capture>());
    queue.capture->origin = queue.shared_from_this();
    queue.capture->thread = &this_thread();
    queue.capture->mode = mode;
    return cudaSuccess;
  });
}

/// Ends the capture even when it is made to fail, as CUDA does of a capture that went wrong.
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  Graph captured;
  cudaError_t result = cudaErrorIllegalState;
  *graph = nullptr;
  {
    Machine& m = machine();
    const Lock lock(m.mutex);
    const Queue* const queue = m.find_queue(stream);
    const auto capture = queue != nullptr ? queue->capture : nullptr;
    if (capture && capture->origin.get() == queue) {
      result = capture->ruined              ? cudaErrorStreamCaptureInvalidated
               : !capture->unjoined.empty() ? cudaErrorStreamCaptureUnjoined
                                            : cudaSuccess;
      captured = std::move(capture->graph);
      capture->ended = true;
      std::erase(m.captures, capture);
      for (const auto& [handle, other] : m.queues) {
        if (other->capture == capture) other->capture = nullptr;
      }
    }
  }
  return call(__func__, [&](Machine& m, Lock&) {
    return result == cudaSuccess ? create(m, graph, std::move(captured)) : result;
  });
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long*, cudaGraph_t* graph,
                                     const cudaGraphNode_t**,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData**,
#endif
                                     size_t*) {
  return stream_call("cudaStreamGetCaptureInfo", stream, [&](Machine&, Lock&, Queue& queue) {
    *status = !queue.capture          ? cudaStreamCaptureStatusNone
              : queue.capture->ruined ? cudaStreamCaptureStatusInvalidated
                                      : cudaStreamCaptureStatusActive;
    if (graph != nullptr && *status == cudaStreamCaptureStatusActive) {
      *graph = reinterpret_cast<cudaGraph_t>(&queue.capture->graph);
    }
    return cudaSuccess;
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

using UserObject = std::shared_ptr<void>;

cudaError_t cudaUserObjectCreate(cudaUserObject_t* object, void* data, cudaHostFn_t destructor,
                                 unsigned references, unsigned flags) {
  return call(__func__, [&](Machine& m, Lock&) {
    if (references != 1 || flags != cudaUserObjectNoDestructorSync) return cudaErrorInvalidValue;
    return create(m, object, UserObject(data, destructor));
  });
}

cudaError_t cudaUserObjectRelease(cudaUserObject_t object, unsigned) {
  return destroy<UserObject>(__func__, object);
}

/// Only of a graph that is being captured.
cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t handle, unsigned,
                                      unsigned flags) {
  return call(__func__, [&](Machine& m, Lock&) {
    const auto object = find<UserObject>(m, handle);
    for (const auto& capture : m.captures) {
      if (!object || reinterpret_cast<cudaGraph_t>(&capture->graph) != graph) continue;
      capture->graph.owned.push_back(*object);
      if (flags == cudaGraphUserObjectMove)
        m.counts.live_handles -= live<UserObject>().erase(handle);
      return cudaSuccess;
    }
    return cudaErrorInvalidValue;
  });
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* made, cudaGraph_t handle, unsigned long long) {
  return call(__func__, [&](Machine& m, Lock&) {
    const auto graph = find<Graph>(m, handle);
    return graph ? create(m, made, *graph) : cudaErrorInvalidValue;
  });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t handle, cudaStream_t stream) {
  return stream_call(__func__, stream, [&](Machine& m, Lock&, Queue& queue) {
    const auto graph = find<Graph>(m, handle);
    if (!graph) return cudaErrorInvalidValue;
    if (queue.capture) return cudaErrorStreamCaptureUnsupported;
    const auto work = [graph] {
      for (const Operation& operation : graph->operations) operation.work();
    };
    return m.submit(queue, {"a graph", work});
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return destroy<Graph>(__func__, graph); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { return destroy<Graph>(__func__, graph); }

// NOLINTEND(readability-identifier-naming)
