// Which files a folder means, to every reader alike.
#include <spillway/checkpoint/safetensors.hpp>
#include <spillway/checkpoint/sharded.hpp>

#include "checkpoint/versioned.hpp"
#include "support/isolated.hpp"
#include "support/system_calls.hpp"

using namespace spillway;
using namespace spillway::test;

namespace {

/// A file of one tensor of bytes. With an `offset`, it is a box as PyTorch saves one.
std::string file_of(const std::string& name, const std::string& bytes, int offset = -1) {
  nlohmann::json header = {
      {name, {{"dtype", "U8"}, {"shape", {bytes.size()}}, {"data_offsets", {0, bytes.size()}}}}};
  if (offset >= 0) {
    header["__metadata__"]["DCP_SHARDING_INFO"] =
        nlohmann::json{{name, {{"saved_offsets", {offset}}}}}.dump();
  }
  const std::uint64_t length = header.dump().size();
  return std::string(reinterpret_cast<const char*>(&length), 8) + header.dump() + bytes;
}

std::string loaded(const fs::path& path, std::int64_t size = 3) {
  std::string bytes(static_cast<std::size_t>(size), '?');
  const Layout layout(DType::u8, {size}, {1}, {Replicate{}});
  load_sharded(SingleProcess(), path,
               {{"w", layout, 0, TensorView(bytes.data(), DType::u8, {size})}}, {.subset = true});
  return bytes;
}

/// What both readers take "w" to be.
std::string meaning(const fs::path& path) {
  TensorStore<> store({.budget = 1_MiB});
  attach_safetensors(store, path);
  const auto lease = store.read(store.find("w"));
  std::string bytes(reinterpret_cast<const char*>(lease.bytes().data()), lease.bytes().size());
  CHECK(loaded(path) == bytes);
  return bytes;
}

template <class... Words>
void check_both_refuse(Errc code, const fs::path& path, const Words&... words) {
  check_error(code, [&] { list_safetensors(path); }, words...);
  check_error(code, [&] { loaded(path); }, words...);
}

TEST_CASE("boxes are not attached as if they were tensors") {
  const TempDir dir;
  const fs::path first = dir.write(shard_file, file_of("w", "ab", 0));
  const fs::path second =
      dir.write("shard-00002-model-00001-of-00001.safetensors", file_of("w", "c", 2));
  CHECK(loaded(dir.path()) == "abc");
  for (const fs::path& path : {dir.path(), first, second}) {
    check_error(Errc::bad_format, [&] { list_safetensors(path); }, "load_sharded");
  }
  fs::remove(first);
  check_error(Errc::bad_format, [&] { list_safetensors(dir.path()); }, "load_sharded");
  dir.write(second.filename(), file_of("w", "one", 0));
  CHECK(meaning(dir.path()) == "one");
}

TEST_CASE("PyTorch's folder needs no manifest, though it is called a checkpoint") {
  const TempDir dir;
  const fs::path folder = GENERATE("checkpoint-0", "checkpoint-0500", "checkpoint-100000");
  dir.write(folder / shard_file, file_of("w", "abc", 0));
  CHECK(loaded(dir.path() / folder) == "abc");
}

TEST_CASE("boxes that overlap must agree") {
  const TempDir dir;
  dir.write("a.safetensors", file_of("w", "ab", 0));
  dir.write("b.safetensors", file_of("w", "bc", 1));
  dir.write("c.safetensors", file_of("w", "bc", 1));
  CHECK(loaded(dir.path()) == "abc");
  dir.write("c.safetensors", file_of("w", GENERATE("xc", "bx"), 1));
  check_error(Errc::mismatch, [&] { loaded(dir.path()); }, "'w'", "c.safetensors", "disagrees");
}

TEST_CASE("an index outranks a stray file") {
  const TempDir dir;
  dir.write("model-00001-of-00001.safetensors", file_of("w", "new"));
  dir.write("model.safetensors.index.json",
            R"({"weight_map": {"w": "model-00001-of-00001.safetensors"}})");
  dir.write("stray.safetensors", file_of("w", "old"));
  CHECK(meaning(dir.path()) == "new");
}

TEST_CASE("the plain weights are read beside their variants") {
  const TempDir dir;
  const std::string stem = GENERATE("diffusion_pytorch_model", "model", "unet.v2");
  dir.write(stem + ".safetensors", file_of("w", "f32"));
  dir.write(stem + ".fp16.safetensors", file_of("w", "f16"));
  dir.write(stem + ".non_ema.safetensors", "version https://git-lfs.github.com/spec/v1\n");
  dir.write(stem + ".bf16-00001-of-00001.safetensors", file_of("w", "b16"));
  dir.write(stem + ".safetensors.index.bf16.json",
            R"({"weight_map": {"w": ")" + stem + R"(.bf16-00001-of-00001.safetensors"}})");
  CHECK(meaning(dir.path()) == "f32");
}

TEST_CASE("a variant is read on request, and more tensors are not taken for one") {
  const TempDir dir;
  dir.write("unet.safetensors", file_of("w", "f32"));
  dir.write("unet.fp16.safetensors", file_of("w", "f16"));
  dir.write("unet.extra.safetensors", file_of("v", "new"));
  CHECK(list_safetensors(dir.path()).tensors.size() == 2);
  CHECK(list_safetensors(dir.path(), {.variant = "fp16"}).files.at(0).path.filename() ==
        "unet.fp16.safetensors");
  check_error(
      Errc::bad_format, [&] { list_safetensors(dir.path(), {.variant = "fp8"}); },
      "no variant 'fp8'");
}

TEST_CASE("config.json can name the weights") {
  const TempDir dir;
  dir.write("model.safetensors", file_of("w", "old"));
  dir.write("tuned.safetensors", file_of("w", "new"));
  dir.write("config.json", "not JSON, and it says nothing of them");
  CHECK(meaning(dir.path()) == "old");
  dir.write("config.json",
            "\xEF\xBB\xBF{\r\n\"limit\": [0.0, Infinity], \"transformers_weights\": "
            "\"tuned.safetensors\"}");
  CHECK(meaning(dir.path()) == "new");
  dir.write("config.json", R"({"transformers_weights": "../tuned.safetensors"})");
  check_both_refuse(Errc::bad_format, dir.path(), "outside its folder");
  dir.write("config.json", R"({"transformers_weights": "gone.safetensors"})");
  check_both_refuse(Errc::io, dir.path(), "gone.safetensors");
}

TEST_CASE("a whole file does not lose to an older index") {
  const TempDir dir;
  const std::string stem = GENERATE("diffusion_pytorch_model", "model");
  dir.write(stem + "-00001-of-00001.safetensors", file_of("w", "old"));
  dir.write(stem + ".safetensors.index.json",
            R"({"weight_map": {"w": ")" + stem + R"(-00001-of-00001.safetensors"}})");
  dir.write(stem + ".safetensors", file_of("w", "new"));
  if (stem == "model") CHECK(meaning(dir.path()) == "new");
  if (stem != "model")
    check_both_refuse(Errc::bad_format, dir.path(), stem + ".safetensors'", ".index.json'");
}

TEST_CASE("shards may count from 0") {
  const TempDir dir;
  dir.write("model-00000-of-00003.safetensors", file_of("u", "one"));
  dir.write("model-00002-of-00003.safetensors", file_of("w", "two"));
  check_both_refuse(Errc::io, dir.path(), "model-00001-of-00003.safetensors' is missing");
  dir.write("model-00001-of-00003.safetensors", file_of("v", "six"));
  CHECK(meaning(dir.path()) == "two");
}

TEST_CASE("refusals give the true cause") {
  const TempDir dir;
  SECTION("an unfinished download") {
    const fs::path file = dir.write("model.safetensors", file_of("w", std::string(3, '\0')));
    dir.write("model.safetensors.aria2", "holes");
    for (const fs::path& path : {dir.path(), file})
      check_both_refuse(Errc::bad_format, path, "unfinished download", ".aria2");
  }
  SECTION("text after the last tensor") {
    const std::string whole = file_of("w", "abc");
    dir.write("model.safetensors", whole + "sha256: 12ab\n");
    check_both_refuse(Errc::bad_format, dir.path(), "added",
                      "truncate -s " + std::to_string(whole.size()));
  }
  SECTION("PyTorch's own format") {
    dir.write("__0_0.distcp", "PK");
    dir.write(".metadata", "pickle");
    check_both_refuse(Errc::bad_format, dir.path(), "__0_0.distcp", "HuggingFaceStorageWriter");
  }
}

TEST_CASE("a checkpoint's folder attaches, and so does its series") {
  const TempDir dir;
  Versioned().save(dir.path(), 1);
  const fs::path newest = Versioned().save(dir.path(), 2);
  for (const fs::path& path : {dir.path(), newest})
    CHECK(list_safetensors(path).files.at(0).path == newest / shard_file);
}

TEST_CASE("more shards load than descriptors may be open") {
  const TempDir dir;
  for (int i = 0; i < 100; ++i)
    dir.write(std::to_string(i) + ".safetensors",
              file_of("w", std::string(1, static_cast<char>(i)), i));
  isolated("", [&] {
    limit(RLIMIT_NOFILE, 64);
    const std::string bytes = loaded(dir.path(), 100);
    for (std::size_t i = 0; i < 100; ++i) expect(bytes[i] == static_cast<char>(i));
  });
}

}  // namespace
