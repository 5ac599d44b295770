// The host's pages, with no store.
#include <fstream>
#include <random>

#include <spillway/store/detail/host/page_runs.hpp>

#include "support/test.hpp"

using namespace spillway;

namespace {

struct Runs : detail::PageRuns {
  explicit Runs(std::size_t limit_bytes) { set_limit(limit_bytes); }

  void unmap_listed() {
    auto work = take_work();
    run_unmapping(work);
    finish_unmapping(work);
  }
  std::byte* take_or_renew(std::size_t bytes) {
    if (std::byte* run = take(bytes)) return run;
    renew(bytes);
    unmap_listed();
    return take(bytes);
  }
};

}  // namespace

TEST_CASE("a pool never maps more than its limit") {
  Runs pool(8_MiB);
  std::mt19937 random(3);
  std::vector<std::pair<std::byte*, std::size_t>> runs;
  std::size_t limit = 8_MiB;
  for (int turn = 0; turn < 5000; ++turn) {
    const std::size_t bytes = (1 + random() % 300) * pool.page();
    if (bytes <= pool.free_bytes()) {
      std::byte* const run = runs.emplace_back(pool.take_or_renew(bytes), bytes).first;
      run[0] = run[bytes - 1] = std::byte{1};
    } else if (!runs.empty()) {
      std::swap(runs[random() % runs.size()], runs.back());
      pool.give_back(runs.back().first, runs.back().second);
      runs.pop_back();
    }
    if (turn % 7 == 0) pool.defragment();
    if (turn % 50 == 0)
      pool.set_limit(limit = std::max(pool.used_bytes(), 4_MiB + random() % 4_MiB));
    pool.unmap_listed();
    REQUIRE(pool.mapped_bytes() <= limit);
    REQUIRE(pool.spare_bytes() <= pool.mapped_bytes() - pool.used_bytes());
  }
}

TEST_CASE("free memory is spare only if it has been used, and until it is unmapped") {
  Runs pool(8_MiB);
  std::byte* const first = pool.take(2_MiB);
  pool.take(1_MiB);
  CHECK(pool.spare_bytes() == 0);
  pool.give_back(first, 2_MiB);
  CHECK(pool.spare_bytes() == 2_MiB);
  pool.give_back(pool.take(4_MiB), 4_MiB);
  CHECK(pool.spare_bytes() == 6_MiB);
  pool.set_limit(5_MiB + 512_KiB);
  pool.unmap_listed();
  CHECK(pool.spare_bytes() == 4_MiB);
  pool.unmap_all_free();
  CHECK(pool.spare_bytes() >= 4_MiB);  // All that is listed counts, until it has gone.
  pool.unmap_listed();
  CHECK(pool.spare_bytes() == 0);
}

TEST_CASE("scattered holes leave memory, and do not use up the process's mappings") {
  constexpr std::size_t holes = 2 * detail::AddressSpace::most_cuts;
  const auto mappings = [] {
    std::ifstream list("/proc/self/maps");
    return static_cast<std::size_t>(std::count(std::istreambuf_iterator<char>(list), {}, '\n'));
  };
  const std::size_t before = mappings();
  const std::size_t page = detail::page_bytes();
  Runs pool(2 * holes * page);
  std::vector<std::byte*> pages;
  while (pool.free_bytes() != 0) *pages.emplace_back(pool.take(page)) = std::byte{1};
  for (std::size_t i = 1; i < pages.size(); i += 2) pool.give_back(pages[i], page);
  std::vector<std::byte*> pairs;
  while (pool.free_bytes() != 0) pairs.push_back(pool.take_or_renew(2 * page));
  CHECK(mappings() < before + detail::AddressSpace::most_cuts + 200);

  std::size_t resident = 0;
  std::size_t intact = 0;
  for (std::size_t i = 0; i < pages.size(); i += 2) {
    unsigned char present = 0;
    if (::mincore(pages[i + 1], page, &present) == 0) resident += present & 1U;
    intact += *pages[i] == std::byte{1} ? 1U : 0U;
    pool.give_back(pages[i], page);
  }
  CHECK(resident == 0);
  CHECK(intact == holes);
  for (std::byte* pair : pairs) pool.give_back(pair, 2 * page);
  pool.set_limit(0);
  pool.unmap_listed();
  CHECK(mappings() < before + 200);
}

TEST_CASE("among many holes, new blocks go on sharing a mapping when its last one is released") {
  const std::size_t page = detail::page_bytes();
  detail::AddressSpace space;
  detail::ExtentSet owned;
  const detail::Extent first = space.map((2 * detail::AddressSpace::most_cuts + 1) * page);
  owned.insert(first);
  for (std::uint64_t at = first.offset + page; at < first.end(); at += 2 * page) {
    space.release({at, page});
    owned.erase({at, page});
  }
  const std::size_t before = owned.size();
  for (int i = 0; i < 100; ++i) {
    owned.insert(space.map(2 * page));
    space.release(space.map(3 * page));
  }
  CHECK(owned.size() <= before + 1);
}
