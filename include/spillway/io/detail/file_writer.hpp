#pragma once

#include <cstring>

#include <spillway/io/detail/stream_copy.hpp>
#include <spillway/io/detail/transfer_ring.hpp>

namespace spillway::detail {

/// Fills a file from its start, while the caller prepares what comes next.
class FileWriter {
 public:
  FileWriter(File& file, std::size_t buffer_bytes) : file_(file), ring_(buffer_bytes) {}

  void append(std::span<const std::byte> bytes) {
    while (!bytes.empty()) {
      if (filled_ == 0) ring_.finish(turn_);
      const std::size_t count = std::min(bytes.size(), ring_.slot_bytes() - filled_);
      stream_copy(ring_.memory(turn_).data() + filled_, bytes.data(), count);
      bytes = bytes.subspan(count);
      if ((filled_ += count) == ring_.slot_bytes()) send();
    }
  }

  /// The file still needs its sync.
  void finish() {
    const std::uint64_t size = turn_ * ring_.slot_bytes() + filled_;
    if (filled_ != 0) {
      std::memset(ring_.memory(turn_).data() + filled_, 0,
                  round_up(filled_, TransferRing::alignment) - filled_);
      send();
    }
    for (std::size_t turn = 0; turn < TransferRing::slots; ++turn) ring_.finish(turn);
    file_.resize(size);
  }

 private:
  void send() {
    stream_fence();
    ring_.start(turn_, Direction::write, file_,
                {turn_ * ring_.slot_bytes(), std::exchange(filled_, 0)});
    ++turn_;
  }

  File& file_;
  TransferRing ring_;
  std::size_t turn_ = 0;
  std::size_t filled_ = 0;
};

}  // namespace spillway::detail
