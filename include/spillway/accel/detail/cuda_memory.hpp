// Counted device memory, and host memory registered with CUDA.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include <spillway/accel/accelerator.hpp>
#include <spillway/accel/detail/common.hpp>
#include <spillway/accel/detail/cuda_call.hpp>
#include <spillway/core/detail/pages.hpp>

namespace spillway::detail {

struct CudaBlock {
  enum class Kind { device, pinned, registered };

  std::span<std::byte> bytes{};     ///< What was asked for.
  std::span<std::byte> reserved{};  ///< What CUDA allocated or registered.
  Kind kind = Kind::device;
  int device = 0;
};

/// cudaFree waits for the whole device, so a few small blocks are kept for requests of their size.
/// A miss first frees as much of that cache as it is about to allocate, so the peak never rises.
/// Pinned memory is a mapping that CUDA registers: it is exact to the page, and fit for direct I/O.
class CudaAllocator {
 public:
  static constexpr std::size_t cuda_alignment = 256;
  static constexpr std::size_t max_cached_blocks = 64;
  static constexpr std::size_t max_cached_bytes = 64_MiB;

  CudaAllocator() { cache_.reserve(max_cached_blocks); }  // So that `release` cannot throw.
  CudaAllocator(const CudaAllocator&) = delete;
  CudaAllocator& operator=(const CudaAllocator&) = delete;
  ~CudaAllocator() { empty_cache(); }

  CudaBlock allocate(const AllocationRequest& request, int device) {
    check_alignment(request);
    if (request.bytes > unlimited / 2) refuse("allocate", request.bytes, "memory");
    if (request.bytes == 0) return {};
    const CudaBlock block = request.kind == MemoryKind::pinned ? allocate_pinned(request, device)
                                                               : allocate_device(request, device);
    const std::lock_guard lock(mutex_);
    stats_.allocated_bytes += request.bytes;
    if (block.kind == CudaBlock::Kind::pinned) {
      stats_.reserved_bytes += block.reserved.size();
      stats_.locked_bytes = stats_.pinned_bytes += request.bytes;
    }
    raise_peaks(stats_);
    return block;
  }

  CudaBlock pin(std::span<std::byte> memory, int device) {
    if (memory.empty()) return {};
    const CudaDeviceScope scope(device);
    const cudaError_t result =
        cudaHostRegister(memory.data(), memory.size(), cudaHostRegisterPortable);
    if (!cuda_succeeded(result) && result == cudaErrorHostMemoryAlreadyRegistered) {
      fail(Errc::invalid_argument, "pin: some of these ", memory.size(),
           " bytes are pinned already");
    }
    if (result == cudaErrorMemoryAllocation) refuse("pin", memory.size(), "pinned memory");
    check_cuda(result, "pinning ", memory.size(), " bytes");
    const std::lock_guard lock(mutex_);
    pinned_[memory.data()] = memory.size();
    return {memory, memory, CudaBlock::Kind::registered, device};
  }

  void release(const CudaBlock& block) noexcept {
    if (block.reserved.empty()) return;
    if (block.kind != CudaBlock::Kind::device) return unpin(block);
    {
      const std::lock_guard lock(mutex_);
      stats_.allocated_bytes -= block.bytes.size();
      if (cache_.size() < max_cached_blocks &&
          cached_bytes_ + block.reserved.size() <= max_cached_bytes) {
        cached_bytes_ += block.reserved.size();
        return cache_.push_back(block);
      }
    }
    free_device(block);
  }

  bool is_pinned(const void* address) const {
    const auto* const at = static_cast<const std::byte*>(address);
    const std::lock_guard lock(mutex_);
    const auto found = pinned_.lower_bound(at);
    return found != pinned_.end() && std::less<>()(at, found->first + found->second);
  }

  MemoryStats stats() const {
    const std::lock_guard lock(mutex_);
    return stats_;
  }

  void reset_peaks() {
    const std::lock_guard lock(mutex_);
    stats_.peak_allocated_bytes = stats_.peak_reserved_bytes = 0;
    raise_peaks(stats_);
  }

  void empty_cache() noexcept { shrink_cache(unlimited); }

 private:
  [[noreturn]] static void refuse(const char* operation, std::size_t bytes, std::string_view of) {
    throw Error(Errc::over_budget,
                concat(operation, ": the system refused ", bytes, " bytes of ", of,
                       "; lower the budget or free some"),
                ENOMEM);
  }

  CudaBlock allocate_pinned(const AllocationRequest& request, int device) {
    const std::size_t bytes = round_up(request.bytes, page_bytes());
    const std::size_t natural = bytes < huge_page_bytes ? page_bytes() : huge_page_bytes;
    const std::span pages(map_pages(bytes, std::max(request.alignment, natural)), bytes);
    touch(pages);  // CUDA takes eight times as long over untouched ones.
    try {
      pin(pages, device);
    } catch (...) {
      ::munmap(pages.data(), pages.size());
      throw;
    }
    return {pages.first(request.bytes), pages, CudaBlock::Kind::pinned, device};
  }

  void unpin(const CudaBlock& block) noexcept {
    const bool owned = block.kind == CudaBlock::Kind::pinned;
    {
      const std::lock_guard lock(mutex_);
      pinned_.erase(block.reserved.data());
      if (owned) {
        stats_.allocated_bytes -= block.bytes.size();
        stats_.reserved_bytes -= block.reserved.size();
        stats_.locked_bytes = stats_.pinned_bytes -= block.bytes.size();
      }
    }
    const CudaDeviceScope scope(block.device, std::nothrow);
    // Pages that stay registered stay mapped: copies from new memory at their address would read
    // them.
    if (cuda_succeeded(cudaHostUnregister(block.reserved.data())) && owned) {
      ::munmap(block.reserved.data(), block.reserved.size());
    }
  }

  CudaBlock allocate_device(const AllocationRequest& request, int device) {
    const std::size_t alignment = std::max(request.alignment, cuda_alignment);
    const std::size_t bytes = round_up(request.bytes, cuda_alignment) + alignment - cuda_alignment;
    std::span<std::byte> reserved = take_cached(bytes, device);
    if (reserved.empty()) reserved = from_device(bytes, device);
    const auto address = reinterpret_cast<std::uintptr_t>(reserved.data());
    return {reserved.subspan(round_up(address, alignment) - address, request.bytes), reserved,
            CudaBlock::Kind::device, device};
  }

  std::span<std::byte> from_device(std::size_t bytes, int device) {
    shrink_cache(bytes);
    const CudaDeviceScope scope(device);
    void* start = nullptr;
    cudaError_t result = cudaMalloc(&start, bytes);
    if (!cuda_succeeded(result) && result == cudaErrorMemoryAllocation) {
      if (shrink_cache(unlimited)) result = cudaMalloc(&start, bytes);
    }
    if (!cuda_succeeded(result) && result == cudaErrorMemoryAllocation) {
      refuse("allocate", bytes, concat("memory on CUDA device ", device));
    }
    check_cuda(result, "allocating ", bytes, " bytes on CUDA device ", device);
    const std::lock_guard lock(mutex_);
    stats_.reserved_bytes += bytes;
    return {static_cast<std::byte*>(start), bytes};
  }

  std::span<std::byte> take_cached(std::size_t bytes, int device) {
    const std::lock_guard lock(mutex_);
    const auto hit = std::find_if(cache_.begin(), cache_.end(), [&](const CudaBlock& block) {
      return block.reserved.size() == bytes && block.device == device;
    });
    if (hit == cache_.end()) return {};
    const std::span<std::byte> reserved = hit->reserved;
    cache_.erase(hit);
    cached_bytes_ -= bytes;
    return reserved;
  }

  /// Returns whether it freed anything.
  bool shrink_cache(std::size_t bytes) noexcept {
    std::size_t freed = 0;
    while (freed < bytes) {
      std::unique_lock lock(mutex_);
      if (cache_.empty()) break;
      const CudaBlock oldest = cache_.front();
      cache_.erase(cache_.begin());
      cached_bytes_ -= oldest.reserved.size();
      lock.unlock();
      free_device(oldest);
      freed += oldest.reserved.size();
    }
    return freed != 0;
  }

  void free_device(const CudaBlock& block) noexcept {
    CudaDeleter<cudaFree>{block.device}(block.reserved.data());
    const std::lock_guard lock(mutex_);
    stats_.reserved_bytes -= block.reserved.size();
  }

  mutable std::mutex mutex_;  // Never held across a CUDA call, which may wait for the device.
  MemoryStats stats_;
  std::vector<CudaBlock> cache_;  // Oldest first.
  std::size_t cached_bytes_ = 0;
  std::map<const std::byte*, std::size_t, std::greater<>> pinned_;
};

}  // namespace spillway::detail
