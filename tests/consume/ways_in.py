"""Uses the library from outside the checkout, in each way. Usage: ways_in.py [CHECK...]"""

import json
import os
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

from consume import guest
from consume.outside import CXX, ROOT, Outside, check_app, check_tiny, files_under, pkg_config
from support.checks import Failure, Skipped, expect, run, run_checks

HEAVY = "eigen", "boost", "hana", "range-v3", "nlohmann", "dlpack", "cuda", "mpi"


def include_path(outside):
    folder = outside.project()
    run(*CXX, "-I", outside.repo / "include", "tiny.cpp", "-o", "app", cwd=folder)
    check_tiny(folder / "app", liburing=False)


def as_subproject(outside, *options):
    folder = outside.project("meson")
    (folder / "subprojects").mkdir()
    (folder / "subprojects/spillway.wrap").write_text(
        f"[wrap-git]\nurl = {outside.repo.as_uri()}\nrevision = main\n\n"
        "[provide]\ndependency_names = spillway, spillway-full\n"
    )
    log = run("meson", "setup", "build", "--force-fallback-for=spillway", *options, cwd=folder)
    targets = json.loads(run("meson", "introspect", "build", "--targets", cwd=folder))
    expect([target["name"] for target in targets] == ["app"], f"it builds more: {targets}")
    return folder, log


def subproject(outside):
    folder, log = as_subproject(outside)
    for line in log.lower().splitlines():
        asked = "dependency" in line and any(f" {name}" in line for name in HEAVY)
        expect(not asked, f"a user of the store alone is asked for more: {line}")
    run("meson", "install", "-C", "build", "--destdir", folder / "root", cwd=folder)
    installed = files_under(folder / "root")
    expect(len(installed) == 1, f"it installs more than the program: {installed}")
    check_tiny(folder / "root" / installed[0])


def subproject_full(outside):
    folder, _ = as_subproject(outside, "-Dfull=true")
    (entry,) = json.loads((folder / "build/compile_commands.json").read_text())
    run(*shlex.split(entry["command"]), "-E", cwd=entry["directory"])


def with_pkg_config(outside, prefix, source, *options):
    folder = outside.project()
    # Others' warnings are not ours.
    flags = pkg_config(prefix, "--cflags", "--libs", "spillway-full")
    flags = [f"-isystem{f[2:]}" if "eigen" in f or "bundled" in f else f for f in flags]
    run(*CXX, "-DFULL", *options, source, "-o", "app", *flags, cwd=folder)
    return folder / "app"


def installed_pkg_config(outside):
    flags = pkg_config(outside.prefix, "--cflags", "--libs", "spillway")
    expect(not any("eigen" in flag or "xxhash" in flag for flag in flags), f"too much: {flags}")
    check_tiny(with_pkg_config(outside, outside.prefix, "tiny.cpp"))
    licence = outside.prefix / "share/licenses/spillway/LICENSE"
    expect(licence.exists(), "the licence is not installed")


def installed_cmake(outside):
    folder = outside.project("cmake")
    moved = shutil.copytree(outside.prefix, folder / "moved")
    cmake = "cmake", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={moved}"
    run(*cmake, "-B", "light", cwd=folder)
    cache = (folder / "light/CMakeCache.txt").read_text()
    expect("xxhash" in cache and "Eigen" not in cache, "a user of the store is asked for Eigen")
    run(*cmake, "-B", "build", "-DFULL=ON", cwd=folder)
    log = run("cmake", "--build", "build", "--verbose", cwd=folder)
    expect(f"{moved}/include" in log, f"the package cannot be moved:\n{log}")
    check_tiny(folder / "build/app")


def cmake_from_source(outside):
    folder = outside.project("cmake")
    cmake = "cmake", "-G", "Ninja", "-B", "build"
    run(*cmake, f"-DREPOSITORY={outside.repo}", "-DFULL=ON", cwd=folder)
    run("cmake", "--build", "build", cwd=folder)
    check_tiny(folder / "build/app")
    # Without Eigen, the store is there, and only a use of spillway::full is an error.
    lacking = f"-DSOURCE={outside.repo}", "-DREPOSITORY=", "-DSPILLWAY_LIBURING=OFF"
    lacking += "-Uspillway_Eigen_Core_DIR", "-DCMAKE_IGNORE_PATH=/usr/include/eigen3"
    run(*cmake, *lacking, "-DFULL=OFF", cwd=folder)
    run("cmake", "--build", "build", cwd=folder)
    check_tiny(folder / "build/app", liburing=False)
    try:
        said = run(*cmake, "-DFULL=ON", cwd=folder)
    except Failure as failure:
        said = str(failure)
    expect("cannot_find_Eigen_Core" in said, said)


def single_header(outside):
    """The one build of the whole of app.cpp."""
    folder = outside.project()
    shutil.copy(outside.prefix / "include/spillway.hpp", folder)
    build = *CXX, "-I.", "-DSINGLE_HEADER", "app.cpp"
    run(*build, "-fsyntax-only", "-MD", "-MF", "used", cwd=folder)
    used = (folder / "used").read_text().lower()
    expect(not any(f"/{name}" in used for name in HEAVY), "without macros it includes too much")
    eigen = [f"-isystem{flag[2:]}" for flag in run("pkg-config", "--cflags", "eigen3").split()]
    macros = "-DFULL", "-DSPILLWAY_FULL", "-DSPILLWAY_WITH_LIBURING"
    run(*build, *macros, *eigen, "-o", "app", "-luring", cwd=folder)
    check_app(folder / "app", full=True, liburing=True)


def without_options(outside):
    """The tests and examples configure with no MPI, CUDA or liburing."""
    folder = outside.project()
    off = [f"-D{name}=disabled" for name in ("mpi", "cuda", "nccl", "liburing")]
    run("meson", "setup", folder, outside.repo, "-Dbenchmarks=true", *off)
    commands = (folder / "compile_commands.json").read_text()
    for word in "LIBURING", "WITH_MPI", "openmpi":
        expect(word not in commands, f"{word} is still used")


def wraps(outside):
    """Installs with the wraps' headers, and builds from that."""
    archives = ROOT / "subprojects/packagecache"
    if not any(archives.glob("*.tar.*")):
        raise Skipped("subprojects/packagecache is empty; `meson subprojects download` fills it")
    folder = outside.project()
    source = shutil.copytree(outside.repo, folder / "source")
    shutil.copytree(archives, source / "subprojects/packagecache")
    forced = "--force-fallback-for=xxhash,eigen,nlohmann_json,range-v3,dlpack"
    options = "-Dtests=false", "-Dexamples=false", "-Dfull=true", "-Dliburing=disabled", forced
    run("meson", "setup", "build", f"--prefix={folder}", "--libdir=lib", *options, cwd=source)
    run("meson", "install", "-C", "build", cwd=source)
    used = folder / "used"
    program = with_pkg_config(outside, folder, "app.cpp", "-MD", "-MF", used)
    check_app(program, full=True, liburing=False)
    for header in "xxhash.h", "Eigen/Core", "nlohmann/json.hpp", "range/v3/", "dlpack/dlpack.h":
        expect(f"spillway-bundled/{header}" in used.read_text(), f"{header} is not the wrap's")


def dlpack_peers(outside):
    pythons = [p for p in os.environ.get("SPILLWAY_PYTHONS", "").split(":") if Path(p).is_file()]
    if not pythons:
        raise Skipped("SPILLWAY_PYTHONS names no Python with NumPy")
    library = outside.project() / "bridge.so"
    source = ROOT / "tests/dlpack"
    run(
        *CXX,
        "-I",
        outside.repo / "include",
        "-fPIC",
        "-shared",
        source / "bridge.cpp",
        "-o",
        library,
    )
    print(run(pythons[-1], source / "peers_test.py", library).strip())


if __name__ == "__main__":
    checks = [single_header, *guest.CHECKS, cmake_from_source, installed_cmake, wraps, subproject]
    checks += [installed_pkg_config, include_path, dlpack_peers, without_options, subproject_full]
    with tempfile.TemporaryDirectory(prefix="spillway-consume-") as scratch:
        run_checks(checks, sys.argv[1:], Outside(Path(scratch)))
