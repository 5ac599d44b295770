// Checks a checkpoint against its manifest and a store's tensors, and then copies it into them.
#pragma once

#include <map>
#include <string>
#include <vector>

#include <spillway/checkpoint/detail/manifest.hpp>

namespace spillway::detail {

/// What a load asks of a checkpoint, beside its tensors.
struct LoadDemands {
  bool subset = false;
  bool optimizer_steps = false;
};

/// Throws `mismatch`, naming each tensor that only one side has or that differs.
inline void check_loadable(const Manifest& manifest, const std::vector<NamedBox>& wanted,
                           LoadDemands demands) {
  std::vector<std::string> missing, unexpected, mismatched;
  const auto spelled = [](const Manifest::Tensor& tensor) {
    return tensor.dtype + nlohmann::json(tensor.shape).dump();
  };
  auto unclaimed = manifest.tensors;
  for (const NamedBox& box : wanted) {
    const auto saved = unclaimed.extract(box.name);
    if (saved.empty()) {
      missing.push_back(shown(box.name));
    } else if (saved.mapped() != Manifest::describe(box)) {
      mismatched.push_back(concat(shown(box.name), " (saved as ", spelled(saved.mapped()),
                                  ", wanted as ", spelled(Manifest::describe(box)), ')'));
    }
  }
  if (demands.subset) unclaimed.clear();
  unexpected.reserve(unclaimed.size());
  for (const auto& [name, tensor] : unclaimed) unexpected.push_back(shown(name));

  std::string report;
  const auto list = [&](const char* kind, const std::vector<std::string>& names) {
    constexpr std::size_t most = 20;
    for (std::size_t i = 0; i < std::min(most, names.size()); ++i) {
      report += concat(i == 0 ? concat("; ", kind, ": ") : ", ", names[i]);
    }
    if (names.size() > most) report += concat(" and ", names.size() - most, " more");
  };
  list("missing", missing);
  list("unexpected", unexpected);
  list("mismatched", mismatched);
  if (!report.empty()) fail(Errc::mismatch, "it was saved from another model or optimizer", report);
  if (demands.optimizer_steps && !manifest.state.optimizer_steps) {
    fail(Errc::mismatch,
         "it has no optimizer's step count; load optimizer.tensors(), and then give the count to "
         "optimizer.restore");
  }
}

[[noreturn]] inline void report_damage(const std::string& what) {
  fail(Errc::corrupt, what, "; copy the checkpoint again, or remove it to use an older one");
}

/// One file of a checkpoint, whose size and header are as its record says.
class SavedFile {
 public:
  SavedFile(const std::filesystem::path& checkpoint, const FileRecord& record)
      : record_(record),
        path_(checkpoint / record.name),
        file_(check_call(PosixDisk::open(path_, O_RDONLY | O_NONBLOCK), "open", path_)) {
    std::error_code error;
    const std::uint64_t size = std::filesystem::file_size(path_, error);
    check_call(-error.value(), "examine", path_);
    if (size != record.size_bytes) {
      report_damage(concat(shown(record.name), " has ", size, " bytes, not ", record.size_bytes));
    }
    try {
      entries_ = safetensors::read_headers({&path_, 1}).tensors;
    } catch (const Error& failure) {
      if (failure.code() != Errc::bad_format) throw;
      report_damage(failure.what());
    }
  }

  const std::vector<SafetensorsEntry>& entries() const { return entries_; }

  /// Reads all of it through `buffer`.
  void verify(std::span<std::byte> buffer) const {
    const auto fetch = [&](std::uint64_t offset, std::span<std::byte> to) { read(offset, to); };
    const std::uint64_t header_bytes = entries_.empty() ? record_.size_bytes : entries_[0].offset;
    if (checksums_through(buffer, 0, header_bytes, unlimited, fetch).last() !=
        record_.header_checksum) {
      report_damage(concat("the header of ", shown(record_.name), " does not match its checksum"));
    }
    for (const SafetensorsEntry& entry : entries_) {
      check(entry, checksums_through(buffer, entry.offset, entry.size_bytes(), record_.chunk_bytes,
                                     fetch));
    }
  }

  /// Checks the bytes again, since these are the ones that will be used.
  template <class Store>
  void copy(const SafetensorsEntry& entry, Store& store, const NamedBox& to) const {
    ChunkChecksums sum(record_.chunk_bytes);
    std::uint64_t offset = entry.offset;
    for (const TensorId tile : to.tiles) {
      const auto lease = store.overwrite(tile, {.record = false, .host = true});
      sum.add(read(offset, lease.bytes()));
      offset += lease.bytes().size();
    }
    check(entry, sum);
  }

 private:
  void check(const SafetensorsEntry& entry, const ChunkChecksums& sums) const {
    const auto expected = record_.checksums.find(entry.name);
    if (expected != record_.checksums.end() && expected->second == sums.all()) return;
    report_damage(concat("tensor ", shown(entry.name), " in ", shown(record_.name),
                         " does not match its checksum"));
  }

  /// Leaves little in the page cache.
  std::span<const std::byte> read(std::uint64_t offset, std::span<std::byte> to) const {
    for (std::size_t done = 0; done < to.size();) {
      const ssize_t count = ::pread(file_.get(), to.data() + done, to.size() - done,
                                    static_cast<off_t>(offset + done));
      if (count == 0) report_damage(concat(shown(record_.name), " shrank while being read"));
      if (count < 0 && errno == EINTR) continue;
      done += static_cast<std::size_t>(check_call(count < 0 ? -errno : count, "read", path_));
    }
    const std::uint64_t begin = round_down(offset, 2_MiB);
    if (const std::uint64_t end = round_down(offset + to.size(), 2_MiB); end != begin) {
      ::posix_fadvise(file_.get(), static_cast<off_t>(begin), static_cast<off_t>(end - begin),
                      POSIX_FADV_DONTNEED);
    }
    return to;
  }

  const FileRecord& record_;
  std::filesystem::path path_;
  Descriptor file_;
  std::vector<SafetensorsEntry> entries_;
};

/// Changes nothing until every name, shape and checksum has passed.
template <class Store>
Manifest restore(Store& store, const std::filesystem::path& checkpoint,
                 const std::vector<NamedBox>& wanted, LoadDemands demands) {
  Manifest manifest = read_manifest(checkpoint);
  check_loadable(manifest, wanted, demands);
  std::map<std::string, const NamedBox*> boxes;
  for (const NamedBox& box : wanted) boxes[box.name] = &box;

  {
    const std::size_t buffer_bytes = std::min(1_MiB, default_tile_bytes(store.budget_bytes()));
    const auto reservation = store.reserve(buffer_bytes);
    std::vector<std::byte> buffer(buffer_bytes);
    auto unseen = boxes;
    for (const FileRecord& record : manifest.files) {
      const SavedFile file(checkpoint, record);
      file.verify(buffer);
      for (const SafetensorsEntry& entry : file.entries()) {
        if (demands.subset && !boxes.contains(entry.name)) continue;
        const auto box = unseen.extract(entry.name);
        if (box.empty() || box.mapped()->dtype != entry.dtype ||
            box.mapped()->shape != entry.shape) {
          fail(Errc::bad_format, "tensor ", shown(entry.name), " in ", shown(record.name),
               " is not the whole of one that the manifest lists; if ranks saved it, use "
               "load_sharded");
        }
      }
    }
    if (!unseen.empty()) {
      fail(Errc::bad_format, "tensor ", shown(unseen.begin()->first), " is in none of its files");
    }
  }

  for (const FileRecord& record : manifest.files) {
    const SavedFile file(checkpoint, record);
    for (const SafetensorsEntry& entry : file.entries()) {
      if (boxes.contains(entry.name)) file.copy(entry, store, *boxes.at(entry.name));
    }
  }
  return manifest;
}

}  // namespace spillway::detail
