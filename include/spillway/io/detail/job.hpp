// A job is one read or write that a caller asked for, cut into parts that a drive accepts.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstring>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <spillway/core/direction.hpp>
#include <spillway/io/detail/file.hpp>
#include <spillway/io/detail/one_or_more.hpp>
#include <spillway/io/detail/out_of_memory.hpp>
#include <spillway/io/detail/staging_pool.hpp>
#include <spillway/io/detail/stream_copy.hpp>

namespace spillway::detail {

enum class Urgency { demand, background };

using Clock = std::chrono::steady_clock;

/// An aligned window of a file. The bytes wanted are `data`, `skip` bytes into the window.
struct Part {
  File* file = nullptr;
  Extent window{};
  std::size_t skip = 0;
  std::span<std::byte> data{};
  /// Where the drive moves the window. Null if `data` will not do, until staging is found for it.
  std::byte* memory = nullptr;
  StagingBuffer* staging = nullptr;
  bool whole_window = false;  ///< A read needs more than `data`, to check it.
  std::size_t item = 0;       ///< For the job's `inspect`.

  /// A write's window: its data, then zeros.
  void copy_to_staging() const {
    stream_copy(memory, data.data(), data.size());
    stream_fence();
    // Even an empty memset can wait for the memory at its address.
    if (data.size() < window.bytes)
      std::memset(memory + data.size(), 0, window.bytes - data.size());
  }
};

struct Job : std::enable_shared_from_this<Job> {
  Direction direction = Direction::read;
  OneOrMore<Part> parts;
  /// Sees each part's window once it is whole in `memory`, and may throw to fail the job. Parts
  /// come in any order, on the I/O thread.
  std::function<void(const Part&)> inspect;
  /// Runs on the I/O thread when no part is left, before anyone sees `done`. It may throw too.
  std::function<void(Job&)> finish;
  /// What the parts point to. Let go, with the functions above, before `done`.
  std::shared_ptr<void> owner;
  /// Records that `finish` changes, each within `record_bytes`. They are fetched ahead of it.
  std::array<const void*, 3> records{};
  static constexpr std::size_t record_bytes = 120;
  /// Memory to free with the job, in the place of the first record. See the queue's spent jobs.
  std::weak_ptr<void> remains;
  const char* operation = "";  ///< These two start the message of a failure, unless null.
  std::string subject;

  std::optional<Error> error;  ///< Settled once `done`, as are the times.
  Clock::time_point started_at{};
  Clock::time_point finished_at{};
  std::atomic<bool> done = false;
  std::atomic<bool> reported = false;  ///< The caller has been told of `error`.

  std::uint64_t serial = 0;    ///< The queue's order of admission, from 1.
  std::size_t parts_left = 0;  ///< The I/O thread's count.
  bool staged = false;         ///< The caller has copied the parts, and `inspect` is not called.
  bool gathers = false;        ///< `inspect` fills the staging of each part, before it is written.
  std::shared_ptr<Job> next_refused;  ///< Links the jobs that there was no memory to queue.

  std::string label() const { return concat(operation, " '", subject, '\''); }
  void set_error(const Error& cause) {
    if (error) return;
    if (operation == nullptr || !with_memory([&] { error = with_context(cause, label()); }))
      error = cause;
  }
  /// Fails a job that is yet to be submitted, so that it moves nothing.
  void abandon(const Error& cause) {
    set_error(cause);
    parts = {};
  }
  /// Runs `work`, whose failure becomes the job's.
  template <class Work>
  void attempt(Work&& work) {
    on_failure(work, [this](const Error& cause) { set_error(cause); });
  }
};

using JobPtr = std::shared_ptr<Job>;

inline JobPtr make_job(Direction direction, const char* operation, std::string_view subject) {
  auto job = std::make_shared<Job>();
  job->direction = direction;
  job->operation = operation;
  job->subject = subject;
  return job;
}

/// The source of a write, in the form that parts hold. Nothing writes through it.
inline std::span<std::byte> as_source(std::span<const std::byte> bytes) {
  return {const_cast<std::byte*>(bytes.data()), bytes.size()};
}

struct PartLimits {
  std::size_t alignment = 0;
  std::size_t direct_bytes = 0;  ///< The largest part that is moved in place.
  std::size_t staged_bytes = 0;  ///< The largest that goes through staging. Every buffer holds one.
};

/// Adds parts that move `data` at `offset`: in place where file and memory are both aligned, and
/// through staging elsewhere. A write must start aligned, and is padded with zeros.
inline void add_parts(Job& job, File& file, std::uint64_t offset, std::span<std::byte> data,
                      const PartLimits& limits) {
  const std::size_t alignment = limits.alignment;
  const bool in_step = (reinterpret_cast<std::uintptr_t>(data.data()) - offset) % alignment == 0 &&
                       limits.direct_bytes != 0;
  while (!data.empty()) {
    const std::size_t skip = offset % alignment;
    const bool in_place = in_step && skip == 0 && data.size() >= alignment;
    const std::size_t most = in_place
                                 ? std::min(limits.direct_bytes, round_down(data.size(), alignment))
                             : in_step ? alignment - skip
                                       : limits.staged_bytes - skip;
    const std::size_t bytes = std::min(most, data.size());
    job.parts.push_back({.file = &file,
                         .window = {offset - skip, round_up(skip + bytes, alignment)},
                         .skip = skip,
                         .data = data.first(bytes),
                         .memory = in_place ? data.data() : nullptr});
    data = data.subspan(bytes);
    offset += bytes;
  }
}

}  // namespace spillway::detail
