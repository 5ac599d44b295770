// libFuzzer targets for the file readers, in one program: SPILLWAY_FUZZ_TARGET picks one. A reader
// either refuses its input with the documented Error, or returns something that keeps its promises.
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <random>
#include <set>

#include <spillway/checkpoint/gguf.hpp>
#include <spillway/checkpoint/safetensors.hpp>
#include <spillway/plan/json.hpp>
#include <spillway/plan/prefetch_scheduler.hpp>

namespace {

using namespace spillway;

void expect(bool holds, std::string_view what) {
  if (holds) return;
  std::fprintf(stderr, "broken promise: %.*s\n", static_cast<int>(what.size()), what.data());
  std::abort();
}

/// What `read` returns, or nothing if it throws one of `allowed`.
template <class Read>
auto unless_refused(std::initializer_list<Errc> allowed, Read read)
    -> std::optional<decltype(read())> {
  try {
    return read();
  } catch (const Error& error) {
    expect(std::find(allowed.begin(), allowed.end(), error.code()) != allowed.end(), error.what());
    return std::nullopt;
  }
}

void write(const char* path, std::string_view bytes) {
  std::remove(path);  // Truncating makes some file systems flush.
  expect(!(std::ofstream(path, std::ios::binary) << bytes << std::flush).fail(), "cannot write");
}

/// A file with this header and 64 bytes of data.
std::string framed(std::string_view header) {
  std::string file;
  for (int shift = 0; shift < 64; shift += 8) file += static_cast<char>(header.size() >> shift);
  return file.append(header).append(64, '\1');
}

void check_listing(const auto& listing) {
  std::set<std::string> names;
  for (const auto& tensor : listing.tensors) {
    expect(names.insert(tensor.name).second, "names are unique");
    const auto& path = listing.files.at(tensor.file).path;
    expect(path.is_relative() && !path.native().starts_with("../"), "files are in the folder");
    const std::uint64_t size = std::filesystem::file_size(path);
    expect(tensor.offset <= size && tensor.size_bytes() <= size - tensor.offset,
           "a tensor lies within its file");
  }
}

/// Input that begins with a blank is a header alone, so that its length need not be guessed.
void fuzz_safetensors(std::string_view input) {
  write("model.safetensors", input.starts_with(' ') ? framed(input.substr(1)) : input);
  const auto read = [] { return list_safetensors("model.safetensors"); };
  if (const auto listing = unless_refused({Errc::bad_format}, read)) check_listing(*listing);
}

/// The input is both parts of a split, if it says that it is one. The second differs in one byte.
void fuzz_gguf(std::string_view input) {
  std::string second(input);
  const std::size_t number_at = second.find("split.no") + std::string_view("split.no").size() + 4;
  if (number_at < second.size()) second[number_at] = 1;
  write("model-00001-of-00002.gguf", input);
  write("model-00002-of-00002.gguf", second);
  const auto read = [] { return list_gguf("model-00001-of-00002.gguf"); };
  if (const auto listing = unless_refused({Errc::bad_format}, read)) check_listing(*listing);
}

void fuzz_index(std::string_view input) {
  [[maybe_unused]] static const bool has_shards = [] {
    write("a", framed(R"({"x":{"dtype":"U8","shape":[64],"data_offsets":[0,64]}})"));
    write("b", framed(R"({"x":{"dtype":"U8","shape":[0],"data_offsets":[0,0]},)"
                      R"("y":{"dtype":"F32","shape":[4,4],"data_offsets":[0,64]}})"));
    return true;
  }();
  write("index.json", input);
  const auto read = [] { return list_safetensors("index.json"); };
  if (const auto listing = unless_refused({Errc::bad_format, Errc::io}, read))
    check_listing(*listing);
}

/// The input is sealed, so that its fields are reached, and lies beside a stored checkpoint's file.
void fuzz_manifest(std::string_view input) {
  constexpr const char* shard = "shard-00001-model-00001-of-00001.safetensors";
  std::filesystem::copy_file(
      SPILLWAY_TESTS_DIR "/checkpoint/stored/version-1/" + std::string(shard), shard,
      std::filesystem::copy_options::skip_existing);
  write("manifest.json", input.starts_with('{')
                             ? std::string(input)
                             : detail::manifest_seal(detail::checksum(input)).append(input));
  unless_refused({Errc::bad_format, Errc::corrupt, Errc::io}, [] {
    const detail::SavedTensors saved(detail::read_sealed("."));
    for (const detail::SavedTensor& tensor : saved.tensors()) {
      expect(tensor.listed, "the manifest lists every tensor");
      for (const detail::SavedBox& box : tensor.boxes) {
        const std::uint64_t chunk_bytes = saved.manifest()->files.at(box.entry->file).chunk_bytes;
        saved.checksum(box, detail::chunk_count(box.entry->size_bytes(), chunk_bytes) - 1);
      }
    }
    return true;
  });
}

/// A trace that is accepted is written back unchanged, and has a valid plan.
void fuzz_trace(std::string_view input) {
  const auto trace = unless_refused({Errc::bad_format}, [&] { return trace_from_json(input); });
  if (!trace) return;
  expect(to_json(trace_from_json(to_json(*trace))) == to_json(*trace), "a trace round-trips");
  const PrefetchScheduler<> scheduler(SchedulerOptions{.effort = 0.01});
  const std::uint64_t budget = std::max(trace->budget_bytes, scheduler.least_budget(*trace));
  const Plan plan = scheduler.plan(*trace, budget);
  expect(plan.peak_bytes() <= budget, "a plan keeps its budget");
  scheduler.timeline(*trace, plan_from_json(to_json(plan)));
}

void fuzz_plan(std::string_view input) {
  const auto plan = unless_refused({Errc::bad_format}, [&] { return plan_from_json(input); });
  if (!plan) return;
  expect(to_json(plan_from_json(to_json(*plan))) == to_json(*plan), "a plan round-trips");
  const Trace trace{.tensors = {{"a", 100}, {"b", 200}, {"c", 50}},
                    .ops = {{.seconds = 1, .reads = {0, 2}}, {.seconds = 2, .updates = {1}}}};
  unless_refused({Errc::invalid_argument},
                 [&] { return PrefetchScheduler<>().timeline(trace, *plan); });
}

}  // namespace

extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t room);

/// Most changes of bytes only break the JSON, so every other one replaces a number.
extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size,
                                               std::size_t room, unsigned seed) {
  std::mt19937_64 random(seed);
  std::string text(data, data + size);
  const std::size_t at = text.find_first_of("0123456789", random() % (size + 1));
  if (random() % 2 == 0 || at == text.npos) return LLVMFuzzerMutate(data, size, room);
  const std::size_t begin = text.find_last_not_of("0123456789.e-", at) + 1;
  const std::uint64_t power = std::uint64_t{1} << (random() % 64);
  const std::array numbers{std::to_string(random() % 4), std::to_string(random() % 500),
                           std::to_string(power + random() % 3 - 1),
                           "1e" + std::to_string(static_cast<int>(random() % 345) - 325)};
  text.replace(begin, text.find_first_not_of("0123456789.e-", at) - begin,
               numbers[random() % numbers.size()]);
  return text.copy(reinterpret_cast<char*>(data), room);
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const auto target = [] {
    const char* const name = std::getenv("SPILLWAY_FUZZ_TARGET");
    const std::map<std::string, void (*)(std::string_view)> targets{
        {"safetensors", fuzz_safetensors}, {"gguf", fuzz_gguf},   {"index", fuzz_index},
        {"manifest", fuzz_manifest},       {"trace", fuzz_trace}, {"plan", fuzz_plan}};
    expect(name != nullptr && targets.contains(name), "SPILLWAY_FUZZ_TARGET names a target");
    return targets.at(name);
  }();
  target({reinterpret_cast<const char*>(data), size});
  return 0;
}
