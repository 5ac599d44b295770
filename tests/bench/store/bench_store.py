"""GPT-2 through the store beside its bound, other strategies, mmap and PyTorch; leases; experts."""

import contextlib
import json
import os
import shutil
import sys
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
import harness as h

SHARES = (8, 4, 2)
# What a process needs beside the budget. The mmap runs get it on top of theirs.
PROCESS_BYTES = 16 * h.MIB


def aligned_copy(model, folder):
    """Copy the model with its header padded, since mmap cannot realign it. Return its bytes."""
    folder.mkdir(exist_ok=True)
    shutil.copy(model / "config.json", folder)
    with (
        (model / "model.safetensors").open("rb") as source,
        (folder / "model.safetensors").open("wb") as copy,
    ):
        header = source.read(int.from_bytes(source.read(8), "little"))
        header += b" " * (-(8 + len(header)) % 4096)
        copy.write(len(header).to_bytes(8, "little") + header)
        shutil.copyfileobj(source, copy)
    os.sync()
    return sum(
        entry["data_offsets"][1] - entry["data_offsets"][0]
        for name, entry in json.loads(header).items()
        if name.endswith((".weight", ".bias")) and not name.endswith(".attn.bias")
    )


@contextlib.contextmanager
def memory_limit(limit):
    """Yield a function that moves its caller into a new child cgroup, or None if there is none."""
    with h.memory_cgroup(limit) as group:
        yield group and (lambda: (group / "cgroup.procs").write_text("0"))


def run_gpt2(args, model, tokens, *flags, steps=None, **options):
    warm_up, steps = steps or ((6, 8) if tokens == 1 else (4, 3))
    program = args.build / "tests/bench/store/bench-gpt2"
    counts = "--tokens", tokens, "--warm-up", warm_up, "--steps", steps
    with (model / "model.safetensors").open("rb") as file:  # Or a store would use the page cache.
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    got = h.run_json(program, "--model", model, *counts, *flags, **options)
    return {**got, "prediction_error": abs(got["predicted_seconds"] / got["step_seconds"] - 1)}


def limited_mmap(args, copy, tokens, limit):
    """The better of the two kinds of advice, from a cold cache."""
    runs = []
    for advice in ("normal", "sequential"):
        with memory_limit(limit + PROCESS_BYTES) as join:
            if join is None:
                return {}
            runs.append(
                run_gpt2(args, copy, tokens, "--mmap", advice, steps=(1, 2), preexec_fn=join)
            )
    return min(runs, key=lambda run: run["step_seconds"])


def milliseconds(figures):
    return f"{1e3 * figures['step_seconds']:.0f}" if figures else "needs a cgroup"


def plot_speeds(path, got, bounds, model_bytes):
    from plot import draw

    names = {"joint": "spillway", "deepcompile": "DeepCompile's pass", "demand": "on demand"}
    speeds = {"the bound": [1 / bound for bound in bounds]}
    for key, name in (names | {"mmap": "mmap"}).items():
        if (key, SHARES[0]) in got:
            speeds[name] = [1 / got[key, share]["step_seconds"] for share in SHARES]
    budgets = [model_bytes / share / h.MIB for share in SHARES]
    draw(path, "GPT-2 small, decoding", budgets, speeds, 1 / got["memory"]["step_seconds"])


def streaming(args, tokens, copy, model_bytes):
    weights = args.model / "model.safetensors"
    run = partial(run_gpt2, args, args.model, tokens)
    brief = (2, 3)
    contenders = {
        "memory": partial(run, "--budget", "unlimited", steps=brief if tokens > 1 else None)
    }
    for share in SHARES:
        budget = model_bytes // share
        contenders["fio", share] = lambda: {"gbps": h.fio_gbps(weights, "read", model_bytes)}
        contenders["joint", share] = partial(run, "--budget", budget)
        if args.rivals:
            for strategy in ("deepcompile", "demand"):
                flags = "--budget", budget, "--strategy", strategy
                contenders[strategy, share] = partial(run, *flags, steps=brief)
            contenders["mmap", share] = partial(limited_mmap, args, copy, tokens, budget)
    if args.rivals:
        contenders["warm"] = partial(run_gpt2, args, copy, tokens, "--mmap", "normal", steps=brief)
        peer = sys.executable, Path(__file__).with_name("torch_gpt2.py"), args.model, tokens
        contenders["torch"] = partial(h.run_json, *peer, env=h.HUGE_PAGES)
    got = h.interleaved_medians(contenders, args.rounds)

    in_memory = got["memory"]["step_seconds"]
    rows = [["budget", "ms", "fio GB/s", "bound ms", "over bound", "prediction error", "MiB read"]]
    rows[0] += ["from the drive", *(["DeepCompile ms", "demand ms", "mmap ms"] * args.rivals)]
    bounds = []
    for share in SHARES:
        ours, gbps = got["joint", share], got["fio", share]["gbps"]
        streamed = model_bytes - (model_bytes // share - ours["set_aside_bytes"])
        bound = max(in_memory, streamed / gbps / 1e9)
        bounds.append(bound)
        rivals = ("deepcompile", "demand", "mmap") * args.rivals
        rows.append(
            [
                f"1/{share}",
                milliseconds(ours),
                f"{gbps:.2f}",
                f"{1e3 * bound:.0f}",
                h.at_most(ours["step_seconds"] / bound, 1.2),
                h.at_most(ours["prediction_error"], 0.15),
                f"{ours['bytes_read'] / h.MIB:.0f}",
                f"{ours['drive_bytes_read'] / h.MIB:.0f}",
                *(milliseconds(got.get((rival, share))) for rival in rivals),
            ]
        )
    h.print_table(f"Steps of {tokens} token(s); in memory {1e3 * in_memory:.0f} ms", rows)
    if not args.rivals:
        return
    if tokens == 1 and args.plot:
        plot_speeds(args.plot, got, bounds, model_bytes)
    print(f"mmap with a warm cache and no limit: {milliseconds(got['warm'])} ms")
    ratio = h.at_most(in_memory / got["torch"]["step_seconds"], 1.5)
    print(f"PyTorch: {milliseconds(got['torch'])} ms; in memory over PyTorch: {ratio}")
    if tokens == 1 and ("mmap", 2) in got:
        lead = got["mmap", 2]["step_seconds"] / got["joint", 2]["step_seconds"]
        print("mmap over spillway at 1/2:", h.at_least(lead, 1.5))


def leases(args):
    run = partial(h.run_json, args.build.resolve() / "tests/bench/store/bench-lease", cwd=args.dir)
    cases = {
        f"{used} of {count}": partial(run, "--tensors", count, "--used", used)
        for used, count in ((1000, 1000), (1000, 100_000), (100_000, 100_000))
    }
    got = h.interleaved_medians(cases, args.rounds)
    kinds = next(iter(got.values()))
    rows = [[kind, *(h.at_most(one[kind], 200) for one in got.values())] for kind in kinds]
    h.print_table("A lease on a resident tensor, in ns", [["tensors in turn", *cases], *rows])


def experts(args):
    run = partial(h.run_json, args.build / "examples/moe/spillway-moe", "--swap-dir", args.dir)
    got = h.interleaved_medians({"hints and plan": run, "LRU": partial(run, "--lru")}, args.rounds)
    rows = [
        [name, f"{one['tokens_per_second']:.0f}", f"{one['bytes_read_per_token'] / h.MIB:.1f}"]
        for name, one in got.items()
    ]
    h.print_table("A mixture of experts", [["cache", "tokens/s", "MiB read a token"], *rows])


def main():
    parser = h.parser(__doc__)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--only", choices=["1", "128", "leases", "experts"], nargs="+")
    parser.add_argument("--no-rivals", dest="rivals", action="store_false")
    parser.add_argument("--plot", type=Path, help="a PNG file to draw in; needs matplotlib")
    args = parser.parse_args()
    copy = args.dir / "aligned-gpt2"
    try:
        for part in args.only or ["1", "128", "leases", "experts"]:
            if part.isdigit():
                streaming(args, int(part), copy, aligned_copy(args.model, copy))
            else:
                {"leases": leases, "experts": experts}[part](args)
    finally:
        shutil.rmtree(copy, ignore_errors=True)


if __name__ == "__main__":
    main()
