#pragma once

#include <random>

#include <spillway/checkpoint/detail/series.hpp>
#include <spillway/io/detail/file_lock.hpp>

namespace spillway::detail {

/// The next checkpoint of a series. Files are written and synced in `folder()`, by any number of
/// processes, and appear together at `commit`. Without that they are removed.
class PendingCheckpoint {
 public:
  explicit PendingCheckpoint(std::filesystem::path series)
      : series_((make_folders(series), std::move(series))),
        lock_(series_ / ".checkpoint-lock",
              "another save is writing there; wait for it, or save elsewhere") {
    for (const std::string& name : names_in(series_)) {
      if (name.starts_with(retired) || (name.starts_with(partial) && lock_.is_real())) {
        clear(series_ / name);
      }
    }
    check_call(::mkdir(folder_.c_str(), 0777) == 0, "create the folder", folder_);
  }
  PendingCheckpoint(const PendingCheckpoint&) = delete;
  PendingCheckpoint& operator=(const PendingCheckpoint&) = delete;
  ~PendingCheckpoint() {
    if (::getpid() == owner_) clear(folder_);
  }

  const std::filesystem::path& folder() const { return folder_; }

  void write_manifest(std::string_view text) const {
    File file(folder_ / Manifest::file_name, File::Mode::create, DirectIo::never);
    file.write(0, std::as_bytes(std::span(text)));
    file.sync_with_metadata();
  }

  /// Returns the checkpoint's name, once it is durable, and then leaves the newest `keep`.
  std::string commit(std::size_t keep) {
    sync_folder(folder_);
    const std::vector<std::uint64_t> older = checkpoint_numbers(names_in(series_));
    std::string name = checkpoint_name(older.empty() ? 1 : older.front() + 1);
    const std::filesystem::path path = series_ / name;
    check_call(::rename(folder_.c_str(), path.c_str()) == 0, "create", path);
    try {
      sync_folder(series_);
    } catch (const Error&) {
      ::rename(path.c_str(), folder_.c_str());  // It may not last, so it must displace none.
      throw;
    }
    if (older.size() >= keep) prune(older, keep - 1);
    return name;
  }

 private:
  static constexpr std::string_view partial = ".checkpoint-partial";
  static constexpr std::string_view retired = ".checkpoint-retired";

  /// Never one that was used before: another machine may remember what that led to.
  std::filesystem::path fresh(std::string_view prefix) const {
    std::random_device random;
    return series_ / concat(prefix, '-', to_hex(std::uint64_t{random()} << 32 | random()));
  }

  /// Only a whole checkpoint proves that its files are ours. What stays is left to the next save.
  void prune(const std::vector<std::uint64_t>& older, std::size_t keep) const {
    for (const std::uint64_t number : older) {
      try {
        const std::filesystem::path path = series_ / checkpoint_name(number);
        const Manifest manifest = read_whole_manifest(path);
        if (keep != 0) {
          --keep;
        } else if (is_plain_folder(path)) {
          retire(path, manifest);
        }
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
      }
    }
  }

  /// It loses its name first, so that it is never seen in part, unless it holds others' files too.
  void retire(const std::filesystem::path& checkpoint, const Manifest& manifest) const {
    if (names_in(checkpoint).size() == manifest.files.size() + 1) {
      const std::filesystem::path aside = fresh(retired);
      if (::rename(checkpoint.c_str(), aside.c_str()) == 0) clear(aside);
      return;
    }
    for (const Manifest::File& file : manifest.files) ::unlink((checkpoint / file.name).c_str());
    ::unlink((checkpoint / Manifest::file_name).c_str());
  }

  static bool is_plain_folder(const std::filesystem::path& path) {
    std::error_code ignored;
    return std::filesystem::is_directory(std::filesystem::symlink_status(path, ignored));
  }

  /// Removes a hidden folder of ours, and only such files as a save writes.
  static void clear(const std::filesystem::path& folder) noexcept {
    try {
      if (!is_plain_folder(folder)) return;
      for (const std::string& name : names_in(folder)) {
        if (is_shard_name(name) || name == Manifest::file_name) ::unlink((folder / name).c_str());
      }
      ::rmdir(folder.c_str());
    } catch (...) {  // NOLINT(bugprone-empty-catch): the next save removes it.
    }
  }

  std::filesystem::path series_;
  FileLock lock_;
  std::filesystem::path folder_ = fresh(partial);
  pid_t owner_ = ::getpid();
};

}  // namespace spillway::detail
