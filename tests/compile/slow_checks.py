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
    """The examples too, since the tests build them as one unit. real-model builds GPT-2's."""
    examples = sorted(ROOT.glob("examples/*/*.cpp"))
    examples = [path for path in examples if tools.builds(path) and path.parent.name != "gpt2"]
    flags = [*tools.flags, f"-I{ROOT / 'examples'}"]
    compile_each(tools.headers + [str(path) for path in examples], [CLANG, *flags], folder)


def manual(tools, folder):
    """On the single header with every part, which checks that too."""
    run(sys.executable, HERE / "single_header.py", folder / "spillway.hpp")
    for header in tools.headers:  # What the manual includes is then already there.
        (folder / header).parent.mkdir(parents=True, exist_ok=True)
        (folder / header).write_text("#include <spillway.hpp>\n")
    text, left_out = pages.source(tools.missing)
    (folder / "manual.cpp").write_text(text, encoding="utf-8")
    try:
        run(
            CLANG,
            f"-I{folder}",
            *tools.flags,
            "-w",
            "-fsyntax-only",
            folder / "manual.cpp",
            cwd=ROOT,
        )
    except Failure as failure:
        raise Failure(f"{failure}\n{pages.ADVICE}") from None
    if left_out:
        print(f"SKIPPED: the code of {', '.join(left_out)}")


if __name__ == "__main__":
    toolchain = Toolchain(sys.argv[1])
    if toolchain.missing:
        print(f"SKIPPED: what needs {', '.join(sorted(toolchain.missing))}, which this build lacks")
    with tempfile.TemporaryDirectory(dir=toolchain.build) as scratch:
        run_checks([alone, manual], sys.argv[2:], toolchain, Path(scratch))
