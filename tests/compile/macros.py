"""Lists the macros that the library's own headers define, and that a program then still sees."""

import re

from compile.include_graph import INCLUDE
from support.checks import expect, run

LEFT_DEFINED = {
    "SPILLWAY_VERSION",
    "SPILLWAY_VERSION_MAJOR",
    "SPILLWAY_VERSION_MINOR",
    "SPILLWAY_VERSION_PATCH",
}


def check_macros(tools):
    """xxHash is the library's private copy, so its macros count too."""
    unit = tools.build / "macros.cpp"
    unit.write_text("".join(f"#include <{name}>\n" for name in tools.headers))
    command = *tools.cxx, *tools.flags, "-E", unit
    ours, file = set(), ""
    for line in run(*command, "-dD").splitlines():
        if marker := re.match(r'# \d+ "(.*)"', line):
            file = marker[1]
        elif line.startswith("#define ") and (str(INCLUDE) in file or file.endswith("xxhash.h")):
            ours.add(re.match(r"#define (\w+)", line)[1])
    expect("XXH_INLINE_ALL" in ours, "the macros that are defined on the way were not seen")
    left = ours & set(re.findall(r"^#define (\w+)", run(*command, "-dM"), re.M))
    expect(left == LEFT_DEFINED, f"the headers leave defined: {sorted(left ^ LEFT_DEFINED)}")
