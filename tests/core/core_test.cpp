#include <array>
#include <vector>

#include <spillway/core/eigen.hpp>
#include <spillway/core/pages.hpp>

#include "support/test.hpp"

using namespace spillway;
using test::check_error;

TEST_CASE("sizes are read as people type them") {
  CHECK(parse_bytes("256MiB") == 256_MiB);
  CHECK(parse_bytes("256 mb") == 256'000'000);
  CHECK(parse_bytes("1.5G") == 1536_MiB);
  CHECK(parse_bytes(" 64k\r\n") == 64_KiB);
  CHECK(parse_bytes("0.1 GB") == 100'000'000);
  CHECK(parse_bytes("4.35KB") == 4350);
  CHECK(parse_bytes(".5Gi") == 512_MiB);
  CHECK(parse_bytes("2TiB") == 2048_GiB);
  CHECK(parse_bytes("4096") == 4096);
  CHECK(parse_bytes("17 bytes") == 17);
  CHECK(parse_bytes("Unlimited") == unlimited);
}

TEST_CASE("what is not a size is refused") {
  for (const char* text : {"", "MiB", "-1", "1,5G", "1.2.3M", ".", "12 parsecs", "1 2", "1e9",
                           "99999999999999999999", "16777216T"}) {
    check_error(Errc::invalid_argument, [&] { parse_bytes(text); }, text);
  }
}

TEST_CASE("sizes are printed in binary units") {
  CHECK(format_bytes(513) == "513 B");
  CHECK(format_bytes(64_MiB) == "64 MiB");
  CHECK(format_bytes(1536_MiB) == "1.5 GiB");
  CHECK(format_bytes(unlimited) == "unlimited");
}

TEST_CASE("dtypes count whole blocks") {
  constexpr DType q4("q4_0", 32, 18);
  static_assert(q4.bytes(64) == 36 && DType::f4.bytes(12) == 6 && DType::bf16.bytes(3) == 6);
  static_assert(dtype_of<const float> == DType::f32 && dtype_of<bool> == DType::boolean);
  static_assert(dtype_of<std::int16_t> == DType::i16 && DType::f16 != DType::bf16);
  check_error(Errc::invalid_argument, [&] { q4.bytes(33); }, "q4_0", "32");
  check_error(Errc::invalid_argument, [] { DType::f64.bytes(INT64_MAX); }, "too many");
  check_error(Errc::invalid_argument, [] { return DType("none", 0, 1); });
}

TEST_CASE("shapes take any integers and refuse impossible ones") {
  const std::size_t rows = 3;
  const Shape shape{rows, 4, 5L};
  CHECK(shape.elements() == 60);
  CHECK(to_string(shape.with(0, 0)) == "[0, 4, 5]");
  CHECK(Shape{}.elements() == 1);
  check_error(Errc::invalid_argument, [] { return Shape{2, -1}; }, "negative");
  check_error(Errc::invalid_argument, [] { return Shape{0, INT64_MAX, 2}; }, "too large");
  check_error(Errc::invalid_argument, [] { return Shape{1, 1, 1, 1, 1, 1, 1, 1, 1}; }, "at most 8");
  check_error(Errc::invalid_argument, [&] { return shape[3]; }, "no dim 3");
}

TEST_CASE("Eigen maps see a view's elements in row-major order") {
  std::array<float, 6> values{0, 1, 2, 3, 4, 5};
  const TensorView view(values.data(), DType::f32, {2, 3});
  as_matrix<float>(view)(1, 0) = 30;
  CHECK(values[3] == 30);
  CHECK(as_vector<float>(ConstTensorView(view)).sum() == 42);
  check_error(Errc::mismatch, [&] { as_matrix<Eigen::half>(view); }, "f32", "f16");
  const TensorView remote(values.data(), DType::f32, {6}, {DeviceKind::cuda, 0});
  check_error(Errc::invalid_argument, [&] { remote.bytes(); }, "device");
}

TEST_CASE("pages are aligned zeros, and a refusal is an Error") {
  const detail::Pages pages(3_MiB + 1);
  CHECK(detail::is_aligned(pages.bytes().data(), 2_MiB));
  CHECK(pages.bytes().back() == std::byte{0});
  check_error(Errc::over_budget, [] { return detail::Pages(unlimited - 1); }, "refused");
}
