// A save, by any number of ranks.
#pragma once

#include <spillway/checkpoint/detail/file_contents.hpp>
#include <spillway/checkpoint/detail/pending_checkpoint.hpp>
#include <spillway/checkpoint/detail/saved_tensors.hpp>
#include <spillway/comm/detail/together.hpp>
#include <spillway/tree/detail/agree.hpp>

namespace spillway::detail {

template <Communicator Comm, class Store>
void require_same_parts(const Comm& comm, const PartList<Store>& parts) {
  together(comm, "listing a checkpoint's tensors", [&] { parts.check(); });
  if (comm.size() == 1) return;
  std::vector<Described> items;
  items.reserve(parts.size());
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const TensorPart part = parts[i];
    items.push_back({part.name, concat(shown(part.name), ' ', to_string(part.layout))});
  }
  require_agreement(comm, "the ranks' tensors differ", items);
}

/// Returns what the manifest says of the file.
template <class Store>
JsonMembers write_shard(const PartList<Store>& parts, const FileContents<Store>& contents,
                        const std::filesystem::path& path, std::uint64_t chunk_bytes) {
  File file(path, File::Mode::create, DirectIo::prefer);
  file.claim(contents.size_bytes());
  JsonMembers checksums;
  parts.with_buffer(contents.size_bytes(), [&](std::size_t buffer_bytes) {
    checksums = JsonMembers(",\n");
    FileWriter writer(file, buffer_bytes);
    RunningChecksum sum;
    std::string digits;
    std::uint64_t filled = 0;
    const auto append = [&](std::span<const std::byte> bytes) {
      while (!bytes.empty()) {
        if (filled == chunk_bytes) digits += to_hex(sum.take());
        filled %= chunk_bytes;
        const auto piece = bytes.first(std::min<std::uint64_t>(bytes.size(), chunk_bytes - filled));
        sum.add(piece);
        writer.append(piece);
        filled += piece.size();
        bytes = bytes.subspan(piece.size());
      }
    };
    writer.append(std::as_bytes(std::span(contents.header())));
    contents.produce(append, [&](const TensorPart& part) {
      checksums.add(part.name, std::exchange(digits, {}) + to_hex(sum.take()));
      filled = 0;
    });
    writer.finish();
  });
  file.sync_with_metadata();
  return file_members({{}, contents.size_bytes(), checksum(contents.header()), chunk_bytes},
                      checksums);
}

/// Writes this rank's files. A file holds one box of a tensor, so a part that is several boxes
/// takes several files.
template <class Store>
JsonMembers write_shards(const PartList<Store>& parts, const std::filesystem::path& folder,
                         int rank) {
  std::size_t files = 0;
  std::uint64_t total_bytes = 0;
  bool placed = false;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    if (parts.is_left_out(i)) continue;
    const TensorPart part = parts[i];
    total_bytes += part.layout.dtype().bytes(part.layout.shape().elements());
    files = std::max(files, pieces_to_save(part).size());
    placed = placed || part.layout.ranks() > 1;
  }
  JsonMembers written(",\n");
  for (std::size_t file = 0; file < files; ++file) {
    const FileContents<Store> contents(
        parts, file, {{"format", "pt"}, {needs_manifest_key, Manifest::file_name}}, placed);
    const std::string name = shard_name(rank, file, files);
    written.add(name,
                write_shard(parts, contents, folder / name, checksum_chunk_bytes(total_bytes)));
  }
  return written;
}

template <class Store>
JsonMembers whole_tensors(const PartList<Store>& parts) {
  JsonMembers tensors(",\n");
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const TensorPart part = parts[i];
    nlohmann::json listed{{"dtype", safetensors::dtype_name(part.layout.dtype(), part.name)},
                          {"shape", json_of(part.layout.shape())}};
    if (parts.is_left_out(i)) listed["zeros"] = true;
    tensors.add(part.name, listed);
  }
  return tensors;
}

/// `state()` gives this rank's TrainingState.
template <Communicator Comm, class Store, class State>
std::filesystem::path save(const Comm& comm, PartList<Store> parts,
                           const std::filesystem::path& dir, State state, std::size_t keep) {
  try {
    const std::vector<std::string> states = together(comm, "starting a checkpoint", [&] {
      if (keep == 0) fail(Errc::invalid_argument, "keep is 0, but must be at least 1");
      return state_text(state());
    });
    require_same_parts(comm, parts);
    const std::uint64_t write_count = parts.write_count();
    parts.leave_out(together(comm, "finding unused state", [&] { return parts.unwritten(); }));
    std::optional<PendingCheckpoint> pending;
    const std::string folder = together(comm, "making a checkpoint's folder", [&] {
      return comm.rank() == 0 ? pending.emplace(dir).folder().filename().native() : "";
    })[0];
    std::vector<std::string> written = together(comm, "writing a checkpoint", [&] {
      std::string files = write_shards(parts, dir / folder, comm.rank()).take();
      parts.require_unchanged(write_count);
      if (keep != unlimited) parts.keep_open(dir);
      return files;
    });
    const auto commit = [&]() -> std::string {
      if (!pending) return {};
      {
        JsonMembers files(",\n");
        for (const std::string& text : std::exchange(written, {})) files.add_text(text);
        pending->write_manifest(manifest_text(states, whole_tensors(parts), files));
      }
      require_readable([&] { SavedTensors(read_sealed(pending->folder())); });
      std::string name = pending->commit(keep);
      pending.reset();
      return name;
    };
    return dir / together(comm, "committing a checkpoint", commit)[0];
  } catch (const Error& error) {
    throw with_context(error, concat("saving a checkpoint in '", dir, '\''));
  }
}

}  // namespace spillway::detail
