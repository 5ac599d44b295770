"""The resident model's bits, in a budget well under the model's size."""

import diffusers
import huggingface_hub
import pytest
import torch
import transformers as hf
from common import KIB, MIB, all_stored, assert_same, both, noise, save_seeded, size_of, tokens
from torch import nn


def fetched(name):
    try:
        patterns = ["config.json", "generation_config.json", "model.safetensors"]
        return huggingface_hub.snapshot_download(name, allow_patterns=patterns)
    except Exception as error:
        pytest.skip(f"{name} cannot be fetched: {type(error).__name__}")


def generate(model, **inputs):
    options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    out = model.generate(**inputs or {"inputs": tokens(1, 6)}, max_new_tokens=4, **options)
    return out.sequences, out.logits


def check(store, stored, resident, run, mode=torch.no_grad):
    assert all_stored(stored.parameters())
    with mode():
        assert_same(run(stored), run(resident))
    stats = store.stats()
    assert stats["peak_bytes"] <= stats["budget_bytes"] < 0.45 * size_of(resident)


def transcribe(model):
    return model(noise(1, 80, 3000), decoder_input_ids=tokens(1, 4)).last_hidden_state


REAL = {
    "openai-community/gpt2": (hf.AutoModelForCausalLM, 160, generate),
    "HuggingFaceTB/SmolLM2-135M-Instruct": (hf.AutoModelForCausalLM, 64, generate),
    "sentence-transformers/all-MiniLM-L6-v2": (hf.AutoModel, 8, lambda m: m(tokens(2, 9))[:2]),
    "google-t5/t5-small": (hf.AutoModelForSeq2SeqLM, 72, generate),
    "openai/whisper-tiny": (hf.AutoModel, 8, transcribe),
    "microsoft/resnet-50": (hf.AutoModel, 16, lambda m: m(noise(1, 3, 64, 64))[:2]),
    "facebook/dinov2-small": (hf.AutoModel, 8, lambda m: m(noise(1, 3, 56, 56))[:2]),
}


@pytest.mark.parametrize("name", REAL)
def test_real(make_store, name):
    cls, budget, run = REAL[name]
    store = make_store(budget * MIB, swap=False)
    stored, resident = both(store, fetched(name), cls)
    assert store.stats()["bytes_read"] <= sum(each.nbytes for each in resident.buffers())
    check(store, stored, resident, run)


EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
SEEDED = {
    "llama": {},
    "gpt_neox": {},
    "mixtral": EXPERTS,
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "gpt_oss": EXPERTS | {"head_dim": 16, "sliding_window": 4},
    "mamba": {"num_hidden_layers": 12},
    "rwkv": {"attention_hidden_size": 64},
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", SEEDED)
def test_seeded(make_store, tmp_path, kind, mode):
    # RWKV reads some weights as it is made, and rescales others in place.
    store = make_store(512 * KIB, swap=kind == "rwkv")
    stored, resident = both(store, save_seeded(tmp_path / "m", kind, **SEEDED[kind]))
    assert store.stats()["bytes_read"] == 0 or kind == "rwkv"
    check(store, stored, resident, generate, mode)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_only_the_experts_in_use_are_read(make_store, tmp_path, implementation, dtype):
    folder = save_seeded(tmp_path / "m", "mixtral", num_local_experts=32, num_hidden_layers=2)
    store = make_store(512 * KIB, swap=False)  # A layer's experts take 3 MiB.
    stored, resident = both(store, folder, experts_implementation=implementation, dtype=dtype)
    check(store, stored, resident, lambda model: model(tokens(1, 1)).logits)
    assert store.stats()["bytes_read"] < 1.5 * MIB


TORCH = {
    "lstm": (lambda: nn.LSTM(96, 96, 8), lambda m: m(noise(5, 2, 96))),
    "gru": (lambda: nn.GRU(96, 96, 8, bidirectional=True), lambda m: m(noise(5, 2, 96))),
    "transformer": (
        lambda: nn.Transformer(64, 4, 6, 6, 128, batch_first=True),
        lambda m: m(noise(2, 5, 64), noise(2, 3, 64)),
    ),
    "strided input": (
        lambda: nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(8))),
        lambda m: m(noise(3, 5, 256).transpose(0, 1)),
    ),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("kind", TORCH)
def test_torch_modules(make_store, kind, mode):
    make, run = TORCH[kind]
    store, models = make_store(768 * KIB), []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(make().eval())
    check(store, store.offload(models[0]), models[1], run, mode)


def test_diffusion_pipeline(make_store, tmp_path):
    torch.manual_seed(0)
    blocks = {
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    }
    unet = diffusers.UNet2DModel(sample_size=8, block_out_channels=(32, 64), **blocks)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(tmp_path / "m")
    store = make_store("1MiB", swap=False)
    stored, resident = both(store, tmp_path / "m", diffusers.DiffusionPipeline)
    assert store.stats()["bytes_read"] == 0
    pipelines = {stored.unet: stored, resident.unet: resident}

    def draw(unet):
        options = {"num_inference_steps": 3, "output_type": "np"}
        return torch.tensor(pipelines[unet](generator=torch.manual_seed(1), **options).images)

    check(store, stored.unet, resident.unet, draw)
    stored.save_pretrained(tmp_path / "again")
    saved = diffusers.UNet2DModel.from_pretrained(tmp_path / "again/unet")
    assert_same(saved.state_dict(), unet.state_dict())
