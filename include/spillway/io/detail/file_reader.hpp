#pragma once

#include <functional>
#include <vector>

#include <spillway/io/detail/transfer_ring.hpp>

namespace spillway::detail {

/// Reads scattered parts of several files ahead of their use, in few requests.
class FileReader {
 public:
  using Open = std::function<std::shared_ptr<File>(std::size_t file)>;

  /// Calls `pass(reader)` twice. The first time only notes its reads, so both must ask for the
  /// same.
  template <class Pass>
  static void run(Open open, std::size_t buffer_bytes, Pass pass) {
    FileReader reader(std::move(open));
    pass(reader);
    reader.ring_.emplace(buffer_bytes);
    pass(reader);
  }

  bool is_planning() const { return !ring_; }

  /// Gives `visit` the bytes, in pieces.
  template <class Visit>
  void read(std::size_t file, Extent extent, Visit visit) {
    if (is_planning()) return note({file, extent});
    while (extent.bytes != 0) {
      while (present_.file != file || extent.offset < present_.extent.offset ||
             extent.offset >= present_.extent.end()) {
        take_next();
      }
      const std::uint64_t count = std::min(extent.end(), present_.extent.end()) - extent.offset;
      visit(std::span<const std::byte>(
          ring_->memory(taken_ - 1).subspan(extent.offset - present_.extent.offset, count)));
      extent = {extent.offset + count, extent.bytes - count};
    }
  }

 private:
  struct Stretch {
    std::size_t file = unlimited;
    Extent extent{};
  };

  /// A drive reads this much in the time of one more request.
  static constexpr std::uint64_t free_gap_bytes = 64_KiB;

  explicit FileReader(Open open) : open_(std::move(open)) {}

  void note(const Stretch& next) {
    if (next.extent.bytes == 0) return;
    Stretch* const last = plan_.empty() ? nullptr : &plan_.back();
    if (last == nullptr || last->file != next.file || next.extent.offset < last->extent.end() ||
        next.extent.offset > last->extent.end() + free_gap_bytes) {
      return plan_.push_back(next);
    }
    last->extent.bytes = next.extent.end() - last->extent.offset;
  }

  void take_next() {
    while (started_ - taken_ < TransferRing::slots && planned_ < plan_.size()) {
      auto& [file, left] = plan_[planned_];
      const std::uint64_t begin = round_down(left.offset, TransferRing::alignment);
      const Extent window{begin, std::min<std::uint64_t>(left.end() - begin, ring_->slot_bytes())};
      const std::shared_ptr<File> opened = open_(file);
      ring_->start(started_, Direction::read, *opened, window, opened);
      windows_[started_++ % TransferRing::slots] = {file, window};
      left = {window.end(), left.end() - window.end()};
      if (left.bytes == 0) ++planned_;
    }
    if (taken_ == started_) fail(Errc::invalid_argument, "a read was not planned");
    ring_->finish(taken_);
    present_ = windows_[taken_++ % TransferRing::slots];
  }

  Open open_;
  std::vector<Stretch> plan_;
  std::size_t planned_ = 0;  ///< The first of them that has not been started whole.
  std::optional<TransferRing> ring_;
  std::array<Stretch, TransferRing::slots> windows_{};
  std::size_t started_ = 0;
  std::size_t taken_ = 0;
  Stretch present_;
};

}  // namespace spillway::detail
