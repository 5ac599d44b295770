#include "gpt2/train.hpp"

#include <unistd.h>

#include <atomic>
#include <charconv>
#include <cmath>
#include <csignal>
#include <cstdio>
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

spillway::AdamW adamw_from(const TrainOptions& flags) {
  spillway::AdamW rule;
  rule.learning_rate = flags.learning_rate.value_or(rule.learning_rate);
  rule.epsilon = flags.epsilon.value_or(rule.epsilon);
  rule.weight_decay = flags.weight_decay.value_or(rule.weight_decay);
  const std::vector<double>& betas = flags.betas;
  if (betas.empty()) return rule;
  if (betas.size() != 2 || betas[0] >= 1 || betas[1] >= 1) {
    throw cli::UsageError("--betas takes two numbers below 1, as in 0.9,0.999");
  }
  rule.beta1 = betas[0];
  rule.beta2 = betas[1];
  return rule;
}

spillway::OptimizerOptions optimizer_options(const TrainOptions& flags) {
  spillway::OptimizerOptions options;
  if (flags.clip.value_or(0) != 0) options.max_gradient_norm = *flags.clip;
  if (flags.on_demand) options.lookahead_tiles = 0;
  return options;
}

Sweep sweep_from(const std::string& name) {
  if (name == "after") return Sweep::after;
  return name == "alternating" ? Sweep::alternating : Sweep::overlapped;
}

/// With --text, only the shape of a step: how much to read depends on where a resumed run stands.
Corpus corpus_from(const TrainOptions& flags, const Config& config) {
  if (flags.text.empty() == flags.batches.empty()) {
    throw cli::UsageError("give either --text or --batches");
  }
  const bool listed = !flags.batches.empty();
  Corpus corpus = listed ? read_batches(flags.batches)
                         : Corpus{{}, 4, std::clamp<std::int64_t>(config.positions, 2, 256)};
  const auto take = [&](const std::string& flag, std::optional<int> value, std::int64_t& size) {
    const std::int64_t given = value ? *value : size;
    if (listed && given != size) {
      throw cli::UsageError(flag + " is " + std::to_string(given) + ", but --batches has " +
                            std::to_string(size) + "; leave it out");
    }
    size = given;
  };
  take("--batch", flags.batch, corpus.sequences);
  take("--tokens", flags.tokens, corpus.tokens);
  if (corpus.tokens > config.positions) {
    throw std::runtime_error("sequences of " + std::to_string(corpus.tokens) +
                             " tokens do not fit in the model's " +
                             std::to_string(config.positions) + " positions");
  }
  return corpus;
}

/// --resume names a run, or one of its checkpoints, as the error about a damaged one advises.
fs::path resumed_state(const TrainOptions& flags) {
  const fs::path path = flags.resume;
  std::error_code absent;
  return fs::exists(path / "manifest.json", absent) && !fs::exists(path / "state", absent)
             ? path
             : path / "state";
}

/// Gives each setting that has no flag the value that the resumed run had.
TrainOptions with_saved_settings(TrainOptions flags) {
  if (flags.resume.empty()) return flags;
  std::istringstream saved(
      spillway::read_training_state(resumed_state(flags)).metadata["settings"]);
  for (std::string name, value; saved >> name >> value;) {
    if (name == "--batch" && !flags.batch && flags.batches.empty()) flags.batch = std::stoi(value);
    if (name == "--tokens" && !flags.tokens && flags.batches.empty())
      flags.tokens = std::stoi(value);
    const double first = std::strtod(value.c_str(), nullptr);
    if (name == "--lr") flags.learning_rate = flags.learning_rate.value_or(first);
    if (name == "--eps") flags.epsilon = flags.epsilon.value_or(first);
    if (name == "--weight-decay") flags.weight_decay = flags.weight_decay.value_or(first);
    if (name == "--clip") flags.clip = flags.clip.value_or(first);
    if (name == "--betas" && flags.betas.empty()) {
      flags.betas = {first, std::strtod(value.c_str() + (value.find(',') + 1), nullptr)};
    }
  }
  return flags;
}

class Training {
 public:
  Training(const Ranks& ranks, const TrainOptions& flags)
      : ranks_(ranks),
        flags_(flags),
        store_(store_options(flags), io_backend(flags.backend),
               spillway::FullyShard(ranks, {.gather_bytes = gather_bytes, .shard_alone = false})),
        optimizer_(store_, adamw_from(flags), optimizer_options(flags)),
        config_(read_config(flags_.model)),
        corpus_(corpus_from(flags, config_)) {
    std::vector<fs::path> inputs{flags.text, flags.batches};
    for (const fs::path& run : {fs::path(flags.resume), fs::path(flags.save)}) {
      if (!run.empty()) inputs.insert(inputs.end(), {run / "state", run / "model"});
    }
    if (!flags.resume.empty()) inputs.push_back(resumed_state(flags));
    const spillway::SafetensorsListing listing = attach_model(store_, config_, flags, inputs);
    const std::map<TensorId, TensorId> narrow = widen_model(store_, listing, config_.tied);
    trainer_.emplace(store_, optimizer_, config_,
                     TrainerOptions{.sequences = corpus_.sequences,
                                    .tokens = corpus_.tokens,
                                    .can_spill = !flags_.swap_dir.empty(),
                                    .planned = !flags_.on_demand,
                                    .sweep = sweep_from(flags.sweep),
                                    .rank = ranks.rank(),
                                    .ranks = ranks.size()});
    if (!flags_.save.empty() && ranks.rank() == 0) lock_.emplace(flags_.save);
    if (!flags_.resume.empty()) resume();
    for (const spillway::TiledTensor& tensor : trainer_->parameters().all) {
      if (flags_.resume.empty() && narrow.contains(tensor.id))
        fill_widened(store_, tensor, narrow.at(tensor.id));
    }
    if (!flags_.text.empty()) read_text();
    check_ids();
    if (resumed_data_ && *resumed_data_ != data_fingerprint()) {
      std::fprintf(stderr, "note: it was trained on other data than '%s'\n", data_path().c_str());
    }
    if (!flags_.save.empty()) prepare_to_save();
  }

  void run() {
    std::ofstream timeline;
    if (!flags_.timeline.empty() && ranks_.rank() == 0) {
      timeline.open(flags_.timeline);
      if (!timeline) throw cannot_write_timeline();
      store_.start_timeline();
    }
    cli::Progress progress("training");
    progress.show(step_, flags_.steps);
    while (step_ < flags_.steps && store_.sum_over_ranks(interrupted ? 1 : 0) == 0) {
      take_step(progress);
      if (step_ % flags_.save_every == 0 && step_ < flags_.steps && !flags_.save.empty())
        save_state();
    }
    progress.clear();
    finish_updates();
    if (timeline.is_open() &&
        !(timeline << spillway::to_chrome_trace(store_.stop_timeline())).flush()) {
      throw cannot_write_timeline();
    }
    if (!flags_.save.empty()) {
      save_state();
      spillway::write_gathered_safetensors(ranks_, store_, saved("model") / "model.safetensors",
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

  fs::path saved(const char* name) const { return fs::path(flags_.save) / name; }
  std::runtime_error cannot_write_timeline() const {
    return std::runtime_error("cannot write '" + flags_.timeline + "'");
  }

  /// What a resumed run must repeat to give the bits of one that never stopped.
  std::string settings() {
    const spillway::AdamW& rule = optimizer_.group();
    const auto exact = [](double value) { return nlohmann::json(value).dump(); };
    return "--batch " + std::to_string(corpus_.sequences) + " --tokens " +
           std::to_string(corpus_.tokens) + " --lr " + exact(rule.learning_rate) + " --betas " +
           exact(rule.beta1) + ',' + exact(rule.beta2) + " --eps " + exact(rule.epsilon) +
           " --weight-decay " + exact(rule.weight_decay) + " --clip " +
           exact(flags_.clip.value_or(0));
  }

  std::string data_path() const { return flags_.text.empty() ? flags_.batches : flags_.text; }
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
    const fs::path dir = resumed_state(flags_);
    spillway::TrainingState state = spillway::load_sharded(ranks_, store_, dir, optimizer_);
    const std::string& position = state.metadata["position"];
    if (std::from_chars(position.data(), position.data() + position.size(), position_).ec !=
        std::errc()) {
      throw std::runtime_error("'" + dir.string() + "' was not saved by this program");
    }
    if (state.step > flags_.steps) {
      throw std::runtime_error("--steps counts resumed steps too, and '" + dir.string() +
                               "' is already at step " + std::to_string(state.step));
    }
    step_ = static_cast<std::size_t>(state.step);
    resumed_data_ = state.metadata["data"];
    if (saves_where_it_resumes()) saved_step_ = step_;
    std::fprintf(stderr, "resuming after step %zu, with %s\n", step_, settings().c_str());
  }

  void read_text() {
    const fs::path model = flags_.model;
    corpus_.ids =
        read_text_ids(flags_.text, Tokenizer(model), static_cast<std::uint64_t>(corpus_.tokens),
                      position_ + (flags_.steps - step_) * corpus_.step_tokens());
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
    return !flags_.resume.empty() &&
           fs::equivalent(saved("state"), resumed_state(flags_), not_there);
  }

  /// Before any step, so that a folder which cannot be written costs no work.
  void prepare_to_save() const {
    const bool taken = !spillway::list_checkpoints(saved("state")).complete.empty() ||
                       fs::exists(saved("model") / "model.safetensors");
    if (taken && !saves_where_it_resumes()) {
      throw std::runtime_error(
          "'" + flags_.save +
          "' holds an earlier run; continue it with --resume, or save elsewhere");
    }
    if (ranks_.rank() == 0) copy_model_files(flags_.model, saved("model"));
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
    progress.show(step_, flags_.steps, note.data());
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
    spillway::save_sharded(ranks_, store_, saved("state"), optimizer_,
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
    if (flags_.json) {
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
    if (!flags_.save.empty()) {
      std::fprintf(stderr, "saved step %zu in '%s'\n", step_, flags_.save.c_str());
    }
  }

  Ranks ranks_;
  TrainOptions flags_;
  Store store_;
  Optimizer optimizer_;
  Config config_;
  Corpus corpus_;
  std::optional<Trainer<Store, Optimizer>> trainer_;
  std::optional<spillway::RunLock> lock_;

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

void train_command(const std::function<TrainOptions()>& parse) {
  stop_on_signals();
  Ranks::run([&](const Ranks& ranks) {
    const OnlyRankZeroPrints quiet(ranks);
    const TrainOptions flags = with_saved_settings(parse());
    Training(ranks.split({.timeout_seconds = flags.timeout_seconds}), flags).run();
  });
}

}  // namespace gpt2
