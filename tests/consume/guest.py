"""The library inside other people's programs, with their flags and their libraries."""

import os
import shutil
from pathlib import Path

from consume.outside import CXX, HERE, ROOT, check_app
from support.checks import Failure, Skipped, expect, run

STRICT = ["-Wsign-conversion", "-Wold-style-cast", "-Wcast-qual", "-Wdouble-promotion", "-Wundef"]
STRICT += ["-Wextra-semi", "-Wformat=2", "-Wzero-as-null-pointer-constant", "-fno-rtti"]


def own_xxhash(outside):
    """In each of xxHash's modes and either order, from a copy that is no system header."""
    folder = outside.project()
    found = run(*CXX, "-M", "-x", "c++", "-include", "xxhash.h", os.devnull).split()
    shutil.copy(next(name for name in found if name.endswith("xxhash.h")), folder)
    build = *CXX, "-w", "-I.", "-I", outside.repo / "include", HERE / "xxhash_host.cpp"
    implemented = "-DXXH_STATIC_LINKING_ONLY", "-DXXH_IMPLEMENTATION"
    for main, other in [
        ([], implemented),
        (implemented, []),
        (["-DXXH_INLINE_ALL"], ["-DXXH_INLINE_ALL"]),
        (["-DXXH_INLINE_ALL", "-DXXH_VECTOR=0", "-march=native"], ["-DXXH_INLINE_ALL"]),
        (["-DXXH_NAMESPACE=HOST_"], ["-DXXH_NAMESPACE=HOST_", *implemented]),
    ]:
        run(*build, *other, "-c", "-o", "other.o", cwd=folder)
        for order in [], ["-DFIRST"]:
            run(*build, *main, *order, "-DMAIN", "other.o", "-o", "host", cwd=folder)
            run("./host", cwd=folder)


def oldest_clang(outside):
    if not shutil.which("clang++-14"):
        raise Skipped("there is no clang++-14")
    folder = outside.project()
    flags = *CXX[1:], *STRICT, "-I", outside.repo / "include"
    run("clang++-14", *flags, "app.cpp", "-o", "app", cwd=folder)
    check_app(folder / "app", full=False, liburing=False)


def unsupported_flags(outside):
    for flag, words in ("-std=c++17", "C++20"), ("-fno-exceptions", "exceptions"):
        try:
            run(*CXX, flag, "-fsyntax-only", "-I", outside.repo / "include", HERE / "app.cpp")
        except Failure as failure:
            said = str(failure).partition("\n")[2]
            errors = [line for line in said.splitlines() if "error:" in line]
            expect(len(errors) == 2 and f"spillway needs {words}" in errors[0], said)
        else:
            expect(False, f"it compiled with {flag}")


def share_one_store(outside, host_words, first, second):
    """Builds two libraries, and returns a function that runs a host with any two of them."""
    folder = outside.project()
    run(*CXX, *host_words, HERE / "plugin_host.cpp", "-o", "host", "-rdynamic", "-ldl", cwd=folder)
    flags = "-I", outside.repo / "include", "-fPIC", "-shared", HERE / "plugin.cpp"
    for name, words in ("first", first), ("second", second):
        if words is not None:
            run(*CXX, *flags, *words, "-o", f"{name}.so", cwd=folder)
            shutil.copy(folder / f"{name}.so", folder / f"{name}-again.so")

    def share(maker, other):
        for scope in "local", "global":
            printed = run("./host", scope, ".", f"./{maker}.so", f"./{other}.so", cwd=folder)
            expect(printed == "shared one store\n", printed)

    return share


def shared_libraries(outside):
    """Either visibility, and with liburing on one side, on both and on neither."""
    with_uring = ["-fvisibility=default", "-DSPILLWAY_WITH_LIBURING", "-luring"]
    share = share_one_store(outside, [], with_uring, ["-fvisibility=hidden", *STRICT])
    for maker in "first", "second":
        for other in "first-again", "second-again":
            share(maker, other)


def shared_libraries_on_device(outside):
    """On the double of the CUDA runtime, which the host program holds."""
    headers = Path(os.environ.get("CUDA_PATH", "/usr/local/cuda"), "include")
    if not (headers / "cuda_runtime_api.h").exists():
        raise Skipped(f"there is no CUDA toolkit in {headers.parent}; set CUDA_PATH")
    flags = ["-DON_DEVICE", "-isystem", headers, "-I", ROOT / "tests", "-I", ROOT / "include"]
    parts = "control", "memory", "queues", "api_memory", "api_streams"
    double = [f"-include{ROOT}/tests/support/fake_cuda/{part}.cpp" for part in parts]
    share = share_one_store(outside, [*flags, *double, "-w"], [*flags, "-fvisibility=hidden"], None)
    share("first", "first-again")


CHECKS = [shared_libraries, shared_libraries_on_device, own_xxhash, oldest_clang, unsupported_flags]
