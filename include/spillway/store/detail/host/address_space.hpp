#pragma once

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <mutex>

#include <spillway/core/detail/extent_set.hpp>
#include <spillway/core/detail/pages.hpp>
#include <spillway/io/detail/out_of_memory.hpp>

namespace spillway::detail {

inline std::byte* address_of(Extent extent) {
  return reinterpret_cast<std::byte*>(extent.offset);  // NOLINT(performance-no-int-to-ptr)
}

/// Gets pages from the kernel and returns them in any pieces, in a bounded number of mappings.
///
/// A process may have only about 65,000 mappings, and a hole cut into one makes two. So once there
/// are many, a hole loses its pages but keeps its addresses, which later requests use again.
/// Thread-safe.
class AddressSpace {
 public:
  static constexpr std::size_t most_cuts = 4096;

  AddressSpace() = default;
  AddressSpace(const AddressSpace&) = delete;
  AddressSpace& operator=(const AddressSpace&) = delete;
  ~AddressSpace() {
    for (Extent next; (next = mappings_.take(mappings_.largest())).bytes != 0;) {
      ::munmap(address_of(next), next.bytes);
    }
  }

  Extent map(std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    if (mappings_.size() < most_cuts) return add_mapping(bytes);
    if (vacant_.best_fit(bytes).bytes == 0) {
      const Extent more = add_mapping(std::max(bytes, shared_mapping_bytes));
      if (more.bytes == bytes) return more;
      forbid_huge_pages(more);
      vacant_.insert(more);
    }
    return vacant_.take(vacant_.best_fit(bytes), bytes);
  }

  /// Nothing of `pages` is resident afterwards. If it throws, they are still the caller's.
  void release(Extent pages) {
    const std::lock_guard lock(mutex_);
    split_huge_pages_at_ends(pages);
    vacant_.insert(pages);
    const Extent hole = vacant_.around(pages.offset);
    const Extent mapping = mappings_.around(pages.offset);
    if ((mappings_.size() < most_cuts || hole == mapping) && unmap(hole)) return;
    forbid_huge_pages(mapping);
    // Locked pages can only be unmapped.
    if (::madvise(address_of(pages), pages.bytes, MADV_DONTNEED) == 0 || unmap(hole)) return;
    vacant_.erase(pages);
    throw Error(Errc::over_budget,
                "the system would not take memory back; raise the sysctl vm.max_map_count", ENOMEM);
  }

 private:
  static constexpr std::size_t shared_mapping_bytes = 64_MiB;

  /// The part of a huge page that is unmapped stays charged to the process until memory runs short,
  /// unless the page has been split. Advice on a part of one does that.
  static void split_huge_pages_at_ends([[maybe_unused]] Extent pages) {
#ifdef MADV_COLD
    const std::size_t page = page_bytes();
    if (pages.offset % huge_page_bytes != 0) ::madvise(address_of(pages), page, MADV_COLD);
    if (pages.end() % huge_page_bytes != 0)
      ::madvise(address_of(pages) + pages.bytes - page, page, MADV_COLD);
#endif
  }

  /// Or the kernel would fill the holes again, to make them.
  static void forbid_huge_pages(Extent mapping) {
    ::madvise(address_of(mapping), mapping.bytes, MADV_NOHUGEPAGE);
  }

  Extent add_mapping(std::size_t bytes) {
    const Extent mapping{reinterpret_cast<std::uintptr_t>(map_pages(bytes)), bytes};
    keep_from_children({address_of(mapping), bytes});
    try {
      mappings_.insert(mapping);
    } catch (...) {
      ::munmap(address_of(mapping), bytes);
      throw;
    }
    return mapping;
  }

  bool unmap(Extent hole) {
    if (!with_memory([&] { mappings_.erase(hole); })) return false;
    if (::munmap(address_of(hole), hole.bytes) != 0) {
      mappings_.insert(hole);
      return false;
    }
    vacant_.take(hole);
    return true;
  }

  std::mutex mutex_;
  ExtentSet mappings_;
  ExtentSet vacant_;  ///< Mapped, with no pages and no owner.
};

}  // namespace spillway::detail
