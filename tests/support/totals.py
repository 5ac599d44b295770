"""Counts the cases of a `meson test` run, and lists the skipped. Usage: totals.py BUILD_DIR

A case that prints a line that starts with SKIPPED counts as skipped, even if the rest of it passes.
"""

import json
import re
import sys
from pathlib import Path

# The summaries of Catch2 and of unittest. Any other program is one case.
CASES = re.compile(r"assertions? in (\d+) test case|^test cases: +(\d+)|^Ran (\d+) test", re.M)


def count(result):
    """The cases that passed and failed, and the reason of each that was skipped."""
    output = result.get("stdout", "") + result.get("stderr", "")
    reasons = sorted(set(re.findall(r"SKIPPED: .*", output)))
    if result["result"] == "SKIP":
        return 0, 0, [f"{reasons[0] if reasons else 'SKIPPED:'} [{result['name']}]"]
    if result["result"] != "OK":
        return 0, 1, []
    by_case = {re.sub(r".* \[", "", reason): reason for reason in reasons}
    summary = CASES.search(output)
    cases = int(summary[summary.lastindex]) if summary else 1
    return max(cases - len(by_case), 0), 0, list(by_case.values())


if __name__ == "__main__":
    log = Path(sys.argv[1], "meson-logs/testlog.json").read_text(encoding="utf-8")
    passed, failed, skipped = zip(*(count(json.loads(line)) for line in log.splitlines()))
    skipped = [reason for reasons in skipped for reason in reasons]
    print(*skipped, f"{sum(passed)} passed, {sum(failed)} failed, {len(skipped)} skipped", sep="\n")
