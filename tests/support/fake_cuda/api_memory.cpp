// The runtime's functions for devices, errors and memory.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "support/fake_cuda/call.hpp"

using namespace spillway::test::fake_cuda;

namespace {

cudaError_t release(const char* name, void* address, bool on_device, bool allocated) {
  return unsafe_call(name, [&](Machine& m, Lock& lock) {
    if (address == nullptr && allocated) return cudaSuccess;
    Region* const region = m.find_region(address, 1);
    if (region == nullptr || region->address != address || (region->device >= 0) != on_device ||
        (region->storage != nullptr) != allocated) {
      m.fault(std::string(name) + " was given memory that is not its to release");
      return allocated ? cudaErrorInvalidValue : cudaErrorHostMemoryNotRegistered;
    }
    ++m.counts.device_synchronizations;
    m.finish_device(lock, on_device ? region->device : region->pinned_by);
    m.remove_region(*region);
    return cudaSuccess;
  });
}

enum class Place { device, pinned, pageable, invalid };

Place place_of(Machine& m, const void* address, std::size_t bytes) {
  if (const Region* region = m.find_region(address, bytes)) {
    return region->device >= 0 ? Place::device : Place::pinned;
  }
  const bool invalid =
      address == nullptr || m.is_device_address(address) || m.overlaps_region(address, bytes);
  return invalid ? Place::invalid : Place::pageable;
}

std::byte* reach(const void* address, std::size_t bytes, Place place, bool writes) {
  if (place == Place::pageable) return static_cast<std::byte*>(const_cast<void*>(address));
  const Lock lock(machine().mutex);
  return machine().access(address, bytes, writes).data();
}

cudaError_t copy(const char* name, void* to, const void* from, std::size_t bytes,
                 cudaMemcpyKind kind, cudaStream_t stream, bool asynchronous) {
  return stream_call(name, stream, [&](Machine& m, Lock& lock, Queue& queue) {
    if (bytes == 0) return cudaSuccess;
    const Place source = place_of(m, from, bytes);
    const Place target = place_of(m, to, bytes);
    if (source == Place::invalid || target == Place::invalid) return cudaErrorInvalidValue;
    const bool from_device = source == Place::device;
    const bool to_device = target == Place::device;
    if (kind != cudaMemcpyDefault && kind != 2 * from_device + to_device) {
      return cudaErrorInvalidMemcpyDirection;
    }
    if (to_device != from_device) {
      (to_device ? m.counts.bytes_to_device : m.counts.bytes_to_host) += bytes;
      if (asynchronous && (source == Place::pageable || target == Place::pageable)) {
        ++m.counts.pageable_copies;
      }
    }
    // CUDA may stage a pageable source during the call, or read it as late as a pinned one.
    std::vector<std::byte> staged;
    if (asynchronous && to_device && source == Place::pageable && !queue.capture) {
      const auto* const first = static_cast<const std::byte*>(from);
      staged.assign(first, first + bytes);
    }
    auto work = [=, early = std::move(staged)] {
      const std::byte* const data = reach(from, bytes, source, false);
      if (!early.empty() && std::memcmp(early.data(), data, bytes) != 0) {
        const Lock guard(machine().mutex);
        machine().fault("a pageable source changed between the call and the copy");
      }
      std::memmove(reach(to, bytes, target, true), data, bytes);
    };
    const cudaError_t result =
        m.submit(queue, {.name = "a copy",
                         .work = std::move(work),
                         .uploaded_bytes = to_device && !from_device ? bytes : 0});
    const bool blocks = asynchronous ? !from_device && !to_device : !from_device || !to_device;
    if (result == cudaSuccess && blocks && !queue.capture) m.finish(lock, queue.end());
    return result;
  });
}

/// Memory that does not begin on a page counts as resident.
bool is_resident(void* address, std::size_t bytes) {
  std::vector<unsigned char> pages(bytes / static_cast<std::size_t>(::getpagesize()) + 1, 1);
  return ::mincore(address, bytes, pages.data()) != 0 ||
         std::ranges::all_of(pages, [](unsigned char page) { return (page & 1) != 0; });
}

struct ErrorName {
  cudaError_t error;
  const char* name;
  const char* text;
};

ErrorName describe(cudaError_t error) {
  for (const ErrorName& known : {
           ErrorName{cudaSuccess, "cudaSuccess", "no error"},
           {cudaErrorInvalidValue, "cudaErrorInvalidValue", "an argument is not valid"},
           {cudaErrorMemoryAllocation, "cudaErrorMemoryAllocation", "memory ran out"},
           {cudaErrorNoDevice, "cudaErrorNoDevice", "there is no device"},
           {cudaErrorInsufficientDriver, "cudaErrorInsufficientDriver", "the driver is too old"},
           {cudaErrorInvalidResourceHandle, "cudaErrorInvalidResourceHandle", "a bad handle"},
           {cudaErrorIllegalAddress, "cudaErrorIllegalAddress", "a kernel used a bad address"},
           {cudaErrorLaunchFailure, "cudaErrorLaunchFailure", "a kernel failed"},
       }) {
    if (known.error == error) return known;
  }
  return {error, "cudaErrorUnknown", "the call failed"};
}

}  // namespace

// The toolkit's header gives these C linkage, and their names.
// NOLINTBEGIN(readability-identifier-naming)

cudaError_t cudaGetLastError() { return std::exchange(this_thread().last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return this_thread().last_error; }
const char* cudaGetErrorName(cudaError_t error) { return describe(error).name; }
const char* cudaGetErrorString(cudaError_t error) { return describe(error).text; }

cudaError_t cudaGetDeviceCount(int* count) {
  return call(__func__, [&](Machine& m, Lock&) {
    *count = m.options.devices;
    return cudaSuccess;
  });
}

cudaError_t cudaGetDevice(int* device) {
  return call(__func__, [&](Machine&, Lock&) {
    *device = this_thread().device;
    return cudaSuccess;
  });
}

cudaError_t cudaSetDevice(int device) {
  return call(__func__, [&](Machine& m, Lock&) {
    if (device < 0 || device >= m.options.devices) return cudaErrorInvalidDevice;
    this_thread().device = device;
    return cudaSuccess;
  });
}

/// Device 0 has compute capability 9.0, and the others 7.0.
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return call(__func__, [&](Machine& m, Lock&) {
    if (device < 0 || device >= m.options.devices) return cudaErrorInvalidDevice;
    const bool major = attribute == cudaDevAttrComputeCapabilityMajor;
    if (!major && attribute != cudaDevAttrComputeCapabilityMinor) return cudaErrorInvalidValue;
    *value = !major ? 0 : device == 0 ? 9 : 7;
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceSynchronize() {
  return call(__func__, [&](Machine& m, Lock& lock) {
    for (const auto& capture : m.captures) {
      if (capture->origin->device != this_thread().device) continue;
      capture->ruined = true;
      return cudaErrorStreamCaptureUnsupported;
    }
    ++m.counts.device_synchronizations;
    m.finish_device(lock, this_thread().device);
    return cudaSuccess;
  });
}

cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  return call(__func__, [&](Machine& m, Lock&) {
    *total = m.options.device_bytes;
    *available = *total - std::min(*total, m.bytes_on(this_thread().device));
    return cudaSuccess;
  });
}

cudaError_t cudaMalloc(void** address, size_t bytes) {
  return unsafe_call(__func__, [&](Machine& m, Lock&) {
    const int device = this_thread().device;
    const std::size_t total = m.options.device_bytes;
    if (bytes > total || m.bytes_on(device) + Machine::charge_for(bytes) > total)
      return cudaErrorMemoryAllocation;
    std::byte* const start = bytes != 0 ? m.take_device_addresses(bytes) : nullptr;
    if (bytes != 0) {
      m.add_region({start, bytes, device, std::make_unique_for_overwrite<std::byte[]>(bytes)});
    }
    *address = start;
    return cudaSuccess;
  });
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
  return unsafe_call(__func__, [&](Machine& m, Lock&) {
    if (bytes == 0) return cudaErrorInvalidValue;
    if (!m.can_pin(bytes)) return cudaErrorMemoryAllocation;
    auto storage = std::make_unique_for_overwrite<std::byte[]>(bytes);
    std::byte* const start = storage.get();
    m.add_region({start, bytes, -1, std::move(storage), this_thread().device});
    *address = start;
    return cudaSuccess;
  });
}

cudaError_t cudaMallocHost(void** address, size_t bytes) {
  return cudaHostAlloc(address, bytes, cudaHostAllocDefault);
}

cudaError_t cudaHostRegister(void* address, size_t bytes, unsigned) {
  return unsafe_call(__func__, [&](Machine& m, Lock&) {
    if (address == nullptr || bytes == 0 || m.is_device_address(address)) {
      return cudaErrorInvalidValue;
    }
    if (m.overlaps_region(address, bytes)) return cudaErrorHostMemoryAlreadyRegistered;
    if (!m.can_pin(bytes)) return cudaErrorMemoryAllocation;
    ++this_thread().pinnings;
    if (!is_resident(address, bytes)) ++m.counts.untouched_pinnings;
    m.add_region({static_cast<std::byte*>(address), bytes, -1, nullptr, this_thread().device});
    return cudaSuccess;
  });
}

cudaError_t cudaFree(void* address) { return release(__func__, address, true, true); }
cudaError_t cudaFreeHost(void* address) { return release(__func__, address, false, true); }
cudaError_t cudaHostUnregister(void* address) { return release(__func__, address, false, false); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  return call(__func__, [&](Machine& m, Lock&) {
    *attributes = {};
    attributes->device = cudaInvalidDeviceId;
    if (const Region* region = m.find_region(address, 1)) {
      const bool on_host = region->device < 0;
      attributes->type = on_host ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
      attributes->device = on_host ? region->pinned_by : region->device;
      attributes->devicePointer = const_cast<void*>(address);
      if (on_host) attributes->hostPointer = attributes->devicePointer;
    }
    return cudaSuccess;
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return copy(__func__, to, from, bytes, kind, stream, true);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  return copy(__func__, to, from, bytes, kind, nullptr, false);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return stream_call(__func__, stream, [&](Machine& m, Lock&, Queue& queue) {
    if (bytes == 0) return cudaSuccess;
    if (m.find_region(to, bytes) == nullptr) return cudaErrorInvalidValue;
    const auto work = [=] { std::memset(reach(to, bytes, Place::device, true), value, bytes); };
    return m.submit(queue, {"a memset", work});
  });
}

// NOLINTEND(readability-identifier-naming)
