"""Writes GGUF models: tiny random ones, and conversions of Llama checkpoints with SmolLM2's tokenizer.

The tiny models' bytes must not change: snapshots in the fixtures are stored under the hashes of these files.
"""

import json
import math
import re
import string
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import gguf
import numpy as np
from tokenizers import Tokenizer

from preheat.backends.embedded.models.llama_config import LlamaConfig
from preheat.backends.embedded.weights import ModelWeights
from tests.support.models import tiny

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_HUGGING_FACE_NAMES = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    "attn_output": "self_attn.o_proj",
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
# A byte-level vocabulary lists the bytes that are printable in Latin-1 first.
_PRINTABLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_ORDER = _PRINTABLE_BYTES + [byte for byte in range(256) if byte not in _PRINTABLE_BYTES]
_LATENT_SETTINGS = {
    "attention.kv_lora_rank": 32,
    "attention.q_lora_rank": 0,
    "attention.key_length": 64,
    "attention.value_length": 32,
    "attention.key_length_mla": 64,
    "attention.value_length_mla": 64,
    "rope.dimension_count": 32,
    "leading_dense_block_count": 2,
    "expert_feed_forward_length": 32,
    "expert_shared_count": 1,
    "expert_weights_scale": 1.0,
}
_LATENT_SHAPES = {"attn_kv_a_mqa": (64, 128), "attn_kv_a_norm": (32,), "attn_k_b": (2, 32, 32), "attn_v_b": (2, 64, 32)}


def _llama_layer_shapes(width, inner, kv_width):
    """Returns the shapes of a Llama layer's tensors, by their GGUF names."""
    return {
        "attn_norm": (width,),
        "ffn_norm": (width,),
        "attn_q": (width, width),
        "attn_output": (width, width),
        "attn_k": (kv_width, width),
        "attn_v": (kv_width, width),
        "ffn_gate": (inner, width),
        "ffn_up": (inner, width),
        "ffn_down": (width, inner),
    }


class Qwen35Shape(NamedTuple):
    """The sizes of a Qwen3.5, in which three Gated DeltaNet layers come before each attention layer."""

    layers: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    head_size: int
    key_heads: int
    value_heads: int
    state_size: int

    @property
    def settings(self):
        """The GGUF header's keys for this shape, without the architecture's prefix."""
        rotated_pairs = self.head_size // 8
        section = math.ceil(rotated_pairs / 3)
        return {
            "embedding_length": self.width,
            "block_count": self.layers,
            "feed_forward_length": self.inner,
            "full_attention_interval": 4,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": 1e-6,
            "rope.dimension_count": 2 * rotated_pairs,
            "rope.dimension_sections": [section, section, rotated_pairs - 2 * section, 0],
            "rope.freq_base": 1e7,
            "ssm.conv_kernel": 4,
            "ssm.state_size": self.state_size,
            "ssm.group_count": self.key_heads,
            "ssm.time_step_rank": self.value_heads,
            "ssm.inner_size": self.value_heads * self.state_size,
        }

    def is_attention(self, layer):
        return layer % 4 == 3

    def layer_shapes(self, layer):
        """Returns the shapes of one layer's tensors, by their GGUF names."""
        width = self.width
        queries = self.heads * self.head_size
        keys = self.kv_heads * self.head_size
        shapes = {"attn_norm": (width,), "post_attention_norm": (width,), "ffn_down": (width, self.inner)}
        shapes |= {"ffn_gate": (self.inner, width), "ffn_up": (self.inner, width)}
        if self.is_attention(layer):
            shapes |= {"attn_q": (2 * queries, width), "attn_output": (width, queries)}
            shapes |= {"attn_k": (keys, width), "attn_v": (keys, width)}
            return shapes | {"attn_q_norm": (self.head_size,), "attn_k_norm": (self.head_size,)}
        values = self.value_heads * self.state_size
        mixed = 2 * self.key_heads * self.state_size + values
        shapes |= {"attn_qkv": (mixed, width), "attn_gate": (values, width), "ssm_out": (width, values)}
        shapes |= {"ssm_alpha": (self.value_heads, width), "ssm_beta": (self.value_heads, width)}
        return shapes | {"ssm_norm": (self.state_size,), "ssm_conv1d": (mixed, 4)}

    def add_decay(self, writer):
        """Adds the DeltaNet layers' decay. It is slow, so that a wrong state still changes the logits long after."""
        for layer in range(self.layers):
            if not self.is_attention(layer):
                writer.add_tensor(f"blk.{layer}.ssm_dt.bias", np.zeros(self.value_heads, np.float32))
                writer.add_tensor(f"blk.{layer}.ssm_a", np.full(self.value_heads, -0.02, np.float32))


TINY_QWEN35 = Qwen35Shape(4, 128, 128, 2, 1, 64, 1, 2, 32)


def _token_type(token, visible):
    if token in visible or token == '<|"|>':  # Gemma 4's quotation mark, which its converter leaves visible
        return gguf.TokenType.USER_DEFINED
    is_special = len(token) > 4 and token[0] + token[-1] == "<>"
    return gguf.TokenType.CONTROL if is_special else gguf.TokenType.NORMAL


def start_model(path, architecture, header, tokens, merges, pre_tokenizer, template, visible=(), token_ids=None):
    """Returns a writer that has the model's settings and tokenizer, and no tensors yet.

    The `visible` tokens are added tokens that are not special, as Qwen's `<tool_call>` is. `token_ids` maps
    names such as `fim_pre` to the spellings of the tokens that the header is to name so.
    """
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in header.items():
        add = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}[type(value)]
        add(f"{architecture}.{key}", value)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(tokens)
    writer.add_token_types([_token_type(token, visible) for token in tokens])
    writer.add_token_merges(merges)
    writer.add_bos_token_id(tokens.index("<|im_start|>"))
    writer.add_eos_token_id(tokens.index("<|im_end|>"))
    for name, spelling in (token_ids or {}).items():
        writer.add_uint32(f"tokenizer.ggml.{name}_token_id", tokens.index(spelling))
    writer.add_add_bos_token(False)
    writer.add_chat_template(template)
    return writer


def stays_float32(name):
    """Says whether llama.cpp needs this tensor in float32, as it does norms and convolutions."""
    return "norm" in name or "conv.conv" in name or "conv1d" in name


def write_weights(writer, path, tensors):
    """Adds the tensors, as float16 where that is allowed, and finishes the file."""
    dtypes = (np.float32 if stays_float32(name) else np.float16 for name in tensors)
    with ThreadPoolExecutor() as threads:
        for name, values in zip(tensors, threads.map(np.ndarray.astype, tensors.values(), dtypes), strict=True):
            writer.add_tensor(f"{name}.weight", values)
    return finish_model(writer, path)


def finish_model(writer, path):
    """Writes the file, and returns its path."""
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@cache
def _byte_tokens():
    """Returns the spellings of the 256 bytes in a byte-level vocabulary."""
    return Tokenizer.from_file(tiny("qwen3") / "tokenizer.json").compile().decode_tokens(list(range(256)))


def byte_level_spelling(text):
    """Returns the spelling of a token with this text in a byte-level vocabulary."""
    spellings = dict(zip(_BYTE_ORDER, _byte_tokens(), strict=True))
    return "".join(spellings[byte] for byte in text.encode())


def _tiny_settings(context):
    header = {"context_length": context, "embedding_length": 128, "block_count": 2, "feed_forward_length": 128}
    return header | {"attention.head_count": 2, "attention.head_count_kv": 1, "attention.layer_norm_rms_epsilon": 1e-5}


def _random_weights(random, shape):
    """Returns a matrix with values around 0, or a norm's gains around 1."""
    mean = 1 if len(shape) == 1 else 0
    return random.normal(mean, 0.15, shape)


def write_tiny(path, architecture="llama", seed=0, template=CHATML, markers=(), context=4096, settings=None):
    """Writes a tiny model with random weights, in which a byte is a token, and greedy replies are endless letters.

    lfm2 and qwen35 are hybrid, gemma2 has a sliding window, and deepseek2 has latent attention.
    """
    tokens = [*_byte_tokens(), "~~", "<|im_start|>", "<|im_end|>", *markers]
    header = _tiny_settings(context) | (settings or {})
    layers = [_llama_layer_shapes(128, 128, 64) for _ in range(2)]
    shapes = {"token_embd": (len(tokens), 128), "output_norm": (128,), "output": (len(tokens), 128)}
    if architecture == "lfm2":
        header |= {"attention.head_count_kv": [0, 1], "shortconv.l_cache": 3}
        layers[0] = {name: shape for name, shape in layers[0].items() if name.startswith(("ffn", "attn_norm"))}
        layers[0] |= {"shortconv.conv": (128, 3), "shortconv.in_proj": (384, 128), "shortconv.out_proj": (128, 128)}
        layers[1] |= {"attn_q_norm": (64,), "attn_k_norm": (64,)}
        shapes["token_embd_norm"] = shapes.pop("output_norm")
    if architecture == "gemma2":
        header |= {"attention.sliding_window": 32, "attention.key_length": 64, "attention.value_length": 64}
        layers = [layer | {"post_attention_norm": (128,), "post_ffw_norm": (128,)} for layer in layers]
        del shapes["output"]
    if architecture == "qwen35":
        header |= TINY_QWEN35.settings
        layers = [TINY_QWEN35.layer_shapes(layer) for layer in range(TINY_QWEN35.layers)]
    if architecture == "deepseek2":
        header |= _LATENT_SETTINGS
        layers = [
            {name: shape for name, shape in layer.items() if name not in ("attn_k", "attn_v")} for layer in layers
        ]
        layers = [layer | _LATENT_SHAPES for layer in layers]
    for index, layer in enumerate(layers):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}

    random = np.random.default_rng(seed)
    tensors = {name: _random_weights(random, shape) for name, shape in shapes.items()}
    if "output" not in tensors:  # with tied weights, a large embedding would only repeat the last token
        tensors["token_embd"] *= 0.1
    output = tensors.get("output", tensors["token_embd"])
    is_not_letter = [token not in string.ascii_letters for token in tokens]
    output[is_not_letter] *= 0.05
    writer = start_model(path, architecture, header, tokens, ["~ ~"], "gpt-2", template)
    if architecture == "qwen35":
        TINY_QWEN35.add_decay(writer)
    return write_weights(writer, path, tensors)


def write_adapter(path, architecture="llama", seed=0, invocation_tokens=()):
    """Writes a random LoRA adapter for a tiny model. It changes the first layer, and so the state of all the others.

    With `invocation_tokens`, it is an activated LoRA.
    """
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 4)
    if invocation_tokens:
        types = (gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT32)
        writer.add_key_value("adapter.alora.invocation_tokens", list(invocation_tokens), *types)
    random = np.random.default_rng(seed)
    for name, shape in {"lora_a": (4, 128), "lora_b": (128, 4)}.items():
        writer.add_tensor(f"blk.0.ffn_down.weight.{name}", random.normal(0, 0.3, shape).astype(np.float32))
    return finish_model(writer, path)


def unique_pieces(text, markers):
    """Cuts text into its markers, and pieces of a few characters of which no two are the same."""
    pieces = []
    for part in re.split(f"({'|'.join(map(re.escape, markers))})", text):
        if part in markers:
            pieces.append(part)
            continue
        for piece in re.findall(r".{2,4}(?:.\Z)?", part, re.DOTALL):
            if piece in pieces and piece not in markers:
                pieces[-1] += piece
            else:
                pieces.append(piece)
    assert "".join(pieces) == text
    return pieces


def write_scripted(path, template, markers, reply):
    """Writes a model that gives this reply to any prompt, in many tokens, as each token decides the next.

    The `markers` are special tokens. One that comes twice has two followers, so run the model with a presence penalty.
    """
    tokens = [*_byte_tokens(), "~~", "<|im_start|>", "<|im_end|>", *markers]
    pieces = unique_pieces(reply, markers)
    script = [piece if piece in markers else byte_level_spelling(piece) for piece in pieces]
    tokens += [piece for piece in script if piece not in markers]

    # The layer does nothing. Each piece is embedded on a dimension of its own, which the output matrix maps to the
    # next piece. Every other token has dimension 0, and so starts the reply.
    dimension = {piece: number for number, piece in enumerate(dict.fromkeys([None, *script]))}
    embeddings = np.eye(128)[[dimension.get(token, 0) for token in tokens]]
    output = np.zeros((len(tokens), 128))
    for before, piece in pairwise([None, *script, "<|im_end|>"]):
        earlier_followers = np.count_nonzero(output[:, dimension[before]])
        output[tokens.index(piece), dimension[before]] = 3 - 0.04 * earlier_followers
    tensors = {f"blk.0.{name}": np.zeros(shape) for name, shape in _llama_layer_shapes(128, 128, 64).items()}
    tensors |= {"token_embd": embeddings, "output_norm": np.ones(128), "output": output}
    header = _tiny_settings(4096) | {"block_count": 1}
    return write_weights(start_model(path, "llama", header, tokens, ["~ ~"], "gpt-2", template), path, tensors)


def write_encoder(path, *, ranks=False):
    """Writes a tiny BERT that embeds its input, or that scores how well a document answers a query."""
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
    tokens += [f"\u2581{letter}" for letter in string.ascii_lowercase]
    writer = gguf.GGUFWriter(path, "bert")
    header = {"context_length": 1024, "embedding_length": 64, "block_count": 1, "feed_forward_length": 64}
    for key, value in (header | {"attention.head_count": 2, "pooling_type": 4 if ranks else 1}).items():
        writer.add_uint32(f"bert.{key}", value)
    writer.add_float32("bert.attention.layer_norm_epsilon", 1e-12)
    writer.add_causal_attention(False)
    writer.add_tokenizer_model("bert")
    writer.add_token_list(tokens)
    writer.add_token_type_count(2)
    for number, name in enumerate(("padding", "unknown", "bos", "seperator", "mask")):  # as llama.cpp spells it
        writer.add_uint32(f"tokenizer.ggml.{name}_token_id", number)
    writer.add_eos_token_id(3)

    random = np.random.default_rng(0)
    for name, rows in {"token_embd": len(tokens), "position_embd": 1024, "token_types": 2}.items():
        writer.add_tensor(f"{name}.weight", random.normal(0, 1, (rows, 64)).astype(np.float32))
    shapes = {f"blk.0.{name}": (64, 64) for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down")}
    shapes |= dict.fromkeys(("token_embd_norm", "blk.0.attn_output_norm", "blk.0.layer_output_norm"), (64,))
    if ranks:
        shapes |= {"cls": (64, 64), "cls.output": (1, 64)}
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", _random_weights(random, shape).astype(np.float32))
        writer.add_tensor(f"{name}.bias", np.zeros(shape[0], np.float32))
    return finish_model(writer, path)


def write_projector(path):
    """Writes a LLaVA-style vision encoder for the tiny models, which turns an image into 4 tokens."""
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_bool("clip.use_gelu", True)
    writer.add_string("clip.projector_type", "mlp")
    header = {"image_size": 16, "patch_size": 8, "embedding_length": 32, "feed_forward_length": 64}
    for key, value in (header | {"projection_dim": 128, "block_count": 2, "attention.head_count": 1}).items():
        writer.add_uint32(f"clip.vision.{key}", value)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-5)
    writer.add_array("clip.vision.image_mean", [0.5] * 3)
    writer.add_array("clip.vision.image_std", [0.5] * 3)
    layer = {f"attn_{name}": (32, 32) for name in ("q", "k", "v", "out")}
    layer |= {"ln1": (32,), "ln2": (32,), "ffn_up": (64, 32), "ffn_down": (32, 64)}
    shapes = {f"v.blk.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    shapes |= {"mm.0": (128, 32), "mm.2": (128, 128)}
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", random.normal(0, 0.3, shape).astype(np.float32))
        writer.add_tensor(f"{name}.bias", np.zeros(shape[0], np.float32))
    writer.add_tensor("v.patch_embd.weight", random.normal(0, 0.3, (32, 3, 8, 8)).astype(np.float16))
    writer.add_tensor("v.position_embd.weight", np.zeros((5, 32), np.float32))
    writer.add_tensor("v.class_embd", np.zeros(32, np.float32))
    return finish_model(writer, path)


def convert(folder, path):
    """Converts a Hugging Face Llama checkpoint with SmolLM2's tokenizer to a GGUF with float16 weights."""
    checkpoint = ModelWeights(folder)
    config = LlamaConfig.read(checkpoint.config)
    shape = config.shape
    width = config.hidden_size
    vocabulary = config.vocab_size
    header = {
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
        for name, size in _llama_layer_shapes(
            width, config.intermediate_size, shape.kv_heads * shape.head_size
        ).items():
            values = checkpoint.tensor(f"model.layers.{layer}.{_HUGGING_FACE_NAMES[name]}.weight", *size)
            if name in ("attn_q", "attn_k"):  # llama.cpp rotates neighbouring dimensions, not the two halves
                values = values.reshape(-1, 2, shape.head_size // 2, width).swapaxes(1, 2).reshape(size)
            tensors[f"blk.{layer}.{name}"] = values
    return write_weights(start_model(path, "llama", header, *smollm_text(folder)), path, tensors)


def smollm_text(folder):
    """Returns the tokens, merges, pre-tokenizer and template of a folder with SmolLM2's tokenizer."""
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    template = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    return sorted(model["vocab"], key=model["vocab"].get), merges, "smollm", template
