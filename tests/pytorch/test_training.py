"""The resident run's losses and weights."""

import copy
import pickle
from functools import partial

import peft
import pytest
import spillway
import torch
import transformers as hf
from common import KIB, all_stored, assert_same, both, mlp, noise, save_seeded, tokens
from spillway import Stored
from torch import nn, optim


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_seeded(tmp_path_factory.mktemp("llama"), tie_word_embeddings=True)


def train(model, optimizer, steps=3, micro_batches=1, autocast=False):
    torch.manual_seed(2)
    seen = []
    for step in range(steps):
        for part in range(micro_batches):
            ids = tokens(4, 24, seed=10 * step + part)
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                loss = model.train()(ids, labels=ids, use_cache=False).loss
            loss.backward()
            seen.append(loss)
        seen.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5))
        optimizer.step()
        optimizer.zero_grad()
    return seen, model.state_dict()


def check(store, models, make_optimizer=optim.AdamW, **options):
    optimizers = [make_optimizer([p for p in m.parameters() if p.requires_grad]) for m in models]
    assert_same(*(train(m, o, **options) for m, o in zip(models, optimizers)))
    state = [value for each in optimizers[0].state.values() for value in each.values()]
    assert all_stored(each for each in state if torch.is_tensor(each) and each.dim())
    stats = store.stats()
    assert stats["peak_bytes"] <= stats["budget_bytes"] < stats["bytes_written"]


OPTIMIZERS = {
    "AdamW": optim.AdamW,
    "AdamW, fused": partial(optim.AdamW, fused=True, amsgrad=True),
    "AdamW, foreach": partial(optim.AdamW, foreach=True),
    "SGD": partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "SGD, fused": partial(optim.SGD, lr=0.1, momentum=0.9, fused=True),
    "Adafactor": optim.Adafactor,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers(make_store, folder, name):
    store = make_store(512 * KIB)
    check(store, both(store, folder), OPTIMIZERS[name])


ALL = [name for name in optim.__all__ if name[0].isupper() and name not in ("Optimizer",)]


@pytest.mark.parametrize("name", ALL)
def test_every_optimizer_of_torch(make_store, name):
    def run(model):
        optimizer = getattr(optim, name)(model.parameters(), lr=0.01)

        def closure():
            optimizer.zero_grad()
            loss = model(tokens(16)).square().mean()
            loss.backward()
            return loss

        return [optimizer.step(closure) for _ in range(3)], model.state_dict()

    torch.manual_seed(0)
    sparse = name == "SparseAdam"
    layers = [] if sparse else [nn.Linear(48, 48, bias=False) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(500, 48, sparse=sparse), *layers)
    assert_same(run(make_store(512 * KIB).offload(copy.deepcopy(model))), run(model))


@pytest.mark.parametrize("options", [{"micro_batches": 3}, {"autocast": True}], ids=str)
def test_accumulation_and_autocast(make_store, folder, options):
    store = make_store(512 * KIB)
    check(store, both(store, folder), **options)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(make_store, folder, reentrant):
    store = make_store(512 * KIB)
    models = both(store, folder, attention_dropout=0.1)
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    check(store, models)


AFTER_A_STEP = {
    "the rate changes": lambda model, optimizer: optimizer.param_groups[0]["lr"].mul_(9),
    "gradients are zeroed": lambda model, optimizer: optimizer.zero_grad(set_to_none=False),
    "another step": lambda model, optimizer: optimizer.step(),
    "a copy": lambda model, optimizer: copy.deepcopy(model).state_dict(),
    "a save": lambda model, optimizer: pickle.loads(pickle.dumps(optimizer.state_dict())),
    "rows": lambda model, optimizer: model.get_input_embeddings()(tokens(5)),
    "an overwrite": lambda model, optimizer: model.lm_head.weight.data.zero_(),
    "a cast": lambda model, optimizer: model.bfloat16(),
}


@pytest.mark.parametrize("name", AFTER_A_STEP)
def test_a_fused_update_that_is_put_off_is_not_seen_to_be(make_store, folder, name):
    results = []
    for model in both(make_store("1MiB"), folder):
        optimizer = optim.AdamW(model.parameters(), lr=torch.tensor(0.01), fused=True)
        model(tokens(2, 8), labels=tokens(2, 8)).loss.backward()
        optimizer.step()
        seen = AFTER_A_STEP[name](model, optimizer)
        results.append((seen, optimizer.state_dict(), model.state_dict()))
    assert_same(*results)


def test_a_fused_update_goes_on_after_a_failure(make_store):
    store, results = make_store("1MiB"), []
    models = store.offload(mlp(512, 1)), mlp(512, 1)
    for model in models:
        model[0].weight.grad = noise(512, 512)
        if model is models[0]:
            model[0].weight.grad = torch.zeros_like(model[0].weight).copy_(model[0].weight.grad)
        optimizer = optim.AdamW(model.parameters(), fused=True)
        optimizer.step()
        results.append((model[0].weight, optimizer.state_dict()))
    # Nothing but a lease can leave the update without room.
    hog = store.offload(nn.ParameterList([noise(225, 1024)]))[0]._place.lease()
    with pytest.raises(spillway.OverBudget):
        results[0][0].plain()
    del hog
    assert_same(*results)


def test_a_weight_that_is_kept_in_memory_makes_way(make_store):
    store = make_store("4MiB")
    small, large = store.offload(nn.Linear(448, 448)), store.offload(nn.Linear(940, 940))
    small(noise(448)).sum().backward()
    optim.AdamW(small.parameters(), fused=True).step()
    before = small(noise(448))
    assert large(noise(940)).shape == (940,)
    assert_same(small(noise(448)), before)


def test_experts_train(make_store, tmp_path):
    store = make_store("1MiB")
    folder = save_seeded(tmp_path / "m", "mixtral", num_local_experts=4, num_hidden_layers=3)
    check(store, both(store, folder))


def with_lora(model, **options):
    torch.manual_seed(3)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", **options))


@pytest.mark.parametrize("options", [{}, {"use_dora": True}], ids=str)
def test_lora(make_store, folder, tmp_path, options):
    source = (folder / "model.safetensors").read_bytes()
    store = make_store(512 * KIB)
    models = [with_lora(each, **options) for each in both(store, folder)]
    check(store, models)
    models[0].save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(both(store, folder)[0], tmp_path / "adapter")
    assert_same(loaded(tokens(1, 5)).logits, models[1].eval()(tokens(1, 5)).logits)
    merged = [model.merge_and_unload() for model in models]
    assert_same(*[(model(tokens(1, 5)).logits, model.state_dict()) for model in merged])
    assert all_stored(merged[0].parameters())
    assert (folder / "model.safetensors").read_bytes() == source


def test_swapping_adapters(make_store, folder):
    outputs = []
    stored, resident = both(make_store(512 * KIB), folder)
    for base in (stored, resident):
        model = with_lora(base, init_lora_weights=False)
        first = model(tokens(1, 5)).logits
        config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        model.add_adapter("other", config)
        model.set_adapter("other")
        model.delete_adapter("default")
        outputs.append((first, model(tokens(1, 5)).logits))
    assert_same(*outputs)
    assert all_stored(stored.parameters())


def trainer_for(model, folder, **options):
    data = [{"input_ids": ids, "labels": ids} for ids in tokens(16, 12)]
    arguments = hf.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_steps=4,
        save_steps=2,
        logging_steps=1,
        learning_rate=1e-3,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
        **options,
    )
    return hf.Trainer(model, arguments, train_dataset=data, eval_dataset=data[:2])


def logged(trainer):
    steps = [each for each in trainer.state.log_history if "loss" in each]
    return [(each["loss"], each["grad_norm"]) for each in steps]


@pytest.mark.parametrize("prepare", [lambda model: model, with_lora], ids=["full", "lora"])
def test_trainer_resumes(make_store, folder, tmp_path, prepare):
    store = make_store(512 * KIB)
    stored, resident = map(prepare, both(store, folder))
    best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2}
    trainers = [
        trainer_for(stored, tmp_path / "a", dataloader_num_workers=1, **best),
        trainer_for(resident, tmp_path / "b", dataloader_num_workers=1, **best),
        trainer_for(prepare(both(store, folder)[0]), tmp_path / "a", **best),
    ]
    trainers[0].train()
    trainers[1].train()
    trainers[2].train(str(tmp_path / "a/checkpoint-2"))
    for trainer in trainers[::2]:
        assert logged(trainer) == logged(trainers[1])
        assert_same(trainer.model.state_dict(), resident.state_dict())
        assert all_stored(each["exp_avg"] for each in trainer.optimizer.state.values())
    assert_same(*(torch.load(tmp_path / run / "checkpoint-4/optimizer.pt") for run in "ab"))


def test_an_optimizer_made_before_offloading_and_a_thawed_weight(make_store):
    results = []
    for prepare in (make_store().offload, lambda model: model):
        model = mlp(layers=3).requires_grad_(False)
        optimizer = optim.Adam(model.parameters())
        prepare(model).requires_grad_(True)(noise(2, 128)).sum().backward()
        optimizer.step()
        results.append([(p, p.grad) for p in model.parameters()])
    assert_same(*results)
    assert isinstance(results[0][0][1], Stored)


@pytest.mark.parametrize("micro_batches", [1, 3])
def test_training_follows_a_plan(make_store, folder, micro_batches):
    store = make_store("1MiB")
    model = with_lora(both(store, folder)[0])
    optimizer = optim.AdamW(model.parameters(), fused=True)
    train(model, optimizer, 5, micro_batches)
    before = store.stats()
    train(model, optimizer, 2, micro_batches)
    after = store.stats()
    assert after["steps"] == before["steps"] + 2
    assert after["off_plan_accesses"] == before["off_plan_accesses"]
    assert after["prefetches"] > before["prefetches"]


@pytest.mark.parametrize("name", ["AdamW", "AdamW, foreach", "SGD", "Adafactor"])
def test_weights_that_are_neither_small_nor_tiled(make_store, name):
    models = make_store("20MiB").offload(mlp(513, layers=3)), mlp(513, layers=3)
    for model in models:
        optimizer = OPTIMIZERS[name](model.parameters())
        for step in range(2):
            model(noise(3, 513, seed=step)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_same(*(each.state_dict() for each in models))


PARAMETRIZATIONS = {
    "weight_norm": nn.utils.parametrizations.weight_norm,
    "spectral_norm": nn.utils.parametrizations.spectral_norm,
    "orthogonal": nn.utils.parametrizations.orthogonal,
    "tanh": lambda layer: nn.utils.parametrize.register_parametrization(layer, "weight", nn.Tanh()),
}


@pytest.mark.parametrize("name", PARAMETRIZATIONS)
def test_a_parametrization_comes_and_goes(make_store, name):
    results = []
    for prepare in (make_store().offload, lambda model: model):
        model = prepare(mlp(layers=2))
        model[0].weight = nn.Parameter(model[0].weight)
        PARAMETRIZATIONS[name](model[2])
        model(noise(2, 128)).sum().backward()
        optim.SGD(model.parameters(), lr=0.1).step()
        nn.utils.parametrize.remove_parametrizations(model[2], "weight")
        results.append((model(noise(2, 128)), list(model.parameters())))
    assert_same(*results)
    assert all_stored(results[0][1])
