#include "support/allocations.hpp"
#include "support/store.hpp"
#include "support/test.hpp"

using namespace spillway;
using test::allocations;

TEST_CASE("a lease on a resident tensor allocates nothing") {
  test::on_test_thread = test::counting_test_thread = true;
  const test::TempDir dir;
  TensorStore<> store({.budget = 8_MiB, .swap_dirs = {dir.path()}});
  const TensorId whole = store.create("a name too long for a short string", DType::f32, {64, 64});
  const std::array ids{store.create("b", DType::u8, {1_MiB}), store.rows(whole, 0, 9),
                       store.rows(whole, 9, 64)};
  for (const TensorId id : ids) test::fill(store, id, 1);
  store.flush();
  const auto allocations_of_leases = [&] {
    const std::size_t before = allocations;
    for (const TensorId id : ids) {
      store.read(id).release();
      store.update(id).release();
      store.overwrite(id).release();
    }
    return allocations - before;
  };
  CHECK(allocations_of_leases() == 0);
  for (int pass = 0; pass < 4; ++pass) {
    const auto step = store.step();
    CHECK(allocations_of_leases() == 0);
  }
}
