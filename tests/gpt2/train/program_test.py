"""Tests of `spillway-gpt2 train` on the tiny model. Usage: program_test.py PROGRAM DATA_DIR"""

import json
import os
import re
import resource
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
import time
import unittest
from array import array
from pathlib import Path

PROGRAM = Path(sys.argv[1]).absolute()
TINY = Path(os.environ.get("SPILLWAY_TEST_DATA", sys.argv[2])) / "conformance" / "tiny_gpt2"
EXPECTED = json.loads((TINY / "expected.json").read_text())
TEXT = "Ærø's café sells 12 crêpes.\n東京 is far.\n" * 3


def read_tensors(path):
    data = path.read_bytes()
    start = 8 + struct.unpack("<Q", data[:8])[0]
    header = json.loads(data[8:start])
    header.pop("__metadata__", None)
    body = data[start:]
    return {name: array("f", body[slice(*e["data_offsets"])]) for name, e in header.items()}


def write_byte_tokenizer(folder):
    """One token for each byte, spelled as GPT-2's files spell them."""
    plain = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in plain]
    vocabulary = {chr(b): b for b in plain} | {chr(256 + i): b for i, b in enumerate(others)}
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    (folder / "merges.txt").write_text("#version: 0.2\n")


class Train(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory(dir=".")
        self.addCleanup(scratch.cleanup)
        self.dir = Path(scratch.name)
        self.model = self.dir / "tiny"
        self.model.mkdir()
        for name in ["config.json", "model.safetensors"]:
            shutil.copyfile(TINY / name, self.model / name)
        write_byte_tokenizer(self.model)
        self.text = self.write("text.txt", TEXT.encode())

    def write(self, name, data):
        (self.dir / name).write_bytes(data)
        return self.dir / name

    def command(self, **flags):
        flags = {"model": self.model, "budget": "unlimited", "steps": 3} | flags
        if "batches" not in flags:
            flags = {"text": self.text, "batch": 2, "tokens": 16} | flags
        flags = {name: value for name, value in flags.items() if value is not None}
        words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        return [PROGRAM, "train", "--json", *words]

    def run_train(self, before=None, **flags):
        command = self.command(**flags)
        return subprocess.run(command, capture_output=True, text=True, preexec_fn=before)

    def train(self, **flags):
        done = self.run_train(**flags)
        self.assertEqual(done.returncode, 0, done.stderr)
        return json.loads(done.stdout)

    def refused(self, words, status=1, **flags):
        done = self.run_train(**flags)
        self.assertEqual((done.returncode, done.stdout), (status, ""), done.stderr)
        self.assertIn(words, done.stderr)
        return done.stderr

    def weights(self, name):
        return (self.dir / name / "model" / "model.safetensors").read_bytes()

    def start_and_wait_for_a_checkpoint(self, stderr=subprocess.DEVNULL, **flags):
        command = self.command(steps=10**8, save=self.dir / "cut", **flags)
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr)
        self.addCleanup(process.stdout.close)
        self.addCleanup(process.wait)
        self.addCleanup(process.kill)
        while not list(self.dir.glob("cut/state/checkpoint-*")):
            self.assertIsNone(process.poll())
            time.sleep(0.002)
        return process

    def check_resumes_exactly(self, steps):
        straight = self.train(steps=steps, save=self.dir / "straight")
        resumed = self.train(steps=steps, resume=self.dir / "cut", save=self.dir / "cut")
        self.assertTrue(0 < len(resumed["losses"]) < steps)
        self.assertEqual(resumed["losses"], straight["losses"][-len(resumed["losses"]) :])
        self.assertEqual(self.weights("cut"), self.weights("straight"))

    def test_losses_norms_and_weights_are_pytorchs(self):
        settings = EXPECTED["optimizer"]
        for name, expected in EXPECTED["runs"].items():
            result = self.train(
                batches=TINY / "batches.json",
                steps=EXPECTED["steps"],
                budget="2MiB",
                swap_dir=self.dir / "swap",
                lr=settings["lr"],
                betas=",".join(map(str, settings["betas"])),
                eps=settings["eps"],
                weight_decay=settings["weight_decay"],
                clip=expected["max_grad_norm"] or 0,
                save=self.dir / name,
            )
            self.assertGreater(result["bytes_written"], 0)
            self.assertLessEqual(result["peak_bytes"], 2 << 20)
            for ours, theirs in [("losses", "losses"), ("gradient_norms", "grad_norms")]:
                for a, b in zip(result[ours], expected[theirs], strict=True):
                    self.assertAlmostEqual(a, b, delta=1e-4)
            weights = read_tensors(self.dir / name / "model" / "model.safetensors")
            final = read_tensors(TINY / expected["final_weights"])
            self.assertEqual(weights.keys(), final.keys())
            for tensor, values in weights.items():
                gaps = [abs(a - b) for a, b in zip(values, final[tensor], strict=True)]
                if tensor.endswith("c_attn.bias"):  # The key's gradient is rounding noise.
                    del gaps[len(gaps) // 3 : 2 * len(gaps) // 3]
                self.assertTrue(all(gap < 1e-4 for gap in gaps), tensor)

    def test_text_is_cut_into_sequences_and_repeats(self):
        ids = list(TEXT.encode()) * 2
        rows = [ids[at : at + 16] for at in range(0, 8 * 32, 16)]
        listed = json.dumps({"train": [rows[at : at + 2] for at in range(0, 16, 2)]})
        batches = self.write("batches.json", listed.encode("utf-8-sig"))
        expected = self.train(batches=batches, steps=8)["losses"]
        for encoding in ["utf-8", "utf-8-sig", "utf-16", "utf-32"]:
            text = self.write("saved.txt", TEXT.replace("\n", "\r\n").encode(encoding))
            self.assertEqual(self.train(text=text, steps=8)["losses"], expected)

    def test_text_that_begins_like_utf_7s_mark_is_utf_8(self):
        self.assertEqual(
            len(self.train(text=self.write("t", f"+/v8 {TEXT}".encode()))["losses"]), 3
        )

    def test_a_resumed_run_is_exact_and_keeps_two_checkpoints(self):
        self.train(steps=5, save=self.dir / "cut", save_every=2)
        self.assertEqual(len(list(self.dir.glob("cut/state/*"))), 2)
        self.check_resumes_exactly(7)
        self.assertEqual(self.train(steps=7, resume=self.dir / "cut")["losses"], [])
        self.refused("already at step 7", steps=6, resume=self.dir / "cut")
        self.train(model=self.dir / "cut" / "model", save=self.dir / "next")

    def test_an_earlier_run_is_never_saved_over(self):
        cut = self.dir / "cut"
        self.train(steps=2, save=cut)
        self.refused("earlier run", save=cut)
        self.refused("not finite", steps=9, resume=cut, save=cut, lr="1e39")
        self.check_resumes_exactly(4)

    def test_a_signal_saves_when_nothing_reads_the_output(self):
        process = self.start_and_wait_for_a_checkpoint(subprocess.STDOUT, save_every=3)
        process.stdout.close()
        process.send_signal(signal.SIGUSR1)
        process.wait()
        self.assertTrue((self.dir / "cut" / "model" / "model.safetensors").exists())

    def test_ctrl_c_saves_and_exits_cleanly(self):
        process = self.start_and_wait_for_a_checkpoint(save_every=3)
        process.send_signal(signal.SIGINT)
        result = json.loads(process.stdout.read())
        self.assertEqual(process.wait(), 0)
        self.train(steps=result["last_step"], save=self.dir / "same")
        self.assertEqual(self.weights("cut"), self.weights("same"))
        self.check_resumes_exactly(result["last_step"] + 2)

    def test_a_second_ctrl_c_ends_it_at_once(self):
        os.mkfifo(self.dir / "unread")  # Opening it holds the program up.
        command = self.command(save=self.dir / "cut", timeline=self.dir / "unread")
        with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
            try:
                while not (self.dir / "cut").exists():
                    self.assertIsNone(process.poll())
                    time.sleep(0.002)
                process.send_signal(signal.SIGINT)
                self.assertTrue(any(b"stopping" in line for line in process.stderr))
                process.send_signal(signal.SIGINT)
                self.assertEqual(process.wait(), -signal.SIGINT)
            finally:
                process.kill()

    def test_a_damaged_checkpoint_stops_a_resume_and_names_the_one_before(self):
        self.train(steps=3, save=self.dir / "cut", save_every=2)
        os.truncate(self.dir / "cut/state/checkpoint-000002/manifest.json", 500)
        self.refused("checkpoint-000001", resume=self.dir / "cut")
        older = self.train(resume=self.dir / "cut/state/checkpoint-000001")["losses"]
        shutil.rmtree(self.dir / "cut/state/checkpoint-000002")
        self.assertEqual(self.train(resume=self.dir / "cut")["losses"], older)
        self.check_resumes_exactly(4)

    def test_a_resume_keeps_the_saved_settings_unless_a_flag_overrides_one(self):
        cut = self.dir / "cut"
        settings = {"lr": 5e-5, "betas": "0.8,0.9", "eps": 1e-6, "weight_decay": 0.3, "clip": 0.5}
        settings |= {"batch": 3, "tokens": 9}
        self.train(steps=2, save=cut, **settings)
        straight = self.train(steps=5, **settings)["losses"][2:]
        bare = {"steps": 5, "resume": cut, "batch": None, "tokens": None}
        self.assertEqual(self.train(**bare)["losses"], straight)
        faster = self.train(**bare, lr=0.01)["losses"]
        self.assertEqual(faster, self.train(**bare | settings | {"lr": 0.01})["losses"])
        self.assertNotEqual(faster, straight)

    def test_a_second_run_in_one_folder_is_refused_before_the_first_has_saved(self):
        os.mkfifo(self.dir / "unread")  # Opening it holds the program up.
        command = self.command(save=self.dir / "cut", timeline=self.dir / "unread")
        with subprocess.Popen(command) as first:
            try:
                while not (self.dir / "cut/model/config.json").exists():
                    self.assertIsNone(first.poll())
                    time.sleep(0.002)
                self.refused("another run", save=self.dir / "cut")
            finally:
                first.kill()
        self.train(save=self.dir / "cut")

    def test_a_run_stored_as_version_1_resumes_to_the_losses_it_gave(self):
        stored = Path(__file__).parents[2] / "checkpoint" / "stored" / "gpt2-version-1"
        losses = self.train(batches=TINY / "batches.json", steps=6, resume=stored)["losses"]
        for ours, then in zip(
            losses, json.loads((stored / "losses.json").read_text()), strict=True
        ):
            self.assertAlmostEqual(ours, then, delta=1e-5)

    def test_resuming_on_another_text_is_noted(self):
        self.train(steps=1, save=self.dir / "cut")
        for text, noted in [(TEXT, False), (TEXT.replace("12", "13"), True), (TEXT + "x", True)]:
            done = self.run_train(resume=self.dir / "cut", text=self.write("other", text.encode()))
            self.assertEqual((done.returncode, "other data" in done.stderr), (0, noted))

    def test_a_killed_run_resumes(self):
        process = self.start_and_wait_for_a_checkpoint(save_every=1)
        process.kill()
        process.wait()
        newest = max(self.dir.glob("cut/state/checkpoint-*/manifest.json"))
        self.check_resumes_exactly(json.loads(newest.read_text())["step"] + 2)

    def test_a_full_disk_is_a_clear_error_and_the_checkpoint_still_loads(self):
        def little_room():
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

        cut = self.dir / "cut"
        self.train(steps=2, save=cut)
        again = {"before": little_room, "steps": 4, "resume": cut, "save": cut}
        self.refused("saving a checkpoint", **again)
        self.refused("file-size limit", budget="768KiB", swap_dir=self.dir / "swap", **again)
        self.check_resumes_exactly(4)

    def test_a_step_that_is_not_finite_is_skipped_aloud(self):
        done = self.run_train(lr=1e30)
        self.assertEqual(json.loads(done.stdout)["skipped_steps"], [2, 3])
        self.assertIn("step 2 is skipped", done.stderr)

    def test_a_budget_that_is_too_small_names_ones_that_do(self):
        resident, spilling = re.findall(r"\d+[KM]iB", self.refused("too small", budget="80KiB"))
        expected = self.train()["losses"]
        self.assertEqual(self.train(budget=resident)["losses"], expected)
        self.assertEqual(self.train(budget=spilling, swap_dir=self.dir / "s")["losses"], expected)

    def test_bad_input_is_refused_with_its_cause(self):
        for data in [b"", b"\xef\xbb\xbf", b" \r\n" * 40]:
            self.refused("empty", text=self.write("bad", data))
        self.refused("it has 5 tokens", text=self.write("bad", b"short"))
        self.refused("No such file", text=self.dir / "absent")
        self.refused("folder", text=self.dir)
        self.refused("positions", tokens=4096)
        self.refused("--betas", status=2, betas="0.9")
        self.refused("--batches has", status=2, batches=TINY / "batches.json", batch=5)
        self.refused("there is none", resume=self.dir / "absent")
        self.refused("Not a directory", save=self.text / "under-a-file")
        for data, words in [
            (b"{", "not JSON"),
            (b"[]", '"train"'),
            (b'{"train": []}', "list of steps"),
            (b'{"train": [[1, 2]]}', "train[0][0] must be a list"),
            (b'{"train": [[[1, 2], [3]]]}', "train[0][1] has 1"),
            (b'{"train": [[[1, -2]]]}', "holds -2"),
            (b'{"train": [[[1]]]}', "at least 2"),
            (b'{"train": [[[1, 99999]]]}', "token 99999"),
        ]:
            self.refused(words, batches=self.write("bad", data))


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
