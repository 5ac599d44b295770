"""DeepSpeed writes a tensor file, spillway copies it, and DeepSpeed reads the copy."""

import argparse
import subprocess
from pathlib import Path

import torch
from deepspeed.ops.op_builder import AsyncIOBuilder
from deepspeed_swap import ALIGNMENT, make_swapper


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--build", "--dir"):
        parser.add_argument(name, type=Path, required=True)
    args = parser.parse_args()
    handle = AsyncIOBuilder().load(verbose=False).aio_handle()
    for count in (1, ALIGNMENT, 1_000_003):
        theirs, ours = (args.dir / f"{name}-{count}.swp" for name in ("theirs", "ours"))
        values = torch.randn(count).half()
        buffer = handle.new_cpu_locked_tensor(count + -count % ALIGNMENT, values)
        swapper = make_swapper(handle)
        swapper.add_buffers([buffer])
        swapper.swap_out_tensors([values], [str(theirs)])
        swapper.release_buffers()
        program = args.build / "tests/bench/swap/deepspeed-files"
        sizes = f"--count={count}", f"--alignment={ALIGNMENT}"
        subprocess.run([program, theirs, ours, *sizes], check=True)
        assert ours.stat().st_size == theirs.stat().st_size
        buffer.zero_()
        assert handle.async_pread(buffer, str(ours), 0) == 0 and handle.wait() == 1
        assert buffer[:count].equal(values)
    print("DeepSpeed and spillway read each other's tensor files")


if __name__ == "__main__":
    main()
