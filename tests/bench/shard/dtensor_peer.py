"""PyTorch's DTensor on gloo, doing what bench-collectives does. Usage: python dtensor_peer.py"""

import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh

RANKS = 2
LAYER = [(768,)] * 6 + [(768, 2304), (2304,), (768, 768), (768, 3072), (3072,), (3072, 768)]
SHAPES = [(50257, 768), (1024, 768), (768,), (768,)] + LAYER * 12


def measure(rank: int, folder: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/ranks", rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    terms = [DTensor.from_local(torch.zeros(shape), mesh, [Partial()]) for shape in SHAPES]
    shards = [term.redistribute(mesh, [Shard(0)]) for term in terms]
    for name, tensors, target in (
        ("all-gather", shards, Replicate()),
        ("reduce-scatter", terms, Shard(0)),
    ):
        seconds = []
        for _ in range(7):
            dist.barrier()
            start = time.perf_counter()
            for tensor in tensors:
                tensor.redistribute(mesh, [target]).to_local()
            dist.barrier()
            seconds.append(time.perf_counter() - start)
        if rank == 0:
            print(f"{name:15} DTensor on gloo {statistics.median(seconds) * 1e3:7.1f} ms")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(measure, (scratch,), RANKS)
