"""Saving and loading 2 GB, cold, beside fio and the safetensors package."""

import os
import sys
import time
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
import harness as h

TOTAL = 2_000_000_000
# name: budget, tensor bytes
CASES = {
    "in memory": ("unlimited", 25_000_000),
    "in memory, tensors of 100 kB": ("unlimited", 100_000),
    "in 256 MiB": ("256MiB", 25_000_000),
}


def fio(folder):
    path = folder / "fio.bin"
    try:
        # A save ends when its bytes are durable, and a write to swap does not. fio's own figure
        # leaves out the time of its `end_fsync`.
        seconds = TOTAL / 1e9 / h.fio_gbps(path, "write", TOTAL)
        with path.open() as file:
            start = time.perf_counter()
            os.fsync(file.fileno())
            durable = TOTAL / 1e9 / (seconds + time.perf_counter() - start)
        return {"sync": durable} | {
            mode: h.fio_gbps(path, mode, TOTAL) for mode in ("read", "write")
        }
    finally:
        path.unlink(missing_ok=True)


def safetensors(folder):
    """It has no checksums, and reads once."""
    import torch
    from safetensors.torch import load_file, save_file

    path = folder / "peer.safetensors"
    tensors = {str(i): torch.ones(6_250_000) for i in range(80)}
    start = time.perf_counter()
    save_file(tensors, path)
    with path.open() as file:
        os.fsync(file.fileno())
        saved = time.perf_counter()
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    begin = time.perf_counter()
    for name, tensor in load_file(path).items():
        tensors[name].copy_(tensor)
    loaded = time.perf_counter()
    path.unlink()
    return {"save_seconds": saved - start, "load_seconds": loaded - begin}


def main():
    args = h.parser(__doc__).parse_args()
    program = args.build / "tests/bench/checkpoint/bench-checkpoint"
    contenders = {
        name: partial(h.run_json, program, args.dir, *case, TOTAL) for name, case in CASES.items()
    }
    peers = {"fio": partial(fio, args.dir), "safetensors": partial(safetensors, args.dir)}
    got = h.interleaved_medians(contenders | peers, args.rounds)
    rows = [["", "save, s", "of fio", "load, s", "of fio"]]
    for name in CASES:
        rows.append([name])
        # A load reads twice, since it verifies before it changes anything.
        for action, reads, writes in [("save", 0, 1), ("load", 2, 0)]:
            ours = got[name]
            moved = {
                "read": reads * ours["bytes"] + ours[f"{action}_swap_read"],
                "write": ours[f"{action}_swap_written"],
                "sync": writes * ours["bytes"],
            }
            bound = sum(size / got["fio"][mode] for mode, size in moved.items()) / 1e9
            seconds = ours[f"{action}_seconds"]
            rows[-1] += [f"{seconds:.2f}", h.at_least(bound / seconds, 0.8)]
    save, load = (f"{seconds:.2f}" for seconds in got["safetensors"].values())
    rows.append(["safetensors, in memory", save, "", load, ""])
    speeds = "reads {read:.1f} GB/s and writes {write:.1f}, or {sync:.1f} with a sync"
    h.print_table(f"A checkpoint of 2 GB, where fio {speeds.format(**got['fio'])}", rows)


if __name__ == "__main__":
    main()
