// Traces and plans as JSON. docs/planner.md gives the formats.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <spillway/core/error.hpp>
#include <spillway/plan/detail/check_trace.hpp>
#include <spillway/plan/detail/json_reader.hpp>
#include <spillway/plan/plan.hpp>
#include <spillway/plan/trace.hpp>

namespace spillway {
namespace detail {

inline constexpr std::string_view trace_format = "spillway-trace/1";
inline constexpr std::string_view plan_format = "spillway-plan/1";

inline std::vector<LinkPoint> read_link(const JsonField& field) {
  if (field.missing()) return {};
  return field.list([](const JsonField& point) {
    const auto pair = point.list([](const JsonField& element) { return element; });
    if (pair.size() != 2) point.refuse("must be a pair, [bytes, seconds]");
    return LinkPoint{pair[0].whole(), pair[1].number()};
  });
}

inline TraceOp read_op(const JsonField& op) {
  return {.name = op["name"].text(),
          .seconds = op["seconds"].number(),
          .peak_bytes = op["peak_bytes"].whole(),
          .reads = op["reads"].indices(),
          .updates = op["updates"].optional_indices(),
          .overwrites = op["overwrites"].optional_indices(),
          .discards = op["discards"].optional_indices()};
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

/// Throws `bad_format`, naming the field. A byte-order mark and unknown fields are accepted.
inline Trace trace_from_json(std::string_view text) {
  using detail::JsonField;
  return detail::read_document(text, detail::trace_format, "trace", [](const JsonField& root) {
    const JsonField budget = root["budget_bytes"];
    Trace trace{.budget_bytes = budget.missing() ? 0 : budget.whole(),
                .link = detail::read_link(root["link"]),
                .write_link = detail::read_link(root["write_link"]),
                .tensors = root["tensors"].list([](const JsonField& tensor) {
                  return TraceTensor{tensor["name"].text(), tensor["bytes"].whole()};
                }),
                .ops = root["ops"].list(detail::read_op),
                .slack_bytes = root["slack_bytes"].missing() ? 0 : root["slack_bytes"].whole(),
                .link_index = root["link_index"].missing() ? 0 : root["link_index"].index()};
    detail::check_trace(trace);
    return trace;
  });
}

/// Reads the form only: `PrefetchScheduler::timeline` checks a plan against its trace.
inline Plan plan_from_json(std::string_view text) {
  using detail::JsonField;
  return detail::read_document(text, detail::plan_format, "plan", [](const JsonField& root) {
    auto actions = root["actions"].list([](const JsonField& field) {
      PlanAction action{.before_op = field["before_op"].index(),
                        .release = field["release"].optional_indices(),
                        .write = field["write"].optional_indices()};
      const JsonField fetch = field["fetch"];
      if (!fetch.missing())
        action.fetch = fetch.list([](const auto& ids) { return ids.indices(); });
      return action;
    });
    const JsonField seconds = root["step_seconds"];
    const JsonField peak = root["peak_bytes"];
    return Plan(root["resident"].indices(), std::move(actions),
                seconds.missing() ? 0 : seconds.number(), peak.missing() ? 0 : peak.whole());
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
