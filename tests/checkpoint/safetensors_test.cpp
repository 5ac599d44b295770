#include <sys/stat.h>

#include <cctype>
#include <fstream>
#include <map>
#include <set>
#include <string>
#include <vector>

#include <spillway/checkpoint/safetensors.hpp>
#include <spillway/store/tensor_store.hpp>

#include "support/files.hpp"
#include "support/sha256.hpp"
#include "support/test.hpp"

using namespace spillway;
using namespace std::string_literals;
using detail::concat;
using test::check_error;
using test::TempDir;
namespace fs = std::filesystem;

namespace {

std::string length_prefix(std::uint64_t length) {
  std::string bytes;
  for (int shift = 0; shift < 64; shift += 8) bytes += static_cast<char>(length >> shift);
  return bytes;
}

std::string file_with(std::string_view header, std::string_view data = {}) {
  return concat(length_prefix(header.size()), header, data);
}

std::string entry(std::string_view name, std::string_view dtype, std::string_view shape,
                  std::string_view offsets) {
  return concat('"', name, R"(":{"dtype":")", dtype, R"(","shape":[)", shape,
                R"(],"data_offsets":[)", offsets, "]}");
}

/// A file with a one-byte tensor for each letter of `names`.
std::string shard_with(std::string_view names) {
  std::string entries;
  for (std::size_t i = 0; i < names.size(); ++i) {
    entries +=
        concat(i == 0 ? "" : ",", entry(names.substr(i, 1), "U8", "", concat(i, ',', i + 1)));
  }
  return file_with(concat('{', entries, '}'), names);
}

/// "a@one.safetensors b@two.safetensors"
std::string summary(const fs::path& path) {
  const SafetensorsListing listing = list_safetensors(path);
  std::string text;
  for (const SafetensorsEntry& tensor : listing.tensors) {
    text += concat(text.empty() ? "" : " ", tensor.name, '@',
                   listing.files[tensor.file].path.filename());
  }
  return text;
}

template <class... Words>
void check_refused(Errc code, const fs::path& path, const Words&... words) {
  check_error(code, [&] { list_safetensors(path); }, path.native(), words...);
}

template <class... Words>
void check_bad_file(std::string_view contents, const Words&... words) {
  const TempDir dir;
  check_refused(Errc::bad_format, dir.write("bad.safetensors", contents), words...);
}

/// The header is `entries` in braces, and four bytes of data follow.
template <class... Words>
void check_bad_entries(std::string_view entries, const Words&... words) {
  CAPTURE(entries.substr(0, 200));
  check_bad_file(file_with(concat('{', entries, '}'), "1234"), words...);
}

/// Holds names only, and fails once it holds `capacity` of them.
struct LimitedStore {
  std::string attach(std::string_view name, DType, Shape, const fs::path&, std::uint64_t) {
    if (names.size() == capacity) detail::fail(Errc::io, "out of descriptors");
    return *names.emplace(name).first;
  }
  bool contains(std::string_view name) const { return names.contains(std::string(name)); }
  void erase(const std::string& name) { names.erase(name); }

  std::set<std::string> names;
  std::size_t capacity = unlimited;
};

constexpr std::string_view lfs_pointer =
    "version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 548105171\n";

}  // namespace

TEST_CASE("every conformance checkpoint loads exactly") {
  std::size_t cases = 0;
  for (const auto& item : fs::directory_iterator(test::data_dir() / "conformance/checkpoints")) {
    const fs::path& folder = item.path();
    const std::string name = folder.filename();
    if (!name.starts_with("safetensors_") && !name.starts_with("hf_")) continue;
    ++cases;
    const auto expected = nlohmann::json::parse(std::ifstream(folder / "expected.json"));
    TensorStore<> store({.budget = 16_MiB});
    const SafetensorsListing listing = attach_safetensors(store, folder);
    CHECK(listing.tensors.size() == expected["tensors"].size());
    for (const auto& want : expected["tensors"]) {
      const std::string tensor_name = want["name"];
      CAPTURE(name, tensor_name);
      const auto tensor = std::ranges::find(listing.tensors, tensor_name, &SafetensorsEntry::name);
      REQUIRE(tensor != listing.tensors.end());
      std::string dtype(tensor->dtype.name());
      for (char& c : dtype) c = static_cast<char>(std::toupper(c));
      CHECK(dtype == want["dtype"].get<std::string>());
      CHECK(to_string(tensor->shape) ==
            to_string(Shape(want["shape"].get<std::vector<std::int64_t>>())));
      const auto lease = store.read(store.find(tensor_name));
      CHECK(lease.view().dtype() == tensor->dtype);
      CHECK(to_string(lease.view().shape()) == to_string(tensor->shape));
      CHECK(test::sha256(lease.bytes()) == want["sha256"].get<std::string>());
    }
    if (expected.contains("metadata")) {
      using Metadata = std::map<std::string, std::string>;
      const auto& metadata = expected["metadata"];
      CHECK(listing.files[0].metadata == (metadata.is_null() ? Metadata() : Metadata(metadata)));
    }
  }
  CHECK(cases > 0);
}

TEST_CASE("data starts at any offset, whatever magic number the length spells") {
  const TempDir dir;
  // The lengths begin like a pickle, a web page and JSON.
  for (const std::size_t length : {201U, 202U, 203U, 0x280U, 0x13CU, 0x227BU}) {
    std::string header = concat(R"( {"__metadata__":null,)", entry("b", "U8", "1", "4,5"),
                                R"(,"a":{"data_offsets":[0,4],"x":{"shape":[[]]},)",
                                R"("shape":[2],"dtype":"F16"}})");
    header.resize(length, ' ');
    const auto listing = list_safetensors(dir.write("any", file_with(header, "12345")));
    REQUIRE(listing.tensors.size() == 2);
    CHECK(listing.tensors[0].name == "a");
    CHECK(listing.tensors[0].offset == 8 + length);
    CHECK(listing.tensors[1].offset == 12 + length);

    TensorStore<> store({.budget = 16_MiB});
    attach_safetensors(store, listing.files[0].path);
    const auto lease = store.read(store.find("a"));
    CHECK(test::same_bytes(lease.bytes(), std::as_bytes(std::span("1234", 4))));
  }
}

TEST_CASE("a file cut at any byte is truncated") {
  std::string header = concat('{', entry("w", "F32", "2", "0,8"), '}');
  header.resize(100, ' ');
  const std::string whole = file_with(header, "12345678");
  for (std::size_t size = 1; size < whole.size(); ++size) {
    CAPTURE(size);
    check_bad_file(whole.substr(0, size), "truncated");
  }
  check_bad_file(length_prefix(640) + "{\"w\"", "truncated");
}

TEST_CASE("other formats are named") {
  check_bad_file("", "empty");
  check_bad_file(std::string(4096, '\0'), "unfinished download");
  check_bad_file(lfs_pointer, "Git LFS", "git lfs pull");
  check_bad_file("/annex/objects/SHA256E-s1--ab\n", "git-annex");
  check_bad_file("<!DOCTYPE html><html>", "web page");
  check_bad_file("GGUF\3\0\0\0\1\0\0\0\0\0\0\0"s, "GGUF");
  check_bad_file("PK\3\4\0\0\b\b\0\0\0\0"s, "pickle");
  check_bad_file("\x80\2}q\0."s, "pickle");
  check_bad_file("\x80\4\x95\x10\0\0\0\0\0\0\0}"s, "pickle");
  check_bad_file("\x89HDF\r\n\x1A\n", "HDF5");
  check_bad_file("\x93NUMPY\1\0"s, "NumPy");
  check_bad_file("{\n  \"n_layer\": 12\n}", "JSON file");
}

TEST_CASE("what is not a file is refused without blocking") {
  const TempDir dir;
  const fs::path path = dir.path() / "model.safetensors";
  check_refused(Errc::io, path, "No such file");
  SECTION("a pipe") {
    REQUIRE(::mkfifo(path.c_str(), 0600) == 0);
    check_refused(Errc::bad_format, dir.path(), "model.safetensors", "pipe");
  }
  SECTION("a folder") {
    fs::create_directory(path);
    check_refused(Errc::bad_format, dir.path(), "model.safetensors", "folder");
  }
  SECTION("a link to itself") {
    fs::create_symlink(path, path);
    check_refused(Errc::io, dir.path(), "model.safetensors", "symbolic links");
  }
}

TEST_CASE("offsets must tile the data") {
  const std::string a = entry("a", "U8", "3", "0,3") + ',';
  check_bad_entries(a + entry("b", "U8", "2", "2,4"), "'a' and 'b' overlap");
  check_bad_entries(a + entry("b", "U8", "3", "0,3"), "overlap");
  check_bad_entries(a + entry("b", "U8", "1", "1,2"), "overlap");
  check_bad_entries(a + entry("b", "U8", "2", "3,5"), "truncated", "'b'");
  check_bad_entries(a + entry("b", "U8", "0", "9,9"), "truncated", "'b'");
  check_bad_entries(entry("a", "U8", "3", "1,4"), "gap of 1");
  check_bad_entries(entry("a", "U8", "3", "0,3"), "last 1 bytes");
  check_bad_entries(entry("a", "F32", "1", "4,0"), "from 4 to 0");
  check_bad_entries(entry("a", "F32", "2,3", "0,4"), "'a'", "[2, 3] takes 24 bytes");
  check_bad_entries(entry("a", "F32", "1", "9223372036854775803,9223372036854775807"), "offsets");
  for (const char* offsets : {"18446744073709551612,0", "0,18446744073709551620", "-4,0", "0,4.0",
                              "0,\"4\"", "0,[4]", "0,null"}) {
    check_bad_entries(entry("a", "F32", "1", offsets), "data_offsets", "overflows");
  }
}

TEST_CASE("each field of a header is checked") {
  const std::string good = entry("a", "F32", "1", "0,4");
  check_bad_entries(entry("a", "F128", "1", "0,4"), "'F128' is unknown");
  check_bad_entries(entry("a", "F4", "7", "0,4"), "whole blocks");
  check_bad_entries(entry("a", "U8", "-4", "0,4"), "shape", "negative");
  check_bad_entries(entry("a", "U8", "4294967296,4294967296", "0,0"), "too large");
  check_bad_entries(entry("a", "F64", "2305843009213693952", "0,0"), "too many");
  check_bad_entries(entry("a", "F32", "1,1,1,1,1,1,1,1,1", "0,4"), "limit of 8");
  check_bad_entries(entry("a", "F32", "1", "0"), "two data_offsets");
  check_bad_entries(entry("a", "F32", "1", "0,4,4"), "limit of 2");
  check_bad_entries(R"("a":[])", "'a'", "not a JSON object");
  check_bad_entries(R"("a":{})", "no dtype");
  check_bad_entries(R"("a":{"dtype":7})", "not a string");
  check_bad_entries(R"("a":{"dtype":"U8"})", "no shape");
  check_bad_entries(R"("a":{"shape":4})", "not a list");
  check_bad_entries(R"("__metadata__":[])", "not a JSON object");
  check_bad_entries(R"("__metadata__":{"step":3})", "'step' is not a string");

  check_bad_entries(good + ',' + entry("\\u0061", "U8", "0", "4,4"), "'a' appears twice");
  check_bad_entries(R"("a":{"dtype":"U8","dtype":"U8"})", "dtype appears twice");
  check_bad_entries(R"("a":{"shape":[],"shape":[]})", "shape appears twice");
  check_bad_entries(R"("__metadata__":{"k":"","k":""})", "'k' appears twice");
  check_bad_entries(R"("__metadata__":{},"__metadata__":{})", "appears twice");

  check_bad_file(file_with("[]"), "not a JSON object");
  check_bad_entries(good + ',', "not valid JSON");
  check_bad_entries(good + "}{", "not valid JSON");
  check_bad_entries(good + "}\0"s, "is zero");
  check_bad_entries(entry("\xFF", "F32", "1", "0,4"), "UTF-8");
}

TEST_CASE("a hostile header meets a limit") {
  check_bad_file(length_prefix(100'000'001) + "{}", "100000001", "limit of 100000000");
  check_bad_file(length_prefix(UINT64_MAX) + "{}", "limit of 100000000");
  check_bad_entries(R"("a":{"x":)" + std::string(1'000'000, '['), "nested", "32");
  check_bad_entries(std::string(100'000, '\n'), "line breaks");
  check_bad_entries('"' + std::string(17_MiB, 'x'), "16 MiB");

  std::string metadata = R"("__metadata__":{"":"")";
  for (int i = 0; i < 60'000; ++i) metadata += concat(",\"", i, "\":\"\"");
  const TempDir dir;
  for (const char* name : {"a.safetensors", "b.safetensors"}) {
    dir.write(name, file_with(concat('{', metadata, "}}")));
  }
  check_refused(Errc::bad_format, dir.path(), "b.safetensors", "limit of 100000 metadata");

  const std::string name = "\\u001b[2J" + std::string(100'000, 'n');
  const auto path = dir.write("long", file_with(concat("{\"", name, "\":1}")));
  const std::string message = test::error_of([&] { list_safetensors(path); })->what();
  CHECK(message.size() < path.native().size() + 300);
  CHECK(message.find('\x1B') == std::string::npos);
}

TEST_CASE("a damaged header is refused, or still lies within its file") {
  const TempDir dir;
  const std::string whole = shard_with("abc");
  for (unsigned seed = 0; seed < test::seed_count(500); ++seed) {
    const auto random = test::random_bytes(2, seed);
    std::string damaged = whole;
    damaged[std::to_integer<std::size_t>(random[0]) % whole.size()] = static_cast<char>(random[1]);
    const auto path = dir.write("damaged", damaged);
    const auto error = test::error_of([&] {
      for (const auto& tensor : list_safetensors(path).tensors) {
        CHECK(tensor.offset + tensor.size_bytes() <= whole.size());
      }
    });
    CHECK((!error || error->code() == Errc::bad_format));
  }
}

TEST_CASE("a folder with an index") {
  const TempDir dir;
  dir.write("one", shard_with("ab"));
  dir.write("two", shard_with("bc"));
  const auto write_index = [&](std::string_view text) {
    return dir.write("model.safetensors.index.json", text);
  };
  const auto mapping = [&](std::string_view pairs) {
    return write_index(concat(R"({"metadata":{"total_size":4},"weight_map":{)", pairs, "}}"));
  };

  SECTION("picks between copies, and keeps what it leaves out") {
    CHECK(summary(mapping(R"("a":"one","b":"./two")")) == "a@one b@two c@two");
    CHECK(summary(dir.path()) == "a@one b@two c@two");
    fs::rename(mapping(R"("b":"one","c":"two")"), dir.path() / "unet.safetensors.index.json");
    CHECK(summary(dir.path()) == "a@one b@one c@two");
    dir.write("vae.safetensors.index.json", "{}");
    check_refused(Errc::bad_format, dir.path(), "2 indexes");
  }
  SECTION("saved on Windows") {
    write_index("\xEF\xBB\xBF{\r\n\t\"weight_map\": {\r\n\t\t\"a\": \"one\"\r\n\t}\r\n}\r\n");
    CHECK(summary(dir.path()) == "a@one b@one");
    check_refused(Errc::bad_format, write_index("\xFF\xFE{\0}\0"s), "UTF-16", "UTF-8");
  }
  SECTION("that disagrees with its shards") {
    check_refused(Errc::io, mapping(R"("a":"one","z":"three")"), "shard 'three' is missing");
    check_refused(Errc::bad_format, mapping(R"("a":"two","b":"one")"), "'a' in 'two'", "lacks");
    check_refused(Errc::bad_format, mapping(R"("a":"one","c":"two")"), "'b' is in both");
    dir.write("one", lfs_pointer);
    check_refused(Errc::bad_format, dir.path(), "/one'", "Git LFS");
  }
  SECTION("that leads out of the folder") {
    for (const fs::path& name : {dir.path() / "one", ".." / dir.path().filename() / "one",
                                 fs::path("sub/../../one"), fs::path("..")}) {
      check_refused(Errc::bad_format, mapping(concat(R"("a":")", name, '"')), "outside its folder");
    }
    for (const char* name : {"", "one\\u0000", ".//one"}) {
      check_refused(Errc::bad_format, mapping(concat(R"("a":")", name, '"')), "not a file name");
    }
  }
  SECTION("that is malformed") {
    check_refused(Errc::bad_format, mapping(R"("a":"one","a":"one")"), "'a' appears twice");
    check_refused(Errc::bad_format, mapping(R"("a":["one"])"), "no file name");
    check_refused(Errc::bad_format, mapping(R"("a":"one"},"weight_map":{)"), "appears twice");
    check_refused(Errc::bad_format, mapping("\n\"a\":\"one\",\n"), "not valid", "line 3");
    check_refused(Errc::bad_format, mapping(""), "no weight_map");
    check_refused(Errc::bad_format, write_index("7"), "no weight_map");
    check_refused(Errc::bad_format, write_index(R"({"weight_map":[]})"), "not a JSON object");
    check_refused(Errc::bad_format, write_index(std::string(1000, '[')), "nested");
    check_refused(Errc::bad_format, write_index(lfs_pointer), "Git LFS");
  }
  SECTION("past a limit") {
    std::string pairs = R"("a":"one")";
    for (int i = 0; i < 10'000; ++i) pairs += concat(",\"", i, "\":\"", i, '"');
    check_refused(Errc::bad_format, mapping(pairs), "limit of 10000 files");
    fs::resize_file(write_index("{}"), 100'000'001);
    check_refused(Errc::bad_format, dir.path(), "limit of 100000000");
  }
}

TEST_CASE("a folder without an index") {
  const TempDir dir;
  const auto shard = [](int i) { return concat("model-0000", i, "-of-00003.safetensors"); };

  SECTION("needs every shard of a series") {
    for (int i = 1; i <= 3; ++i) dir.write(shard(i), shard_with(concat(i)));
    dir.write("._" + shard(1), "resource fork");
    CHECK(summary(dir.path()) == concat("1@", shard(1), " 2@", shard(2), " 3@", shard(3)));
    const int lost = GENERATE(1, 2, 3);
    fs::remove(dir.path() / shard(lost));
    check_refused(Errc::io, dir.path(), shard(lost), "missing");
  }
  SECTION("joins its files, unless one is model.safetensors") {
    dir.write("best-of-3.safetensors", shard_with("a"));
    dir.write("x.safetensors", shard_with("b"));
    CHECK(summary(dir.path()) == "a@best-of-3.safetensors b@x.safetensors");
    dir.write("y.safetensors", shard_with("b"));
    check_refused(Errc::bad_format, dir.path(), "'b'", "x.safetensors", "y.safetensors");
    dir.write("model.safetensors", shard_with("m"));
    CHECK(summary(dir.path()) == "m@model.safetensors");
  }
  SECTION("says what it holds instead") {
    check_refused(Errc::bad_format, dir.path(), "no .safetensors file");
    dir.write("model.Q4_0.gguf", "GGUF");
    check_refused(Errc::bad_format, dir.path(), "model.Q4_0.gguf", "GGUF");
    dir.write("pytorch_model.bin", "PK\3\4");
    check_refused(Errc::bad_format, dir.path(), "pytorch_model.bin", "pickle");
  }
}

TEST_CASE("a Hugging Face cache is read through its links") {
  const TempDir dir;
  const fs::path blob = dir.write("blobs/12ab", shard_with("a"));
  const fs::path snapshot = dir.path() / "snapshots/main";
  const std::string name = GENERATE("model.safetensors", "part.safetensors", "indexed");
  fs::create_directories(snapshot);
  fs::create_symlink("../../blobs/12ab", snapshot / name);
  if (name == "indexed") {
    dir.write("blobs/34cd", R"({"weight_map":{"a":"indexed"}})");
    fs::create_symlink("../../blobs/34cd", snapshot / "model.safetensors.index.json");
  }
  CHECK(summary(snapshot) == "a@" + name);
  check_refused(Errc::bad_format, dir.path(), "snapshots/");
  fs::remove(blob);
  check_refused(Errc::io, snapshot, name, "link to '../../blobs/12ab'");
}

TEST_CASE("a failure at any attach leaves the store as it was") {
  const TempDir dir;
  const fs::path path = dir.write("model.safetensors", shard_with("abc"));
  LimitedStore store{.names = {"mine"}};
  for (store.capacity = 1; store.capacity < 4; ++store.capacity) {
    check_error(Errc::io, [&] { attach_safetensors(store, path); }, "out of descriptors");
    CHECK(store.names == std::set{"mine"s});
  }
  CHECK(attach_safetensors(store, path).tensors.size() == 3);
  store.names = {"c"};
  check_error(
      Errc::invalid_argument, [&] { attach_safetensors(store, path); }, path.native(), "'c'");
  CHECK(store.names == std::set{"c"s});
}
