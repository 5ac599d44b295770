// Writes tensors of a store as a safetensors file, a tile at a time.
#pragma once

#include <map>
#include <string>
#include <vector>

#include <spillway/checkpoint/detail/file_contents.hpp>
#include <spillway/io/detail/replacement.hpp>

namespace spillway {
namespace detail {

/// Without a `path`, or after the file has failed, it still makes every read if it is `patient`,
/// as each rank must.
template <class Store>
void write_model(const PartList<Store>& parts, const std::filesystem::path* path,
                 const std::map<std::string, std::string>& metadata, bool patient) {
  parts.check();
  const std::uint64_t write_count = parts.write_count();
  const FileContents<Store> contents(parts, 0, metadata);
  contents.check_header();
  std::optional<Error> failure;
  const auto attempt = [&](auto call) {
    try {
      if (path != nullptr && !failure) call();
    } catch (const Error& error) {
      if (!patient) throw;
      failure = error;
    }
  };
  std::optional<Replacement> target;
  attempt([&] { target.emplace(*path, DirectIo::prefer).file().claim(contents.size_bytes()); });
  parts.with_buffer(contents.size_bytes(), [&](std::size_t buffer_bytes) {
    std::optional<FileWriter> writer;
    const auto append = [&](std::span<const std::byte> bytes) {
      attempt([&] { writer->append(bytes); });
    };
    attempt([&] { writer.emplace(target->file(), buffer_bytes); });
    append(std::as_bytes(std::span(contents.header())));
    contents.produce(append, [](const TensorPart&) {});
    attempt([&] { writer->finish(); });
  });
  parts.require_unchanged(write_count);
  attempt([&] {
    parts.keep_open(*path);
    target->commit();
    sync_folder(folder_of(*path));
  });
  if (failure) throw Error(*failure);
}

}  // namespace detail

/// Writes tensors under their names in the store, within its budget. After a failure or a crash,
/// `path` is the old file or the new one, whole.
template <class Store>
void write_safetensors(Store& store, const std::filesystem::path& path,
                       const std::vector<TiledTensor>& tensors,
                       const std::map<std::string, std::string>& metadata = {{"format", "pt"}}) {
  try {
    const detail::PartList<Store> parts(store, {}, tensors, {});
    parts.refuse_sharded("write_gathered_safetensors");
    detail::write_model(parts, &path, metadata, false);
  } catch (const Error& error) {
    throw detail::with_context(error, detail::concat("writing safetensors '", path, '\''));
  }
}

}  // namespace spillway
