"""Both commands on GPT-2 folders as people save them. Usage: files_test.py PROGRAM DATA_DIR"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import unittest
from array import array
from pathlib import Path

import harness

PROGRAM = Path(sys.argv[1]).absolute()
TINY = Path(harness.test_data(sys.argv[2])) / "conformance" / "tiny_gpt2"
EMBEDDING, HEAD = "transformer.wte.weight", "lm_head.weight"


class Files(unittest.TestCase):
    def setUp(self):
        self.dir = Path(tempfile.mkdtemp(dir="."))
        self.addCleanup(shutil.rmtree, self.dir)
        self.weights = harness.read_tensors(TINY / "model.safetensors")

    def model(self, weights, dtype="F32", **changes):
        folder = Path(tempfile.mkdtemp(dir=self.dir))
        harness.write_tensors(folder / "model.safetensors", weights, dtype)
        config = json.loads((TINY / "config.json").read_text()) | changes
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    def results(self, *model, **changes):
        """Logits, losses, and the logits of what training exports."""
        folder = self.model(*model, **changes)

        def logits(weights):
            path = folder / "logits"
            harness.generate(
                PROGRAM, weights, "2MiB", [5, 9], 2, "--json", "--logits", path
            ).report()
            return path.read_bytes()

        flags = "--model", folder, "--budget", "16MiB", "--batches", TINY / "batches.json"
        done = harness.run(PROGRAM, "train", *flags, "--steps", 2, "--save", folder / "t", "--json")
        return logits(folder), done.report()["losses"], logits(folder / "t" / "model")

    def test_a_tied_pair_may_be_saved_under_either_name_or_both(self):
        expected = self.results(self.weights)
        self.weights[HEAD] = self.weights[EMBEDDING]
        self.assertEqual(self.results(self.weights), expected)
        del self.weights[EMBEDDING]
        self.assertEqual(self.results(self.weights), expected)

    def test_a_head_that_differs_is_used(self):
        shape, values = self.weights[EMBEDDING]
        self.weights[HEAD] = shape, values[:-1] + array("f", [3])
        self.assertEqual(
            self.results(self.weights), self.results(self.weights, tie_word_embeddings=False)
        )

    def test_16_bit_weights_give_what_their_values_give(self):
        self.weights[HEAD] = self.weights.pop(EMBEDDING)
        exact = {
            name: (shape, array("f", (max(-127, min(127, round(64 * x))) / 64 for x in values)))
            for name, (shape, values) in self.weights.items()
        }
        expected = self.results(exact)
        for dtype in "BF16", "F16":
            self.assertEqual(self.results(exact, dtype), expected)

    def test_layers_that_are_left_out_are_noted(self):
        for changes, noted in [({}, False), ({"n_layer": 1}, True)]:
            done = harness.generate(PROGRAM, self.model(self.weights, **changes), "2MiB", [1], 1)
            self.assertEqual((done.status, "more layers" in done.err), (0, noted))

    def test_an_unreadable_config_is_not_called_invalid(self):
        folder = self.model(self.weights)
        folder.chmod(0o755)
        (folder / "config.json").chmod(0)
        words = ["generate", "--model", ".", "--budget", "2MiB", "--ids", "1", "--new-tokens", "1"]
        # The root reads anything, unless it gives up that right.
        plain = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.getuid() == 0)
        done = subprocess.run([*plain, PROGRAM, *words], cwd=folder, capture_output=True, text=True)
        self.assertIn("config.json': Permission denied", done.stderr)

    def test_what_is_printed_to_a_closed_stream_stays_out_of_the_timeline(self):
        flags = "--model", TINY, "--budget", "16MiB", "--batches", TINY / "batches.json"
        words = PROGRAM, "train", *flags, "--steps", "1", "--timeline", self.dir / "timeline"
        for closing, status in ("2>&-", 0), (">&-", 1):
            done = subprocess.run(
                ["sh", "-c", f'"$@" {closing}', "sh", *words], capture_output=True
            )
            self.assertEqual(done.returncode, status)
            self.assertTrue(json.loads((self.dir / "timeline").read_text()))

    def test_a_value_is_never_taken_from_the_next_flag_or_patched_up(self):
        start = "generate", "--model", TINY, "--budget", "2MiB", "--new-tokens", 1
        for words in (
            "--prompt --json",
            "--prompt= --json",
            "--ids 1 --ids 2",
            "--ids 1,,2",
            "--ids 1,",
        ):
            self.assertEqual(harness.run(PROGRAM, *start, *words.split()).status, 2, words)


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
