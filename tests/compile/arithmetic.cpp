// The alignment and sharding arithmetic, in constant expressions, where an overflow is an error.
#include <spillway/shard/static_placements.hpp>
#include <spillway/store/detail/tier/budget.hpp>

namespace spillway {
namespace {

using detail::Budget;
using detail::round_down;
using detail::round_up;

constexpr bool rounds_to_nearest_multiples(std::uint64_t unit) {
  for (const std::uint64_t base : {0_KiB, unit, 1_GiB * unit}) {
    for (const std::uint64_t rest : {std::uint64_t{1}, unit / 2, unit - 1}) {
      if (round_down(base + rest, unit) != base || round_up(base + rest, unit) != base + unit) {
        return false;
      }
    }
    if (round_down(base, unit) != base || round_up(base, unit) != base) return false;
  }
  return true;
}
static_assert(rounds_to_nearest_multiples(64) && rounds_to_nearest_multiples(4096) &&
              rounds_to_nearest_multiples(2_MiB) && rounds_to_nearest_multiples(18));
static_assert(round_up(513, 512) == 1024 && round_up(28'824'000, 4096) == 28'827'648);

static_assert(DType("q4_0", 32, 18).bytes(4096) == 2304 && DType::f6_e2m3.bytes(8) == 6);
static_assert(Shape{768, 3072}.elements() == 2'359'296 && Shape{}.elements() == 1);

constexpr bool least_budget_is_least(std::size_t bytes) {
  const auto leaves = [](std::size_t budget) { return budget - Budget::staging_for(budget); };
  const std::size_t least = Budget::least_for(bytes);
  return leaves(least) >= bytes && leaves(least - 1) < bytes;
}
static_assert(least_budget_is_least(1) && least_budget_is_least(10_MiB + 1) &&
              least_budget_is_least(248_MiB) && least_budget_is_least(1024_GiB));
static_assert(Budget::least_for(unlimited - 1) == unlimited);
static_assert(Budget::staging_for(8_MiB) <= 1_MiB);

constexpr bool cuts_tile(std::int64_t items, std::int64_t parts, std::int64_t unit) {
  std::int64_t end = 0;
  for (std::int64_t index = 0; index < parts; ++index) {
    const IndexRange part = cut(items, parts, index, unit);
    if (part.begin != end || (part.end != items && part.end % unit != 0)) return false;
    end = part.end;
  }
  return end == items;
}
static_assert([] {
  for (std::int64_t items = 0; items < 20; ++items) {
    for (std::int64_t parts = 1; parts < 9; ++parts) {
      if (!cuts_tile(items, parts, 1) || !cuts_tile(items, parts, 4)) return false;
    }
  }
  return cuts_tile(INT64_MAX, 7, 256);
}());
static_assert(cut(5, 4, 2) == IndexRange{4, 5} && cut(5, 4, 3) == IndexRange{5, 5});

// Tensor parallelism and then FSDP on dim 0 of six rows: [0, 1], [2], [3, 4], [5].
constexpr Layout twice = fully_shard_layout(DType::f32, {6}, {2, 2}, Shard{0});
static_assert(twice.box(0) == Box{{0}, {2}} && twice.box(2) == Box{{2}, {1}} &&
              twice.box(1) == Box{{3}, {2}} && twice.box(3) == Box{{5}, {1}});

// No block is split.
constexpr Layout blocks = StaticPlacements<Shard{1}>::layout(DType("q", 256, 144), {1, 768}, {4});
static_assert(blocks.local_shape(2) == Shape{1, 256} && blocks.local_bytes(2) == 144 &&
              blocks.local_bytes(3) == 0);

}  // namespace
}  // namespace spillway
