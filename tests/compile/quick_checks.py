"""The compile-time checks that take seconds. Usage: quick_checks.py BUILD_DIR [CHECK...]"""

import re
import sys

from compile.alone import closure
from compile.include_graph import INCLUDE, ROOT, UMBRELLA, headers, needs, own_includes
from compile.macros import check_macros
from compile.toolchain import OPTIONAL, Toolchain
from support.checks import Skipped, expect, run, run_checks

HERE = ROOT / "tests/compile"
LAYERS = ["version.hpp", "core", "accel", "io", "comm", "plan", "swap", "shard", "tree", "store"]
LAYERS += ["optim", "checkpoint", "spillway.hpp"]


def layers(_):
    def layer(header):
        name = header.split("/")[1]
        expect(name in LAYERS, f"{header} is in no layer; add its folder to LAYERS")
        return LAYERS.index(name)

    for header in headers():
        for each in own_includes(header):
            expect(layer(each.name) <= layer(header), f"{header} includes {each.name}, from above")


def umbrella(_):
    """spillway.hpp is everything that needs no opt-in library, and nothing that does."""
    reached = set().union(*(closure(each.name) for each in own_includes(UMBRELLA)))
    public = {header for header in headers() if "/detail/" not in header} - {UMBRELLA}
    absent = sorted(header for header in public - reached if not needs(header) & set(OPTIONAL))
    expect(not absent, f"add to {UMBRELLA}, or move into detail/: {absent}")
    expect(not needs(UMBRELLA) & set(OPTIONAL), f"{UMBRELLA} needs {sorted(needs(UMBRELLA))}")


def requirements(_):
    """Whichever header comes first, version.hpp checks the compiler before any code."""
    for header in headers():
        expect("spillway/version.hpp" in closure(header), f"{header} must include version.hpp")


def macros(tools):
    check_macros(tools)


def light_headers(tools):
    for header in "spillway/swap/async_swapper.hpp", "spillway/store/tensor_store.hpp":
        used = run(*tools.cxx, *tools.flags, "-Wno-error", "-M", "-x", "c++", INCLUDE / header)
        heavy = re.findall(
            r"\S*/(?:Eigen/|boost/|range/v3/|nlohmann/|dlpack/|mpi\.h|cuda_runtime)\S*", used
        )
        expect(not heavy, f"{header} brings in {heavy[:3]}")


def vtables(tools):
    for header in headers():
        code = re.sub(r'//.*|".*"', "", (INCLUDE / header).read_text(encoding="utf-8"))
        expect(not re.search(r"\bvirtual\b", code), f"{header} has something virtual")
    objects = list(tools.build.glob("examples/**/*.o")) + list(tools.build.glob("tests/**/*.o"))
    if not objects:
        raise Skipped("nothing has been built")
    symbols = set(re.findall(r"\b_ZTVN8spillway\w+", run("nm", "--defined-only", *objects)))
    found = set(run("c++filt", "_ZTVN8spillway5ErrorE", *symbols).splitlines())
    ours = {name for name in found if not re.search(r"::test::|anonymous", name)}
    expect("_ZTVN8spillway5ErrorE" in symbols, "nm does not show even the exception's vtable")
    expect(ours == {"vtable for spillway::Error"}, f"the objects hold {sorted(ours)}")


def all_inline(tools):
    """What a header defines without `inline` would clash between two files of a program."""
    (suite,) = tools.build.glob("tests/**/*all_tests.cpp.o")
    strong = re.findall(r" [TDBR] (_ZN8spillway(?!4test)\w+)", run("nm", "--defined-only", suite))
    expect(not strong, f"these are not inline: {strong}")


def arithmetic(tools):
    run(*tools.cxx, *tools.flags, "-fsyntax-only", HERE / "arithmetic.cpp")


def misuse(tools):
    script = ROOT / "tests/support/must_not_compile.sh"
    run(script, HERE / "misuse.cpp.in", *tools.cxx, *tools.base_flags)


if __name__ == "__main__":
    checks = [misuse, arithmetic, vtables, all_inline, light_headers, macros, layers, umbrella]
    checks += [requirements]
    run_checks(checks, sys.argv[2:], Toolchain(sys.argv[1]))
