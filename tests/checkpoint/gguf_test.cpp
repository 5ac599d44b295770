#include <string>
#include <vector>

#include <spillway/checkpoint/gguf.hpp>
#include <spillway/store/tensor_store.hpp>

#include "support/files.hpp"
#include "support/test.hpp"

using namespace spillway;
using detail::concat;
using test::check_error;
using test::TempDir;

namespace {

template <class... Numbers>
std::string packed(Numbers... numbers) {
  return (std::string(reinterpret_cast<const char*>(&numbers), sizeof numbers) + ...);
}

std::string counted(std::string_view text) {
  return concat(packed(std::uint64_t{text.size()}), text);
}

std::string array_of(std::uint32_t type, std::uint64_t count, std::string_view items = {}) {
  return concat(packed(type, count), items);
}

struct Builder {
  std::uint32_t version = 3;
  std::uint64_t alignment = 32;
  std::uint64_t key_count = 0;
  std::uint64_t tensor_count = 0;
  std::string keys{};
  std::string infos{};
  std::string data{};

  Builder& key(std::string_view name, std::uint32_t type, std::string_view value) {
    ++key_count;
    keys += concat(counted(name), packed(type), value);
    return *this;
  }
  /// `sizes` are in ggml's order.
  Builder& info(std::string_view name, std::uint32_t type, const std::vector<std::uint64_t>& sizes,
                std::uint64_t offset) {
    ++tensor_count;
    infos += counted(name) + packed(static_cast<std::uint32_t>(sizes.size()));
    for (const std::uint64_t size : sizes) infos += packed(size);
    infos += packed(type, offset);
    return *this;
  }
  Builder& tensor(std::string_view name, std::uint32_t type,
                  const std::vector<std::uint64_t>& sizes, std::string_view bytes) {
    data.resize(detail::round_up(data.size(), alignment));
    info(name, type, sizes, data.size());
    data += bytes;
    return *this;
  }
  Builder& text(std::string_view name, std::string_view bytes) {
    return tensor(name, 24, {bytes.size()}, bytes);
  }
  Builder& part(std::uint16_t number, std::uint16_t count, std::int32_t tensors) {
    key("split.no", 2, packed(number)).key("split.count", 2, packed(count));
    return key("split.tensors.count", 5, packed(tensors));
  }
  std::string bytes() const {
    std::string header = concat("GGUF", packed(version, tensor_count, key_count), keys, infos);
    if (!data.empty()) header.resize(detail::round_up(header.size(), alignment));
    return header + data;
  }
};

std::string contents(TensorStore<>& store, std::string_view name) {
  const auto lease = store.read(store.find(name));
  return {reinterpret_cast<const char*>(lease.bytes().data()), lease.bytes().size()};
}

template <class... Words>
void check_bad(const std::string& bytes, const Words&... words) {
  const TempDir dir;
  const auto path = dir.write("bad.gguf", bytes);
  check_error(Errc::bad_format, [&] { list_gguf(path); }, path.native(), words...);
}

template <class T>
const std::vector<T>& items_of(const GgufArray& array) {
  return std::get<std::vector<T>>(array.items);
}

}  // namespace

TEST_CASE("GGUF tensors are read in place, in each version and at any alignment") {
  const TempDir dir;
  std::string blocks(6 * 18, '\0');
  test::fill_random(std::as_writable_bytes(std::span(blocks)), 1);
  for (const std::uint32_t version : {2U, 3U}) {
    for (const std::uint32_t alignment : {1U, 8U, 24U, 32U, 4096U}) {
      CAPTURE(version, alignment);
      Builder file{version, alignment};
      if (alignment != 32) file.key("general.alignment", 4, packed(alignment));
      file.text("first", "abc").tensor("blocks", 2, {64, 3}, blocks).tensor("none", 0, {0, 5}, "");
      file.tensor("scalar", 0, {}, packed(1.5F));
      TensorStore<> store({.budget = 1_MiB});
      const GgufListing model =
          attach_gguf(store, dir.write(concat(version, '-', alignment), file.bytes()));
      CHECK(model.files.at(0).version == version);
      CHECK(model.tensors.at(1).type == 2);
      CHECK(store.info(store.find("blocks")).dtype == DType("q4_0", 32, 18));
      CHECK(store.info(store.find("blocks")).shape == Shape{3, 64});
      CHECK(contents(store, "first") == "abc");
      CHECK(contents(store, "blocks") == blocks);
      CHECK(contents(store, "none").empty());
      const auto scalar = store.read(store.find("scalar"));
      CHECK(scalar.view().as<float>()[0] == 1.5F);
      CHECK(detail::is_aligned(scalar.bytes().data(), 64));
    }
  }
}

TEST_CASE("GGUF metadata keeps every type of value") {
  const TempDir dir;
  const std::string long_text(300'000, 'x');
  Builder file;
  file.key("u8", 0, "\xFF").key("i8", 1, "\xFF").key("u16", 2, packed(std::uint16_t{500}));
  file.key("i16", 3, packed(std::int16_t{-500}))
      .key("u32", 4, packed(7U))
      .key("i32", 5, packed(-7));
  file.key("f32", 6, packed(0.5F)).key("bool", 7, "\1").key("text", 8, counted(long_text));
  file.key("u64", 10, packed(UINT64_MAX))
      .key("i64", 11, packed(INT64_MIN))
      .key("f64", 12, packed(0.1));
  file.key("words", 9, array_of(8, 2, counted("é") + counted("")));
  file.key("nested", 9, array_of(9, 2, array_of(5, 2, packed(1, 2)) + array_of(7, 1, "\1")));
  const GgufListing model = list_gguf(dir.write("model.gguf", file.bytes()));
  const GgufMetadata& values = model.metadata();
  CHECK(model.tensors.empty());
  for (const auto& [key, number] : std::map<std::string, std::int64_t>{{"u8", 255},
                                                                       {"i8", -1},
                                                                       {"u16", 500},
                                                                       {"i16", -500},
                                                                       {"u32", 7},
                                                                       {"i32", -7},
                                                                       {"i64", INT64_MIN}}) {
    CHECK(integer_of(values.at(key)) == number);
  }
  for (const char* key : {"u64", "bool", "f32", "text"}) CHECK(!integer_of(values.at(key)));
  CHECK(std::get<std::uint64_t>(values.at("u64")) == UINT64_MAX);
  CHECK(std::get<float>(values.at("f32")) == 0.5F);
  CHECK(std::get<double>(values.at("f64")) == 0.1);
  CHECK(std::get<bool>(values.at("bool")));
  CHECK(std::get<std::string>(values.at("text")) == long_text);
  CHECK(items_of<std::string>(std::get<GgufArray>(values.at("words"))) ==
        std::vector<std::string>{"é", ""});
  const auto& nested = items_of<GgufArray>(std::get<GgufArray>(values.at("nested")));
  CHECK(items_of<std::int32_t>(nested.at(0)) == std::vector{1, 2});
  CHECK(items_of<bool>(nested.at(1)) == std::vector{true});
}

TEST_CASE("a split GGUF is found from any of its parts") {
  const TempDir dir;
  const auto write = [&](int part, Builder file) {
    return dir.write(concat("m-0000", part, "-of-00003.gguf"), file.bytes());
  };
  const auto first = write(1, Builder().part(0, 3, 3).key("general.name", 8, counted("m")));
  const auto second = write(2, Builder().part(1, 3, 3).text("a", "1").text("b", "22"));
  check_error(Errc::io, [&] { list_gguf(first); }, "m-00003-of-00003.gguf", "missing");
  const auto third = write(3, Builder().part(2, 3, 3).text("c", "333"));
  for (const auto& path : {first, second, third}) {
    TensorStore<> store({.budget = 1_MiB});
    const GgufListing model = attach_gguf(store, path);
    CHECK(std::get<std::string>(model.metadata().at("general.name")) == "m");
    CHECK(model.files.at(model.tensors.at(2).file).path == third);
    CHECK(contents(store, "a") + contents(store, "b") + contents(store, "c") == "122333");
  }
  const auto check_third = [&](const Builder& file, const char* words) {
    write(3, file);
    check_error(Errc::bad_format, [&] { list_gguf(first); }, words);
  };
  check_third(Builder().part(1, 3, 3).text("c", "3"), "not part 3 of 3");
  check_third(Builder().part(2, 3, 4).text("c", "3"), "different models");
  check_third(Builder().part(2, 3, 3).text("a", "3"), "two tensors named 'a'");
  check_bad(Builder().part(1, 3, 3).bytes(), "part 2 of 3", "-00002-of-00003.gguf");
  check_bad(Builder().part(3, 3, 3).bytes(), "split.no");
  check_bad(Builder().key("split.count", 8, counted("2")).bytes(), "split.count is not a count");
}

TEST_CASE("a GGUF is attached under a prefix, all or none") {
  const TempDir dir;
  const auto path = dir.write("model.gguf", Builder().text("a", "1").text("b", "2").bytes());
  TensorStore<> store({.budget = 1_MiB});
  store.create("b", DType::u8, {1});
  check_error(Errc::invalid_argument, [&] { attach_gguf(store, path); }, "'b'", "prefix");
  check_error(
      Errc::invalid_argument, [&] { attach_gguf(store, path, {.prefix = "x", .alignment = 3}); },
      "alignment");
  CHECK(store.names().size() == 1);
  attach_gguf(store, path, {.prefix = "draft/", .alignment = 32});
  CHECK(contents(store, "draft/b") == "2");
  store.erase_all("draft/");
  CHECK(store.names().size() == 1);
}

TEST_CASE("what is not a sound GGUF is refused with the cause") {
  const TempDir dir;
  check_error(Errc::io, [&] { list_gguf(dir.path() / "absent.gguf"); }, "absent.gguf");
  check_error(Errc::bad_format, [&] { list_gguf(dir.path()); }, "folder");
  check_bad("", "empty");
  check_bad("version https://git-lfs.github.com/spec/v1\n", "git lfs pull");
  check_bad("<!DOCTYPE html>", "web page");
  check_bad("tjgg\1", "before GGUF");
  check_bad(counted("{}"), "attach_safetensors");
  check_bad("PK\3\4", "does not begin");
  check_bad(Builder{1}.bytes(), "version is 1");
  check_bad(Builder{4}.bytes(), "version is 4");
  check_bad(Builder{3U << 24}.bytes(), "big-endian");

  check_bad(Builder().key("k", 13, "").bytes(), "key 'k'", "13");
  check_bad(Builder().key("k", 0, "1").key("k", 0, "1").bytes(), "twice");
  check_bad(Builder().key("general.alignment", 4, packed(0U)).bytes(), "general.alignment");
  check_bad(Builder().tensor("t", 4, {32}, "x").bytes(), "tensor 't'", "retired");
  check_bad(Builder().tensor("t", 200, {32}, "x").bytes(), "200 is unknown");
  check_bad(Builder().tensor("t", 2, {16, 2}, std::string(18, 'x')).bytes(), "whole blocks");
  check_bad(Builder().info("t", 0, {1ULL << 40, 1ULL << 40}, 0).bytes(), "too large");
  check_bad(Builder().info("t", 0, {UINT64_MAX}, 0).bytes(), "negative");
  check_bad(Builder().text("a", std::string(64, 'x')).info("b", 24, {1}, 32).bytes(), "overlaps");
  check_bad(Builder().text("a", "x").info("b", 24, {1}, 1).bytes(), "multiple of the alignment");
  check_bad(Builder().text("a", "x").info("b", 24, {64}, UINT64_MAX - 31).bytes(), "cut short");
  check_bad(Builder().text("a", "x").text("a", "y").bytes(), "two tensors");

  const std::string whole =
      Builder().key("k", 9, array_of(8, 1, counted("v"))).text("t", "data").bytes();
  for (std::size_t size = 4; size < whole.size(); ++size)
    check_bad(whole.substr(0, size), "cut short");
}

TEST_CASE("a GGUF past a limit is refused before memory is taken for it") {
  check_bad(Builder{.tensor_count = 1'000'001}.bytes(), "1000000 tensors");
  check_bad(Builder{.key_count = 100'001}.bytes(), "100000 metadata entries");
  check_bad(Builder().key(std::string(65536, 'k'), 0, "1").bytes(), "65535 bytes in a name");
  check_bad(Builder().info("t", 0, std::vector<std::uint64_t>(9, 1), 0).bytes(), "8 dims");
  check_bad(Builder().part(0, 10'001, 0).bytes(), "10000 files");
  check_bad(Builder().key("k", 9, array_of(12, 1ULL << 61)).bytes(), "cut short");
  std::string nested = array_of(0, 0);
  for (int level = 1; level < 9; ++level) nested = array_of(9, 1, nested);
  check_bad(Builder().key("k", 9, nested).bytes(), "8 levels");

  const TempDir dir;
  const auto check_sparse = [&](const Builder& file, const char* words) {
    const auto path = dir.write("sparse.gguf", file.bytes());
    std::filesystem::resize_file(path, 200_MiB);
    check_error(Errc::bad_format, [&] { list_gguf(path); }, words);
  };
  check_sparse(Builder().key("k", 8, packed(std::uint64_t{100'000'000})), "100000000 bytes");
  check_sparse(Builder().key("k", 9, array_of(8, 4'000'001)), "4000000 strings");
}
