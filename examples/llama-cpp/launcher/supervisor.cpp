#include "launcher/supervisor.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>

#include "shared/messages.hpp"

namespace spillway_llama {
namespace {

/// Job control still stops the launcher, as the shell expects.
sigset_t handled_signals() {
  sigset_t signals;
  ::sigfillset(&signals);
  for (const int number : {SIGTSTP, SIGTTIN, SIGTTOU}) ::sigdelset(&signals, number);
  return signals;
}

class Witness {
 public:
  Witness() {
    std::array<int, 2> ends{};
    check_call(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0,
               "socketpair");
    check_call((process_ = ::fork()) >= 0, "cannot start a process");
    if (process_ == 0) {
      // Under a name of its own, so that what is sent to the launcher by name does not come here.
      ::dup2(ends[1], STDIN_FILENO);
      ::close(STDOUT_FILENO);
      ::close(STDERR_FILENO);
      ::execl("/proc/self/exe", witness_name, nullptr);
      ::_exit(EXIT_FAILURE);
    }
    ::close(ends[1]);
    socket_ = ends[0];
  }
  Witness(const Witness&) = delete;
  Witness& operator=(const Witness&) = delete;
  ~Witness() {
    ::kill(process_, SIGKILL);
    ::waitpid(process_, nullptr, 0);
    ::close(socket_);
  }

  bool also_got(int number) const {
    char answer = 0;
    return ::send(socket_, &number, sizeof number, MSG_NOSIGNAL) == sizeof number &&
           ::recv(socket_, &answer, 1, 0) == 1 && answer != 0;
  }

 private:
  pid_t process_ = -1;
  int socket_ = -1;
};

pid_t start(std::vector<std::string>& command, const sigset_t& mask, sighandler_t on_child) {
  std::vector<char*> words;
  for (std::string& word : command) words.push_back(word.data());
  words.push_back(nullptr);
  std::array<int, 2> failure{};
  check_call(::pipe2(failure.data(), O_CLOEXEC) == 0, "pipe");
  const pid_t launcher = ::getpid();
  const pid_t child = ::fork();
  check_call(child >= 0, "cannot start a process");
  if (child == 0) {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);  // The one signal that cannot be passed on.
    ::signal(SIGCHLD, on_child);
    ::sigprocmask(SIG_SETMASK, &mask, nullptr);
    if (::getppid() == launcher) ::execvp(words[0], words.data());
    const int error = errno;
    ::_exit(::write(failure[1], &error, sizeof error) < 0 ? 126 : 127);
  }
  ::close(failure[1]);
  int error = 0;
  const bool failed = ::read(failure[0], &error, sizeof error) > 0;
  ::close(failure[0]);
  if (failed) throw CannotRun{error};
  return child;
}

}  // namespace

int witness() {
  for (int number = 0; ::recv(STDIN_FILENO, &number, sizeof number, MSG_WAITALL) > 0;) {
    sigset_t one;
    ::sigemptyset(&one);
    ::sigaddset(&one, number);
    const timespec at_once{};
    const char got = ::sigtimedwait(&one, nullptr, &at_once) == number ? 1 : 0;
    ::send(STDIN_FILENO, &got, 1, MSG_NOSIGNAL);
  }
  return EXIT_SUCCESS;
}

int supervise(std::vector<std::string> command) {
  const sigset_t signals = handled_signals();
  sigset_t before;
  ::sigprocmask(SIG_BLOCK, &signals, &before);
  const sighandler_t on_child = ::signal(SIGCHLD, SIG_DFL);
  const pid_t child = start(command, before, on_child);
  const Witness witness;
  for (;;) {
    const int number = ::sigwaitinfo(&signals, nullptr);
    if (number == SIGCHLD) {
      if (int status = 0; ::waitpid(child, &status, WNOHANG) == child) return status;
    } else if (number > 0 && (!witness.also_got(number) || ::getpgid(child) != ::getpgrp())) {
      ::kill(child, number);
    }
  }
}

void end_as(int wait_status) {
  if (WIFEXITED(wait_status)) std::exit(WEXITSTATUS(wait_status));
  const int number = WTERMSIG(wait_status);
  const rlimit no_core{};
  ::setrlimit(RLIMIT_CORE, &no_core);
  ::signal(number, SIG_DFL);
  sigset_t one;
  ::sigemptyset(&one);
  ::sigaddset(&one, number);
  ::sigprocmask(SIG_UNBLOCK, &one, nullptr);
  ::raise(number);
  std::exit(128 + number);  // A container's first process ignores its own signals.
}

}  // namespace spillway_llama
