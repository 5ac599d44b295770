#include "common/command_line.hpp"
#include "gpt2/generate.hpp"
#include "gpt2/seed.hpp"
#include "gpt2/train.hpp"

namespace {

void add_common(CLI::App& app, gpt2::CommonOptions& to) {
  app.add_option("--model", to.model, "a Hugging Face folder of any GPT-2 size")
      ->check(cli::path())
      ->required();
  app.add_option("--budget", to.budget_bytes, "all memory for tensors: 64MiB, say, or unlimited")
      ->transform(cli::size())
      ->required();
  app.add_option("--swap-dir", to.swap_dir, "lets what changes spill to this folder")
      ->check(cli::path());
  app.add_flag("--allow-swap-in-memory", to.allow_swap_in_memory, "accepts a --swap-dir on tmpfs");
  app.add_option("--backend", to.backend, "how to read and write")
      ->check(CLI::IsMember({"auto", "io_uring", "threads"}));
  app.add_option("--timeline", to.timeline, "writes the run in Chrome trace format, for Perfetto")
      ->check(cli::path());
  app.add_flag("--json", to.json, "prints one JSON object instead of the text");
}

void add_generate(CLI::App& program, gpt2::GenerateOptions& to) {
  CLI::App& app = *program.add_subcommand("generate", "Decodes tokens greedily.");
  add_common(app, to);
  app.add_option("--prompt", to.prompt, "the text to continue")->check(cli::text(app));
  cli::add_list(app, "--ids", to.ids, "the prompt as token ids: 1,2,3");
  app.add_option("--new-tokens", to.new_tokens, "how many to decode")
      ->transform(cli::at_least(0))
      ->required();
  app.add_option("--logits", to.logits, "writes the prompt's logits as a safetensors file")
      ->check(cli::path());
}

void add_train(CLI::App& program, gpt2::TrainOptions& to) {
  CLI::App& app = *program.add_subcommand(
      "train",
      "Fine-tunes every weight with AdamW. Ctrl-C saves and stops, and a second one ends it at\n"
      "once. Under mpirun it is fully sharded, the budget is each rank's, and SIGUSR1 to mpirun\n"
      "saves and stops.");
  add_common(app, to);
  const auto path = [&](const char* name, std::string& value, const char* help) {
    app.add_option(name, value, help)->check(cli::path());
  };
  const auto number = [&](const char* name, auto& value, auto least, const char* help) {
    return app.add_option(name, value, help)->transform(cli::at_least(least));
  };
  path("--text", to.text, "trains on this text, repeated as needed");
  path("--batches", to.batches, "trains on a JSON file's \"train\": [step][sequence][token]");
  number("--steps", to.steps, 0U, "the step to stop after, resumed ones included")->required();
  number("--batch", to.batch, 1, "sequences in a step (4)");
  number("--tokens", to.tokens, 2, "tokens in a sequence (256, or the model's context if less)");
  number("--lr", to.learning_rate, 0.0, "the learning rate (0.001)");
  cli::add_list(app, "--betas", to.betas, "AdamW's betas (0.9,0.999)");
  number("--eps", to.epsilon, 0.0, "AdamW's epsilon (1e-8)");
  number("--weight-decay", to.weight_decay, 0.0, "on every parameter (0.01)");
  number("--clip", to.clip, 0.0, "the largest global gradient norm (0: no clipping)");
  path("--save", to.save, "keeps two checkpoints in PATH/state, and writes PATH/model at the end");
  number("--save-every", to.save_every, 1U, "steps between checkpoints (100)");
  number("--timeout", to.timeout_seconds, 1.0, "seconds that a rank waits for the others (600)");
  path("--resume", to.resume,
       "goes on from a checkpoint, or the newest in PATH/state, with its settings");
  app.add_option("--sweep", to.sweep, "when the optimizer runs; it changes no result")
      ->check(CLI::IsMember({"overlapped", "after", "alternating"}));
  app.add_flag("--on-demand", to.on_demand, "turns prefetching off");
}

}  // namespace

int main(int argc, char** argv) {
  return cli::run("spillway-gpt2", "GPT-2 within a memory budget.", [&](CLI::App& app) {
    gpt2::GenerateOptions generate;
    gpt2::TrainOptions train;
    std::string seeded;
    add_generate(app, generate);
    add_train(app, train);
    app.add_subcommand("seed", "Writes seeded weights of GPT-2 small's shape, with no tokenizer.")
        ->add_option("--model", seeded, "the folder to write")
        ->check(cli::path())
        ->required();
    app.require_subcommand(0, 1);

    if (argc > 1 && std::string_view(argv[1]) == "train") {
      return gpt2::train_command([&] { return app.parse(argc, argv), train; });
    }
    app.parse(argc, argv);
    if (app.got_subcommand("generate")) return gpt2::Generation(generate).run();
    if (app.got_subcommand("seed")) return gpt2::seed_command(seeded);
    throw cli::UsageError("give a command first: generate, train or seed");
  });
}
