#pragma once

#include <algorithm>
#include <filesystem>
#include <memory>
#include <mutex>
#include <vector>

#include <spillway/core/detail/checksum.hpp>
#include <spillway/io/detail/transfer_queue.hpp>
#include <spillway/swap/detail/swap_file.hpp>

namespace spillway::detail {

/// The most that one checksum covers, and so the most that a partial read moves in vain at each
/// end.
constexpr std::size_t chunk_bytes_for(std::size_t staging_bytes, std::size_t alignment) {
  const std::size_t usual = round_up(64_KiB, alignment);
  if (staging_bytes == 0) return usual;
  return std::clamp<std::size_t>(round_down(staging_bytes / 2, alignment), alignment, usual);
}

/// Nameless values in swap files. A value is written once, to room of its own, so a failed write
/// harms no other. Thread-safe.
class SwapSpace {
  struct Chunk {
    std::uint64_t start;   ///< In the value.
    std::uint64_t offset;  ///< In the file.
    std::uint64_t checksum;
    std::uint32_t bytes;
    std::uint32_t file;
  };

 public:
  /// Its room is free again when the last owner lets go, which jobs on it are too.
  class Value {
   public:
    Value(SwapSpace& space, std::size_t bytes) : space_(space), bytes_(bytes) {}
    Value(const Value&) = delete;
    Value& operator=(const Value&) = delete;
    ~Value() { space_.give_back(chunks_); }

    std::size_t bytes() const { return bytes_; }

   private:
    friend SwapSpace;
    SwapSpace& space_;
    std::size_t bytes_;
    OneOrMore<Chunk> chunks_;
  };
  using ValuePtr = std::shared_ptr<Value>;

  SwapSpace(TransferQueue& queue, const std::vector<std::filesystem::path>& dirs,
            std::uint64_t quota_bytes)
      : limits_(queue.limits()), quota_bytes_(quota_bytes) {
    files_.reserve(dirs.size());
    for (const std::filesystem::path& dir : dirs) {
      if (dir.empty()) fail(Errc::invalid_argument, "the path of a swap folder is empty");
      files_.emplace_back(queue.open(dir, File::Mode::swap), limits_.alignment);
    }
  }

  bool has_files() const { return !files_.empty(); }

  /// Gives a new value its room. Throws `no_space` if the drives or the quota have too little.
  void allocate(Value& value) {
    const std::size_t bytes = value.bytes();
    value.chunks_.reserve((bytes + limits_.staged_bytes - 1) / limits_.staged_bytes);
    try {
      const auto lock = lock_briefly(mutex_);
      for (std::size_t start = 0; start < bytes;) {
        const Extent extent = take(round_up(bytes - start, limits_.alignment));
        const auto size = static_cast<std::uint32_t>(std::min(extent.bytes, bytes - start));
        value.chunks_.push_back({start, extent.offset, 0, size, current_file_});
        start += size;
      }
    } catch (...) {
      give_back(std::exchange(value.chunks_, {}));
      throw;
    }
  }

  /// Makes `job` store `source` as `value`. With `padded`, the memory up to the next multiple of
  /// the alignment may be used too, which saves a copy.
  void plan_write(Job& job, const ValuePtr& value, std::span<const std::byte> source,
                  bool padded = false) const {
    cover(job, value, 0, as_source(source), padded);
    job.inspect = [chunks = value->chunks_.begin()](const Part& part) {
      chunks[part.item].checksum = checksum(part.data);
    };
  }

  /// Makes `job`, which `gathers`, store a value of one chunk from staging. Call `seal` on its
  /// part.
  void plan_gathered_write(Job& job, const Value& value) const {
    const Chunk& chunk = value.chunks_[0];
    job.parts.push_back({.file = &files_[chunk.file].file(),
                         .window = {chunk.offset, round_up(chunk.bytes, limits_.alignment)}});
  }
  /// Takes the checksum of a part that is being written from its `memory`.
  static void seal(Value& value, const Part& part) {
    Chunk& chunk = value.chunks_[part.item];
    chunk.checksum = checksum({part.memory, chunk.bytes});
  }

  /// Copies a part of a planned write to its staging, and takes its checksum.
  static void stage(Value& value, const Part& part) {
    part.copy_to_staging();
    value.chunks_[part.item].checksum = checksum(part.data);  // The copy has left it in the cache.
  }

  /// Makes `job` read and verify a stretch of `value`. It may start once the write has ended.
  void plan_read(Job& job, const ValuePtr& value, std::uint64_t start,
                 std::span<std::byte> destination, bool padded = false) const {
    cover(job, value, start, destination, padded);
    job.inspect = [read = value.get()](const Part& part) { verify(*read, part); };
  }
  static void verify(const Value& value, const Part& part) {
    const Chunk& chunk = value.chunks_[part.item];
    if (checksum({part.memory, chunk.bytes}) == chunk.checksum) return;
    fail(Errc::corrupt, "bytes ", chunk.start, " to ", chunk.start + chunk.bytes,
         " do not match their checksum in ", part.file->name(),
         "; the drive lost or changed them, so check it");
  }

  void trim() {
    const std::lock_guard lock(mutex_);
    for (SwapFile& file : files_) file.trim();
  }

  std::uint64_t disk_bytes() const {
    const std::lock_guard lock(mutex_);
    return claimed_bytes();
  }

 private:
  std::uint64_t claimed_bytes() const {
    std::uint64_t bytes = 0;
    for (const SwapFile& file : files_) bytes += file.claimed_bytes();
    return bytes;
  }

  /// Room for the next chunk. Files take turns, a request's worth each, and a full one is passed.
  Extent take(std::uint64_t expected_bytes) {
    const std::uint64_t wanted = std::min<std::uint64_t>(expected_bytes, limits_.staged_bytes);
    int refusal = 0;
    for (std::size_t tried = 0; tried < files_.size(); ++tried) {
      if (tried != 0 || stripe_bytes_ >= limits_.direct_bytes) {
        current_file_ = static_cast<std::uint32_t>((current_file_ + 1) % files_.size());
        stripe_bytes_ = 0;
      }
      SwapFile& file = files_[current_file_];
      const Extent extent =
          file.take(wanted, expected_bytes / files_.size(), quota_bytes_ - claimed_bytes());
      stripe_bytes_ += extent.bytes;
      if (extent.bytes != 0) return extent;
      if (file.refusal() != 0) refusal = file.refusal();
    }
    if (refusal != 0) {
      throw os_failure(refusal, concat("cannot add ", format_bytes(expected_bytes), " to ",
                                       files_[current_file_].file().name()));
    }
    fail(Errc::no_space, "another ", format_bytes(expected_bytes), " would pass the disk quota of ",
         format_bytes(quota_bytes_), "; erase tensors or raise disk_quota_bytes");
  }

  void give_back(const OneOrMore<Chunk>& chunks) {
    const auto lock = lock_briefly(mutex_);
    Extent run;
    for (std::size_t i = 0; i < chunks.size(); ++i) {
      if (run.bytes == 0) run.offset = chunks[i].offset;
      run.bytes += round_up(chunks[i].bytes, limits_.alignment);
      const bool goes_on = i + 1 < chunks.size() && chunks[i + 1].file == chunks[i].file &&
                           chunks[i + 1].offset == run.end();
      if (!goes_on) files_[chunks[i].file].give_back(std::exchange(run, {}));
    }
  }

  /// Adds a part for each chunk that `data`, which lies at `start` in the value, touches.
  void cover(Job& job, const ValuePtr& value, std::uint64_t start, std::span<std::byte> data,
             bool padded) const {
    job.owner = value;
    job.parts.reserve((data.size() + limits_.staged_bytes - 1) / limits_.staged_bytes);
    const OneOrMore<Chunk>& chunks = value->chunks_;
    const Chunk* chunk = std::partition_point(
        chunks.begin(), chunks.end(), [&](const Chunk& c) { return c.start + c.bytes <= start; });
    for (; !data.empty(); ++chunk) {
      const std::size_t skip = start - chunk->start;
      const std::size_t bytes = std::min(data.size(), chunk->bytes - skip);
      const std::uint64_t window_bytes = round_up(chunk->bytes, limits_.alignment);
      const bool in_place = bytes == chunk->bytes && (padded || bytes == window_bytes) &&
                            is_aligned(data.data(), limits_.alignment);
      job.parts.push_back({.file = &files_[chunk->file].file(),
                           .window = {chunk->offset, window_bytes},
                           .skip = skip,
                           .data = data.first(bytes),
                           .memory = in_place ? data.data() : nullptr,
                           .whole_window = true,
                           .item = static_cast<std::size_t>(chunk - chunks.begin())});
      data = data.subspan(bytes);
      start += bytes;
    }
  }

  PartLimits limits_;
  std::uint64_t quota_bytes_;
  mutable std::mutex mutex_;
  std::vector<SwapFile> files_;
  std::uint32_t current_file_ = 0;
  std::uint64_t stripe_bytes_ = 0;
};

}  // namespace spillway::detail
