#pragma once

#include <algorithm>
#include <memory>

#include <spillway/core/detail/extent_set.hpp>
#include <spillway/io/detail/file.hpp>
#include <spillway/io/detail/out_of_memory.hpp>

namespace spillway::detail {

/// The room in one swap file. Extents are cut one after another from long runs, so that what is
/// written together can share a request.
class SwapFile {
 public:
  SwapFile(std::shared_ptr<File> file, std::size_t alignment)
      : file_(std::move(file)), alignment_(alignment) {
    unclaimed_.insert({0, std::uint64_t{1} << 62});
  }

  File& file() const { return *file_; }
  std::uint64_t claimed_bytes() const { return claimed_bytes_; }
  std::uint64_t free_bytes() const { return free_.total_bytes() + run_.bytes + returned_.bytes; }
  /// The errno with which the file last refused to grow, or 0 if it was the quota.
  int refusal() const { return refusal_; }

  /// Up to `bytes` of room, or none. `expected_bytes` are about to be asked for in all, and the
  /// file may grow by at most `quota_bytes`.
  Extent take(std::uint64_t bytes, std::uint64_t expected_bytes, std::uint64_t quota_bytes) {
    if (run_.bytes == 0) {
      merge(returned_);
      // Scraps are left to merge with their neighbours, until they add up.
      const bool scraps = free_.largest().bytes < 1_MiB && free_bytes() <= claimed_bytes_ / 8;
      if (scraps) grow(expected_bytes, quota_bytes);
      run_ = free_.take(free_.largest());
    }
    const Extent taken{run_.offset, std::min(bytes, run_.bytes)};
    run_ = {taken.end(), run_.bytes - taken.bytes};
    return taken;
  }

  /// What was written together is mostly freed together, and is then merged only once.
  void give_back(Extent extent) {
    if (extent.offset != returned_.end()) {
      merge(returned_);
      returned_.offset = extent.offset;
    }
    returned_.bytes += extent.bytes;
  }

  /// Returns disk blocks to the file system once much of the file is free.
  void trim() {
    const std::uint64_t used = claimed_bytes_ - free_bytes();
    const std::uint64_t slack = std::max<std::uint64_t>(64_MiB, used / 2);
    if (free_bytes() <= slack) return;
    merge(run_);
    merge(returned_);
    while (free_bytes() > slack / 2) {
      const Extent largest = free_.largest();
      if (!file_->deallocate(largest)) return;
      unclaimed_.insert(free_.take(largest));
      claimed_bytes_ -= largest.bytes;
    }
  }

 private:
  /// Moves `extent` to the free set. With no memory to record it, its room is lost.
  void merge(Extent& extent) {
    with_memory([&] { free_.insert(std::exchange(extent, {})); });
  }

  /// Claims blocks in large steps, because each waits for the file's transfers to drain.
  void grow(std::uint64_t expected_bytes, std::uint64_t quota_bytes) {
    const std::uint64_t step = std::clamp<std::uint64_t>(claimed_bytes_ / 4, 4_MiB, 1_GiB);
    std::uint64_t bytes =
        std::min(round_up(std::max(expected_bytes, step), alignment_), quota_bytes);
    refusal_ = 0;
    for (; (bytes = round_down(bytes, alignment_)) != 0; bytes /= 2) {
      const Extent hole = unclaimed_.best_fit(bytes);
      refusal_ = file_->allocate({hole.offset, bytes});
      if (refusal_ != 0) continue;
      free_.insert({hole.offset, bytes});
      claimed_bytes_ += unclaimed_.take(hole, bytes).bytes;
      return;
    }
  }

  std::shared_ptr<File> file_;
  std::size_t alignment_;
  ExtentSet unclaimed_;
  ExtentSet free_;
  Extent run_;
  Extent returned_;
  std::uint64_t claimed_bytes_ = 0;
  int refusal_ = 0;
};

}  // namespace spillway::detail
