"""Llama, and the families that vary it: Mistral (a window), Qwen2 (biases) and Qwen3 (a norm on each head)."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic

import numpy as np

from preheat.backends.embedded.checkpoint import Checkpoint
from preheat.backends.embedded.models.base import Model
from preheat.backends.embedded.models.llama_config import LlamaConfig
from preheat.devices.base import AnyDevice, AnyStore, Attention, Batch, Floats, Matrix, Norm, Output, Span, Vector


@dataclass(frozen=True)
class Layer(Generic[Matrix, Vector]):
    attention_norm: Norm[Vector]
    qkv: Matrix
    attention: Attention[Vector]
    output: Matrix
    mlp_norm: Norm[Vector]
    gate_up: Matrix
    down: Matrix


class Llama(Model):
    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = LlamaConfig.read(config)
        self.shape = self._config.shape
        self.vocabulary = self._config.vocab_size
        self.context = self._config.max_position_embeddings
        self.kv_settings = self._config.rope_parameters.model_dump_json()
        self._frequencies = self._config.rope_parameters.frequencies(self.shape.head_size)

    def forward(self, spans: list[Span], store: AnyStore, meanwhile: Callable[[], None] = lambda: None) -> Output:
        device = self._device
        step = store.step(batch := Batch(spans, self._frequencies, meanwhile))
        x = step.embed(self._embedding)
        for layer in self._layers:
            attended = step.attend(device.linear(x, layer.qkv, layer.attention_norm), layer.attention)
            if layer is self._layers[-1]:  # all the KV is there, so the rest matters only for logits
                if not batch.picks:
                    return step.finish(None)
                x, attended = step.pick(x), step.pick(attended)
            device.add_linear(x, attended, layer.output)
            device.add_linear(x, device.linear(x, layer.gate_up, layer.mlp_norm), layer.down)
        return step.finish((x, device.linear(x, self._head, self._norm)))

    def logits(self, activations: Floats) -> Floats:
        device = self._device
        return device.download(device.linear(device.upload(activations), self._head, self._norm))[0]

    def load(self, checkpoint: Checkpoint, device: AnyDevice) -> None:
        config, shape = self._config, self.shape
        width, inner = config.hidden_size, config.intermediate_size
        q_width, kv_width = shape.heads * shape.head_size, shape.kv_heads * shape.head_size

        def norm(name: str) -> Norm[Any]:
            return Norm(device.vector(checkpoint.tensor(f"{name}.weight", width)), config.rms_norm_eps)

        def head_norm(name: str) -> Norm[Any]:
            gains = [checkpoint.tensor(f"{name}.{kind}_norm.weight", shape.head_size) for kind in "qk"]
            return Norm(device.vector(np.stack(gains)), config.rms_norm_eps)

        def layer(index: int) -> Layer[Any, Any]:
            name = f"model.layers.{index}"
            attn, mlp, stacked, biases = f"{name}.self_attn", f"{name}.mlp", checkpoint.stacked, config.biases
            qkv = {f"{attn}.q_proj": q_width, f"{attn}.k_proj": kv_width, f"{attn}.v_proj": kv_width}
            gate_up = {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}
            return Layer(
                norm(f"{name}.input_layernorm"),
                device.matrix(*stacked(qkv, width, "qkv" in biases)),
                Attention(index, config.window(index), head_norm(attn) if config.has_head_norm else None),
                device.matrix(*stacked({f"{attn}.o_proj": width}, q_width, "output" in biases)),
                norm(f"{name}.post_attention_layernorm"),
                device.gated_matrix(*stacked(gate_up, width, "mlp" in biases)),
                device.matrix(*stacked({f"{mlp}.down_proj": width}, inner, "mlp" in biases)),
            )

        def table(name: str) -> Any:
            return device.matrix(checkpoint.tensor(name, self.vocabulary, width))

        self._device = device
        # Some checkpoints with tied weights keep them under the head's name alone.
        embedding = "model.embed_tokens.weight"
        self._embedding = table(
            "lm_head.weight" if config.tie_word_embeddings and embedding not in checkpoint else embedding
        )
        self._layers = [layer(index) for index in range(shape.layers)]
        self._norm = norm("model.norm")
        self._head = self._embedding if config.tie_word_embeddings else table("lm_head.weight")
