// Counted host memory: the heap for small buffers, recycled huge-page mappings for large ones.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include <spillway/accel/accelerator.hpp>
#include <spillway/accel/detail/common.hpp>
#include <spillway/core/detail/pages.hpp>

namespace spillway::detail {

struct HostBlock {
  std::span<std::byte> bytes{};
  Pages pages{};  ///< Empty for a block on the heap.
  bool pinned = false;
  bool locked = false;

  std::size_t reserved_bytes() const { return std::max(bytes.size(), pages.bytes().size()); }
};

/// Freed mappings are cached, because a fresh one costs ten times the CPU of a reused one. A miss
/// first unmaps as much of the cache as it is about to map, so the cache never raises the peak of
/// mapped memory.
class HostAllocator {
 public:
  static constexpr std::size_t min_mapped_bytes = 256_KiB;
  static constexpr std::size_t max_cached_blocks = 64;

  HostAllocator() { cache_.reserve(max_cached_blocks); }  // So that `release` cannot throw.

  HostBlock allocate(const AllocationRequest& request) {
    check_alignment(request);
    const std::size_t alignment = request.alignment;
    if (request.bytes > unlimited / 2) refuse(request.bytes);
    if (request.bytes == 0) return {};

    HostBlock block{.pinned = request.kind == MemoryKind::pinned};
    // Locks apply to whole pages, so a pinned block shares none.
    if (block.pinned || std::max(request.bytes, alignment) >= min_mapped_bytes) {
      block.pages = obtain_pages(round_up(request.bytes, page_bytes()), alignment);
      block.bytes = block.pages.bytes().first(request.bytes);
    }
    // mlock2, because sanitizers turn mlock into a success that locks nothing.
    block.locked = block.pinned && ::mlock2(block.bytes.data(), request.bytes, 0) == 0;
    if (block.bytes.empty()) block.bytes = from_heap(request.bytes, alignment);

    const std::lock_guard lock(mutex_);
    if (block.pinned) pinned_.push_back(block.bytes);
    stats_.allocated_bytes += request.bytes;
    stats_.reserved_bytes += block.reserved_bytes();
    if (block.pinned) stats_.pinned_bytes += request.bytes;
    if (block.locked) stats_.locked_bytes += request.bytes;
    raise_peaks(stats_);
    return block;
  }

  void release(HostBlock block) noexcept {
    const bool mapped = !block.pages.bytes().empty();
    if (!mapped) std::free(block.bytes.data());

    const std::lock_guard lock(mutex_);
    stats_.allocated_bytes -= block.bytes.size();
    if (block.locked) stats_.locked_bytes -= block.bytes.size();
    if (block.pinned) {
      stats_.pinned_bytes -= block.bytes.size();
      std::erase_if(pinned_, [&](auto bytes) { return bytes.data() == block.bytes.data(); });
    }
    if (mapped && !block.pinned) {
      if (cache_.size() == max_cached_blocks) take_cached(cache_.begin());
      cache_.push_back(std::move(block.pages));
    } else {
      stats_.reserved_bytes -= block.reserved_bytes();
    }
  }

  bool is_pinned(const void* address) const {
    const auto at = reinterpret_cast<std::uintptr_t>(address);
    const std::lock_guard lock(mutex_);
    return std::any_of(pinned_.begin(), pinned_.end(), [&](auto bytes) {
      return at - reinterpret_cast<std::uintptr_t>(bytes.data()) < bytes.size();
    });
  }

  MemoryStats stats() const {
    const std::lock_guard lock(mutex_);
    return stats_;
  }

  void reset_peaks() {
    const std::lock_guard lock(mutex_);
    stats_.peak_allocated_bytes = stats_.allocated_bytes;
    stats_.peak_reserved_bytes = stats_.reserved_bytes;
  }

  void empty_cache() {
    const std::lock_guard lock(mutex_);
    while (!cache_.empty()) take_cached(cache_.begin());
  }

 private:
  [[noreturn]] static void refuse(std::size_t bytes) {
    throw Error(Errc::over_budget,
                concat("allocate: the system refused ", bytes,
                       " bytes of memory; ask for less or raise the process's limit"),
                ENOMEM);
  }

  static std::span<std::byte> from_heap(std::size_t bytes, std::size_t alignment) {
    void* start = nullptr;
    if (::posix_memalign(&start, std::max(alignment, sizeof(void*)), bytes) != 0) refuse(bytes);
    return {static_cast<std::byte*>(start), bytes};
  }

  Pages obtain_pages(std::size_t bytes, std::size_t alignment) {
    {
      const std::lock_guard lock(mutex_);
      const auto hit = std::find_if(cache_.begin(), cache_.end(), [&](const Pages& pages) {
        return pages.bytes().size() == bytes && is_aligned(pages.bytes().data(), alignment);
      });
      if (hit != cache_.end()) return take_cached(hit);
      for (std::size_t freed = 0; freed < bytes && !cache_.empty();) {
        freed += take_cached(cache_.begin()).bytes().size();
      }
    }
    return Pages(bytes, std::max(alignment, bytes < huge_page_bytes ? 1 : huge_page_bytes));
  }

  Pages take_cached(std::vector<Pages>::iterator entry) {
    Pages pages = std::move(*entry);
    cache_.erase(entry);
    stats_.reserved_bytes -= pages.bytes().size();
    return pages;
  }

  mutable std::mutex mutex_;
  MemoryStats stats_;
  std::vector<Pages> cache_;  // Oldest first.
  std::vector<std::span<std::byte>> pinned_;
};

using HostBuffer = OwnedBlock<HostAllocator, HostBlock>;

}  // namespace spillway::detail
