// Following a plan, with no store.
#include <vector>

#include <spillway/store/detail/step/plan_cursor.hpp>

#include "support/test.hpp"

using namespace spillway;
using detail::Mode;

TEST_CASE("prefetches do not wait for a discarded tensor, which is fetched at its own op") {
  // A backward pass: weights 0, 2 and 4 are fetched ahead, round the gradients 1 and 3.
  detail::AccessList accesses;
  for (std::uint32_t op = 0; op < 5; ++op) {
    accesses.push_back({op, op % 2 == 0 ? Mode::read : Mode::update, op, op, 1});
  }
  detail::Recording recording;
  recording.accesses = std::make_shared<const detail::AccessList>(accesses);
  recording.ops.resize(5);
  const Plan plan({0}, {{.before_op = 0, .fetch = {{2}}},
                        {.before_op = 1, .fetch = {{1}, {4}}},
                        {.before_op = 2, .fetch = {{0}}},
                        {.before_op = 3, .fetch = {{3}}}});
  detail::PlanCursor cursor;
  cursor.restart(std::make_shared<const detail::StepPlan>(recording, plan), false);
  const auto fetched_at = [&](std::uint64_t key) {
    REQUIRE(cursor.follow(key, accesses[key].mode, [](const PlanAction&) {}));
    std::vector<std::uint64_t> keys;
    cursor.fetch_due(true, [&](const auto& due) { return keys.push_back(due.key), true; });
    return keys;
  };
  CHECK(fetched_at(0) == std::vector<std::uint64_t>{2});
  CHECK(fetched_at(1) == std::vector<std::uint64_t>{4});
  CHECK(fetched_at(2) == std::vector<std::uint64_t>{0});
  CHECK(fetched_at(3).empty());
}
