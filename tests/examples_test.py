"""The small programs, and the README's code. Usage: examples_test.py SOURCE_DIR PROGRAM..."""

import json
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

SOURCE = Path(sys.argv[1])
PROGRAMS = {Path(path).name: path for path in sys.argv[2:]}


def run(name, *words):
    command = [PROGRAMS[name], *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


class Examples(unittest.TestCase):
    def test_the_readme_shows_the_stream_example(self):
        shown = re.search(r"```cpp\n(.*?)```", (SOURCE / "README.md").read_text(), re.S).group(1)
        self.assertIn(
            "".join(shown.split()),
            "".join((SOURCE / "examples/stream/main.cpp").read_text().split()),
        )
        sums = re.findall(
            r"sum (\S+),",
            run("spillway-stream", SOURCE / "tests/data/conformance/tiny_gpt2").stdout,
        )
        self.assertEqual(sums, sums[:1] * 3)
        self.assertNotEqual(float(sums[0]), 0)

    def test_experts_give_the_same_result_from_fewer_reads_than_lru(self):
        flags = "--swap-dir", ".", "--width", 64, "--tokens", 200
        ours, lru = (
            json.loads(run("spillway-moe", *flags, *more).stdout) for more in ([], ["--lru"])
        )
        self.assertEqual(ours["result"], lru["result"])
        self.assertLess(ours["bytes_read_per_token"], lru["bytes_read_per_token"])

    def test_a_server_gives_the_same_replies_under_any_budget(self):
        flags = "--swap-dir", ".", "--tokens", 10, "--budget"
        tight, roomy = (
            json.loads(run("spillway-serve", *flags, budget).stdout) for budget in ("1536K", "1G")
        )
        self.assertEqual(tight["results"], roomy["results"])
        self.assertEqual(len(set(tight["results"])), 6)
        self.assertLessEqual(tight["peak_bytes"], 1536 << 10)
        self.assertLessEqual(tight["used_bytes_when_halved"], 768 << 10)
        self.assertGreater(tight["models"]["main/"]["bytes_read"], 0)
        self.assertEqual(tight["models"]["second/"]["tokens"], 30)

    def test_an_engine_multiplies_by_quantised_blocks_within_its_budget(self):
        with tempfile.TemporaryDirectory(dir=".") as folder:
            *values, peak = run("spillway-engine", Path(folder, "model")).stdout.splitlines()
            self.assertEqual(values, [f"x[{place}] = {2**place}" for place in (8, 16, 24)])
            self.assertLessEqual(int(peak.split()[1]), 4 << 20)
            self.assertEqual(run("spillway-engine", Path(folder, "model")).returncode, 2)

    def test_tune_prints_a_link_that_the_planner_takes(self):
        with tempfile.TemporaryDirectory(dir=".") as folder:
            report = json.loads(run("spillway-tune", folder, "--json", "--seconds", 1).stdout)
            self.assertEqual(list(Path(folder).iterdir()), [])
            self.assertIn(report["backend"], ("io_uring", "threads"))
            self.assertGreaterEqual(
                report["options"]["in_flight_bytes"], report["options"]["request_bytes"]
            )
            trace = Path(folder, "trace.json")
            tensors = [{"name": name, "bytes": 10**6} for name in "ab"]
            ops = [{"name": "op", "seconds": 0, "peak_bytes": 0, "reads": [i]} for i in (0, 1)]
            trace.write_text(
                json.dumps(
                    {
                        "format": "spillway-trace/1",
                        "link": report["link"],
                        "tensors": tensors,
                        "ops": ops,
                    }
                )
            )
            self.assertGreater(
                json.loads(run("spillway-plan", trace, "--budget", 10**6).stdout)["step_seconds"], 0
            )
        refusal = run("spillway-tune", "no/such")
        self.assertEqual(refusal.returncode, 1)
        self.assertIn("no/such", refusal.stderr)


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
