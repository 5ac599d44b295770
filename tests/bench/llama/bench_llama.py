"""llama.cpp under spillway-llama beside its own mmap: cold, and under the same memory limit."""

import contextlib
import json
import os
import sys
import tempfile
from collections import OrderedDict
from functools import partial
from pathlib import Path

import harness as h
import hosts
from hosts import MIB
from seeded import SMALL, Model, write_model

HOST = hosts.Host("debian")
# Five layers of Qwen3-30B-A3B, and Llama-3.2-3B, quantised much as Q4_K_M is.
MODELS = {
    "experts": Model(
        "qwen3moe", 5, 2048, 768, 32, 4, 128, 151936, experts=128, chosen=8, skew=1.65
    ),
    "dense": Model("llama", 28, 3072, 8192, 24, 8, 128, 128256, tied=True),
}
# Decoding is timed after this many tokens, for this many.
TOKENS = {"experts": (32, 96), "dense": (6, 10)}


class Bench:
    def __init__(self, args):
        self.args = args
        self.driver = HOST.driver()

    def model(self, name):
        path = self.args.dir / f"{name}.gguf"
        if not path.exists():
            write_model(path.with_suffix(".part"), MODELS[name]).rename(path)
        return path

    def size(self, name):
        return self.model(name).stat().st_size

    def run(self, name, *words, ours=False, share=None, budget=None, repack=False, cold=True):
        """The figures of the last action. `share` of the model's size is the memory limit."""
        path = self.model(name)
        if cold:
            hosts.drop_from_page_cache(path)
        stats = self.args.dir / "stats.json"
        command = hosts.launcher(budget, stats) if ours else []
        command += [*self.driver, path, f"threads={self.args.threads}", f"repack={int(repack)}"]
        limit = hosts.memory_limit(int(share * self.size(name))) if share else None
        with limit or contextlib.nullcontext([]) as within:
            if within is None:
                sys.exit("SKIPPED: bench llama needs to make a memory cgroup")
            before, last = hosts.actions(hosts.run(*within, *command, *words))[-2:]
        assert last["status"] == 0
        for figure in "bytes_read", "expert_uses", "expert_hits", "stall_seconds":
            last[figure] -= before[figure]
        if ours:
            last["budget_bytes"] = json.loads(stats.read_text())["final_budget_bytes"]
        return last

    def decode(self, name, *words, tokens=None, **how):
        first, timed = tokens or TOKENS[name]
        got = self.run(name, *words, f"decode={first}", f"decode={timed}", **how)
        hits = got["expert_hits"] / max(1, got["expert_uses"])
        each = {"speed": timed / got["seconds"], "mb": got["bytes_read"] / timed / 1e6}
        return got | each | {"hit_rate": hits}

    def mmap(self, name, share):
        """It is slow, so fewer tokens are timed. A dense model's first is like the others."""
        return self.decode(name, share=share, tokens=(32, 24) if name == "experts" else (1, 3))

    def medians(self, contenders):
        got = h.interleaved_medians(contenders, self.args.rounds)
        if self.args.verbose:
            print(*(f"{name}: {figures}" for name, figures in got.items()), sep="\n")
        return got


def bits(bench):
    """AVX kernels choose their order of sums by shape, so cutting a weight could change it."""
    cases = [(bench.model(name), ["256MiB"]) for name in MODELS]
    for name, model in SMALL.items():
        cases.append((write_model(bench.args.dir / f"small-{name}.gguf", model), ["1MiB", "4MiB"]))
    cases += [(hosts.SMOLLM2, ["8MiB"])] if hosts.SMOLLM2.exists() else []
    with tempfile.TemporaryDirectory(dir=bench.args.dir) as folder:
        # It writes a small model of each architecture that this version knows.
        [writer] = HOST.prefix.rglob("test-llama-archs")
        hosts.run(*HOST.start(writer), "--seed", 1, "--out", folder)
        each = [(path, ["1MiB"]) for path in sorted(Path(folder).glob("*.gguf"))]
        for path, budgets in cases + each:
            check_bits(bench, path, budgets)
    print(
        f"The logits are those of stock with --no-repack, for {len(cases)} models of ours", end=""
    )
    print(f" and {len(each)} of llama.cpp's own tests.")


def check_bits(bench, path, budgets):
    out = bench.args.dir / "logits"
    work = f"threads={bench.args.threads}", f"logits={out}", "prompt=40", "prompt=3", "decode=2"
    hosts.run(*bench.driver, path, *work, "all_logits=1", "repack=0")
    stock = Path(f"{out}0").read_bytes()
    for budget in budgets:
        done = hosts.run(*hosts.launcher(budget), *bench.driver, path, *work, "all_logits=1")
        assert hosts.actions(done)[-1]["bytes_read"] > 0
        if not stock or Path(f"{out}0").read_bytes() != stock:
            sys.exit(f"FAILED: the logits of {path.name} in {budget} differ from stock's")


def routing(bench):
    model, routes = MODELS["experts"], bench.args.dir / "routes"
    first, timed = TOKENS["experts"]
    bench.decode("experts", f"routes={routes}", cold=False)
    cache, hits = OrderedDict(), []
    for expert in routes.read_text().split():
        hits.append(cache.pop(expert, False))
        cache[expert] = True
        if len(cache) > model.layers * model.experts // 4:
            cache.popitem(last=False)
    steady = hits[len(hits) * first // (first + timed) :]
    print(f"LRU with a quarter of the experts hits {h.at_most(sum(steady) / len(steady), 0.8)}.")


def speeds(bench, name, more):
    shares = bench.args.shares
    contenders = {"memory": partial(bench.decode, name)} | more
    contenders["repacked"] = partial(bench.decode, name, repack=True, cold=False)
    for share in shares:
        contenders["ours", share] = partial(bench.decode, name, ours=True, share=share)
        contenders["mmap", share] = partial(bench.mmap, name, share)
    got = bench.medians(contenders)
    rows = [["limit", "budget, MiB", "MB a token", "hits", "spillway", "mmap", "over mmap"]]
    for share in shares:
        ours, mmap = got["ours", share], got["mmap", share]["speed"]
        rows.append([share, f"{ours['budget_bytes'] / MIB:.0f}", f"{ours['mb']:.0f}"])
        rows[-1] += [f"{ours['hit_rate']:.0%}" if ours["expert_uses"] else ""]
        rows[-1] += [f"{value:.2f}" for value in (ours["speed"], mmap, ours["speed"] / mmap)]
    stock = f"{got['memory']['speed']:.1f} in memory, and {got['repacked']['speed']:.1f} repacked"
    h.print_table(f"{name}, {bench.size(name) / 1e9:.2f} GB: tokens a second ({stock})", rows)
    curves = {who: [got[who, share]["speed"] for share in shares] for who in ("ours", "mmap")}
    curves |= {"limits": [share * bench.size(name) / MIB for share in shares]}
    curves |= {"memory": got["memory"]["speed"], "gb": bench.size(name) / 1e9}
    (bench.args.dir / f"{name}.json").write_text(json.dumps(curves))
    return got


def experts(bench):
    got = speeds(bench, "experts", {})
    over_mmap = got["ours", 0.25]["speed"] / got["mmap", 0.25]["speed"]
    of_memory = got["ours", 0.5]["speed"] / got["memory"]["speed"]
    print(f"\nIn a quarter, over mmap: {h.at_least(over_mmap, 4)}")
    print(f"In a half, over the speed in memory: {h.at_least(of_memory, 0.85)}")


def dense(bench):
    size = bench.size("dense")
    more = {
        "fio": lambda: {"gbps": h.fio_gbps(bench.model("dense"), "read", size)},
        "slots": partial(bench.decode, "dense", "slots=4", ours=True, share=0.25),
    }
    got = speeds(bench, "dense", more)
    print(f"\nfio reads {got['fio']['gbps']:.1f} GB/s.")
    for share in 0.25, 0.5:
        ours = got["ours", share]
        reading = (size - ours["budget_bytes"]) / 1e9 / got["fio"]["gbps"]
        bound = max(reading, 1 / got["memory"]["speed"])
        print(f"In {share}, a token over the bound: {h.at_most(1 / ours['speed'] / bound, 1.15)}")
    gain = 4 * got["slots"]["speed"] / got["ours", 0.25]["speed"]
    print(f"In a quarter, four slots over one: {h.at_least(gain, 3)}")


def prompts(bench):
    rows = [["model", "tokens", "limit", "in memory", "spillway", "share"]]
    for name, tokens, share in (
        ("experts", 512, 0.25),
        ("experts", 2048, 0.25),
        ("dense", 512, 0.25),
        ("dense", 2048, 0.5),
    ):
        if bench.args.only not in f"{name}-{tokens}":
            continue
        run = partial(bench.run, name, f"context={tokens + 1}", "decode=1", f"prompt={tokens}")
        got = bench.medians({"memory": run, "ours": partial(run, ours=True, share=share)})
        stock, ours = (tokens / got[who]["seconds"] for who in ("memory", "ours"))
        rows.append(
            [name, tokens, share, f"{stock:.0f}", f"{ours:.0f}", h.at_least(ours / stock, 0.9)]
        )
    h.print_table("Prompts: tokens a second", rows)


def fits(bench):
    rows = [["model", "speed over stock's", "MiB above"]]
    for name in MODELS:
        run = partial(bench.decode, name, cold=False)
        contenders = {"stock": run, "ours": partial(run, ours=True, budget="4GiB")}
        contenders["tight"] = partial(run, ours=True, budget="512MiB", tokens=(1, 4))
        got = bench.medians(contenders)
        above = got["tight"]["process_peak_bytes"] - 512 * MIB - got["stock"]["process_own_bytes"]
        share = got["ours"]["speed"] / got["stock"]["speed"]
        rows.append([name, h.at_least(share, 0.95), h.at_most(above / MIB, 32)])
    title = "A budget that holds the model; and the process, above 512 MiB and the host's own"
    h.print_table(title, rows)


def plot(bench):
    from plot_llama import draw

    curves = {name: json.loads((bench.args.dir / f"{name}.json").read_text()) for name in MODELS}
    draw(bench.args.build / "llama-cpp.png", curves)
    print(f"\nThe plot is {bench.args.build / 'llama-cpp.png'}.")


def main():
    cases = {case.__name__: case for case in (bits, routing, experts, dense, prompts, fits, plot)}
    parser = h.parser(__doc__)
    parser.set_defaults(rounds=3, shares=(0.25, 0.5, 0.75))
    parser.add_argument("--case", choices=cases, action="append", help="run only these")
    parser.add_argument("--only", default="", help="of the prompts, such as dense-512")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--verbose", action="store_true")
    args = parser.parse_args()
    args.dir = args.dir.resolve()
    bench = Bench(args)
    for name in args.case or cases:
        cases[name](bench)


if __name__ == "__main__":
    main()
