#include "bench/measure.hpp"
#include "bench/store/mmap_store.hpp"
#include "common/arguments.hpp"
#include "gpt2/decoder.hpp"

using namespace spillway;

namespace {

constexpr const char* usage =
    R"(usage: bench-gpt2 --model DIR --tokens N --steps N [--warm-up N]
                  (--budget SIZE [--strategy joint|deepcompile|demand] | --mmap normal|sequential)

Repeats a forward pass over N new tokens, and prints the steady step as one JSON line. A single
token follows 32 others. --mmap needs the data in DIR/model.safetensors to be aligned.
)";

template <class Store>
void measure(Store& store, const cli::Arguments& arguments) {
  const gpt2::Config config = gpt2::read_config(arguments.text("--model"));
  const int tokens = arguments.number("--tokens", 1);
  if (tokens > gpt2::Decoder<Store>::max_tokens) throw cli::UsageError("--tokens is at most 128");
  const int position = tokens == 1 ? 32 : 0;
  gpt2::Decoder decoder(store, config, position + tokens, tokens, false);
  Generator random(1);
  const auto step = [&] {
    std::vector<int> ids(static_cast<std::size_t>(tokens));
    for (int& id : ids)
      id = static_cast<int>(random() % static_cast<std::uint64_t>(config.vocabulary));
    decoder.rewind(position);
    return bench::seconds_of([&] { decoder.forward(ids); });
  };
  for (int i = arguments.number("--warm-up", 0, 5); i > 0; --i) step();

  const int steps = arguments.number("--steps", 1);
  const StoreStats before = store.stats();
  const double drive_before = bench::proc_figure("/proc/self/io", "read_bytes:");
  std::vector<double> seconds;
  std::vector<double> predicted;
  for (int i = 0; i < steps; ++i) {
    seconds.push_back(step());
    predicted.push_back(store.stats().predicted_step_seconds);
  }
  const StoreStats after = store.stats();
  std::printf(
      R"({"step_seconds": %g, "predicted_seconds": %g, "stall_seconds": %g, "bytes_read": %g, )"
      R"("drive_bytes_read": %g, "set_aside_bytes": %zu, "remapped_bytes": %g, "plans": %d, "direct_io": %s})"
      "\n",
      bench::median(seconds), bench::median(predicted),
      (after.stall_seconds - before.stall_seconds) / steps,
      static_cast<double>(after.bytes_read - before.bytes_read) / steps,
      (bench::proc_figure("/proc/self/io", "read_bytes:") - drive_before) / steps,
      store.reserved_bytes() + decoder.reserved_bytes(),
      static_cast<double>(after.remapped_bytes - before.remapped_bytes) / steps,
      static_cast<int>(after.plans), after.io.buffered ? "false" : "true");
}

void run(std::span<const std::string_view> words) {
  const cli::Arguments arguments(
      words, {"--model", "--tokens", "--steps", "--warm-up", "--budget", "--strategy", "--mmap"});
  const std::filesystem::path model = arguments.text("--model");
  if (arguments.has("--mmap")) {
    bench::MmapStore store(model / "model.safetensors", arguments.text("--mmap") == "sequential"
                                                            ? MADV_SEQUENTIAL
                                                            : MADV_NORMAL);
    return measure(store, arguments);
  }
  const std::map<std::string, Strategy> strategies{{"joint", Strategy::joint},
                                                   {"deepcompile", Strategy::deepcompile},
                                                   {"demand", Strategy::demand}};
  const auto strategy = strategies.find(arguments.text("--strategy", "joint"));
  if (strategy == strategies.end()) throw cli::UsageError("there is no such --strategy");
  TensorStore<> store({.budget = arguments.bytes("--budget")},
                      PrefetchScheduler<>(SchedulerOptions{.strategy = strategy->second}));
  attach_safetensors(store, model);
  measure(store, arguments);
}

}  // namespace

int main(int argc, char** argv) { return cli::run(argc, argv, "bench-gpt2", usage, run); }
