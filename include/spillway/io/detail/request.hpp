#pragma once

#include <optional>
#include <vector>

#include <spillway/io/backend.hpp>
#include <spillway/io/detail/job.hpp>

namespace spillway::detail {

/// Parts that follow one another in one file, moved by one system call and whatever retries it
/// takes. This class judges each result.
class Request {
 public:
  struct Member {
    JobPtr job;
    Part* part;  ///< Null for a job with nothing to move.
  };

  enum class Outcome { finished, again, again_later };

  static constexpr std::size_t max_members = 512;  // IOV_MAX is 1024.
  /// Attempts in a row that may move nothing.
  static constexpr int max_idle_attempts = 64;

  Request() { make_room(1); }

  std::span<Member> members() { return members_; }
  /// The buffer of each slice of staging that the parts hold.
  const std::vector<StagingBuffer*>& staging() const { return staging_; }
  Direction direction() const { return direction_; }
  File& file() const { return *file_; }
  Extent extent() const { return extent_; }
  std::uint64_t moved_bytes() const { return moved_bytes_; }

  bool continues_with(const Job& job, const Part& part) {
    return members_.size() < max_members && job.direction == direction() && part.file == &file() &&
           part.window.offset == extent_.end() &&
           (members_.size() < room_ || with_memory([this] { make_room(8 * room_); }));
  }

  /// Adds the first member, or one that the request continues with. Neither allocates.
  void add(JobPtr job, Part* part) {
    if (part != nullptr && members_.empty()) {
      direction_ = job->direction;
      file_ = part->file;
      extent_.offset = part->window.offset;
    }
    if (part != nullptr) extent_.bytes += part->window.bytes;
    if (part != nullptr && part->staging != nullptr) staging_.push_back(part->staging);
    members_.push_back({std::move(job), part});
  }

  void fail(const Error& error) { error_ = error; }
  /// Fails it whatever it has moved, now or when it ends.
  void lose(const Error& error) {
    error_ = error;
    lost_ = true;
  }
  /// Whether it has written to the page cache, and the disk has yet to take that.
  bool awaits_sync() const {
    return direction_ == Direction::write && buffered_ && !synced_ && !lost_ && moved_bytes_ != 0;
  }
  void set_synced() { synced_ = true; }
  bool needs_io() const { return extent_.bytes != 0 && !error_; }

  /// Why `part` was not moved, or null if it was.
  const Error* failure_of(const Part& part) const {
    return error_ && (lost_ || end_of(part) > moved_bytes_) ? &*error_ : nullptr;
  }

  /// The system call for what is still to move.
  IoRequest next_call(std::uint32_t tag) {
    memory_.clear();
    std::uint64_t skip = moved_bytes_;
    for (const Member& member : members_) {
      const std::uint64_t skipped = std::min(skip, member.part->window.bytes);
      skip -= skipped;
      const iovec piece{member.part->memory + skipped, member.part->window.bytes - skipped};
      if (piece.iov_len == 0) continue;
      if (!memory_.empty() &&
          static_cast<std::byte*>(memory_.back().iov_base) + memory_.back().iov_len ==
              piece.iov_base) {
        memory_.back().iov_len += piece.iov_len;
      } else {
        memory_.push_back(piece);
      }
    }
    was_direct_ = file().direct();
    buffered_ = buffered_ || !was_direct_;
    return {direction(), file().fd(), extent_.offset + moved_bytes_,
            memory_,     tag,         file().is_swap()};
  }

  Outcome take_result(std::int64_t result, std::size_t alignment) {
    Outcome outcome = Outcome::finished;
    if (lost_) return outcome;
    on_failure(
        [&] {
          outcome = result < 0 ? after_error(static_cast<int>(-result))
                               : after_bytes(static_cast<std::uint64_t>(result), alignment);
        },
        [this](const Error& error) { fail(error); });
    return outcome;
  }

  void clear() {
    members_.clear();
    staging_.clear();
    extent_ = {};
    moved_bytes_ = 0;
    idle_attempts_ = 0;
    error_.reset();
    buffered_ = synced_ = lost_ = false;
  }

 private:
  void make_room(std::size_t count) {
    members_.reserve(count);
    staging_.reserve(count);
    memory_.reserve(count);
    room_ = count;
  }

  /// How far the request must get for `part`. A read's padding may lie past the end of the file.
  std::uint64_t end_of(const Part& part) const {
    const bool padded = direction() == Direction::read && !part.whole_window;
    return part.window.offset - extent_.offset +
           (padded ? part.skip + part.data.size() : part.window.bytes);
  }

  std::string describe() const {
    return concat("cannot ", direction() == Direction::read ? "read " : "write ", extent_.bytes,
                  " bytes at offset ", extent_.offset, " of ", file().name());
  }

  Outcome after_error(int number) {
    if (number == EINVAL && was_direct_) {
      file().fall_back();
      return Outcome::again;
    }
    if ((number != EINTR && number != EAGAIN) || ++idle_attempts_ > max_idle_attempts) {
      throw os_failure(number, describe());
    }
    return number == EAGAIN ? Outcome::again_later : Outcome::again;
  }

  Outcome after_bytes(std::uint64_t bytes, std::size_t alignment) {
    if (bytes > extent_.bytes - moved_bytes_) {
      detail::fail(Errc::io, describe(), ": the backend reports ", bytes, " bytes");
    }
    const std::uint64_t before = moved_bytes_;
    moved_bytes_ += bytes;
    const std::uint64_t needed = end_of(*members_.back().part);
    if (moved_bytes_ >= needed) return Outcome::finished;
    if (direction() == Direction::read) {
      const std::uint64_t size = file().size_bytes();
      if (size <= extent_.offset + moved_bytes_) {
        detail::fail(Errc::io, describe(), ": the file is truncated; it ends at ", size);
      }
    }
    // Direct I/O must resume aligned, which repeats a few bytes.
    if (was_direct_ && round_down(moved_bytes_, alignment) > before) {
      moved_bytes_ = round_down(moved_bytes_, alignment);
    }
    idle_attempts_ = bytes == 0 ? idle_attempts_ + 1 : 0;
    if (idle_attempts_ > max_idle_attempts) {
      detail::fail(Errc::io, describe(), ": the drive keeps moving nothing");
    }
    return Outcome::again;
  }

  std::vector<Member> members_;
  std::vector<StagingBuffer*> staging_;
  std::vector<iovec> memory_;
  std::size_t room_ = 0;
  Direction direction_ = Direction::read;
  File* file_ = nullptr;
  Extent extent_;
  std::uint64_t moved_bytes_ = 0;
  int idle_attempts_ = 0;
  bool was_direct_ = false;  ///< Of the latest call.
  bool buffered_ = false;    ///< Of any.
  bool synced_ = false;
  bool lost_ = false;
  std::optional<Error> error_;
};

}  // namespace spillway::detail
