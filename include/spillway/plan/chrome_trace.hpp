// Timelines in Chrome's trace format, which Perfetto and chrome://tracing open.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <spillway/core/error.hpp>
#include <spillway/plan/detail/json_text.hpp>
#include <spillway/plan/timeline.hpp>

namespace spillway {
namespace detail {

inline std::int64_t to_nanoseconds(double seconds) {
  if (!(std::abs(seconds) < 9e9)) {
    fail(Errc::invalid_argument, "cannot write the timeline: it holds a time of ", seconds,
         " seconds, and the format ends at 9e9");
  }
  return std::llround(seconds * 1e9);
}

inline std::string json_microseconds(std::int64_t nanoseconds) {
  return json_number(static_cast<double>(nanoseconds) / 1000);
}

/// Appends the events of one timeline as process `pid`, each after a comma.
inline void append_events(std::string& text, const Timeline& timeline, std::string_view title,
                          int pid) {
  constexpr std::array<const char*, 4> kinds{"compute", "read", "write", "stall"};
  const auto event = [&](char phase, std::string_view name, const auto&... rest) {
    text += concat(",\n{\"ph\": \"", phase, "\", \"pid\": ", pid, ", \"name\": ", json_string(name),
                   rest..., '}');
  };
  event('M', "process_name", ", \"args\": {\"name\": ", json_string(title), '}');

  std::vector<std::pair<std::int64_t, const TimelineSpan*>> spans;
  spans.reserve(timeline.spans.size());
  for (const TimelineSpan& span : timeline.spans) {
    spans.emplace_back(to_nanoseconds(span.start_seconds), &span);
  }
  std::sort(spans.begin(), spans.end());
  // Viewers drop spans that overlap on one track, so each kind gets as many tracks as it needs.
  std::array<std::vector<std::int64_t>, kinds.size()> track_ends;
  for (const auto& [start, span] : spans) {
    const auto kind = static_cast<std::size_t>(span->kind);
    const std::int64_t end = std::max(start, to_nanoseconds(span->end_seconds));
    std::vector<std::int64_t>& ends = track_ends.at(kind);
    std::size_t track = 0;
    while (track < ends.size() && ends[track] > start) ++track;
    const std::size_t tid = 1 + kind + kinds.size() * track;
    if (track == ends.size()) {
      ends.emplace_back();
      const std::string name = track == 0 ? kinds[kind] : concat(kinds[kind], ' ', track + 1);
      event('M', "thread_name", ", \"tid\": ", tid, ", \"args\": {\"name\": \"", name, "\"}");
    }
    ends[track] = end;
    event('X', span->name, ", \"cat\": \"", kinds[kind], "\", \"tid\": ", tid,
          ", \"ts\": ", json_microseconds(start), ", \"dur\": ", json_microseconds(end - start),
          ", \"args\": {\"bytes\": ", span->bytes, '}');
  }
  for (const MemorySample& sample : timeline.memory) {
    event('C', "memory", ", \"ts\": ", json_microseconds(to_nanoseconds(sample.seconds)),
          ", \"args\": {\"bytes\": ", sample.bytes, '}');
  }
}

inline std::string chrome_document(std::string_view events) {
  return concat(R"({"displayTimeUnit": "ms", "traceEvents": [)", events.substr(1), "]}\n");
}

}  // namespace detail

/// One track each for compute, reads, writes and stalls (more where spans overlap), and a counter
/// for memory.
inline std::string to_chrome_trace(const Timeline& timeline, std::string_view title = "spillway") {
  std::string events;
  detail::append_events(events, timeline, title, 1);
  return detail::chrome_document(events);
}

/// The two, one above the other.
inline std::string to_chrome_trace(const Timeline& predicted, const Timeline& measured) {
  std::string events;
  detail::append_events(events, predicted, "predicted", 1);
  detail::append_events(events, measured, "measured", 2);
  return detail::chrome_document(events);
}

}  // namespace spillway
