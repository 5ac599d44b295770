// The files that tensors are attached to: which version each is, and what vouches for its bytes.
#pragma once

#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include <spillway/core/detail/checksum.hpp>
#include <spillway/io/detail/cached_pages.hpp>
#include <spillway/io/detail/transfer_queue.hpp>
#include <spillway/store/detail/host/file_facts.hpp>
#include <spillway/store/detail/tier/range.hpp>

namespace spillway::detail {

/// One version of a file. It stays open while descriptors are plentiful, and is otherwise opened
/// for each read. Thread-safe.
class AttachedFile {
 public:
  AttachedFile(const std::filesystem::path& path, std::shared_ptr<File> file,
               std::shared_ptr<const FileFacts> facts)
      : name_(file->name()), facts_(std::move(facts)), verified_(facts_->sums.size()) {
    std::error_code gone;
    path_ = std::filesystem::canonical(path, gone);
    // A new descriptor is the lowest that is free, so its number shows how many the process has.
    rlimit limit{};
    ::getrlimit(RLIMIT_NOFILE, &limit);
    if (!gone && static_cast<rlim_t>(file->fd()) >= limit.rlim_cur / 2) return;
    cached_pages_.emplace(*file);
    keep(std::move(file));
  }

  const std::string& name() const { return name_; }
  std::uint64_t size_bytes() const { return facts_->version.bytes; }
  bool stays_open() const { return stays_open_; }
  bool lies_under(const std::filesystem::path& path) const {
    return std::mismatch(path.begin(), path.end(), path_.begin(), path_.end()).first == path.end();
  }

  std::shared_ptr<File> open(TransferQueue& queue, bool for_good = false) {
    const std::lock_guard lock(mutex_);
    std::shared_ptr<File> file = opened_.lock();
    if (!file) {
      file = queue.open(path_, File::Mode::read);
      check_unchanged(*file);
      opened_ = file;
    }
    if (for_good) keep(file);
    return file;
  }

  /// A buffered file, if these bytes are all in the page cache and may be taken from there.
  std::shared_ptr<File> open_cached(Extent bytes, DirectIo policy) {
    if (policy == DirectIo::require || !cached_pages_ || !cached_pages_->holds(bytes))
      return nullptr;
    const std::lock_guard lock(mutex_);
    std::shared_ptr<File> file = buffered_.lock();
    if (file) return file;
    on_failure([&] { buffered_ = file = std::make_shared<File>(*kept_, File::ThroughCache()); },
               [](const Error&) {});  // The drive has them too.
    return file;
  }

  void check_unchanged(const File& file) const {
    if (file.version() == facts_->version) return;
    fail(Errc::io, name_, " has been changed or replaced since it was attached; attach it again");
  }

  /// Checks the chunks that `read`, which is now at `memory`, touches, unless they have passed
  /// before. Only the I/O thread calls this.
  void verify(const File& file, Extent read, const std::byte* memory) {
    const auto& checked = facts_->checked;
    const std::uint64_t step = facts_->chunk_bytes;
    auto run = std::partition_point(checked.begin(), checked.end(), [&](const auto& one) {
      return one.bytes.end() <= read.offset;
    });
    for (; run != checked.end() && run->bytes.offset < read.end(); ++run) {
      const Extent shared = overlap_of(read, run->bytes);
      for (std::uint64_t i = (shared.offset - run->bytes.offset) / step;
           run->bytes.offset + i * step < shared.end(); ++i) {
        if (verified_[run->first_sum + i]) continue;
        const Extent chunk = overlap_of({run->bytes.offset + i * step, step}, run->bytes);
        const std::uint64_t sum =
            overlap_of(chunk, read) == chunk
                ? checksum({memory + (chunk.offset - read.offset), chunk.bytes})
                : checksum_in_file(file, chunk);
        if (sum != facts_->sums[run->first_sum + i]) {
          fail(Errc::corrupt, "bytes ", chunk.offset, " to ", chunk.end(), " of ", name_,
               " do not match their checksum; the checkpoint is damaged, so use another");
        }
        verified_[run->first_sum + i] = true;
      }
    }
  }

 private:
  void keep(std::shared_ptr<File> file) {
    opened_ = kept_ = std::move(file);
    stays_open_ = true;
  }

  /// For a chunk at the edge of a read, which is only partly in memory.
  std::uint64_t checksum_in_file(const File& file, Extent chunk) const {
    alignas(store_alignment) std::array<std::byte, 68_KiB> buffer;  // NOLINT(*-member-init)
    xxhash::State state{};
    xxhash::reset(state);
    for (std::uint64_t at = chunk.offset; at < chunk.end();) {
      const std::uint64_t start = round_down(at, store_alignment);
      const ssize_t got =
          ::pread(file.fd(), buffer.data(), buffer.size(), static_cast<off_t>(start));
      if (got < 0 && errno == EINTR) continue;
      const std::uint64_t end =
          std::min(chunk.end(), start + static_cast<std::uint64_t>(std::max<ssize_t>(got, 0)));
      if (end <= at) throw os_failure(got < 0 ? errno : EIO, concat("cannot read ", name_));
      xxhash::update(state, &buffer[at - start], end - at);
      at = end;
    }
    return xxhash::digest(state);
  }

  std::string name_;
  std::filesystem::path path_;
  std::shared_ptr<const FileFacts> facts_;
  std::vector<bool> verified_;
  std::mutex mutex_;
  std::shared_ptr<File> kept_;
  std::weak_ptr<File> opened_;
  std::weak_ptr<File> buffered_;
  std::optional<CachedPages> cached_pages_;
  std::atomic<bool> stays_open_ = false;
};

/// Lets the tensors in one version of a file share it. Thread-safe.
class AttachedFiles {
 public:
  explicit AttachedFiles(TransferQueue& queue) : queue_(queue) {}

  /// With `facts`, it is that version of the file or an error.
  std::shared_ptr<AttachedFile> open(const std::filesystem::path& path,
                                     std::shared_ptr<const FileFacts> facts) {
    const bool has_sums = facts && !facts->sums.empty();
    struct stat status{};
    if (!facts) check_call(::stat(path.c_str(), &status) == 0, "open", path);
    FileVersion version = facts ? facts->version : FileVersion::of(status);
    const std::lock_guard lock(mutex_);
    if (const auto found = known_.find(key_of(version, has_sums)); found != known_.end()) {
      if (auto file = found->second.lock()) return file;
    }
    std::shared_ptr<File> file = queue_.open(path, File::Mode::read);
    if (facts && file->version() != version) {
      fail(Errc::io, file->name(),
           " was changed or replaced while it was being attached; try again");
    }
    if (!facts) facts = std::make_shared<const FileFacts>(FileFacts{version = file->version()});
    if (known_.size() >= next_tidy_) {
      std::erase_if(known_, [](const auto& one) { return one.second.expired(); });
      next_tidy_ = 2 * known_.size() + 16;
    }
    auto attached = std::make_shared<AttachedFile>(path, std::move(file), std::move(facts));
    known_[key_of(version, has_sums)] = attached;
    return attached;
  }

  /// Opens for good each file that is `path` or lies under it.
  void keep_open(const std::filesystem::path& path) {
    std::error_code absent;
    const std::filesystem::path real = std::filesystem::canonical(path, absent);
    const std::lock_guard lock(mutex_);
    for (const auto& [key, weak] : known_) {
      const auto file = weak.lock();
      if (!absent && file && !file->stays_open() && file->lies_under(real))
        file->open(queue_, true);
    }
  }

 private:
  using Key = std::array<std::uint64_t, 5>;
  static Key key_of(const FileVersion& version, bool has_sums) {
    return {version.device, version.inode, version.bytes,
            static_cast<std::uint64_t>(version.changed_nanoseconds), has_sums ? 1U : 0U};
  }

  TransferQueue& queue_;
  std::mutex mutex_;
  std::map<Key, std::weak_ptr<AttachedFile>> known_;
  std::size_t next_tidy_ = 0;
};

}  // namespace spillway::detail
