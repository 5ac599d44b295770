"""PyTorch's steady GPT-2 step on one thread, as bench-gpt2 runs it: torch_gpt2.py MODEL TOKENS."""

import json
import statistics
import sys
import time

import torch
from transformers import GPT2LMHeadModel


def main():
    tokens = int(sys.argv[2])
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    model = GPT2LMHeadModel.from_pretrained(sys.argv[1]).eval()
    for parameter in model.parameters():  # Out of the mapped file, into aligned memory.
        parameter.data = parameter.data.clone()
    cache = model(torch.arange(32)[None]).past_key_values if tokens == 1 else None
    seconds = []
    for _ in range(20 if tokens == 1 else 5):
        ids = torch.randint(model.config.vocab_size, (1, tokens))
        start = time.perf_counter()
        model(ids, past_key_values=cache, logits_to_keep=1).logits.argmax()
        seconds.append(time.perf_counter() - start)
        if cache is not None:
            cache.crop(-1)
    print(json.dumps({"step_seconds": statistics.median(seconds[2:])}))


if __name__ == "__main__":
    main()
