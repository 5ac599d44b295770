#include <cstring>
#include <map>

#include <spillway/swap/async_swapper.hpp>

#include "bench/measure.hpp"
#include "bench/print.hpp"
#include "common/command_line.hpp"
#include "support/files.hpp"

using namespace spillway;

namespace {

constexpr const char* description =
    "Writes tensors to a new swapper, overwrites them, reads them back and compares. Prints the\n"
    "medians as one JSON line, in 10^9 bytes a second.";

class Workload {
 public:
  Workload(std::size_t tensor_bytes, std::size_t total_bytes)
      : tensor_bytes_(tensor_bytes), total_bytes_(total_bytes) {
    if (tensor_bytes_ == 0 || total_bytes_ == 0 || total_bytes_ % tensor_bytes_ != 0) {
      throw cli::UsageError("--total-bytes must be a positive multiple of --tensor-bytes");
    }
    source_ = detail::Pages(total_bytes_);
    destination_ = detail::Pages(total_bytes_);
    test::fill_random(source_.bytes(), 1);
    std::memset(destination_.bytes().data(), 1, total_bytes_);
    for (std::size_t i = 0; i < total_bytes_ / tensor_bytes_; ++i)
      keys_.push_back(std::to_string(i));
  }

  double gigabytes() const { return static_cast<double>(total_bytes_) / 1e9; }
  double keys() const { return static_cast<double>(keys_.size()); }

  /// Changes every block, so that a stale read cannot pass.
  void change() {
    for (std::size_t at = 0; at < total_bytes_; at += 512) {
      source_.bytes()[at] = static_cast<std::byte>(static_cast<int>(source_.bytes()[at]) + 1);
    }
  }

  template <class... Borrowing>
  void start_writes(AsyncSwapper<>& swapper, Borrowing... borrowing) const {
    for (std::size_t i = 0; i < keys_.size(); ++i)
      swapper.swap_out(keys_[i], tensor(source_, i), borrowing...);
  }
  void start_reads(AsyncSwapper<>& swapper) const {
    for (std::size_t i = 0; i < keys_.size(); ++i)
      swapper.swap_in(keys_[i], tensor(destination_, i));
  }
  void verify() const {
    if (!test::same_bytes(source_.bytes(), destination_.bytes()))
      throw std::runtime_error("the data read back is wrong");
  }

 private:
  std::span<std::byte> tensor(const detail::Pages& memory, std::size_t i) const {
    return memory.bytes().subspan(i * tensor_bytes_, tensor_bytes_);
  }

  std::size_t tensor_bytes_;
  std::size_t total_bytes_;
  detail::Pages source_;
  detail::Pages destination_;
  std::vector<std::string> keys_;
};

/// A fixed amount of arithmetic, so that CPU time that the swapper takes from it shows.
void compute(double turns) {
  volatile double value = 1;
  for (auto turn = static_cast<std::uint64_t>(turns); turn != 0; --turn) value = value * 0.5 + 1;
}

void run(CLI::App& app, int argc, char** argv) {
  SwapOptions options;
  std::string dir;
  std::string backend = "auto";
  std::size_t tensor_bytes = 0;
  std::size_t total_bytes = 0;
  int repeats = 3;
  bool overlap = false;
  app.add_option("--dir", dir)->required();
  for (const auto& [name, field] : {std::pair{"--tensor-bytes", &tensor_bytes},
                                    {"--total-bytes", &total_bytes},
                                    {"--staging-bytes", &options.staging_bytes},
                                    {"--request-bytes", &options.io.request_bytes},
                                    {"--in-flight-bytes", &options.io.in_flight_bytes}}) {
    app.add_option(name, *field)->transform(cli::size());
  }
  app.add_option("--repeats", repeats)->transform(cli::at_least(1));
  app.add_option("--backend", backend)->check(CLI::IsMember({"auto", "threads"}));
  app.add_flag("--overlap", overlap, "adds borrowed writes, alone and beside computing");
  app.parse(argc, argv);
  options.dirs = {dir};
  Workload workload(tensor_bytes, total_bytes);

  std::map<std::string, std::vector<double>> samples;
  IoStats io;
  for (int repeat = repeats; repeat > 0; --repeat) {
    ::sync();  // Keeps the last round's deletions out of this one.
    AsyncSwapper<> swapper(options, backend == "auto" ? AutoIo() : AutoIo(ThreadPoolIo()));
    const auto flushed = [&](auto start) {
      return bench::seconds_of([&] {
        start();
        swapper.flush();
      });
    };
    const auto write = [&] { workload.start_writes(swapper); };
    const double memory_before = bench::heap_bytes();
    samples["first_write_gbps"].push_back(workload.gigabytes() / flushed(write));
    samples["heap_bytes_per_key"].push_back((bench::heap_bytes() - memory_before) /
                                            workload.keys());
    workload.change();
    const double cpu_before = bench::cpu_seconds();
    samples["write_gbps"].push_back(workload.gigabytes() / flushed(write));
    samples["cpu_seconds_per_gb"].push_back((bench::cpu_seconds() - cpu_before) /
                                            workload.gigabytes());
    samples["read_gbps"].push_back(workload.gigabytes() /
                                   flushed([&] { workload.start_reads(swapper); }));
    workload.verify();
    io = swapper.stats().io;
    if (!overlap) continue;

    const auto lend = [&] { workload.start_writes(swapper, borrow); };
    const double alone = flushed(lend);
    const double turns = 2e7 * alone / bench::seconds_of([] { compute(2e7); });
    const double computing = bench::seconds_of([&] { compute(turns); });
    const double both = flushed([&] {
      lend();
      compute(turns);
    });
    samples["borrowed_write_gbps"].push_back(workload.gigabytes() / alone);
    samples["hidden_share"].push_back((alone + computing - both) / std::min(alone, computing));
  }
  nlohmann::ordered_json report = {{"backend", io.backend},
                                   {"direct_io", !io.buffered},
                                   {"tensor_bytes", tensor_bytes},
                                   {"total_bytes", total_bytes}};
  for (const auto& [name, values] : samples) report[name] = bench::median(values);
  bench::print(report);
}

}  // namespace

int main(int argc, char** argv) {
  return cli::run("bench-swap", description, [&](CLI::App& app) { run(app, argc, argv); });
}
