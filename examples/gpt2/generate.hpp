// `spillway-gpt2 generate`: greedy decoding within a budget.
#pragma once

#include <unistd.h>

#include <cstdio>
#include <numeric>
#include <optional>

#include <spillway/plan/chrome_trace.hpp>

#include "common/progress.hpp"
#include "gpt2/command.hpp"
#include "gpt2/decoder.hpp"
#include "gpt2/float_file.hpp"
#include "gpt2/tokenizer.hpp"

namespace gpt2 {

class Generation {
 public:
  explicit Generation(const GenerateOptions& flags)
      : flags_(flags),
        new_tokens_(flags.new_tokens),
        store_(store_options(flags), io_backend(flags.backend)),
        config_(read_config(flags.model)) {
    read_prompt();
    std::vector<std::filesystem::path> inputs;
    attach_model(store_, config_, flags, inputs);
    cli::check_output("--logits", flags.logits, inputs);
    cli::check_outputs_differ({{"--timeline", flags.timeline}, {"--logits", flags.logits}});
  }

  void run() {
    // The last new token is never fed back.
    Decoder decoder(store_, config_, std::ssize(prompt_) + std::max(new_tokens_ - 1, 0),
                    std::ssize(prompt_), !flags_.swap_dir.empty());
    std::ofstream timeline;
    if (!flags_.timeline.empty()) {
      timeline.open(flags_.timeline);
      if (!timeline) throw std::runtime_error("cannot write '" + flags_.timeline + "'");
      store_.start_timeline();
    }

    int next = run_prompt(decoder);
    for (const int id : prompt_) show(id);
    cli::Progress progress("generating");
    const bool text_shows_progress =
        !flags_.json && (::isatty(STDOUT_FILENO) != 0 || ::isatty(STDERR_FILENO) == 0);
    for (int count = 1; count <= new_tokens_; ++count) {
      ids_.push_back(next);
      show(next);
      if (!text_shows_progress) progress.show(ids_.size(), static_cast<std::size_t>(new_tokens_));
      if (count == new_tokens_) break;
      const spillway::Timer timer;
      next = decoder.forward({&next, 1});
      step_seconds_.push_back(timer.seconds());
    }
    progress.clear();
    if (timeline.is_open() &&
        !(timeline << spillway::to_chrome_trace(store_.stop_timeline())).flush()) {
      throw std::runtime_error("cannot write '" + flags_.timeline + "'");
    }
    report();
  }

 private:
  using Store = spillway::TensorStore<>;

  void read_prompt() {
    if (flags_.prompt.has_value() != flags_.ids.empty()) {
      throw cli::UsageError("give either --prompt or --ids");
    }
    if (flags_.prompt || (!flags_.json && Tokenizer::present_in(flags_.model))) {
      tokenizer_.emplace(flags_.model);
    }
    prompt_ = flags_.prompt ? tokenizer_->encode(*flags_.prompt) : flags_.ids;
    if (prompt_.empty()) throw cli::UsageError("--prompt is empty");
    if (const int id = *std::max_element(prompt_.begin(), prompt_.end());
        id >= config_.vocabulary) {
      throw std::runtime_error("token " + std::to_string(id) +
                               " is outside the model's vocabulary of " +
                               std::to_string(config_.vocabulary));
    }
    if (std::ssize(prompt_) + std::max(new_tokens_ - 1, 0) > config_.positions) {
      throw std::runtime_error(std::to_string(prompt_.size()) + " prompt tokens and " +
                               std::to_string(new_tokens_) +
                               " new ones do not fit in the model's " +
                               std::to_string(config_.positions) + " positions");
    }
  }

  int run_prompt(Decoder<Store>& decoder) {
    std::optional<FloatFile> file;
    LogitsSink sink;
    if (!flags_.logits.empty()) {
      file.emplace(flags_.logits,
                   FloatFile::Listing{{"logits", {prompt_.size(), config_.vocabulary}}});
      sink = [&](std::int64_t position, std::int64_t token, In block) {
        for (Eigen::Index row = 0; row < block.rows(); ++row) {
          file->write((position + row) * config_.vocabulary + token,
                      {block.row(row).data(), static_cast<std::size_t>(block.cols())});
        }
      };
    }
    cli::Progress progress("reading the prompt");
    const spillway::Timer timer;
    int next = 0;
    for (std::span<const int> rest = prompt_; !rest.empty();) {
      progress.show(prompt_.size() - rest.size(), prompt_.size());
      const auto pass = rest.first(std::min<std::size_t>(rest.size(), Decoder<Store>::max_tokens));
      next = decoder.forward(pass, sink);
      rest = rest.subspan(pass.size());
    }
    step_seconds_.push_back(timer.seconds());
    if (file) file->finish();
    return next;
  }

  void show(int id) const {
    if (flags_.json) return;
    const std::string text = tokenizer_ ? tokenizer_->decode(id) : std::to_string(id) + " ";
    std::fwrite(text.data(), 1, text.size(), stdout);
    std::fflush(stdout);
  }

  void report() const {
    const spillway::StoreStats stats = store_.stats();
    nlohmann::ordered_json json = {{"ids", ids_}};
    json.update(json_report(stats, step_seconds_));
    std::puts(flags_.json ? json.dump().c_str() : "");
    std::fflush(stdout);
    print_summary(stats, store_.budget_bytes());
    std::fprintf(stderr, "%zu prompt tokens in %.2f s", prompt_.size(), step_seconds_.front());
    if (step_seconds_.size() > 1) {
      const double seconds = std::accumulate(step_seconds_.begin() + 1, step_seconds_.end(), 0.0);
      std::fprintf(stderr, ", then %.1f tokens/s",
                   static_cast<double>(step_seconds_.size() - 1) / seconds);
    }
    std::fputc('\n', stderr);
  }

  GenerateOptions flags_;
  int new_tokens_;
  Store store_;
  Config config_;
  std::optional<Tokenizer> tokenizer_;
  std::vector<int> prompt_;
  std::vector<int> ids_;
  std::vector<double> step_seconds_;
};

}  // namespace gpt2
