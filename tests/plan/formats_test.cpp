// What needs JSON or Eigen, or needs no scheduler: formats, fits, calibration and DeepCompile's
// pass.
#include <cmath>
#include <cstdint>
#include <fstream>
#include <map>
#include <random>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

#include <spillway/plan/calibration.hpp>
#include <spillway/plan/chrome_trace.hpp>
#include <spillway/plan/deepcompile.hpp>
#include <spillway/plan/fitted_link.hpp>
#include <spillway/plan/json.hpp>

#include "plan/workloads.hpp"
#include "support/test.hpp"

using namespace spillway;
using Json = nlohmann::json;
using Indices = std::vector<std::uint32_t>;
using test::check_error;

namespace {

constexpr const char* small_trace = R"({"format": "spillway-trace/1", "budget_bytes": 300,
 "link": [[100, 1.0], [200, 1.5]],
 "tensors": [{"name": "a", "bytes": 100}, {"name": "b", "bytes": 200}],
 "ops": [{"name": "f", "seconds": 2.0, "peak_bytes": 0, "reads": [0]},
         {"name": "g", "seconds": 1.25, "peak_bytes": 50, "reads": [1]}]})";

std::string changed(const std::string& from, const std::string& to) {
  std::string text = small_trace;
  return text.replace(text.find(from), from.size(), to);
}

std::vector<GraphNode> read_graph(const Json& nodes) {
  const std::map<std::string, NodeKind> kinds{{"placeholder", NodeKind::placeholder},
                                              {"compute", NodeKind::compute},
                                              {"allgather", NodeKind::allgather},
                                              {"wait", NodeKind::wait},
                                              {"release", NodeKind::release},
                                              {"reload", NodeKind::reload},
                                              {"output", NodeKind::output}};
  std::vector<GraphNode> graph;
  for (const Json& node : nodes) {
    graph.push_back({.name = node.at("name").get<std::string>(),
                     .kind = kinds.at(node.at("kind").get<std::string>()),
                     .bytes = node.value("bytes", std::uint64_t{0})});
    if (node.contains("peak_bytes"))
      graph.back().peak_bytes = node["peak_bytes"].get<std::uint64_t>();
  }
  return graph;
}

Json names_in_order(const std::vector<GraphNode>& graph, const PrefetchPassResult& result) {
  Json order = Json::array();
  for (const ScheduledNode& entry : result.order) {
    Json fused = Json::array();
    for (const std::uint32_t node : entry.prefetch) fused.push_back(graph[node].name);
    order.push_back(fused.empty() ? Json(graph[entry.node].name) : fused);
  }
  return order;
}

}  // namespace

TEST_CASE("DeepCompile's pass gives DeepSpeed's order in every recorded case") {
  std::ifstream file(test::data_dir() / "planner/deepcompile_cases.jsonl");
  bool any = false;
  for (std::string line; std::getline(file, line);) {
    if (line.empty()) continue;
    const Json recorded = Json::parse(line);
    INFO(recorded.at("name").get<std::string>());
    std::vector<LinkPoint> link;
    for (const Json& point : recorded.at("link")) {
      link.push_back({point[0].get<std::uint64_t>(), point[1].get<double>()});
    }
    const std::vector<GraphNode> graph = read_graph(recorded.at("nodes"));
    const auto limit = recorded.at("max_mem").get<std::uint64_t>();
    const Json order =
        names_in_order(graph, schedule_prefetch(graph, limit, InterpolatedLink(link)));
    CHECK(order.dump() == recorded.at("expected").dump());
    any = true;
  }
  CHECK(any);
}

TEST_CASE("DeepCompile's constants are options, and the pass returns its figures") {
  std::vector<GraphNode> graph{{"in", NodeKind::placeholder, 0},     {"f", NodeKind::compute, 10},
                               {"a", NodeKind::allgather, 110, 100}, {"g", NodeKind::compute},
                               {"b", NodeKind::allgather, 60, 50},   {"out", NodeKind::output, 0}};
  const LatencyBandwidth model(LinkSpeed{.latency_seconds = 10, .bytes_per_second = 100});
  const auto order = [&](std::uint64_t limit, const DeepCompileOptions& options) {
    return names_in_order(graph, schedule_prefetch(graph, limit, model, options)).dump();
  };
  const std::string apart = R"(["in",["a"],["b"],"f","a","g","b","out"])";
  CHECK(order(1000, {}) == R"(["in",["b","a"],"f","a","g","b","out"])");
  CHECK(order(1000, {.max_fuse_bytes = 150}) == apart);
  CHECK(order(1000, {.fuse_factor = 1.01}) == apart);
  CHECK(order(159, {}) == R"(["in",["a"],"f","a","g",["b"],"b","out"])");
  CHECK(order(1000, {.max_buffered_bytes = 49}) == R"(["in","f",["a"],"a","g",["b"],"b","out"])");

  const PrefetchPassResult result = schedule_prefetch(graph, 1000, model);
  CHECK(result.limit_bytes == 1000);
  CHECK(result.parameter_bytes == 150);
  CHECK(result.missing_from_profile == Indices{3});

  graph[3].kind = NodeKind::placeholder;
  check_error(Errc::invalid_argument, [&] { order(1000, {}); }, "node 3 ('g')", "placeholder");
}

TEST_CASE("the pass's limit is the least over the ranks, rounded as a float") {
  const std::vector<std::uint64_t> ranks{80'000'000'000, 40'000'000'001, 60'000'000'000};
  CHECK(prefetch_limit(ranks) == 36'000'002'048);
  CHECK(prefetch_limit(ranks, {.margin = 0.5}) == 20'000'000'000);
  check_error(Errc::invalid_argument, [] { prefetch_limit({}); }, "one rank");
  check_error(Errc::invalid_argument, [&] { prefetch_limit(ranks, {.margin = 1}); }, "margin");
}

TEST_CASE("least squares recovers a link from noisy samples") {
  const auto truth = [](double bytes) { return 1e-3 + 2e-6 * std::sqrt(bytes) + bytes / 12e9; };
  std::mt19937 engine(1);
  std::vector<LinkPoint> samples;
  for (int i = 0; i < 200; ++i) {
    const std::uint64_t bytes = std::uint64_t{1} << (10 + engine() % 24);
    const double noise = 0.95 + static_cast<double>(engine() % 101) / 1000;
    samples.push_back({bytes, truth(static_cast<double>(bytes)) * noise});
  }
  const std::vector<LinkPoint> line{{1000, 3}, {5000, 11}};
  const FittedLink model(samples, line);
  for (const std::uint64_t bytes : {1_KiB, 1_MiB, 4_GiB}) {
    CHECK(std::abs(model.seconds({bytes}) / truth(static_cast<double>(bytes)) - 1) < 0.02);
  }
  CHECK(std::abs(model.seconds({9000, Direction::write}) - 19) < 1e-6);

  const std::vector<LinkPoint> one_size{{1000, 2}, {1000, 1}};
  check_error(Errc::invalid_argument, [&] { FittedLink{one_size}; }, "two or more sizes");
}

TEST_CASE("noise in a link's last points does not make long transfers free") {
  const auto about_half = [](double seconds) { return seconds > 0.45 && seconds < 0.65; };
  for (const double last : {8e-3, 9e-3, 9.1e-3}) {
    for (const double first : {0.6e-3, 2.25e-3}) {
      const std::vector<LinkPoint> points{{1_MiB, first}, {4_MiB, 9e-3}, {16_MiB, last}};
      CHECK(about_half(InterpolatedLink(points).seconds({1_GiB})));
    }
  }
  const std::vector<LinkPoint> falling{{4_MiB, 9e-3}, {16_MiB, 8e-3}};
  CHECK(about_half(InterpolatedLink(falling).seconds({1_GiB})));
  CHECK(about_half(LatencyBandwidth(falling).seconds({1_GiB})));
  CHECK(about_half(FittedLink(falling).seconds({1_GiB})));

  for (const double seconds : {0.0, 2.0}) {  // A link with only latency is not noise.
    const std::vector<LinkPoint> flat{{1_KiB, seconds}, {1_MiB, seconds}};
    CHECK(InterpolatedLink(flat).seconds({1_GiB}) == seconds);
    CHECK(LatencyBandwidth(flat).seconds({1_GiB}) == seconds);
    CHECK(FittedLink(flat).seconds({1_GiB}) == seconds);
  }
}

TEST_CASE("no one sample decides a link's speed") {
  const auto truth = [](std::uint64_t bytes) { return 20e-6 + static_cast<double>(bytes) / 2e9; };
  const auto is_right = [&](const auto& model) {
    return std::abs(model.seconds({1_GiB}) / truth(1_GiB) - 1) < 0.15;
  };
  std::vector<LinkPoint> sane;
  for (std::uint64_t bytes = 4_KiB; bytes <= 16_MiB; bytes *= 4) {
    sane.push_back({bytes, truth(bytes) * (sane.size() % 2 == 0 ? 1.02 : 0.98)});
  }
  for (std::size_t odd = 0; odd < sane.size(); ++odd) {
    for (const double factor : {0.0, 1e-6, 0.01, 0.1}) {
      INFO("point " << odd << " times " << factor);
      std::vector<LinkPoint> points = sane;
      points[odd].seconds *= factor;
      CHECK(is_right(LatencyBandwidth(points)));
      CHECK(is_right(FittedLink(points)));
      CHECK(is_right(InterpolatedLink(points)));
    }
  }
  for (const double seconds : {0.0, 1e-9}) {
    const std::vector<LinkPoint> two{{4096, seconds}, sane.back()};
    CHECK(is_right(LatencyBandwidth(two)));
    CHECK(is_right(FittedLink(two)));
  }
}

TEST_CASE("calibration takes medians, and so ignores a slow transfer") {
  std::vector<std::uint64_t> calls;
  const auto transfer = [&](std::uint64_t bytes) {
    calls.push_back(bytes);
    return calls.size() == 3 ? 1e6 : bytes == 160 ? 1.0 : static_cast<double>(bytes);
  };
  const auto points = calibrate_link(transfer, {.min_bytes = 10, .max_bytes = 500, .repeats = 3});
  std::string text;
  for (const LinkPoint& point : points)
    text += detail::concat(point.bytes, ':', point.seconds, ' ');
  CHECK(text == "10:10 40:40 160:40 500:500 ");
  CHECK(calls.size() == 13);
  CHECK(calls.front() == 500);

  std::uint64_t moved = 0;
  const auto timed = calibrate_link([&](std::uint64_t bytes) { moved += bytes; },
                                    {.min_bytes = 1, .max_bytes = 16, .repeats = 1});
  CHECK(timed.size() == 3);
  CHECK(moved == 16 + 1 + 4 + 16);
  check_error(Errc::invalid_argument, [&] { calibrate_link(transfer, {.growth = 1}); }, "growth");
}

TEST_CASE("a trace is read from JSON as people save it") {
  const Trace trace = trace_from_json(small_trace);
  CHECK(trace.budget_bytes == 300);
  CHECK(trace.link[1].seconds == 1.5);
  CHECK(trace.tensors[1].name == "b");
  CHECK(trace.ops[1].seconds == 1.25);
  CHECK(trace.ops[1].peak_bytes == 50);
  CHECK(trace.ops[1].reads == Indices{1});

  for (const std::string& text :
       {"\xEF\xBB\xBF" + std::string(small_trace), changed("\n", "\r\n"), changed("300", "3e2"),
        changed("[1]", "[1.0]"), changed("[0]", R"([0], "note": {"x": [1]}, "updates": null)")}) {
    CHECK(to_json(trace_from_json(text)) == to_json(trace));
  }
  CHECK(trace_from_json(changed("300", "4e9")).budget_bytes == 4'000'000'000);
}

TEST_CASE("a misspelt list of tensors is refused, and other unknown fields are not") {
  const auto with = [](const std::string& field) { return changed("[1]", "[1], " + field); };
  for (const char* field : {R"("writes": [0])", R"("writes": [1.0, 0], "shape": [8, 8])"}) {
    check_error(
        Errc::bad_format, [&] { trace_from_json(with(field)); }, "ops[1] has 'writes'", "updates");
  }
  for (const char* field :
       {R"("shape": [768, 1])", R"("tags": [0, "a"])", R"("none": [])", R"("layer": 0)",
        R"("times": [0.5])", R"("dims": [-1, 0])", R"("shapes": [[1]])", R"("args": {"x": [0]})"}) {
    CHECK(to_json(trace_from_json(with(field))) == to_json(trace_from_json(small_trace)));
  }
  const auto plan = [](const std::string& field) {
    return plan_from_json(R"({"format": "spillway-plan/1", "resident": [], "actions": [{)" + field +
                          R"(, "before_op": 0}]})");
  };
  check_error(Errc::bad_format, [&] { plan(R"("writes": [3])"); }, "actions[0] has 'writes'");
  check_error(Errc::bad_format, [&] { plan(R"("fetches": [[3], [4]])"); }, "'fetches'");
  CHECK(plan(R"("why": ["late"])").actions().size() == 1);
}

TEST_CASE("a malformed JSON trace is refused by field") {
  const auto refused = [](const std::string& text, const auto&... words) {
    check_error(Errc::bad_format, [&] { trace_from_json(text); }, words...);
  };
  refused("", "not valid JSON");
  refused("[]", "the document", "an object");
  refused(std::string("\xFF\xFE{\0", 4), "UTF-16");
  refused(small_trace + std::string("\0 and more", 10), "is zero");
  refused(std::string(detail::max_document_bytes + 1, ' '), "limit of 100000000 bytes");
  std::string empty_objects;
  while (empty_objects.size() < 4'000'000) empty_objects += "{},";
  refused(R"({"ops": [)" + empty_objects, "ops[0].name is missing");
  refused(R"({"other": [)" + empty_objects, "limit of 1000000 brackets");
  refused(changed("trace/1", "plan/1"), "format", "spillway-trace/1");
  refused(changed("[1]", "[2]"), "ops[1].reads", "index 2");
  refused(changed("[1]", "[-1]"), "ops[1].reads[0] is -1");
  refused(changed("[1]", "[4294967297]"), "ops[1].reads[0]");
  refused(changed("[1]", "[1, 1]"), "ops[1].reads", "again");
  refused(changed("[1]", R"([1], "reads": [0])"), "ops[1].reads is given twice");
  refused(changed("1.25", "-1"), "ops[1].seconds is -1");
  refused(changed("1.25", "NaN"), "ops[1].seconds");
  refused(changed("1.25", "1e999"), "ops[1].seconds", "overflow");
  refused(changed("1.25", "1e300"), "ops[1].seconds");
  refused(changed("1.25", "\"1.25\""), "ops[1].seconds", "a number");
  refused(changed("\"seconds\"", "\"secs\""), "ops[0].seconds is missing");
  refused(changed("200}", "0.5}"), "tensors[1].bytes", "whole");
  refused(changed("200}", "1e20}"), "tensors[1].bytes");
  refused(changed("[200,", "[50,"), "link[1]", "increasing");
  refused(changed("[200, 1.5]", "[200]"), "link[1]", "pair");
  refused(changed("[200, 1.5]", "[200, Infinity]"), "link[1][1]");
  refused(changed("[1]", std::string(100'000, '[')), "ops[1].reads[0] is a list");
  refused(R"({"other": )" + std::string(100'000, '['), "other[0]", "nested");
}

TEST_CASE("traces and plans survive JSON") {
  Trace trace = test::training_trace(3, 1.0 / 3);
  trace.tensors[0].name = "\"é\\\n\xFF";
  trace.slack_bytes = 5;
  trace.link_index = device_link;
  const Trace copy = trace_from_json(to_json(trace));
  CHECK(copy.slack_bytes == 5);
  CHECK(copy.link_index == device_link);
  CHECK(copy.tensors[0].name == "\"é\\\n\xEF\xBF\xBD");
  CHECK(copy.write_link[1].bytes == trace.write_link[1].bytes);
  CHECK(copy.ops[0].seconds == 1.0 / 3);
  CHECK(copy.ops[0].overwrites == trace.ops[0].overwrites);
  CHECK(copy.ops[8].updates == trace.ops[8].updates);
  CHECK(copy.ops[8].discards == trace.ops[8].discards);

  const Plan plan({1}, {{.before_op = 0, .fetch = {{0, 2}, {3}}}, {2, {0}, {}, {0}}}, 0.1, 7);
  CHECK(Json::parse(to_json(plan)) == Json::parse(R"({"format": "spillway-plan/1",
      "step_seconds": 0.1, "peak_bytes": 7, "resident": [1], "actions": [
      {"before_op": 0, "fetch": [[0, 2], [3]]}, {"before_op": 2, "write": [0], "release": [0]}]})"));
  CHECK(to_json(plan_from_json(to_json(plan))) == to_json(plan));
}

TEST_CASE("overlapping spans get tracks of their own in a Chrome trace") {
  const Timeline timeline{.spans = {{SpanKind::read, "late", 2e-3, 3e-3, 30},
                                    {SpanKind::read, "first \"one\"", 0, 2e-3, 10},
                                    {SpanKind::read, "beside", 1e-3, 2.5e-3, 20},
                                    {SpanKind::compute, "op", 0, 1e-3, 0}},
                          .memory = {{1e-3, 64}}};
  const Json document = Json::parse(to_chrome_trace(timeline));
  std::map<std::string, Json> events;
  for (const Json& event : document.at("traceEvents"))
    events[event["name"].get<std::string>()] = event;
  CHECK(events["late"]["tid"] == events["first \"one\""]["tid"]);
  CHECK(events["late"]["tid"] != events["beside"]["tid"]);
  CHECK(events["late"]["tid"] != events["op"]["tid"]);
  CHECK(events["beside"]["ts"] == 1000);
  CHECK(events["beside"]["dur"] == 1500);
  CHECK(events["memory"]["args"]["bytes"] == 64);

  const Json both = Json::parse(to_chrome_trace(Timeline{}, timeline));
  CHECK(both["traceEvents"].size() == document["traceEvents"].size() + 1);
}
