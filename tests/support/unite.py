"""Joins source files into one unit, so that the library is compiled once and not for each.

Usage: unite.py OUTPUT SOURCE...

Precompiled headers cannot do that: g++ saves the parsing in them, but instantiates the templates
and generates their code again in every file, which is three quarters of its time.

Each source goes into a namespace of its own, which keeps their helpers apart. Its includes come
first, outside any namespace, and do nothing the second time. Those that need the global scope
come last, as they are. If some are examples/NAME/main.cpp, the unit is a program that runs the one
for which it is called spillway-NAME.
"""

import re
import sys
from pathlib import Path

DIRECTIVE = re.compile(r"#(include|if|ifdef|ifndef|elif|else|endif)")
GLOBAL = re.compile(
    r'^(namespace (spillway|std|gpt2)\b|extern "C"|.*operator new|BOOST_HANA_ADAPT|#define [A-Z]'
    r"|\w+ gpt2::)",
    re.M,
)


def needs_global_scope(source):
    return "support" in source.parts[-3:] or GLOBAL.search(source.read_text()) is not None


def unite(sources):
    lines, programs = [], []
    for source in sources:
        for line in filter(DIRECTIVE.match, source.read_text().replace("\\\n", "").splitlines()):
            local = re.match(r'#include "(.*)"', line)
            beside = local and (source.parent / local[1]).is_file()
            lines.append(f'#include "{source.parent / local[1]}"' if beside else line)
    for number, source in enumerate(sorted(sources, key=needs_global_scope)):
        text = f'#include "{source}"'
        lines += (
            [text] if needs_global_scope(source) else [f"namespace file_{number} {{", text, "}"]
        )
        if source.name == "main.cpp":
            name = "spillway-" + source.parent.name.replace("_", "-")
            programs.append(
                f'if (name.starts_with("{name}")) return file_{number}::main(n, words);'
            )
    if programs:
        lines += ["int main(int n, char** words) {  // NOLINT(bugprone-exception-escape)"]
        lines += ["const std::string_view name = program_invocation_short_name;"]
        lines += [*programs, "return 127;", "}"]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(unite([Path(name).resolve() for name in sys.argv[2:]]))
