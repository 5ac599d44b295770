"""A copy of the checkout, and what is made from it, in a folder outside it."""

import json
import os
import re
import shlex
import shutil
import tempfile
from pathlib import Path

from support.checks import WARNINGS, expect, run

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
CXX = [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++20", "-pthread", *WARNINGS]
MODEL = ROOT / "tests/data/conformance/tiny_gpt2"


def files_under(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


class Outside:
    """`repo` is the working tree as one commit, and `prefix` what its archive installs."""

    def __init__(self, folder):
        self.folder = folder
        self.repo = folder / "repo"
        names = ["include", "examples", "subprojects", "tests", "meson.build", "meson_options.txt"]
        names += ["LICENSE"]
        self.repo.mkdir()
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        run(*git, "init", "-q", "-b", "main", self.repo)
        run(*git, "--git-dir", self.repo / ".git", "--work-tree", ROOT, "add", *names, cwd=ROOT)
        run(*git, "commit", "-q", "--no-gpg-sign", "-m", "all", cwd=self.repo)
        run(*git, "checkout", "-q", ".", cwd=self.repo)

        library_only = "-Dtests=false", "-Dexamples=false"
        run("meson", "setup", folder / "dist", self.repo, *library_only)
        run("meson", "dist", "-C", folder / "dist", "--no-tests", "--formats", "gztar")
        (archive,) = (folder / "dist/meson-dist").glob("*.tar.gz")
        run("tar", "xf", archive, cwd=folder)
        source = folder / archive.name.removesuffix(".tar.gz")
        self.prefix = folder / "prefix"
        run(
            "meson",
            "setup",
            "build",
            f"--prefix={self.prefix}",
            "--libdir=lib",
            *library_only,
            cwd=source,
        )
        run("meson", "install", "-C", "build", cwd=source)
        shutil.rmtree(source)

    def project(self, template=None):
        """A new folder with the user's programs in it."""
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        if template:
            shutil.copytree(HERE / template, folder, dirs_exist_ok=True)
        for name in "app.cpp", "tiny.cpp":
            shutil.copy(HERE / name, folder)
        return folder


def pkg_config(prefix, *words):
    path = os.pathsep.join([str(prefix / "lib/pkgconfig"), os.environ.get("PKG_CONFIG_PATH", "")])
    return shlex.split(run("pkg-config", *words, PKG_CONFIG_PATH=path))


def check_tiny(program, liburing=True):
    """Runs a build of tiny.cpp."""
    version = re.search(r" version: '(.*)'", (ROOT / "meson.build").read_text())[1]
    wanted = f"{version} {'with' if liburing else 'without'} liburing, 2d06800538d394c2\n"
    expect(run(program) == wanted, f"{program} printed {run(program)}, not {wanted}")


def check_app(program, full, liburing):
    """Runs a build of app.cpp."""
    wanted = [f"sum {3 * sum(range(24))}, within its budget"] + ["with liburing"] * liburing
    if full:
        data = (MODEL / "model.safetensors").read_bytes()
        length = int.from_bytes(data[:8], "little")
        tensors = len(json.loads(data[8 : 8 + length]).keys() - {"__metadata__"})
        wanted.append(
            f"model of {tensors} tensors, {(len(data) - 8 - length) // 4} finite elements"
        )
    else:
        wanted.append("swapped spill")
    printed = run(program, program.parent, MODEL).splitlines()
    expect(printed == wanted, f"{program} printed {printed}, not {wanted}")
