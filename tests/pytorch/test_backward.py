"""The resident model's gradients, and the activations that they are made from."""

import copy
from functools import partial

import pytest
import spillway
import torch
from common import KIB, MIB, all_stored, assert_same, mlp, noise, tokens
from torch import nn, optim
from torch.autograd import forward_ad
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = mlp(layers=2)

    def forward(self, x):
        for _ in range(3):
            x = checkpoint(self.layer, x, use_reentrant=True)
        return x


def gradients(model, run):
    run(model)
    return [each.grad for each in model.parameters()]


@pytest.mark.parametrize("make", [Twice, mlp])
def test_a_gradient_arrives_twice(make_store, make):
    def run(model):
        loss = model(noise(64, 128).requires_grad_()).square().sum()
        loss.backward(retain_graph=True)
        loss.backward()

    got = gradients(make_store(512 * KIB).offload(make()), run)
    assert all_stored(got)
    assert_same(got, gradients(make(), run))


def test_saved_activations_keep_their_strides(make_store):
    strides = []

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x, x.t(), x[1:, ::2], x[:1].expand(128, 128))
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            strides.append([each.stride() for each in context.saved_tensors])
            return gradient * context.saved_tensors[1] + context.saved_tensors[2].sum()

    class Square(nn.Sequential):
        def forward(self, x):
            x = Probe.apply(super().forward(x))
            return x @ x.t()

    def run(model):
        model(noise(128, 128)).sum().backward()

    store = make_store("2MiB")
    stored = store.offload(Square(*mlp(layers=2)))
    assert_same(gradients(stored, run), gradients(Square(*mlp(layers=2)), run))
    assert strides[0] == strides[1]


@pytest.mark.parametrize("convert_first", [False, True])
def test_channels_last_and_batch_norm(make_store, convert_first):
    torch.manual_seed(0)
    resident = nn.Sequential(
        *(m for _ in range(4) for m in (nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32)))
    )
    stored, store = copy.deepcopy(resident), make_store(256 * KIB)
    if convert_first:
        stored.to(memory_format=torch.channels_last)
    store.offload(stored)
    results = []
    for model in (stored, resident):
        model.to(memory_format=torch.channels_last)
        out = model(noise(2, 32, 16, 16))
        out.square().sum().backward()
        optim.Adam(model.parameters()).step()
        tensors = [out, *model.state_dict().values(), *(p.grad for p in model.parameters())]
        results.append((tensors, [each.stride() for each in tensors]))
    assert_same(results[0][0], results[1][0])
    assert results[0][1] == results[1][1]


def test_activations_go_to_the_store(make_store):
    store = make_store("1MiB")
    model = store.offload(mlp(width=16))
    loss = model(noise(4096, 16)).sum()
    assert store.stats()["bytes_written"] > 4.5 * MIB  # All but the budget, input and result.
    loss.backward()


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("edit", ["add_", "foreach", "foreach with a plain tensor"])
def test_a_weight_changed_before_the_backward_pass_is_noticed(make_store, edit, stored):
    model = make_store().offload(mlp(layers=2)) if stored else mlp(layers=2)
    x = noise(2, 128)
    loss = model(x).sum()
    with torch.no_grad():
        if edit == "add_":
            model[2].weight.add_(1)
        elif edit == "foreach":
            torch._foreach_mul_([model[2].weight], 2)
        else:
            torch._foreach_add_([x], [model[0].bias])
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_a_new_parameter_that_is_used_before_the_call_gets_its_gradient(make_store):
    def run(model):
        model.prompt = nn.Parameter(noise(128))
        model(noise(2, 128) + model.prompt).sum().backward()

    stored = make_store().offload(mlp(layers=2))
    assert_same(gradients(stored, run), gradients(mlp(layers=2), run))


def test_offloading_between_the_passes_is_refused(make_store):
    model = mlp(layers=2)
    loss = model(noise(2, 128)).sum()
    make_store().offload(model)
    with pytest.raises(spillway.Unsupported, match="forward pass again"):
        loss.backward()
    model(noise(2, 128)).sum().backward()
    assert all_stored(each.grad for each in model.parameters())


def test_a_gradient_penalty(make_store):
    def run(model):
        x = noise(100, 64).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        slope.square().sum().backward()

    assert_same(gradients(make_store(512 * KIB).offload(mlp(64)), run), gradients(mlp(64), run))


class Binary(nn.Tanh):
    def forward(self, x):
        x = super().forward(x)
        x.data = x.data.sign()
        return x


class Doubled(nn.Tanh):
    def forward(self, x):
        product = x * x
        x.data = 2 * x.data
        return super().forward(product)


class Clamped(nn.Tanh):
    def forward(self, x):
        x = super().forward(x)
        other = x.exp().sin()
        x.data.clamp_(-0.1, 0.1)
        return x + other


@pytest.mark.parametrize(
    "make", [nn.RReLU, partial(nn.RReLU, inplace=True), Binary, Doubled, Clamped]
)
def test_an_activation_that_changes_after_it_is_saved(make_store, make):
    def model():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(128, 128), make(), nn.Linear(128, 128), make())

    def run(model):
        model(noise(64, 128)).square().sum().backward()

    assert_same(gradients(make_store().offload(model()), run), gradients(model(), run))


def test_an_activation_that_changes_after_the_call(make_store):
    def run(model):
        x = noise(64, 128)
        first, second = model(x), model(2 * x)
        for each in (x, first):
            each.data.clamp_(-0.01, 0.01)
        (first + second).square().sum().backward()

    assert_same(gradients(make_store().offload(mlp(layers=2)), run), gradients(mlp(layers=2), run))


@pytest.mark.parametrize("next_comes", ["call", "backward"])
def test_a_saved_result_goes_to_the_store_once_it_is_let_go(make_store, next_comes):
    model = make_store("8MiB").offload(mlp(width=16, layers=1))
    result = model(noise(4096, 16))
    memory, loss = StorageWeakRef(result.untyped_storage()), result.sum()
    del result
    assert not memory.expired()
    model(noise(1, 16)) if next_comes == "call" else loss.backward(retain_graph=True)
    assert memory.expired()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "options", [{}, {"padding_idx": 7}, {"padding_idx": 1}, {"scale_grad_by_freq": True}]
)
def test_the_gradient_of_a_large_table(make_store, options, dtype):
    ids = torch.cat([tokens(300, vocabulary=40), tokens(300, vocabulary=5000)]).view(3, 200)

    def run(model):
        for part in (ids, ids.t()[:9].int()):
            model(part).sin().sum().backward()

    plain = nn.Embedding(5000, 77, **options).to(dtype)
    stored = make_store(256 * KIB).offload(copy.deepcopy(plain))
    assert_same(gradients(stored, run), gradients(plain, run))


def test_the_gradient_of_a_table_whose_rows_span_several_tiles(make_store):
    def run(model):
        model(torch.tensor([0, 2, 2, 4])).sin().sum().backward()

    plain = nn.Embedding(5, 10_001)
    stored = make_store(256 * KIB).offload(copy.deepcopy(plain))
    assert_same(gradients(stored, run), gradients(plain, run))


class Products(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        shapes = [(300, 64), (300, 200), (70, 200), (70,), (300, 64)]
        self.w = nn.ParameterList(noise(*shape).to(dtype) / 8 for shape in shapes)

    def forward(self, x):
        x = (self.w[0] @ x.t()).t().tanh() @ self.w[1]
        return torch.addmm(self.w[3], x, self.w[2].t(), alpha=0.3)[:, :64] @ self.w[4].t()


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16, torch.complex64, "autocast"])
def test_large_gradients_of_products(make_store, kind):
    dtype = torch.float32 if kind == "autocast" else kind

    def run(model):
        for seed in range(2):
            with torch.autocast("cpu", torch.bfloat16, enabled=kind == "autocast"):
                out = model(noise(90, 64, seed=seed).to(dtype))
            out.abs().sum().backward()

    stored = make_store(1280 * KIB if kind == torch.complex64 else 640 * KIB).offload(
        Products(dtype)
    )
    assert_same(gradients(stored, run), gradients(Products(dtype), run))


def test_a_penalty_on_the_weights(make_store):
    def run(model):
        terms = [(p - 0.1).pow(2).sum() + p.norm() + p.abs().mean() for p in model.parameters()]
        (model(noise(3, 128)).sum() + sum(terms)).backward()

    assert_same(gradients(make_store(512 * KIB).offload(mlp()), run), gradients(mlp(), run))


def test_a_backward_function_may_keep_what_it_saved(make_store):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(2 * x)
            return x.square().sum()

        @staticmethod
        def backward(context, _):
            return context.saved_tensors[0]

    class Model(nn.Linear):
        def forward(self, x):
            return Square.apply(x)

    model = make_store().offload(Model(1, 1))
    inputs = [noise(128, 64, seed=seed).requires_grad_() for seed in range(60)]
    for x in inputs:
        model(x).backward()
    assert_same([x.grad for x in inputs], [2 * x for x in inputs])


def test_a_checkpointed_block_gets_plain_inputs(make_store):
    class Block(nn.Linear):
        def block(self, x, lengths):
            assert type(x) is torch.Tensor and x.data_ptr() != 0
            rows = max(lengths.tolist())
            return super().forward(x.as_strided((rows, 128), (64, 1), x.storage_offset()))

        def forward(self, x):
            return checkpoint(self.block, x[1:], torch.tensor([3, 2]), use_reentrant=False)

    def run(model):
        model(noise(64, 128)).sum().backward()

    plain = Block(128, 128)
    stored = make_store(512 * KIB).offload(copy.deepcopy(plain))
    assert_same(gradients(stored, run), gradients(plain, run))


def test_a_hook_sees_what_its_node_saved_as_a_plain_tensor(make_store):
    x, seen = noise(64, 128), []
    out = make_store(512 * KIB).offload(nn.Linear(128, 128))(x)
    node = out.grad_fn
    node.register_prehook(lambda _: seen.append(node._saved_mat1.tolist()))
    out.sum().backward()
    assert seen == [x.tolist()]


@pytest.mark.parametrize("autocast", [False, True])
def test_terms_that_wait_for_each_other(make_store, autocast):
    def make():
        torch.manual_seed(0)
        convolutions = (nn.Conv1d(32, 32, 3, padding=1) for _ in range(4))
        return nn.Sequential(*convolutions, *mlp(layers=3))

    def run(model):
        weights, x = list(model.parameters()), noise(2, 32, 128).requires_grad_()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            outs = model(x), model(2 * x), checkpoint(model, 3 * x, use_reentrant=False)
        loss = sum(out.sin().sum() for out in outs) + sum(each.sum() for each in weights)
        returned = torch.autograd.grad(loss, weights, retain_graph=True)
        loss.backward()
        return returned, [each.grad for each in weights]

    assert_same(run(make_store(512 * KIB).offload(make())), run(make()))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_gradient_keeps_its_tangent(make_store):
    def run(model):
        with forward_ad.dual_level():
            loss = model(forward_ad.make_dual(noise(2, 64, 8), noise(2, 64, 8))).square().sum()
            (gradient,) = torch.autograd.grad(loss, model.weight)
            return tuple(forward_ad.unpack_dual(gradient))

    plain = nn.Conv1d(64, 64, 3)
    assert_same(run(make_store("1MiB").offload(copy.deepcopy(plain))), run(plain))


def test_tied_weights_after_a_pass_without_gradients_under_autocast(make_store):
    def run(model):
        first, second = tokens(2, 128, vocabulary=200)
        with torch.autocast("cpu", torch.bfloat16):
            with torch.no_grad():
                model(first)
            loss = model(first).float().square().mean() - model(second).float().square().mean()
        loss.backward()

    plain = nn.Sequential(nn.Embedding(200, 128), nn.LayerNorm(128), nn.Linear(128, 200))
    plain[2].weight = plain[0].weight
    stored = make_store("4MiB").offload(copy.deepcopy(plain))
    assert_same(gradients(stored, run), gradients(plain, run))


def test_a_function_may_keep_anything_in_its_context(make_store):
    class Tag(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.name = "layer"
            return 2 * x

        @staticmethod
        def backward(_, gradient):
            return 2 * gradient

    def run(model):
        tagged = Tag.apply(model.weight)
        (tagged * tagged).sum().backward()

    plain = nn.Linear(128, 128, bias=False)
    assert_same(gradients(make_store().offload(copy.deepcopy(plain)), run), gradients(plain, run))


def test_a_very_long_graph_is_freed(make_store):
    class Recurrence(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            for _ in range(100_000):
                x = x.sin()
            return x

    def run(model):
        model(noise(1, 4)).sum().backward()

    plain = Recurrence(4, 4)
    assert_same(gradients(make_store().offload(copy.deepcopy(plain)), run), gradients(plain, run))
