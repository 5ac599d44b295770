"""The store under what servers and frameworks ask of it, each figure beside its target."""

import os
import statistics
import sys
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
import harness as h

FILE_BYTES = 1 << 30
# The mean hit rate of the best online policy that the recorders of these routes published.
PUBLISHED = {"qwen": 63.9, "gptoss": 37.18}


def experts(run, args):
    got = run("experts")
    yield "experts of 0.88 and 1.29 MB: % remapped", h.at_most(100 * got["remapped"], 1)
    yield "the same: % of the budget filled", h.at_least(100 * got["filled"], 95)
    filled = run("device-experts")["filled"]
    yield "experts of 3 MiB on a simulated device: % filled", h.at_least(100 * filled, 95)


def routes(run, args):
    if not args.routes:
        print("SKIPPED: real expert choices; set SPILLWAY_ROUTES to their folder")
        return
    for path in sorted(Path(args.routes).resolve().glob("*.txt")):
        rates = run("routes", path).values()
        mean = h.at_least(statistics.mean(rates), PUBLISHED.get(path.stem, 0))
        yield f"{path.stem}: % hits ({', '.join(f'{rate:.1f}' for rate in rates)})", mean


def first_step(run, args):
    run("gather")  # Makes the file.
    speeds = (12, 4, 2)
    contenders = {gbps: partial(run, "first-step", gbps) for gbps in speeds}
    contenders["fio"] = lambda: {"gbps": h.fio_gbps(args.dir / "model.bin", "read", FILE_BYTES)}
    got = h.interleaved_medians(contenders, args.rounds)
    for gbps in speeds:
        bound = max(got[gbps]["compute_seconds"], FILE_BYTES / 1e9 / got["fio"]["gbps"])
        label = f"a declared first step that computes {gbps} GB/s, over its bound"
        yield label, h.at_most(got[gbps]["seconds"] / bound, 1.2)


def gather(run, args):
    options = "--name=rows --rw=randread --bs=4k --direct=1 --ioengine=io_uring --iodepth=128"
    options += " --fixedbufs --number_ios=20000 --readonly --output-format=json"

    def fio():
        report = h.run_json("fio", f"--filename={args.dir / 'model.bin'}", *options.split())
        return {"rows_per_second": report["jobs"][0]["read"]["iops"]}

    got = h.interleaved_medians({"ours": partial(run, "gather"), "fio": fio}, args.rounds)
    ours, best = (got[name]["rows_per_second"] for name in ("ours", "fio"))
    yield f"gathering rows, {1e6 / ours:.1f} us each, over fio's rate", h.at_least(ours / best, 0.5)


def conversations(run, args):
    got = run("conversations")
    moved = f"{got['bytes_read'] / h.MIB:.0f} MiB read, {got['bytes_written'] / h.MIB:.2f} written"
    yield f"4 conversations: demand fetches a token ({moved})", h.at_most(got["demand_fetches"], 5)


def warm(run, args):
    got = h.interleaved_medians({"warm": partial(run, "warm")}, args.rounds)["warm"]
    yield "a warm file's first pass, over pread", h.at_most(got["seconds"] / got["pread_seconds"], 1.2)


def alignment(run, args):
    contenders = {size: partial(run, "at-32", size) for size in (32, 64)}
    got = h.interleaved_medians(contenders | {0: partial(run, "aligned")}, args.rounds)
    over = {size: got[size]["cpu_seconds"] / got[0]["cpu_seconds"] for size in (32, 64)}
    label = f"data at 32 modulo 64: CPU over an aligned file's ({over[64]:.2f} if moved)"
    yield label, h.at_most(over[32], 1.05)


def flat(run, args):
    yield "100,000 tensors under 16 MiB: peak MiB", h.at_most(run("many-tensors")["planned"], 128)
    for figure, value in run("soak").items():
        yield f"a soak of ten million accesses, by fifths: {figure}", f"{value:.1f}"


def main():
    parts = (experts, routes, first_step, gather, conversations, warm, alignment, flat)
    parser = h.parser(__doc__)
    parser.add_argument("--only", choices=[part.__name__ for part in parts], nargs="+")
    parser.add_argument("--routes", default=os.environ.get("SPILLWAY_ROUTES"))
    args = parser.parse_args()
    run = partial(h.run_json, args.build.resolve() / "tests/bench/store/bench-calls", cwd=args.dir)
    chosen = [part for part in parts if not args.only or part.__name__ in args.only]
    rows = [row for part in chosen for row in part(run, args)]
    h.print_table("The store's calls", [["case", "figure"], *rows])


if __name__ == "__main__":
    main()
