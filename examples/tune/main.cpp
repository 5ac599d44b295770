// spillway-tune: measures a drive through the swapper, and prints the options that suit it.
#include <algorithm>
#include <cstdio>
#include <cstring>
#include <vector>

#include <spillway/accel/cpu_accelerator.hpp>
#include <spillway/plan/calibration.hpp>
#include <spillway/swap/async_swapper.hpp>

#include "common/command_line.hpp"
#include "common/progress.hpp"
#include "tune/report.hpp"

using namespace spillway;

namespace {

constexpr const char* description =
    "Measures a drive with a private file of at most 640 MiB, and prints the best IoOptions and\n"
    "the points of its link for a cost model.";

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

class Tuner {
 public:
  Tuner(std::filesystem::path dir, double seconds) : dir_(std::move(dir)), seconds_(seconds) {}

  tune::Report run() {
    size_trials();
    std::vector<IoOptions> candidates{SwapOptions().io};
    for (const auto& [request, in_flight] :
         {std::pair{256_KiB, 4_MiB}, {1_MiB, 8_MiB}, {2_MiB, 16_MiB}, {4_MiB, 64_MiB}}) {
      candidates.push_back({.request_bytes = request, .in_flight_bytes = in_flight});
    }
    // The candidates take turns, so that a slow spell does not fall on one of them.
    std::vector<std::vector<double>> writes(candidates.size());
    std::vector<std::vector<double>> reads(candidates.size());
    for (std::size_t turn = 0; turn < candidates.size() || timer_.seconds() < 0.8 * seconds_;
         ++turn) {
      const std::size_t i = turn % candidates.size();
      const tune::Trial trial = measure(candidates[i], trial_bytes_);
      writes[i].push_back(trial.write_gbps);
      reads[i].push_back(trial.read_gbps);
    }

    tune::Report report;
    for (std::size_t i = 0; i < candidates.size(); ++i) {
      report.trials.push_back({candidates[i], median(writes[i]), median(reads[i])});
    }
    report.best =
        *std::max_element(report.trials.begin(), report.trials.end(),
                          [](const auto& a, const auto& b) { return a.score() < b.score(); });
    // A lead this small is noise, and the swapper's defaults are known to suit many drives.
    if (report.best.score() < 1.05 * report.trials.front().score())
      report.best = report.trials.front();
    calibrate(report);
    return report;
  }

 private:
  static constexpr std::size_t tensor_bytes = 16_MiB;

  AsyncSwapper<> open(IoOptions io) const {
    io.allow_swap_in_memory = true;  // The report says so.
    // Every transfer here is in place, so it needs next to no staging.
    return AsyncSwapper<>({.dirs = {dir_}, .staging_bytes = 1_MiB, .io = io});
  }

  void show_progress() {
    progress_.show(static_cast<std::size_t>(std::min(100 * timer_.seconds() / seconds_, 100.0)),
                   100);
  }

  void set_trial_bytes(std::size_t bytes) {
    trial_bytes_ = bytes;
    memory_ = {};
    memory_ = CpuAccelerator().allocate({.bytes = bytes, .alignment = 4096});
    Generator random;
    for (std::size_t at = 0; at < bytes; at += 8) {
      const std::uint64_t word = random();  // Some drives compress.
      std::memcpy(memory_.data() + at, &word, 8);
    }
  }
  std::span<std::byte> memory() const { return {memory_.data(), trial_bytes_}; }

  /// Grows the trials until one takes a fair share of the time, or of the free space or memory.
  void size_trials() {
    open({});  // Says what is wrong with the folder, if anything is.
    const std::uintmax_t most =
        std::min<std::uintmax_t>({512_MiB, std::filesystem::space(dir_).available / 4,
                                  CpuAccelerator().available_bytes() / 4});
    for (set_trial_bytes(256_KiB); 2 * trial_bytes_ <= most; set_trial_bytes(2 * trial_bytes_)) {
      const Timer timer;
      measure(SwapOptions().io, trial_bytes_);
      if (timer.seconds() > seconds_ / 60) break;
    }
  }

  tune::Trial measure(const IoOptions& io, std::size_t bytes) {
    show_progress();
    AsyncSwapper<> swapper = open(io);
    const std::size_t each = std::min(bytes, tensor_bytes);
    const auto gbps = [&](auto transfer) {
      const Timer timer;
      for (std::size_t at = 0; at < bytes; at += each)
        transfer(std::to_string(at), memory().subspan(at, each));
      swapper.flush();
      return static_cast<double>(bytes) / timer.seconds() / 1e9;
    };
    const double write =
        gbps([&](const auto& key, auto span) { swapper.swap_out(key, span, borrow); });
    return {io, write, gbps([&](const auto& key, auto span) { swapper.swap_in(key, span); })};
  }

  void calibrate(tune::Report& report) {
    AsyncSwapper<> swapper = open(report.best.io);
    const CalibrationOptions options{.max_bytes = std::min(trial_bytes_ / 4, 64_MiB)};
    report.write_link = calibrate_link(
        [&](std::uint64_t bytes) {
          show_progress();
          swapper.wait(swapper.swap_out(std::to_string(bytes), memory().first(bytes), borrow));
        },
        options);
    report.link = calibrate_link(
        [&](std::uint64_t bytes) {
          swapper.wait(swapper.swap_in(std::to_string(bytes), memory().first(bytes)));
        },
        options);
    report.io = swapper.stats().io;
  }

  Timer timer_;
  std::filesystem::path dir_;
  double seconds_;
  std::size_t trial_bytes_ = 0;
  CpuAccelerator::Buffer memory_;
  cli::Progress progress_{"measuring"};
};

}  // namespace

int main(int argc, char** argv) {
  return cli::run("spillway-tune", description, [&](CLI::App& app) {
    std::string dir;
    double seconds = 15;
    bool json = false;
    app.add_option("DIR", dir, "a folder on the drive")->required();
    app.add_option("--seconds", seconds, "about how long (15)")->transform(cli::at_least(1.0));
    app.add_flag("--json", json, "prints one JSON object");
    app.parse(argc, argv);
    (json ? tune::print_json : tune::print_text)(Tuner(dir, seconds).run());
  });
}
