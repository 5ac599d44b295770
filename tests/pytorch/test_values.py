"""Whatever copies, converts, edits, saves or loads a weight gets the right values."""

import copy
import io
import json
import pickle
from functools import partial

import pytest
import safetensors.torch
import spillway
import torch
import transformers as hf
from common import KIB, all_stored, assert_same, both, mlp, noise, save_seeded, tokens
from torch import nn


@pytest.fixture
def folder(tmp_path):
    return save_seeded(tmp_path / "llama", tie_word_embeddings=True, num_hidden_layers=4)


def results(model):
    with torch.no_grad():
        return model(tokens(1, 5)).logits, model.state_dict()


def nudge(model):
    with torch.no_grad():
        for each in list(model.parameters())[::2]:
            each.mul_(1.5)


@pytest.mark.parametrize("zipped", [True, False])
def test_torch_save(make_store, folder, zipped):
    stored, resident = both(make_store(256 * KIB, swap=False), folder)
    file = io.BytesIO()
    torch.save(stored.state_dict(), file, _use_new_zipfile_serialization=zipped)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=zipped)
    assert_same(loaded, resident.state_dict())
    assert all(type(each) is torch.Tensor for each in loaded.values())
    assert loaded["lm_head.weight"].data_ptr() == loaded["model.embed_tokens.weight"].data_ptr()


def test_pickling_a_module(make_store):
    stored = make_store(256 * KIB).offload(mlp())
    loaded = pickle.loads(pickle.dumps(stored))
    assert_same(loaded(noise(2, 128)), mlp()(noise(2, 128)))
    assert type(loaded[0].weight) is nn.Parameter


@pytest.mark.parametrize("shard", ["50GB", "100KB"])
def test_saving_over_the_source(make_store, folder, shard):
    stored, resident = both(make_store(256 * KIB), folder)
    resident = copy.deepcopy(resident)
    for _ in range(2):
        nudge(stored), nudge(resident)
        stored.save_pretrained(
            folder / "shards" if shard != "50GB" else folder, max_shard_size=shard
        )
        assert_same(results(stored), results(resident))
        saved_in = folder / "shards" if shard != "50GB" else folder
        assert_same(results(hf.AutoModelForCausalLM.from_pretrained(saved_in)), results(resident))
        assert_same(results(copy.deepcopy(stored)), results(resident))
        stored = both(make_store(256 * KIB), saved_in)[0]


def test_fused_experts_in_small_shards(make_store, tmp_path):
    folder = save_seeded(tmp_path / "m", "mixtral", num_local_experts=8, num_hidden_layers=2)
    stored, resident = both(make_store(256 * KIB), folder)
    nudge(stored), nudge(resident)
    stored.save_pretrained(tmp_path / "out", max_shard_size="100KB")
    names = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())["weight_map"]
    assert set(names) == set(safetensors.torch.load_file(folder / "model.safetensors"))
    assert_same(
        results(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out")), results(resident)
    )


def test_bin_checkpoint(make_store, folder):
    resident = copy.deepcopy(hf.AutoModelForCausalLM.from_pretrained(folder))
    (folder / "model.safetensors").unlink()
    torch.save(resident.state_dict(), folder / "pytorch_model.bin")
    store = make_store(256 * KIB, swap=False)
    stored = store.from_pretrained(hf.AutoModelForCausalLM, folder)
    assert store.stats()["bytes_read"] == 0 and all_stored(stored.parameters())
    torch.save(stored.state_dict(), folder / "pytorch_model.bin")
    assert_same(results(stored), results(resident))
    assert_same(torch.load(folder / "pytorch_model.bin"), resident.state_dict())

    torch.save(stored.state_dict(), folder / "old", _use_new_zipfile_serialization=False)
    (folder / "old").replace(folder / "pytorch_model.bin")
    with pytest.raises(spillway.Unsupported, match=r"\.bin"):
        store.from_pretrained(hf.AutoModelForCausalLM, folder)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("source_is_stored", [False, True])
def test_load_state_dict(make_store, source_is_stored, assign):
    store = make_store(256 * KIB)
    target, source, expected = store.offload(mlp()), mlp(), mlp()
    nudge(source), nudge(expected)
    target.load_state_dict(
        (store.offload(source) if source_is_stored else source).state_dict(), assign=assign
    )
    assert_same(target(noise(2, 128)), expected(noise(2, 128)))
    assert all_stored(target.parameters())
    plain = mlp()
    plain.load_state_dict(target.state_dict())
    assert_same(plain.state_dict(), expected.state_dict())


def test_a_deep_copy_is_independent(make_store, folder):
    stored, resident = both(make_store(256 * KIB), folder)
    twin, snapshot = copy.deepcopy(stored), copy.deepcopy(stored.state_dict())
    nudge(stored)
    assert_same(results(twin), results(resident))
    nudge(twin), nudge(twin)
    assert_same(snapshot, resident.state_dict())
    nudge(resident)
    assert_same(results(stored), results(resident))
    assert all_stored(twin.parameters()) and twin.lm_head.weight is twin.model.embed_tokens.weight


def test_a_moving_average(make_store):
    states = []
    for model in (make_store(256 * KIB).offload(mlp()), mlp()):
        rule = torch.optim.swa_utils.get_ema_multi_avg_fn(0.9)
        average = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=rule)
        for _ in range(3):
            nudge(model)
            average.update_parameters(model)
        states.append((average(noise(2, 128)), average.state_dict()))
    assert_same(*states)


@pytest.mark.parametrize("swap", [False, True])
def test_casts(make_store, folder, swap):
    store = make_store(512 * KIB, swap)
    models = both(store, folder, dtype=torch.bfloat16)
    assert store.stats()["bytes_read"] == 0
    assert_same(*map(results, models))
    assert_same(*(results(model.to(torch.float64)) for model in models))
    assert all_stored(models[0].parameters())


def test_mixed_types(make_store, tmp_path):
    settings = {"d_model": 64, "d_ff": 128, "num_layers": 2, "num_heads": 2}
    hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=500, **settings)).save_pretrained(
        tmp_path / "m"
    )
    store = make_store(512 * KIB)
    models = both(store, tmp_path / "m", hf.AutoModelForSeq2SeqLM, dtype=torch.float16)
    assert {each.dtype for each in models[0].parameters()} == {torch.float16, torch.float32}
    for model in models:
        model.table = nn.Parameter(torch.arange(9) + (1 << 60), requires_grad=False)
    store.offload(models[0])
    assert_same(*(model.state_dict() for model in models))
    assert_same(*(model.bfloat16().state_dict() for model in models))


@pytest.mark.parametrize("swap", [False, True])
def test_weights_that_the_file_lacks(make_store, folder, swap):
    cls = hf.AutoModelForSequenceClassification
    assert_same(*map(results, both(make_store(256 * KIB, swap), folder, cls, num_labels=3)))


@pytest.mark.parametrize("tied", [False, True])
def test_adding_tokens(make_store, tmp_path, tied):
    folder = save_seeded(tmp_path / "m", tie_word_embeddings=tied)
    models = both(make_store(512 * KIB), folder)
    for model in models:
        torch.manual_seed(0)
        model.resize_token_embeddings(503)
    assert_same(*map(results, models))
    assert all_stored(models[0].parameters())


def test_assigning_data(make_store):
    outputs = []
    for model in (make_store(256 * KIB).offload(mlp()), mlp()):
        kept, plain = noise(128, 128), nn.Parameter(torch.empty(0))
        model[0].weight.data = kept
        model[2].weight.data = model[2].weight.data * 2
        model[4].weight.data = model[6].weight.data
        plain.data = model[8].weight.data
        before = model(noise(2, 128))
        kept.add_(1), model[6].weight.data.neg_(), plain.data[3].zero_()
        outputs.append((before, model(noise(2, 128)), plain, model.state_dict()))
    assert_same(*outputs)


def test_any_tensor_takes_stored_data(make_store):
    outputs = []
    for model in (make_store(256 * KIB).offload(mlp(layers=2)), mlp(layers=2)):
        weight, average, alias = model[0].weight, noise(128, 128), torch.empty(0)
        model.register_buffer("mask", torch.ones(128, 128))
        x = noise(128, 128).requires_grad_()
        activation = 2 * x
        for _ in range(2):
            average.data = 0.9 * average.data + 0.1 * weight.data
        model.mask.data = (weight.abs() > 0.03).float()
        alias.data, activation.data = weight.data, weight.data.sign()
        weight.data.mul_(model.mask)
        activation.square().sum().backward()
        outputs.append((average, alias, x.grad, model.state_dict()))
    assert_same(*outputs)


def test_a_tensor_that_autograd_holds_takes_a_copy_of_stored_data(make_store):
    weight = make_store(256 * KIB).offload(mlp(layers=1))[0].weight
    plain = nn.Parameter(noise(128, 128))
    plain.sum().backward()
    with pytest.raises(spillway.Unsupported, match="assign a clone"):
        plain.grad.data = weight.data
    plain.grad.data = plain.grad.data + weight.data.clone()
    assert_same(plain.grad.sum(), (1 + weight.plain()).sum())


def test_offloading_twice(make_store):
    store, encoder = make_store("4MiB"), mlp()
    first = store.offload(nn.Sequential(encoder, nn.ReLU()))
    used = store.stats()["used_bytes"]
    second = store.offload(store.offload(nn.Sequential(encoder, nn.Sigmoid())))
    assert store.stats()["used_bytes"] == used
    x = noise(2, 128)
    assert_same((first(x), second(x)), (mlp()(x).relu(), mlp()(x).sigmoid()))
    with pytest.raises(spillway.Unsupported, match="another store"):
        make_store().offload(encoder)


def test_parameters_that_share_memory(make_store):
    flat = noise(64)
    module = make_store().offload(nn.ParameterList([flat[:48], flat[16:]]))
    module[0].data.zero_()
    assert_same(module[1], torch.cat([torch.zeros(32), noise(64)[48:]]))


EDITS = {
    "view": lambda w: w[3:9, ::2].add_(1),
    "itself": lambda w: w.add_(w),
    "other rows": lambda w: w[:100].copy_(w[100:200]),
    "mask": lambda w: w.masked_fill_(w > 0, 2),
    "index": lambda w: w.index_put_((torch.tensor([1, 5]),), torch.tensor(7.0)),
    "broadcast": lambda w: w.copy_(torch.arange(77)),
    "transposed": lambda w: w.copy_(noise(77, 300).t()),
    "fill": lambda w: w[1:].fill_(3),
    "bits": lambda w: w.view(torch.int16).bitwise_and_(0x7F00),
    "out": lambda w: torch.mul(noise(300, 77), 2, out=w),
    "random": lambda w: w.normal_(generator=torch.Generator().manual_seed(0)),
    "shape": lambda w: w.t_().unsqueeze_(0).mul_(2),
    "copy first": lambda w: (w.t().contiguous(), torch.cat([w, w], 1), w.double(), w.zero_()),
    "rows": lambda w: (w[torch.tensor([[-1, 4], [4, 0]])], w.index_select(0, torch.tensor([2]))),
    "like": lambda w: (torch.full_like(w, -0.0), torch.ones_like(w), w.new_zeros(3)),
    "unsafe": lambda w: (
        w.unsafe_chunk(2)[1].mul_(2),
        w.unsafe_split_with_sizes([1, 299])[0].zero_(),
    ),
    "by strides": lambda w: (
        nn.functional.gelu(w.t()),
        2.5 ** w.t(),
        w.t().masked_fill(w.t() > 0, 0).sum(0),
        (w.t() / 3).sum(0),
    ),
    "scalar first": lambda w: torch._foreach_pow(2.0, [w, w[0]]),
    "format": lambda w: torch.tensor(float(f"{w[0, 0]:.3f}")),
    "python": lambda w: (torch.tensor(w.tolist()), torch.tensor(w.numpy()), copy.copy(w)),
}


@pytest.mark.parametrize("name", EDITS)
def test_ops(make_store, name):
    stored = make_store(256 * KIB).offload(nn.ParameterList([noise(300, 77)]))[0].detach()
    plain = noise(300, 77)
    assert_same((EDITS[name](stored), stored), (EDITS[name](plain), plain))


MIRRORS = {
    "write": lambda w: w.conj().mul_(1 + 2j),
    "write a part": lambda w: w.mH[3:9].copy_(noise(6, 300) * 1j),
    "negated": lambda w: w.conj().imag.add_(1),
    "real part": lambda w: w.conj().real.zero_(),
    "twice": lambda w: w.conj().conj()[0].fill_(1j),
    "onto itself": lambda w: w.copy_(w.conj()),
    "out": lambda w: torch.mul(w, w, out=w.conj()),
    "sees a later edit": lambda w: (w.conj(), w.conj().imag, w.mul_(3j)),
    "product": lambda w: (w.mH @ w, torch.vdot(w[0], w[1].conj()), w.conj().sum()),
    "python": lambda w: (
        torch.tensor(w.conj().numpy(force=True)),
        torch.tensor(complex(f"{w.conj()[1, 1]:.3f}")),
    ),
    "copies": lambda w: (copy.deepcopy(w.conj()), pickle.loads(pickle.dumps(w.conj())), w.zero_()),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", MIRRORS)
def test_conjugate_views(make_store, name, mode):
    plain = torch.complex(noise(300, 77), noise(300, 77, seed=2))
    stored = make_store(512 * KIB).offload(nn.ParameterList([plain.clone()]))[0].detach()
    with mode():
        assert_same((MIRRORS[name](stored), stored), (MIRRORS[name](plain), plain))


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [1 << 20, 1_000_003])
def test_tiles_keep_the_bits(make_store, threads, dtype, size):
    def run(w):
        w.grad = noise(size, seed=2).to(dtype)
        torch.optim.AdamW([w], fused=True).step()
        with torch.no_grad():
            return w.lerp_(w.grad, 0.3).add_(w.grad, alpha=0.3).sigmoid().pow(1.7), w.sigmoid_()

    plain = nn.Parameter(noise(size).to(dtype))
    stored = make_store("8MiB").offload(nn.ParameterList([copy.deepcopy(plain)]))[0]
    torch.set_num_threads(threads)
    try:
        assert_same(run(stored), run(plain))
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("make", [nn.Embedding, nn.EmbeddingBag])
def test_a_table_larger_than_the_budget(make_store, make):
    store, plain = make_store(256 * KIB), make(20_000, 64)
    stored, ids = store.offload(copy.deepcopy(plain)), tokens(3, 5, vocabulary=20_000)
    for model in (stored, plain):
        model(ids).square().sum().backward()
        torch.optim.Adam(model.parameters()).step()
    before = store.stats()["bytes_read"]
    assert_same(stored(ids), plain(ids))
    assert store.stats()["bytes_read"] - before <= 15 * 256
    assert_same(stored.weight, plain.weight)
    with pytest.raises(IndexError):
        stored(torch.tensor([[20_000]]))


TABLES = {
    "sparse, SGD": (nn.Embedding, {"sparse": True}, partial(torch.optim.SGD, lr=0.3)),
    "sparse, Adam": (nn.Embedding, {"sparse": True}, torch.optim.SparseAdam),
    "sparse, Adagrad": (nn.EmbeddingBag, {"sparse": True}, torch.optim.Adagrad),
    "max_norm": (nn.Embedding, {"max_norm": 8.0}, torch.optim.Adam),
    "Rprop": (nn.Embedding, {}, torch.optim.Rprop),
    "Adamax over lists": (nn.Embedding, {}, partial(torch.optim.Adamax, foreach=True)),
    "padding": (nn.EmbeddingBag, {"padding_idx": 5}, torch.optim.Adam),
    "unused padding": (nn.EmbeddingBag, {"padding_idx": -1, "mode": "sum"}, torch.optim.Adam),
    "maxima": (nn.EmbeddingBag, {"mode": "max"}, torch.optim.Adam),
}


@pytest.mark.parametrize("name", TABLES)
def test_the_options_of_a_table_larger_than_the_budget(make_store, name):
    make, options, make_optimizer = TABLES[name]
    plain = make(5000, 67, **options)
    models, outs = (make_store(256 * KIB).offload(copy.deepcopy(plain)), plain), ([], [])
    bags = (torch.tensor([0, 7, 7, 30]),) if make is nn.EmbeddingBag else ()
    for model, seen in zip(models, outs):
        optimizer = make_optimizer(model.parameters())
        for seed in range(3):
            ids = torch.cat([tokens(40, vocabulary=n, seed=seed) for n in (12, 4999)])
            seen.append(model(ids, *bags))
            seen[-1].square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_same((outs[0], models[0].weight), (outs[1], plain.weight))


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "SparseAdam"])
@pytest.mark.parametrize("ids", [[], [3, 3]])
@pytest.mark.parametrize("make", [nn.Embedding, nn.EmbeddingBag])
def test_a_batch_that_uses_no_row_of_a_large_table(make_store, make, ids, name):
    plain = make(5000, 64, sparse=True, padding_idx=3, max_norm=1.0)
    bags = (torch.tensor([0]),) if make is nn.EmbeddingBag else ()
    outputs = []
    for model in (make_store(256 * KIB).offload(copy.deepcopy(plain)), plain):
        out = model(torch.tensor(ids, dtype=torch.long), *bags)
        out.sum().backward()
        getattr(torch.optim, name)(model.parameters()).step()
        outputs.append((out, model.weight))
    assert_same(*outputs)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad, torch.inference_mode])
@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_nested_input(make_store, mode):
    x = torch.nested.nested_tensor([noise(2, 128), noise(5, 128)])
    stored, plain = make_store().offload(mlp(layers=2)), mlp(layers=2)
    with mode():
        assert_same(stored(x).unbind(), plain(x).unbind())


@pytest.mark.parametrize("kind", ["recurrent", "parametrized"])
def test_a_copy_runs_its_own_weights(make_store, kind):
    outputs = []
    for prepare in (make_store().offload, lambda model: model):
        torch.manual_seed(0)
        normed = nn.utils.parametrizations.weight_norm(nn.Linear(16, 16))
        model = prepare(nn.LSTM(16, 16) if kind == "recurrent" else nn.Sequential(normed))
        twins = [copy.deepcopy(model)]
        if kind == "recurrent":
            twins.append(pickle.loads(pickle.dumps(model)))
        nudge(model)
        outputs.append([twin(noise(2, 16)) for twin in twins])
    assert_same(*outputs)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_autocast_reaches_the_ops_inside_an_op(make_store, mode):
    outputs, x = [], noise(30, 16)  # From 26 rows on, cdist multiplies, and must do so in f32.
    for prepare in (make_store().offload, lambda model: model):
        w, cube = prepare(nn.ParameterList([noise(16, 16), noise(3, 16, 16)]))
        with mode(), torch.autocast("cpu"):
            products = torch.einsum("ab,bc->ac", x, w), torch.tensordot(x, w, 1), x @ w
            outputs.append((products, nn.functional.bilinear(x, x, cube), torch.cdist(x, w)))
    assert_same(*outputs)
