"""Training beyond memory against training in it, and the AdamW kernel against its peers."""

import json
import random
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import harness

PEERS = [sys.executable, Path(__file__).with_name("peers.py")]
BUDGET = 256 * harness.MIB
ELEMENTS = 1 << 26
WARM_UP_STEPS = 2  # Until every kind of step has been recorded once.
RUNS = {
    "in memory": ["--budget=unlimited"],
    "overlapped": [f"--budget={BUDGET}", "--sweep=overlapped"],
    "after": [f"--budget={BUDGET}", "--sweep=after"],
    "alternating": [f"--budget={BUDGET}", "--sweep=alternating"],
    "on demand": [f"--budget={BUDGET}", "--on-demand"],
}


def state_bytes(model):
    """Weights, gradients and two moments of a GPT-2 with tied embeddings."""
    config = json.loads((model / "config.json").read_text())
    width = config["n_embd"]
    inner = config.get("n_inner") or 4 * width
    layer = 4 * width * width + 2 * width * inner + 9 * width + inner
    tables = (config["vocab_size"] + config["n_positions"] + 2) * width
    return 16 * (config["n_layer"] * layer + tables)


def time_steps(options, scratch, flags):
    program = options.build / "examples" / "gpt2" / "spillway-gpt2"
    words = [f"--model={options.model}", f"--swap-dir={scratch}", "--lr=1e-5", "--json", *flags]
    words += [f"--batches={scratch / 'batches.json'}", f"--steps={WARM_UP_STEPS + options.steps}"]
    result = harness.run_json(program, "train", *words)
    read, written = zip(*result["step_bytes"][WARM_UP_STEPS:], strict=True)
    return {
        "seconds": statistics.median(result["step_seconds"][WARM_UP_STEPS:]),
        "read": statistics.mean(read),
        "written": statistics.mean(written),
    }


def bench_steps(options, scratch, tokens):
    length = min(tokens, 256)
    sequences = tokens // length
    ids = partial(random.Random(0).choices, range(50257), k=length)
    batches = [[ids() for _ in range(sequences)] for _ in range(WARM_UP_STEPS + options.steps)]
    (scratch / "batches.json").write_text(json.dumps({"train": batches}))

    contenders = {name: partial(time_steps, options, scratch, RUNS[name]) for name in RUNS}
    contenders["torch"] = partial(
        harness.run_json, *PEERS, "gpt2", options.model, sequences, length, env=harness.HUGE_PAGES
    )
    figures = harness.interleaved_medians(contenders, options.rounds)
    in_memory = figures["in memory"]["seconds"]
    judged = tokens == 1024
    rows = [["run", "s/step", "of the in-memory speed", "GB read", "GB written"]]
    for name in RUNS:
        run = figures[name]
        share = in_memory / run["seconds"]
        shown = harness.at_least(share, 0.85) if judged and name == "overlapped" else f"{share:.2f}"
        moved = [f"{run[way] / 1e9:.2f}" for way in ["read", "written"]]
        rows.append([name, f"{run['seconds']:.2f}", shown, *moved])
    # No update may precede the last gradient, so at that moment all the state is live.
    least = f"{max(0, state_bytes(options.model) - BUDGET) / 1e9:.2f}"
    rows.append(["least possible", "", "", least, least])
    ratio = in_memory / figures["torch"]["seconds"]
    shown = harness.at_most(ratio, 1.5) if judged else f"{ratio:.2f}"
    rows.append(["PyTorch in memory", f"{figures['torch']['seconds']:.2f}", shown, "", ""])
    harness.print_table(f"GPT-2, {sequences} x {length} tokens a step, 256 MiB, one thread", rows)


def bench_adamw(options):
    program = options.build / "tests" / "bench" / "train" / "bench-adamw"
    rows = [["threads", "spillway", "with the norm", "torch fused", "DeepSpeedCPUAdam"]]
    rows[0] += ["against torch", "against DeepSpeed"]
    for threads in [1, 2]:
        environment = harness.HUGE_PAGES | {"OMP_NUM_THREADS": str(threads)}
        own_flags = [f"--elements={ELEMENTS}", f"--threads={threads}"]
        contenders = {
            "ours": partial(harness.run_json, program, *own_flags),
            "peers": partial(harness.run_json, *PEERS, "adamw", threads, ELEMENTS, env=environment),
        }
        ours, peers = harness.interleaved_medians(contenders, max(3, options.rounds)).values()
        speeds = [ours["speed"], ours["with_norm"], peers["torch"], peers["deepspeed"]]
        ratios = [
            harness.at_least(ours["speed"] / peers["torch"], 0.95),
            harness.at_least(ours["speed"] / peers["deepspeed"], 1.3),
        ]
        rows.append([threads, *(f"{speed:.2f}" for speed in speeds), *ratios])
    harness.print_table("AdamW in memory at -O2, billions of elements a second", rows)


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=3, help="timed steps in each run")
    parser.add_argument("--parts", nargs="+", default=["adamw", "128", "512", "1024"])
    parser.set_defaults(rounds=1)
    options = parser.parse_args()
    options.dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.dir) as scratch:
        for part in options.parts:
            if part == "adamw":
                bench_adamw(options)
            else:
                bench_steps(options, Path(scratch), int(part))


if __name__ == "__main__":
    main()
