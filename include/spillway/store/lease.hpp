// The handles that a store gives out. Each is move-only, may be ended on any thread, and may
// outlive its store.
#pragma once

#include <exception>
#include <memory>
#include <span>
#include <utility>

#include <spillway/core/detail/fork_guard.hpp>
#include <spillway/store/detail/step/hold.hpp>

namespace spillway {

namespace detail {

struct OpenStep;

/// A share in whichever kind of store gave out a handle. It is empty once taken or moved from.
class StoreShare {
 public:
  StoreShare() = default;
  template <class Store>
  explicit StoreShare(Store& store) noexcept
      : store_(store.shared_from_this(), &store), process_(&store.process()) {}

  explicit operator bool() const noexcept { return store_ != nullptr; }
  void* get() const {
    process_->check();
    return store_.get();
  }
  /// Calls `end(store)`, unless it is empty or this process is a fork.
  template <class End>
  void end(End end) noexcept {
    const std::shared_ptr<void> store = std::move(store_);
    if (store && !process_->forked()) end(store.get());
  }

 private:
  std::shared_ptr<void> store_;
  const ForkGuard* process_ = nullptr;
};

struct LeaseCalls {
  void (*release)(void* store, const Hold& hold, bool abandoned);
  Hold (*copy)(void* store, const Hold& hold);

  template <class Store>
  static const LeaseCalls* of() {
    static constexpr LeaseCalls calls{
        [](void* store, const Hold& hold, bool abandoned) {
          static_cast<Store*>(store)->release(hold, abandoned);
        },
        [](void* store, const Hold& hold) { return static_cast<Store*>(store)->copy(hold); }};
    return &calls;
  }
};

}  // namespace detail

/// Keeps a tensor in memory until it is destroyed or released. Host memory is aligned to 64 bytes,
/// or as `attach` was told. Device memory is aligned to 256, and is for work that is queued
/// meanwhile on the access's stream.
template <class Byte>
class BasicLease {
 public:
  BasicLease() = default;
  /// For the store's use.
  template <class Store>
  BasicLease(Store& store, const detail::Hold& hold) noexcept
      : BasicLease(detail::StoreShare(store), detail::LeaseCalls::of<Store>(), hold) {}
  BasicLease(BasicLease&&) noexcept = default;
  BasicLease& operator=(BasicLease&& other) noexcept {
    if (this == &other) return *this;
    release();
    store_ = std::move(other.store_);
    calls_ = other.calls_;
    hold_ = other.hold_;
    exceptions_ = other.exceptions_;
    return *this;
  }
  /// If an exception ends an `overwrite`, the range cannot be read until it is written or
  /// discarded.
  ~BasicLease() {
    end(store_ && hold_.mode == detail::Mode::overwrite &&
        std::uncaught_exceptions() > exceptions_);
  }

  void release() noexcept { end(false); }
  explicit operator bool() const noexcept { return static_cast<bool>(store_); }

  /// Of a host lease.
  std::span<Byte> bytes() const& {
    if (hold().device.kind != DeviceKind::cpu) refuse_bytes();
    return {hold_.block->data, hold_.block->range.bytes};
  }
  BasicTensorView<Byte> view() const& {
    const detail::Range range = hold().range();
    return {hold_.block->data, range.spec().dtype, range.shape(), hold_.device};
  }
  void bytes() const&& = delete;  // The memory would go with the temporary: name the lease.
  void view() const&& = delete;   // The memory would go with the temporary: name the lease.

  /// A private copy in the same kind of memory, which is charged to the budget and ends with its
  /// lease.
  [[nodiscard]] BasicLease<std::byte> copy() const {
    const detail::Hold& source = hold();
    return {store_, calls_, calls_->copy(store_.get(), source)};
  }

 private:
  template <class>
  friend class BasicLease;

  BasicLease(detail::StoreShare store, const detail::LeaseCalls* calls,
             const detail::Hold& hold) noexcept
      : store_(std::move(store)),
        calls_(calls),
        hold_(hold),
        exceptions_(hold.mode == detail::Mode::overwrite ? std::uncaught_exceptions() : 0) {}

  void end(bool abandoned) noexcept {
    store_.end([&](void* store) { calls_->release(store, hold_, abandoned); });
  }

  const detail::Hold& hold() const {
    if (!store_) detail::fail(Errc::invalid_argument, "this lease is empty or released");
    store_.get();
    return hold_;
  }

  [[noreturn]] void refuse_bytes() const {
    detail::fail(Errc::invalid_argument, "bytes of '", hold_.range().label(),
                 "': this lease is in device memory; use view(), or lease with {.host = true}");
  }

  detail::StoreShare store_;
  const detail::LeaseCalls* calls_ = nullptr;
  detail::Hold hold_;
  int exceptions_ = 0;
};

using ReadLease = BasicLease<const std::byte>;
using WriteLease = BasicLease<std::byte>;

/// Keeps a part of the budget free for memory that the engine allocates itself.
class [[nodiscard]] Reservation {
 public:
  Reservation() = default;
  /// These two are for the store's use.
  template <class Store>
  static Reservation on_host(Store& store, std::size_t bytes) {
    store.reserve(bytes);
    return {store, bytes,
            [](void* of, std::size_t held) { static_cast<Store*>(of)->unreserve(held); }};
  }
  template <class Store>
  static Reservation on_device(Store& store, std::size_t bytes) {
    store.reserve_device(bytes);
    return {store, bytes,
            [](void* of, std::size_t held) { static_cast<Store*>(of)->unreserve_device(held); }};
  }

  Reservation(Reservation&& other) noexcept
      : store_(std::move(other.store_)), bytes_(std::exchange(other.bytes_, 0)), end_(other.end_) {}
  Reservation& operator=(Reservation&& other) noexcept {
    if (this == &other) return *this;
    release();
    store_ = std::move(other.store_);
    bytes_ = std::exchange(other.bytes_, 0);
    end_ = other.end_;
    return *this;
  }
  ~Reservation() { release(); }

  void release() noexcept {
    store_.end([this, bytes = std::exchange(bytes_, 0)](void* store) { end_(store, bytes); });
  }
  std::size_t size_bytes() const noexcept { return bytes_; }

 private:
  using End = void (*)(void* store, std::size_t bytes);
  template <class Store>
  Reservation(Store& store, std::size_t bytes, End end) : store_(store), bytes_(bytes), end_(end) {}

  detail::StoreShare store_;
  std::size_t bytes_ = 0;
  End end_ = nullptr;
};

/// One pass of a loop. It ends at `finish` or with its scope, and is not recorded if an exception
/// ends it.
class [[nodiscard]] Step {
 public:
  /// For the store's use.
  template <class Store>
  Step(Store& store, detail::OpenStep& step) noexcept
      : store_(store),
        step_(&step),
        end_([](void* of, detail::OpenStep& open, bool completed) {
          static_cast<Store*>(of)->end_step(open, completed);
        }),
        join_([](void* of, detail::OpenStep& open) { static_cast<Store*>(of)->join_step(open); }) {}
  Step(Step&&) noexcept = default;
  Step& operator=(Step&&) = delete;
  ~Step() { end(std::uncaught_exceptions() <= exceptions_); }

  void finish() { end(true); }

  /// Records the calling thread's accesses too, until the step ends.
  void join() const {
    if (!store_) detail::fail(Errc::invalid_argument, "join: this step has ended");
    join_(store_.get(), *step_);
  }

 private:
  void end(bool completed) noexcept {
    store_.end([&](void* store) { end_(store, *step_, completed); });
  }

  detail::StoreShare store_;
  detail::OpenStep* step_;
  void (*end_)(void* store, detail::OpenStep& step, bool completed);
  void (*join_)(void* store, detail::OpenStep& step);
  int exceptions_ = std::uncaught_exceptions();
};

}  // namespace spillway
