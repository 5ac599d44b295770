// Checks the extents of files that a tensor is attached to, and makes them its homes.
#pragma once

#include <bit>
#include <span>
#include <vector>

#include <spillway/store/detail/host/attached_file.hpp>
#include <spillway/store/detail/tier/tensor.hpp>

namespace spillway::detail {

inline void check_extents(std::span<const FileExtent> extents, std::uint64_t tensor_bytes) {
  std::uint64_t left = tensor_bytes;
  bool fits = true;
  for (const FileExtent& extent : extents) {
    if (extent.count > 1 && extent.stride < extent.bytes) {
      fail(Errc::invalid_argument, "an extent's stride is ", extent.stride, ", less than its ",
           extent.bytes, " bytes");
    }
    fits = fits && (extent.count == 0 || extent.bytes <= left / extent.count);
    if (fits) left -= extent.bytes * extent.count;
  }
  if (fits && left == 0) return;
  fail(Errc::mismatch, "it has ", tensor_bytes, " bytes, but its extents have ",
       fits ? "fewer" : "more");
}

class Attachment {
 public:
  /// For the bytes `part` of the joined extents.
  Attachment(AttachedFiles& files, std::span<const FileExtent> extents, Extent part,
             const AttachOptions& options)
      : alignment_(options.alignment) {
    if (!std::has_single_bit(alignment_) || alignment_ > lease_alignment) {
      fail(Errc::invalid_argument, "the alignment is ", alignment_, "; give a power of two, up to ",
           lease_alignment);
    }
    std::shared_ptr<AttachedFile> file;
    const std::filesystem::path* path = nullptr;
    std::uint64_t begin = 0 - part.offset;  // Of the extent in the tensor, wrapping.
    for (const FileExtent& extent : extents) {
      if (path == nullptr || *path != extent.path)
        file = files.open(*(path = &extent.path), options.facts);
      check_within(*file, extent);
      const std::uint64_t bytes = extent.bytes * extent.count;
      const Extent own = overlap_of(Extent{begin + part.offset, bytes}, part);
      Home home{Home::Kind::file, file, extent.offset - begin};
      if (extent.count > 1 && extent.stride != extent.bytes) {
        home.shift = 0 - begin;
        const auto both = std::make_shared<std::pair<std::shared_ptr<AttachedFile>, Home::Strides>>(
            file, Home::Strides{extent.offset, extent.bytes, extent.stride});
        home.holder = std::shared_ptr<void>(both, file.get());
        home.strides = &both->second;
      }
      if (own.bytes != 0)
        homes_.emplace_back(Extent{own.offset - part.offset, own.bytes}, std::move(home));
      begin += bytes;
    }
  }

  void apply(Tensor& tensor) const {
    tensor.attached = true;
    tensor.alignment = static_cast<std::uint8_t>(alignment_);
    for (const auto& [range, home] : homes_) {
      tensor.contents.assign(range, {nullptr, home});
      const auto phase =
          static_cast<std::uint16_t>(home.strides != nullptr ? 0 : home.shift % store_alignment);
      if (range.offset == 0) tensor.file_phase = phase;
      if (range.offset != 0) tensor.extras().later_phases.emplace_back(range.offset, phase);
    }
  }

 private:
  static void check_within(const AttachedFile& file, const FileExtent& extent) {
    const std::uint64_t size = file.size_bytes();
    if (extent.offset <= size && extent.bytes <= size - extent.offset &&
        (extent.count <= 1 ||
         extent.stride <= (size - extent.offset - extent.bytes) / (extent.count - 1))) {
      return;
    }
    fail(Errc::invalid_argument, "its ", extent.bytes * extent.count, " bytes at offset ",
         extent.offset, " pass the end of ", file.name(), ", which has ", size,
         "; the file is truncated, or the shape or offset is wrong");
  }

  std::size_t alignment_;
  std::vector<std::pair<Extent, Home>> homes_;
};

}  // namespace spillway::detail
