#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include <spillway/store/detail/host/address_space.hpp>

namespace spillway::detail {

/// Runs of whole pages, cut from large mappings that never total more than a limit.
///
/// In the usual case a run is a best fit in memory that is already mapped, so it lies on huge pages
/// and costs no system call or page fault. An arena alone could be too fragmented for a run that
/// the budget allows. Then `renew` trades the free scraps for one new mapping, which always works
/// and never moves a run.
///
/// Unmapping is slow, so calls only list it, and it counts as mapped until `finish_unmapping`.
class PageRuns {
 public:
  /// Told of memory after it is mapped, and before it is unmapped, which it may refuse by throwing.
  using Watcher = std::function<void(std::span<std::byte> memory, bool mapped)>;
  /// A watcher pins the memory, which makes it resident, and makes unmapping stall a device.
  void set_watcher(Watcher watcher) { watcher_ = std::move(watcher); }
  bool renewal_stalls() const { return watcher_ != nullptr; }

  std::size_t page() const { return page_; }
  std::size_t used_bytes() const { return used_bytes_; }
  std::size_t mapped_bytes() const { return used_bytes_ + free_.total_bytes() + unmapping_bytes_; }
  std::size_t free_bytes() const { return limit_bytes_ - used_bytes_; }
  /// Free memory that has been used, and so still has its pages.
  std::size_t spare_bytes() const { return mapped_bytes() - used_bytes_ - untouched_.bytes; }
  std::uint64_t remapped_bytes() const { return remapped_bytes_; }
  bool busy() const { return unmapping_bytes_ != 0; }

  /// A run, or null if there is no room for it in one piece.
  std::byte* take(std::size_t bytes) {
    if (free_.best_fit(bytes).bytes == 0) {
      if (busy() || limit_bytes_ - std::min(limit_bytes_, mapped_bytes()) < bytes) return nullptr;
      grow(bytes);
    }
    free_.promise_put_back();
    used_bytes_ += bytes;
    unwanted_bytes_ -= std::min(unwanted_bytes_, bytes);
    const Extent run = free_.take(free_.best_fit(bytes), bytes);
    if (overlaps_untouched(run)) {
      const std::uint64_t from = std::min(run.end(), untouched_.end());
      untouched_ = {from, untouched_.end() - from};
    }
    return address_of(run);
  }
  void give_back(std::byte* run, std::size_t bytes) noexcept {
    used_bytes_ -= bytes;
    free_.put_back(extent_of(run, bytes));
  }
  /// The free memory in one piece that giving back this run would leave there.
  std::size_t hole_after(std::byte* run, std::size_t bytes) const {
    return free_.joined_with(extent_of(run, bytes)).bytes;
  }

  /// Lets a later `take` of at most `free_bytes()` succeed, when one has found no run.
  void renew(std::size_t bytes) {
    if (refusal_) throw *std::exchange(refusal_, std::nullopt);
    if (busy()) return;
    // More than is needed, so that the next few runs fit too.
    const std::size_t room = limit_bytes_ - std::min(limit_bytes_, mapped_bytes());
    const std::size_t renewed = std::min(free_.total_bytes(), round_up(4 * bytes - room, page_));
    unmap(renewed);
    remapped_bytes_ += renewed;
  }

  /// If much of the free memory is in scraps, unmaps them, so that it comes back in one piece.
  void defragment() {
    const std::size_t scattered = free_.total_bytes() - free_.largest().bytes;
    if (scattered < std::max(huge_page_bytes, free_.total_bytes() / 8)) return;
    // Smaller ones serve small tensors, and each cut adds to the kernel's list of mappings.
    for (Extent scrap; (scrap = free_.best_fit(256_KiB)).bytes != 0;) {
      unmap_end(scrap, scrap.bytes);
      remapped_bytes_ += scrap.bytes;
    }
  }

  /// The new limit is at least `used_bytes()`.
  void set_limit(std::size_t bytes) {
    const std::size_t staying = used_bytes_ + free_.total_bytes();
    if (staying > bytes) unmap(round_up(staying - bytes, page_));
    limit_bytes_ = bytes;
  }

  /// Says that so much of the free memory is unlikely to be wanted again. Once that adds up, most
  /// of the free memory goes back to the system.
  void note_unwanted(std::size_t bytes) {
    unwanted_bytes_ += bytes;
    const std::size_t kept = round_up(std::max(8_MiB, used_bytes_ / 16), page_);
    if (unwanted_bytes_ < 2 * kept || free_.total_bytes() <= kept) return;
    unmap(free_.total_bytes() - kept);
    unwanted_bytes_ = kept;
  }
  void unmap_all_free() { unmap(free_.total_bytes()); }

  // What is listed to be unmapped ---------------------------------------------------------------

  struct Unmapping {
    Extent pages;
    std::optional<Error> failure{};
  };
  bool has_work() const { return !listed_.empty(); }
  std::vector<Unmapping> take_work() noexcept { return std::exchange(listed_, {}); }
  /// This alone needs no lock.
  void run_unmapping(std::vector<Unmapping>& work) noexcept {
    for (Unmapping& one : work) {
      on_failure([&] { space_.release(one.pages); },
                 [&](const Error& error) { one.failure = error; });
    }
  }
  void finish_unmapping(const std::vector<Unmapping>& work) noexcept {
    for (const auto& [pages, failure] : work) {
      unmapping_bytes_ -= pages.bytes;
      if (!failure) continue;
      refusal_ = failure;
      on_failure([this, kept = pages] { add_free(kept); }, [](const Error&) {});
    }
  }

 private:
  /// Pages that are never touched cost nothing, so mappings are generous.
  static constexpr std::size_t growth_bytes = 1_GiB;

  static Extent extent_of(std::byte* run, std::size_t bytes) {
    return {reinterpret_cast<std::uintptr_t>(run), bytes};
  }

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
    add_free(pages);
    if (!watcher_) untouched_ = pages;
  }
  bool overlaps_untouched(Extent pages) const {
    return pages.offset < untouched_.end() && untouched_.offset < pages.end();
  }

  /// If it throws, the pages are lost until the end, but they are not resident.
  void add_free(Extent pages) {
    if (watcher_) watcher_({address_of(pages), pages.bytes}, true);
    free_.insert(pages);
  }

  void unmap(std::size_t bytes) {
    while (bytes != 0) {
      const Extent scrap = free_.smallest();
      const std::size_t cut = std::min<std::size_t>(bytes, scrap.bytes);
      unmap_end(scrap, cut);
      bytes -= cut;
    }
  }

  void unmap_end(Extent scrap, std::size_t bytes) {
    const Extent end{scrap.end() - bytes, bytes};
    if (listed_.size() == listed_.capacity()) listed_.reserve(2 * listed_.size() + 8);
    if (watcher_) watcher_({address_of(end), bytes}, false);
    free_.erase(end);
    if (overlaps_untouched(end))
      untouched_.bytes = end.offset - std::min(end.offset, untouched_.offset);
    listed_.push_back({end});
    unmapping_bytes_ += bytes;
  }

  std::size_t page_ = page_bytes();
  std::size_t limit_bytes_ = 0;
  std::size_t used_bytes_ = 0;
  std::size_t unmapping_bytes_ = 0;
  std::size_t unwanted_bytes_ = 0;
  std::uint64_t remapped_bytes_ = 0;
  AddressSpace space_;
  ExtentSet free_;
  Extent untouched_;  ///< What is left of the latest mapping. It lies within one free extent.
  std::vector<Unmapping> listed_;
  std::optional<Error> refusal_;
  Watcher watcher_;
};

}  // namespace spillway::detail
