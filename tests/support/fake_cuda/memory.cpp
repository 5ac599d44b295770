// The double's address space, and the search for races in it.
#include <sys/mman.h>

#include <algorithm>
#include <new>

#include <spillway/core/bytes.hpp>

#include "support/fake_cuda/machine.hpp"

namespace spillway::test::fake_cuda {
namespace {

constexpr std::size_t address_space_bytes = std::size_t{16} << 30;

std::byte* address_space() {
  static void* const start = ::mmap(nullptr, address_space_bytes, PROT_NONE,
                                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  return static_cast<std::byte*>(start);
}

std::size_t offset_of(const void* address, const void* from) {
  return reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(from);
}

void check_for_race(Machine& m, Region& region, const Access& now, const Clock& clock) {
  for (const Access& earlier : region.accesses) {
    if (earlier.end <= now.begin || now.end <= earlier.begin) continue;
    if (!earlier.writes && !now.writes) continue;
    const auto known = clock.find(earlier.stream);
    if (known != clock.end() && known->second >= earlier.position) continue;
    m.fault(detail::concat("race: ", now.name, " on stream ", now.stream,
                           now.writes ? " writes" : " reads", " bytes ", now.begin, " to ", now.end,
                           " of ", region.bytes, region.device < 0 ? " pinned" : " on a device",
                           ", which ", earlier.name, " on stream ", earlier.stream,
                           earlier.writes ? " writes" : " reads", ", with no order between them"));
    break;
  }
  std::erase_if(region.accesses, [&](const Access& earlier) {
    return now.begin <= earlier.begin && earlier.end <= now.end &&
           (now.writes || (!earlier.writes && earlier.stream == now.stream));
  });
  region.accesses.push_back(now);
}

}  // namespace

bool Machine::is_device_address(const void* address) const {
  return offset_of(address, address_space()) < address_space_bytes;
}

Region* Machine::find_region(const void* address, std::size_t bytes) {
  const auto found = regions.lower_bound(static_cast<const std::byte*>(address));
  if (found == regions.end()) return nullptr;
  Region& region = found->second;
  const std::size_t offset = offset_of(address, region.address);
  return offset < region.bytes && bytes <= region.bytes - offset ? &region : nullptr;
}

bool Machine::overlaps_region(const void* address, std::size_t bytes) const {
  const auto* const first = static_cast<const std::byte*>(address);
  const auto found = regions.lower_bound(first + bytes - 1);
  return found != regions.end() && std::less<>()(first, found->first + found->second.bytes);
}

/// As the driver does, it gives a buffer of over 1 MiB whole pages of 2 MiB.
std::size_t Machine::charge_for(std::size_t bytes) {
  return bytes > 1_MiB ? detail::round_up(bytes, 2_MiB) : bytes;
}

std::size_t Machine::bytes_on(int device) const {
  std::size_t bytes = 0;
  for (const auto& [address, region] : regions) {
    bytes += region.device == device ? charge_for(region.bytes) : 0;
  }
  return bytes;
}

/// Addresses come round again as late as they can, have gaps between them, and are aligned to the
/// 256 bytes that CUDA promises and no more.
std::byte* Machine::take_device_addresses(std::size_t bytes) {
  static std::size_t next = 0;
  const std::size_t step = detail::round_up(bytes, 512) + 512;
  for (;;) {
    if (step > address_space_bytes - next) next = 0;
    std::byte* const start = address_space() + next;
    next += step;
    if (!overlaps_region(start, step)) return start + 256;
  }
}

void Machine::add_region(Region region) {
  if (region.storage) std::fill_n(region.storage.get(), region.bytes, poison);
  (region.device < 0 ? counts.pinned_bytes : counts.device_bytes) +=
      region.device < 0 ? region.bytes : charge_for(region.bytes);
  counts.peak_device_bytes = std::max(counts.peak_device_bytes, counts.device_bytes);
  counts.peak_pinned_bytes = std::max(counts.peak_pinned_bytes, counts.pinned_bytes);
  ++counts.live_handles;
  const std::byte* const address = region.address;
  regions[address] = std::move(region);
}

void Machine::remove_region(Region& region) {
  (region.device < 0 ? counts.pinned_bytes : counts.device_bytes) -=
      region.device < 0 ? region.bytes : charge_for(region.bytes);
  --counts.live_handles;
  const std::byte* const address = region.address;
  regions.erase(address);
}

std::span<std::byte> Machine::access(const void* address, std::size_t bytes, bool writes) {
  if (bytes == 0) return {};
  const ThreadState& thread = this_thread();
  Region* const region = find_region(address, bytes);
  if (region == nullptr || thread.operation == nullptr) {
    fault(thread.operation == nullptr
              ? "device memory was reached from outside a kernel"
              : detail::concat(thread.operation->name, " uses ", bytes,
                               " bytes that are freed, pageable or beyond their allocation"));
    thread_local std::deque<std::vector<std::byte>> nowhere;
    return nowhere.emplace_back(bytes, poison);
  }
  const std::size_t offset = offset_of(address, region->address);
  const Queue& queue = *thread.queue;
  check_for_race(*this, *region,
                 {offset, offset + bytes, writes, queue.id, queue.done + 1, thread.operation->name},
                 thread.operation->clock);
  return {(region->storage ? region->storage.get() : region->address) + offset, bytes};
}

namespace {

std::span<std::byte> access_from_kernel(const void* address, std::size_t bytes, bool writes) {
  Machine& m = machine();
  const Lock lock(m.mutex);
  const Region* const region = m.find_region(address, bytes);
  const Queue* const queue = this_thread().queue;
  if (region && queue && region->device >= 0 && region->device != queue->device) {
    m.fault(detail::concat("a kernel on device ", queue->device, " uses memory of device ",
                           region->device));
  }
  return m.access(address, bytes, writes);
}

}  // namespace

std::span<const std::byte> read(const void* address, std::size_t bytes) {
  return access_from_kernel(address, bytes, false);
}

std::span<std::byte> write(void* address, std::size_t bytes) {
  return access_from_kernel(address, bytes, true);
}

int device_of(const void* address, std::size_t bytes) {
  const Lock lock(machine().mutex);
  const Region* const region = machine().find_region(address, bytes);
  return region != nullptr ? region->device : -1;
}

}  // namespace spillway::test::fake_cuda
