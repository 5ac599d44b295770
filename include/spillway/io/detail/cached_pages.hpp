#pragma once

#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>

#include <spillway/core/detail/pages.hpp>
#include <spillway/io/detail/file.hpp>

namespace spillway::detail {

/// Tells which parts of a file are in the page cache, through a mapping that is never touched.
/// Linux tells only a user who owns the file or may write it. For others, nothing is there.
class CachedPages {
 public:
  explicit CachedPages(const File& file) : file_bytes_(file.size_bytes()) {
    rlimit addresses{};
    if (::getrlimit(RLIMIT_AS, &addresses) != 0 || addresses.rlim_cur != RLIM_INFINITY) return;
    void* const start = ::mmap(nullptr, mapped_bytes(), PROT_NONE, MAP_SHARED, file.fd(), 0);
    if (start == MAP_FAILED) return;
    start_ = static_cast<std::byte*>(start);
    is_told_ = !has_all({mapped_bytes() - page_, 1});
  }
  CachedPages(const CachedPages&) = delete;
  CachedPages& operator=(const CachedPages&) = delete;
  ~CachedPages() {
    if (start_ != nullptr) ::munmap(start_, mapped_bytes());
  }

  /// Whether a buffered read of `bytes` would add nothing to the cache.
  bool holds(Extent bytes) const {
    // Near the end of what is cached, a read can wake the read-ahead of whoever put it there.
    const Extent beyond{std::min(bytes.end() + read_ahead_bytes, file_bytes_) - 1, 1};
    return is_told_ && has_all({bytes.offset, 1}) && has_all(beyond) && has_all(bytes);
  }

 private:
  static constexpr std::uint64_t read_ahead_bytes = 16_MiB;

  /// Its last page lies well past the file's end, so only a kernel that does not tell reports it.
  std::size_t mapped_bytes() const { return round_up(file_bytes_, page_) + read_ahead_bytes; }

  bool has_all(Extent bytes) const {
    std::array<unsigned char, 1024> pages;  // NOLINT(*-member-init)
    for (std::uint64_t at = round_down(bytes.offset, page_); at < bytes.end();) {
      const std::size_t count = std::min(pages.size(), (bytes.end() - at - 1) / page_ + 1);
      if (::mincore(start_ + at, count * page_, pages.data()) != 0) return false;
      const auto absent = [](unsigned char page) { return (page & 1) == 0; };
      if (std::any_of(pages.data(), pages.data() + count, absent)) return false;
      at += count * page_;
    }
    return true;
  }

  std::size_t page_ = page_bytes();
  std::uint64_t file_bytes_;
  std::byte* start_ = nullptr;
  bool is_told_ = false;
};

}  // namespace spillway::detail
