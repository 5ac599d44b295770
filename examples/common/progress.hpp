#pragma once

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <string>
#include <utility>

#include <spillway/core/timer.hpp>

namespace cli {

/// A progress bar on standard error. Where that is not a terminal, it is a line every few seconds.
class Progress {
 public:
  explicit Progress(std::string title) : title_(std::move(title)) {}
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() { clear(); }

  void show(std::size_t done, std::size_t total, const std::string& note = {}) {
    if (!terminal_ && since_line_.seconds() < 5) return;
    since_line_.restart();
    constexpr std::size_t width = 24;
    std::string bar(std::min(width, done * width / std::max<std::size_t>(total, 1)), '#');
    bar.resize(width, '.');
    std::fprintf(stderr, "%s%s [%s] %zu/%zu %s%s", terminal_ ? "\r" : "", title_.c_str(),
                 bar.c_str(), done, total, note.c_str(), terminal_ ? "\033[K" : "\n");
    shown_ = terminal_;
  }

  void clear() {
    if (std::exchange(shown_, false)) std::fputs("\r\033[K", stderr);
  }

 private:
  std::string title_;
  bool terminal_ = ::isatty(STDERR_FILENO) != 0;
  bool shown_ = false;
  spillway::Timer since_line_;
};

}  // namespace cli
