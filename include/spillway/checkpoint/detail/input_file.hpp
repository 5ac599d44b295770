#pragma once

#include <algorithm>
#include <filesystem>
#include <string>
#include <vector>

#include <spillway/core/json_reader.hpp>
#include <spillway/io/detail/file.hpp>

namespace spillway::detail {

/// A dangling link is present, so that it is reported as what it is.
inline bool is_present(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::symlink_status(path, ignored).type() !=
         std::filesystem::file_type::not_found;
}

/// Sorted. A folder that does not exist has none.
inline std::vector<std::string> names_in(const std::filesystem::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (error && error != std::errc::no_such_file_or_directory) {
    throw os_failure(error.value(), concat("cannot list '", folder, '\''));
  }
  std::sort(names.begin(), names.end());
  return names;
}

/// Refuses what stands in for a file when a download went wrong.
inline void refuse_placeholder(std::string_view start) {
  const auto refuse = [](const char* why) { fail(Errc::bad_format, why); };
  if (start.starts_with("version https://git-lfs")) {
    refuse("it is a Git LFS pointer, not the data; run `git lfs pull` in its repository");
  }
  if (start.starts_with("/annex/objects/")) {
    refuse("it is a git-annex pointer, not the data; run `git annex get` in its repository");
  }
  if (start.starts_with('<')) refuse("it is a web page; download the raw file");
}

/// A file that nobody vouches for, open for its text. Its errors leave naming it to the caller.
class InputFile {
 public:
  explicit InputFile(const std::filesystem::path& path)
      : file_(open(path), "it", DirectIo::never), version_(file_.version()) {}

  const FileVersion& version() const { return version_; }
  std::uint64_t size() const { return version_.bytes; }

  /// As many of `bytes` as there are.
  std::string read(std::uint64_t offset, std::uint64_t bytes) const {
    std::string text(std::min(bytes, size() - std::min(size(), offset)), '\0');
    file_.read(offset, std::as_writable_bytes(std::span(text)));
    return text;
  }

  /// It must not outlive this.
  TextSource pieces(std::uint64_t begin, std::uint64_t end) const {
    return [this, begin, end, piece = std::string()]() mutable -> std::string_view {
      piece = read(begin, std::min<std::uint64_t>(end - begin, 256_KiB));
      begin += piece.size();
      return piece;
    };
  }

 private:
  static Descriptor open(const std::filesystem::path& path) {
    struct stat status{};
    if (::stat(path.c_str(), &status) != 0) {
      const int number = errno;
      std::error_code not_a_link;
      const auto target = std::filesystem::read_symlink(path, not_a_link);
      if (not_a_link || number != ENOENT) throw os_failure(number, "cannot open it");
      throw Error(Errc::io,
                  concat("it is a link to ", shown(target.native()),
                         ", which does not exist; download it again, or copy a Hugging Face "
                         "cache folder with `cp -L`"),
                  number);
    }
    if (!S_ISREG(status.st_mode)) {
      fail(Errc::bad_format, "it is a ", S_ISDIR(status.st_mode) ? "folder" : "pipe or a device",
           ", not a regular file; tensors are read in place, so save them to a file");
    }
    // These downloaders give a file its full size at once, and list its holes beside it.
    for (const char* notes : {".aria2", ".st", ".lftp-pget-status"}) {
      if (std::error_code none; !std::filesystem::exists(concat(path, notes), none)) continue;
      fail(Errc::bad_format, "it is an unfinished download, as ",
           shown(concat(path.filename(), notes)), " beside it shows; let the download finish");
    }
    Descriptor file = open_descriptor(path, O_RDONLY);
    if (!file) throw os_failure(errno, "cannot open it");
    return file;
  }

  File file_;
  FileVersion version_;
};

}  // namespace spillway::detail
