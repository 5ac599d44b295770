"""Trains over MPI's TCP transport between two network namespaces, and cuts the link between them.

Usage: hosts_test.py SPILLWAY_GPT2 DATA_DIR MPIRUN

The ranks' link is a veth pair. mpirun has a second one, so that it is the ranks that notice the cut.
All of it lives in namespaces of this test's own, with no route to anything else.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

GPT2, DATA, MPIRUN = Path(sys.argv[1]).absolute(), Path(sys.argv[2]), sys.argv[3]
TINY = DATA / "conformance" / "tiny_gpt2"
TRAIN = [GPT2, "train", "--json", f"--model={TINY}", f"--batches={TINY / 'batches.json'}"]
TRAIN += ["--budget=unlimited"]
SET_UP = """
mount -t tmpfs none /run
ip netns add second
for link in 1 2; do
  ip link add link$link type veth peer name link$link netns second
  ip address add 192.0.2.$((link * 4 + 1))/30 dev link$link
  ip -n second address add 192.0.2.$((link * 4 + 2))/30 dev link$link
  ip link set link$link up
  ip -n second link set link$link up
done
ip link set lo up
ip -n second link set lo up
"""
LOG_IN = """#!/bin/sh
shift
exec ip netns exec second unshare --uts sh -c "hostname second; $*"
"""
# mpirun would end the other ranks as soon as one failed.
REPORT = """#!/bin/sh
"$@" 2>"$0.$OMPI_COMM_WORLD_RANK.errors"
echo $? >"$0.$OMPI_COMM_WORLD_RANK.status"
while [ "$(ls "$0".*.status | wc -l)" -lt "$OMPI_COMM_WORLD_SIZE" ]; do sleep 0.1; done
"""


class Hosts(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory(dir=".")
        self.addCleanup(scratch.cleanup)
        self.dir = Path(scratch.name).absolute()
        for name, text in {"log_in": LOG_IN, "report": REPORT}.items():
            (self.dir / name).write_text(text)
            (self.dir / name).chmod(0o755)

    def mpirun(self, second_host_ranks):
        settings = {
            "plm_rsh_agent": self.dir / "log_in",
            "pml": "ob1",
            "btl": "self,tcp",
            "btl_tcp_if_include": "link1",
            "oob_tcp_if_include": "link2",
            "mpi_yield_when_idle": 1,
            "odls_base_sigkill_timeout": 0,
        }
        flags = [str(word) for setting in settings.items() for word in ("--mca", *setting)]
        hosts = f"192.0.2.9:2,192.0.2.10:{second_host_ranks}"
        return [MPIRUN, "--allow-run-as-root", "--bind-to", "none", *flags, "--host", hosts]

    def losses(self, launcher, *flags):
        done = subprocess.run([*launcher, *TRAIN, *flags], capture_output=True, text=True)
        self.assertEqual(done.returncode, 0, done.stderr)
        return json.loads(done.stdout)["losses"]

    def test_a_cut_link_ends_every_rank_and_the_run_resumes_on_fewer(self):
        run = self.dir / "run"
        flags = [f"--steps={10**8}", f"--save={run}", "--save-every=2", "--timeout=5"]
        command = [*self.mpirun(2), self.dir / "report", *TRAIN, *flags]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as mpirun:
            try:
                while not list(run.glob("state/checkpoint-*")):
                    self.assertIsNone(mpirun.poll())
                    time.sleep(0.01)
                subprocess.run(["ip", "link", "set", "link1", "down"], check=True)
                mpirun.wait()
            finally:
                mpirun.terminate()
        for rank in range(4):
            self.assertEqual((self.dir / f"report.{rank}.status").read_text(), "1\n")
            errors = (self.dir / f"report.{rank}.errors").read_text()
            self.assertRegex(errors, "spillway-gpt2: .*(timed out|gave up|MPI)")

        subprocess.run(["ip", "link", "set", "link1", "up"], check=True)
        saved = max(int(path.name.split("-")[1]) for path in run.glob("state/checkpoint-*"))
        steps = f"--steps={2 * saved + 3}"
        resumed = self.losses(self.mpirun(1), steps, f"--resume={run}")
        self.assertEqual(len(resumed), 3)
        for loss, alone in zip(resumed, self.losses([], steps)[-3:]):
            self.assertAlmostEqual(loss, alone, delta=1e-3 * alone)


if __name__ == "__main__":
    if "SPILLWAY_IN_NAMESPACES" in os.environ:
        subprocess.run(["sh", "-ec", SET_UP], check=True)
        unittest.main(argv=sys.argv[:1])
    os.environ["PATH"] += ":/usr/sbin"
    os.environ["SPILLWAY_IN_NAMESPACES"] = "1"
    unshare = ["unshare", "--net", "--mount", *(["--map-root-user"] if os.getuid() else [])]
    probe = subprocess.run([*unshare, "sh", "-ec", SET_UP], capture_output=True, text=True)
    version = subprocess.run([MPIRUN, "--version"], capture_output=True, text=True).stdout
    if probe.returncode != 0 or "(Open MPI) 4" not in version:
        print(f"SKIPPED: several hosts need Open MPI 4 and network namespaces {probe.stderr}")
        sys.exit(77)
    sys.exit(subprocess.run([*unshare, sys.executable, "-B", *sys.argv]).returncode)
