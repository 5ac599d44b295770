// What happened when, in a predicted step or a real one. chrome_trace.hpp writes it for Perfetto.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <spillway/version.hpp>

namespace spillway {

enum class SpanKind { compute, read, write, stall };

/// A compute span is named after its op, a transfer after what it moves, and a stall after the
/// tensor that was waited for.
struct TimelineSpan {
  SpanKind kind = SpanKind::compute;
  std::string name{};
  double start_seconds = 0;
  double end_seconds = 0;
  std::uint64_t bytes = 0;
};

/// The memory in use from `seconds` until the next sample.
struct MemorySample {
  double seconds = 0;
  std::uint64_t bytes = 0;
};

struct Timeline {
  /// In any order. Spans of one kind may overlap.
  std::vector<TimelineSpan> spans{};
  /// In order of time.
  std::vector<MemorySample> memory{};
};

}  // namespace spillway
