"""Runs clang-tidy on every source file. Usage: tidy.py BUILD [GROUP...]

Most of its time goes on the headers, so files are joined into a few units.
"""

import os
import sys
import sysconfig
from functools import partial

from compile.include_graph import ROOT
from compile.toolchain import Toolchain
from support.checks import report_skip, run, run_checks
from support.unite import unite

SWITCHES = ["SPILLWAY_TEST_WITH_MPI", "SPILLWAY_GPT2_WITH_MPI", "FULL", 'SPILLWAY_TESTS_DIR=""']

# These define what another file does, or what must be global.
ALONE = ("catch2_main", "cublas", "gpu_real", "module", "without_train", "xxhash_host")


def group_of(source):
    if source.stem in ALONE:
        return source.stem
    return "doubles" if "support" in source.parts else "all"


def tidy(name, sources, toolchain):
    unit = sources[0]
    if len(sources) > 1:
        unit = toolchain.build / f"tidy_{name}.cpp"
        unit.write_text(unite(sources))
    flags = [*toolchain.flags, f"-I{ROOT / 'tests'}", f"-I{ROOT / 'examples'}"]
    # In a namespace, `main` is no longer special.
    flags += [f"-D{switch}" for switch in SWITCHES] + ["-Wno-return-type"]
    if name == "module":  # The Python package's.
        folders = os.environ["SPILLWAY_NANOBIND"], sysconfig.get_path("include")
        flags += [f"-isystem{folder}" for folder in folders]
    run("clang-tidy-19", "--quiet", f"--config-file={ROOT / '.clang-tidy'}", unit, "--", *flags)


def main():
    toolchain = Toolchain(sys.argv[1])
    sources = [
        path for top in ("examples", "tests") for path in sorted((ROOT / top).rglob("*.cpp"))
    ]
    # These need llama.cpp's headers, and `./dev llama lint` has those.
    sources = [s for s in sources if not {"llama", "llama-cpp"} & set(s.relative_to(ROOT).parts)]
    if toolchain.missing & {"CUDA", "NCCL"}:
        report_skip("clang-tidy on what needs CUDA and NCCL")
        words = "cuda", "nccl", "gpu"
        sources = [s for s in sources if not any(w in str(s.relative_to(ROOT)) for w in words)]
    groups = {"all": []}  # The slowest first.
    for source in sources:
        groups.setdefault(group_of(source), []).append(source)
    checks = []
    for name, members in groups.items():
        checks.append(partial(tidy, name, members))
        checks[-1].__name__ = name
    run_checks(checks, sys.argv[2:], toolchain)


if __name__ == "__main__":
    main()
