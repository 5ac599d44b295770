"""Steps, figures, threads, forks, errors and refusals."""

import copy
import ctypes
import gc
import itertools
import json
import re
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import spillway
import torch
import transformers as hf
from common import KIB, MIB, assert_same, mlp, noise, save_seeded, tokens
from torch import nn


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
@pytest.mark.parametrize("prepare", [lambda m: m, copy.deepcopy], ids=["offloaded", "a copy"])
def test_steps_are_found(make_store, tmp_path, mode, prepare):
    store = make_store(512 * KIB)
    model = prepare(store.offload(mlp()))
    with mode(), store.timeline(tmp_path / "timeline.json"):
        for _ in range(6):
            model(noise(2, 128))
    stats = store.stats()
    assert stats["steps"] >= 4 and stats["plans"] > 0 and stats["prefetches"] > 0
    assert stats["off_plan_accesses"] == 0
    events = json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]
    assert any(".weight" in event["name"] for event in events)


def test_a_dropped_model_frees_its_room(make_store):
    store = make_store("4MiB")
    empty = store.stats()["used_bytes"]
    model = store.offload(mlp())
    model(noise(64, 128)).sum().backward()
    assert store.stats()["used_bytes"] > empty + 3_000_000
    del model
    assert store.stats()["used_bytes"] < empty + 64 * KIB


def test_a_model_outlives_its_store(make_store):
    model = make_store(256 * KIB).offload(mlp())
    gc.collect()
    assert_same(model(noise(2, 128)), mlp()(noise(2, 128)))


def test_threads(make_store):
    stored, plain = make_store("1MiB").offload(mlp()), mlp()

    @torch.no_grad
    def serve(seed):
        assert_same(stored(noise(2, 128, seed=seed)), plain(noise(2, 128, seed=seed)))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(serve, range(24)))


def test_a_backward_pass_on_another_thread_joins_the_step(make_store):
    store = make_store(512 * KIB)
    model = store.offload(mlp())
    optimizer = torch.optim.SGD(model.parameters())
    with ThreadPoolExecutor(1) as pool:
        for step in range(5):
            loss = model(noise(2, 128)).sum()
            loss.backward() if step < 3 else pool.submit(loss.backward).result()
            optimizer.step()
            optimizer.zero_grad()
    assert store.stats()["plans"] > 0 and store.stats()["off_plan_accesses"] == 0


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
@pytest.mark.parametrize("bias", [False, True])
def test_the_error_names_the_budget_that_would_do(make_store, mode, bias):
    def run(budget):
        with mode():
            return make_store(budget).offload(nn.Linear(512, 2048, bias))(noise(1, 512))

    with pytest.raises(spillway.OverBudget, match="weight") as caught:
        run("1MiB")
    needed = int(re.search(r"(?:budget of|at least) (\d{6,})", str(caught.value))[1])
    assert needed < 4400 * KIB and run(needed).shape == (1, 2048)


def test_a_failed_op_holds_no_lease(make_store):
    model = make_store().offload(mlp(layers=1))
    kept = []
    for mode in (torch.no_grad, torch.enable_grad):
        with mode(), pytest.raises(RuntimeError, match="shapes") as caught:
            model(noise(2, 5))
        kept.append(caught)
    with pytest.raises(RuntimeError, match="size"):
        model[0].weight.data.copy_(noise(3, 3))
    assert_same(model[0].weight.data.add_(1), mlp()[0].weight + 1)


def test_ctrl_c(make_store):
    model = make_store(256 * KIB).offload(mlp())
    hook = model[20].register_forward_hook(lambda *_: signal.raise_signal(signal.SIGINT))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        model(noise(64, 128))
    signal.signal(signal.SIGINT, handler)
    hook.remove()
    assert_same(model(noise(2, 128)), mlp()(noise(2, 128)))


def test_other_threads_run_while_the_store_waits(make_store):
    weight = make_store("8MiB").offload(nn.ParameterList([noise(4 * MIB)]))[0].detach()
    windows = [tile.window() for tile in weight._place.tiles()]
    wake, woke = threading.Event(), []
    thread = threading.Thread(target=lambda: woke.append(wake.wait()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # Only a call that gives up the GIL lets it run.
    try:
        thread.start()
        wake.set()
        for window in itertools.islice(itertools.cycle(windows), 100_000):
            window.lease(0, False, 0)
            if woke:
                break
        assert woke
    finally:
        sys.setswitchinterval(interval)
        thread.join()


class Peeking(torch.utils.data.Dataset):
    def __init__(self, tensor):
        self.tensor = tensor

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.tensor[index].sum()


def test_data_loader_workers(make_store):
    model = make_store(256 * KIB).offload(mlp())

    def load(tensor):
        options = {"num_workers": 1, "multiprocessing_context": "fork"}
        return list(torch.utils.data.DataLoader(Peeking(tensor), **options))

    assert len(load(noise(2, 2))) == 2
    with pytest.raises(spillway.Error, match="fork"):
        load(model[0].weight.detach())
    assert_same(model(noise(2, 128)), mlp()(noise(2, 128)))


def test_raw_pointers_are_refused(make_store):
    weight = make_store().offload(mlp(layers=1))[0].weight
    for take in (
        lambda: ctypes.c_void_p(weight.data_ptr()),
        lambda: int(weight.untyped_storage().data_ptr()),
        lambda: torch.utils.dlpack.to_dlpack(weight.t()),  # As C++ asks for it.
    ):
        with pytest.raises(RuntimeError, match="raw pointer"):
            take()
    with pytest.raises(ValueError, match="read-only"):
        weight.detach().numpy()[0] = 1

    @torch.library.custom_op("tests::first_float", mutates_args=())
    def first_float(tensor: torch.Tensor) -> torch.Tensor:
        return torch.tensor(ctypes.c_float.from_address(tensor.data_ptr()).value)

    assert_same(first_float(weight), mlp()[0].weight[0, 0])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_torch_compile(make_store, mode):
    torch.compiler.reset()
    stored = torch.compile(make_store(256 * KIB).offload(mlp(layers=6)), backend="aot_eager")
    with mode():
        for seed in range(2):
            assert_same(stored(noise(2, 128, seed=seed)), mlp(layers=6)(noise(2, 128, seed=seed)))


def test_plain_code_compiles_whole_beside_a_store(make_store):
    def work(x):
        return x.data.sin() + x

    make_store()
    torch.compiler.reset()
    assert_same(torch.compile(work, backend="aot_eager", fullgraph=True)(noise(4)), work(noise(4)))
    assert torch.Tensor.data is torch._C.TensorBase.data  # Other libraries compare with it.


def test_compiled_autograd_works_beside_a_store(make_store):
    make_store()
    torch.compiler.reset()
    model = nn.Linear(3, 3)
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda x: model(x).sum().backward(), backend="aot_eager")(torch.ones(2, 3))
    assert model.bias.grad.tolist() == [2, 2, 2]


def test_distributed_data_parallel_is_refused(make_store):
    with pytest.raises(spillway.Unsupported, match="DistributedDataParallel"):
        nn.parallel.DistributedDataParallel(make_store().offload(mlp(layers=1)))


def test_other_processes_are_refused_a_stored_tensor(make_store, tmp_path):
    model = make_store().offload(mlp(layers=1))
    with pytest.raises(spillway.Unsupported, match="share_memory_"):
        model.share_memory()
    ranks = {"init_method": f"file://{tmp_path}/ranks", "rank": 0, "world_size": 1}
    torch.distributed.init_process_group("gloo", **ranks)
    try:
        with pytest.raises(spillway.Unsupported, match="torch.distributed"):
            torch.distributed.all_reduce(model[0].weight.data)
    finally:
        torch.distributed.destroy_process_group()


def test_quantised_checkpoints_are_refused(make_store, tmp_path):
    folder = save_seeded(tmp_path / "m", num_hidden_layers=1)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "gptq", "bits": 4}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(spillway.Unsupported, match="quantised"):
        make_store().from_pretrained(hf.AutoModelForCausalLM, folder)


def test_damaged_checkpoints(make_store, tmp_path):
    store, folder = make_store(256 * KIB), save_seeded(tmp_path / "m")
    model = store.from_pretrained(hf.AutoModelForCausalLM, folder)
    with (folder / "model.safetensors").open("r+b") as file:
        file.truncate(500_000)
    with pytest.raises(spillway.Error, match="model.safetensors.*changed"):
        model(tokens(1, 2))
    with pytest.raises(spillway.Error, match="model.safetensors"):
        store.from_pretrained(hf.AutoModelForCausalLM, folder)


def test_bad_settings(make_store, tmp_path):
    for options, words in [
        ({"budget": "lots"}, "lots"),
        ({"budget": -1}, "-1"),
        ({"budget": 1.5e9}, "whole number"),
        ({"budget": 1}, "at least"),
        ({"budget": "1MiB", "swap_dirs": tmp_path / "absent"}, "absent"),
        ({"budget": "1MiB", "device": "meta"}, "meta"),
    ]:
        with pytest.raises(spillway.Error, match=words):
            spillway.Store(**options)
    with pytest.raises(spillway.Error, match="swap"):
        make_store(256 * KIB, swap=False).offload(mlp())
    with pytest.raises(spillway.Unsupported, match="meta"):
        make_store().offload(mlp().to("meta"))


def test_what_is_no_model_is_refused(make_store, tmp_path):
    store, folder = make_store(), save_seeded(tmp_path / "m", num_hidden_layers=1)
    with pytest.raises(TypeError, match="not a Tensor"):
        store.offload(noise(3))
    with pytest.raises(TypeError, match="class and then its name"):
        store.from_pretrained(folder, hf.AutoModel)
    with pytest.raises(TypeError, match="LlamaConfig is no model"):
        store.from_pretrained(hf.AutoConfig, folder)
