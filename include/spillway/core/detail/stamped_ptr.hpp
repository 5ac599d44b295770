#pragma once

#include <cstdint>
#include <memory>
#include <utility>

#include <spillway/core/detail/fork_guard.hpp>

namespace spillway::detail {

/// Owns an object that several libraries may share, and refuses those that were built so that they
/// disagree with its maker about the layout. It refuses a forked child too, in which the object is
/// never destroyed, since its files and rings are still the parent's.
template <class T>
class StampedPtr {
 public:
  explicit StampedPtr(std::unique_ptr<T> object)
      : object_(nullptr, {[](T* made) { delete made; }}) {
    object_.reset(object.release());
  }

  T* operator->() const {
    if (stamp_ != this_build || !object_) [[unlikely]]
      refuse();
    object_.get_deleter().guard.check();
    return object_.get();
  }
  T& operator*() const { return *operator->(); }

 private:
  struct Deleter {
    void (*destroy)(T*);
    ForkGuard guard{};

    void operator()(T* object) const {
      if (!guard.forked()) destroy(object);
    }
  };

  static constexpr std::uint32_t this_build =
#if defined(_LIBCPP_VERSION)
      (1U << 29) |
#elif !_GLIBCXX_USE_CXX11_ABI
      (1U << 30) |
#endif
#ifdef _GLIBCXX_DEBUG
      (1U << 31) |
#endif
      SPILLWAY_VERSION;

  [[noreturn]] void refuse() const {
    if (stamp_ == this_build) fail(Errc::invalid_argument, "this object has been moved from");
    fail(Errc::mismatch,
         "this object was made by code with another version of spillway, another standard library "
         "or another setting of _GLIBCXX_DEBUG or _GLIBCXX_USE_CXX11_ABI; build both alike");
  }

  std::uint32_t stamp_ = this_build;  ///< First, in every version.
  std::unique_ptr<T, Deleter> object_;
};

}  // namespace spillway::detail
