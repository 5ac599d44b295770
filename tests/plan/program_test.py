"""Tests of spillway-plan, judged by referee.py. Usage: program_test.py PROGRAM DATA_DIR"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import unittest
from html.parser import HTMLParser
from pathlib import Path

import referee

PROGRAM = sys.argv[1]
TRACES = Path(os.environ.get("SPILLWAY_TEST_DATA", sys.argv[2])) / "planner" / "traces"
HOSTILE = '<script>alert("x")</script> & <img src=x>'
SMALL = {
    "format": "spillway-trace/1",
    "budget_bytes": 300,
    "link": [[100, 1.0], [200, 1.5]],
    "tensors": [{"name": HOSTILE, "bytes": 100}, {"name": "b", "bytes": 200}],
    "ops": [
        {"name": "f", "seconds": 2.0, "peak_bytes": 0, "reads": [0]},
        {"name": "g", "seconds": 1.0, "peak_bytes": 100, "reads": [1]},
    ],
}


def run(*words, text=None):
    command = [PROGRAM, *map(str, words)]
    return subprocess.run(command, input=text, capture_output=True, text=True, check=False)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data)


class Suite(unittest.TestCase):
    def scored(self, *options):
        """Each case with its step time. The referee raises if a plan is not valid."""
        for name, cases in json.loads((TRACES / "expected.json").read_text()).items():
            trace = referee.load_trace(TRACES / name)
            for case in cases:
                result = run(TRACES / name, "--budget", case["budget_bytes"], *options)
                self.assertEqual(result.returncode, 0, result.stderr)
                plan = json.loads(result.stdout)
                score = referee.score(trace, plan, case["budget_bytes"])
                self.assertEqual(plan["peak_bytes"], score["peak_bytes"], name)
                self.assertAlmostEqual(plan["step_seconds"] / score["step_seconds"], 1, 4, name)
                yield case, score["step_seconds"]

    def test_joint_plans_are_close_to_the_bound_and_beat_deepspeed(self):
        scored = list(self.scored())
        to_bound = [step / case["lower_bound_seconds"] for case, step in scored]
        speedups = [case["deepspeed_seconds"] / step for case, step in scored]
        self.assertLessEqual(statistics.geometric_mean(to_bound), 1.035)
        self.assertGreaterEqual(statistics.geometric_mean(speedups), 1.23)
        self.assertGreaterEqual(min(speedups), 1 / 1.01)

    def test_deepcompile_plans_are_valid(self):
        for case, step in self.scored("--strategy", "deepcompile"):
            self.assertGreaterEqual(step, case["lower_bound_seconds"] * (1 - 1e-6))


class CommandLine(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        self.trace = self.folder / "trace.json"
        self.trace.write_text(json.dumps(SMALL))

    def assert_refused(self, result, status, *words):
        self.assertEqual((result.returncode, result.stdout), (status, ""))
        for word in words:
            self.assertIn(word, result.stderr)

    def test_the_budget_comes_from_the_trace_or_the_option(self):
        self.assertEqual(json.loads(run(self.trace).stdout)["step_seconds"], 4)
        piped = run("-", "--budget=1 KiB", text=json.dumps(SMALL))
        self.assertEqual(json.loads(piped.stdout)["step_seconds"], 3)

    def test_the_timeline_covers_one_step(self):
        run(self.trace, "--timeline", self.folder / "t.json")
        events = json.loads((self.folder / "t.json").read_text())["traceEvents"]
        busy = [event["dur"] for event in events if event.get("cat") in ("compute", "stall")]
        self.assertEqual(sum(busy), 4e6)

    def test_the_report_stands_alone_and_names_stay_text(self):
        run(self.trace, "--report", self.folder / "r.html")
        page = Page((self.folder / "r.html").read_text(encoding="utf-8"))
        self.assertEqual(page.tags.count("svg"), 2)
        self.assertFalse({"script", "img", "link"} & set(page.tags))
        self.assertIn(HOSTILE, page.texts)

    def test_an_empty_step_has_a_report(self):
        empty = json.dumps({**SMALL, "ops": []})
        self.assertEqual(run("-", "--report", self.folder / "r.html", text=empty).returncode, 0)
        self.assertNotIn("nan", (self.folder / "r.html").read_text(encoding="utf-8"))

    def test_outputs_that_are_one_file_are_refused(self):
        out, link = self.folder / "o", self.folder / "link"
        link.symlink_to("o")
        for other in (out, f"{self.folder}/./o", link):
            self.assert_refused(run(self.trace, "--timeline", out, "--report", other), 2, "both")
        self.assertFalse(out.exists())
        with out.open("w") as plan, self.trace.open() as trace:
            for words in ([self.trace, "--report", link], ["-", "--report", self.trace]):
                streams = {"stdin": trace, "stdout": plan, "stderr": subprocess.DEVNULL}
                done = subprocess.run([PROGRAM, *words], check=False, **streams)
                self.assertEqual(done.returncode, 2)
        self.assertEqual(json.loads(self.trace.read_text()), SMALL)
        dropped = run(self.trace, "--timeline", os.devnull, "--report", os.devnull)
        self.assertEqual(dropped.returncode, 0)

    def test_a_write_link_alone_is_used(self):
        half = json.dumps({**SMALL, "link": None, "write_link": SMALL["link"]})
        self.assertEqual(json.loads(run("-", text=half).stdout)["step_seconds"], 4)

    def test_mistakes_are_named(self):
        self.assert_refused(run(self.trace, "--budget", 299), 1, "op 1 ('g')", "300 bytes")
        self.assert_refused(run(self.trace, "--budget", "lots"), 2, "'lots'")
        self.assert_refused(run("--report", "--budget=300", self.trace), 2, "needs a value")
        self.assert_refused(run(self.trace, "--budget"), 2, "--budget", "missing")
        self.assert_refused(run(self.trace, "--report", "--bugdet=1G"), 2, "needs a value")
        self.assert_refused(run(self.trace, "--budget", 300, "--report="), 2, "--report", "missing")
        self.assert_refused(run(self.trace, "--strategy", "best"), 2, "'best'", "deepcompile")
        self.assert_refused(run(self.trace, "--timeline", self.trace), 2, "replace an input")
        self.assert_refused(run(self.trace, "--report", self.folder / "no/r.html"), 1, "no/r.html")
        self.assert_refused(run(self.folder / "absent.json"), 1, "absent.json")
        self.assert_refused(run(self.folder), 1, "directory")
        self.assert_refused(run(), 2, "usage")
        self.assert_refused(run("-", text=json.dumps({**SMALL, "link": None})), 1, "link")
        self.assert_refused(run("-", text=json.dumps({**SMALL, "budget_bytes": 0})), 2, "300")


if __name__ == "__main__":
    unittest.main(argv=[sys.argv[0], *os.environ.get("SPILLWAY_ONLY", "").split()])
