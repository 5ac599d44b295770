// What every test includes: Catch2 of either version, and ways to look at errors.
#pragma once

#if __has_include(<catch2/catch_test_macros.hpp>)
#include <catch2/catch_template_test_macros.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/interfaces/catch_interfaces_capture.hpp>
#else
#include <catch2/catch.hpp>
#endif

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <optional>
#include <string_view>
#include <thread>

#include <spillway/core/error.hpp>

namespace spillway::test {

/// The Error that `action` throws, if it throws one.
template <class Action>
std::optional<Error> error_of(Action&& action) {
  try {
    static_cast<void>(action());
  } catch (const Error& error) {
    return error;
  }
  return std::nullopt;
}

/// Checks that `action` throws `code` with a message that holds each of `words`.
template <class Action, class... Words>
void check_error(Errc code, Action&& action, const Words&... words) {
  const auto error = error_of(action);
  REQUIRE(error.has_value());
  const std::string_view message = error->what();
  INFO(message);
  CHECK(error->code() == code);
  for (const auto& word : std::initializer_list<std::string_view>{words...}) {
    INFO("should mention: " << word);
    CHECK(message.find(word) != std::string_view::npos);
  }
}

/// For what another thread will bring about. If it never does, the test hangs, which meson reports.
template <class Condition>
void wait_until(Condition condition) {
  while (!condition()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

#if defined(__SANITIZE_THREAD__)
inline constexpr bool under_tsan = true;
#elif defined(__has_feature)
inline constexpr bool under_tsan = __has_feature(thread_sanitizer);
#else
inline constexpr bool under_tsan = false;
#endif

/// Says what the present case leaves out. totals.py then counts it as skipped, not passed.
inline void report_skip(const char* reason) {
  std::printf("SKIPPED: %s [%s]\n", reason, Catch::getResultCapture().getCurrentTestName().c_str());
}

inline std::filesystem::path data_dir() {
  const char* other = std::getenv("SPILLWAY_TEST_DATA");
  return other != nullptr ? other : SPILLWAY_TESTS_DIR "/data";
}

/// How many seeds a property test tries: `quick`, times SPILLWAY_TEST_SCALE when that is set.
inline unsigned seed_count(unsigned quick) {
  const char* scale = std::getenv("SPILLWAY_TEST_SCALE");
  return scale != nullptr ? quick * static_cast<unsigned>(std::stoul(scale)) : quick;
}

}  // namespace spillway::test
