"""PyTorch on gloo, doing what bench-tensors does. Usage: python tensors_peer.py small|large|gpt2"""

import json
import os
import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh
from torch.distributed.utils import _recursive_to, _sync_module_states

RANKS = 2
LAYER = [(768,)] * 6 + [(768, 2304), (2304,), (768, 768), (768, 3072), (3072,), (3072, 768)]
SHAPES = {
    "small": [(32, 32)] * 1000,
    "large": [(4096, 4096)] * 4,
    "gpt2": [(50257, 768), (1024, 768), (768,), (768,)] + LAYER * 12,
}
DDP_BUCKET_BYTES = 250 << 20


def calls(shapes):
    mesh = init_device_mesh("cpu", (RANKS,))
    tensors = [torch.zeros(shape) for shape in shapes]
    model = torch.nn.ModuleList(torch.nn.Module() for _ in tensors)
    for layer, tensor in zip(model, tensors, strict=True):
        layer.weight = torch.nn.Parameter(tensor)
    tree = [{"weight": tensor} for tensor in tensors]
    terms = [DTensor.from_local(tensor, mesh, [Partial()]) for tensor in tensors]
    replicas = [DTensor.from_local(tensor, mesh, [Replicate()]) for tensor in tensors]
    rows = [replica.redistribute(mesh, [Shard(0)]) for replica in replicas]

    def redistribute(sources, target):
        def call():
            for source in sources:
                source.redistribute(mesh, [target]).to_local()

        return call

    # With no second device, a move is the walk and then a copy of each tensor.
    def walk():
        return _recursive_to(tree, torch.device("cpu"), False)

    return {
        "rows to whole": redistribute(rows, Replicate()),
        "terms to rows": redistribute(terms, Shard(0)),
        "terms to whole": redistribute(terms, Replicate()),
        "rows to columns": redistribute(rows, Shard(-1)),
        "whole to columns": redistribute(replicas, Shard(-1)),
        "sync_module_states": lambda: _sync_module_states(
            model, dist.group.WORLD, DDP_BUCKET_BYTES, 0, ()
        ),
        "state_dict": model.state_dict,
        "recursive_to, in place": walk,
        "recursive_to, copying": lambda: [layer["weight"].clone() for layer in walk()[0]],
    }


def measure(rank: int, folder: str, model: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/ranks", rank=rank, world_size=RANKS)
    figures = {}
    for name, call in calls(SHAPES[model]).items():
        seconds = []
        for _ in range(4):
            dist.barrier()
            start = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - start)
        slowest = torch.tensor(statistics.median(seconds[1:]))
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        figures[name] = slowest.item() * 1e3
    if rank == 0:
        print(json.dumps(figures), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(measure, (scratch, sys.argv[1]), RANKS)
