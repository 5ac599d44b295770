#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>

#include <spillway/store/detail/address_space.hpp>

namespace spillway::detail {

/// Blocks of whole pages, cut from large mappings that never total more than a limit.
///
/// In the usual case a block is a best fit in memory that is already mapped, so it lies on huge
/// pages and costs no system call or page fault. An arena alone could be too fragmented for a block
/// that the budget allows. Then `remap` trades the free scraps for one new mapping, which always
/// works and never moves a block.
template <class = Lazy>
class BasicHostPool {
 public:
  explicit BasicHostPool(std::size_t limit_bytes) : limit_bytes_(limit_bytes) {}
  BasicHostPool(const BasicHostPool&) = delete;
  BasicHostPool& operator=(const BasicHostPool&) = delete;
  ~BasicHostPool() { space_.close(free_); }

  /// Told of memory after it is mapped, and before it is unmapped, which it may refuse by throwing.
  using Watcher = std::function<void(std::span<std::byte> memory, bool mapped)>;
  /// A watcher pins the memory, which makes it resident, and makes unmapping stall a device.
  void set_watcher(Watcher watcher) { watcher_ = std::move(watcher); }
  bool remap_is_dear() const { return watcher_ != nullptr; }

  std::size_t page() const { return page_; }
  std::size_t used_bytes() const { return used_bytes_; }
  std::size_t mapped_bytes() const { return used_bytes_ + free_.total_bytes(); }
  std::size_t free_bytes() const { return limit_bytes_ - used_bytes_; }
  std::uint64_t remapped_bytes() const { return remapped_bytes_; }

  /// A block, or null if there is no room for it in one piece.
  std::byte* take(std::size_t bytes) {
    if (free_.best_fit(bytes).bytes == 0) {
      if (limit_bytes_ - mapped_bytes() < bytes) return nullptr;
      trim();
      grow(bytes);
    }
    used_bytes_ += bytes;
    return address_of(free_.take(free_.best_fit(bytes), bytes));
  }

  /// A block of at most `free_bytes()`, when `take` found none.
  std::byte* remap(std::size_t bytes) {
    // More than is needed, so that the next few blocks fit too.
    const std::size_t room = limit_bytes_ - mapped_bytes();
    const std::size_t renewed = std::min(free_.total_bytes(), round_up(4 * bytes - room, page_));
    unmap(renewed);
    remapped_bytes_ += renewed;
    return take(bytes);
  }

  /// If much of the free memory is in scraps, unmaps them, so that it comes back in one piece.
  void join_free() {
    const std::size_t scattered = free_.total_bytes() - free_.largest().bytes;
    if (scattered < std::max(huge_page_bytes, free_.total_bytes() / 8)) return;
    // Smaller ones serve small tensors, and each cut adds to the kernel's list of mappings.
    for (Extent scrap; (scrap = free_.best_fit(256_KiB)).bytes != 0;) {
      unmap_end(scrap, scrap.bytes);
      remapped_bytes_ += scrap.bytes;
    }
  }

  void give_back(std::byte* block, std::size_t bytes) {
    used_bytes_ -= bytes;
    free_.insert({reinterpret_cast<std::uintptr_t>(block), bytes});
  }

  /// The new limit is at least `used_bytes()`.
  void set_limit(std::size_t bytes) {
    if (mapped_bytes() > bytes) unmap(round_up(mapped_bytes() - bytes, page_));
    limit_bytes_ = bytes;
  }

  /// Returns free memory to the system once there is a great deal of it.
  void trim() {
    const std::size_t kept = round_up(std::max(growth_bytes, used_bytes_ / 2), page_);
    if (free_.total_bytes() > kept && !remap_is_dear()) unmap(free_.total_bytes() - kept);
  }

 private:
  /// Pages that are never touched cost nothing, so mappings are generous.
  static constexpr std::size_t growth_bytes = 1_GiB;

  void grow(std::size_t least_bytes) {
    const std::size_t step =
        watcher_ ? std::clamp<std::size_t>(mapped_bytes(), 32_MiB, 256_MiB) : growth_bytes;
    std::size_t bytes =
        std::min(std::max(least_bytes, step), round_down(limit_bytes_ - mapped_bytes(), page_));
    // A tail of small pages would slow each transfer that lands on it, so it waits until needed.
    if (bytes >= 8 * huge_page_bytes) {
      bytes = std::max(least_bytes, round_down(bytes, huge_page_bytes));
    }
    Extent pages;
    while (pages.bytes == 0) {
      try {
        pages = space_.map(bytes);
      } catch (const Error&) {  // Address space can be limited too.
        if (bytes == least_bytes) throw;
        bytes = std::max(least_bytes, round_down(bytes / 4, page_));
      }
    }
    free_.insert(pages);
    if (watcher_) watcher_({address_of(pages), bytes}, true);
  }

  void unmap(std::size_t bytes) {
    while (bytes != 0) {
      const Extent scrap = free_.smallest();
      const std::size_t cut = std::min(bytes, scrap.bytes);
      unmap_end(scrap, cut);
      bytes -= cut;
    }
  }

  void unmap_end(Extent scrap, std::size_t bytes) {
    const Extent end{scrap.end() - bytes, bytes};
    if (watcher_) watcher_({address_of(end), bytes}, false);
    try {
      space_.release(end);
    } catch (...) {
      if (watcher_) watcher_({address_of(end), bytes}, true);
      throw;
    }
    free_.erase(end);
  }

  std::size_t page_ = page_bytes();
  std::size_t limit_bytes_;
  std::size_t used_bytes_ = 0;
  std::uint64_t remapped_bytes_ = 0;
  AddressSpace space_;
  ExtentSet free_;
  Watcher watcher_;
};
using HostPool = BasicHostPool<>;

}  // namespace spillway::detail
