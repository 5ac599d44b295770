#pragma once

#include <array>

#include <spillway/core/detail/pages.hpp>
#include <spillway/io/auto_io.hpp>
#include <spillway/io/detail/transfer_engine.hpp>

namespace spillway::detail {

/// Buffers that take turns with the drive, for passing through files from end to end.
class TransferRing {
 public:
  static constexpr std::size_t alignment = 4096;
  static constexpr std::size_t slots = 8;
  static constexpr std::size_t least_bytes = 128_KiB;
  static constexpr std::size_t most_bytes = 16_MiB;

  explicit TransferRing(std::size_t bytes)
      : slot_bytes_(round_down(bytes / slots, alignment)),
        memory_(slots * slot_bytes_),
        engine_(AutoIo(), {.request_bytes = slot_bytes_, .in_flight_bytes = bytes}, alignment,
                alignment) {}

  std::size_t slot_bytes() const { return slot_bytes_; }
  std::span<std::byte> memory(std::size_t turn) const {
    return memory_.bytes().subspan(turn % slots * slot_bytes_, slot_bytes_);
  }

  /// Moves the start of that turn's memory. `extent` begins aligned. A write is padded with what
  /// follows it in memory. The file must outlive the transfer, as `owner` may see to.
  void start(std::size_t turn, Direction direction, File& file, Extent extent,
             std::shared_ptr<void> owner = nullptr) {
    const JobPtr job = make_job(direction, nullptr, {});
    job->owner = std::move(owner);
    job->parts.push_back({.file = &file,
                          .window = {extent.offset, round_up(extent.bytes, alignment)},
                          .data = memory(turn).first(extent.bytes),
                          .memory = memory(turn).data()});
    engine_.queue().submit(jobs_[turn % slots] = job, Urgency::demand);
  }

  /// Waits for whatever last used that turn's memory, and throws if it failed.
  void finish(std::size_t turn) {
    const JobPtr job = std::move(jobs_[turn % slots]);
    if (job) engine_.queue().wait(*job);
    if (job && job->error) throw Error(*job->error);
  }

 private:
  std::size_t slot_bytes_;
  Pages memory_;
  std::array<JobPtr, slots> jobs_;
  TransferEngine<AutoIo> engine_;
};

}  // namespace spillway::detail
