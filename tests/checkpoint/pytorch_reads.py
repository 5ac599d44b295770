"""Checks that read_with_pytorch.py, the conformance suite's reader, reads what four ranks save."""

import argparse
import hashlib
import json
import math
import subprocess
import sys
import tempfile
from array import array
from pathlib import Path

OPEN_MPI_FLAGS = (
    "--oversubscribe --allow-run-as-root --mca pml ob1 --mca btl self,vader "
    "--mca oob_tcp_if_include lo"
)


def save(program, folder):
    version = subprocess.run(["mpirun", "--version"], capture_output=True, text=True).stdout
    flags = OPEN_MPI_FLAGS.split() if "Open MPI" in version else []
    command = ["mpirun", *flags, "-n", "4", program, "[for-pytorch]"]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return folder / "assorted" / "checkpoint-000001"


def read_with_pytorch(folder):
    command = [sys.executable, Path(__file__).with_name("read_with_pytorch.py"), folder]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["tensors"]


def counting(name, shape):
    """What read_with_pytorch.py prints for a tensor that counts from 0."""
    digest = hashlib.sha256(array("f", range(math.prod(shape)))).hexdigest()
    return {"name": name, "dtype": "F32", "shape": shape, "sha256": digest}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help="a build folder, with MPI")
    parser.add_argument("--dir", type=Path, required=True, help="a scratch folder")
    arguments = parser.parse_args()
    arguments.dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arguments.dir) as scratch:
        folder = save(arguments.build.resolve() / "tests/test-all", Path(scratch))
        listed = json.loads((folder / "manifest.json").read_text())["tensors"]
        found = read_with_pytorch(folder)
    saved = [counting(name, tensor["shape"]) for name, tensor in sorted(listed.items())]
    if not saved or found != saved:
        sys.exit(f"PyTorch read {found}, but {saved} were saved")
    print(f"PyTorch read all {len(listed)} tensors exactly")


if __name__ == "__main__":
    main()
