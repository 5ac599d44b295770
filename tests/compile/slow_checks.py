"""The compile-time checks of `./dev compile`. Usage: slow_checks.py BUILD_DIR [CHECK...]"""

import sys
import tempfile
from pathlib import Path

from compile import manual as pages
from compile.alone import compile_each
from compile.include_graph import ROOT
from compile.toolchain import Toolchain
from support.checks import Failure, run, run_checks

HERE = ROOT / "tests/compile"
CLANG = "clang++-19"


def alone(tools, folder):
    """The examples too, since the tests build them as one unit. `./dev real-model` builds GPT-2's."""
    examples = sorted(ROOT.glob("examples/*/*.cpp"))
    examples = [path for path in examples if tools.builds(path) and path.parent.name != "gpt2"]
    flags = [*tools.flags, f"-I{ROOT / 'examples'}"]
    compile_each(tools.headers + [str(path) for path in examples], [CLANG, *flags], folder)


def two_units(tools, folder):
    """The single header with every part, linked twice, so that what is not inline clashes."""
    run(sys.executable, HERE / "single_header.py", folder / "spillway.hpp")
    (folder / "one.cpp").write_text('#include "spillway.hpp"\n')
    run(CLANG, *tools.flags, "-c", "-fPIC", "one.cpp", cwd=folder)
    # As a shared library, so that CUDA, NCCL and MPI need not be linked.
    run(CLANG, "-shared", "one.o", "one.o", "-o", "both", cwd=folder)


def manual(tools, folder):
    text, left_out = pages.source(tools.missing)
    (folder / "manual.cpp").write_text(text, encoding="utf-8")
    try:
        run(CLANG, *tools.flags, "-w", "-fsyntax-only", folder / "manual.cpp", cwd=ROOT)
    except Failure as failure:
        raise Failure(f"{failure}\n{pages.ADVICE}") from None
    if left_out:
        print(f"SKIPPED: the code of {', '.join(left_out)}")


if __name__ == "__main__":
    toolchain = Toolchain(sys.argv[1])
    if toolchain.missing:
        print(f"SKIPPED: what needs {', '.join(sorted(toolchain.missing))}, which this build lacks")
    with tempfile.TemporaryDirectory(dir=toolchain.build) as scratch:
        run_checks([alone, manual, two_units], sys.argv[2:], toolchain, Path(scratch))
