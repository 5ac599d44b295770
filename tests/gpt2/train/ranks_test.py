"""Tests of the programs that run on many ranks.

Usage: ranks_test.py SPILLWAY_GPT2 SPILLWAY_FSDP_TP DATA_DIR MPIRUN [FLAGS...]
"""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

GPT2, FSDP_TP = (Path(name).absolute() for name in sys.argv[1:3])
TINY = Path(os.environ.get("SPILLWAY_TEST_DATA", sys.argv[3])) / "conformance" / "tiny_gpt2"
MPIRUN = sys.argv[4:]
EXPECTED = json.loads((TINY / "expected.json").read_text())
TRAIN = [GPT2, "train", "--json"]
DEFAULTS = {
    "model": TINY,
    "batches": TINY / "batches.json",
    "budget": "unlimited",
    "steps": 10,
    "lr": EXPECTED["optimizer"]["lr"],
    "betas": "{},{}".format(*EXPECTED["optimizer"]["betas"]),
    "eps": EXPECTED["optimizer"]["eps"],
    "weight_decay": EXPECTED["optimizer"]["weight_decay"],
    "clip": EXPECTED["runs"]["adamw_clipped"]["max_grad_norm"],
}


def command_line(ranks, command, flags):
    words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    return [*([*MPIRUN, "-n", str(ranks)] if ranks else []), *command, *words]


class Ranks(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory(dir=".")
        self.addCleanup(scratch.cleanup)
        self.dir = Path(scratch.name)

    def launch(self, ranks, command, flags, fails=False):
        done = subprocess.run(command_line(ranks, command, flags), capture_output=True, text=True)
        self.assertEqual(done.returncode != 0, fails, done.stderr)
        return done

    def train(self, ranks, fails=False, **flags):
        done = self.launch(ranks, TRAIN, DEFAULTS | flags, fails)
        return done.stderr if fails else json.loads(done.stdout)

    def assert_close(self, values, expected):
        self.assertEqual(len(values), len(expected))
        for value, wanted in zip(values, expected):
            self.assertAlmostEqual(value, wanted, delta=1e-5 * abs(wanted))

    def test_losses_match_pytorch_whatever_the_budget(self):
        expected = EXPECTED["runs"]["adamw_clipped"]
        swapped = 0
        for ranks in [2, 3, 4]:
            with self.subTest(ranks=ranks):
                roomy = self.train(ranks, save=self.dir / f"roomy{ranks}")
                self.assert_close(roomy["losses"], expected["losses"])
                self.assert_close(roomy["gradient_norms"], expected["grad_norms"])
                refusal = self.train(ranks, fails=True, budget="64KiB", swap_dir=self.dir)
                least = re.search(r"--budget (\w+) would do", refusal)[1]
                tight = self.train(
                    ranks, budget=least, swap_dir=self.dir, save=self.dir / f"tight{ranks}"
                )
                swapped += tight["bytes_written"] > 0
                self.assertEqual(tight["losses"], roomy["losses"])
                weights = [
                    self.dir / run / "model/model.safetensors"
                    for run in [f"roomy{ranks}", f"tight{ranks}"]
                ]
                self.assertEqual(weights[0].read_bytes(), weights[1].read_bytes())
        # This model's tensors are so small that the least budget may hold them all.
        self.assertGreaterEqual(swapped, 2)

    def test_resuming(self):
        whole = self.train(4, steps=6)["losses"]
        self.train(4, steps=3, save=self.dir)
        self.assertEqual(self.train(4, steps=6, resume=self.dir)["losses"], whole[3:])
        for ranks in [3, None]:
            self.assert_close(self.train(ranks, steps=6, resume=self.dir)["losses"], whole[3:])
        next((self.dir / "state").glob("*/shard-00004-*")).unlink()
        self.assertIn("shard-00004", self.train(2, fails=True, resume=self.dir))

    def test_an_error_that_all_ranks_have_is_shown_once(self):
        done = self.launch(3, TRAIN, DEFAULTS | {"betas": 0.9}, fails=True)
        self.assertEqual((done.returncode, done.stderr.count("usage:")), (2, 1))
        errors = self.train(3, fails=True, model=self.dir / "absent")
        self.assertEqual(errors.count("spillway-gpt2: "), 1)

    def test_help_is_shown_once(self):
        self.assertEqual(self.launch(3, [GPT2, "--help"], {}).stdout.count("usage:"), 1)

    def test_a_usage_error_of_one_rank_is_shown(self):
        first = command_line(1, TRAIN, DEFAULTS)
        second = command_line(None, TRAIN, DEFAULTS | {"betas": 0.9})
        done = self.launch(None, [*first, ":", "-n", "1", *second], {}, fails=True)
        self.assertEqual(done.stderr.count("--betas takes"), 1)

    def test_sigusr1_to_mpirun_saves_and_stops(self):
        cut = self.dir / "cut"
        command = command_line(3, TRAIN, DEFAULTS | {"steps": 10**8, "save": cut, "save_every": 1})
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as mpirun:
            try:
                while not list(cut.glob("state/checkpoint-*")):
                    self.assertIsNone(mpirun.poll())
                    time.sleep(0.01)
                mpirun.send_signal(signal.SIGUSR1)
                output, errors = mpirun.communicate()
            finally:
                mpirun.terminate()
        self.assertEqual((mpirun.returncode, errors.count(b"stopping after")), (0, 1), errors)
        steps = json.loads(output)["last_step"]
        self.assertTrue((cut / "model/model.safetensors").exists())
        resumed = self.train(3, steps=steps + 1, resume=cut)["losses"]
        self.assertEqual(resumed, self.train(3, steps=steps + 1)["losses"][-1:])

    def test_ranks_with_fewer_sequences_or_none(self):
        steps = json.loads((TINY / "batches.json").read_text())["train"]
        for sequences, ranks in [(2, 3), (65, 2)]:  # 33 sequences are a pass more than 32.
            path = self.dir / "batches.json"
            path.write_text(json.dumps({"train": [(step * 3)[:sequences] for step in steps]}))
            runs = [self.train(count, batches=path, steps=2) for count in [ranks, None]]
            for field in ["losses", "gradient_norms"]:
                self.assert_close(runs[0][field], runs[1][field])

    def test_an_mlp_saved_on_2x2_resumes_on_3x1(self):
        def losses(ranks, **flags):
            lines = self.launch(ranks, [FSDP_TP], flags).stdout.splitlines()
            return [float(line.split()[-1]) for line in lines]

        whole = losses(1, steps=20, dir=self.dir / "whole")
        self.assertLess(whole[-1], 0.8 * whole[0])
        first = losses(4, tp=2, steps=10, dir=self.dir / "cut")
        self.assert_close(first + losses(3, steps=20, dir=self.dir / "cut"), whole)


if __name__ == "__main__":
    unittest.main(argv=[sys.argv[0], *os.environ.get("SPILLWAY_ONLY", "").split()])
