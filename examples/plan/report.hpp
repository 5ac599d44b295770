// One self-contained page about a plan. It has no script, and names from the trace stay text.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <spillway/core/bytes.hpp>
#include <spillway/plan/prefetch_scheduler.hpp>

#include "chart.hpp"

namespace report {

using Scheduler = spillway::PrefetchScheduler<spillway::InterpolatedLink>;
using spillway::format_bytes;
using spillway::SpanKind;
using spillway::Strategy;

struct NamedStrategy {
  const char* name;
  Strategy strategy;
};
inline constexpr std::array<NamedStrategy, 3> strategies{{{"joint", Strategy::joint},
                                                          {"deepcompile", Strategy::deepcompile},
                                                          {"demand", Strategy::demand}}};

struct Subject {
  std::string title;
  const spillway::Trace& trace;
  const spillway::Plan& plan;
  std::uint64_t budget_bytes;
  Strategy strategy;
};

inline constexpr const char* page_head = R"(<!DOCTYPE html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 14px/1.4 system-ui, sans-serif; color: #1f2328; background: #fff; max-width: 1040px;
       margin: 20px auto; padding: 0 16px }
h1 { font-size: 20px; overflow-wrap: anywhere } h2 { font-size: 15px; margin: 18px 0 6px }
dl { display: flex; flex-wrap: wrap; gap: 8px 30px } dt { color: #59636e; font-size: 12px }
dd { margin: 0; font-size: 17px }
section { display: flex; flex-wrap: wrap; gap: 0 24px } figure { flex: 1 1 380px; margin: 0 }
text { font-size: 12px; fill: #59636e } circle { fill: var(--ink) }
polyline { fill: none; stroke: var(--ink); stroke-width: 2; stroke-linejoin: round }
.key { display: inline-block; margin-right: 14px; font-size: 12px }
.key::before { content: ""; display: inline-block; width: 16px; margin: 0 5px 3px 0;
               border-top: 3px solid var(--ink) }
.joint, .memory { --ink: #0072b2 } .deepcompile { --ink: #e69f00 } .demand { --ink: #cc79a7 }
.compute { --ink: #009e73 } .stall { --ink: #f6c9b0 } .budget { --ink: #1f2328 }
.grid { --ink: #e4e7eb } polyline.grid, polyline.budget, polyline.compute { stroke-width: 1 }
polyline.budget, polyline.compute { stroke-dasharray: 5 3 }
polyline.memory, polyline.needed { stroke-width: 1.2 } .needed { --ink: #6e7781 }
polyline.stall { fill: var(--ink); stroke: none }
table { border-collapse: collapse; width: 100% }
th, td { padding: 3px 8px; border-bottom: 1px solid #e4e7eb; text-align: right; white-space: nowrap }
th:first-child, td:first-child { text-align: left; white-space: normal; overflow-wrap: anywhere }
</style>
)";

inline double compute_seconds(const spillway::Trace& trace) {
  double seconds = 0;
  for (const spillway::TraceOp& op : trace.ops) seconds += op.seconds;
  return seconds;
}

inline std::string summary(const Subject& subject, const spillway::Timeline& timeline) {
  std::uint64_t read_bytes = 0;
  std::uint64_t written_bytes = 0;
  for (const spillway::TimelineSpan& span : timeline.spans) {
    if (span.kind == SpanKind::read) read_bytes += span.bytes;
    if (span.kind == SpanKind::write) written_bytes += span.bytes;
  }
  const double step = subject.plan.step_seconds();
  const double stall = step - compute_seconds(subject.trace);
  std::string html = "<dl>";
  const auto item = [&](const std::string& name, const std::string& value) {
    html += "<div><dt>" + name + "</dt><dd>" + value + "</dd></div>";
  };
  for (const NamedStrategy& known : strategies) {
    if (known.strategy == subject.strategy) item("strategy", known.name);
  }
  item("predicted step", format_seconds(step));
  item("stall", stall > 1e-9 * step ? format_seconds(stall) : "none");
  item("budget", format_bytes(subject.budget_bytes));
  item("peak", format_bytes(subject.plan.peak_bytes()));
  item("least budget", format_bytes(Scheduler().least_budget(subject.trace)));
  item("read a step", format_bytes(read_bytes));
  item("written a step", format_bytes(written_bytes));
  return html + "</dl>\n";
}

/// From the least budget to the one that holds everything, closer together at the tight end.
inline std::vector<std::uint64_t> budgets_to_try(const Subject& subject) {
  constexpr int steps = 12;
  const std::uint64_t least = Scheduler().least_budget(subject.trace);
  const std::uint64_t most = Scheduler().plan(subject.trace, spillway::unlimited).peak_bytes();
  std::vector<std::uint64_t> budgets{most, std::min(most, subject.budget_bytes)};
  for (int i = 0; i < steps; ++i) {
    const double part = std::pow(static_cast<double>(i) / steps, 2);
    budgets.push_back(least + static_cast<std::uint64_t>(part * static_cast<double>(most - least)));
  }
  std::sort(budgets.begin(), budgets.end());
  budgets.erase(std::unique(budgets.begin(), budgets.end()), budgets.end());
  return budgets;
}

inline std::string budget_chart(const Subject& subject) {
  const std::vector<std::uint64_t> budgets = budgets_to_try(subject);
  std::array<std::vector<Point>, strategies.size()> curves;
  double slowest = 0;
  for (std::size_t i = 0; i < strategies.size(); ++i) {
    const Scheduler scheduler({.strategy = strategies[i].strategy});
    for (const std::uint64_t budget : budgets) {
      curves[i].push_back(
          {static_cast<double>(budget), scheduler.step_seconds(subject.trace, budget)});
      slowest = std::max(slowest, curves[i].back().y);
    }
  }
  const auto most = static_cast<double>(budgets.back());
  Chart chart({"budget", most, byte_unit(most)}, {"step time", 1.05 * slowest, time_unit(slowest)});
  for (std::size_t i = 0; i < strategies.size(); ++i) {
    chart.line(strategies[i].name, curves[i]);
    chart.legend(strategies[i].name, strategies[i].name);
    for (std::size_t j = 0; j < budgets.size(); ++j) {
      chart.dot(strategies[i].name, curves[i][j],
                format_seconds(curves[i][j].y) + " at " + format_bytes(budgets[j]));
    }
  }
  const double compute = compute_seconds(subject.trace);
  chart.line("compute", {{0, compute}, {most, compute}});
  chart.legend("compute", "compute alone");
  if (const auto budget = static_cast<double>(subject.budget_bytes); budget <= most) {
    chart.line("budget", {{budget, 0}, {budget, 1.05 * slowest}});
    chart.legend("budget", "this budget");
  }
  return chart.html("Step time against budget");
}

/// A long step is drawn in this many columns.
inline constexpr std::size_t columns = 220;

inline std::size_t column_of(double seconds, double end) {
  return end > 0 ? std::min(columns - 1, static_cast<std::size_t>(seconds / end * columns)) : 0;
}

inline double column_start(std::size_t column, double end) {
  return static_cast<double>(column) * end / columns;
}

/// An outline that reaches `full` in a column that is all stall.
inline std::vector<Point> stall_outline(const spillway::Timeline& timeline, double end,
                                        double full) {
  std::array<double, columns> stalled{};
  for (const spillway::TimelineSpan& span : timeline.spans) {
    if (span.kind != SpanKind::stall) continue;
    const std::size_t last = column_of(span.end_seconds, end);
    for (std::size_t i = column_of(span.start_seconds, end); i <= last; ++i) {
      const double seconds = std::min(span.end_seconds, column_start(i + 1, end)) -
                             std::max(span.start_seconds, column_start(i, end));
      stalled[i] += seconds / column_start(1, end);
    }
  }
  std::vector<Point> points{{0, 0}};
  for (std::size_t i = 0; i < columns; ++i) {
    points.push_back({column_start(i, end), full * stalled[i]});
    points.push_back({column_start(i + 1, end), full * stalled[i]});
  }
  points.push_back({end, 0});
  return points;
}

/// A staircase that keeps the lowest and highest value of each column.
inline std::vector<Point> memory_outline(const std::vector<spillway::MemorySample>& samples,
                                         double end) {
  std::vector<Point> points;
  double level = samples.empty() ? 0 : static_cast<double>(samples.front().bytes);
  auto sample = samples.begin();
  for (std::size_t i = 0; i < columns; ++i) {
    const double first = level;
    double low = level;
    double high = level;
    for (; sample != samples.end() && column_of(sample->seconds, end) <= i; ++sample) {
      level = static_cast<double>(sample->bytes);
      low = std::min(low, level);
      high = std::max(high, level);
    }
    if (i > 0 && low == high) continue;
    for (const double bytes : {first, low, high, level})
      points.push_back({column_start(i, end), bytes});
  }
  points.push_back({end, level});
  return points;
}

/// What each op cannot run without: its own memory and its tensors.
inline std::vector<spillway::MemorySample> needed_memory(const spillway::Trace& trace,
                                                         const spillway::Timeline& timeline) {
  std::vector<spillway::MemorySample> samples = timeline.memory;
  for (std::size_t i = 0; i < samples.size(); ++i) {
    const spillway::TraceOp& op = trace.ops[i];
    samples[i].bytes = op.peak_bytes;
    for (const auto* list : {&op.reads, &op.updates, &op.overwrites}) {
      for (const std::uint32_t tensor : *list) samples[i].bytes += trace.tensors[tensor].bytes;
    }
  }
  return samples;
}

inline std::string memory_chart(const Subject& subject, const spillway::Timeline& timeline) {
  double end = 0;
  for (const spillway::TimelineSpan& span : timeline.spans) {
    const bool transfer = span.kind == SpanKind::read || span.kind == SpanKind::write;
    if (!transfer) end = std::max(end, span.end_seconds);
  }
  const auto peak = static_cast<double>(subject.plan.peak_bytes());
  const auto budget = static_cast<double>(subject.budget_bytes);
  const double top = 1.05 * (budget <= 2 * peak ? budget : peak);
  Chart chart({"time in the step", end, time_unit(end)}, {"memory", top, byte_unit(top)});

  chart.line("stall", stall_outline(timeline, end, top / 1.05));
  chart.line("needed", memory_outline(needed_memory(subject.trace, timeline), end));
  chart.line("memory", memory_outline(timeline.memory, end));
  chart.legend("memory", "in use");
  chart.legend("needed", "needed by the op");
  chart.legend("stall", "share of time stalled");
  if (budget <= top) {
    chart.line("budget", {{0, budget}, {end, budget}});
    chart.legend("budget", "budget");
  }
  return chart.html("Memory over the step");
}

inline std::string stall_table(const spillway::Timeline& timeline) {
  constexpr std::size_t rows = 10;
  struct Stalls {
    double seconds = 0;
    std::size_t count = 0;
    std::uint64_t bytes = 0;
  };
  std::map<std::string_view, Stalls> by_name;
  double total = 0;
  for (const spillway::TimelineSpan& span : timeline.spans) {
    if (span.kind != SpanKind::stall) continue;
    Stalls& stalls = by_name[span.name];
    stalls = {stalls.seconds + span.end_seconds - span.start_seconds, stalls.count + 1, span.bytes};
    total += span.end_seconds - span.start_seconds;
  }
  std::string html = "<h2>The tensors that stall most</h2>\n";
  if (total <= 0) return html + "<p>None: every tensor is there when it is needed.</p>\n";

  std::vector<std::pair<std::string_view, Stalls>> worst(by_name.begin(), by_name.end());
  std::sort(worst.begin(), worst.end(), [](const auto& a, const auto& b) {
    return std::pair(-a.second.seconds, a.first) < std::pair(-b.second.seconds, b.first);
  });
  worst.resize(std::min(rows, worst.size()));
  html += "<table><tr><th>tensor<th>size<th>waits<th>stall<th>share of all stall\n";
  for (const auto& [name, stalls] : worst) {
    html += "<tr><td>" + escape(name) + "<td>" + format_bytes(stalls.bytes) + "<td>" +
            std::to_string(stalls.count) + "<td>" + format_seconds(stalls.seconds) + "<td>" +
            format_number(100 * stalls.seconds / total, "%.1f") + "%\n";
  }
  return html + "</table>\n";
}

inline std::string page(const Subject& subject) {
  const spillway::Timeline timeline = Scheduler().timeline(subject.trace, subject.plan);
  const std::string title = "Plan for " + escape(subject.title);
  return page_head + ("<title>" + title + "</title>\n<h1>" + title + "</h1>\n") +
         summary(subject, timeline) + "<section>" + budget_chart(subject) +
         memory_chart(subject, timeline) + "</section>\n" + stall_table(timeline) + "</html>\n";
}

}  // namespace report
