"""How a configured build finds the dependencies, for checks that call a compiler themselves."""

import json
import re
import shlex
from functools import cached_property
from pathlib import Path

from compile.include_graph import INCLUDE, ROOT, headers, needs
from support.checks import WARNINGS, run

OPTIONAL = {
    "CUDA": "cuda_runtime_api.h",
    "NCCL": "nccl.h",
    "MPI": "mpi.h",
    "LIBURING": "liburing.h",
}


class Toolchain:
    def __init__(self, build):
        self.build = Path(build).resolve()
        self.entries = entries = json.loads((self.build / "compile_commands.json").read_text())
        command = next(entry["command"] for entry in entries if entry["file"].endswith(".cpp"))
        self.cxx = [word for word in shlex.split(command.split(" -I")[0]) if "ccache" not in word]
        folders = {}
        for entry in entries:
            for word in shlex.split(entry["command"].replace("-isystem ", "-isystem")):
                if word.startswith(("-I", "-isystem")):
                    folder = word.removeprefix("-isystem").removeprefix("-I")
                    folders[(self.build / folder).resolve()] = True
        others = [
            folder
            for folder in folders
            if "subprojects" in folder.parts or not {ROOT, self.build} & {folder, *folder.parents}
        ]
        self.base_flags = ["-std=c++20", "-pthread", f"-I{INCLUDE}"]
        self.base_flags += [
            f"-isystem{folder}" for folder in others if folder != Path("/usr/include")
        ]

    def command_for(self, name):
        """The compiler and the flags of the source file of that name."""
        command = next(entry["command"] for entry in self.entries if entry["file"].endswith(name))
        return shlex.split(command.partition(" -MD ")[0])

    def builds(self, source):
        return any((self.build / entry["file"]).resolve() == source for entry in self.entries)

    def sources_of(self, unit):
        """The files that unite.py has joined."""
        text = (self.build / "tests" / unit).read_text()
        return [Path(name) for name in re.findall(r'#include "(.*\.cpp)"', text)]

    @cached_property
    def missing(self):
        """The optional libraries that this machine lacks."""
        probe = self.build / "probe.cpp"
        probe.write_text(
            "".join(f"#if !__has_include(<{h}>)\n{k}\n#endif\n" for k, h in OPTIONAL.items())
        )
        return set(run(*self.cxx, *self.base_flags, "-E", "-P", probe).split()) & set(OPTIONAL)

    @cached_property
    def flags(self):
        """With warnings as errors, and SPILLWAY_WITH_X for each library X that is here."""
        present = {library for header in self.headers for library in needs(header)}
        return self.base_flags + WARNINGS + [f"-DSPILLWAY_WITH_{name}" for name in sorted(present)]

    @cached_property
    def headers(self):
        return [header for header in headers() if not needs(header) & self.missing]
