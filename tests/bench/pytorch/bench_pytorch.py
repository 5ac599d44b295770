#!/usr/bin/env python3
"""The PyTorch package beside accelerate, DeepSpeed and a resident model, from a cold cache."""

import json
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))
import harness as h  # noqa: E402

MIB = h.MIB
GPT2 = "openai-community/gpt2"
DECODE_SPARE = 160 * MIB
TRAIN_BUDGET = 640 * MIB
# DeepSpeed takes nearly all of this.
TRAIN_LIMIT = 4096 * MIB
ZERO = {
    "offload_param": {
        "device": "nvme",
        "buffer_count": 5,
        "buffer_size": 40_000_000,
        "max_in_cpu": 0,
    },
    "offload_optimizer": {"device": "nvme", "buffer_count": 4},
    "sub_group_size": 20_000_000,
    # With more, it runs out of buffers.
    "stage3_prefetch_bucket_size": 0,
    "stage3_max_reuse_distance": 0,
}
WEIGHTS_IN_MEMORY = {"offload_param": {"device": "cpu"}}
AIO = {"block_size": 2 * MIB, "queue_depth": 16, "intra_op_parallelism": 1}


def run(args, work, contender, model, limit=None, **settings):
    for path in Path(model).glob("*.safetensors"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with h.memory_cgroup(limit) as group, tempfile.TemporaryDirectory(dir=args.dir) as folder:
        if limit and not group:
            print("SKIPPED: the memory limit, which needs a cgroup", file=sys.stderr)
        settings |= {"work": work, "contender": contender, "model": model, "dir": folder}
        settings |= {"cgroup": group, "threads": args.threads}
        words = sys.executable, HERE / "contenders.py", json.dumps(settings, default=str)
        return h.run_json(*words, env=h.HUGE_PAGES)


def fetch(name):
    from huggingface_hub import snapshot_download

    return snapshot_download(name, allow_patterns=["*config.json", "model.safetensors"])


def decode(args):
    model = args.llama or args.dir / "llama"
    if not model.exists():
        run(args, "make_llama", "resident", model)
    weights = model / "model.safetensors"
    size = weights.stat().st_size
    budget = size // 4
    limited = partial(run, args, "decode", model=model, limit=budget + DECODE_SPARE, budget=budget)
    contenders = {
        "spillway": partial(limited, "spillway", tokens=12),
        "accelerate": partial(limited, "accelerate", tokens=4),
        "mmap": partial(limited, "mmap", tokens=4),
        "fio": lambda: {"gbps": h.fio_gbps(weights, "read", size // MIB * MIB)},
        "busy": partial(run, args, "read_beside_compute", "resident", model),
    }
    got = h.interleaved_medians(contenders, args.rounds)
    table_bytes = 32000 * 2048 * 2  # A token uses one row of it.
    bound, busy = (
        (size - table_bytes - budget) / 1e9 / got.pop(n)["gbps"] for n in ("fio", "busy")
    )
    rows = [
        [
            name,
            f"{each['first_seconds']:.2f}",
            f"{each['seconds']:.3f}",
            f"{each['read'] / 1e9:.2f}",
        ]
        for name, each in got.items()
    ]
    header = ["", "first token, s", "s a token", "GB read a token"]
    h.print_table(f"{size / 1e9:.2f} GB of bf16, a quarter in memory", [header, *rows])
    own = got["spillway"]["seconds"]
    print("speed over accelerate's:", h.at_least(got["accelerate"]["seconds"] / own, 2.2))
    print(f"time over fio's {bound:.3f} s for what does not fit:", h.at_most(own / bound, 1.2))
    print(f"time over fio's {busy:.3f} s while a core computes all the time: {own / busy:.2f}")


def fits(args):
    model = fetch("HuggingFaceTB/SmolLM2-135M-Instruct")
    one = partial(run, args, "decode", model=model, budget=1024 * MIB, tokens=48)
    got = h.interleaved_medians({n: partial(one, n) for n in ("spillway", "resident")}, args.rounds)
    rows = [[name, f"{1e3 * each['seconds']:.1f}"] for name, each in got.items()]
    h.print_table("SmolLM2, all in memory", [["", "ms a token"], *rows])
    ratio = got["spillway"]["seconds"] / got["resident"]["seconds"]
    print("time over the resident model's:", h.at_most(ratio, 1.2))


def fine_tune(args, tokens, contenders):
    one = partial(run, args, "train", model=fetch(GPT2), limit=TRAIN_LIMIT)
    one = partial(one, tokens=tokens, budget=TRAIN_BUDGET, fused=True, warm_up=3, steps=2)
    got = h.interleaved_medians(
        {name: partial(one, **how) for name, how in contenders.items()}, args.rounds
    )
    rows = [["", "s a step", "GB read / written", "MiB beyond the imports"]]
    for name, each in got.items():
        traffic = f"{each['read'] / 1e9:.2f} / {each['written'] / 1e9:.2f}"
        rows.append([name, f"{each['seconds']:.2f}", traffic, f"{each['growth'] / MIB:.0f}"])
    h.print_table(f"A full fine-tune of GPT-2, {tokens} tokens a step", rows)
    return got


def train_128(args):
    on_nvme = {"contender": "deepspeed", "zero": ZERO, "aio": AIO, "warm_up": 1}
    peers = {
        "DeepSpeed, all on NVMe": on_nvme,
        "DeepSpeed, weights in memory": on_nvme | {"zero": ZERO | WEIGHTS_IN_MEMORY},
    }
    if not args.compiled:  # DeepSpeed's first run compiles, which takes more than the limit.
        run(args, "train", model=fetch(GPT2), **on_nvme | {"tokens": 128, "warm_up": 0, "steps": 1})
    fused = {"contender": "spillway", "steps": 5}
    ours = {"spillway": fused, "spillway, AdamW not fused": fused | {"fused": False}}
    resident = {"resident": {"contender": "resident", "limit": None, "steps": 5}}
    got = fine_tune(args, 128, ours | peers | resident)
    own = got["spillway"]
    for name in peers:
        print(f"speed over {name}:", h.at_least(got[name]["seconds"] / own["seconds"], 2))
    print(
        "MiB beyond the imports and the budget:",
        h.at_most((own["growth"] - TRAIN_BUDGET) / MIB, 400),
    )


def train_1024(args):
    contenders = {
        "spillway": {"contender": "spillway"},
        "resident": {"contender": "resident", "limit": None, "warm_up": 1},
    }
    got = fine_tune(args, 1024, contenders)
    share = got["resident"]["seconds"] / got["spillway"]["seconds"]
    print("share of the resident speed:", h.at_least(share, 0.85))


CASES = {"decode": decode, "fits": fits, "train-128": train_128, "train-1024": train_1024}

if __name__ == "__main__":
    parser = h.parser(__doc__)
    parser.set_defaults(rounds=3)
    parser.add_argument("--case", action="append", choices=CASES)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--llama", type=Path, help="where to keep the 2 GB model between runs")
    parser.add_argument("--compiled", action="store_true", help="DeepSpeed has run here before")
    arguments = parser.parse_args()
    for case in arguments.case or CASES:
        CASES[case](arguments)
