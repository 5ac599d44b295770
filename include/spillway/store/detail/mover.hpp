#pragma once

#include <array>
#include <cstring>
#include <mutex>
#include <vector>

#include <spillway/core/detail/lazy.hpp>
#include <spillway/store/detail/meter.hpp>
#include <spillway/store/detail/tensor.hpp>

namespace spillway::detail {

/// Where a piece of the tensor lies in the block of an entry that holds it.
inline std::span<std::byte> bytes_of(const Entry& entry, Extent piece) {
  return {entry.data + (piece.offset - entry.range.offset), piece.bytes};
}

/// Fills entries' blocks from wherever their bytes are, and writes back what they own. The store's
/// lock covers every call.
template <class = Lazy>
class BasicMover {
 public:
  /// A job that has ended. A write brings the value that now holds `piece` of the tensor.
  struct Arrival {
    JobPtr job;
    Entry* entry;
    Extent piece;
    SwapSpace::ValuePtr value;
  };

  BasicMover(TransferQueue& queue, SwapSpace& space, Meter& meter)
      : queue_(queue), space_(space), meter_(meter) {}

  bool can_write() const { return space_.has_files(); }
  std::size_t jobs_running() const { return jobs_running_; }
  void hasten(const Entry& entry) { queue_.hasten(entry.jobs); }

  /// Starts to make a placed entry current, and returns the bytes asked of the drive.
  std::uint64_t load(Entry& entry, Urgency urgency) {
    entry.error.reset();
    std::uint64_t asked = 0;
    std::uint64_t at = entry.range.offset;
    const auto fetch_up_to = [&](std::uint64_t end) {
      if (end <= at) return;
      entry.tensor->contents.for_each({at, end - at}, [&](Extent piece, const auto& source) {
        asked += fetch(entry, piece, source, urgency);
      });
      at = end;
    };
    entry.tensor->for_each_overlap(entry, [&](const Entry& other) {
      const std::uint64_t end = std::min(other.range.end(), entry.range.end());
      if (!other.valid || other.loading() || end <= at) return;
      fetch_up_to(other.range.offset);
      std::memcpy(bytes_of(entry, {at, end - at}).data(), bytes_of(other, {at, 0}).data(),
                  end - at);
      at = end;
    });
    fetch_up_to(entry.range.end());
    entry.valid = true;
    return asked;
  }

  /// Starts to write what `entry` owns. A failure, now or later, lands in `entry.error`.
  void write_back(Entry& entry) {
    entry.error.reset();
    ContentMap& contents = entry.tensor->contents;
    const std::string label = label_of(entry);
    try {
      for (const Extent piece : owned_pieces(entry, entry.range)) {
        contents.assign(piece, {&entry});  // Frees the room of what it replaces.
        auto value = std::make_shared<SwapSpace::Value>(space_, piece.bytes);
        space_.allocate(*value);
        JobPtr job = make_job(Direction::write, "write-back of", label);
        space_.plan_write(*job, value, bytes_of(entry, piece), true);
        start({std::move(job), &entry, piece, std::move(value)}, Urgency::background);
      }
    } catch (const Error& error) {
      entry.error = with_context(error, concat("write-back of '", label, '\''));
    }
  }

  /// Applies the jobs that have ended, calling `visit(entry)` for each that has none left.
  template <class Visit>
  void collect(Visit visit) {
    if (!has_arrivals_.load(std::memory_order_acquire)) return;
    {
      const std::lock_guard lock(arrivals_mutex_);
      collected_.reserve(arrivals_.capacity());
      collected_.swap(arrivals_);
      has_arrivals_ = false;
    }
    for (const Arrival& arrival : collected_) {
      apply(arrival);
      const bool last = arrival.entry->jobs_running == 0;
      meter_.note_transfer(*arrival.job, arrival.piece.bytes, last);
      if (last) visit(*arrival.entry);
    }
    collected_.clear();
  }

 private:
  /// A value keeps its room on disk while any byte of it is current, so none is large.
  static constexpr std::uint64_t max_value_bytes = 256_KiB;

  static std::vector<Extent> owned_pieces(const Entry& entry, Extent range) {
    std::vector<Extent> pieces;
    entry.tensor->contents.for_each(range, [&](Extent piece, const ContentMap::Source& source) {
      if (source.owner != &entry) return;
      while (piece.bytes != 0) {
        if (pieces.empty() || pieces.back().end() != piece.offset ||
            pieces.back().bytes == max_value_bytes) {
          pieces.push_back({piece.offset, 0});
        }
        const std::uint64_t bytes = std::min(piece.bytes, max_value_bytes - pieces.back().bytes);
        pieces.back().bytes += bytes;
        piece = {piece.offset + bytes, piece.bytes - bytes};
      }
    });
    return pieces;
  }

  std::uint64_t fetch(Entry& entry, Extent piece, const ContentMap::Source& source,
                      Urgency urgency) {
    const std::span<std::byte> to = bytes_of(entry, piece);
    if (source.owner != nullptr) {
      if (source.owner != &entry)
        std::memcpy(to.data(), bytes_of(*source.owner, piece).data(), to.size());
      return 0;
    }
    if (!source.value && !source.attached) {
      std::memset(to.data(), 0, to.size());
      return 0;
    }
    JobPtr job = make_job(Direction::read, "fetch of", label_of(entry));
    if (source.value) {
      space_.plan_read(*job, source.value, piece.offset - source.value_start, to,
                       piece.end() == entry.range.end());
    } else {
      const Tensor& tensor = *entry.tensor;
      job->owner = tensor.file;
      if (piece == entry.range) read_in_place(*job, entry);
      if (piece != entry.range) {
        add_parts(*job, *tensor.file, tensor.file_offset + piece.offset, to, queue_.limits());
      }
    }
    start({std::move(job), &entry, piece, nullptr}, urgency);
    return piece.bytes;
  }

  /// Reads the aligned window round an attached range straight into its block. Where that leaves
  /// the data misaligned, each part slides down by under 64 bytes as it lands. The bytes that
  /// would slide into the part before, which may still be in flight, are set aside until the end.
  void read_in_place(Job& job, Entry& entry) const {
    const std::uint64_t offset = entry.tensor->file_offset + entry.range.offset;
    const std::size_t head = offset % store_alignment;
    const std::size_t slide = head % lease_alignment;
    const std::size_t total = head + entry.range.bytes;
    const std::size_t step = queue_.limits().direct_bytes;
    entry.data = entry.block + (head - slide);
    for (std::size_t at = 0; at < total; at += step) {
      const std::size_t bytes = std::min(step, total - at);
      job.parts.push_back({.file = entry.tensor->file.get(),
                           .window = {offset - head + at, round_up(bytes, store_alignment)},
                           .data = {entry.block + at, bytes},
                           .memory = entry.block + at,
                           .item = at / step});
    }
    if (slide == 0) return;
    const auto seams =
        std::make_shared<std::vector<std::array<std::byte, lease_alignment>>>(job.parts.size());
    job.inspect = [seams, slide](const Part& part) {
      const std::size_t cut = std::min(slide, part.data.size());
      std::memcpy((*seams)[part.item].data(), part.memory, cut);
      std::memmove(part.memory, part.memory + cut, part.data.size() - cut);
    };
    job.finish = [seams, slide](Job& ended) {
      for (const Part& part : std::span(ended.parts.begin() + 1, ended.parts.end())) {
        std::memcpy(part.memory - slide, (*seams)[part.item].data(),
                    std::min(slide, part.data.size()));
      }
    };
  }

  void start(Arrival arrival, Urgency urgency) {
    const JobPtr job = std::move(arrival.job);
    Entry& entry = *arrival.entry;
    make_room_for_arrival();
    job->finish = [this, arrival = std::move(arrival),
                   first = std::move(job->finish)](Job& ended) mutable {
      if (first) first(ended);
      arrival.job = ended.shared_from_this();
      const std::lock_guard lock(arrivals_mutex_);
      arrivals_.push_back(std::move(arrival));
      has_arrivals_ = true;
    };
    entry.jobs.push_back(job);
    entry.direction = job->direction;
    ++entry.jobs_running;
    ++jobs_running_;
    queue_.submit(job, urgency);
  }

  /// The I/O thread must not lose a job's notice to a failed allocation.
  void make_room_for_arrival() {
    const std::lock_guard lock(arrivals_mutex_);
    if (arrivals_.capacity() <= jobs_running_) arrivals_.reserve(2 * jobs_running_ + 16);
  }

  void apply(const Arrival& arrival) {
    Entry& entry = *arrival.entry;
    --jobs_running_;
    if (--entry.jobs_running == 0) entry.jobs.clear();
    if (arrival.job->error) {
      entry.error = arrival.job->error;
      if (entry.direction == Direction::read) entry.valid = false;
    } else if (arrival.value) {
      // Another entry may have taken over some of the piece meanwhile.
      for (const Extent piece : owned_pieces(entry, arrival.piece)) {
        entry.tensor->contents.assign(
            piece, {.value = arrival.value, .value_start = arrival.piece.offset});
      }
    }
  }

  TransferQueue& queue_;
  SwapSpace& space_;
  Meter& meter_;
  std::size_t jobs_running_ = 0;
  std::vector<Arrival> collected_;

  std::mutex arrivals_mutex_;  ///< Shared with the I/O thread.
  std::vector<Arrival> arrivals_;
  std::atomic<bool> has_arrivals_ = false;
};
using Mover = BasicMover<>;

}  // namespace spillway::detail
