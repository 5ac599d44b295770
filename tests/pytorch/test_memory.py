"""What the whole process takes. Each figure is a rise in resident memory."""

import ctypes

import pytest
import torch
from common import MIB, both, growth_of, save_seeded, size_of, tokens
from test_training import trainer_for
from torch import nn
from torch.utils.checkpoint import checkpoint

BUDGET = 8 * MIB


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 10}
    return save_seeded(tmp_path_factory.mktemp("large"), **sizes)  # 92 MiB


def assert_small(model, work):
    ctypes.CDLL(None).malloc_trim(0)  # Or what earlier tests freed would hide the rise.
    assert growth_of(work) < BUDGET + size_of(model) / 2


def test_saving(make_store, folder, tmp_path):
    model = both(make_store(BUDGET), folder)[0]
    assert_small(model, lambda: model.save_pretrained(tmp_path / "out"))
    assert_small(model, lambda: torch.save(model.state_dict(), tmp_path / "out.pt"))
    assert_small(model, lambda: model.double().save_pretrained(tmp_path / "out"))


def test_autocast_keeps_no_copy_of_the_weights(make_store, folder):
    model = both(make_store(BUDGET, swap=False), folder)[0]

    def forward():
        with torch.autocast("cpu", torch.bfloat16):
            return model(tokens(1, 4))

    forward()
    ctypes.CDLL(None).malloc_trim(0)
    assert growth_of(forward) < size_of(model) / 4


def test_trainer_trains_resumes_and_loads_its_best_model(make_store, folder, tmp_path):
    best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2}
    for saved in (None, str(tmp_path / "checkpoint-2")):
        model = both(make_store(BUDGET), folder)[0]
        trainer = trainer_for(model, tmp_path, **best)
        assert_small(model, lambda: trainer.train(saved))  # noqa: B023


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_an_optimizers_temporaries(make_store, options):
    layers = nn.Sequential(*(nn.Linear(256, 256) for _ in range(300)))  # None goes by tiles.
    model = make_store(BUDGET).offload(layers)
    model(torch.ones(1, 256)).sum().backward()
    assert_small(model, torch.optim.AdamW(model.parameters(), **options).step)


def wide_layers(store):
    """80 MiB."""
    pairs = ((store.offload(nn.Linear(512, 512)), nn.Tanh()) for _ in range(80))
    return store.offload(nn.Sequential(*(each for pair in pairs for each in pair)))


@pytest.mark.parametrize("frozen", [False, True])
def test_a_backward_pass_over_many_rows(make_store, frozen):
    model = wide_layers(make_store(BUDGET)).requires_grad_(not frozen)
    assert_small(model, model(torch.ones(512, 512, requires_grad=True)).sum().backward)


def test_what_a_program_computes_for_every_weight(make_store):
    model = wide_layers(make_store(BUDGET))

    def step():
        penalty = sum((each - 0.1).pow(2).sum() + each.norm() for each in model.parameters())
        (model(torch.ones(1, 512)).sum() + penalty).backward()
        for each in model.parameters():
            each.grad = each.grad / 2

    assert_small(model, step)


@pytest.mark.parametrize("how", ["twice", "checkpointed", "returned", "penalty", "slope"])
def test_gradients_that_wait_inside_autograd(make_store, how):
    store = make_store(BUDGET)
    pairs = ((store.offload(nn.Conv1d(160, 160, 3, padding=1)), nn.Tanh()) for _ in range(200))
    model = store.offload(nn.Sequential(*(each for pair in pairs for each in pair)))  # 59 MiB
    weights, x = list(model.parameters()), torch.ones(1, 160, 2, requires_grad=True)
    loss = checkpoint(model, x, use_reentrant=False).sum() if how == "checkpointed" else 0

    def step():
        total = loss + model(x).sum()
        if how == "returned":
            return torch.autograd.grad(total, weights)
        if how == "twice":
            total += model(x).sum()
        elif how == "penalty":
            total += sum(nn.functional.mse_loss(each, each.detach() / 2) for each in weights)
        elif how == "slope":
            total = torch.autograd.grad(total, x, create_graph=True)[0].square().sum()
        return total.backward()

    assert_small(model, step)


def largest_allocation(work):
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    return max(each.cpu_memory_usage for each in profile.events())


def test_an_optimizers_temporaries_stay_off_the_heap(make_store):
    model = make_store("64MiB").offload(nn.Linear(1024, 512))
    model(torch.ones(1, 1024)).sum().backward()
    optimizer = torch.optim.AdamW(model.parameters())
    assert 0 < largest_allocation(optimizer.step) < model.weight.nbytes


@pytest.mark.parametrize("tied", [False, True])
def test_a_large_gradient_is_never_outside_the_budget(make_store, tied):
    model = nn.Sequential(nn.Embedding(50_000, 256), nn.Linear(256, 50_000))
    if tied:
        model[1].weight = model[0].weight
    make_store("64MiB").offload(model)
    loss = model(tokens(4, vocabulary=50_000)).sum()
    assert 0 < largest_allocation(loss.backward) < 8 * MIB


def test_the_gradient_of_a_table_with_every_row_in_use(make_store):
    model = make_store("256MiB").offload(nn.Embedding(4096, 1024))
    loss = model(torch.arange(4096)).sum()
    assert largest_allocation(loss.backward) <= 2 * model.weight.nbytes
