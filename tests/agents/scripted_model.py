"""Writes models whose weights are built to follow a script, so that nothing stands between an agent and the server.

A script maps cue words to assistant's messages. Of the cues in its prompt, the model answers the script's last.
One attention head finds that cue in the KV, cached or not, so a prompt that loses a tool's result gets the wrong reply.

A reply is cut into pieces of a few characters, each of which is a token. The residual stream has a dimension for each
cue, one for each piece, and one for all other tokens; the head adds a dimension that names the reply. A token's logit
is high if it follows the current token in some reply, and higher still if it is in the named reply.
"""

import json
from itertools import pairwise

import jinja2.sandbox
import numpy as np
from safetensors.numpy import save_file

from tests.support.gguf_files import (
    Qwen35Shape,
    byte_level_spelling,
    smollm_text,
    start_model,
    unique_pieces,
    write_weights,
)

_CONTEXT = 32768  # less than a prompt and the 32,000 tokens of reply that two of the agents ask for
_END = "<|im_end|>"
_MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
_WIDTH = 128
_INNER = 32
_HEAD_SIZE = 32
_ROPE_BASE = 1e7  # RoPE then hardly turns a head's last dimension, in which the query meets the keys
_QUERY_GAIN = 24  # a later cue outscores an earlier one, and the first cue all other tokens, by tens of nats
_FOLLOWER_WEIGHT = 8
_REPLY_WEIGHT = 4
_HYBRID = Qwen35Shape(4, _WIDTH, _INNER, 1, 1, _HEAD_SIZE, 1, 1, 32)
_CHECKPOINT_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "blk.0.attn_norm": "model.layers.0.input_layernorm",
    "blk.0.ffn_norm": "model.layers.0.post_attention_layernorm",
    "blk.0.attn_output": "model.layers.0.self_attn.o_proj",
    **{f"blk.0.attn_{name}": f"model.layers.0.self_attn.{name}_proj" for name in "qkv"},
    **{f"blk.0.attn_{name}_norm": f"model.layers.0.self_attn.{name}_norm" for name in "qk"},
    **{f"blk.0.ffn_{name}": f"model.layers.0.mlp.{name}_proj" for name in ("gate", "up", "down")},
}


def _own_spelling(template, message):
    """Returns what a model with this template writes for a message, between the generation prompt and the end token."""
    environment = jinja2.sandbox.SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    environment.filters["tojson"] = json.dumps
    render = environment.from_string(template).render
    question = {"role": "user", "content": "Go on."}
    prompt = render(messages=[question], add_generation_prompt=True)
    answered = render(messages=[question, {"role": "assistant", **message}])
    assert answered.startswith(prompt)
    return answered.removeprefix(prompt).partition(_END)[0]


class ScriptedModel:
    """A script's weights and vocabulary, which can be written as a checkpoint, a GGUF or a hybrid GGUF.

    The tokenizer is SmolLM2's, with Qwen's markers added. No merge makes a reply's own pieces, so a reply that comes
    back in the next prompt is spelled in other tokens, and is computed again. That only lowers the hit rate.
    """

    def __init__(self, tokenizer_folder, template, script):
        self._tokenizer_folder = tokenizer_folder
        self._template = template
        tokens, self._merges, _, _ = smollm_text(tokenizer_folder)
        self._cues = [byte_level_spelling(f" {word}") for word in script]
        assert set(self._cues) <= set(tokens), "each cue must be one token"
        texts = [_own_spelling(template, message) for message in script.values()]
        self._replies = [list(map(byte_level_spelling, unique_pieces(text, _MARKERS))) for text in texts]
        pieces = [piece for reply in self._replies for piece in reply]
        self._tokens = list(dict.fromkeys([*tokens, *_MARKERS, *pieces]))
        self._ids = {token: number for number, token in enumerate(self._tokens)}
        # Dimension 0 stands for every other token, and the last dimensions name the replies.
        self._dimensions = {token: number for number, token in enumerate(dict.fromkeys([None, *self._cues, *pieces]))}
        assert len(self._dimensions) + len(script) <= _WIDTH, "the replies are too long for the model's width"

    def write_checkpoint(self, folder):
        """Writes a Qwen3 of one layer as a Hugging Face checkpoint, and returns its folder."""
        folder.mkdir()
        tensors = {f"{_CHECKPOINT_NAMES[name]}.weight": values for name, values in self._qwen3_tensors().items()}
        save_file({name: values.astype(np.float32) for name, values in tensors.items()}, folder / "model.safetensors")
        config = {
            "architectures": ["Qwen3ForCausalLM"],
            "model_type": "qwen3",
            "num_hidden_layers": 1,
            "hidden_size": _WIDTH,
            "intermediate_size": _INNER,
            "num_attention_heads": 1,
            "num_key_value_heads": 1,
            "head_dim": _HEAD_SIZE,
            "vocab_size": len(self._tokens),
            "max_position_embeddings": _CONTEXT,
            "rope_theta": _ROPE_BASE,
            "rms_norm_eps": 1e-6,
            "tie_word_embeddings": False,
            "eos_token_id": self._ids[_END],
        }
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "tokenizer.json").write_text(json.dumps(self._tokenizer_json()))
        (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": _END}))
        (folder / "chat_template.jinja").write_text(self._template)
        return folder

    def write_gguf(self, path):
        """Writes the same Qwen3 as a GGUF, and returns its path."""
        header = {
            "embedding_length": _WIDTH,
            "block_count": 1,
            "feed_forward_length": _INNER,
            "attention.head_count": 1,
            "attention.head_count_kv": 1,
            "attention.key_length": _HEAD_SIZE,
            "attention.value_length": _HEAD_SIZE,
            "attention.layer_norm_rms_epsilon": 1e-6,
            "rope.freq_base": _ROPE_BASE,
        }
        return write_weights(self._start_gguf(path, "qwen3", header), path, self._qwen3_tensors())

    def write_hybrid_gguf(self, path):
        """Writes a Qwen3.5 as a GGUF, and returns its path. Its recurrent layers keep state, but add nothing."""
        random = np.random.default_rng(0)
        tensors = self._end_tensors()
        for layer in range(_HYBRID.layers):
            weights = {name: random.normal(0, 0.1, shape) for name, shape in _HYBRID.layer_shapes(layer).items()}
            weights["ffn_down"] *= 0
            if _HYBRID.is_attention(layer):
                weights |= self._attention_tensors()
                # The second half of this projection is a gate, which halves the head's output when it is zero.
                weights["attn_q"] = np.vstack([weights["attn_q"], np.zeros((_HEAD_SIZE, _WIDTH))])
                weights["attn_output"] *= 2
            else:
                weights["ssm_out"] *= 0
            tensors |= {f"blk.{layer}.{name}": values for name, values in weights.items()}
        writer = self._start_gguf(path, "qwen35", _HYBRID.settings)
        _HYBRID.add_decay(writer)
        return write_weights(writer, path, tensors)

    def _start_gguf(self, path, architecture, header):
        header = header | {"context_length": _CONTEXT}
        return start_model(path, architecture, header, self._tokens, self._merges, "smollm", self._template, _MARKERS)

    def _tokenizer_json(self):
        tokenizer = json.loads((self._tokenizer_folder / "tokenizer.json").read_text())
        tokenizer["model"]["vocab"] = self._ids
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
        tokenizer["added_tokens"] += [{"id": self._ids[marker], "content": marker, **flags} for marker in _MARKERS]
        return tokenizer

    def _qwen3_tensors(self):
        """Returns all the tensors of the one-layer model, by their GGUF names. Its MLP adds nothing."""
        layer = self._attention_tensors() | {"ffn_norm": np.ones(_WIDTH), "ffn_down": np.zeros((_WIDTH, _INNER))}
        layer |= {"ffn_gate": np.zeros((_INNER, _WIDTH)), "ffn_up": np.zeros((_INNER, _WIDTH))}
        return self._end_tensors() | {f"blk.0.{name}": values for name, values in layer.items()}

    def _end_tensors(self):
        """Returns the embeddings, and the output matrix that chooses the next piece."""
        embeddings = np.eye(_WIDTH)[[self._dimensions.get(token, 0) for token in self._tokens]]
        output = np.zeros((len(self._tokens), _WIDTH))
        for number, reply in enumerate(self._replies):
            for before, piece in pairwise([None, *reply, _END]):
                output[self._ids[piece], self._dimensions[before]] = _FOLLOWER_WEIGHT
                output[self._ids[piece], -1 - number] = _REPLY_WEIGHT
        return {"token_embd": embeddings, "output_norm": np.ones(_WIDTH), "output": output}

    def _attention_tensors(self):
        """Returns the head that attends to the script's last cue in the prompt, and names that cue's reply."""
        queries, keys, values = np.zeros((3, _HEAD_SIZE, _WIDTH))
        output = np.zeros((_WIDTH, _HEAD_SIZE))
        queries[-1] = 1
        keys[0] = 1
        for number, cue in enumerate(self._cues):
            # Keys are normalized, so a cue's rank is its key's angle to the query.
            cosine = (number + 1) / len(self._cues)
            keys[[0, -1], self._dimensions[cue]] = np.sqrt(1 - cosine**2), cosine
            values[number, self._dimensions[cue]] = 1
            output[-1 - number, number] = 1 / np.sqrt(_WIDTH)
        tensors = {"attn_norm": np.ones(_WIDTH), "attn_q": queries, "attn_k": keys, "attn_v": values}
        tensors |= {"attn_q_norm": np.full(_HEAD_SIZE, float(_QUERY_GAIN)), "attn_k_norm": np.ones(_HEAD_SIZE)}
        return tensors | {"attn_output": output}
