#include "bench/measure.hpp"
#include "bench/print.hpp"
#include "bench/store/mmap_store.hpp"
#include "common/command_line.hpp"
#include "gpt2/decoder.hpp"

using namespace spillway;

namespace {

constexpr const char* description =
    "Repeats a forward pass over N new tokens, and prints the steady step as one JSON line. A\n"
    "single token follows 32 others. --mmap needs the data in DIR/model.safetensors to be aligned.";

struct Flags {
  std::string model;
  int tokens = 1;
  int steps = 1;
  int warm_up = 5;
  std::size_t budget_bytes = 0;
  Strategy strategy = Strategy::joint;
  std::string mmap;
};

template <class Store>
void measure(Store& store, const Flags& flags) {
  const gpt2::Config config = gpt2::read_config(flags.model);
  const int tokens = flags.tokens;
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
  for (int i = flags.warm_up; i > 0; --i) step();

  const int steps = flags.steps;
  const StoreStats before = store.stats();
  const double drive_before = bench::proc_figure("/proc/self/io", "read_bytes:");
  std::vector<double> seconds;
  std::vector<double> predicted;
  for (int i = 0; i < steps; ++i) {
    seconds.push_back(step());
    predicted.push_back(store.stats().predicted_step_seconds);
  }
  const StoreStats after = store.stats();
  const double drive_after = bench::proc_figure("/proc/self/io", "read_bytes:");
  bench::print({{"step_seconds", bench::median(seconds)},
                {"predicted_seconds", bench::median(predicted)},
                {"stall_seconds", (after.stall_seconds - before.stall_seconds) / steps},
                {"bytes_read", static_cast<double>(after.bytes_read - before.bytes_read) / steps},
                {"drive_bytes_read", (drive_after - drive_before) / steps},
                {"set_aside_bytes", store.reserved_bytes() + decoder.reserved_bytes()},
                {"remapped_bytes",
                 static_cast<double>(after.remapped_bytes - before.remapped_bytes) / steps},
                {"plans", after.plans},
                {"direct_io", !after.io.buffered}});
}

void run(const Flags& flags) {
  if (!flags.mmap.empty()) {
    bench::MmapStore store(flags.model + "/model.safetensors",
                           flags.mmap == "sequential" ? MADV_SEQUENTIAL : MADV_NORMAL);
    return measure(store, flags);
  }
  TensorStore<> store({.budget = flags.budget_bytes},
                      PrefetchScheduler<>(SchedulerOptions{.strategy = flags.strategy}));
  attach_safetensors(store, flags.model);
  measure(store, flags);
}

}  // namespace

int main(int argc, char** argv) {
  return cli::run("bench-gpt2", description, [&](CLI::App& app) {
    const std::map<std::string, Strategy> strategies{{"joint", Strategy::joint},
                                                     {"deepcompile", Strategy::deepcompile},
                                                     {"demand", Strategy::demand}};
    Flags flags;
    app.add_option("--model", flags.model)->required();
    app.add_option("--tokens", flags.tokens)->transform(cli::at_least(1))->required();
    app.add_option("--steps", flags.steps)->transform(cli::at_least(1))->required();
    app.add_option("--warm-up", flags.warm_up)->transform(cli::at_least(0));
    app.add_option("--budget", flags.budget_bytes)->transform(cli::size());
    app.add_option("--strategy", flags.strategy)->transform(CLI::CheckedTransformer(strategies));
    app.add_option("--mmap", flags.mmap)->check(CLI::IsMember({"normal", "sequential"}));
    app.parse(argc, argv);
    run(flags);
  });
}
