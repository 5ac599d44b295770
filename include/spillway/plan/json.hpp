// Traces and plans as JSON. docs/planner.md gives the formats.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <spillway/core/json_reader.hpp>
#include <spillway/plan/detail/check_trace.hpp>
#include <spillway/plan/plan.hpp>
#include <spillway/plan/trace.hpp>

namespace spillway {
namespace detail {

inline constexpr std::string_view trace_format = "spillway-trace/1";
inline constexpr std::string_view plan_format = "spillway-plan/1";

inline constexpr std::size_t max_document_bytes = 100'000'000;

/// Reads a document of the given format, and then `finish`es. Any Error becomes `bad_format`.
template <class Visit, class Finish>
auto read_document(std::string_view text, std::string_view format, const char* what, Visit visit,
                   Finish finish) {
  try {
    if (text.size() > max_document_bytes) {
      fail(Errc::bad_format, "the text passes the limit of ", max_document_bytes,
           " bytes; split the step into phases");
    }
    std::string given;
    const auto visit_all = [&](const JsonField& root) {
      if ((root.optional("format").read(given) || root.ends()) && given != format) {
        fail(Errc::bad_format, "format must be \"", format, '"');
      }
      visit(root);
    };
    read_json(text, visit_all, {.depth = 64, .value_bytes = unlimited});
    return finish();
  } catch (const Error& error) {
    fail(Errc::bad_format, "cannot read the ", what, ": ", error.what());
  }
}

inline void read_link(const JsonField& link, std::vector<LinkPoint>& points) {
  link.list(points, [](const JsonField& pair, LinkPoint& point) {
    const JsonField number = pair.elements();
    if (pair.begins()) point.seconds = -1;
    if ((number && number.index() > 1) || (pair.ends() && point.seconds < 0)) {
      pair.refuse("must be a pair, [bytes, seconds]");
    }
    if (number) number.index() == 0 ? number.read(point.bytes) : number.read(point.seconds);
  });
}

/// Watches the elements of one list for an unknown member that lists tensors. To ignore a misspelt
/// list would change what the document means.
class UnknownLists {
 public:
  /// With `nested`, a list of lists counts too.
  UnknownLists(const char* parent, const char* lists, bool nested)
      : parent_(parent), lists_(lists), nested_(nested) {}

  void look(const JsonField& element, std::initializer_list<std::string_view> known) {
    const JsonField member = element.members();
    if (!member || std::find(known.begin(), known.end(), member.key()) != known.end()) return;
    const nlohmann::json& value = member.value();
    if (member.begins()) {
      largest_ = value.is_array() ? -1 : no_index;
    } else if (member.ends()) {
      if (largest_ < 0 || largest_ >= least_largest_) return;
      least_largest_ = largest_;
      place_ = concat(parent_, '[', element.index(), "] has ", shown(member.key()));
    } else if (!(nested_ && value.is_array())) {
      const double number = value.is_number() ? value.get<double>() : -1;
      largest_ =
          std::max(largest_, number >= 0 && number == std::floor(number) ? number : no_index);
    }
  }

  /// Throws if one of them held only indices of that many tensors.
  void check(std::size_t tensors) const {
    if (least_largest_ >= static_cast<double>(tensors)) return;
    fail(Errc::bad_format, place_, ", an unknown list of tensors; the lists are ", lists_);
  }

 private:
  static constexpr double no_index = std::numeric_limits<double>::max();

  const char* parent_;
  const char* lists_;
  bool nested_;
  double largest_ = no_index;        ///< In the present member.
  double least_largest_ = no_index;  ///< Over all so far, since the tensors may come later.
  std::string place_;
};

inline void read_op(const JsonField& field, TraceOp& op) {
  field["name"].read(op.name);
  field["seconds"].read(op.seconds);
  field["peak_bytes"].read(op.peak_bytes);
  field.optional("unplanned_bytes").read(op.unplanned_bytes);
  field["reads"].read(op.reads);
  field.optional("updates").read(op.updates);
  field.optional("overwrites").read(op.overwrites);
  field.optional("discards").read(op.discards);
}

/// Leaves an empty list out.
template <class List>
void add_list(nlohmann::ordered_json& object, const char* key, const List& list) {
  if (!list.empty()) object[key] = list;
}

inline nlohmann::ordered_json link_json(const std::vector<LinkPoint>& points) {
  auto list = nlohmann::ordered_json::array();
  for (const LinkPoint& point : points) list.push_back({point.bytes, point.seconds});
  return list;
}

inline std::string json_line(const nlohmann::ordered_json& json) {
  return json.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + '\n';
}

}  // namespace detail

/// Throws `bad_format`, naming the field. A byte-order mark is accepted, and so are unknown fields,
/// except a list of tensors in an op.
inline Trace trace_from_json(std::string_view text) {
  Trace trace;
  detail::UnknownLists unknown("ops", "reads, updates, overwrites and discards", false);
  const auto visit = [&](const JsonField& root) {
    root.optional("budget_bytes").read(trace.budget_bytes);
    root.optional("slack_bytes").read(trace.slack_bytes);
    root.optional("link_index").read(trace.link_index);
    detail::read_link(root.optional("link"), trace.link);
    detail::read_link(root.optional("write_link"), trace.write_link);
    root["tensors"].list(trace.tensors, [](const JsonField& field, TraceTensor& tensor) {
      field["name"].read(tensor.name);
      field["bytes"].read(tensor.bytes);
    });
    root["ops"].list(trace.ops, [&](const JsonField& field, TraceOp& op) {
      detail::read_op(field, op);
      unknown.look(field, {"reads", "updates", "overwrites", "discards"});
    });
  };
  return detail::read_document(text, detail::trace_format, "trace", visit, [&] {
    unknown.check(trace.tensors.size());
    detail::check_trace(trace);
    return std::move(trace);
  });
}

/// Reads the form only: `PrefetchScheduler::timeline` checks a plan against its trace.
inline Plan plan_from_json(std::string_view text) {
  std::vector<PlanAction> actions;
  std::vector<std::uint32_t> resident;
  double seconds = 0;
  std::uint64_t peak_bytes = 0;
  detail::UnknownLists unknown("actions", "write, release and fetch", true);
  const auto visit = [&](const JsonField& root) {
    root["actions"].list(actions, [&](const JsonField& field, PlanAction& action) {
      field["before_op"].read(action.before_op);
      field.optional("release").read(action.release);
      field.optional("write").read(action.write);
      field.optional("fetch").read(action.fetch);
      unknown.look(field, {"write", "release", "fetch"});
    });
    root["resident"].read(resident);
    root.optional("step_seconds").read(seconds);
    root.optional("peak_bytes").read(peak_bytes);
  };
  return detail::read_document(text, detail::plan_format, "plan", visit, [&] {
    unknown.check(detail::max_trace_entries);
    return Plan(std::move(resident), std::move(actions), seconds, peak_bytes);
  });
}

/// Bytes of a name that are not UTF-8 become U+FFFD.
inline std::string to_json(const Trace& trace) {
  using Json = nlohmann::ordered_json;
  Json json = {{"format", detail::trace_format}, {"budget_bytes", trace.budget_bytes}};
  if (trace.slack_bytes != 0) json["slack_bytes"] = trace.slack_bytes;
  if (trace.link_index != 0) json["link_index"] = trace.link_index;
  detail::add_list(json, "link", detail::link_json(trace.link));
  detail::add_list(json, "write_link", detail::link_json(trace.write_link));
  Json tensors = Json::array();
  for (const TraceTensor& tensor : trace.tensors) {
    tensors.push_back({{"name", tensor.name}, {"bytes", tensor.bytes}});
  }
  Json ops = Json::array();
  for (const TraceOp& op : trace.ops) {
    ops.push_back({{"name", op.name},
                   {"seconds", op.seconds},
                   {"peak_bytes", op.peak_bytes},
                   {"reads", op.reads}});
    detail::add_list(ops.back(), "updates", op.updates);
    detail::add_list(ops.back(), "overwrites", op.overwrites);
    detail::add_list(ops.back(), "discards", op.discards);
    if (op.unplanned_bytes != 0) ops.back()["unplanned_bytes"] = op.unplanned_bytes;
  }
  json["tensors"] = std::move(tensors);
  json["ops"] = std::move(ops);
  return detail::json_line(json);
}

inline std::string to_json(const Plan& plan) {
  using Json = nlohmann::ordered_json;
  Json actions = Json::array();
  for (const PlanAction& action : plan.actions()) {
    actions.push_back({{"before_op", action.before_op}});
    detail::add_list(actions.back(), "write", action.write);
    detail::add_list(actions.back(), "release", action.release);
    detail::add_list(actions.back(), "fetch", action.fetch);
  }
  return detail::json_line({{"format", detail::plan_format},
                            {"step_seconds", plan.step_seconds()},
                            {"peak_bytes", plan.peak_bytes()},
                            {"resident", plan.resident()},
                            {"actions", std::move(actions)}});
}

}  // namespace spillway
