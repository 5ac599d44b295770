"""The copies of llama.cpp that the tests and the benchmark run, and memory cgroups for them."""

import contextlib
import json
import os
import subprocess
import sys
import zlib
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "bench"))
from harness import memory_cgroup

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build/llama"
LAUNCHER = BUILD / "spillway-llama"
CACHE = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "spillway/llama"
SMOLLM2 = CACHE / "smollm2-q8_0.gguf"
MIB = 1 << 20


@dataclass(frozen=True)
class Host:
    name: str

    @property
    def prefix(self):
        return CACHE / self.name / ("root/usr" if self.name == "debian" else "")

    @property
    def lib(self):
        return self.prefix / ("lib/x86_64-linux-gnu" if self.name == "debian" else "lib")

    def start(self, program):
        """The words that run a program on this host's libraries."""
        return [CACHE / "debian/run", program] if self.name == "debian" else [program]

    def tool(self, name):
        return self.start(self.prefix / "bin" / name)

    def compile(self, name, *sources, before=(), after=()):
        # It finds its libraries by their path, which changes with the cache's.
        program = BUILD / f"{name}-{self.name}-{zlib.crc32(bytes(CACHE)):08x}"
        if not program.exists() or any(
            s.stat().st_mtime > program.stat().st_mtime for s in sources
        ):
            flags = ["-std=c++20", "-fvisibility-inlines-hidden", "-Wall", "-Wextra", "-Werror"]
            flags += ["-pthread", "-Wl,--allow-shlib-undefined"]
            flags += [
                "-idirafter",
                self.prefix / "include",
                "-I",
                ROOT / "examples/llama-cpp/include",
            ]
            flags += [] if self.name == "debian" else [f"-Wl,--disable-new-dtags,-rpath,{self.lib}"]
            libraries = [self.lib / f"lib{each}.so" for each in ("llama", "ggml", "ggml-base")]
            command = ["c++", *flags, *sources, *before, *libraries, *after, "-o", program]
            subprocess.run(command, check=True)
        return self.start(program)

    def driver(self, name="driver", **linking):
        return self.compile(name, ROOT / "tests/llama/driver.cpp", **linking)


def launcher(budget=None, stats=None):
    words = [LAUNCHER] + ([] if budget is None else ["--budget", budget])
    return words + ([] if stats is None else ["--stats", stats])


def run(*words, status=0, env=None, **options):
    """It must end with `status`, unless that is None."""
    done = subprocess.run(
        [str(word) for word in words],
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
        env=os.environ | (env or {}),
        **({} if "input" in options else {"stdin": subprocess.DEVNULL}),
        **options,
    )
    assert status in (None, done.returncode), f"{words}: {done.returncode}\n{done.stderr[-3000:]}"
    return done


def actions(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


def drop_from_page_cache(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextlib.contextmanager
def memory_limit(limit):
    """Yields the words that run a command in a new child cgroup, or None if none can be made."""
    with memory_cgroup(limit) as group:
        yield group and ["sh", "-c", 'echo 0 >"$0" && exec "$@"', group / "cgroup.procs"]


@contextlib.contextmanager
def cut_short(path):
    """Makes reads of a file fail for a while."""
    data, status = Path(path).read_bytes(), os.stat(path)
    os.truncate(path, 4096)
    yield
    with open(path, "r+b") as file:
        file.write(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
