#include "gpt2/train.hpp"

#include <unistd.h>

#include <atomic>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <memory>
#include <numeric>
#include <sstream>
#include <system_error>

#include <spillway/checkpoint/safetensors.hpp>
#include <spillway/checkpoint/sharded.hpp>
#include <spillway/plan/chrome_trace.hpp>
#include <spillway/store/fully_shard.hpp>

#include "common/progress.hpp"
#include "gpt2/command.hpp"
#include "gpt2/corpus.hpp"
#include "gpt2/ranks.hpp"
#include "gpt2/trainer.hpp"

namespace gpt2 {
namespace {

namespace fs = std::filesystem;

std::atomic<bool> interrupted = false;  // A signal handler has nowhere else to write.

void stop_on_signals() {
  struct sigaction action{};
  action.sa_flags = SA_RESTART;
  action.sa_handler = [](int) {
    constexpr std::string_view note = "\nstopping after this step\n";
    if (!interrupted.exchange(true)) std::ignore = ::write(STDERR_FILENO, note.data(), note.size());
  };
  // mpirun passes SIGUSR1 on, whereas it follows the others with SIGKILL.
  for (const int signal : {SIGTERM, SIGUSR1}) ::sigaction(signal, &action, nullptr);
  action.sa_flags |= static_cast<int>(SA_RESETHAND);  // A second Ctrl-C ends the program at once.
  ::sigaction(SIGINT, &action, nullptr);
  std::signal(SIGPIPE, SIG_IGN);  // Ctrl-C also ends a `tee` that reads the output.
  std::signal(SIGXFSZ, SIG_IGN);  // The write fails instead, and says why.
}

spillway::AdamW adamw_from(const cli::Arguments& arguments) {
  spillway::AdamW rule;
  rule.learning_rate = arguments.number("--lr", 0.0, rule.learning_rate);
  rule.epsilon = arguments.number("--eps", 0.0, rule.epsilon);
  rule.weight_decay = arguments.number("--weight-decay", 0.0, rule.weight_decay);
  if (!arguments.has("--betas")) return rule;
  const std::vector<double> betas = arguments.numbers("--betas", 0.0);
  if (betas.size() != 2 || betas[0] >= 1 || betas[1] >= 1) {
    throw cli::UsageError("--betas takes two numbers below 1, as in 0.9,0.999");
  }
  rule.beta1 = betas[0];
  rule.beta2 = betas[1];
  return rule;
}

spillway::OptimizerOptions optimizer_options(const cli::Arguments& arguments) {
  spillway::OptimizerOptions options;
  if (const double clip = arguments.number("--clip", 0.0, 0.0); clip != 0) {
    options.max_gradient_norm = clip;
  }
  if (arguments.has("--on-demand")) options.lookahead_tiles = 0;
  return options;
}

Sweep sweep_from(const cli::Arguments& arguments) {
  const std::string name = arguments.text("--sweep", "overlapped");
  if (name == "after") return Sweep::after;
  if (name == "alternating") return Sweep::alternating;
  if (name == "overlapped") return Sweep::overlapped;
  throw cli::UsageError("--sweep is overlapped, after or alternating");
}

/// With --text, only the shape of a step: how much to read depends on where a resumed run stands.
Corpus corpus_from(const cli::Arguments& arguments, const Config& config) {
  if (arguments.has("--text") == arguments.has("--batches")) {
    throw cli::UsageError("give either --text or --batches");
  }
  const bool listed = arguments.has("--batches");
  Corpus corpus = listed ? read_batches(arguments.text("--batches"))
                         : Corpus{{}, 4, std::clamp<std::int64_t>(config.positions, 2, 256)};
  const auto take = [&](const std::string& flag, int least, std::int64_t& size) {
    const std::int64_t given = arguments.number(flag, least, static_cast<int>(size));
    if (listed && given != size) {
      throw cli::UsageError(flag + " is " + std::to_string(given) + ", but --batches has " +
                            std::to_string(size) + "; leave it out");
    }
    size = given;
  };
  take("--batch", 1, corpus.sequences);
  take("--tokens", 2, corpus.tokens);
  if (corpus.tokens > config.positions) {
    throw std::runtime_error("sequences of " + std::to_string(corpus.tokens) +
                             " tokens do not fit in the model's " +
                             std::to_string(config.positions) + " positions");
  }
  return corpus;
}

/// After a failure or a crash, `path` is the old file or the new one, whole.
void replace_file(const fs::path& path, std::string_view text) {
  const fs::path partial = path.parent_path() / ".partial";
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(partial.c_str(), "wb"),
                                                             &std::fclose);
  if (!file || std::fwrite(text.data(), 1, text.size(), file.get()) != text.size() ||
      std::fflush(file.get()) != 0 || ::fsync(::fileno(file.get())) != 0) {
    const int cause = errno;
    throw std::system_error(cause, std::generic_category(), "cannot write '" + path.string() + "'");
  }
  fs::rename(partial, path);
}

void copy_model_files(const fs::path& from, const fs::path& to) {
  fs::create_directories(to);
  for (const char* name : model_files) {
    std::ifstream in(from / name, std::ios::binary);
    const std::string text(std::istreambuf_iterator<char>(in), {});
    if (!text.empty()) replace_file(to / name, text);
  }
}

class Training {
 public:
  Training(const Ranks& ranks, std::span<const std::string_view> words)
      : ranks_(ranks),
        arguments_(words,
                   {"--model", "--budget", "--swap-dir", "--text", "--batches", "--steps",
                    "--batch", "--tokens", "--lr", "--betas", "--eps", "--weight-decay", "--clip",
                    "--save", "--save-every", "--resume", "--sweep", "--backend", "--timeline"},
                   {"--json", "--on-demand"}),
        last_step_(arguments_.number<std::uint32_t>("--steps", 0)),
        save_every_(arguments_.number<std::uint32_t>("--save-every", 1, 100)),
        store_(store_options(arguments_), io_backend(arguments_),
               spillway::FullyShard(ranks, {.gather_bytes = gather_bytes, .shard_alone = false})),
        optimizer_(store_, adamw_from(arguments_), optimizer_options(arguments_)),
        config_(read_config(arguments_.text("--model"))),
        corpus_(corpus_from(arguments_, config_)) {
    attach_model(store_, arguments_);
    trainer_.emplace(store_, optimizer_, config_,
                     TrainerOptions{.sequences = corpus_.sequences,
                                    .tokens = corpus_.tokens,
                                    .can_spill = arguments_.has("--swap-dir"),
                                    .planned = !arguments_.has("--on-demand"),
                                    .sweep = sweep_from(arguments_),
                                    .rank = ranks.rank(),
                                    .ranks = ranks.size()});
    if (arguments_.has("--resume")) resume();
    if (arguments_.has("--text")) read_text();
    check_ids();
    if (resumed_data_ && *resumed_data_ != data_fingerprint()) {
      std::fprintf(stderr, "note: it was trained on other data than '%s'\n", data_path().c_str());
    }
    if (arguments_.has("--save")) prepare_to_save();
  }

  void run() {
    std::ofstream timeline;
    if (arguments_.has("--timeline") && ranks_.rank() == 0) {
      timeline.open(arguments_.text("--timeline"));
      if (!timeline) throw cannot_write("--timeline");
      store_.start_timeline();
    }
    cli::Progress progress("training");
    progress.show(step_, last_step_);
    while (step_ < last_step_ && store_.sum_over_ranks(interrupted ? 1 : 0) == 0) {
      take_step(progress);
      if (step_ % save_every_ == 0 && step_ < last_step_ && arguments_.has("--save")) save_state();
    }
    progress.clear();
    finish_updates();
    if (timeline.is_open() &&
        !(timeline << spillway::to_chrome_trace(store_.stop_timeline())).flush()) {
      throw cannot_write("--timeline");
    }
    if (arguments_.has("--save")) {
      save_state();
      spillway::write_gathered_safetensors(ranks_, store_,
                                           folder("--save", "model") / "model.safetensors",
                                           trainer_->parameters().all);
    }
    report();
  }

 private:
  using Store = spillway::ShardedStore<Ranks>;
  using Optimizer = spillway::Optimizer<Store, spillway::AdamW>;

  static constexpr std::size_t checkpoints_kept = 2;
  /// Enough to gather several tiles ahead, and little enough that memory falls with the ranks.
  static constexpr std::size_t gather_bytes = 8 * tile_bytes;

  fs::path folder(const std::string& flag, const char* name) const {
    if (arguments_.text(flag).empty()) throw cli::UsageError(flag + " needs a folder");
    return fs::path(arguments_.text(flag)) / name;
  }
  std::runtime_error cannot_write(const std::string& flag) const {
    return std::runtime_error("cannot write '" + arguments_.text(flag) + "'");
  }

  /// What a resumed run must repeat to give the bits of one that never stopped.
  std::string settings() {
    const spillway::AdamW& rule = optimizer_.group();
    std::ostringstream text;
    text.precision(15);
    text << "--batch " << corpus_.sequences << " --tokens " << corpus_.tokens << " --lr "
         << rule.learning_rate << " --betas " << rule.beta1 << ',' << rule.beta2 << " --eps "
         << rule.epsilon << " --weight-decay " << rule.weight_decay << " --clip "
         << arguments_.number("--clip", 0.0, 0.0);
    return text.str();
  }

  std::string data_path() const {
    return arguments_.text(arguments_.has("--text") ? "--text" : "--batches");
  }
  /// A hash of the file's size and the tokens used so far: the rest may not have been read.
  std::string data_fingerprint() const {
    std::error_code has_no_size;
    std::uint64_t hash = fs::file_size(data_path(), has_no_size);
    for (std::size_t i = 0; i < std::min<std::uint64_t>(position_, corpus_.ids.size()); ++i) {
      hash = hash * 1000003 + static_cast<std::uint64_t>(corpus_.ids[i]);
    }
    return std::to_string(hash);
  }

  void resume() {
    const fs::path dir = folder("--resume", "state");
    for (const fs::path& path : spillway::list_checkpoints(dir).incomplete) {
      std::fprintf(stderr, "note: '%s' is incomplete, and is passed over\n", path.c_str());
    }
    spillway::TrainingState state = spillway::load_sharded(ranks_, store_, dir, optimizer_);
    const std::string& position = state.metadata["position"];
    if (std::from_chars(position.data(), position.data() + position.size(), position_).ec !=
        std::errc()) {
      throw std::runtime_error("'" + dir.string() + "' was not saved by this program");
    }
    if (state.step > last_step_) {
      throw std::runtime_error("--steps counts resumed steps too, and '" + dir.string() +
                               "' is already at step " + std::to_string(state.step));
    }
    step_ = static_cast<std::size_t>(state.step);
    resumed_data_ = state.metadata["data"];
    if (saves_where_it_resumes()) saved_step_ = step_;
    std::fprintf(stderr, "resuming after step %zu\n", step_);
    if (state.metadata["settings"] != settings()) {
      std::fprintf(stderr, "note: it was trained with %s\n", state.metadata["settings"].c_str());
    }
  }

  void read_text() {
    const fs::path model = arguments_.text("--model");
    corpus_.ids = read_text_ids(arguments_.text("--text"), Tokenizer(model),
                                static_cast<std::uint64_t>(corpus_.tokens),
                                position_ + (last_step_ - step_) * corpus_.step_tokens());
  }

  void check_ids() const {
    const int id = *std::max_element(corpus_.ids.begin(), corpus_.ids.end());
    if (id < config_.vocabulary) return;
    throw std::runtime_error("token " + std::to_string(id) +
                             " is outside the model's vocabulary of " +
                             std::to_string(config_.vocabulary));
  }

  bool saves_where_it_resumes() const {
    std::error_code not_there;
    return fs::equivalent(arguments_.text("--save", ""), arguments_.text("--resume", ""),
                          not_there);
  }

  /// Before any step, so that a folder which cannot be written costs no work.
  void prepare_to_save() const {
    const bool taken = !spillway::list_checkpoints(folder("--save", "state")).complete.empty() ||
                       fs::exists(folder("--save", "model") / "model.safetensors");
    if (taken && !saves_where_it_resumes()) {
      throw std::runtime_error(
          "'" + arguments_.text("--save") +
          "' holds an earlier run; continue it with --resume, or save elsewhere");
    }
    if (ranks_.rank() == 0) copy_model_files(arguments_.text("--model"), folder("--save", "model"));
  }

  void take_step(cli::Progress& progress) {
    const spillway::StoreStats before = store_.stats();
    const spillway::Timer timer;
    const StepResult result = trainer_->step(corpus_.batch_at(position_));
    step_seconds_.push_back(timer.seconds());
    const spillway::StoreStats after = store_.stats();
    step_bytes_.push_back(
        {after.bytes_read - before.bytes_read, after.bytes_written - before.bytes_written});
    losses_.push_back(static_cast<float>(result.loss));
    norms_.push_back(static_cast<float>(result.update.gradient_norm));
    position_ += corpus_.step_tokens();
    ++step_;

    if (result.update.skipped) {
      progress.clear();
      std::fprintf(stderr, "step %zu is skipped: the gradient of '%s' is not finite\n", step_,
                   result.update.non_finite_parameter.c_str());
      skipped_.push_back(step_);
    }
    std::array<char, 80> note{};
    std::snprintf(note.data(), note.size(), "loss %.4f, %.1f tokens/s", result.loss,
                  static_cast<double>(corpus_.step_tokens()) / step_seconds_.back());
    progress.show(step_, last_step_, note.data());
  }

  /// An overlapped sweep leaves each step's update to the next, so the last has none to go with.
  void finish_updates() {
    const spillway::Timer timer;
    optimizer_.finish_step();
    finish_seconds_ += timer.seconds();
  }

  void save_state() {
    if (saved_step_ == step_) return;
    if (!losses_.empty() && !std::isfinite(losses_.back())) {
      throw std::runtime_error(
          "the loss of step " + std::to_string(step_) +
          " is not finite, so it is not saved over earlier checkpoints; lower --lr, or set --clip");
    }
    finish_updates();
    spillway::save_sharded(ranks_, store_, folder("--save", "state"), optimizer_,
                           {.step = step_,
                            .metadata = {{"position", std::to_string(position_)},
                                         {"settings", settings()},
                                         {"data", data_fingerprint()}}},
                           {.keep = checkpoints_kept});
    saved_step_ = step_;
  }

  void report() const {
    const spillway::StoreStats stats = store_.stats();
    const auto peaks = spillway::gather_values(ranks_, stats.peak_bytes, "peak bytes");
    if (arguments_.has("--json")) {
      nlohmann::ordered_json json = {{"losses", losses_}};
      json.update(json_report(stats, step_seconds_));
      json.update({{"gradient_norms", norms_},
                   {"last_step", step_},
                   {"skipped_steps", skipped_},
                   {"step_bytes", step_bytes_},
                   {"finish_seconds", finish_seconds_},
                   {"rank_peak_bytes", peaks},
                   {"bytes_gathered", stats.bytes_gathered}});
      std::puts(json.dump().c_str());
    } else {
      for (std::size_t i = 0; i < losses_.size(); ++i) {
        std::printf("step %zu: loss %.4f\n", step_ - losses_.size() + i + 1, double{losses_[i]});
      }
    }
    std::fflush(stdout);
    print_summary(stats, store_.budget_bytes());
    if (!losses_.empty()) {
      const double seconds =
          std::accumulate(step_seconds_.begin(), step_seconds_.end(), finish_seconds_);
      std::fprintf(stderr, "%zu steps in %.2f s, %.1f tokens/s; last loss %.4f\n", losses_.size(),
                   seconds, static_cast<double>(losses_.size() * corpus_.step_tokens()) / seconds,
                   double{losses_.back()});
    }
    if (arguments_.has("--save")) {
      std::fprintf(stderr, "saved step %zu in '%s'\n", step_, arguments_.text("--save").c_str());
    }
  }

  Ranks ranks_;
  cli::Arguments arguments_;
  std::size_t last_step_;
  std::size_t save_every_;
  Store store_;
  Optimizer optimizer_;
  Config config_;
  Corpus corpus_;
  std::optional<Trainer<Store, Optimizer>> trainer_;

  std::size_t step_ = 0;        ///< Steps taken, resumed ones included.
  std::uint64_t position_ = 0;  ///< Tokens used.
  std::optional<std::size_t> saved_step_;
  std::optional<std::string> resumed_data_;

  std::vector<float> losses_;  ///< This and the rest are of this run alone.
  std::vector<float> norms_;
  std::vector<std::size_t> skipped_;
  std::vector<double> step_seconds_;
  std::vector<std::array<std::uint64_t, 2>> step_bytes_;  ///< Read, and written.
  double finish_seconds_ = 0;
};

}  // namespace

void train_command(std::span<const std::string_view> words) {
  stop_on_signals();
  Ranks::run([&](const Ranks& ranks) {
    const OnlyRankZeroPrints quiet(ranks);
    Training(ranks, words).run();
  });
}

}  // namespace gpt2
