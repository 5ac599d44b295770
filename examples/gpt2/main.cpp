#include "gpt2/generate.hpp"
#include "gpt2/seed.hpp"

namespace {

constexpr const char* usage = R"(usage:
  spillway-gpt2 generate --model DIR --budget SIZE|unlimited [--swap-dir DIR]
                         (--prompt TEXT | --ids 1,2,3) --new-tokens N [--logits FILE] [--json]
                         [--backend auto|io_uring|threads] [--timeline FILE]
  spillway-gpt2 seed --model DIR

generate  decodes N tokens greedily. DIR is a Hugging Face folder of any GPT-2 size, in f32.
  --budget    all the memory for weights, KV cache and activations, such as 64MiB
  --swap-dir  lets the KV cache spill to this folder
  --logits    writes the prompt's logits as the safetensors tensor `logits`
  --json      prints one JSON object instead of the text
  --timeline  writes the run in Chrome trace format, for Perfetto
seed      writes a model of GPT-2 small's shape with seeded weights and no tokenizer.
)";

}  // namespace

int main(int argc, char** argv) {
  return cli::run(argc, argv, "spillway-gpt2", usage, [](std::span<const std::string_view> words) {
    const std::string command(words.empty() ? "" : words.front());
    if (command == "generate") return gpt2::Generation(words.subspan(1)).run();
    if (command == "seed") return gpt2::seed_command(words.subspan(1));
    throw cli::UsageError(command.empty() ? "a command is required" : "unknown command " + command);
  });
}
