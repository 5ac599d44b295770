"""One run of one contender, for bench_pytorch.py. Prints one JSON object.

Usage: contenders.py SETTINGS_AS_JSON
"""

import json
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import torch
from transformers import AutoModelForCausalLM, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from harness import MIB, fio_gbps  # noqa: E402


def proc(file, field):
    lines = Path("/proc/self", file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field))


def make_llama(run):
    """2.0 GB of bf16."""
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 20}
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(num_key_value_heads=4, **sizes)).bfloat16()
    noise = (0.02 * torch.randn(32000 * 2048)).bfloat16()
    for weight in model.to_empty(device="cpu").parameters():
        weight.data.view(-1).copy_(noise[: weight.numel()])
    model.save_pretrained(run.model)
    return {}


def load(run, cls):
    if run.contender == "spillway":
        import spillway

        return spillway.Store(run.budget, [run.dir]).from_pretrained(cls, run.model)
    if run.contender == "accelerate":
        options = {"max_memory": {"cpu": run.budget}, "offload_folder": run.dir}
        return cls.from_pretrained(run.model, device_map="auto", **options)
    model = cls.from_pretrained(run.model)
    if run.contender == "resident":
        for weight in model.parameters():
            weight.data = weight.data.clone()
    return model


def decode(run):
    class Clock:
        def put(self, _):
            marks.append((time.perf_counter(), proc("io", "read_bytes")))

        def end(self):
            pass

    marks = []
    model = load(run, AutoModelForCausalLM)
    count = {"min_new_tokens": run.tokens, "max_new_tokens": run.tokens}
    model.generate(torch.arange(10, 18)[None], streamer=Clock(), do_sample=False, **count)
    steps = [(b[0] - a[0], b[1] - a[1]) for a, b in zip(marks, marks[1:])]
    seconds, read = map(statistics.median, zip(*steps[len(steps) // 2 :]))
    return {"first_seconds": steps[0][0], "seconds": seconds, "read": read}


def read_beside_compute(run):
    """fio, while this thread does a token's products on weights that are in memory."""
    weights = [torch.ones(5632, 2048, dtype=torch.bfloat16) for _ in range(20)]
    token = torch.ones(1, 2048, dtype=torch.bfloat16)
    file = Path(run.model, "model.safetensors")
    with ThreadPoolExecutor() as pool:
        gbps = pool.submit(fio_gbps, file, "read", file.stat().st_size // MIB * MIB)
        while not gbps.done():
            for weight in weights:
                torch.nn.functional.linear(token, weight)
    return {"gbps": gbps.result()}


def with_deepspeed(run):
    import deepspeed

    # One rank, which meets itself through a file.
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    torch.distributed.init_process_group(
        "gloo", init_method=f"file://{run.dir}/ranks", rank=0, world_size=1
    )
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-5, "weight_decay": 0.01}},
        "zero_optimization": {"stage": 3, **run.zero},
        "aio": run.aio,
    }
    for part in ("offload_param", "offload_optimizer"):
        config["zero_optimization"][part]["nvme_path"] = run.dir
    model = GPT2LMHeadModel.from_pretrained(run.model)
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=config
    )
    torch.set_num_threads(run.threads)

    def step(ids):
        engine.backward(engine(ids, labels=ids, use_cache=False).loss)
        engine.step()

    return engine.module.eval(), step


def with_torch(run):
    model = load(run, GPT2LMHeadModel)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=run.fused)

    def step(ids):
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, step


def train(run):
    """With no dropout."""
    _, step = (with_deepspeed if run.contender == "deepspeed" else with_torch)(run)
    steps = []
    for _ in range(run.warm_up + run.steps):
        before = time.perf_counter(), proc("io", "read_bytes"), proc("io", "write_bytes")
        step(torch.randint(50257, (run.tokens // 128, 128)))
        after = time.perf_counter(), proc("io", "read_bytes"), proc("io", "write_bytes")
        steps.append([b - a for a, b in zip(before, after)])
    seconds, read, written = map(statistics.median, zip(*steps[run.warm_up :]))
    return {"seconds": seconds, "read": read, "written": written, "all": [s[0] for s in steps]}


def main():
    run = SimpleNamespace(**json.loads(sys.argv[1]))
    torch.set_num_threads(run.threads)
    __import__(
        run.contender if run.contender in ("spillway", "accelerate", "deepspeed") else "torch"
    )
    if run.cgroup:  # The limit leaves out the imports.
        Path(run.cgroup, "cgroup.procs").write_text("0")
    imports = proc("status", "VmRSS")
    works = {each.__name__: each for each in (make_llama, decode, read_beside_compute, train)}
    figures = works[run.work](run)
    print(json.dumps(figures | {"growth": (proc("status", "VmHWM") - imports) << 10}), flush=True)


if __name__ == "__main__":
    main()
