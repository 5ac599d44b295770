"""Times safetensors' own load of a warm file to the GPU. Usage: load_file.py FILE"""

import statistics
import sys
import time

import torch
from safetensors.torch import load_file


def load_seconds(path):
    torch.cuda.empty_cache()
    start = time.perf_counter()
    load_file(path, device="cuda")
    torch.cuda.synchronize()
    return time.perf_counter() - start


torch.zeros(1, device="cuda")
seconds = statistics.median(load_seconds(sys.argv[1]) for _ in range(3))
print(f"loading: safetensors' load_file takes {seconds:.2f} s")
