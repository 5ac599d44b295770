"""Checks that PyTorch's distributed checkpoint reads what four ranks of spillway save."""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

OPEN_MPI_FLAGS = (
    "--oversubscribe --allow-run-as-root --mca pml ob1 --mca btl self,vader "
    "--mca oob_tcp_if_include lo"
)


def save(program, folder):
    version = subprocess.run(["mpirun", "--version"], capture_output=True, text=True).stdout
    flags = OPEN_MPI_FLAGS.split() if "Open MPI" in version else []
    command = ["mpirun", *flags, "-n", "4", program, "[for-pytorch]"]
    subprocess.run(command, cwd=folder, check=True, timeout=120, stdout=subprocess.DEVNULL)
    return folder / "assorted" / "checkpoint-000001"


def load(folder):
    """Over NaNs, since PyTorch leaves what no shard covers as it was."""
    reader = dcp.HuggingFaceStorageReader(str(folder))
    state = {
        name: torch.full(tensor.size, math.nan, dtype=tensor.properties.dtype)
        for name, tensor in reader.read_metadata().state_dict_metadata.items()
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(folder)), no_dist=True)
    return state


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help="a build folder, with MPI")
    parser.add_argument("--dir", type=Path, required=True, help="a scratch folder")
    arguments = parser.parse_args()
    arguments.dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arguments.dir) as scratch:
        folder = save(arguments.build.resolve() / "tests/checkpoint/test-sharded", Path(scratch))
        listed = json.loads((folder / "manifest.json").read_text())["tensors"]
        state = load(folder)
    if not listed or state.keys() != listed.keys():
        sys.exit(f"PyTorch found {sorted(state)}, but {sorted(listed)} were saved")
    for name, tensor in listed.items():
        counting = torch.arange(math.prod(tensor["shape"]), dtype=torch.float32)
        if not torch.equal(state[name], counting.reshape(tensor["shape"])):
            sys.exit(f"PyTorch read '{name}' as {state[name]}")
    print(f"PyTorch read all {len(listed)} tensors exactly")


if __name__ == "__main__":
    main()
