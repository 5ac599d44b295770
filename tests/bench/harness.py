"""What the benchmark drivers share: running programs in turns, fio, and tables."""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

MIB = 1 << 20
MPIRUN = "mpirun", "--oversubscribe", "--allow-run-as-root"
# Peers get huge pages too.
HUGE_PAGES = {**os.environ, "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


def parser(description):
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--build", type=Path, required=True)
    result.add_argument("--dir", type=Path, required=True, help="scratch folder on the drive")
    result.add_argument("--rounds", type=int, default=5)
    return result


def run_json(*command, **options):
    """Run a program and return the JSON on its last line."""
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, check=False, **options)
    if done.returncode != 0:
        sys.exit(f"{' '.join(words)} failed:\n{done.stderr[-2000:]}")
    text = done.stdout
    return json.loads(text if text.startswith("{\n") else text.splitlines()[-1])


def fio_gbps(path, mode, size):
    """The speed of one sequential pass, at fio's best settings here."""
    options = "--ioengine=io_uring --direct=1 --bs=2m --iodepth=16 --fixedbufs --output-format=json"
    command = ["fio", "--name=pass", f"--filename={path}", f"--rw={mode}", f"--size={size}"]
    command += ["--readonly"] if mode == "read" else []
    return run_json(*command, *options.split(), env=HUGE_PAGES)["jobs"][0][mode]["bw_bytes"] / 1e9


@contextlib.contextmanager
def memory_cgroup(limit):
    """Yield the folder of a new child cgroup with that limit, or None if there is none."""
    if limit is None:
        yield None
        return
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().split())
    if "memory" in groups:
        group, knob = Path(f"/sys/fs/cgroup/memory{groups['memory']}"), "memory.limit_in_bytes"
    else:
        group, knob = Path(f"/sys/fs/cgroup{groups.get('', '/')}"), "memory.max"
    group /= f"spillway-bench-{os.getpid()}"
    try:
        try:
            group.mkdir()
            (group / knob).write_text(str(limit))
        except OSError:
            yield None
        else:
            yield group
    finally:
        for _ in range(100):  # Its last processes may still be ending.
            with contextlib.suppress(OSError):
                group.rmdir()
            if not group.exists():
                break
            time.sleep(0.02)


def interleaved_medians(contenders, rounds):
    """Call each contender once a round. Return {name: {figure: median}}."""
    samples = defaultdict(lambda: defaultdict(list))
    for turn in range(rounds):
        for name, contender in contenders.items():
            if sys.stderr.isatty():
                print(f"\rround {turn + 1}/{rounds}: {name}\033[K", end="", file=sys.stderr)
            for figure, value in contender().items():
                if isinstance(value, int | float):
                    samples[name][figure].append(value)
    if sys.stderr.isatty():
        print("\r\033[K", end="", file=sys.stderr)
    return {
        name: {figure: statistics.median(values) for figure, values in figures.items()}
        for name, figures in samples.items()
    }


def at_least(value, target):
    return f"{value:.2f} (>= {target}{'' if value >= target else ', MISSED'})"


def at_most(value, target):
    return f"{value:.2f} (<= {target}{'' if value <= target else ', MISSED'})"


def print_table(title, rows):
    """Print rows as Markdown. The first is the header."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    print(f"\n{title}\n")
    for row in cells:
        print("|", " | ".join(map(str.ljust, row, widths)), "|", flush=True)
