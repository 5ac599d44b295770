"""Times PyTorch and DeepSpeed for bench_train.py. Prints one JSON object.

Usage: peers.py adamw THREADS ELEMENTS | peers.py gpt2 MODEL_DIR SEQUENCES TOKENS
"""

import json
import statistics
import sys
import time

import torch


def seconds_of(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def adamw(threads, elements):
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    def speed(make):
        weights = torch.nn.Parameter(torch.zeros(int(elements)))
        weights.grad = torch.zeros_like(weights)
        optimizer = make([weights])
        torch.set_num_threads(int(threads))
        seconds = []
        for _ in range(8):
            weights.grad.fill_(0.01)
            seconds.append(seconds_of(optimizer.step))
        return int(elements) / statistics.median(seconds[1:]) / 1e9

    return {
        "torch": speed(lambda weights: torch.optim.AdamW(weights, fused=True)),
        "deepspeed": speed(lambda weights: DeepSpeedCPUAdam(weights, weight_decay=0.01)),
    }


def gpt2(folder, sequences, tokens):
    from transformers import GPT2LMHeadModel

    torch.set_num_threads(1)
    model = GPT2LMHeadModel.from_pretrained(folder).eval()  # No dropout, as in spillway-gpt2.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    torch.manual_seed(0)

    def step():
        ids = torch.randint(model.config.vocab_size, (int(sequences), int(tokens)))
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return {"seconds": statistics.median([seconds_of(step) for _ in range(3)][1:])}


if __name__ == "__main__":
    print(json.dumps({"adamw": adamw, "gpt2": gpt2}[sys.argv[1]](*sys.argv[2:])))
