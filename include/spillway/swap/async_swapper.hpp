#pragma once

#include <filesystem>
#include <memory>
#include <mutex>
#include <span>
#include <string_view>
#include <vector>

#include <spillway/core/detail/pages.hpp>
#include <spillway/core/detail/stamped_ptr.hpp>
#include <spillway/core/tensor_view.hpp>
#include <spillway/io/auto_io.hpp>
#include <spillway/io/detail/transfer_engine.hpp>
#include <spillway/swap/detail/key_table.hpp>
#include <spillway/swap/detail/tensor_files.hpp>
#include <spillway/swap/options.hpp>
#include <spillway/swap/ticket.hpp>

namespace spillway {

/// Asks `swap_out` to write from the caller's memory instead of copying it.
struct Borrow {
  explicit Borrow() = default;
};
inline constexpr Borrow borrow{};

/// Moves byte strings between memory and private, checksummed swap files, in the background.
///
/// Calls are thread-safe, and those on one key take effect in program order. Memory given to
/// `swap_in`, or borrowed, is the swapper's until the ticket completes, with or without success.
/// `Alignment` is that of the drive's direct I/O, in bytes. Memory aligned to it is not copied.
template <IoBackend Backend = AutoIo, std::size_t Alignment = 4096>
class AsyncSwapper {
  static_assert(Alignment != 0 && (Alignment & (Alignment - 1)) == 0,
                "spillway: Alignment must be a power of two");
  static_assert(Alignment <= 2_MiB, "spillway: Alignment must be at most 2 MiB");

 public:
  explicit AsyncSwapper(SwapOptions options)
      : AsyncSwapper(std::move(options), default_backend()) {}
  AsyncSwapper(SwapOptions options, Backend backend)
      : state_(std::make_unique<State>(checked(std::move(options)), std::move(backend))) {}

  /// Copies `source` to staging, blocking only while that is full. The source is free on return.
  Ticket swap_out(std::string_view key, std::span<const std::byte> source) {
    check_can_write(true);
    return state_->tickets.issue(state_->keys.write(key, source, false));
  }

  /// Writes from `source`, which must stay unchanged until the ticket completes.
  Ticket swap_out(std::string_view key, std::span<const std::byte> source, Borrow) {
    check_can_write(false);
    return state_->tickets.issue(state_->keys.write(key, source, true));
  }

  /// Throws `unknown_tensor` for a missing key, and `mismatch` for a wrong size.
  Ticket swap_in(std::string_view key, std::span<std::byte> destination) {
    return state_->tickets.issue(state_->keys.read(key, std::nullopt, destination));
  }

  /// Reads a part of the value: `destination.size()` bytes from `offset`.
  Ticket swap_in(std::string_view key, std::span<std::byte> destination, std::uint64_t offset) {
    return state_->tickets.issue(state_->keys.read(key, offset, destination));
  }

  /// Copies out each tensor under its key. If a batch call throws, what it started has ended.
  Ticket swap_out_tensors(std::span<const std::string> keys,
                          std::span<const ConstTensorView> tensors) {
    check_can_write(true);
    return batch(keys, tensors, [&](const auto& key, const auto& tensor) {
      return state_->keys.write(key, tensor.bytes(), false);
    });
  }
  Ticket swap_in_tensors(std::span<const std::string> keys, std::span<const TensorView> tensors) {
    return batch(keys, tensors, [&](const auto& key, const auto& tensor) {
      return state_->keys.read(key, std::nullopt, tensor.bytes());
    });
  }

  /// Copies out each tensor to a raw file of its own, which DeepSpeed can read. These files have
  /// no checksums, and are the caller's to remove.
  Ticket swap_out_files(std::span<const std::filesystem::path> paths,
                        std::span<const ConstTensorView> tensors, TensorFileOptions options = {}) {
    check_staging();
    return batch(paths, tensors, [&](const auto& path, const auto& tensor) {
      return state_->files.write(path, tensor, options);
    });
  }
  Ticket swap_in_files(std::span<const std::filesystem::path> paths,
                       std::span<const TensorView> tensors, TensorFileOptions options = {}) {
    return batch(paths, tensors, [&](const auto& path, const auto& tensor) {
      return state_->files.read(path, tensor, options);
    });
  }

  /// Returns when the ticket is complete, and throws its failure, each time it is called.
  void wait(const Ticket& ticket) { state_->tickets.wait(ticket); }
  /// Whether `wait` would return or throw at once.
  bool is_done(const Ticket& ticket) const { return state_->tickets.is_done(ticket); }

  /// Waits for every call made so far, and throws the first failure not yet reported. Its
  /// message names those that it reports too; another call gives any that are left.
  void flush() {
    state_->queue.drain();
    state_->space.trim();
    state_->tickets.flush();
  }

  /// Forgets a key, if it is there. Reads already asked for still get their data.
  void erase(std::string_view key) {
    state_->keys.erase(key);
    state_->space.trim();
  }
  bool contains(std::string_view key) const { return state_->keys.contains(key); }
  std::size_t size_bytes(std::string_view key) const { return state_->keys.size_bytes(key); }

  /// Adds the caller's memory, pinned or not, to staging. Each buffer must be aligned, hold
  /// `min_buffer_bytes()` and overlap no other; otherwise none is added.
  void add_buffers(std::span<const std::span<std::byte>> buffers) {
    const std::lock_guard lock(state_->supplied_mutex);
    std::vector<std::span<std::byte>> all = state_->supplied;
    for (const std::span<std::byte> buffer : buffers) {
      check_buffer(buffer, all);
      all.push_back(buffer);
    }
    for (const std::span<std::byte> buffer : buffers) {
      state_->queue.add_staging(buffer, state_->queue.limits().direct_bytes, true);
    }
    state_->supplied = std::move(all);
  }
  bool has_buffers() const {
    const std::lock_guard lock(state_->supplied_mutex);
    return !state_->supplied.empty();
  }
  std::size_t min_buffer_bytes() const { return state_->queue.limits().staged_bytes; }

  /// Waits for the calls made so far, and gives back the buffers added. Failures are left for
  /// `wait` or `flush` to report.
  std::vector<std::span<std::byte>> release_buffers() {
    const std::lock_guard lock(state_->supplied_mutex);
    state_->queue.drain();
    state_->queue.remove_supplied_staging();
    return std::exchange(state_->supplied, {});
  }

  SwapStats stats() const {
    const auto [keys, live_bytes] = state_->keys.totals();
    const auto [waited, waited_for_staging] = state_->queue.waited_seconds();
    return {keys,   live_bytes,         state_->space.disk_bytes(), state_->queue.staging_bytes(),
            waited, waited_for_staging, state_->queue.stats()};
  }

 private:
  static Backend default_backend() {
    static_assert(std::default_initializable<Backend>,
                  "spillway: this backend has no default; pass one after the swapper's options");
    if constexpr (std::default_initializable<Backend>) return Backend();
  }

  struct State {
    State(const SwapOptions& options, Backend backend)
        : staging(detail::round_down(options.staging_bytes, Alignment)),
          engine(std::move(backend), options.io, Alignment,
                 detail::chunk_bytes_for(options.staging_bytes, Alignment)),
          space(queue, options.dirs, options.disk_quota_bytes),
          keys(queue, space, tickets, options.io) {
      staging.keep_from_children();
      staging.populate();
      queue.add_staging(staging.bytes(),
                        std::min(queue.limits().direct_bytes, staging.bytes().size() / 2), false);
    }
    ~State() { queue.drain(); }  // Jobs call into the members that go before the engine.

    detail::Pages staging;
    detail::TransferEngine<Backend> engine;
    detail::TransferQueue& queue = engine.queue();
    detail::SwapSpace space;
    detail::TicketOffice tickets{queue};
    detail::KeyTable keys;
    detail::TensorFiles files{queue, tickets};
    std::mutex supplied_mutex;
    std::vector<std::span<std::byte>> supplied;
  };

  static SwapOptions checked(SwapOptions options) {
    if (options.staging_bytes != 0 && options.staging_bytes < Alignment) {
      detail::fail(Errc::invalid_argument, "AsyncSwapper: staging_bytes is ", options.staging_bytes,
                   "; it must be 0 or at least the alignment, ", Alignment);
    }
    options.io = detail::with_default_depth(options.io, SwapOptions().io);
    return options;
  }

  void check_staging() const {
    if (state_->staging.bytes().empty() && state_->queue.staging_bytes() == 0) {
      detail::fail(Errc::invalid_argument,
                   "swap_out: there is no staging memory; set staging_bytes or call add_buffers");
    }
  }

  void check_can_write(bool copying) const {
    if (!state_->space.has_files()) {
      detail::fail(Errc::invalid_argument, "swap_out: there is no swap folder; set dirs");
    }
    if (copying) check_staging();
  }

  void check_buffer(std::span<std::byte> buffer,
                    const std::vector<std::span<std::byte>>& others) const {
    if (!detail::is_aligned(buffer.data(), Alignment) || buffer.size() < min_buffer_bytes()) {
      detail::fail(Errc::invalid_argument, "add_buffers: a buffer must be aligned to ", Alignment,
                   " bytes and hold at least ", min_buffer_bytes(), "; this one holds ",
                   buffer.size(), " and is off by ",
                   reinterpret_cast<std::uintptr_t>(buffer.data()) % Alignment);
    }
    const std::less<> before;
    for (const std::span<std::byte> other : others) {
      if (before(buffer.data(), other.data() + other.size()) &&
          before(other.data(), buffer.data() + buffer.size())) {
        detail::fail(Errc::invalid_argument, "add_buffers: two buffers overlap");
      }
    }
  }

  template <class Name, class View, class Start>
  Ticket batch(std::span<const Name> names, std::span<const View> tensors, Start start) {
    if (names.size() != tensors.size()) {
      detail::fail(Errc::invalid_argument, "a batch has ", tensors.size(), " tensors but ",
                   names.size(), " keys or paths");
    }
    Ticket ticket = detail::TicketOffice::with_room(names.size());
    try {
      for (std::size_t i = 0; i < names.size(); ++i) {
        state_->tickets.add(ticket, start(names[i], tensors[i]));
      }
    } catch (...) {
      state_->tickets.settle(ticket);
      throw;
    }
    state_->queue.send_held();
    return ticket;
  }

  detail::StampedPtr<State> state_;
};

}  // namespace spillway
