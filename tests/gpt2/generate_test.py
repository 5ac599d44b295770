"""Tests of `spillway-gpt2 generate` on tiny_gpt2. Usage: generate_test.py PROGRAM DATA_DIR"""

import json
import os
import random
import re
import shutil
import sys
import tempfile
import unittest
from array import array
from functools import partial
from pathlib import Path

import harness

PROGRAM = sys.argv[1]
TINY = Path(harness.test_data(sys.argv[2])) / "conformance" / "tiny_gpt2"
generate = partial(harness.generate, PROGRAM)


class Generate(unittest.TestCase):
    def setUp(self):
        self.dir = Path(tempfile.mkdtemp(dir="."))
        self.addCleanup(shutil.rmtree, self.dir)
        self.config = json.loads((TINY / "config.json").read_text())

    def logits_and_report(self, model, budget, ids, new_tokens, *flags):
        path = self.dir / "logits.safetensors"
        report = generate(
            model, budget, ids, new_tokens, "--logits", path, "--json", *flags
        ).report()
        shape, values = harness.read_tensors(path)["logits"]
        self.assertEqual(shape, [len(ids), self.config["vocab_size"]])
        return values, report

    def long_model(self, **changes):
        """The same weights without their prefix, and with 300 positions."""
        weights = harness.read_tensors(TINY / "model.safetensors")
        weights = {name.removeprefix("transformer."): item for name, item in weights.items()}
        width, draw = self.config["n_embd"], random.Random(1)
        positions = array("f", (draw.gauss(0, 0.3) for _ in range(300 * width)))
        weights["wpe.weight"] = [300, width], positions
        harness.write_tensors(self.dir / "model.safetensors", weights)
        config = {**self.config, "n_positions": 300, **changes}
        (self.dir / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
        return self.dir

    def assert_refused(self, done, status, *words):
        self.assertEqual((done.status, done.out), (status, ""), done.err)
        for word in words:
            self.assertIn(word, done.err)

    def test_logits_match_pytorch_and_never_change(self):
        _, expected = harness.read_tensors(TINY / "logits.safetensors")["logits"]
        rows = json.loads((TINY / "batches.json").read_text())["logits_input"]
        for row, ids in enumerate(rows):
            logits, _ = self.logits_and_report(TINY, "unlimited", ids, 1)
            theirs = expected[row * len(logits) : (row + 1) * len(logits)]
            self.assertLess(max(abs(a - b) for a, b in zip(logits, theirs, strict=True)), 1e-4)
            for backend in harness.backends(PROGRAM, TINY):
                again, report = self.logits_and_report(
                    TINY, "200 KiB", ids, 1, "--backend", backend
                )
                self.assertEqual(again.tobytes(), logits.tobytes())
                self.assertLessEqual(report["peak_bytes"], 200 * 1024)

    def test_the_cache_gives_what_a_prompt_gives(self):
        model = self.long_model()
        report = generate(model, "unlimited", [5], 299, "--json").report()
        self.assertEqual(len(report["step_seconds"]), 299)
        logits, _ = self.logits_and_report(model, "unlimited", [5, *report["ids"]], 0)
        size = self.config["vocab_size"]
        for position, chosen in enumerate(report["ids"]):
            row = logits[position * size : (position + 1) * size]
            self.assertGreater(row[chosen], max(row) - 1e-4)

    def test_a_long_context_spills_or_is_told_what_would_do(self):
        model = self.long_model()
        expected = generate(model, "unlimited", [5], 299, "--json").report()["ids"]
        refusal = generate(model, "16KiB", [5], 299, "--json")
        self.assert_refused(refusal, 1, "--swap-dir")
        resident, spilling = re.findall(r"\d+KiB", refusal.err)
        for budget, flags in (resident, ()), (spilling, ("--swap-dir", self.dir / "swap")):
            report = generate(model, budget, [5], 299, "--json", *flags).report()
            self.assertEqual(report["ids"], expected)
            self.assertEqual(report["bytes_written"] > 0, bool(flags))
            self.assertLessEqual(report["peak_bytes"], int(budget[:-3]) * 1024)

    def test_without_a_tokenizer_ids_are_streamed_and_a_summary_follows(self):
        timeline = self.dir / "timeline.json"
        ids = generate(TINY, "1MiB", [1, 2], 3, "--json").report()["ids"]
        done = generate(TINY, "1MiB", [1, 2], 3, "--timeline", timeline)
        self.assertEqual(done.out.split(), [str(id) for id in [1, 2, *ids]])
        self.assertRegex(done.err, r"budget 1 MiB, peak .*; read .*, stalled (.|\n)*tokens/s")
        self.assertGreater(len(json.loads(timeline.read_text())["traceEvents"]), 50)

    def test_an_output_never_replaces_an_input_or_a_pipe(self):
        model = self.long_model()
        (self.dir / "tokenizer_config.json").write_text("{}")
        (self.dir / "link").symlink_to("config.json")
        before = {path: path.read_bytes() for path in model.iterdir()}
        for flag in "--logits", "--timeline":
            for path in before:
                self.assert_refused(generate(model, "1M", [1], 1, flag, path), 2, "replace")
            self.assert_refused(generate(model, "1M", [1], 1, flag, model), 2, "folder")
        self.assertEqual({path: path.read_bytes() for path in model.iterdir()}, before)
        os.mkfifo(pipe := self.dir / "pipe")
        self.assert_refused(generate(model, "1M", [1], 1, "--logits", pipe), 1, "plain file")

    def test_a_nan_is_an_error_and_not_a_token(self):
        path = self.long_model() / "model.safetensors"
        weights = harness.read_tensors(path)
        weights["ln_f.bias"][1][0] = float("nan")
        harness.write_tensors(path, weights)
        self.assert_refused(generate(self.dir, "1M", [1], 1), 1, "NaN")

    def test_bad_input_is_refused_with_its_cause(self):
        self.assert_refused(generate(TINY, "lots", [1], 1), 2, "--budget", "'lots'")
        self.assert_refused(generate(TINY, "-h", [1], 1), 2, "--budget", "'-h'")
        self.assert_refused(generate(TINY, "64", [1], 1), 2, "unit")
        self.assert_refused(generate(TINY, "1M", [1, -2], 1), 2, "--ids", "'-2'")
        self.assert_refused(generate(TINY, "1M", [1], "many"), 2, "--new-tokens")
        self.assert_refused(generate(TINY, "1M", [10**6], 1), 1, "vocabulary")
        self.assert_refused(generate(TINY, "1M", [1], 10**6), 1, "positions")
        self.assert_refused(generate(TINY, "1M", "text", 1), 1, "vocab.json")
        self.assert_refused(generate(TINY, "1M", [1], 1, "--logits", "no/such"), 1, "no/such")
        self.assert_refused(generate(self.dir, "1M", [1], 1), 1, "config.json")
        self.assert_refused(generate(self.long_model(n_layer=99), "1M", [1], 1), 1, "no tensor")
        self.assert_refused(generate(self.long_model(n_inner=7), "1M", [1], 1), 1, "c_fc.weight")
        self.assert_refused(generate(self.long_model(n_head=0), "1M", [1], 1), 1, "n_head")
        self.assert_refused(harness.run(PROGRAM, "seed", "--model", self.dir), 1, "already")


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
