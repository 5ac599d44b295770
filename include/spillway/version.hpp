// The release's number, and what every header needs of the compiler.
#pragma once

#define SPILLWAY_VERSION_MAJOR 0
#define SPILLWAY_VERSION_MINOR 2
#define SPILLWAY_VERSION_PATCH 0
/// For comparisons: 1.2.3 is 10203.
#define SPILLWAY_VERSION \
  (SPILLWAY_VERSION_MAJOR * 10000 + SPILLWAY_VERSION_MINOR * 100 + SPILLWAY_VERSION_PATCH)

// Compilers go on after #error, with hundreds more. A missing file stops them.
#if __cplusplus <= 201703L
#error "spillway needs C++20 (-std=c++20); docs/embedding.md shows a wrapper for older programs"
#include <compile this file as C++20>
#elif !defined(__cpp_exceptions)
#error "spillway needs exceptions (-fexceptions); docs/embedding.md shows a wrapper without them"
#include <compile this file with exceptions>
#endif
