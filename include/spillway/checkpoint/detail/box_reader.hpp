// Reads what one part needs of the saved boxes, and checks every chunk that it touches.
#pragma once

#include <sys/resource.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include <spillway/checkpoint/detail/saved_tensors.hpp>
#include <spillway/io/detail/file_reader.hpp>

namespace spillway::detail {

/// Those whose headers were read. As many as may be stay open, so that a save can prune them
/// during a load.
class SavedFiles {
 public:
  explicit SavedFiles(const safetensors::Headers& headers) : headers_(headers) {
    rlimit descriptors{};
    ::getrlimit(RLIMIT_NOFILE, &descriptors);
    const std::size_t most = std::min<rlim_t>(256, descriptors.rlim_cur / 4);
    while (kept_.size() < std::min(most, headers.files.size())) kept_.push_back(open(kept_.size()));
  }

  std::shared_ptr<File> open(std::size_t index) const {
    if (index < kept_.size()) return kept_[index];
    auto file =
        std::make_shared<File>(headers_.files[index].path, File::Mode::read, DirectIo::prefer);
    check(*file, index);
    return file;
  }

  void check_unchanged() const {
    for (std::size_t i = 0; i < headers_.files.size(); ++i) check(*open(i), i);
  }

 private:
  void check(const File& file, std::size_t index) const {
    if (file.version() == headers_.seen[index].version) return;
    fail(Errc::io, file.name(), " changed while it was being read; wait until it is written");
  }

  const safetensors::Headers& headers_;
  std::vector<std::shared_ptr<File>> kept_;
};

/// Goes forward through one saved box, to the bytes that some pieces of a part share with it.
class BoxReader {
 public:
  BoxReader(FileReader& reader, const SavedTensors& saved, const SavedBox& box,
            std::span<const LayoutPiece> pieces, const Shape& local_shape)
      : reader_(&reader), saved_(&saved), box_(&box), size_bytes_(box.entry->size_bytes()) {
    const Shape& shape = box.entry->shape;
    if (saved.manifest()) chunk_bytes_ = saved.manifest()->files[box.entry->file].chunk_bytes;
    for (const LayoutPiece& piece : pieces) {
      if (const auto overlap = overlap_of({box.box(), origin_of(shape)}, piece)) {
        runs_.emplace_back(box.entry->dtype, *overlap, shape, local_shape);
      }
    }
    std::make_heap(runs_.begin(), runs_.end(), is_later);
  }

  bool ended() const { return runs_.empty(); }

  /// Calls `visit(offset in the part, bytes)` for all that lies before `end` in the part.
  template <class Visit>
  void read_until(std::uint64_t end, Visit visit) {
    while (!ended() && runs_.front().to() < end) {
      std::pop_heap(runs_.begin(), runs_.end(), is_later);
      Runs& runs = runs_.back();
      const std::size_t count = std::min<std::uint64_t>(runs.bytes(), end - runs.to());
      skip_to(runs.from());
      move(count, [&, to = runs.to()](std::span<const std::byte> bytes) mutable {
        visit(std::exchange(to, to + bytes.size()), bytes);
      });
      runs.advance(count);
      runs.ended() ? runs_.pop_back() : std::push_heap(runs_.begin(), runs_.end(), is_later);
      if (ended()) end_chunk();
    }
  }

 private:
  static bool is_later(const Runs& a, const Runs& b) { return a.to() > b.to(); }
  static void ignore(std::span<const std::byte>) {}

  void end_chunk() {
    if (at_ % chunk_bytes_ != 0)
      move(std::min(size_bytes_ - at_, chunk_bytes_ - at_ % chunk_bytes_), ignore);
  }

  void skip_to(std::uint64_t offset) {
    if (offset / chunk_bytes_ != at_ / chunk_bytes_) {
      end_chunk();
      at_ = offset - offset % chunk_bytes_;
    }
    move(offset - at_, ignore);
  }

  template <class Visit>
  void move(std::uint64_t count, Visit visit) {
    const bool checks = saved_->manifest() && !reader_->is_planning();
    while (count != 0) {
      const std::uint64_t step =
          checks ? std::min(count, chunk_bytes_ - at_ % chunk_bytes_) : count;
      reader_->read(box_->entry->file, {box_->entry->offset + at_, step},
                    [&](std::span<const std::byte> bytes) {
                      if (checks) sum_.add(bytes);
                      visit(bytes);
                    });
      at_ += step;
      count -= step;
      if (!checks || (at_ % chunk_bytes_ != 0 && at_ != size_bytes_)) continue;
      if (sum_.take() == saved_->checksum(*box_, (at_ - 1) / chunk_bytes_)) continue;
      report_damage(saved_->label(*box_->entry) + " does not match its checksum");
    }
  }

  RunningChecksum sum_;
  FileReader* reader_;
  const SavedTensors* saved_;
  const SavedBox* box_;
  std::uint64_t size_bytes_;
  std::uint64_t chunk_bytes_ = 1;
  std::uint64_t at_ = 0;
  std::vector<Runs> runs_;  ///< A heap, with the next on top.
};

}  // namespace spillway::detail
