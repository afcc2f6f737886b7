"""Llama, and the families that vary it: Mistral (a window), Qwen2 (biases) and Qwen3 (a norm on each head)."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from preheat.backends.embedded.models.decoder import Decoder, Layer
from preheat.backends.embedded.models.llama_config import LlamaConfig
from preheat.backends.embedded.weights import ModelWeights
from preheat.devices.base import AnyDevice, Attention, Norm


class Llama(Decoder):
    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = LlamaConfig.read(config)
        self._describe(self._config)

    def load(self, checkpoint: ModelWeights, device: AnyDevice) -> None:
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

        self._assemble(checkpoint, device, [layer(index) for index in range(shape.layers)], norm("model.norm"))
