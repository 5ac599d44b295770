"""Writes GGUF models with seeded weights, in the shapes of real architectures."""

import math
from dataclasses import dataclass, field, replace

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

# For random bytes in a block: where its scale is, and the spread of its values at a scale of 1.
SCALES = {
    Type.Q4_0: (0, 4.6),
    Type.Q8_0: (0, 74),
    Type.Q4_K: (0, 260),
    Type.Q6_K: (208, 1370),
    Type.IQ4_NL: (0, 67),
}


@dataclass(frozen=True)
class Model:
    architecture: str
    layers: int = 3
    width: int = 256
    hidden: int = 512
    heads: int = 4
    kv_heads: int = 2
    head: int = 64
    words: int = 1001  # Not a multiple of 4, for which ggml has other kernels.
    experts: int = 0
    chosen: int = 0
    skew: float = 0.5
    context: int = 4096
    tied: bool = False
    main: Type = Type.Q4_K
    fine: Type = Type.Q6_K
    alignment: int = 32
    keys: dict = field(default_factory=dict)


QWEN = Model("qwen3moe", experts=16, chosen=4)
SMALL = {
    "qwen3moe": QWEN,
    "mixtral": Model("llama", hidden=1024, experts=8, chosen=3, main=Type.Q4_0, fine=Type.Q8_0),
    "gpt-oss": replace(
        QWEN,
        architecture="gpt-oss",
        hidden=256,
        main=Type.MXFP4,
        fine=Type.Q8_0,
        keys={"attention.sliding_window": 16},
    ),
    "deepseek2": replace(
        QWEN,
        architecture="deepseek2",
        kv_heads=1,
        main=Type.IQ4_NL,
        fine=Type.F16,
        alignment=64,
        keys={
            "leading_dense_block_count": 0,
            "expert_shared_count": 1,
            "expert_weights_scale": 1.0,
            "attention.q_lora_rank": 256,
            "attention.kv_lora_rank": 128,
            "attention.key_length": 160,
            "attention.value_length": 128,
            "attention.key_length_mla": 96,
            "attention.value_length_mla": 64,
            "rope.dimension_count": 32,
        },
    ),
    "dense": Model("llama", hidden=1024, words=1003, main=Type.F16, fine=Type.BF16, tied=True),
}


def layer_tensors(m):
    """Each is a name, a row-major shape and a type."""
    inner, kv = m.heads * m.head, m.kv_heads * m.head
    gpt_oss = m.architecture == "gpt-oss"
    yield "attn_norm.weight", (m.width,), Type.F32
    yield f"{'post_attention' if gpt_oss else 'ffn'}_norm.weight", (m.width,), Type.F32
    yield "attn_output.weight", (m.width, inner), m.main
    if m.architecture == "deepseek2":
        yield "attn_q_a.weight", (256, m.width), m.main
        yield "attn_q_a_norm.weight", (256,), Type.F32
        yield "attn_q_b.weight", (m.heads * 96, 256), m.main
        yield "attn_kv_a_mqa.weight", (160, m.width), m.main
        yield "attn_kv_a_norm.weight", (128,), Type.F32
        yield "attn_k_b.weight", (m.heads, 128, 64), m.fine
        yield "attn_v_b.weight", (m.heads, 64, 128), m.fine
    else:
        yield "attn_q.weight", (inner, m.width), m.main
        yield "attn_k.weight", (kv, m.width), m.main
        yield "attn_v.weight", (kv, m.width), m.fine
    if m.architecture == "qwen3moe":
        yield "attn_q_norm.weight", (m.head,), Type.F32
        yield "attn_k_norm.weight", (m.head,), Type.F32
    if gpt_oss:
        yield "attn_sinks.weight", (m.heads,), Type.F32
        yield "ffn_gate_inp.bias", (m.experts,), Type.F32
        for name, size in {"q": inner, "k": kv, "v": kv, "output": m.width}.items():
            yield f"attn_{name}.bias", (size,), Type.F32
    if m.experts:
        yield "ffn_gate_inp.weight", (m.experts, m.width), Type.F32
    for name in "gate", "up", "down":
        shape = (m.width, m.hidden) if name == "down" else (m.hidden, m.width)
        kind = m.fine if name == "down" else m.main
        if not m.experts:
            yield f"ffn_{name}.weight", shape, kind
            continue
        yield f"ffn_{name}_exps.weight", (m.experts, *shape), kind
        if gpt_oss:
            yield f"ffn_{name}_exps.bias", (m.experts, shape[0]), Type.F32
        if m.architecture == "deepseek2":
            yield f"ffn_{name}_shexp.weight", shape, kind


def tensors(m):
    yield "token_embd.weight", (m.words, m.width), m.fine if m.tied else Type.Q4_K
    for layer in range(m.layers):
        for name, shape, kind in layer_tensors(m):
            yield f"blk.{layer}.{name}", shape, kind
    yield "output_norm.weight", (m.width,), Type.F32
    if not m.tied:
        yield "output.weight", (m.words, m.width), m.fine


def values(m, name, shape, kind, random):
    """Embeddings have a common part, by which each router favours some experts."""
    is_embedding = name == "token_embd.weight"
    spread = 1 if is_embedding else shape[-1] ** -0.5
    spread *= 0.2 if "down" in name or "attn_output" in name else 1
    if kind in (Type.F32, Type.F16, Type.BF16):
        floats = spread * random.standard_normal(shape, dtype=np.float32) + ("norm" in name)
        if name.endswith("gate_inp.weight"):
            floats -= floats.mean(axis=1, keepdims=True)
            floats += 2 * m.skew / shape[1] * random.standard_normal((shape[0], 1))
        return gguf.quantize(floats.astype(np.float32), kind)
    elements, size = gguf.GGML_QUANT_SIZES[kind]
    count = math.prod(shape) // elements
    blocks = random.bit_generator.random_raw(count * size // 8 + 1).view(np.uint8)
    blocks = blocks[: count * size].reshape(count, size)
    if kind == Type.MXFP4:
        blocks[:, 0] = 128 + round(math.log2(spread / 5.8))
        return blocks
    at, usual = SCALES[kind]
    factors = [1, 3.75 if is_embedding else 7.5] if kind == Type.Q4_K else [1]
    scales = (spread / usual * np.array(factors)).astype(np.float16).view(np.uint8)
    blocks[:, at : at + len(scales)] = scales
    return blocks


def add_vocabulary(writer, words):
    special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    plain = words - len(special)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(special + [f"▁w{i}" for i in range(plain)])
    writer.add_token_scores([0.0] * words)
    writer.add_token_types([2, 3, 3] + [6] * 256 + [1] * plain)


def write_model(path, m, seed=0):
    writer = gguf.GGUFWriter(path, m.architecture)
    if m.alignment != 32:
        writer.add_custom_alignment(m.alignment)
    keys = {
        "block_count": m.layers,
        "context_length": m.context,
        "embedding_length": m.width,
        "feed_forward_length": m.hidden,
        "attention.head_count": m.heads,
        "attention.head_count_kv": m.kv_heads,
        "attention.key_length": m.head,
        "attention.value_length": m.head,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }
    if m.experts:
        keys |= {"expert_count": m.experts, "expert_used_count": m.chosen}
        keys |= {"expert_feed_forward_length": m.hidden}
    for key, value in (keys | m.keys).items():
        add = writer.add_float32 if isinstance(value, float) else writer.add_uint32
        add(f"{m.architecture}.{key}", value)
    add_vocabulary(writer, m.words)
    for name, shape, kind in tensors(m):
        row = gguf.quant_shape_to_byte_shape(shape, kind)
        writer.add_tensor_info(name, row, np.dtype(np.uint8), math.prod(row), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    random = np.random.default_rng(seed)
    for tensor in tensors(m):
        writer.write_tensor_data(values(m, *tensor, random))
    writer.close()
    return path


def write_lora(path, m):
    writer = gguf.GGUFWriter(path, m.architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 8)
    random = np.random.default_rng(1)
    for name, (*outer, rows, columns), _ in (t for t in tensors(m) if len(t[1]) > 1):
        if "attn_q" in name or "ffn_up" in name:
            for half, shape in {"a": (8, columns), "b": (rows, 8)}.items():
                half_values = random.standard_normal((*outer, *shape), dtype=np.float32) / 16
                writer.add_tensor(f"{name}.lora_{half}", half_values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
