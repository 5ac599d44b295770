// Runs the cases that were recorded from PyTorch, and counts them aloud.
#pragma once

#include <cstdint>
#include <cstdio>
#include <fstream>
#include <map>
#include <numeric>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

#include <spillway/shard/dense_tensor.hpp>

#include "support/ranks.hpp"

namespace spillway::test {

using Json = nlohmann::json;

/// Thrown on every rank by a case that cannot be run.
struct SkippedCase {
  std::string reason;
};

/// Calls `run` with each case of a file, with its `right` answer in place of PyTorch's. A case that
/// is an error must throw `invalid_argument` on the ranks where `run` returns true or throws.
template <class Run>
void run_recorded_cases(const std::string& name, Run run) {
  std::ifstream file(data_dir() / "conformance" / name);
  int count = 0;
  std::map<std::string, int> skipped;
  for (std::string line; std::getline(file, line);) {
    if (line.empty()) continue;
    Json recorded = Json::parse(line);
    INFO(name << ": " << recorded.at("id").get<std::string>() << " on rank " << world().rank());
    if (recorded.contains("right")) {
      recorded.erase("error");
      recorded.update(Json(recorded.at("right")));
    }
    try {
      const bool took_part = run(std::as_const(recorded));
      CHECK_FALSE((took_part && recorded.contains("error")));
    } catch (const Error& error) {
      INFO(error.what());
      CHECK(recorded.contains("error"));
      CHECK(error.code() == Errc::invalid_argument);
    } catch (const SkippedCase& skip) {
      ++skipped[skip.reason];
      continue;
    }
    ++count;
  }
  CHECK(count > 0);
  if (world().rank() == 0) std::printf("%s: ran %d cases\n", name.c_str(), count);
  for (const auto& [reason, cases] : skipped) {
    report_skip_once(detail::concat(cases, " cases of ", name, ": ", reason));
  }
}

/// As `first_ranks`, but skips the case if there are too few.
inline std::optional<World> ranks_for_case(std::int64_t count) {
  if (count > world().size()) throw SkippedCase{"they need more ranks than there are"};
  return first_ranks(static_cast<int>(count));
}

/// Compares by value, and shows both sides on failure.
inline void check_json(const Json& actual, const Json& expected) {
  INFO(actual.dump() << "\nshould be\n" << expected.dump());
  const bool equal = actual == expected;
  CHECK(equal);
}

inline Shape shape_from(const Json& sizes) {
  return Shape(std::span<const std::int64_t>(sizes.get<std::vector<std::int64_t>>()));
}
inline Json json_of(const Shape& shape) {
  return std::vector<std::int64_t>(shape.begin(), shape.end());
}

inline std::vector<float> values_of(const DenseTensor& tensor) {
  const std::span<const float> values = tensor.view.as<float>();
  return {values.begin(), values.end()};
}

/// Each value is its own flat index, plus `first`.
inline DenseTensor arange(const Shape& shape, float first = 0) {
  DenseTensor tensor = DenseTensor::allocate(DType::f32, shape);
  const std::span<float> values = tensor.view.as<float>();
  std::iota(values.begin(), values.end(), first);
  return tensor;
}

}  // namespace spillway::test
