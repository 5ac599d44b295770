"""The checks of newest.sh, in the build that it has configured. Usage: newest.py BUILD_DIR"""

import sys

from compile.include_graph import ROOT
from compile.macros import check_macros
from compile.toolchain import Toolchain
from support.checks import run, run_checks
from support.unite import unite


def parse(tools):
    """In the standard library's debug mode, which no other build of the suite uses."""
    sources = [ROOT / "tests/compile/policies.cpp"]
    for name in "all_tests.cpp", "all_examples.cpp":
        sources += tools.sources_of(name)
    (tools.build / "everything.cpp").write_text(unite(sources))
    command = tools.command_for("all_tests.cpp")
    run(*command, "-D_GLIBCXX_DEBUG", "-fsyntax-only", "everything.cpp", cwd=tools.build)


def run_tests(tools):
    for name in "core", "dlpack":
        run("ninja", "-j1", f"tests/test-{name}", cwd=tools.build)
        print(run(tools.build / f"tests/test-{name}", cwd=tools.build).strip())


def macros(tools):
    check_macros(tools)


if __name__ == "__main__":
    run_checks([parse, run_tests, macros], [], Toolchain(sys.argv[1]))
