// The handles that a store gives out. Each is move-only, may be ended on any thread, and must not
// outlive its store.
#pragma once

#include <exception>
#include <span>
#include <utility>

#include <spillway/store/detail/core.hpp>

namespace spillway {

/// Keeps a tensor in memory, aligned to 64 bytes, until it is destroyed or released.
template <class Byte>
class [[nodiscard]] BasicLease {
 public:
  BasicLease() = default;
  /// For the store's use.
  BasicLease(detail::Core& core, detail::Core::Hold hold) : core_(&core), hold_(hold) {}
  BasicLease(BasicLease&& other) noexcept
      : core_(std::exchange(other.core_, nullptr)), hold_(other.hold_) {}
  BasicLease& operator=(BasicLease&& other) noexcept {
    if (this == &other) return *this;
    release();
    core_ = std::exchange(other.core_, nullptr);
    hold_ = other.hold_;
    return *this;
  }
  ~BasicLease() { release(); }

  void release() noexcept {
    if (core_ != nullptr) std::exchange(core_, nullptr)->release(hold_);
  }
  explicit operator bool() const noexcept { return core_ != nullptr; }

  std::span<Byte> bytes() const& { return {entry().data, entry().range.bytes}; }
  BasicTensorView<Byte> view() const& {
    return {entry().data, entry().tensor->dtype, entry().shape};
  }
  void bytes() const&& = delete;  // The memory would go with the temporary: name the lease.
  void view() const&& = delete;   // The memory would go with the temporary: name the lease.

 private:
  const detail::Entry& entry() const {
    if (core_ == nullptr) detail::fail(Errc::invalid_argument, "this lease is empty or released");
    return *hold_.entry;
  }

  detail::Core* core_ = nullptr;
  detail::Core::Hold hold_;
};

using ReadLease = BasicLease<const std::byte>;
using WriteLease = BasicLease<std::byte>;

/// Keeps a part of the budget free for memory that the engine allocates itself.
class [[nodiscard]] Reservation {
 public:
  Reservation() = default;
  /// For the store's use.
  Reservation(detail::Core& core, std::size_t bytes) : core_(&core), bytes_(bytes) {
    core.reserve(bytes);
  }
  Reservation(Reservation&& other) noexcept
      : core_(other.core_), bytes_(std::exchange(other.bytes_, 0)) {}
  Reservation& operator=(Reservation&& other) noexcept {
    if (this == &other) return *this;
    release();
    core_ = other.core_;
    bytes_ = std::exchange(other.bytes_, 0);
    return *this;
  }
  ~Reservation() { release(); }

  void release() noexcept {
    if (bytes_ != 0) core_->unreserve(std::exchange(bytes_, 0));
  }
  std::size_t size_bytes() const noexcept { return bytes_; }

 private:
  detail::Core* core_ = nullptr;
  std::size_t bytes_ = 0;
};

/// One pass of a loop. It ends at `finish` or with its scope, and is not recorded if an exception
/// ends it.
class [[nodiscard]] Step {
 public:
  /// For the store's use.
  explicit Step(detail::Core& core) : core_(&core) {}
  Step(Step&& other) noexcept
      : core_(std::exchange(other.core_, nullptr)), exceptions_(other.exceptions_) {}
  Step& operator=(Step&&) = delete;
  ~Step() {
    try {
      end(std::uncaught_exceptions() <= exceptions_);
    } catch (...) {  // NOLINT(bugprone-empty-catch): only a prefetch was lost.
    }
  }

  void finish() { end(true); }

 private:
  void end(bool completed) {
    if (core_ != nullptr) std::exchange(core_, nullptr)->end_step(completed);
  }

  detail::Core* core_;
  int exceptions_ = std::uncaught_exceptions();
};

}  // namespace spillway
