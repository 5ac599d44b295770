#pragma once

#include <spillway/core/detail/pages.hpp>

namespace spillway::detail {

/// Tells a forked child from the process that made this, by a page that the kernel wipes in a
/// child.
class ForkGuard {
 public:
  ForkGuard() {
    ::madvise(page_.bytes().data(), page_bytes(), MADV_WIPEONFORK);
    page_.bytes()[0] = std::byte{1};
  }

  bool forked() const { return page_.bytes()[0] == std::byte{0}; }
  void check() const {
    if (forked()) [[unlikely]] {
      fail(Errc::invalid_argument,
           "this process is a fork of the one that made this object, and has none of its memory or "
           "threads; use it in the parent only, or make another in the child");
    }
  }

 private:
  Pages page_{1, 1};
};

}  // namespace spillway::detail
