"""Writes GGUF models: tiny random ones, and conversions of Llama checkpoints with SmolLM2's tokenizer."""

import json
import string
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
from tokenizers import Tokenizer

from preheat.backends.embedded.checkpoint import Checkpoint
from preheat.backends.embedded.models.llama_config import LlamaConfig
from tests.support.models import tiny

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_NAMES = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    "attn_output": "self_attn.o_proj",
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}


def _layer_shapes(width, inner, kv_width):
    shapes = dict.fromkeys(("attn_norm", "ffn_norm"), (width,)) | dict.fromkeys(
        ("attn_q", "attn_output"), (width, width)
    )
    shapes |= dict.fromkeys(("attn_k", "attn_v"), (kv_width, width)) | dict.fromkeys(
        ("ffn_gate", "ffn_up"), (inner, width)
    )
    return shapes | {"ffn_down": (width, inner)}


def _write(path, architecture, numbers, tokens, merges, pre, template, tensors):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in numbers.items():
        add = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}[type(value)]
        add(f"{architecture}.{key}", value)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    is_special = (len(token) > 4 and token[0] + token[-1] == "<>" for token in tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if special else gguf.TokenType.NORMAL for special in is_special])
    writer.add_token_merges(merges)
    writer.add_bos_token_id(tokens.index("<|im_start|>"))
    writer.add_eos_token_id(tokens.index("<|im_end|>"))
    writer.add_add_bos_token(False)
    writer.add_chat_template(template)
    dtypes = (np.float32 if "norm" in name or "conv.conv" in name else np.float16 for name in tensors)
    with ThreadPoolExecutor() as threads:
        for name, values in zip(tensors, threads.map(np.ndarray.astype, tensors.values(), dtypes), strict=True):
            writer.add_tensor(f"{name}.weight", values)
    return _finish(writer, path)


def _finish(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_tiny(path, architecture="llama", seed=0, template=CHATML, markers=()):
    """A byte is a token, and greedy replies are endless letters. lfm2 is hybrid; gemma2 has a sliding window."""
    alphabet = Tokenizer.from_file(tiny("qwen3") / "tokenizer.json").compile().decode_tokens(list(range(256)))
    tokens = [*alphabet, "~~", "<|im_start|>", "<|im_end|>", *markers]
    numbers = {"context_length": 4096, "embedding_length": 128, "block_count": 2, "feed_forward_length": 128}
    numbers |= {"attention.head_count": 2, "attention.head_count_kv": 1, "attention.layer_norm_rms_epsilon": 1e-5}
    layers = [_layer_shapes(128, 128, 64) for _ in range(2)]
    shapes = {"token_embd": (len(tokens), 128), "output_norm": (128,), "output": (len(tokens), 128)}
    if architecture == "lfm2":
        numbers |= {"attention.head_count_kv": [0, 1], "shortconv.l_cache": 3}
        layers[0] = {name: shape for name, shape in layers[0].items() if name.startswith(("ffn", "attn_norm"))}
        layers[0] |= {"shortconv.conv": (128, 3), "shortconv.in_proj": (384, 128), "shortconv.out_proj": (128, 128)}
        layers[1] |= {"attn_q_norm": (64,), "attn_k_norm": (64,)}
        shapes["token_embd_norm"] = shapes.pop("output_norm")
    if architecture == "gemma2":
        numbers |= {"attention.sliding_window": 32, "attention.key_length": 64, "attention.value_length": 64}
        layers = [layer | {"post_attention_norm": (128,), "post_ffw_norm": (128,)} for layer in layers]
        del shapes["output"]
    shapes |= {f"blk.{at}.{name}": shape for at, layer in enumerate(layers) for name, shape in layer.items()}

    random = np.random.default_rng(seed)
    tensors = {name: random.normal(len(shape) == 1, 0.15, shape) for name, shape in shapes.items()}
    if "output" not in tensors:  # tied, and then a large embedding would only repeat the last token
        tensors["token_embd"] *= 0.1
    tensors.get("output", tensors["token_embd"])[[token not in string.ascii_letters for token in tokens]] *= 0.05
    return _write(path, architecture, numbers, tokens, ["~ ~"], "gpt-2", template, tensors)


def write_projector(path):
    """A LLaVA-style vision encoder for the tiny models. An image becomes 4 tokens."""
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_bool("clip.use_gelu", True)
    writer.add_string("clip.projector_type", "mlp")
    numbers = {"image_size": 16, "patch_size": 8, "embedding_length": 32, "feed_forward_length": 64}
    for key, value in (numbers | {"projection_dim": 128, "block_count": 2, "attention.head_count": 1}).items():
        writer.add_uint32(f"clip.vision.{key}", value)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-5)
    writer.add_array("clip.vision.image_mean", [0.5] * 3)
    writer.add_array("clip.vision.image_std", [0.5] * 3)
    layer = {f"attn_{name}": (32, 32) for name in ("q", "k", "v", "out")}
    layer |= {"ln1": (32,), "ln2": (32,), "ffn_up": (64, 32), "ffn_down": (32, 64)}
    shapes = {f"v.blk.{at}.{name}": shape for at in range(2) for name, shape in layer.items()}
    shapes |= {"mm.0": (128, 32), "mm.2": (128, 128)}
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", random.normal(0, 0.3, shape).astype(np.float32))
        writer.add_tensor(f"{name}.bias", np.zeros(shape[0], np.float32))
    writer.add_tensor("v.patch_embd.weight", random.normal(0, 0.3, (32, 3, 8, 8)).astype(np.float16))
    writer.add_tensor("v.position_embd.weight", np.zeros((5, 32), np.float32))
    writer.add_tensor("v.class_embd", np.zeros(32, np.float32))
    return _finish(writer, path)


def convert(folder, path):
    """With float16 weights."""
    checkpoint = Checkpoint(folder)
    config = LlamaConfig.read(checkpoint.config)
    shape, width, vocabulary = config.shape, config.hidden_size, config.vocab_size
    numbers = {
        "context_length": config.max_position_embeddings,
        "embedding_length": width,
        "block_count": shape.layers,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": config.rope_parameters.rope_theta,
    }
    tensors = {"token_embd": checkpoint.tensor("model.embed_tokens.weight", vocabulary, width)}
    tensors["output_norm"] = checkpoint.tensor("model.norm.weight", width)
    if not config.tie_word_embeddings:
        tensors["output"] = checkpoint.tensor("lm_head.weight", vocabulary, width)
    for layer in range(shape.layers):
        for name, size in _layer_shapes(width, config.intermediate_size, shape.kv_heads * shape.head_size).items():
            values = checkpoint.tensor(f"model.layers.{layer}.{_NAMES[name]}.weight", *size)
            if name in ("attn_q", "attn_k"):  # llama.cpp rotates neighbouring dimensions, not the two halves
                values = values.reshape(-1, 2, shape.head_size // 2, width).swapaxes(1, 2).reshape(size)
            tensors[f"blk.{layer}.{name}"] = values
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    template = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    return _write(
        path, "llama", numbers, sorted(model["vocab"], key=model["vocab"].get), merges, "smollm", template, tensors
    )
