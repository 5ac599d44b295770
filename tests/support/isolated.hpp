// Runs a part of a test in a child process, where it may give up rights for good.
#pragma once

#include <linux/filter.h>
#include <linux/fs.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <fstream>
#include <source_location>

#include "support/test.hpp"

namespace spillway::test {

inline constexpr int skipped_status = 77;

/// For the child: Catch2 cannot report from there.
inline void expect(bool condition, std::source_location where = std::source_location::current()) {
  if (condition) return;
  std::fprintf(stderr, "%s:%u: failed in the child\n", where.file_name(), where.line());
  ::_exit(1);
}
template <class Action>
void expect_error(Errc code, Action action,
                  std::source_location where = std::source_location::current()) {
  const auto error = error_of(action);
  if (error && error->code() != code) std::fprintf(stderr, "%s\n", error->what());
  expect(error && error->code() == code, where);
}
inline void skip_unless(bool possible) {
  if (!possible) ::_exit(skipped_status);
}

/// `needs` says what the machine lacks if `body` skips.
template <class Body>
void isolated(const char* needs, Body body) {
  std::fflush(nullptr);
  const pid_t child = ::fork();
  if (child == 0) {
    if (const auto error = error_of(body)) {
      std::fprintf(stderr, "%s\n", error->what());
      ::_exit(1);
    }
    ::_exit(0);
  }
  int status = -1;
  ::waitpid(child, &status, 0);
  if (WIFEXITED(status) && WEXITSTATUS(status) == skipped_status) return report_skip(needs);
  CHECK(status == 0);
}

/// Makes one system call fail with EPERM, as a container's profile does.
inline void forbid(unsigned call) {
  std::array<sock_filter, 4> filter{{
      {BPF_LD | BPF_W | BPF_ABS, 0, 0, offsetof(seccomp_data, nr)},
      {BPF_JMP | BPF_JEQ | BPF_K, 0, 1, call},
      {BPF_RET | BPF_K, 0, 0, SECCOMP_RET_ERRNO | EPERM},
      {BPF_RET | BPF_K, 0, 0, SECCOMP_RET_ALLOW},
  }};
  const sock_fprog program{filter.size(), filter.data()};
  skip_unless(::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
              ::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0);
}

/// From here on only this process sees its mounts. The root mounts as it is, others through a user
/// namespace.
inline void own_mounts() {
  if (::unshare(CLONE_NEWNS) != 0) {
    const auto user = ::getuid();
    const auto group = ::getgid();
    skip_unless(::unshare(CLONE_NEWUSER | CLONE_NEWNS) == 0);
    std::ofstream("/proc/self/setgroups") << "deny";
    std::ofstream("/proc/self/uid_map") << "0 " << user << " 1";
    std::ofstream("/proc/self/gid_map") << "0 " << group << " 1";
  }
  // Before glibc 2.36, <sys/mount.h> clashes with the <linux/fs.h> that liburing includes.
  constexpr unsigned long all_private = MS_REC | MS_PRIVATE;
  skip_unless(::syscall(SYS_mount, nullptr, "/", nullptr, all_private, nullptr) == 0);
}

inline void mount_private(const std::filesystem::path& at, const char* type, const char* options,
                          unsigned long flags = 0) {
  own_mounts();
  skip_unless(::syscall(SYS_mount, type, at.c_str(), type, flags, options) == 0);
}

inline std::size_t peak_resident_bytes() {
  rusage usage{};
  ::getrusage(RUSAGE_SELF, &usage);
  return static_cast<std::size_t>(usage.ru_maxrss) * 1024;
}

inline void limit(int resource, rlim_t value) {
  rlimit limits{};
  ::getrlimit(resource, &limits);
  limits.rlim_cur = std::min(value, limits.rlim_max);
  expect(::setrlimit(resource, &limits) == 0);
}

}  // namespace spillway::test
