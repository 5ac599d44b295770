"""The resident model's bits on a GPU. Models are seeded, so nothing is downloaded."""

import copy
import os

import pytest
import spillway
import torch
import transformers as hf
from common import MIB, all_stored, assert_same, both, mlp, noise, save_seeded, size_of, tokens
from torch import nn

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")

DEVICE_BUDGET = 16 * MIB
SIZES = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 6}  # 56 MiB


@pytest.fixture(autouse=True)
def deterministic():
    """Or two resident runs would differ too."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_seeded(tmp_path_factory.mktemp("llama"), tie_word_embeddings=True, **SIZES)


@pytest.fixture
def store(make_store):
    return make_store("16MiB", device="cuda", device_budget=DEVICE_BUDGET)


def on_gpu(store, folder, **options):
    stored, resident = both(store, folder, attn_implementation="eager", **options)
    assert all_stored(stored.parameters()) and stored.device == store.device
    return stored, resident.to(store.device)


def assert_streamed(store):
    stats = store.stats()
    assert stats["device_peak_bytes"] <= DEVICE_BUDGET < stats["bytes_to_device"]
    assert stats["peak_bytes"] <= stats["budget_bytes"]


def generate(model):
    options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    out = model.generate(tokens(2, 6).to(model.device), max_new_tokens=6, **options)
    return out.sequences, out.logits


def train(model, optimizer, autocast=False, steps=3):
    losses = []
    for step in range(steps):
        for part in range(2):
            ids = tokens(4, 24, seed=10 * step + part).to(model.device)
            with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
                losses.append(model.train()(ids, labels=ids, use_cache=False).loss)
            losses[-1].backward()
        losses.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=False))
        optimizer.step()
        optimizer.zero_grad()
    return losses, model.state_dict()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_generating(store, folder, dtype):
    stored, resident = on_gpu(store, folder, dtype=dtype)
    assert store.stats()["bytes_read"] == 0
    assert_same(generate(stored), generate(resident))
    assert_streamed(store)


def test_pytorch_allocates_no_weights(store, folder):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model = store.from_pretrained(hf.AutoModelForCausalLM, folder)
    assert torch.cuda.max_memory_allocated() - before < size_of(model) / 8


def test_experts(store, tmp_path):
    sizes = SIZES | {"intermediate_size": 256, "num_hidden_layers": 3, "num_local_experts": 8}
    folder = save_seeded(tmp_path / "m", "mixtral", **sizes)
    assert_same(*map(generate, on_gpu(store, folder, experts_implementation="eager")))
    assert_streamed(store)


def test_the_current_stream_orders_the_leases(store):
    stored, resident = store.offload(mlp(512, 32)), mlp(512, 32).to(store.device)
    x = noise(64, 512).to(store.device)
    with torch.no_grad():
        expected = resident(x)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(1 << 28)  # Every lease ends before its kernel has begun.
            got = [stored(x) for _ in range(3)]
        torch.cuda.synchronize()
    assert_same(got, [expected] * 3)
    assert_streamed(store)


@pytest.mark.parametrize(
    "name, options, autocast",
    [
        ("AdamW", {"fused": True}, False),
        ("AdamW", {"foreach": True}, True),
        ("SGD", {"momentum": 0.9, "foreach": False}, False),
    ],
)
def test_training(store, folder, name, options, autocast):
    models = on_gpu(store, folder)
    optimizers = [getattr(torch.optim, name)(each.parameters(), **options) for each in models]
    assert_same(*(train(*pair, autocast) for pair in zip(models, optimizers)))
    state = [value for each in optimizers[0].state.values() for value in each.values()]
    assert all_stored(each for each in state if each.dim())
    assert_streamed(store)


def test_the_backward_thread_follows_the_plan(store):
    model, x = store.offload(mlp(512, 32)), noise(2, 512).to(store.device)
    optimizer = torch.optim.SGD(model.parameters(), foreach=False)
    for _ in range(5):
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert store.stats()["plans"] > 0 and store.stats()["prefetches"] > 0


def test_copies_and_saves(store, folder, tmp_path):
    stored, resident = on_gpu(store, folder)
    with torch.no_grad():
        for model in (stored, resident):
            for each in list(model.parameters())[::2]:
                each.mul_(1.5)
    stored.save_pretrained(tmp_path / "out")
    torch.save(stored.state_dict(), tmp_path / "out.pt")
    for got in (
        hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict(),
        torch.load(tmp_path / "out.pt"),
        copy.deepcopy(stored).state_dict(),
        stored.cpu().state_dict(),
    ):
        assert_same(got, resident.state_dict())


def test_a_weight_larger_than_the_device_budget(store):
    layer = store.offload(nn.Linear(2048, 4096))
    with pytest.raises(spillway.OverBudget, match="weight"):
        layer(noise(1, 2048).to(store.device))
