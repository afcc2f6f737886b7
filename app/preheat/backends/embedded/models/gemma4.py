"""Dense Gemma 4: mostly sliding layers, with a norm before and after each block, and a soft cap on the logits."""

from dataclasses import dataclass

import numpy as np

from preheat.backends.embedded.layers import Attention, GatedMLP, Linear, Loader, Projection, RMSNorm, read_gain
from preheat.backends.embedded.models.decoder import Decoder
from preheat.backends.embedded.models.gemma4_config import Gemma4Config, Gemma4UnifiedConfig
from preheat.devices.base import AnyDevice, AnyStep, AnyTensor


@dataclass(frozen=True)
class PerLayerEmbedding:
    """The models for small devices embed each token anew for every layer, from a table and from its usual embedding."""

    device: AnyDevice
    width: int
    table: Linear
    usual_embedding: Linear
    projection: Linear
    norm: RMSNorm

    def __call__(self, step: AnyStep) -> AnyTensor:
        device = self.device
        looked_up = device.scale(step.embed(self.table.matrix), self.width**0.5)
        projected = self.norm(self.projection(step.embed(self.usual_embedding.matrix)))
        return device.scale(device.add(looked_up, projected), 0.5**0.5)


class Gemma4Layer:
    """Computes `x += norm(attention(norm(x)))` and `x += norm(mlp(norm(x)))`, and scales the sum."""

    def __init__(self, loader: Loader, config: Gemma4Config, index: int, embedding: PerLayerEmbedding | None) -> None:
        def norm(name: str) -> RMSNorm:
            return RMSNorm.load(loader, name, width, config.norm_epsilon)

        width = config.hidden_size
        self_attn = loader.under("self_attn")
        query_width = config.attention_spec(index).query_width
        self.device = loader.device

        self.attention_norm = norm("input_layernorm")
        self.attention = _load_attention(self_attn, config, index)
        self.output = Linear.load(self_attn, query_width, {"o_proj": width}, bias=config.attention_bias)
        self.post_attention_norm = norm("post_attention_layernorm")
        self.mlp_norm = norm("pre_feedforward_layernorm")
        self.mlp = GatedMLP(loader.under("mlp"), width, config.mlp_width(index), activation="gelu_tanh")
        self.post_mlp_norm = norm("post_feedforward_layernorm")
        self.scalar = float(loader.tensor("layer_scalar", 1)[0])
        self.embedding = embedding
        if embedding:
            self.embedding_gate = Linear.load(loader, width, {"per_layer_input_gate": embedding.width})
            self.embedding_output = Linear.load(loader, embedding.width, {"per_layer_projection": width})
            self.post_embedding_norm = norm("post_per_layer_input_norm")

    def forward(self, x: AnyTensor, step: AnyStep, *, is_last: bool) -> AnyTensor:
        device = self.device
        attended = self.attention(x, step, norm=self.attention_norm)
        if is_last:
            x, attended = step.select_rows(x), step.select_rows(attended)
        x = device.add(x, self.post_attention_norm(self.output(attended)))
        x = device.add(x, self.post_mlp_norm(self.mlp(x, norm=self.mlp_norm)))
        if self.embedding:
            embedded = step.select_rows(self.embedding(step)) if is_last else self.embedding(step)
            gated = device.multiply(self.embedding_gate(x, activation="gelu_tanh"), embedded)
            x = device.add(x, self.post_embedding_norm(self.embedding_output(gated)))
        return device.scale(x, self.scalar)


def _load_attention(loader: Loader, config: Gemma4Config, index: int) -> Attention:
    """Loads a layer's attention, which norms the values too. A layer that shares another's KV has only queries."""

    def read(name: str, outputs: int) -> Projection:
        return Projection.read(loader, name, outputs, config.hidden_size, bias=config.attention_bias)

    kv_layer = config.kv_layer(index)
    spec = config.attention_spec(kv_layer)
    projections = [read("q_proj", spec.query_width)]
    gains = [read_gain(loader, "q_norm", spec.head_size)]
    if kv_layer == index:
        keys = read("k_proj", spec.kv_width)
        values = keys if config.attention_k_eq_v and not config.slides(index) else read("v_proj", spec.kv_width)
        projections += [keys, values]
        gains += [read_gain(loader, "k_norm", spec.head_size), np.ones(spec.head_size, np.float32)]
    return Attention(loader.device, kv_layer, projections, gains, config.norm_epsilon)


class Gemma4(Decoder[Gemma4Config]):
    config_class = Gemma4Config

    def load_shared_weights(self, loader: Loader) -> None:
        """Cuts the per-layer embeddings' table and projection, which are stored for all layers together."""
        config = self.config
        device = loader.device
        self._per_layer_embeddings: dict[int, PerLayerEmbedding] = {}
        width = config.hidden_size_per_layer_input
        if not width:
            return
        all_layers_width = config.num_hidden_layers * width
        vocabulary = config.vocab_size_per_layer_input
        tables = Projection.read(loader, "embed_tokens_per_layer", vocabulary, all_layers_width, role="vocabulary")
        projections = Projection.read(loader, "per_layer_model_projection", all_layers_width, config.hidden_size)
        norm = RMSNorm.load(loader, "per_layer_projection_norm", width, config.norm_epsilon)
        for index, table in enumerate(tables.split_inputs(width)):
            projection = projections.select(slice(index * width, (index + 1) * width))
            self._per_layer_embeddings[index] = PerLayerEmbedding(
                device, width, Linear(device, [table]), self.embedding, Linear(device, [projection]), norm
            )

    def load_layer(self, loader: Loader, index: int) -> Gemma4Layer:
        return Gemma4Layer(loader, self.config, index, self._per_layer_embeddings.get(index))

    def embed(self, step: AnyStep) -> AnyTensor:
        return self.device.scale(super().embed(step), self.config.hidden_size**0.5)

    def logits(self, last_hidden_state: AnyTensor) -> AnyTensor:
        logits = super().logits(last_hidden_state)
        cap = self.config.final_logit_softcapping
        return self.device.soft_cap(logits, cap) if cap else logits


class Gemma4Unified(Gemma4):
    config_class = Gemma4UnifiedConfig
