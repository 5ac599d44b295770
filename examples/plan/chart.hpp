// Line charts as inline SVG.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <string>
#include <string_view>
#include <vector>

namespace report {

inline std::string format_number(double value, const char* format = "%.3g") {
  std::array<char, 48> digits{};
  std::snprintf(digits.data(), digits.size(), format, value);
  return digits.data();
}

/// Makes any text safe between tags and in a quoted attribute.
inline std::string escape(std::string_view text) {
  std::string safe;
  for (const char c : text) {
    const bool special = std::string_view("&<>\"'").find(c) != std::string_view::npos;
    safe += special ? "&#" + std::to_string(c) + ';' : std::string(1, c);
  }
  return safe;
}

struct Unit {
  double size = 1;
  const char* name = "";
};

/// The largest of the units that `value` has at least two of.
inline Unit unit_for(double value, const std::vector<Unit>& units) {
  Unit chosen = units.front();
  for (const Unit& unit : units) {
    if (value >= 2 * unit.size) chosen = unit;
  }
  return chosen;
}

inline Unit time_unit(double seconds) {
  return unit_for(seconds, {{1e-6, "µs"}, {1e-3, "ms"}, {1, "s"}});
}

inline Unit byte_unit(double bytes) {
  return unit_for(bytes, {{1, "B"}, {0x1p10, "KiB"}, {0x1p20, "MiB"}, {0x1p30, "GiB"}});
}

inline std::string format_seconds(double seconds) {
  const Unit unit = time_unit(seconds);
  return format_number(seconds / unit.size, "%.4g") + ' ' + unit.name;
}

/// From 0 to `top`.
struct Axis {
  std::string title;
  double top = 1;
  Unit unit;
};

struct Point {
  double x = 0;
  double y = 0;
};

/// `style` is a class of the page's style sheet.
class Chart {
 public:
  Chart(const Axis& x, const Axis& y)
      : x_top_(x.top > 0 ? x.top : x.unit.size), y_top_(y.top > 0 ? y.top : y.unit.size) {
    for (const double tick : ticks(x_top_ / x.unit.size)) {
      label(across(tick * x.unit.size), bottom + 16, "middle", format_number(tick, "%g"));
    }
    for (const double tick : ticks(y_top_ / y.unit.size)) {
      line("grid", {{0, tick * y.unit.size}, {x_top_, tick * y.unit.size}});
      label(left - 6, down(tick * y.unit.size) + 4, "end", format_number(tick, "%g"));
    }
    label((left + right) / 2, bottom + 34, "middle", x.title + ", " + x.unit.name);
    label(4, top - 12, "start", y.title + ", " + y.unit.name);
  }

  void line(const std::string& style, const std::vector<Point>& points) {
    body_ += "<polyline class='" + style + "' points='";
    for (const Point& point : points) {
      body_ += pixels(across(point.x)) + ',' + pixels(down(point.y)) + ' ';
    }
    body_ += "'/>\n";
  }

  void dot(const std::string& style, Point point, const std::string& tip) {
    body_ += "<circle class='" + style + "' r='3' cx='" + pixels(across(point.x)) + "' cy='" +
             pixels(down(point.y)) + "'><title>" + escape(tip) + "</title></circle>\n";
  }

  void legend(const std::string& style, const std::string& name) {
    legend_ += "<span class='key " + style + "'>" + escape(name) + "</span>";
  }

  std::string html(const std::string& caption) const {
    return "<figure><h2>" + escape(caption) + "</h2><svg role='img' aria-label='" +
           escape(caption) + "' viewBox='0 0 500 290'>\n" + body_ + "</svg><figcaption>" + legend_ +
           "</figcaption></figure>\n";
  }

 private:
  static constexpr double left = 44, right = 486, top = 26, bottom = 250;

  /// Up to six round values from 0.
  static std::vector<double> ticks(double most) {
    const double power = std::pow(10, std::floor(std::log10(most / 6)));
    const double step = power * (most < 12 * power ? 2 : most < 30 * power ? 5 : 10);
    std::vector<double> values;
    for (int i = 0; i <= 6 && i * step <= most; ++i) values.push_back(i * step);
    return values;
  }

  static std::string pixels(double value) { return format_number(value, "%.1f"); }
  double across(double x) const { return left + (right - left) * x / x_top_; }
  double down(double y) const { return bottom - (bottom - top) * y / y_top_; }

  void label(double x, double y, const std::string& anchor, const std::string& text) {
    body_ += "<text x='" + pixels(x) + "' y='" + pixels(y) + "' text-anchor='" + anchor + "'>" +
             escape(text) + "</text>\n";
  }

  double x_top_;
  double y_top_;
  std::string body_;
  std::string legend_;
};

}  // namespace report
