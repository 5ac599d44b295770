"""Seeded models, and comparing bits."""

from pathlib import Path

import torch
import transformers
from spillway import Stored
from torch import nn
from torch.utils._pytree import tree_leaves

KIB = 1 << 10
MIB = 1 << 20


def tensors_of(value):
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]


def assert_same(got, expected):
    """The same types, shapes and bits, in any nest of containers."""
    got, expected = tensors_of(got), tensors_of(expected)
    assert len(got) == len(expected) > 0
    for index, pair in enumerate(zip(got, expected)):
        a, b = (each.plain() if isinstance(each, Stored) else each.detach() for each in pair)
        assert (a.dtype, a.shape) == (b.dtype, b.shape), index
        bits = [each.cpu().contiguous().flatten().clone().view(torch.uint8) for each in (a, b)]
        assert torch.equal(*bits), f"tensor {index} differs by {(a - b).abs().max()}"


def all_stored(tensors):
    tensors = list(tensors)
    return bool(tensors) and all(isinstance(each, Stored) for each in tensors)


def size_of(model):
    return sum(each.nbytes for each in model.parameters())


def tokens(*shape, vocabulary=500, seed=1):
    return torch.randint(3, vocabulary, shape, generator=torch.Generator().manual_seed(seed))


def noise(*shape, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def mlp(width=128, layers=24):
    """1.5 MiB by default."""
    torch.manual_seed(0)
    return nn.Sequential(*(m for _ in range(layers) for m in (nn.Linear(width, width), nn.Tanh())))


SMALL = {
    "vocab_size": 500,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def save_seeded(folder, kind="llama", auto="AutoModelForCausalLM", dtype=None, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL | settings)
    getattr(transformers, auto).from_config(config, dtype=dtype).save_pretrained(folder)
    return folder


def both(store, folder, cls=transformers.AutoModelForCausalLM, **options):
    """The stored model and the resident one."""
    torch.manual_seed(0)
    stored = store.from_pretrained(cls, folder, **options)
    torch.manual_seed(0)
    resident = cls.from_pretrained(folder, **options)
    # A mapped file leaves weights unaligned, and some kernels' sums depend on the address.
    for part in getattr(resident, "components", {"": resident}).values():
        for each in part.parameters() if isinstance(part, nn.Module) else ():
            each.data = each.data.clone()
    return stored, resident


def growth_of(work):
    """The most that this process's resident memory rises during `work()`."""

    def status(field):
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(field)) * KIB

    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    work()
    return status("VmHWM") - before
