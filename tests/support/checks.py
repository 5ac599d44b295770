"""Runs slow checks side by side, one for each core, and reports each as it ends."""

import os
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

WARNINGS = ["-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Wshadow", "-Werror"]
CORES = len(os.sched_getaffinity(0))


class Failure(Exception):
    pass


class Skipped(Exception):
    pass


def report_skip(reason):
    print(f"SKIPPED: {reason}", flush=True)


def expect(holds, message):
    if not holds:
        raise Failure(message)


def run(*words, cwd=None, **env):
    """What a command prints. It must succeed."""
    command = [str(word) for word in words]
    done = subprocess.run(
        command,
        cwd=cwd,
        env=os.environ | {key: str(value) for key, value in env.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    output = (
        done.stdout
        if len(done.stdout) < 9000
        else f"{done.stdout[:6000]}\n...\n{done.stdout[-3000:]}"
    )
    expect(done.returncode == 0, f"{shlex.join(command)} gave {done.returncode}:\n{output}")
    return done.stdout


def run_checks(checks, names, *arguments):
    """Calls those of the functions `checks` that `names` lists, or all, and exits."""
    known = {check.__name__: check for check in checks}
    if unknown := set(names) - set(known):
        sys.exit(f"there is no check {', '.join(unknown)}; there are: {' '.join(known)}")

    def passes(name):
        start, result, details = time.monotonic(), "ok", ""
        try:
            known[name](*arguments)
        except Skipped as reason:
            result, details = "SKIPPED", f": {reason}"
        except Failure as failure:
            result, details = "FAILED", f"\n{failure}"
        print(f"{result} {name} ({time.monotonic() - start:.0f} s){details}", flush=True)
        return result != "FAILED"

    with ThreadPoolExecutor(CORES) as pool:
        results = list(pool.map(passes, names or known))
    sys.exit(not all(results))
